"""The peer on a GPU: the same graph in float16, channels last, with nothing quantized, as a CUDA graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qconvert.backends import Backend, Kernel
from qconvert.backends.exact import float_layer
from qconvert.backends.triton.cuda_graphs import GraphPool, Run
from qconvert.errors import Unsupported
from qconvert.ir import Node
from qconvert.ir.ops import op_def
from qconvert.model import Convolution, HalfLinear
from qconvert.model.static_calls import Weighted
from qconvert.runtime import CompiledModel
from qconvert.runtime.executor import ExecutionPlan, bind_kernel, operator_of, with_tensors
from qconvert.tensors import from_array, placeholder


def in_float16(compiled: CompiledModel, method: str, args: list[Any], kwargs: dict[str, Any]) -> Callable[[], Any]:
    capture = compiled.graph_of(method, args, kwargs)
    if capture.unsupported_reason:
        raise Unsupported(f"the call has no graph, since {capture.unsupported_reason}")
    graph = capture.graph
    if any(value.storage.is_external and value.type.is_quantized for value in graph.last_uses()):
        raise Unsupported("it needs float inputs and constants")
    run: Run = ExecutionPlan(graph, partial(_bind_float16, compiled.backend)).run
    if compiled.device.type == "cuda":
        run = GraphPool(compiled.device).replaying(graph, run)
    return partial(run, capture.inputs)


def _bind_float16(backend: Backend, node: Node) -> Kernel:
    """Returns a kernel that takes and returns float16 wherever the node has a quantized tensor."""
    operator, args = operator_of(node), with_tensors(node, lambda value: placeholder(value.type))
    if node.op in KERNELS:
        return KERNELS[node.op]
    if op_def(node.op).takes_floats:
        layer = _layer_kernel(args["layer"], args["x"].ndim - 2, backend.device)
        return lambda x: layer(x.half()).float()
    if op_def(node.op).mode == "static":
        kernel = _layer_kernel(args["layer"], len(args["x"].shape) - 2, backend.device)
    elif operator.float_op:
        float_kernel = operator.float_kernel(args)
        kernel = lambda *tensors: float_kernel(*map(Tensor.half, tensors))  # noqa: E731
    elif any(value.type.is_quantized for value in (*node.inputs, *node.outputs)):
        raise Unsupported(f"there is no float16 form of {node.op}")
    else:
        return bind_kernel(backend, node)
    return (lambda *tensors: kernel(*tensors).relu_()) if args.get("relu") else kernel


def _as_half(values: Tensor) -> Tensor:
    return values.to(torch.float16, memory_format=torch.channels_last if values.ndim == 4 else torch.preserve_format)


def _layer_kernel(layer: Weighted | HalfLinear, rank: int, device: torch.device) -> Kernel:
    layer = layer.with_rank(rank) if isinstance(layer, Convolution) else layer
    weight = _as_half(from_array(layer.weight if isinstance(layer, HalfLinear) else layer.weight.dequantize(), device))
    bias = None if layer.bias is None else from_array(layer.bias, device).half()
    return float_layer(layer, weight, bias)


KERNELS: dict[str, Kernel] = {
    "quantize": _as_half,
    "dequantize": Tensor.float,
    "assign": Tensor.copy_,
    **dict.fromkeys(["int_repr", "make_quantized"], lambda x: x),
}
