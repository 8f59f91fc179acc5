"""`unpack --to plain` gives every scale of an activation, wherever the file has it."""

import json

import numpy as np
import pytest
import torch
from cases import CASES, ROOT, members
from torch import nn

import qconvert
from qconvert.formats.plain import plain_tensors
from qconvert.formats.torchscript.activation_scales import SCALE_POSITIONS
from qconvert.model.catalog import SUPPORTED

pytestmark = pytest.mark.filterwarnings("ignore")


def qparams_of(path):
    tensors = plain_tensors(qconvert.read(path), dequantize=False)
    names = [name.removesuffix(".scale") for name in tensors if name.endswith(".scale")]
    return {name: (np.float32(tensors[f"{name}.scale"].item()), tensors[f"{name}.zero_point"].item()) for name in names}


@pytest.mark.parametrize(
    "path", sorted(CASES.glob("*/convnet/[tfm]*.pt*")), ids=lambda path: str(path.relative_to(CASES))
)
def test_every_form_has_the_scales_of_the_state_dict(path):
    got, want = qparams_of(path), qparams_of(path.with_name("state_dict.pt"))
    assert len(want) > 3
    assert set(got.values()) == set(want.values())
    if path.stem == "traced":  # a trace does not show which FloatFunctional made a call, but does show a layer
        assert all(got[name] == want[name] for name in qconvert.read(path).layers)


def test_a_pt2e_program_gives_the_scales_of_its_quantizers():
    path, wanted = ROOT / "fixtures/pt2e/torch-2.14/static.pt2", set()
    (program,) = (json.loads(data) for name, data in members(path).items() if name.endswith("models/model.json"))
    for node in program["graph_module"]["graph"]["nodes"]:
        if ".quantize_per_tensor" in node["target"]:
            wanted.add(np.float32(node["inputs"][1]["arg"]["as_float"]))
    assert len(wanted) > 2 and wanted == {scale for scale, _ in qparams_of(path).values()}


@pytest.mark.parametrize("release", ["torch-1.9", "torch-2.13"])
def test_a_pickled_graph_gives_the_scales_of_its_state_dict(release):
    got = plain_tensors(qconvert.read(ROOT / "fixtures/fx" / release / "module.pt"), dequantize=False)
    want = qconvert.read(ROOT / "fixtures/fx" / release / "state_dict.pt").root.attributes
    names = [name for name in want if "scale" in name]
    assert len(names) > 2 and all(np.float32(got[name].item()) == np.float32(want[name].item()) for name in names)


class Literals(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = 0.125

    def forward(self, x):
        if bool(x.sum() > 0):
            scale, zero_point = 0.25, 3
        else:
            scale, zero_point = 0.5, 4
        x = torch.quantize_per_tensor(x, scale, zero_point, torch.quint8)
        x = torch.ao.nn.quantized.functional.hardswish(x, 0.75, 5)
        return torch.ops.quantized.add(torch.ops.quantized.add(x, x, self.step, 6), 2.0).dequantize()


@pytest.mark.old_kernels
def test_scales_on_any_branch_and_in_any_attribute_are_given(tmp_path):
    torch.jit.script(Literals()).save(tmp_path / "model.pt")
    assert qparams_of(tmp_path / "model.pt") == {
        "quantize_per_tensor": (0.25, 3),
        "quantize_per_tensor_1": (0.5, 4),
        "hardswish": (0.75, 5),
        "add": (0.125, 6),
    }


@pytest.mark.old_kernels
def test_the_positions_are_those_of_torchs_schemas():
    positions = {}
    for name in (name for name in SUPPORTED if name.startswith(("aten::", "quantized::", "sparse::"))):
        for schema in torch._C._jit_get_schemas_for_operator(name):
            names = [argument.name.lower() for argument in schema.arguments]
            found = [at for at, word in enumerate(names[1:]) if "zero_point" in word and "scale" in names[at]]
            if found and "per_channel" not in name and len(names) < 10:  # a longer one repeats its geometry
                positions[name] = min(found[0], positions.get(name, 9))
    assert positions == {name: at for name, at in SCALE_POSITIONS.items() if name in SUPPORTED}
