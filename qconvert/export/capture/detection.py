"""What is recorded for torchvision's operators, and for its functions that loop or branch on the number of boxes.

Such a function is known by its name, in TorchScript and in Python alike. The self-check still runs the model's own.
"""

import ast
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional

from qconvert.backends import rounding
from qconvert.errors import Unsupported
from qconvert.export.boxes import MOST_BOXES_AT_ONCE, NMS, ROI_ALIGN
from qconvert.export.capture.recorder import PathRecorder
from qconvert.export.failures import OTHER_PARTS
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.operators.movement import int_repr, make_quantized
from qconvert.script.builtins import BUILTINS
from qconvert.script.program import Program
from qconvert.tensors import AnyTensor, QTensor, data_of, tensors_in
from qconvert.torch_compat import is_fake


def nms(ops: Dispatcher, boxes: AnyTensor, scores: AnyTensor, iou_threshold: float) -> Tensor:
    boxes, scores = (int_repr(ops, each) if isinstance(each, QTensor) else each for each in (boxes, scores))
    return _suppressed(boxes, scores, None, iou_threshold)


def _suppressed(boxes: Tensor, scores: Tensor, classes: Tensor | None, iou_threshold: float) -> Tensor:
    if boxes.dtype == torch.float64:
        raise Unsupported("it gives nms float64 boxes, which ONNX does not take", "Convert them with .float().")
    if not isinstance(iou_threshold, int | float) or not iou_threshold >= 0:
        raise Unsupported("its threshold for nms is negative, or depends on the input", OTHER_PARTS)
    return NMS(boxes.float(), scores.float(), classes, iou_threshold, None)


def roi_align(
    ops: Dispatcher, x: AnyTensor, rois: AnyTensor, spatial_scale: float, height: int, width: int, *options: Any
) -> AnyTensor:
    if isinstance(rois, QTensor):  # there is one image
        corners = (int_repr(ops, rois)[:, 1:].float() - rois.zero_point) * rois.scale
        rois = functional.pad(corners, (1, 0))
    rois = torch.cat([rois[:, :1], rois[:, 1:] * spatial_scale], 1)
    if not isinstance(x, QTensor):
        return ROI_ALIGN(x, rois, [height, width], *options)
    # torchvision scales the mean of the integers and then scales it back, which decides how a tie is rounded.
    means = ROI_ALIGN(int_repr(ops, x).float() - x.zero_point, rois, [height, width], *options)
    steps = means * x.scale * rounding.inverse(x.scale)
    integers = (steps.round() + x.zero_point).clamp(*x.qparams.bounds).to(x.data.dtype)
    return make_quantized(ops, integers, x.scale, x.zero_point)


def _moved_apart(boxes: Tensor, idxs: Tensor) -> Tensor:
    """Each class gets a region of its own. That rounds the corners, and so may decide an overlap at the threshold."""
    highest = functional.pad(boxes.flatten(), (0, 1), value=torch.finfo(boxes.dtype).min).max()  # there may be none
    return boxes + (idxs.to(boxes.dtype) * (highest + 1))[:, None]


def _nms_at_once(original: Any, boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    return _suppressed(_moved_apart(boxes, idxs), scores, None, iou_threshold)


def _batched_nms(original: Any, boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    is_by_class = torch.scalar_tensor(boxes.shape[0], dtype=torch.int64) > MOST_BOXES_AT_ONCE
    boxes = torch.where(is_by_class, boxes, _moved_apart(boxes, idxs))
    return _suppressed(boxes, scores, idxs.long() * is_by_class.long(), iou_threshold)


def _pasted(original: Any, masks: Tensor, boxes: Tensor, im_h: Any, im_w: Any) -> Tensor:
    """Resizes each mask to its box of whole pixels, in an image of zeros. Each axis is a product with a matrix."""

    def weights(first: Tensor, last: Tensor, length: Any, mask_length: int) -> Tensor:
        pixels = torch.arange(length.item() if isinstance(length, Tensor) else length)
        steps = torch.scalar_tensor(mask_length) / (last - first + 1).clamp(min=1).float()
        sources = (((pixels - first).float() + 0.5) * steps - 0.5).clamp(0, mask_length - 1)
        shares = (1 - (sources[:, :, None] - torch.arange(mask_length).float()).abs()).clamp(min=0)
        return shares * ((pixels >= first) & (pixels <= last)).float()[:, :, None]

    left, top, right, bottom = boxes[:, :, None].unbind(1)
    rows, columns = weights(top, bottom, im_h, masks.shape[2]), weights(left, right, im_w, masks.shape[3])
    return torch.bmm(rows, torch.bmm(masks[:, 0], columns.transpose(1, 2)))


def _paste_masks(original: Any, masks: Tensor, boxes: Tensor, img_shape: Any, padding: int = 1) -> Tensor:
    """The masks get a margin of zeros, and the boxes grow in proportion."""
    growth = (masks.shape[-1] + 2 * padding) / masks.shape[-1]
    centers, halves = (boxes[:, 2:] + boxes[:, :2]) * 0.5, (boxes[:, 2:] - boxes[:, :2]) * 0.5 * growth
    grown = torch.cat([centers - halves, centers + halves], 1).long()
    return _pasted(original, functional.pad(masks, [padding] * 4), grown, *img_shape)[:, None]


def _batch_images(original: Any, self: Any, images: list[Tensor], size_divisible: int = 32) -> Tensor:
    """The original rounds the sizes up in floats, and copies each image into the batch in place."""
    largest = [reduce(torch.sym_max, sizes) for sizes in zip(*(each.shape for each in images), strict=True)]
    largest[1:] = [(size + size_divisible - 1) // size_divisible * size_divisible for size in largest[1:]]
    margins = [[size for axis in (2, 1, 0) for size in (0, largest[axis] - each.shape[axis])] for each in images]
    return torch.stack(list(map(functional.pad, images, margins)))


def _decode(recorder: PathRecorder, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """It branches only to skip a `reshape` of no boxes, which works in an export."""
    with recorder.as_if_not_empty():
        return original(*args, **kwargs)


def _stand_ins(recorder: PathRecorder) -> dict[tuple[str, str], Callable[..., Any]]:
    """By the module or class that holds a function, and its name. Each takes the original, and then its arguments."""
    models = "torchvision.models.detection"
    return {
        ("torchvision.ops.boxes", "batched_nms"): _batched_nms,
        ("torchvision.ops.boxes", "_batched_nms_coordinate_trick"): _nms_at_once,
        (f"{models}.roi_heads", "paste_masks_in_image"): _paste_masks,
        (f"{models}.roi_heads", "_onnx_paste_masks_in_image_loop"): _pasted,
        (f"{models}.transform.GeneralizedRCNNTransform", "batch_images"): _batch_images,
        (f"{models}._utils.BoxCoder", "decode"): partial(_decode, recorder),
    }


OPERATORS: dict[str, Callable[..., Any]] = {"nms": nms, "roi_align": roi_align}
# Python's own would hold only for the example's sizes.
SYMBOLIC_BUILTINS: dict[str, dict[str, Callable[..., Any]]] = {
    "torchvision.ops.poolers": {"len": lambda x: x.shape[0] if isinstance(x, Tensor) else len(x)},
    "torchvision.models.detection.transform": {"min": BUILTINS["prim::min"], "max": BUILTINS["prim::max"]},
}


@contextmanager
def with_stand_ins(recorder: PathRecorder, program: Program | None) -> Iterator[None]:
    """Without a `program`, the model is a float class."""
    with ExitStack() as patches:
        for (owner, name), stand_in in _stand_ins(recorder).items():
            if program:
                found = dict.fromkeys(_in_program(program, owner, name), partial(_if_captured, stand_in))
                patches.enter_context(patch.dict(program.stand_ins, found))
            for holder in () if program else _in_python(owner, name):
                patches.enter_context(patch.object(holder, name, _wrapping(stand_in, getattr(holder, name))))
        for module in () if program else SYMBOLIC_BUILTINS.keys() & sys.modules.keys():
            patches.enter_context(patch.dict(vars(sys.modules[module]), SYMBOLIC_BUILTINS[module]))
        yield


def _in_program(program: Program, owner: str, name: str) -> list[ast.FunctionDef]:
    """Torch puts a number into a name that it has compiled before."""
    methods = {f"{each.name}.{key}": node for each in program.classes.values() for key, node in each.methods.items()}
    definitions, wanted = program.functions | methods, f"__torch__.{owner}.{name}"
    return [node for path, node in definitions.items() if re.sub(r"___torch_mangle_\d+\.", "", path) == wanted]


def _in_python(owner: str, name: str) -> list[Any]:
    """The class that has a method, or each module that has imported a function."""
    if owner in sys.modules:
        function, modules = getattr(sys.modules[owner], name, None), list(sys.modules.values())
        return [each for each in modules if function and getattr(each, "__dict__", {}).get(name) is function]
    module, _, class_name = owner.rpartition(".")
    holder = getattr(sys.modules.get(module), class_name, None)
    return [holder] if hasattr(holder, name) else []


def _wrapping(stand_in: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: _if_captured(stand_in, original, *args, **kwargs)


def _if_captured(stand_in: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Another thread may call the function meanwhile, on real tensors."""
    is_captured = any(is_fake(data_of(each)) for each in tensors_in((args, kwargs)))
    return stand_in(original, *args, **kwargs) if is_captured else original(*args, **kwargs)
