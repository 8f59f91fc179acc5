"""torchvision's `nms` and `roi_align` as NonMaxSuppression and RoiAlign, whose edge cases differ from theirs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import opset20 as op

from qconvert.export.boxes import NMS, ROI_ALIGN

ALL = np.iinfo(np.int32).max


def _constant(values: Any, dtype: Any = np.int64) -> Any:
    tensor: Any = ir.tensor(np.array(values, dtype))
    return op.Constant(value=tensor)


def _columns(matrix: Any, start: int, stop: int) -> Any:
    return op.Slice(matrix, _constant([start]), _constant([stop]), _constant([1]))


def _nms(boxes: Any, scores: Any, classes: Any, iou_threshold: float, limit: int | None) -> Any:
    first_axis, most = _constant([0]), _constant([ALL if limit is None else limit])
    # torchvision compares with a double. For float32 overlaps, that is the same as the float32 at or below it.
    threshold = np.float32(min(iou_threshold, 1))
    threshold = np.nextafter(threshold, np.float32(0)) if float(threshold) > iou_threshold else threshold
    options = most, _constant([threshold], np.float32)
    boxes = op.Unsqueeze(_without_improper_boxes(boxes), first_axis)
    scores = op.Where(op.IsNaN(scores), _constant(np.inf, np.float32), scores)  # as torch sorts
    if classes is None:
        selected = op.NonMaxSuppression(boxes, op.Unsqueeze(scores, _constant([0, 1])), *options)
        return op.Gather(selected, _constant(2), axis=1)
    # Each class gets a row of scores, in which the boxes of the others are not above the threshold.
    absent, lowest = _constant([-np.inf], np.float32), _constant(np.finfo(np.float32).min, np.float32)
    is_member = op.Equal(op.Unsqueeze(_distinct(classes), _constant([1])), classes)
    rows = op.Unsqueeze(op.Where(is_member, op.Max(scores, lowest), absent), first_axis)
    kept = op.Gather(op.NonMaxSuppression(boxes, rows, *options, absent), _constant(2), axis=1)
    kept = op.TopK(kept, op.Shape(kept), largest=0)[0]  # so that equal scores come in the order of their boxes
    return op.Gather(kept, op.TopK(op.Gather(scores, kept), op.Min(op.Shape(kept), most))[1])


def _without_improper_boxes(boxes: Any) -> Any:
    """For torchvision, a box that is inverted or not finite overlaps no other. ONNX would swap its corners."""
    sides, zero = op.Sub(_columns(boxes, 2, 4), _columns(boxes, 0, 2)), _constant(0, np.float32)
    is_side = op.And(op.Greater(sides, zero), op.Less(sides, _constant(np.inf, np.float32)))
    return op.Where(op.And(_columns(is_side, 0, 1), _columns(is_side, 1, 2)), boxes, zero)


def _distinct(classes: Any) -> Any:
    """With 0 among them, so that there is one even without boxes."""
    return op.Unique(op.Concat(classes, _constant([0]), axis=0))[0]


def _roi_align(x: Any, rois: Any, size: Sequence[int], sampling_ratio: int, aligned: bool) -> Any:
    images: Any = op.Cast(op.Gather(rois, _constant(0), axis=1), to=ir.DataType.INT64)
    corners = _columns(rois, 1, 5)
    if aligned and sampling_ratio <= 0:  # an inverted box then has no samples, and onnxruntime fails unless it is empty
        starts = _columns(rois, 1, 3)
        corners = op.Concat(starts, op.Max(starts, _columns(rois, 3, 5)), axis=1)
    return op.RoiAlign(
        x,
        corners,
        images,
        output_height=size[0],
        output_width=size[1],
        sampling_ratio=max(sampling_ratio, 0),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
    )


TRANSLATIONS = {NMS: _nms, ROI_ALIGN: _roi_align}
