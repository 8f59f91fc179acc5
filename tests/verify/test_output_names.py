"""`--expect` and `--against` pair outputs by their names."""

import json

import numpy as np
import pytest
import safetensors.numpy
import torch

from qconvert.agreement import Tolerance
from qconvert.script.values import NamedValues
from qconvert.verify.end_to_end import comparison
from qconvert.verify.outputs import named_outputs

A, B, C = np.random.default_rng(0).normal(size=(3, 2, 4))
NAMED = {"logits": A, "hidden": B}


def compared(ours, theirs):
    return comparison("expect", "file", named_outputs(ours), named_outputs(theirs), Tolerance())


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (NAMED, {"hidden": B, "logits": A}),
        (NAMED, {"output_hidden": B, "output_logits": A}),
        (NAMED, {"arr_0": A, "arr_1": B}),
        (NamedValues([A, B], NAMED), {"hidden": B, "logits": A}),
        ({"output": A, "state": (B, C)}, {"state_1": C, "state.0": B, "output": A}),
        ((A, {"h": B, "c": C}), {"arr_0": A, "arr_1": {"c": C, "h": B}}),
        ([A * index for index in range(11)], dict(sorted((f"arr_{index}", A * index) for index in range(11)))),
        ({"logits": A}, {"Logits": A}),
    ],
)
def test_each_output_is_compared_with_the_one_of_its_name(ours, theirs):
    assert compared(ours, theirs).worst_error == 0


def test_values_under_each_others_names_fail_although_their_order_is_right():
    assert not compared(NAMED, {"hidden": A, "logits": B}).passed


@pytest.mark.parametrize("names", [("logits", "hiden"), ("HIDDEN", "LOGITS"), ("hidden", "other"), ("logits",)])
def test_names_that_nearly_match_fail_and_are_listed(names):
    found = compared(NAMED, dict(zip(names, (A, B), strict=False)))
    assert not found.passed and f"named {', '.join(names)}, and the model's logits, hidden" in found.summary


@pytest.mark.parametrize("ours", [NAMED, (A, B)])
def test_unrelated_names_are_paired_in_order_and_the_order_is_given(ours):
    found = compared(ours, {"y": A, "x": B})
    assert found.passed and "in the order y, x" in found.summary


class Named(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(4, 4)

    def forward(self, x):
        return {"logits": self.fc(x), "hidden": -x}


class Reordered(Named):
    def forward(self, x):
        return {"hidden": -x, "logits": self.fc(x)}


@pytest.mark.old_kernels
@pytest.mark.filterwarnings("ignore")
def test_files_and_models_whose_outputs_are_in_another_order(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for net in (Named, Reordered):
        torch.manual_seed(0)
        (model := torch.jit.script(torch.ao.quantization.quantize_dynamic(net()))).save(f"{net.__name__}.pt")
    np.save("x.npy", x := A.astype(np.float32))
    safetensors.numpy.save_file({key: y.numpy() for key, y in model(torch.from_numpy(x)).items()}, "y.safetensors")
    cli("export", "Reordered.pt", "--input", "x.npy", "-o", "Reordered.onnx")
    for other in (("--expect", "y.safetensors"), ("--against", "Reordered.pt"), ("--against", "Reordered.onnx")):
        (found,) = json.loads(cli("verify", "Named.pt", "--input", "x.npy", *other, "--json").out)["comparisons"]
        assert found["passed"] and "in the order" not in found["summary"]
