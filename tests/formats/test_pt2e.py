"""PT2E programs that torch 2.5 and 2.14 wrote, against the outputs that those releases gave."""

import json
import random
import shutil
from contextlib import suppress

import numpy as np
import onnxruntime
import pytest
import torch
from cases import CASES, members, write_zip

import qconvert
from qconvert.errors import BadFile, BadInput, OverLimit, Unsupported
from qconvert.formats.pt2.container import RENAMED
from qconvert.migrate import migrate
from qconvert.torch_compat import quantized_decomposed

OLD, NEW = (CASES.parent / "pt2e" / f"torch-{release}" for release in ("2.5", "2.14"))
both = pytest.mark.parametrize("folder", [OLD, NEW], ids=lambda folder: folder.name)


def recorded(folder):
    return {name: torch.from_numpy(x) for name, x in np.load(folder / "recorded.npz").items()}


def assert_static(model, folder):
    given = recorded(folder)
    result = model(given["images"], {"shift": given["shift"]}, 3)
    torch.testing.assert_close(result, {"scores": given["scores"], "maps": (given["maps"],)})


def assert_dynamic(model, folder):
    given = recorded(folder)
    for name in ("first_call", "second_call"):
        torch.testing.assert_close(model(given["x"]), given[name])


def edited(path, target, old, new):
    entries = members(path)
    name = next(name for name in entries if name.endswith(("program.json", "models/model.json")))
    assert old.encode() in entries[name]
    return write_zip(target, entries | {name: entries[name].replace(old.encode(), new.encode(), 1)})


@both
def test_a_static_program_has_named_layers_and_runs_under_any_name(folder, tmp_path, cli):
    path, given = shutil.copy(folder / "static.pt2", tmp_path / "model.bin"), recorded(folder)
    assert list(qconvert.read(path).layers) == ["stem.0", "body", "head"]
    assert_static(qconvert.load(path), folder)
    np.savez(inputs := tmp_path / "x.npz", images=given["images"], shift=given["shift"])
    cli("run", folder / "static.pt2", "--input", inputs, "--backend", "exact", "-o", tmp_path / "y.npz")
    np.testing.assert_allclose(next(iter(np.load(tmp_path / "y.npz").values())), given["scores"], atol=1e-5)
    cli("verify", path, "--input", inputs)


@both
def test_a_dynamic_program_in_core_operators_keeps_its_layers_and_its_buffer(folder, tmp_path, cli):
    cli("pack", folder / "dynamic.pt2", "-o", packed := tmp_path / "packed.safetensors")
    model = qconvert.read(packed)
    assert list(model.layers) == ["first", "second"]
    assert {name for name in model.program.operators if "quantize" in name} == {"quantized::linear_dynamic"}
    assert_dynamic(qconvert.load(packed), folder)


@both
def test_sizes_and_constants_that_the_graph_does_not_hold_for_are_refused(folder):
    model = qconvert.load(folder / "static.pt2")
    for images, rows, factor, message in [
        ((2, 3, 8, 8), 2, 3, "axis 3 of images must be 6"),
        ((17, 3, 8, 6), 17, 3, "axis 0 of images must be at most 16"),
        ((2, 3, 7, 6), 2, 3, "axis 2 of images must be a multiple of 2"),
        ((2, 3, 4, 6), 2, 3, "axis 2 of images / 2 must be at least 3"),
        ((2, 3, 8, 6), 1, 3, r"axis 0 of extras\['shift'\] must equal axis 0 of images"),
        ((3, 8, 6), 3, 3, "images must have 4 axes"),
        ((2, 3, 8, 6), 2, 4, "factor must be 3"),
    ]:
        with pytest.raises(BadInput, match=message):
            model(torch.zeros(images), {"shift": torch.zeros(rows, 6)}, factor)
    assert model(torch.zeros(1, 3, 40, 6), {"shift": torch.zeros(1, 6)})["maps"][0].shape == (1, 20, 3)


def test_guards_are_checked_and_never_evaluated(tmp_path):
    def guarded(guard):
        return edited(NEW / "static.pt2", tmp_path / "guarded.pt2", '"guards_code": [', f'"guards_code": ["{guard}", ')

    model = qconvert.load(guarded("max(1, L['images'].size()[2] // 2) % 4 != 0"))
    assert_static(model, NEW)
    with pytest.raises(BadInput, match="holds only if max"):
        model(torch.zeros(2, 3, 8, 6), {"shift": torch.zeros(2, 6)})
    with pytest.raises(Unsupported, match="cannot check"):
        qconvert.read(guarded("exit(1)"))


class Branching(torch.nn.Module):
    def forward(self, first, *rest):
        return rest[0] * (2 if round(rest[0].size(0) / 2) % 3 else 1) + first


@pytest.mark.parametrize("strict", [False, True])
def test_a_guard_is_checked_however_torch_names_its_input(strict, tmp_path):
    sizes = None, ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(Branching(), (torch.ones(1), torch.ones(4)), dynamic_shapes=sizes, strict=strict)
    torch.export.save(program, path := tmp_path / "model.pt2")
    model = qconvert.load(path)
    assert model(torch.ones(1), torch.ones(8)).tolist() == [3] * 8
    with pytest.raises(BadInput, match="holds only if"):
        model(torch.ones(1), torch.ones(6))


class SeveralResults(torch.nn.Module):
    def forward(self, x):
        with torch.no_grad():
            first, second = x.chunk(2)
        (whole,) = x.split(9)
        return whole, second - first, x.topk(2).indices, torch.layer_norm(x, [3]), torch.var_mean(x, 0)[1]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("decomposed", [False, True])
def test_each_result_of_an_operator_reaches_its_reader(decomposed, tmp_path):
    program = torch.export.export(SeveralResults(), (x := torch.arange(12.0).view(4, 3).sin(),))
    torch.export.save(program.run_decompositions() if decomposed else program, path := tmp_path / "model.pt2")
    torch.testing.assert_close(qconvert.load(path)(x), SeveralResults()(x))


def test_an_export_keeps_a_free_batch(tmp_path, cli):
    given = {name: x.numpy() for name, x in recorded(NEW).items()}
    np.savez(inputs := tmp_path / "x.npz", images=given["images"][:2], shift=given["shift"][:2])
    free = "--dynamic", "images:0", "--dynamic", "extras_shift:0"
    cli("export", NEW / "static.pt2", "--input", inputs, *free, "-o", path := tmp_path / "model.onnx")
    scores, _ = onnxruntime.InferenceSession(path).run(
        None, {"images": given["images"], "extras_shift": given["shift"]}
    )
    np.testing.assert_allclose(scores, given["scores"], atol=0.02)


@pytest.mark.filterwarnings("ignore:::torch")
@pytest.mark.parametrize(("name", "check"), [("static.pt2", assert_static), ("dynamic.pt2", assert_dynamic)])
def test_torch_loads_a_migrated_program_and_computes_the_same(name, check, tmp_path, cli):
    old = write_zip(tmp_path / "old.pt2", members(OLD / name) | {"extra_files/labels.txt": b"cat"})
    assert "program of schema 7" in cli("migrate", tmp_path, "--check", status=1).out
    cli("migrate", old, "-o", old)
    cli("migrate", old, NEW / name, "--check")
    quantized_decomposed()
    extra = {"labels.txt": ""}
    check(torch.export.load(old, extra_files=extra).module(), OLD)
    assert extra == {"labels.txt": "cat"}
    check(qconvert.load(old), OLD)


def test_folders_whose_tensors_are_checkpoints(tmp_path):
    """The layout of torch 2.8, made from the members of an older file."""
    entries = {f"top/{RENAMED.get(name, name)}": data for name, data in members(OLD / "static.pt2").items()}
    path = write_zip(tmp_path / "model.pt2", entries | {"top/archive_format": b"pt2"})
    assert_static(qconvert.load(path), OLD)
    assert migrate(path, None).changes["tensors of a .pt2 as a checkpoint"] == 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("torch.ops.aten.relu.default", "torch.ops.higher_order.cond", r"control flow \(cond\)"),
        ("torch.ops.aten.relu.default", "builtins.eval", "it calls builtins.eval"),
        ('"major": 7', '"major": 5', "schema 5"),
    ],
)
def test_what_cannot_be_opened_is_named(old, new, message, tmp_path):
    with pytest.raises(Unsupported, match=message):
        qconvert.read(edited(OLD / "static.pt2", tmp_path / "edited.pt2", old, new))


def places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list) and key not in ("tensor_values", "metadata"):
            yield from places(holder[key])


def test_no_wrong_value_in_the_json_causes_an_internal_error(tmp_path, count=40):
    files, refused = [members(path) for path in sorted(OLD.parent.glob("*/*.pt2"))], count
    odd = [None, True, -1, 0, 10**30, 0.5, "x", "[1]", [], [[]], {}, {"as_int": 1}, {"as_none": True}, {"as_ints": []}]
    for chance in map(random.Random, range(count)):
        entries = chance.choice(files)
        member = chance.choice([name for name in entries if name.endswith(".json") and "constants" not in name])
        found = list(places(tree := json.loads(entries[member])))
        holder, key = chance.choice(found)
        alike = [json.loads(json.dumps(other[key])) for other, same in found if same == key]
        holder[key] = chance.choice(chance.choice([odd, alike]))
        path = write_zip(tmp_path / "mutant.pt2", entries | {member: json.dumps(tree)})
        with suppress(BadFile, Unsupported, OverLimit):
            migrate(path, tmp_path / "migrated.pt2")
        with suppress(BadFile, Unsupported, OverLimit):
            qconvert.read(path)
            refused -= 1
    assert refused > count // 4
