"""Turns the nodes of a .pt2's graph into calls of TorchScript's operators."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from qconvert import limits
from qconvert.errors import BadFile, Unsupported
from qconvert.folding.listing import CHECK, GET_ITEM, Call, Listing, Variable
from qconvert.formats import pt2_archive
from qconvert.formats.pt2_archive import Graph, Node, TorchConstant, variables_in
from qconvert.formats.pt2_container import IN_TORCH
from qconvert.model.arrays import require
from qconvert.model.checks import checked_call
from qconvert.script.values import DTYPE_NAMES, leaves, map_leaves

MEMORY_FORMATS = ["contiguous_format", "preserve_format", "channels_last", "channels_last_3d"]
CONSTANTS = {name: code for names in (DTYPE_NAMES, MEMORY_FORMATS, ["strided"]) for code, name in enumerate(names)}
LARGEST_EXPONENT = 16


class Calls:
    def __init__(self, listing: Listing) -> None:
        self.listing, self.calls, self.module = listing, list[Call](), ""
        self._budget = limits.Budget(limits.LISTED_CALLS)

    def emit(self, op: str, /, *args: Any, **kwargs: Any) -> Variable:
        """`op` is ATen's unless it has a namespace."""
        self._budget.spend()
        self.calls.append(Call(op if "::" in op else f"aten::{op}", list(args), kwargs, self.module))
        return self.calls[-1].result

    def check(self, condition: Any, message: str) -> None:
        self.emit(CHECK, condition, True, message)

    def add_graph(self, graph: Graph, inputs: list[Any]) -> list[Any]:
        """Returns its outputs."""
        require(len(inputs) == len(graph.inputs), "it is damaged: a subgraph is given the wrong inputs")
        values = dict(zip(graph.inputs, inputs, strict=True))
        used = set(variables_in([[(node.args, node.kwargs) for node in graph.nodes], graph.outputs]))

        def operand(leaf: Any) -> Any:
            match leaf:
                case pt2_archive.Variable():
                    require(leaf in values, "it is damaged: it uses a value that nothing has made")
                    return values[leaf]
                case TorchConstant(name) if name not in CONSTANTS:
                    raise Unsupported(f"it computes in {name}", IN_TORCH)
                case TorchConstant(name):
                    return CONSTANTS[name]
                case complex():
                    return self.emit("Complex", leaf.real, leaf.imag)
            return leaf

        for node in graph.nodes:
            args, kwargs = map_leaves(operand, (node.args, node.kwargs))
            name, outputs = _name(node.target), node.outputs
            self.module = self._layer_name(node, args)
            if name in WITH_EXTRA_RESULTS and outputs and used.isdisjoint(variables_in(outputs[1:])):
                result, outputs = checked_call(WITH_EXTRA_RESULTS[name], [self, *args], kwargs, name), outputs[:1]
            else:
                result = self._result(name, args, kwargs)
            if name in WRAPPERS:
                _bind_subgraph_results(outputs, result, values)
            else:
                self._bind(outputs[0] if len(outputs) == 1 else outputs, result, values)
        return map_leaves(operand, graph.outputs)

    def _result(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if name in WRAPPERS:
            return checked_call(WRAPPERS[name], [self, *args], kwargs, name)
        if name.startswith("higher_order::") or Graph in map(type, args):
            raise Unsupported(f"its graph has control flow ({name.partition('::')[2]})", IN_TORCH)
        if name in REWRITES:
            return checked_call(REWRITES[name], [self, *args], kwargs, name)
        if name.startswith("quantized_decomposed::") and kwargs.pop("out_dtype", None) not in (
            None,
            CONSTANTS["float32"],
        ):
            raise Unsupported("it dequantizes to another dtype than float32", IN_TORCH)
        return None if name in NOT_NEEDED else self.emit(RENAMED.get(name, name), *args, **kwargs)

    def _bind(self, outputs: Any, result: Any, values: dict[Any, Any]) -> None:
        if isinstance(outputs, pt2_archive.Variable):
            values[outputs] = result
        elif isinstance(outputs, list):
            items = (
                result if isinstance(result, list) else [self.emit(GET_ITEM, result, i) for i in range(len(outputs))]
            )
            for output, item in zip(outputs, items, strict=False):
                self._bind(output, item, values)

    def _layer_name(self, node: Node, args: list[Any]) -> str:
        """A module that applies its children's weights itself, as attention does, is not the layer."""
        paths = [self.listing.path_of(each) for each in leaves(args) if isinstance(each, np.ndarray)]
        owners = [found[1] for path in paths if (found := re.fullmatch(r"(.+?)[._](weight_)?bias", path))]
        return next((each for each in owners if not node.module or each.startswith(f"{node.module}.")), node.module)


def _bind_subgraph_results(outputs: Any, results: Any, values: dict[Any, Any]) -> None:
    """They must be nested alike. Otherwise a tensor's rows could be taken for the items of a tuple."""
    if isinstance(outputs, list) or isinstance(results, list):
        fits = isinstance(outputs, list) and isinstance(results, list) and len(outputs) == len(results)
        require(fits, "it is damaged: a node's outputs are not those of its subgraph")
        for output, result in zip(outputs, results, strict=True):
            _bind_subgraph_results(output, result, values)
    elif isinstance(outputs, pt2_archive.Variable):
        values[outputs] = results


def _name(target: str) -> str:
    """An operator's name without its namespace if that is ATen, and any other function's as it is."""
    if found := re.fullmatch(r"torch\.ops\.(\w+)\.(\w+)(\.\w+)?", target):
        if found[1] in ("method", "prim", "qconvert"):  # TorchScript's own, which no graph calls
            raise BadFile(f"it is damaged: it calls {target}")
        return found[2] if found[1] == "aten" else f"{found[1]}::{found[2]}"
    if target not in RENAMED and target not in REWRITES:
        raise Unsupported(f"it calls {target}, which qconvert does not run", IN_TORCH)
    return target


def _power(calls: Calls, base: Any, exponent: Any) -> Any:
    """TorchScript's power of integers is a float."""
    if type(exponent) is not int or not 0 <= exponent <= LARGEST_EXPONENT:
        return calls.emit("pow", base, exponent)
    result: Any = 1
    for _ in range(exponent):
        result = calls.emit("mul", result, base)
    return result


def _autocast(calls: Calls, device: str, dtype: Any, enabled: bool, cache: Any, graph: Graph, *inputs: Any) -> Any:
    if enabled:
        raise Unsupported("a part of its graph runs under autocast", IN_TORCH)
    return calls.add_graph(graph, list(inputs))


def _without_gradients(calls: Calls, enabled: bool, graph: Graph, *inputs: Any) -> Any:
    return calls.add_graph(graph, list(inputs))


def _assertion(calls: Calls, condition: Any, assert_msg: str = "") -> None:
    calls.check(calls.emit("Bool", condition), assert_msg)


def _renamed(name: str) -> Callable[..., Variable]:
    return lambda calls, /, *args, **kwargs: calls.emit(name, *args, **kwargs)


def _batch_norm(calls: Calls, x: Any, weight: Any, bias: Any, *rest: Any) -> Variable:
    """The overload without running statistics leaves out the first two of the rest."""
    return calls.emit("batch_norm", x, weight, bias, *[None] * (5 - len(rest)), *rest, False)


WRAPPERS: dict[str, Callable[..., Any]] = {
    "higher_order::wrap_with_autocast": _autocast,
    "higher_order::wrap_with_set_grad_enabled": _without_gradients,
}
# These tell a compiler what it may assume. The checks of sizes are nodes of their own.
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
    "_operator.pos": lambda calls, a: a,
    "torch.sym_ite": lambda calls, test, a, b: calls.emit(GET_ITEM, [b, a], calls.emit("Int", test)),
    "_assert_scalar": _assertion,
    "_assert_async": _assertion,
    "_to_copy": lambda calls, x, **options: calls.emit("to", x, **options | {"copy": True}),
    "copy": lambda calls, x, src, non_blocking=False: calls.emit("copy_", calls.emit("clone", x), src),
    "empty_permuted": lambda calls, size, physical_layout, **options: calls.emit("zeros", size, **options),
}
# The forms of core ATen that also give what training needs. Each function makes only the first result.
WITH_EXTRA_RESULTS: dict[str, Callable[..., Variable]] = {
    **{f"max_pool{rank}d_with_indices": _renamed(f"max_pool{rank}d") for rank in (2, 3)},
    **dict.fromkeys(("native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm"), _batch_norm),
    "_native_batch_norm_legit_no_training": lambda calls, x, weight, bias, mean, variance, momentum, eps: _batch_norm(
        calls, x, weight, bias, mean, variance, False, momentum, eps
    ),
    "native_layer_norm": _renamed("layer_norm"),
    "native_group_norm": lambda calls, x, weight, bias, batch, channels, pixels, groups, eps: calls.emit(
        "group_norm", x, groups, weight, bias, eps
    ),
    "native_dropout": lambda calls, x, p, train: calls.emit("dropout", x, p, train is not False),
}
