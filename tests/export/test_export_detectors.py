"""Detectors in ONNX, against what fixtures/detection/record.py recorded from torchvision."""

import sys
from types import ModuleType

import numpy as np
import onnx
import pytest
import torch
from cases import ROOT
from small_models import Base, X, opened, runner
from torch import Tensor, nn

import qconvert
from qconvert.agreement import Tolerance
from qconvert.backends import boxes as kernels
from qconvert.errors import CheckFailed, Unsupported
from qconvert.export.boxes import NMS, ROI_ALIGN
from qconvert.export.checks.detections import compare_detections
from qconvert.export.exporter import export
from qconvert.export.onnx import retracing
from qconvert.export.passes.resampling import image_as_torch
from qconvert.frontends import compile_model
from qconvert.ir import Graph, TensorType, Value

pytestmark = pytest.mark.filterwarnings("ignore")
FOLDER = ROOT / "fixtures/detection"
POOLING = "float spatial_scale, int height, int width, int sampling_ratio, bool aligned) -> Tensor"
SCHEMAS = {
    "nms": "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
    "qnms": "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
    "roi_align": f"(Tensor input, Tensor rois, {POOLING}",
    "qroi_align": f"(Tensor input, Tensor rois, float scale, int zero, float rois_scale, int rois_zero, {POOLING}",
}


@pytest.fixture
def torchvision_operators():
    """Scripting needs only the schemas. A float class runs `nms` too."""
    for name, schema in SCHEMAS.items():
        if not hasattr(torch.ops.torchvision, name):
            torch.library.define(f"torchvision::{name}", schema)
    with torch.library._scoped_library("torchvision", "IMPL") as library:
        library.impl("nms", kernels.nms, "CPU")
        yield


def arrays_in(name):
    with np.load(FOLDER / name) as arrays:
        return list(map(torch.from_numpy, arrays.values()))


def random_boxes(count, span=60):
    corners = torch.rand(count, 2) * span - span / 3
    return torch.cat([corners, corners + torch.rand(count, 2) * 30], 1)


def assert_same_detections(found, expected):
    assert len(found) == len(expected)
    for got, wanted in zip(found, expected, strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=0.1 if wanted.ndim == 2 else 2e-3)  # boxes, in pixels


@pytest.mark.old_kernels
def test_the_operators_give_torchvisions_results(torchvision_operators, tmp_path):
    calls = {}
    with np.load(FOLDER / "calls.npz") as arrays:
        for key, array in arrays.items():
            calls.setdefault(tuple(key.split()[:2]), []).append(torch.from_numpy(array) if array.ndim else array.item())
    calls = {key: call for key, call in calls.items() if key[1] != "nms" or call[0].dtype != torch.float64}
    lines = [
        f"torch.ops.torchvision.{name}(x[{2 * index}], x[{2 * index + 1}], {', '.join(map(repr, call[2:-1]))})"
        for index, ((_, name), call) in enumerate(calls.items())
    ]
    model = torch.jit.script(torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4))))
    model.define(f"def every(self, x: List[Tensor]):\n  return [{', '.join(lines)}]\n")
    model.save(tmp_path / "model.pt")
    inputs = [each for call in calls.values() for each in call[:2]]
    with pytest.MonkeyPatch.context() as patch:  # it would look for the ties among sixty batch axes
        patch.setattr("qconvert.export.exporter._Job._batch_axes", lambda *_: set())
        compiled = compile_model(qconvert.read(tmp_path / "model.pt"))
        export(compiled, path := tmp_path / "model.onnx", [inputs], method="every")
    for (key, call), got in zip(calls.items(), runner(path)(*inputs), strict=True):
        errors = (got.double() - call[-1]).abs()
        assert (got.shape, got.dtype) == (call[-1].shape, call[-1].dtype), key
        if key[1] == "qroi_align":  # float noise decides a mean that is halfway between two integers
            assert errors.max() <= 1 and errors.sum() <= 1, key
        else:
            assert (errors <= 1e-5).all(), key
    assert {"NonMaxSuppression", "RoiAlign"} <= {node.op_type for node in onnx.load(path).graph.node}


def test_batched_nms_chooses_as_torchvision_for_any_number_of_boxes(tmp_path):
    """Up to 1,000 boxes it moves the classes apart, and then those with negative corners still suppress each other."""
    model = compile_model(qconvert.read(FOLDER / "functions.pt"))

    def drawn(count):
        return random_boxes(count) - 60, torch.randint(50, (count,)).float(), torch.randint(-1, 3, (count,)) * 2

    export(model, path := tmp_path / "model.onnx", drawn(30))
    run = runner(path)
    for given in map(drawn, (0, 1, 1000, 1001)):
        (got,), wanted = run(*given), model.call("forward", given, {})
        assert torch.equal(got.sort().values, wanted.sort().values) and torch.equal(given[1][got], given[1][wanted])
        assert len(given[0]) > 1000 or torch.equal(got, wanted)  # with more, torch leaves equal scores in any order


@pytest.mark.slow
def test_masks_are_pasted_as_by_torchvision(tmp_path):
    model = compile_model(qconvert.read(FOLDER / "functions.pt"))
    boxes = torch.tensor([[0, 0, 30, 20], [3.5, 2.2, 9.9, 19], [7, 7, 7.1, 7.1], [28, 0, 30, 1.5]])
    masks = torch.rand(4, 1, 6, 6)
    export(model, path := tmp_path / "model.onnx", [masks, boxes], method="paste")
    for count in 4, 0:
        given = masks[:count], boxes[:count]
        torch.testing.assert_close(runner(path)(*given)[0], model.call("paste", given, {}), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", [pytest.param("faster_rcnn", marks=pytest.mark.slow), "ssd"])
def test_a_scripted_detector_gives_torchvisions_boxes_for_two_images(name, cli, tmp_path):
    cli("export", FOLDER / f"{name}.pt", "--input", FOLDER / f"{name}.inputs.npz", "-o", path := tmp_path / "m.onnx")
    assert_same_detections(runner(path)(*arrays_in(f"{name}.inputs.npz")), arrays_in(f"{name}.outputs.npz"))
    assert not path.with_suffix(".state.npz").exists()  # it assigns its anchors at each call, but never others


@pytest.mark.slow
def test_a_traced_mask_rcnn_gives_torchvisions_masks_at_two_sizes(tmp_path):
    arrays, model = arrays_in("mask_rcnn.calls.npz"), compile_model(qconvert.read(FOLDER / "mask_rcnn.pt"))
    export(model, path := tmp_path / "model.onnx", arrays[:1], dynamic=[("image", 1), ("image", 2)])
    for image, *expected in arrays[:5], arrays[5:]:
        assert_same_detections(runner(path)(image), expected)


class Resizing(Base):
    def forward(self, x):
        scale = float(57 / torch.tensor(x.size(0)).float()) if torch.jit.is_scripting() else 57 / x.size(0)
        return nn.functional.interpolate(self.fc(x).t()[None], scale_factor=scale, recompute_scale_factor=True)


@pytest.mark.old_kernels
@pytest.mark.parametrize("source", ["script", "state dict"])
def test_a_size_that_is_computed_in_floats_is_rounded_as_in_python(source, tmp_path):
    compiled, model = opened(Resizing, source, tmp_path)
    export(compiled, path := tmp_path / "model.onnx", [X], dynamic=[("x", 0)])
    model = torch.jit.load(tmp_path / "source.pt") if source == "script" else model
    run, inputs = runner(path), [torch.rand(length, 4) for length in range(1, 120)]
    lengths = [run(x)[0].shape[-1] for x in inputs]
    assert lengths == [model(x).shape[-1] for x in inputs] and set(lengths) == {56, 57}


@pytest.mark.old_kernels  # with several threads, torch 2.16 rounds otherwise
@pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="other kernels round otherwise")
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("size", [(20, 31), (57, 130), (150, 83)])
def test_an_image_is_resized_with_torchs_bits(size, threads):
    image, usual = torch.randn(1, 3, 57, 83, generator=torch.Generator().manual_seed(0)), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        wanted = nn.functional.interpolate(image, size, mode="bilinear")
        assert torch.equal(image_as_torch(torch.empty_like(wanted), image, size, False, None), wanted)
    finally:
        torch.set_num_threads(usual)


class Detector(Base):
    """Rows that are alike in their last column get the same score."""

    def forward(self, x):
        corners = self.fc(x) * 20
        boxes = torch.cat([corners[:, :2], corners[:, :2] + corners[:, 2:].abs() + 3], 1)
        is_found = x[:, 3] > 0
        boxes, scores = boxes[is_found], x[:, 3][is_found]
        scores, best = scores.topk(min(30, scores.size(0)))
        kept = self.suppress(boxes[best], scores)[:10]
        return boxes[best][kept], scores[kept]

    def suppress(self, boxes: Tensor, scores: Tensor) -> Tensor:
        return torch.ops.torchvision.nms(boxes, scores, 0.2)


ROWS = torch.randn(80, 4, generator=torch.Generator().manual_seed(0))
TIED = torch.cat([ROWS[:, :3], ROWS[:, 3:].round()], 1)


@pytest.mark.old_kernels
def test_a_float_class_may_call_torchvision_and_find_no_boxes(torchvision_operators, monkeypatch, tmp_path):
    def batched_nms(boxes, scores, idxs, iou_threshold):
        kept = [torch.where(idxs == each)[0] for each in idxs.unique()]
        kept = [rows[torch.ops.torchvision.nms(boxes[rows], scores[rows], iou_threshold)] for rows in kept]
        kept = torch.cat([idxs[:0], *kept])
        return kept[scores[kept].argsort(descending=True)]

    home, importer = ModuleType("torchvision.ops.boxes"), ModuleType("users_detector")
    for module in home, importer:
        module.batched_nms = batched_nms
        monkeypatch.setitem(sys.modules, module.__name__, module)

    class ByClass(Detector):
        def suppress(self, boxes, scores):
            return importer.batched_nms(boxes + 500, scores, (boxes[:, 0] > 0).long(), 0.2)

    compiled, model = opened(ByClass, "state dict", tmp_path)
    export(compiled, path := tmp_path / "model.onnx", [ROWS])
    for x in ROWS.flip(1), -ROWS.abs():
        assert_same_detections(runner(path)(x), model(x))
    assert importer.batched_nms is batched_nms and model(x)[0].shape == (0, 4)


@pytest.mark.old_kernels
def test_tied_scores_are_no_fault_of_the_file_but_are_reported(torchvision_operators, tmp_path):
    compiled, _ = opened(Detector, "state dict", tmp_path)
    with pytest.warns(qconvert.errors.QconvertWarning, match=r"\d of the model's \d+ detections .* equal scores"):
        export(compiled, tmp_path / "model.onnx", [TIED])
    with pytest.raises(CheckFailed, match="detections are among"):
        export(compiled, tmp_path / "strict.onnx", [TIED], tolerance=Tolerance(0.01, 0.01))


@pytest.mark.old_kernels
@pytest.mark.parametrize("threshold", [0.0, pytest.param(0.9, marks=pytest.mark.slow)])
def test_tied_scores_do_not_excuse_a_wrong_nms(threshold, torchvision_operators, monkeypatch, tmp_path):
    right = retracing.TRANSLATIONS[NMS]
    monkeypatch.setitem(retracing.TRANSLATIONS, NMS, lambda a, b, c, _, limit: right(a, b, c, threshold, limit))
    with pytest.raises(CheckFailed):
        export(opened(Detector, "state dict", tmp_path)[0], tmp_path / "model.onnx", [TIED])
    assert not (tmp_path / "model.onnx").exists()


@pytest.mark.slow
def test_a_wrong_roi_align_is_named(monkeypatch, cli, tmp_path):
    right = retracing.TRANSLATIONS[ROI_ALIGN]
    monkeypatch.setitem(
        retracing.TRANSLATIONS, ROI_ALIGN, lambda x, rois, size, _, aligned: right(x, rois, size, 3, aligned)
    )
    example = "--input", FOLDER / "faster_rcnn.inputs.npz"
    error = cli("export", FOLDER / "faster_rcnn.pt", *example, "-o", tmp_path / "model.onnx", status=1).err
    assert "the first layer that differs is roi_heads.box_roi_pool" in error


def test_detections_are_paired_within_each_image():
    graph = Graph([], [], [Value(TensorType("", (0,), ())) for _ in range(4)])
    boxes, labels = np.arange(40, dtype=np.float32).reshape(10, 4), np.arange(10)
    expected = [boxes, labels] * 2

    def error(*found):
        return compare_detections(graph, found, expected, Tolerance()).mean_error

    assert error(boxes[::-1], labels[::-1], boxes, labels) == 0
    assert error(boxes[1:], labels[1:], boxes, labels) == pytest.approx(1 / 20)
    assert error(boxes[::-1], labels, boxes, labels) == error(boxes[:0], labels[:0], boxes, labels) == 0.5
    assert error(boxes[[0] * 10], labels[[0] * 10], boxes, labels) == pytest.approx(9 / 20)


@pytest.mark.old_kernels
@pytest.mark.parametrize("suffix", [".pt2", ".tflite", pytest.param(".pte", marks=pytest.mark.slow)])
def test_other_formats_refuse_a_detector(suffix, torchvision_operators, tmp_path):
    pytest.importorskip({".pt2": "torch", ".tflite": "ai_edge_litert", ".pte": "executorch"}[suffix])
    with pytest.raises(Unsupported, match=r"torchvision::nms, which this format cannot hold. Export to ONNX"):
        export(opened(Detector, "script", tmp_path)[0], tmp_path / f"model{suffix}", [ROWS])
    assert [each.name for each in tmp_path.iterdir()] == ["source.pt"]


@pytest.mark.old_kernels
def test_an_example_without_detections_is_refused(torchvision_operators, tmp_path):
    with pytest.raises(Unsupported, match=r"only empty tensors .* an image with objects"):
        export(opened(Detector, "script", tmp_path)[0], tmp_path / "model.onnx", [-ROWS.abs()])
