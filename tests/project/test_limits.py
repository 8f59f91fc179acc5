"""Each limit on what a file may demand is enforced, can be raised, and is documented."""

import re
import zipfile

import pytest
from cases import CONVNET, ROOT, members, write_zip

from qconvert import limits

LIMITS = [each for each in vars(limits).values() if isinstance(each, limits.Limit)]
STATE, SCRIPT = CONVNET / "state_dict.pt", CONVNET / "scripted.pt"
SETSTATE = "scripted/code/__torch__/torch/ao/nn/quantized/modules/conv.py"


def with_entry(key, value):
    """The state dict with one more entry, given as pickle instructions."""
    entries = members(STATE)
    return entries | {"state_dict/data.pkl": entries["state_dict/data.pkl"][:-1] + key + value + b"s."}


def with_statements(*lines):
    """The archive with these in a `__setstate__`, which runs when the file is read."""
    entries, anchor = members(SCRIPT), b"    self.in_channels = "
    added = "".join(f"    {line}\n" for line in lines).encode()
    return entries | {SETSTATE: entries[SETSTATE].replace(anchor, added + anchor)}


def with_repeated_element():
    """A tensor of 1,000 rows whose strides are 0."""
    storage = b"(Vstorage\nctorch\nByteStorage\nVone\nVcpu\nK\1tQ"
    tensor = b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"K\0M\xe8\3M\xe8\3\x86K\0K\0\x86tR"
    return with_entry(b"Vextra\n", tensor) | {"state_dict/data/one": b"\1"}


# For each limit, a setting that the unchanged file meets, and a file that then exceeds it.
EXCEEDING = {
    "zip_members": (100, lambda: members(STATE) | {f"state_dict/{number}": b"" for number in range(100)}),
    "inflated_bytes": (0, lambda: members(STATE) | {"state_dict/zeros": bytes(1 << 20)}),
    "pickle_bytes": (10_000, lambda: with_entry(b"Vextra\n", b"V" + b"a" * 10_000 + b"\n")),
    "pickle_steps": (5000, lambda: with_entry(b"Vextra\n", b"N" + b"N0" * 2500)),
    "key_values": (10, lambda: with_entry(b"Vextra\n", b"](}(" + b"N" * 11 + b"tNs1")),
    "nesting": (20, lambda: with_entry(b"Vextra\n", b"]" * 30 + b"a" * 29)),
    "values": (2000, lambda: with_entry(b"Vextra\n", b"(" + b"N" * 2000 + b"l")),
    "view_bytes": (100_000, with_repeated_element),
    "source_bytes": (50_000, lambda: with_statements(*["pass"] * 6000)),
    "source_file_bytes": (20_000, lambda: with_statements(*["pass"] * 2500)),
    "source_depth": (30, lambda: with_statements("[" * 30 + "]" * 30)),
    "call_depth": (10, lambda: with_statements("def f(n):", "  if n:", "    f(torch.sub(n, 1))", "f(12)")),
    "loop_turns": (100, lambda: with_statements("for _i in range(101):", "  pass")),
    "steps": (1000, lambda: with_statements(*["pass"] * 1000)),
    "listed_calls": (10, lambda: members(ROOT / "fixtures/pt2e/torch-2.14/static.pt2")),
    "items": (20_000, lambda: with_statements("torch.mul([0], 20000)")),
}


@pytest.mark.parametrize("limit", LIMITS, ids=lambda limit: limit.name)
def test_past_a_limit_the_message_says_how_to_raise_it(cli, monkeypatch, tmp_path, limit):
    setting, make = EXCEEDING[limit.name]
    path = write_zip(tmp_path / "model.pt", make(), zipfile.ZIP_DEFLATED)
    monkeypatch.setenv(limit.variable, str(setting))
    cli("inspect", STATE, SCRIPT, "--jobs", 1)
    message = cli("inspect", path, status=3).err
    assert f"limit of {setting:,} {limit.counts}" in message and f"{limit.variable}." in message
    monkeypatch.setenv(limit.variable, str(setting + 10**7))
    cli("inspect", path)


@pytest.mark.parametrize(
    ("name", "entries"),
    [
        ("NESTING", lambda: with_entry(b"Vextra\n", b"]" * 20_000 + b"a" * 19_999)),
        ("KEY_VALUES", lambda: with_entry(b")" + b"2\x86" * 64, b"N")),
        ("SOURCE_DEPTH", lambda: with_statements("1" + " + 1" * 20_000)),
        ("CALL_DEPTH", lambda: with_statements("self.__setstate__(state)")),
        ("LOOP_TURNS", lambda: with_statements("while True:", "  pass")),
        ("VALUES", lambda: with_statements("torch.mul([0], 1000000000000)")),
    ],
)
def test_the_defaults_stop_a_file_that_would_crash_or_hang_the_reader(cli, tmp_path, name, entries):
    assert f"QCONVERT_MAX_{name}." in cli("inspect", write_zip(tmp_path / "model.pt", entries()), status=3).err


def test_a_setting_must_be_a_number(cli, monkeypatch):
    monkeypatch.setenv("QCONVERT_MAX_NESTING", "lots")
    assert "whole number" in cli("inspect", STATE, status=3).err


def test_the_table_in_the_docs_is_that_of_the_code():
    rows = re.findall(r"^\| `(QCONVERT_MAX_\w+)` \| (.*) \| (.*) \|$", (ROOT / "docs/safety.md").read_text(), re.M)
    assert rows == [(limit.variable, f"{limit.default:,}", limit.counts) for limit in LIMITS]
