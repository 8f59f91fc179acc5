"""Folds dequantize, float operator, quantize into the quantized operator.

Every float node is kept, and each that can be folded gets a quantized twin. Nodes that nothing uses are then dropped.
"""

import hashlib
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

from qconvert.errors import BadFile
from qconvert.folding import quantizers
from qconvert.folding.constants import Dequantized, KnownValues
from qconvert.folding.graphs import ModelGraphs, call
from qconvert.folding.in_place import changing, without_in_place
from qconvert.folding.pairs import ActivationQParams, Rounded, qparams_of, rounded_by
from qconvert.folding.weighted import Affine, LayerCall, as_matmul, weighted_by
from qconvert.ir import Graph, Node, Value
from qconvert.model import Convolution, Linear
from qconvert.model.tree import join
from qconvert.passes import eliminate_dead_code
from qconvert.script.builtins import ARGUMENT_ERRORS
from qconvert.script.values import DTYPE_NAMES, leaves

QUINT8, INT8, UINT8 = (DTYPE_NAMES.index(name) for name in ("quint8", "int8", "uint8"))


def _aten(names: str) -> set[str]:
    return {f"aten::{name}" for name in names.split()}


RELU = "aten::relu"
CLAMPS = _aten("relu relu6 hardtanh clamp clip clamp_min clamp_max")
# On a quantized tensor, these give exactly the values that they give on the dequantized one.
EXACT = _aten(
    """relu view reshape _unsafe_view flatten unflatten squeeze unsqueeze permute transpose t contiguous clone detach
    alias slice select narrow expand max_pool1d max_pool2d max_pool3d dropout pixel_shuffle channel_shuffle
    upsample_nearest2d reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
    chunk split split_with_sizes __getitem__"""
)
# These round their result to the steps of their input.
ROUNDING = CLAMPS | _aten(
    """avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d
    mean upsample_bilinear2d pad constant_pad_nd"""
)
KEEP_SCALE = _aten("hardtanh relu6 dropout")
SHAPE_ONLY = _aten("size dim numel")
# These keep every value, and so the range from which a dynamic layer chooses its scale.
KEEP_RANGE = _aten("view reshape flatten unflatten squeeze unsqueeze permute transpose t contiguous clone expand")
Layers = dict[str, dict[Any, Convolution | Linear]]  # by name, and then by contents


class Twin(NamedTuple):
    """The value in the graph that holds the quantized form of a float value."""

    value: Value
    qparams: ActivationQParams
    is_exact: bool = True  # false if the float value has not been rounded to these steps


def fold(graphs: ModelGraphs) -> int:
    """Replaces each method with its folded graph. Returns how many layers it found."""
    graphs.methods = {name: without_in_place(graph) for name, graph in graphs.methods.items()}
    written = changing(graphs.nodes)
    layers: Layers = {}
    graphs.methods = {name: _Folder(graphs, written, layers).run(graph) for name, graph in graphs.methods.items()}
    used = {id(each) for node in graphs.nodes for each in node.operands}
    kept = {name: [layer for layer in namesakes.values() if id(layer) in used] for name, namesakes in layers.items()}
    for name, namesakes in kept.items():
        for index, layer in enumerate(namesakes):
            graphs.name(layer, join(f"{name}_{index}" if index else name, "_packed_params"))
    return sum(map(len, kept.values()))


class _Folder:
    def __init__(self, graphs: ModelGraphs, written: set[int], layers: Layers) -> None:
        self.graphs, self.written, self.layers = graphs, written, layers
        self.constants, self.nodes = KnownValues(graphs, written), list[Node]()
        # These tables say what is known of each float value. A value that may be changed in place is in none of them.
        self.producers: dict[Value, Node] = {}
        self.quantized: dict[Value, Twin] = {}
        self.dynamic: dict[Value, Rounded] = {}
        self.rounded: dict[tuple[int, ActivationQParams], Value] = {}
        self.affine: dict[Value, Affine] = {}
        self.weighted: dict[Value, LayerCall] = {}
        self.uses = Counter[Value]()
        self.from_training = False

    def run(self, graph: Graph) -> Graph:
        readers = [node for node in graph.nodes if node.op not in SHAPE_ONLY and not node.op.startswith("prim::")]
        self.uses = replace(graph, nodes=readers).use_counts()
        for node in graph.nodes:
            self.constants.add(node)
            try:
                self.nodes.append(replace(self._folded(node), outputs=node.outputs))
            except ARGUMENT_ERRORS as error:
                raise BadFile(f"it is damaged: {node.op} is given arguments that it does not take") from error
            if node.positional and not any(id(each) in self.written for each in (node.result, *node.operands)):
                self.producers[node.result] = node
        return eliminate_dead_code(replace(graph, nodes=self.nodes))

    def _emit(self, op: str, *args: Any, **kwargs: Any) -> Value:
        self.nodes.append(call(op, list(args), kwargs))
        return self.nodes[-1].result

    def _reapply(self, node: Node, x: Any) -> Value:
        """Applies the node's operator again, with another first argument."""
        return self._emit(node.op, x, *node.positional[1:], **node.keywords)

    def _folded(self, node: Node) -> Node:
        """Returns a node that gives the same float result, from quantized values if it can."""
        constant, first = self.constants.of(node.result), _as_key(node.positional[0] if node.positional else None)
        is_stable = id(node.result) not in self.written
        if isinstance(constant, Dequantized):
            return call("aten::dequantize", [self.graphs.name(constant.source, self.graphs.path_of(constant))])
        if constant is not None:
            return node
        if rounded := rounded_by(node, self.producers, self.constants):
            return self._rounded(node, rounded, is_stable)
        if node.op in (*quantizers.QUANTIZE_DECOMPOSED, *quantizers.DEQUANTIZE_DECOMPOSED):
            return self._on_plain_integers(node)
        if node.op in SHAPE_ONLY and first in self.dynamic:
            return call(node.op, [self.dynamic[first].x, *node.positional[1:]], node.keywords)
        if node.op in SHAPE_ONLY and first in self.quantized:
            return call(node.op, [self.quantized[first].value, *node.positional[1:]], node.keywords)
        found = weighted_by(as_matmul(node, self.producers, self.constants), self.constants)
        continues = first in self.affine and self.uses[first] == 1  # or the layer would be stored and run twice
        affine = Affine(found) if found else continues and self.affine[first].then(node, self.constants)
        if affine and is_stable and id(affine.source.x) not in self.written:
            self.affine[node.result] = affine
        if affine and (weighted := found or affine.folded()):
            if node.result in self.affine:
                self.weighted[node.result] = weighted
            return self._to_float(weighted)
        if is_stable and first in self.quantized and node.op in EXACT | ROUNDING:
            self._add_twin(node, self.quantized[first])
        if is_stable and first in self.dynamic and node.op in KEEP_RANGE:
            rearranged = self._reapply(node, self.dynamic[first].x)
            self.dynamic[node.result] = self.dynamic[first]._replace(x=rearranged)
        return node

    def _rounded(self, node: Node, rounded: Rounded, is_stable: bool) -> Node:
        if rounded.qparams is None:
            if is_stable and id(rounded.x) not in self.written:
                self.dynamic[node.result] = rounded
            value = self._emit("aten::quantize_per_tensor_dynamic", rounded.x, QUINT8, rounded.reduce_range)
            return call("aten::dequantize", [value])
        self.from_training |= rounded.from_training
        if self._is_dropped_by_convert(node) and is_stable:
            self.quantized[node.result] = self.quantized[rounded.x]
            return call("aten::dequantize", [self.quantized[rounded.x].value])
        (scale, zero_point, bounds), key = rounded.qparams, (id(rounded.x), rounded.qparams)
        if key not in self.rounded or id(rounded.x) in self.written:  # PT2E may repeat a quantizer for each reader
            value = self._quantize(rounded.x, rounded.qparams)
            if bounds != (0, 255):
                value = self._emit("aten::clamp", value, *((bound - zero_point) * scale for bound in bounds))
            self.rounded[key] = value
        value = self.rounded[key]
        if is_stable:
            self.quantized[node.result] = Twin(value, rounded.qparams)
        return call("aten::dequantize", [value])

    def _is_dropped_by_convert(self, fake_quantizer: Node) -> bool:
        """Eager mode trains a ReLU6 or a Dropout with a quantizer of its own. Converted, it keeps its input's scale."""
        before = self.producers.get(_as_key(fake_quantizer.positional[0]))
        if before is None or before.op not in KEEP_SCALE or before.result not in self.quantized:
            return False
        return fake_quantizer.layer == join(before.layer, "activation_post_process")

    def _quantize(self, x: Any, qparams: ActivationQParams) -> Value:
        """Clamps commute with rounding, so those before the quantizer are applied after it."""
        clamps, core, output = list[Node](), _as_key(x), qparams[:2]
        while (node := self.producers.get(core)) and node.op in CLAMPS and _has_plain_bounds(node):
            clamps.insert(0, node)
            core = _as_key(node.positional[0])
        has_relu = bool(clamps) and clamps[0].op == RELU
        if (twin := self.quantized.get(_as_key(x))) and twin.qparams[:2] == output:
            return twin.value
        if (value := self._quantized_operator(core, output, has_relu)) is None:
            return self._emit("aten::quantize_per_tensor", x, *output, QUINT8)
        for node in clamps[has_relu:]:
            value = self._reapply(node, value)
        return value

    def _quantized_operator(self, core: Value, output: tuple[float, int], has_relu: bool) -> Value | None:
        node, suffix = self.producers.get(core), "_relu" * has_relu
        if (weighted := self.weighted.get(core)) and (x := self._input(weighted.x)):
            name, layer = _kind(weighted), self._layer(weighted)
            if "transpose" not in name:
                return self._emit(f"quantized::{name}{suffix}", x, layer, *output)
            value = self._emit(f"quantized::{name}", x, layer, *output)
            return self._emit(RELU, value) if has_relu else value
        if node is None:
            return None
        first = node.positional[0]
        operands = [self._input(each) for each in (first if isinstance(first, list) else node.positional[:2])]
        is_plain = len(node.positional) == 2 and all(value == 1 for value in node.keywords.values())
        if node.op in ("aten::add", "aten::mul") and is_plain and all(operands) and _as_key(first) in self.quantized:
            return self._emit(f"quantized::{node.op.removeprefix('aten::')}{suffix}", *operands, *output)
        if node.op == "aten::cat" and isinstance(first, list) and operands and all(operands):
            return self._emit(f"quantized::cat{suffix}", operands, node.argument(1, "dim", 0), *output)
        if node.op == "aten::hardswish" and operands[0] and not has_relu:
            return self._emit("quantized::hardswish", operands[0], *output)
        return None

    def _add_twin(self, node: Node, source: Twin) -> None:
        """Repeats the node on the integers. After QAT, `convert` does so even for a chain of operators that round."""
        if not (source.is_exact or self.from_training) or (node.op in CLAMPS and not _has_plain_bounds(node)):
            return
        if (node.op == "aten::dropout" and node.argument(2, "train") is not False) or node.keywords.get("dtype"):
            return
        value = self._reapply(node, source.value)
        self.quantized[node.result] = Twin(value, source.qparams, source.is_exact and node.op in EXACT)

    def _input(self, x: Any) -> Value | None:
        twin = self.quantized.get(_as_key(x))
        return twin.value if twin and (twin.is_exact or self.from_training) else None

    def _to_float(self, weighted: LayerCall) -> Node:
        layer, dynamic = self._layer(weighted), self.dynamic.get(_as_key(weighted.x))
        kind = "linear" if isinstance(layer, Linear) else "conv"
        if x := self._input(weighted.x):
            return call(f"qconvert::{kind}_to_float", [x, layer])
        if dynamic:
            name = "quantized::linear_dynamic" if kind == "linear" else "qconvert::conv_dynamic"
            return call(name, [dynamic.x, layer, dynamic.reduce_range])
        return call(f"qconvert::{kind}_weight_only", [weighted.x, layer])

    def _layer(self, weighted: LayerCall) -> Convolution | Linear:
        """A module that is called twice gives one layer."""
        layer, weight = weighted.layer, weighted.layer.weight
        arrays = weight.values, weight.scale, weight.zero_point, layer.bias
        contents = hashlib.sha256(b"".join(b"" if each is None else each.tobytes() for each in arrays)).digest()
        namesakes = self.layers.setdefault(weighted.name or "layer", {})
        return namesakes.setdefault((weight.shape, getattr(layer, "geometry", None), contents), layer)

    def _on_plain_integers(self, node: Node) -> Node:
        """Rewrites a decomposed operator that lacks its partner, as where a model takes or returns integers."""
        qparams, dtype = qparams_of(node, self.constants), node.argument(5, "dtype")
        if qparams is None or (found := self.constants.quantizer(node)) is None or dtype not in (INT8, UINT8):
            return node
        shift = 128 if found.bounds[0] < 0 else 0  # undoes the shift in `qparams`, which goes by bounds, not dtype
        scale, zero_point, (low, high) = qparams.scale, qparams.zero_point - shift, qparams.bounds
        if node.op in quantizers.DEQUANTIZE_DECOMPOSED:
            value = self._emit("aten::_make_per_tensor_quantized_tensor", node.positional[0], scale, zero_point)
            return call("aten::dequantize", [value])
        kind = DTYPE_NAMES.index("qint8" if dtype == INT8 else "quint8")
        value = self._emit("aten::quantize_per_tensor", node.positional[0], scale, zero_point, kind)
        return call("aten::clamp", [self._emit("aten::int_repr", value), low - shift, high - shift])


UNKNOWN = Value()


def _as_key(operand: Any) -> Value:
    """An array or a list cannot be a key of a dict, so it is looked up as UNKNOWN."""
    return operand if isinstance(operand, Value) else UNKNOWN


def _has_plain_bounds(clamp: Node) -> bool:
    return all(isinstance(each, int | float | None) for each in leaves((clamp.positional[1:], clamp.keywords)))


def _kind(weighted: LayerCall) -> str:
    layer = weighted.layer
    return "linear" if isinstance(layer, Linear) else f"conv{'_transpose' * layer.transposed}{layer.rank}d"
