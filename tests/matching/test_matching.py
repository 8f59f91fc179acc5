"""Matching a file's keys to a float class's names."""

from qconvert.matching import fitting_prefixes, moved, unwrapping

KEYS = ["student.fc.weight", "student.head.weight", "teacher.fc.weight", "students.weight"]


def test_a_prefix_fits_if_every_needed_module_or_tensor_is_under_it():
    assert fitting_prefixes(KEYS, ["fc"]) == ["student", "teacher"]
    assert fitting_prefixes(KEYS, ["fc", "head.weight"]) == ["student"]
    assert fitting_prefixes(KEYS, ["fc", "tail"]) == []


def test_the_root_comes_before_any_prefix():
    assert fitting_prefixes([*KEYS, "fc.weight"], ["fc"]) == [""]


def test_a_prefix_is_a_whole_name():
    assert list(moved(dict.fromkeys(KEYS), {"student": "module"})) == ["module.fc.weight", "module.head.weight"]


def test_wrappers_are_ignored_unless_they_tell_two_keys_apart():
    assert unwrapping(["module.fc.weight"], ["_orig_mod.fc.weight"])("module.fc.weight") == "fc.weight"
    assert unwrapping(["weight", "module.weight"], ["weight"])("module.weight") == "module.weight"
