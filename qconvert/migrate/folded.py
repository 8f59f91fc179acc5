"""Rewrites a program that folding made, so that stock torch runs it. Each rule returns how often it applied."""

import ast
from collections import Counter
from typing import Any

from qconvert.errors import Unsupported
from qconvert.folding.writer import CLASS, SOURCE
from qconvert.model import Convolution, Geometry, Linear, Model, QuantizedArray
from qconvert.model.arrays import Array
from qconvert.model.own_operators import NAMESPACE, has_own_operators, own_calls
from qconvert.script.program import ScriptClass
from qconvert.script.source import expression, literal_text, operator_name
from qconvert.script.values import DTYPE_NAMES

# Source templates for each operator's float input. `{0}` and `{1}` are its arguments other than the layer.
INPUTS = {
    **dict.fromkeys(["conv_weight_only", "linear_weight_only"], "{0}"),
    **dict.fromkeys(["conv_to_float", "linear_to_float"], "torch.dequantize({0})"),
    "conv_dynamic": f"torch.dequantize(torch.quantize_per_tensor_dynamic({{0}}, {DTYPE_NAMES.index('quint8')}, {{1}}))",
}
# On a quantized tensor in channels-last order, qnnpack's kernel for these puts the values in the wrong places.
CLAMPS = ("aten::clamp", "aten::clip", "aten::hardtanh")


def is_folded(model: Model) -> bool:
    return is_folded_class(model.root.class_name)


def is_folded_class(name: str) -> bool:
    return name == f"{SOURCE}.{CLASS}"


def repair_folded(model: Model) -> Counter[str]:
    if model.program is None or not is_folded(model):
        if has_own_operators(model):
            raise Unsupported("it uses operators of qconvert, which stock torch lacks", "Use qconvert run or export.")
        return Counter()
    declared = model.program.class_named(model.root.class_name)
    applied = Counter({"float layer on a dequantized weight": float_layers(model, declared)})
    if any(name.startswith("quantized::conv") for name in model.program.operators):
        applied["operator that fails on channels last"] = any_memory_format(declared)
    declared.source.reprint()
    return applied


def float_layers(model: Model, declared: ScriptClass) -> int:
    """Replaces qconvert's own operators. The weights become constants, so that reading the file folds them again."""
    calls, operands = list(own_calls(model)), {}
    uses = Counter(
        literal_text(node.value)
        for method in declared.methods.values()
        for node in ast.walk(method)
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    for call, operator, attribute, layer in calls:
        if operator not in INPUTS:
            raise Unsupported(f"it uses {NAMESPACE}{operator}, which this release does not know", "Upgrade qconvert.")
        if layer not in operands:
            operands[layer] = f"torch.dequantize({_constant(model, layer.weight)}), {_constant(model, layer.bias)}"
        x = INPUTS[operator].format(*map(ast.unparse, [call.args[0], *call.args[2:]]), False)
        replacement: Any = expression(_float_layer(layer, f"{x}, {operands[layer]}"))
        call.func, call.args = replacement.func, replacement.args
        uses[attribute] -= 1
        if not uses[attribute] and attribute in declared.declarations:
            declared.node.body.remove(declared.declarations.pop(attribute))
            del model.root.attributes[attribute]
    return len(calls)


def any_memory_format(declared: ScriptClass) -> int:
    """Makes clamps and views accept channels last, which a quantized convolution returns and a float one did not."""
    count = 0
    for call in declared.source.calls:
        name = operator_name(call)
        if name in CLAMPS and call.args:
            call.args[0] = ast.Call(expression("torch.contiguous"), [call.args[0]], [])
            count += 1
        elif name in ("aten::view", "aten::_unsafe_view") and call.args and not isinstance(call.args[-1], ast.Constant):
            call.func = expression("torch.reshape")
            count += 1
    return count


def _constant(model: Model, value: Array | QuantizedArray | None) -> str:
    if value is None:
        return "None"
    model.constants.append(value)
    return f"CONSTANTS.c{len(model.constants) - 1}"


def _float_layer(layer: Convolution | Linear, operands: str) -> str:
    if isinstance(layer, Linear):
        return f"torch.linear({operands})"
    shape = layer.geometry or Geometry.plain(layer.rank)
    window = list(shape.stride), list(shape.padding), list(shape.dilation), shape.transposed, list(shape.output_padding)
    return f"torch.convolution({operands}, {', '.join(map(str, window))}, {shape.groups})"
