"""Keeps onnxruntime's integer sums exact on every CPU.

On x86 without VNNI, onnxruntime adds pairs of uint8 x int8 products in 16 bits, and clips the sum. uint8 weights are
exact there, but three times as slow with VNNI. So an `If` chooses the type, by a product of constants that saturates
on such a CPU. A runtime folds that when it loads the file, and keeps one side. The weights are stored once.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from qconvert.export.example import unique_name
from qconvert.export.onnx.lowering import HIGHEST_INPUT
from qconvert.model.arrays import Array

INT16_MAX, UINT8_MAX = 2**15 - 1, 255
WEIGHT_AND_ZERO_POINT = {"DequantizeLinear": (0, 2), "MatMulInteger": (1, 3)}  # their places among the inputs
PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# onnxruntime moves a DequantizeLinear past these, or removes them.
TRANSPARENT = "Reshape Flatten Transpose Squeeze Unsqueeze Slice Expand MaxPool Pad Cast Identity".split()
PROBE_LENGTH = 16


def has_int8_weight(node: ir.Node) -> bool:
    operands = [node.inputs[place] for place in WEIGHT_AND_ZERO_POINT.get(node.op_type, ())]
    return bool(operands) and all(x and x.is_initializer() and x.dtype == ir.DataType.INT8 for x in operands)


def saturating_nodes(graph: ir.Graph) -> list[ir.Node]:
    """The nodes with an int8 weight whose pairs of products could overflow 16 bits on some input."""
    return [node for node in graph.all_nodes() if has_int8_weight(node) and _can_saturate(node)]


def choose_weights_by_cpu(model: ir.Model) -> None:
    """Puts each of the `saturating_nodes` into an `If`, whose other side has the same weight as uint8."""
    graph = model.graph
    if not (nodes := saturating_nodes(graph)):
        return
    is_exact, sign_bit = _probe(graph), add_initializer(graph, "sign_bit", np.array(128, np.uint8))
    for node in nodes:
        (result,), owner = node.outputs, node.graph
        assert owner is not None
        unsigned_inputs = _with_uint8_weight(node, sign_bit)
        # onnxruntime fuses a DequantizeLinear only with its sole user, and copies shared ones before it folds the If.
        uses = list(result.uses())
        for group in [[use] for use in uses] if node.op_type == "DequantizeLinear" else [uses]:
            sides = {
                "then_branch": _side(node, node.inputs, "int8"),
                "else_branch": _side(node, unsigned_inputs, "uint8"),
            }
            owner.insert_before(node, choice := ir.node("If", [is_exact], sides, name=node.name))
            choice.outputs[0].type, choice.outputs[0].shape = result.type, result.shape
            for user, place in group:
                user.replace_input_with(place, choice.outputs[0])
    ir.passes.Sequential(common.RemoveUnusedNodesPass(), common.NameFixPass())(model)


def keep_float_layers_float(graph: ir.Graph) -> None:
    """Stops onnxruntime from quantizing a float layer between two quantized ones, which could then saturate too.

    It does not look past a Sum, so the layer's input goes through a Sum of one operand, which is a copy.
    """
    for node in [node for node in graph.all_nodes() if node.op_type in PRODUCTS]:
        x, weight = node.inputs[:2]
        if _is_dequantized(x) and weight is not None and weight.is_initializer():
            node.prepend(copy := ir.node("Sum", [x]))
            node.replace_input_with(0, copy.outputs[0])


def _can_saturate(node: ir.Node) -> bool:
    weight = node.inputs[WEIGHT_AND_ZERO_POINT[node.op_type][0]]
    assert weight is not None and weight.const_value is not None
    if node.op_type == "DequantizeLinear" and not _feeds_integer_product(node.outputs[0]):
        return False
    values, highest_input = weight.const_value.numpy(), int(node.metadata_props.get(HIGHEST_INPUT, UINT8_MAX))
    return 2 * highest_input * max(int(values.max(initial=0)), -int(values.min(initial=0))) > INT16_MAX


def _feeds_integer_product(weight: ir.Value) -> bool:
    """Whether an int8 product takes the weight. Transposed convolutions run in float, and depthwise ones widen it."""
    for user in weight.consumers():
        if user.op_type in TRANSPARENT and _feeds_integer_product(user.outputs[0]):
            return True
        is_product = user.op_type in ("Gemm", "MatMul") or (user.op_type == "Conv" and not _is_depthwise(user))
        if is_product and all(map(_is_dequantized, user.inputs[:2])):
            return True
    return False


def _is_depthwise(conv: ir.Node) -> bool:
    groups, weight = conv.attributes.get_int("group", 1), conv.inputs[1]
    return groups > 1 and weight is not None and weight.shape is not None and weight.shape[:2] == (groups, 1)


def _is_dequantized(value: ir.Value | None) -> bool:
    node = value.producer() if value else None
    while node and node.op_type in TRANSPARENT and node.inputs[0]:
        node = node.inputs[0].producer()
    return node is not None and node.op_type == "DequantizeLinear"


def _probe(graph: ir.Graph) -> ir.Value:
    """Adds the nodes that tell whether this CPU sums the largest products exactly."""
    row, column = np.full((1, PROBE_LENGTH), UINT8_MAX, np.uint8), np.full((PROBE_LENGTH, 1), 127, np.int8)
    product = ir.node(
        "MatMulInteger", [add_initializer(graph, "probe.input", row), add_initializer(graph, "probe.column", column)]
    )
    number = ir.node("Squeeze", product.outputs)
    exact_sum = add_initializer(graph, "probe.exact_sum", np.array(PROBE_LENGTH * UINT8_MAX * 127, np.int32))
    is_exact = ir.node("Equal", [*number.outputs, exact_sum])
    graph.insert_before(graph[0], [product, number, is_exact])
    is_exact.outputs[0].name = "int8_is_exact"
    return is_exact.outputs[0]


def _with_uint8_weight(node: ir.Node, sign_bit: ir.Value) -> list[ir.Value | None]:
    """The node's inputs, with its weight and zero point as uint8. Flipping the sign bit adds 128 to both.

    That is done before the `If`, since onnxruntime 1.24 to 1.27 cannot load a weight that they folded within one.
    """
    inputs = list(node.inputs)
    for place in WEIGHT_AND_ZERO_POINT[node.op_type]:
        cast = ir.node("Cast", [inputs[place]], {"to": ir.DataType.UINT8})
        node.prepend([cast, flipped := ir.node("BitwiseXor", [*cast.outputs, sign_bit])])
        inputs[place] = flipped.outputs[0]
    return inputs


def _side(node: ir.Node, inputs: Sequence[ir.Value | None], name: str) -> ir.Graph:
    """A copy of the node, with these inputs."""
    copy = ir.node(node.op_type, inputs, node.attributes)
    copy.outputs[0].type, copy.outputs[0].shape = node.outputs[0].type, node.outputs[0].shape
    return ir.Graph([], copy.outputs, nodes=[copy], name=name)


def add_initializer(graph: ir.Graph, name: str, array: Array) -> ir.Value:
    value = ir.val(unique_name(name, graph.initializers), const_value=ir.tensor(np.asarray(array)))
    graph.register_initializer(value)
    return value
