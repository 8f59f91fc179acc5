"""The reader and the runtime of .pt2 files, against the module that torch exported."""

import json
import random
from contextlib import suppress

import numpy as np
import pytest
import torch
from cases import members, write_zip
from torch.export import Dim

from qconvert.errors import BadFile, BadInput, OverLimit, QconvertError, Unsupported
from qconvert.export.file_calls import open_exported
from qconvert.torch_compat import quantized_decomposed, scan

pytestmark = pytest.mark.filterwarnings("ignore:No complete tensor")  # torch says so of buffers that share a storage
PROGRAM, WEIGHTS = "program/models/model.json", "program/data/weights/model_weights_config.json"


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        table = torch.arange(-8, 8, dtype=torch.int8).view(4, 4)
        self.register_buffer("weight", table.t())
        self.register_buffer("row", table[2])

    def forward(self, x, y):
        weight = quantized_decomposed().dequantize_per_tensor(self.weight, 0.1, 1, -128, 127, torch.int8)
        z = (x @ weight + y).masked_fill(y > 9, float("-inf")).clamp(min=-3) + self.row
        last, sums = scan(lambda total, row: [total + row, total * row], [z[0].clone()], [z], ())
        chosen = torch.ops.higher_order.cond(x.sum() > 0, lambda v: (v.sin(),), lambda v: (v.cos(),), (sums,))[0]
        return chosen.reshape(x.shape[0] * 2, 2), torch.div(last, 2, rounding_mode="floor"), *z.max(1), z.split(2, 1)[1]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    rows, example = Dim("rows", min=3, max=9), (torch.ones(4, 4), torch.zeros(4, 4))
    program = torch.export.export(Everything(), example, dynamic_shapes=[{0: rows}] * 2, strict=False)
    torch.export.save(program, path := tmp_path_factory.mktemp("pt2") / "program.pt2")
    return path


def ones(*rows):
    return [np.ones((count, 4), np.float32) for count in rows]


def edited(saved, member, old, new):
    entries = members(saved)
    assert old.encode() in entries[member]
    entries[member] = entries[member].replace(old.encode(), new.encode(), 1)
    return write_zip(saved.with_name("edited.pt2"), entries)


def test_the_walk_gives_what_the_module_does_at_other_sizes_and_on_both_branches(saved):
    file, generator = open_exported(saved), torch.Generator().manual_seed(0)
    assert file.inputs == [("x", "float32", (None, 4)), ("y", "float32", (None, 4))]
    for rows, sign in ((3, 1), (7, -1)):
        x, y = sign * torch.rand(rows, 4, generator=generator), 12 * torch.rand(rows, 4, generator=generator)
        with torch.no_grad():
            for got, wanted in zip(file.run([x.numpy(), y.numpy()]), Everything()(x, y), strict=True):
                np.testing.assert_array_equal(got, wanted.numpy(), strict=True)


def test_sizes_that_the_file_does_not_declare_are_refused_although_its_operators_would_take_them(saved, monkeypatch):
    file = open_exported(saved)
    for rows in ((4, 1), (2, 2), (10, 10)):
        with pytest.raises(BadInput, match="cannot have the size"):
            file.run(ones(*rows))
    monkeypatch.setenv("QCONVERT_MAX_LOOP_TURNS", "4")
    with pytest.raises(OverLimit):
        file.run(ones(5, 5))


@pytest.mark.parametrize(
    "target",
    [
        *(f"torch.ops.aten.{name}.default" for name in ("from_file", "save", "_print", "missing")),
        *("torch.ops.aten.sin.overloads", "torch.ops.prims.sin.default", "torch.save", "_operator.attrgetter"),
    ],
)
def test_only_operators_that_touch_no_file_are_called(saved, target):
    with pytest.raises(Unsupported, match=f"it calls {target},"):
        open_exported(edited(saved, PROGRAM, "torch.ops.aten.sin.default", target))  # within a branch


@pytest.mark.parametrize(
    ("member", "old", "new", "error", "message"),
    [
        (WEIGHTS, '"use_pickle": false', '"use_pickle": true', BadFile, "zip file is truncated"),
        (WEIGHTS, '"as_int": 4', '"as_int": 400', BadFile, "reach beyond"),
        (WEIGHTS, "weight_0", "../../x", BadFile, "is missing"),
        (PROGRAM, '"major": 8', '"major": 9', Unsupported, "schema 9"),
        (PROGRAM, '"name": "x"', '"name": "w"', BadFile, "nothing has made"),
        (PROGRAM, "{", "[" * 100_000, BadFile, "not JSON"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused(saved, member, old, new, error, message):
    with pytest.raises(error, match=f"edited.pt2: .*{message}"):
        open_exported(edited(saved, member, old, new))


def test_formulas_are_never_evaluated(saved):
    file = open_exported(edited(saved, PROGRAM, "Symbol(", "1 / 0 + Symbol("))
    assert file.run(ones(3, 3))[0].shape == (6, 2)


def test_no_wrong_type_in_the_json_causes_an_internal_error(saved):
    def places(holder):
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            yield holder, key
            if isinstance(holder[key], dict | list) and key != "tensor_values":
                yield from places(holder[key])

    entries, chance, refused = members(saved), random.Random(0), 150
    for member in [PROGRAM, PROGRAM, WEIGHTS] * (refused // 3):
        holder, key = chance.choice(list(places(tree := json.loads(entries[member]))))
        holder[key] = chance.choice([None, True, -1, 10**30, 0.5, "x", [], [[]], {}, {"as_int": 1}, {"as_none": True}])
        with suppress(QconvertError):
            open_exported(write_zip(saved.with_name("mutant.pt2"), entries | {member: json.dumps(tree)})).run(
                ones(3, 3)
            )
            refused -= 1
    assert refused > 50
