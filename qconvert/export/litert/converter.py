"""Walks a decomposed trace. It computes what is constant, and gives every other node to its rule."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node, map_arg

from qconvert.errors import Unsupported
from qconvert.export.layer_outputs import MARK
from qconvert.export.litert import elementwise, float64, int8, loops, movement, pooling, reductions, weighted
from qconvert.export.litert.decompositions import name_of
from qconvert.export.litert.elementwise import cast, dequantized, quantized
from qconvert.export.litert.graph import BYTES, FLOAT, Element, LiteGraph, LiteValue, constant
from qconvert.export.litert.lowering import DEQUANTIZE, QUANTIZE, WEIGHT
from qconvert.export.litert.reductions import Complex
from qconvert.export.litert.rules import NoInt8, NoOperator, Result, Weight, element_of
from qconvert.script.values import leaves
from qconvert.tensors import storage_of
from qconvert.torch_compat import is_metadata_assertion

RULES = elementwise.RULES | movement.RULES | reductions.RULES | weighted.RULES | pooling.RULES
USING_ONLY_SHAPE = ("empty_like", "full_like")
NARROW_TYPES = (*BYTES, torch.float16)
TRY_ANOTHER_FORMAT = "Export it as .onnx or .pt2, or one of its parts with --module."


class Converter:
    """Converts one fx graph. A node's value is a torch tensor if it is constant, and otherwise a `LiteValue`."""

    def __init__(self, graph: LiteGraph, names: dict[int, str]) -> None:
        self.graph, self.names = graph, names  # the name of each constant, by its storage
        self._values: dict[Node, Any] = {}
        self._causes: dict[Node, str] = {}
        self._primitives: dict[Any, Any] = {
            QUANTIZE: self._quantize,
            DEQUANTIZE: self._dequantize,
            WEIGHT: self._weight,
            MARK: self._mark,
        }

    def run(self, module: GraphModule, inputs: Sequence[Any]) -> list[LiteValue]:
        self._values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        *nodes, output = module.graph.nodes
        for node in nodes:
            if node.op == "get_attr":
                self._values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function" and not is_metadata_assertion(node.target):
                try:
                    self._values[node] = self._convert(node, *map_arg((node.args, node.kwargs), self._values.get))
                except NoOperator as error:
                    raise _refusal(node, str(error)) from error
        results = [self._values[each] if isinstance(each, Node) else each for each in output.args[0]]
        if any(isinstance(each, Complex) for each in results):
            raise Unsupported("a .tflite cannot return complex numbers", TRY_ANOTHER_FORMAT)
        if any(float64.is_rounded(each, self._values) for each in output.all_input_nodes):
            raise Unsupported("a .tflite would round a float64 output to float32", TRY_ANOTHER_FORMAT)
        return self._as_values(results)

    def _convert(self, node: Node, args: Any, kwargs: Any) -> Any:
        if node.target is operator.getitem:
            if args[0][args[1]] is None and node.users:
                raise _refusal(node.all_input_nodes[0], "when its indices are used")
            return args[0][args[1]]
        if node.target in self._primitives:
            return self._primitives[node.target](node, *args)
        name, result = name_of(node.target), _result(node)
        if name == "_assert_async":  # a check of the values, which LiteRT has no way to make
            return None
        if name == "scan":
            return loops.scan(self.graph, partial(self._body, args[0], args[3]), *self._as_values(args[1:3]))
        if result and name in USING_ONLY_SHAPE:
            return torch.full((), args[1] if args[1:] else 0, dtype=result.dtype).expand(result.shape)
        if isinstance(node.meta.get("val"), torch.Tensor) and result and not math.prod(result.shape):
            return torch.empty(result.shape, dtype=result.dtype)
        if self._is_constant(node):
            return node.target(*args, **kwargs)  # type: ignore[operator]
        if name not in RULES.keys() | reductions.COMPLEX_RULES or result is None:
            raise NoOperator("")
        float64.check_operator(node, self._values)
        if any(isinstance(self._values[each], Complex) for each in node.all_input_nodes):
            return self._on_complex(name, result, args, kwargs)
        if name not in RULES or (result.dtype.is_complex and name != "_fft_r2c"):
            raise NoOperator("on complex numbers")
        if fused := self._in_int8(node, result):
            return fused
        return RULES[name](self.graph, result, *self._as_values(args), **self._as_values(kwargs))

    def _is_constant(self, node: Node) -> bool:
        """Whether to compute the node now. Widening a weight does not count, or the file would hold the floats."""
        given = list(leaves([self._values[each] for each in node.all_input_nodes]))
        if any(isinstance(each, LiteValue | GraphModule) for each in given):
            return False
        is_narrow = any(getattr(each, "dtype", None) in NARROW_TYPES for each in given)
        is_widened = is_narrow and getattr(node.meta.get("val"), "dtype", None) == torch.float32
        return not (is_widened and self.graph.keeps_integers and name_of(node.target) in RULES)

    def _as_values(self, given: Any) -> Any:
        if isinstance(given, dict):
            return {name: self._as_values(each) for name, each in given.items()}
        if isinstance(given, list | tuple) and not isinstance(given, Weight | Complex):
            return [self._as_values(each) for each in given]
        if not isinstance(given, torch.Tensor):
            return given
        if given.is_complex():
            raise NoOperator("on complex numbers")
        name = self.names.get(storage_of(given), "")
        if given.dtype == torch.float16 and self.graph.keeps_integers:
            return dequantized(self.graph, constant(given, Element(torch.float16), name))
        return constant(given, element_of(given.dtype), name)

    def _in_int8(self, node: Node, result: Result) -> LiteValue | None:
        """Runs a node between a dequantize and a quantize in int8, and returns the quantized result. Or else None."""
        rule = int8.RULES.get(name_of(node.target))
        users = [each for each in node.users if not is_metadata_assertion(each.target)]
        if not (rule and len(users) == 1 and users[0].target is QUANTIZE):
            return None
        operands = [each for each in node.all_input_nodes if each.target is DEQUANTIZE]
        others = [each for each in node.all_input_nodes if each not in operands]
        is_layer = bool(others) and others[0].target is WEIGHT and operands == [node.args[0]]
        if node.kwargs or (others and not is_layer):
            return None

        def operand(each: Any) -> Any:
            return (
                self._integers(self._values[each.args[0]], *each.args[1:]) if each in operands else self._values[each]
            )

        args = self._as_values(map_arg(node.args, operand))
        try:
            return rule(self.graph, _target(*users[0].args[1:4]), result, *args)
        except NoInt8 as error:
            self._causes[node] = str(error)
            return None

    def _on_complex(self, name: str, result: Result, args: Any, kwargs: Any) -> Any:
        if name in reductions.COMPLEX_RULES:
            return reductions.COMPLEX_RULES[name](self.graph, result, *args)
        if name not in ("alias", "clone", "permute", "select", "slice", "squeeze", "unsqueeze", "view"):
            raise NoOperator("on complex numbers")
        return Complex(*(RULES[name](self.graph, result, part, *args[1:], **kwargs) for part in args[0]))

    def _body(
        self, module: GraphModule, constants: Sequence[Any], graph: LiteGraph, inputs: list[LiteValue]
    ) -> list[LiteValue]:
        if any(isinstance(each, LiteValue) for each in constants):
            raise NoOperator("with weights that depend on the input")
        return Converter(graph, self.names).run(module, [*inputs, *constants])

    def _integers(self, x: Any, scale: float, zero_point: int) -> LiteValue:
        x = self._as_values(x)
        return cast(self.graph, x, _target(scale, zero_point, x.element.dtype))

    # The primitives

    def _quantize(self, node: Node, x: Any, scale: float, zero_point: int, dtype: torch.dtype, layer: str) -> LiteValue:
        if (x := self._as_values(x)).element != FLOAT:  # an int8 operator has already done it
            return x
        if layer and node.all_input_nodes[0].op != "placeholder":
            cause = self._causes.get(node.all_input_nodes[0], int8.NO_OPERATOR)
            self.graph.notes[f"in float, since {cause}"].append(layer)
        return quantized(self.graph, x, _target(scale, zero_point, dtype))

    def _dequantize(self, node: Node, x: Any, scale: float, zero_point: int) -> Any:
        if isinstance(x, torch.Tensor) and not x.numel():
            return (x.float() - zero_point) * scale
        return dequantized(self.graph, self._integers(x, scale, zero_point))

    def _weight(
        self, node: Node, values: torch.Tensor, scale: torch.Tensor | None, zero_point: torch.Tensor | None
    ) -> Weight:
        name, zero_point = self.names.get(storage_of(values), ""), torch.zeros(1) if zero_point is None else zero_point
        qparams = () if scale is None else (scale.numpy(), zero_point.long().numpy())
        return Weight(constant(values, Element(values.dtype), name), *qparams)

    def _mark(self, node: Node, x: Any, name: str) -> Any:
        if isinstance(x, LiteValue):
            self.graph.layer_outputs[name] = x
        return x


def _target(scale: Any, zero_point: Any, dtype: Any) -> Element:
    return Element(dtype, float(np.float32(scale)), zero_point)


def _result(node: Node) -> Result | None:
    first = next(iter(leaves(node.meta.get("val"))), None)
    if not isinstance(first, torch.Tensor):
        return None
    if not all(isinstance(size, int) for size in first.shape):
        raise NoOperator("whose result has a size that depends on the input's values")
    return Result(tuple(first.shape), first.dtype)


def _refusal(node: Node, detail: str) -> Unsupported:
    name = f"{getattr(node.target, 'namespace', 'torch')}::{name_of(node.target)}"
    return Unsupported(f"a .tflite cannot hold the operator {name} {detail}".rstrip(), TRY_ANOTHER_FORMAT)
