"""Rewrites a trace so that compilers find their pattern: each operator between an int8 dequantize and a quantize.

- Activations become int8, and each user has a dequantize of its own.
- An operator that moves or clamps integers, such as `view`, gets a pair too.
- A ReLU goes before the quantize of the layer that it follows, where it can be fused.
- Any other use of the integers gets the model's own, by a conversion.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from qconvert.export.layer_outputs import MARK
from qconvert.export.pt2.pt2e_lowering import INT8
from qconvert.script.values import map_leaves
from qconvert.torch_compat import qualified_name, quantized_decomposed, to_copy

aten = torch.ops.aten
MOVING = """_unsafe_view _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d channel_shuffle
clone expand flip gather index index_select permute pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d
repeat replication_pad1d replication_pad2d reshape roll select slice split split_with_sizes squeeze t transpose unbind
unsqueeze upsample_nearest1d upsample_nearest2d upsample_nearest3d view""".split()
LAYERS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution linear".split()


class Int8(NamedTuple):
    """The int8 form of one of the model's integer tensors."""

    node: Node  # a quantize; or, for an operator with several results, that operator on floats
    scale: float
    zero_point: int
    offset: int  # add this to get the model's own integers: 128 for quint8


def add_pairs(program: ExportedProgram) -> None:
    """`program` must be functional. Each mark of a layer's output moves to the real values."""
    for module in program.graph_module.modules():
        assert isinstance(module, GraphModule)
        _Rewriter(module).run()
    results = program.graph.output_node().args[0]
    for spec, result in zip(program.graph_signature.output_specs, results, strict=True):
        if isinstance(result, Node):
            spec.arg.name = result.name


def name_of(node: object) -> str:
    """The name of a node's operator, such as `conv2d`. It is empty if the node calls none of torch's operators."""
    return (qualified_name(getattr(node, "target", None)) or "").partition("::")[2]


class _Rewriter:
    def __init__(self, module: GraphModule) -> None:
        self.module, self.graph = module, module.graph
        self.quantize_op = quantized_decomposed().quantize_per_tensor.default
        self.dequantize_op = quantized_decomposed().dequantize_per_tensor.default
        self.int8: dict[Any, Int8] = {}  # by the node that it replaces
        self.unplaced_marks: dict[Node, Any] = {}  # the layer's name, by its quantize

    def run(self) -> None:
        for node in list(self.graph.nodes):
            with self.graph.inserting_before(node):
                if node.target == self.dequantize_op:
                    self._replace_dequantize(node)
                elif (replacement := self._as_int8(node)) is not None:
                    self.int8[node] = replacement
        for node, x in reversed(self.int8.items()):
            if node.users:
                with self.graph.inserting_before(node):
                    node.replace_all_uses_with(self._own_integers(x, node))
            self.graph.erase_node(node)
        self.graph.eliminate_dead_code()
        self.module.recompile()

    def _as_int8(self, node: Node) -> Int8 | None:
        if node.target == self.quantize_op:
            values, scale, zero_point, offset = _parts(node)
            return self._quantize(values, Int8(node, scale, zero_point, offset))
        if node.op != "call_function" or not node.args or not isinstance(node.args[0], Node):
            return None
        x, name = self.int8.get(node.args[0]), name_of(node)
        if x is None or any(each in self.int8 for each in node.all_input_nodes[1:]):
            return None
        if node.target == MARK:
            self.unplaced_marks[x.node] = node.args[1]
            return x
        if name == "alias":
            return x
        if node.target == operator.getitem:
            return self._quantize(self._add(operator.getitem, x.node, node.args[1]), x)
        if node.target == aten.clamp.default:
            return self._clamp(node, x)
        if name == "constant_pad_nd" or (name == "pad" and len(node.args) > 2 and node.args[2] == "constant"):
            fill: Any = node.args[-1] if len(node.args) > 2 + (name == "pad") else 0
            return self._move(node, x, aten.constant_pad_nd.default, node.args[1], _real(x, fill or 0))
        return self._move(node, x, node.target, *node.args[1:], **node.kwargs) if name in MOVING else None

    def _move(self, node: Node, x: Int8, target: Any, *args: Any, **kwargs: Any) -> Int8:
        """Applies an operator in a pair. The shape comes from `node`, since running it again may fix a dynamic size."""
        moved = self.graph.call_function(target, (self._dequantize(x), *args), kwargs)
        moved.meta["val"] = map_leaves(torch.Tensor.float, node.meta["val"])
        return self._quantize(moved, x) if isinstance(moved.meta["val"], torch.Tensor) else x._replace(node=moved)

    def _clamp(self, node: Node, x: Int8) -> Int8 | None:
        limits = x.offset - 128, x.offset + 127
        given: list[Any] = [*node.args[1:], None, None]
        low, high = (limit if bound is None else bound for bound, limit in zip(given, limits, strict=False))
        if type(low) is not int or type(high) is not int or low >= high:
            return None
        if (low, high) == limits:
            return x
        is_relu, producer = _real(x, low) == 0 and high == limits[1], x.node.args[0]
        is_fused = name_of(producer) in (*LAYERS, *["add"] * is_relu) and self._is_only_use(node)
        values = producer if is_fused else self._dequantize(x)
        if is_relu:
            return self._quantize(self._add(aten.relu.default, values), x)
        return self._quantize(self._add(aten.hardtanh.default, values, _real(x, low), _real(x, high)), x)

    def _is_only_use(self, node: Any) -> bool:
        """Whether nothing else reads the result of the quantize that leads to `node`."""
        source = node.args[0]
        return len(source.users) == 1 and (source.target == self.quantize_op or self._is_only_use(source))

    def _replace_dequantize(self, node: Node) -> None:
        source, scale, zero_point, offset = _parts(node)
        if source.op == "placeholder" and not offset:  # a weight
            return
        x = self.int8.get(source)
        if x is None or (x.scale, x.zero_point) != (scale, zero_point):
            x = Int8(self._shift(source, -offset, torch.int8), scale, zero_point, offset)
        for user in list(node.users):
            user.replace_input_with(node, self._dequantize(x))
        self.graph.erase_node(node)

    def _own_integers(self, x: Int8, replaced: Node) -> Node:
        return self._shift(x.node, x.offset, replaced.meta["val"].dtype)

    def _shift(self, integers: Node, offset: int, dtype: torch.dtype) -> Node:
        wide = self._add(to_copy, integers, dtype=torch.int32)
        return self._add(to_copy, self._add(aten.add.Tensor, wide, offset), dtype=dtype)

    def _quantize(self, values: Node, like: Int8) -> Int8:
        return like._replace(node=self._add(self.quantize_op, values, like.scale, like.zero_point, *INT8))

    def _dequantize(self, x: Int8) -> Node:
        values = self._add(self.dequantize_op, x.node, x.scale, x.zero_point, *INT8)
        return self._add(MARK, values, self.unplaced_marks.pop(x.node)) if x.node in self.unplaced_marks else values

    def _add(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        """A new node, with the fake result that an exported program's nodes must have."""
        node = self.graph.call_function(target, args, kwargs)
        fake_args, fake_kwargs = map_arg((args, kwargs), lambda each: each.meta["val"])
        node.meta["val"] = target(*fake_args, **fake_kwargs)
        return node


def _parts(node: Any) -> tuple[Node, float, int, int]:
    """A quantize or dequantize node's input, scale and int8 zero point, and the offset from int8 to its own type."""
    source, scale, zero_point, lowest = node.args[:4]
    return source, scale, zero_point - lowest - 128, lowest + 128


def _real(x: Int8, integer: float) -> float:
    return (integer - x.offset - x.zero_point) * x.scale
