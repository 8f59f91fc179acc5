"""torchvision's operators for detection models. They take float or quantized tensors, and need no torchvision."""

from typing import Any

import torch
from torch import Tensor

from qconvert.backends import Backend
from qconvert.backends import boxes as kernels
from qconvert.errors import BadInput
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.operators.movement import int_repr, make_quantized
from qconvert.runtime.registry import ADAPTERS, define
from qconvert.tensors import AnyTensor, QTensor, data_of, type_of


@define("torchvision::nms", "torchvision::qnms")
def nms(backend: Backend, boxes: AnyTensor, scores: AnyTensor, iou_threshold: float) -> Tensor:
    """The indices of the boxes that are kept, best first. For quantized tensors, only the integers are used."""
    _check_dtypes(boxes, scores)
    if len(scores.shape) != 1 or boxes.shape != (*scores.shape, 4):
        raise BadInput(f"nms is given boxes of shape {tuple(boxes.shape)} and scores of shape {tuple(scores.shape)}")
    return kernels.nms(data_of(boxes), data_of(scores), iou_threshold)


@define("torchvision::roi_align")
def roi_align(
    backend: Backend,
    x: AnyTensor,
    rois: AnyTensor,
    spatial_scale: float,
    height: int,
    width: int,
    sampling_ratio: int,
    aligned: bool,
) -> AnyTensor:
    _check_dtypes(x, rois)
    if len(x.shape) != 4 or not all(x.shape[2:]) or rois.shape[1:] != (5,):
        raise BadInput(f"roi_align is given an input of shape {tuple(x.shape)} and boxes of shape {tuple(rois.shape)}")
    if isinstance(rois, QTensor):  # its scale may be too coarse for an image's index, so that is taken as 0
        if x.shape[0] != 1:
            raise BadInput("a quantized roi_align takes one image, as in torchvision", "Give one image at a time.")
        rois = torch.nn.functional.pad(rois.dequantize()[:, 1:], (1, 0))
    if not rois.is_floating_point():
        raise BadInput(f"roi_align is given {type_of(rois).dtype} tensors")
    if not ((rois[:, 0] > -1) & (rois[:, 0] < x.shape[0])).all():
        raise BadInput(f"roi_align is given a box that is in none of its {x.shape[0]} images")
    result = kernels.roi_align(x, rois, spatial_scale, (height, width), sampling_ratio, aligned)
    return x.with_data(result) if isinstance(x, QTensor) else result


def _check_dtypes(a: AnyTensor, b: AnyTensor) -> None:
    if type_of(a).dtype != type_of(b).dtype:
        raise BadInput(f"it is given {type_of(a).dtype} and {type_of(b).dtype}, where torchvision takes one dtype")


def _roi_align_on_integers(
    ops: Dispatcher, x: Tensor, rois: Tensor, scale: float, zero: int, rois_scale: float, rois_zero: int, *rest: Any
) -> Tensor:
    """Later releases of torchvision pass the integers and the qparams separately."""
    operands = make_quantized(ops, x, scale, zero), make_quantized(ops, rois, rois_scale, rois_zero)
    return int_repr(ops, roi_align(ops, *operands, *rest))


ADAPTERS["torchvision::qroi_align"] = _roi_align_on_integers
