"""torchvision's operators and detection models, against what fixtures/detection/record.py recorded from torchvision."""

import json
from collections import defaultdict

import numpy as np
import pytest
import torch
from cases import ROOT
from draws import call_ours
from verify_calls import checked

import qconvert
from qconvert.backends import boxes
from qconvert.errors import BadInput
from qconvert.model.catalog import TORCHVISION
from qconvert.runtime import QTensor
from qconvert.tensors import data_of

pytestmark = pytest.mark.filterwarnings("ignore")
FOLDER = ROOT / "fixtures/detection"
BOXES, SCORES = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 8, 8]]), torch.tensor([0.9, 0.8, 0.7])
IMAGES, ROIS = torch.ones(2, 1, 4, 4), torch.tensor([[1.0, 0, 0, 3, 3]])


def recorded_calls(path=FOLDER / "calls.npz"):
    """Each call as (name, arguments, result). A quantized one is also given as older releases make it."""
    calls = defaultdict(list)
    with np.load(path) as arrays:
        for key, array in arrays.items():
            calls[tuple(key.split()[:2])].append(torch.from_numpy(array) if array.ndim else array.item())
    for (_, name), (a, b, *rest, result) in calls.items():
        yield f"torchvision::{name}", [a, b, *rest], result
        if name == "qnms":
            yield "torchvision::nms", [QTensor(a, 0.3, 5), QTensor(b, 0.1, 2), *rest], result
        if name == "qroi_align":
            yield "torchvision::roi_align", [QTensor(a, *rest[:2]), QTensor(b, *rest[2:4]), *rest[4:]], result


CALLS = list(recorded_calls())


@pytest.mark.parametrize("chunk", [boxes.CHUNK, 1])
def test_the_operators_give_torchvisions_bits(chunk, monkeypatch):
    monkeypatch.setattr(boxes, "CHUNK", chunk)
    assert {name for name, _, _ in CALLS} == TORCHVISION
    for index, (name, args, expected) in enumerate(CALLS):
        result = call_ours(name, args, "exact", "fbgemm")[0]
        torch.testing.assert_close(data_of(result), expected, rtol=0, atol=0, msg=f"call {index}, of {name}")
        assert not isinstance(result, QTensor) or result.qparams == args[0].qparams


def spoilt(result):
    values = data_of(result)
    corner = (-1,) * values.ndim
    values[corner] += 1 if values.dtype == torch.int64 else -3 if values[corner] > 100 else 3
    return result


def test_the_oracles_pass_a_right_result_and_fail_one_wrong_value():
    for index, (name, args, expected) in enumerate(CALLS):
        if expected.numel():
            verdicts = [step.verdict for spoil in (None, spoilt) for step in checked(name, *args, spoil=spoil).steps]
            assert verdicts == ["passed", "failed"], (index, name)


def test_the_oracle_notices_a_missing_box_and_a_neighbouring_index_among_thousands():
    many = torch.arange(3000.0)[:, None] * 2 + torch.tensor([0, 0, 1, 1])
    assert checked("torchvision::nms", many, -many[:, 0], 0.5, spoil=spoilt).steps[0].verdict == "failed"
    assert checked("torchvision::nms", BOXES, SCORES, 0.5, spoil=lambda kept: kept[:0]).steps[0].verdict == "failed"


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("nms", [BOXES, SCORES[:2], 0.5], "shape"),
        ("nms", [BOXES, SCORES.double(), 0.5], "one dtype"),
        ("roi_align", [IMAGES, ROIS[:, 1:], 1.0, 2, 2, 2, False], "shape"),
        ("roi_align", [IMAGES[:1], ROIS, 1.0, 2, 2, 2, False], "none of its 1 images"),
        ("roi_align", [IMAGES, ROIS, 1e9, 2, 2, 0, False], "sampled at more than"),
        ("qroi_align", [IMAGES.byte(), ROIS.byte(), 0.1, 0, 1.0, 0, 1.0, 2, 2, 2, False], "one image"),
    ],
)
def test_bad_arguments_are_refused(name, args, message):
    with pytest.raises(BadInput, match=message):
        call_ours(f"torchvision::{name}", args, "exact", "fbgemm")


@pytest.mark.old_kernels
def test_a_later_call_may_keep_another_number_of_boxes(tmp_path):
    if not hasattr(torch.ops.torchvision, "nms"):  # scripting needs only the schema
        torch.library.define("torchvision::nms", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")

    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = torch.nn.Linear(4, 4)

        def forward(self, corners, scores):
            return self.fc(corners), torch.ops.torchvision.nms(corners, scores, 0.5).size(0)

    torch.jit.script(torch.ao.quantization.quantize_dynamic(Counter())).save(tmp_path / "model.pt")
    model, apart = qconvert.load(tmp_path / "model.pt"), BOXES + torch.tensor([[0], [20], [0]])
    assert [model(corners, SCORES)[1] for corners in (BOXES, BOXES, apart, BOXES)] == [2, 2, 3, 2]


@pytest.mark.parametrize(("name", "operators"), [("faster_rcnn", {"nms", "roi align"}), ("ssd", {"nms"})])
def test_a_detection_model_runs_and_verifies_whole(name, operators, cli, tmp_path):
    model, inputs, outputs = (FOLDER / f"{name}.{suffix}" for suffix in ("pt", "inputs.npz", "outputs.npz"))
    cli("run", model, "--input", inputs, "--engine", "fbgemm", "-o", tmp_path / "found.npz")
    with np.load(tmp_path / "found.npz") as found, np.load(outputs) as expected:
        assert list(found) == list(expected) and len(found) == 6
        for key, array in expected.items():
            assert array.size and found[key].dtype == array.dtype
            np.testing.assert_allclose(found[key], array, atol=0.1 if array.ndim == 2 else 1e-3)  # boxes, in pixels
    report = json.loads(cli("verify", model, "--input", inputs, "--expect", outputs, "--json").out)
    assert {step["verdict"] for step in report["steps"]} == {"passed"}
    assert operators | {"convolution"} <= {step["operator"] for step in report["steps"]}
