"""Rewrites the nodes of a .pt2's graph with TorchScript's operators, and inlines its subgraphs."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from qconvert.errors import BadFile, Unsupported
from qconvert.folding.graphs import GET_ITEM, NodeRecorder
from qconvert.formats.pt2.container import IN_TORCH
from qconvert.formats.pt2.program import TorchConstant
from qconvert.ir import Graph, Value
from qconvert.model.arrays import require
from qconvert.model.checks import checked_call
from qconvert.script.values import DTYPE_NAMES, MEMORY_FORMATS, leaves, map_leaves

CONSTANTS = {name: code for names in (DTYPE_NAMES, MEMORY_FORMATS, ["strided"]) for code, name in enumerate(names)}
LARGEST_EXPONENT = 16


def add_graph(emit: NodeRecorder, graph: Graph, *inputs: Any) -> list[Any]:
    """Emits the graph's nodes for the given inputs, and returns its outputs."""
    require(len(inputs) == len(graph.inputs), "it is damaged: a subgraph is given the wrong inputs")
    values, use_counts = dict(zip(graph.inputs, inputs, strict=True)), graph.use_counts()

    def operand(leaf: Any) -> Any:
        match leaf:
            case Value():
                require(leaf in values, "it is damaged: it uses a value that nothing has made")
                return values[leaf]
            case TorchConstant(name) if name not in CONSTANTS:
                raise Unsupported(f"it computes in {name}", IN_TORCH)
            case TorchConstant(name):
                return CONSTANTS[name]
            case complex():
                return emit("Complex", leaf.real, leaf.imag)
        return leaf

    for node in graph.nodes[:-1]:
        args, kwargs = map_leaves(operand, (node.positional, node.keywords))
        name, count, emit.layer = _name(node.op), len(node.outputs), _layer_name(emit, node.layer, args)
        if name in WRAPPERS:
            results = list(leaves(checked_call(WRAPPERS[name], [emit, *args], kwargs, name)))
            require(len(results) == count, "it is damaged: a node's outputs are not those of its subgraph")
        elif name in WITH_EXTRA_RESULTS and count and not any(use_counts[each] for each in node.outputs[1:]):
            results = [checked_call(WITH_EXTRA_RESULTS[name], [emit, *args], kwargs, name)]
        else:
            result = _result(emit, name, args, kwargs)
            results = [result] if count == 1 else [emit(GET_ITEM, result, index) for index in range(count)]
        values.update(zip(node.outputs, results, strict=False))
    return map_leaves(operand, graph.nodes[-1].positional)


def _result(emit: NodeRecorder, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if name.startswith("higher_order::") or Graph in map(type, args):
        raise Unsupported(f"its graph has control flow ({name.partition('::')[2]})", IN_TORCH)
    if name in REWRITES:
        return checked_call(REWRITES[name], [emit, *args], kwargs, name)
    if name.startswith("quantized_decomposed::") and kwargs.pop("out_dtype", None) not in (None, CONSTANTS["float32"]):
        raise Unsupported("it dequantizes to another dtype than float32", IN_TORCH)
    return None if name in NOT_NEEDED else emit(RENAMED.get(name, name), *args, **kwargs)


def _layer_name(emit: NodeRecorder, module: str, args: list[Any]) -> str:
    """Names a node's layer. If a module such as attention applies a child's weights, the bias's path gives it."""
    paths = [emit.graphs.path_of(each) for each in leaves(args) if isinstance(each, np.ndarray)]
    owners = [found[1] for path in paths if (found := re.fullmatch(r"(.+?)[._](weight_)?bias", path))]
    return next((each for each in owners if not module or each.startswith(f"{module}.")), module)


def _name(target: str) -> str:
    """Returns `add` for ATen's add, `namespace::name` for another operator, and a Python function's name as it is."""
    if found := re.fullmatch(r"torch\.ops\.(\w+)\.(\w+)(\.\w+)?", target):
        if found[1] in ("method", "prim", "qconvert"):  # these namespaces never occur in an exported graph
            raise BadFile(f"it is damaged: it calls {target}")
        return found[2] if found[1] == "aten" else f"{found[1]}::{found[2]}"
    if target not in RENAMED and target not in REWRITES:
        raise Unsupported(f"it calls {target}, which qconvert does not run", IN_TORCH)
    return target


def _power(emit: NodeRecorder, base: Any, exponent: Any) -> Any:
    """An integer power becomes products, since TorchScript's `pow` of two integers is a float."""
    if type(exponent) is not int or not 0 <= exponent <= LARGEST_EXPONENT:
        return emit("pow", base, exponent)
    result: Any = 1
    for _ in range(exponent):
        result = emit("mul", result, base)
    return result


def _autocast(
    emit: NodeRecorder, device: str, dtype: Any, enabled: bool, cache: Any, graph: Graph, *inputs: Any
) -> Any:
    if enabled:
        raise Unsupported("a part of its graph runs under autocast", IN_TORCH)
    return add_graph(emit, graph, *inputs)


def _without_gradients(emit: NodeRecorder, enabled: bool, graph: Graph, *inputs: Any) -> Any:
    return add_graph(emit, graph, *inputs)


def _assertion(emit: NodeRecorder, condition: Any, assert_msg: str = "") -> None:
    emit.check(emit("Bool", condition), assert_msg)


def _renamed(name: str) -> Callable[..., Value]:
    return lambda emit, /, *args, **kwargs: emit(name, *args, **kwargs)


def _batch_norm(emit: NodeRecorder, x: Any, weight: Any, bias: Any, *rest: Any) -> Value:
    """The overload without running statistics omits the mean and the variance, which come first in `rest`."""
    return emit("batch_norm", x, weight, bias, *[None] * (5 - len(rest)), *rest, False)


WRAPPERS: dict[str, Callable[..., Any]] = {
    "higher_order::wrap_with_autocast": _autocast,
    "higher_order::wrap_with_set_grad_enabled": _without_gradients,
}
# These operators only tell a compiler what it may assume. Sizes are checked by separate nodes.
NOT_NEEDED = {"_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size"}
RENAMED = {
    **{f"_operator.{name}": name for name in "eq ne le ge lt gt neg add sub mul floordiv".split()},
    **{f"_operator.{name}": f"__{name.rstrip('_')}__" for name in "and_ or_ lshift rshift getitem".split()},
    **{f"math.{name}": name for name in ("floor", "ceil", "sqrt")},
    **{f"sym_{name}": name for name in ("size", "numel", "stride")},
    **{f"torch.sym_{name}": f"prim::{name}" for name in ("max", "min")},
    **dict.fromkeys(("math.trunc", "torch.sym_int"), "Int"),
    **dict.fromkeys(("torch._sym_sqrt", "torch.sym_sqrt"), "sqrt"),
    "_operator.truediv": "div",
    "_operator.mod": "remainder",
    "torch.sym_float": "Float",
    "torch.sym_not": "__not__",
    "torch.sym_sum": "sum",
    "_local_scalar_dense": "item",
    "_unsafe_index": "index",
    "lift_fresh_copy": "clone",
}
REWRITES: dict[str, Callable[..., Any]] = {
    "_operator.pow": _power,
    "_operator.pos": lambda emit, a: a,
    "torch.sym_ite": lambda emit, test, a, b: emit(GET_ITEM, [b, a], emit("Int", test)),
    "_assert_scalar": _assertion,
    "_assert_async": _assertion,
    "_to_copy": lambda emit, x, **options: emit("to", x, **options | {"copy": True}),
    "copy": lambda emit, x, src, non_blocking=False: emit("copy_", emit("clone", x), src),
    "empty_permuted": lambda emit, size, physical_layout, **options: emit("zeros", size, **options),
}
# These core ATen operators also return values for the backward pass. Each function emits only the first result.
WITH_EXTRA_RESULTS: dict[str, Callable[..., Value]] = {
    **{f"max_pool{rank}d_with_indices": _renamed(f"max_pool{rank}d") for rank in (2, 3)},
    **dict.fromkeys(("native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm"), _batch_norm),
    "_native_batch_norm_legit_no_training": lambda emit, x, weight, bias, mean, variance, momentum, eps: _batch_norm(
        emit, x, weight, bias, mean, variance, False, momentum, eps
    ),
    "native_layer_norm": _renamed("layer_norm"),
    "native_group_norm": lambda emit, x, weight, bias, batch, channels, pixels, groups, eps: emit(
        "group_norm", x, groups, weight, bias, eps
    ),
    "native_dropout": lambda emit, x, p, train: emit("dropout", x, p, train is not False),
}
