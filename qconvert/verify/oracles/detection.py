"""torchvision's operators for detection models."""

import numpy as np

from qconvert.model.arrays import Array
from qconvert.verify.oracles import ort
from qconvert.verify.oracles.answer import Answer, Context, Integers, in_float, oracle


@oracle()
def nms(context: Context, boxes: Array | Integers, scores: Array | Integers, iou_threshold: float) -> Answer:
    boxes, scores = (each.values if isinstance(each, Integers) else each for each in (boxes, scores))
    if boxes.dtype == np.float64 or not 0 <= iou_threshold <= 1:  # NonMaxSuppression takes neither
        return Answer("NumPy", _suppressed_one_by_one(boxes, scores, iou_threshold))
    # onnxruntime would swap the corners of an inverted box. For torchvision, such a box overlaps no other.
    is_box = (boxes[:, 2:] > boxes[:, :2]).all(1, keepdims=True) & np.isfinite(boxes).all(1, keepdims=True)
    corners = np.where(is_box, boxes, 0).astype(np.float32)
    ranks = np.unique(scores, return_inverse=True)[1].astype(np.float32)  # NaN ranks highest, as in torch
    # torchvision compares with a double. For float32 overlaps, that is the same as the float32 at or below it.
    threshold = np.float32(iou_threshold)
    threshold = np.nextafter(threshold, np.float32(0)) if float(threshold) > iou_threshold else threshold
    kept = ort.run("NonMaxSuppression", corners[None], ranks[None, None], np.array([len(boxes)]), [threshold])
    return Answer("NonMaxSuppression", kept[:, 2])


def _suppressed_one_by_one(boxes: Array, scores: Array, iou_threshold: float) -> Array:
    boxes = boxes.astype(np.result_type(boxes, np.float32))
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    left, kept = np.argsort(-np.unique(scores, return_inverse=True)[1], kind="stable"), []
    while left.size:
        best, left = left[0], left[1:]
        sides = np.minimum(boxes[best, 2:], boxes[left, 2:]) - np.maximum(boxes[best, :2], boxes[left, :2])
        shared = np.fmax(sides, 0).prod(1)
        overlaps = shared / (areas[best] + areas[left] - shared)
        left = left[~(overlaps.astype(np.float64) > iou_threshold)]
        kept.append(best)
    return np.array(kept, np.int64)


@oracle()
def roi_align(
    context: Context,
    x: Array | Integers,
    rois: Array | Integers,
    spatial_scale: float,
    height: int,
    width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Answer:
    values, boxes = (each.real() if isinstance(each, Integers) else each for each in (x, rois))
    if not np.isfinite(boxes).all():
        raise ort.NoAnswer("its boxes hold NaN or infinity")
    values, boxes = (each.astype(np.result_type(each, np.float32)) for each in (values, boxes))  # widens float16
    images = np.zeros(len(boxes), np.int64) if isinstance(x, Integers) else boxes[:, 0].astype(np.int64)
    corners = boxes[:, 1:]
    if aligned and sampling_ratio <= 0:  # an inverted box then has no samples, and onnxruntime fails unless it is empty
        corners = np.hstack([corners[:, :2], np.maximum(corners[:, :2], corners[:, 2:])])
    real = ort.run(
        "RoiAlign",
        values,
        corners,
        images,
        spatial_scale=float(spatial_scale),
        output_height=height,
        output_width=width,
        sampling_ratio=max(sampling_ratio, 0),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
    )
    return in_float("RoiAlign", real, x.qparams) if isinstance(x, Integers) else Answer("RoiAlign", real)
