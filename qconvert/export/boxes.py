"""Non-maximum suppression and RoI Align, as operators that stay whole until the ONNX writer translates them."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qconvert.backends import boxes as kernels
from qconvert.errors import Unsupported
from qconvert.export.operators import all_nodes, call, traced_operator
from qconvert.ir import Graph, Node, Value

CHOICE = "float operators"  # the `op` of a `layer_output` that names an operand of a choice
MOST_BOXES_AT_ONCE = 1000  # with more, torchvision's `batched_nms` takes one class at a time


def _fake_nms(boxes: Tensor, *_: Any) -> Tensor:
    most = boxes.shape[0] if isinstance(boxes.shape[0], int) else None
    count = 0 if most == 0 else torch.library.get_ctx().new_dynamic_size(max=most)
    return boxes.new_empty(count, dtype=torch.int64)


def nms(
    boxes: Tensor, scores: Tensor, classes: Tensor | None, iou_threshold: float, limit: int | None, stable: bool = False
) -> Tensor:
    """A box suppresses only those of its own class. Of those that are kept, the `limit` best are returned."""
    stable |= classes is None or len(boxes) <= MOST_BOXES_AT_ONCE  # otherwise torchvision leaves ties in any order
    is_kept = torch.zeros_like(scores, dtype=torch.bool)
    classes = torch.zeros_like(scores) if classes is None else classes
    for each in classes.unique():
        (members,) = torch.where(classes == each)
        is_kept[members[kernels.nms(boxes[members], scores[members], iou_threshold)]] = True
    (kept,) = torch.where(is_kept)
    return kept[scores[kept].sort(descending=True, stable=stable).indices][:limit]


NMS = traced_operator(
    "nms(Tensor boxes, Tensor scores, Tensor? classes, float iou_threshold, int? limit) -> Tensor", _fake_nms
)
# The boxes are in the pixels of `x`, so there is no `spatial_scale`.
ROI_ALIGN = traced_operator(
    "roi_align(Tensor x, Tensor rois, int[] size, int sampling_ratio, bool aligned) -> Tensor",
    lambda x, rois, size, *_: x.new_empty(rois.shape[0], x.shape[1], *size),
)
torch.library.register_kernel(NMS, "cpu", nms)  # the self-check runs the graph on real tensors
torch.library.register_kernel(ROI_ALIGN, "cpu", lambda x, rois, *options: kernels.roi_align(x, rois, 1.0, *options))
NAMES = {NMS: "nms", ROI_ALIGN: "roi_align"}


def box_operator(node: Node) -> str | None:
    """torchvision's name for the node's operator, if it is one of these."""
    return NAMES.get(node.args["function"]) if node.op == call.name else None


def is_detector(graph: Graph) -> bool:
    return any(map(box_operator, all_nodes(graph)))


def refuse_box_operators(graph: Graph) -> None:
    for node in all_nodes(graph):
        if name := box_operator(node):
            raise Unsupported(
                f"it calls torchvision::{name}, which this format cannot hold",
                "Export to ONNX, or export a part without it, as with --module backbone.",
                layer=node.layer or None,
            )


def limit_suppression(graph: Graph) -> Graph:
    """Lets `nms` stop at the last box that the model takes, as in `keep[:100]`. It may be given tens of thousands."""
    uses, limits = graph.use_counts(), dict[Value, int]()
    for node in graph.nodes:
        if node.op == "aten::slice.Tensor" and uses[source := node.args["self"]] == 1:
            start, end = node.args.get("start") or 0, node.args.get("end")
            if isinstance(start, int) and isinstance(end, int) and start >= 0 and end > 0:
                limits[source] = end

    def limited(node: Node) -> Node:
        if box_operator(node) != "nms" or node.result not in limits:
            return node
        return replace(node, args=node.args | {"args": [*node.args["args"][:-1], limits[node.result]]})

    return Graph(graph.inputs, list(map(limited, graph.nodes)), graph.outputs)
