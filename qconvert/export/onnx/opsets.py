"""Rewrites a model for an older opset, since onnx's own converter has few of the steps down.

onnx's schemas say which operators, inputs, attributes and types an opset has. `RULES` have what they do not say: how
else to write an operator, and where the same words once had another meaning.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import defs, helper
from onnx_ir.passes import common

from qconvert.errors import Unsupported
from qconvert.export.onnx.lowering import OPSET

LAYER = "pkg.torch.onnx.stack_trace"  # the key of a node's metadata in which `tracing` has left its layer's name
END = np.iinfo(np.int64).max  # of a Slice


class _Lacking(Exception):
    """The opset cannot express a node. The text says which form of its operator, if not all."""


class _Builder:
    """Collects the nodes that replace one. An operand that is not a value becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []

    def __call__(self, op_type: str, *operands: Any, **attributes: Any) -> ir.Value:
        return self.several(op_type, operands, attributes)[0]

    def several(self, op_type: str, operands: Any, attributes: Any, count: int = 1) -> Sequence[ir.Value]:
        inputs = [x if isinstance(x, ir.Value | None) else self.constant(x) for x in operands]
        self.nodes.append(node := ir.node(op_type, inputs, attributes, num_outputs=count))
        return node.outputs

    def constant(self, numbers: Any, like: Any = None) -> ir.Value:
        array = np.asarray(numbers, like and _known(like.dtype).numpy())
        self.nodes.append(node := ir.node("Constant", [], {"value": ir.tensor(array)}))
        return node.outputs[0]


def in_opset(model: ir.Model, opset: int | None) -> ir.Model:
    """A copy of a model that is written for `OPSET`, in that or an older opset."""
    opset = lowest = opset or OPSET
    refusal = None
    while lacking := _rewrite(rewritten := model.clone(), lowest):
        refusal, lowest = lacking, lowest + 1
    if not refusal:
        return rewritten
    node, form = refusal  # the one that needs the highest opset
    raise Unsupported(
        f"it needs {node.op_type} {form}".rstrip() + f", which opset {opset} lacks",
        f"The lowest that would do is --opset {lowest}.",
        layer=node.metadata_props.get(LAYER) or None,
    )


def _rewrite(model: ir.Model, opset: int) -> tuple[ir.Node, str] | None:
    """Stops at the first node that the opset cannot express, and returns it with the form that is lacking."""
    for node in list(model.graph.all_nodes()):
        try:
            for each in _rewritten(node, opset):
                _fit_schema(each, opset)
        except _Lacking as error:
            return node, str(error)
    model.opset_imports[""] = opset
    ir.passes.Sequential(common.RemoveUnusedNodesPass(), common.NameFixPass())(model)
    return None


def _rewritten(node: Any, opset: int) -> list[ir.Node]:
    for since, op_types, rule in RULES:
        if opset < since and node.op_type in op_types.split() and (results := rule(op := _Builder(), node)):
            results = [results] if isinstance(results, ir.Value) else results[: len(node.outputs)]
            for result, old in zip(results, node.outputs, strict=True):
                result.doc_string = old.doc_string
            ir.convenience.replace_nodes_and_values(node.graph, node, [node], op.nodes, node.outputs, results)
            return [each for new in op.nodes for each in _rewritten(new, opset)]
    return [node]


def _fit_schema(node: ir.Node, opset: int) -> None:
    """Drops the newer attributes that have their default values, and raises if anything else is newer."""
    if opset == OPSET:
        return
    if not defs.has(node.op_type, opset):
        raise _Lacking
    old, new = defs.get_schema(node.op_type, opset), defs.get_schema(node.op_type, OPSET)
    for name in sorted(node.attributes.keys() - old.attributes.keys()):
        value = node.attributes.pop(name).value
        default = helper.get_attribute_value(new.attributes[name].default_value)
        if value != (default.decode() if isinstance(default, bytes) else default):
            raise _Lacking(f"with {name}={value}")
    if any(node.inputs[old.max_input :]):
        raise _Lacking(f"with its input {new.inputs[old.max_input].name}")
    for value, before, now in zip(node.inputs, old.inputs, new.inputs, strict=False):
        if value and value.dtype and f"tensor({value.dtype.name.lower()})" in now.types - before.types:
            raise _Lacking(f"on {value.dtype.name.lower()}")


def _known(fact: Any) -> Any:
    if fact is None:
        raise _Lacking("with operands that are known only when it runs")
    return fact


def _numbers(value: ir.Value) -> list[Any] | None:
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy().ravel().tolist()


def _operand(node: ir.Node, place: int) -> ir.Value | None:
    return node.inputs[place] if place < len(node.inputs) else None


def _size(op: _Builder, x: ir.Value, axis: int) -> ir.Value:
    return op("Gather", op("Shape", x), axis)


def _in_int32(op: _Builder, node: Any) -> ir.Value | None:
    """For flags and narrow integers. The cast back wraps, as the narrow operator does. Axes stay int64."""
    dtype = node.inputs[0].dtype
    if dtype is None or dtype.is_floating_point() or dtype.bitwidth >= 32:
        return None
    wide = [op("Cast", x, to=ir.DataType.INT32) if x and x.dtype != ir.DataType.INT64 else x for x in node.inputs]
    return op("Cast", op(node.op_type, *wide, **node.attributes), to=dtype)


def _of_flags(op: _Builder, node: Any) -> ir.Value | None:
    return _in_int32(op, node) if node.inputs[0].dtype == ir.DataType.BOOL else None


def _extreme(op: _Builder, node: Any) -> ir.Value | None:
    """Every opset has Max and Min of bytes, but an older onnxruntime has no kernel for them. It has one for Clip."""
    x, bound = node.inputs[0], node.inputs[-1]
    if x.dtype in (ir.DataType.INT8, ir.DataType.UINT8) and len(node.inputs) == 2 and bound.shape == ():
        return op("Clip", x, bound) if node.op_type == "Max" else op("Clip", x, None, bound)
    return _in_int32(op, node)


def _relu(op: _Builder, node: Any) -> ir.Value | None:
    (x,) = node.inputs
    return op("Clip", x, op.constant(0, x)) if x.dtype and x.dtype.is_integer() else None


def _reshape(op: _Builder, node: Any) -> ir.Value | None:
    """Without `allowzero`, a size of 0 stands for the input's size. So it is asked for as -1, which is what is left.

    A runtime refuses a shape with two of those.
    """
    if not node.attributes.get_int("allowzero", 0):
        return None
    x, shape = node.inputs
    if (sizes := _numbers(shape)) is None and node.outputs[0].shape is not None:
        sizes = [size if isinstance(size, int) else -1 for size in node.outputs[0].shape]
    if sizes is not None and sum(size < 1 for size in sizes) < 2:
        return op("Reshape", x, np.array([size or -1 for size in sizes], np.int64))
    if _numbers(shape) is not None:
        raise _Lacking("to several sizes of 0")
    return op("Reshape", x, op("Sub", shape, op("Cast", op("Equal", shape, 0), to=ir.DataType.INT64)))


def _trilu(op: _Builder, node: Any) -> ir.Value:
    x, diagonal = node.inputs[0], _operand(node, 1) or 0
    rows, columns = (op("Range", 0, _size(op, x, axis), 1) for axis in (-2, -1))
    bounds = op("Add", op("Unsqueeze", rows, [1]), diagonal)
    is_kept = op("Not", op("Less" if node.attributes.get_int("upper", 1) else "Greater", columns, bounds))
    return op("And", is_kept, x) if x.dtype == ir.DataType.BOOL else op("Where", is_kept, x, op.constant(0, x))


def _shape(op: _Builder, node: Any) -> ir.Value | None:
    start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end", END)
    return op("Slice", op("Shape", *node.inputs), [start], [end]) if (start, end) != (0, END) else None


def _roi_align(op: _Builder, node: Any) -> None:
    """The default changed when the attribute came."""
    mode = node.attributes.pop("coordinate_transformation_mode", None)
    if mode is None or mode.value != "output_half_pixel":
        raise _Lacking("with aligned coordinates")


def _layer_normalization(op: _Builder, node: Any) -> list[ir.Value]:
    """In the order that runtimes recognize and fuse."""
    (x, scale), bias, axis = node.inputs[:2], _operand(node, 2), node.attributes.get_int("axis", -1)
    axes = list(range(axis if axis < 0 else axis - len(_known(x.shape)), 0))
    if is_narrow := _known(dtype := x.dtype).bitwidth < 32:
        x = op("Cast", x, to=ir.DataType.FLOAT)
        x.dtype = ir.DataType.FLOAT
    centered = op("Sub", x, mean := op("ReduceMean", x, axes=axes))
    variance = op("ReduceMean", op("Pow", centered, op.constant(2, x)), axes=axes)
    deviation = op("Sqrt", op("Add", variance, op.constant(node.attributes.get_float("epsilon", 1e-5), x)))
    result = op("Div", centered, deviation)
    result = op("Mul", op("Cast", result, to=dtype) if is_narrow else result, scale)
    return [op("Add", result, bias) if bias else result, mean, op("Reciprocal", deviation)]


def _reduce(op: _Builder, node: Any) -> ir.Value | None:
    """The axes were an attribute."""
    if not (given := _operand(node, 1)):
        return None
    keepdims, axes = node.attributes.get_int("keepdims", 1), _known(_numbers(given))
    if not axes and node.attributes.get_int("noop_with_empty_axes", 0):
        raise _Lacking("over no axis")
    return op(node.op_type, node.inputs[0], keepdims=keepdims, axes=axes or None)


def _split(op: _Builder, node: Any) -> Sequence[ir.Value] | None:
    """Only `num_outputs` lets the last part be shorter."""
    if not (count := node.attributes.get_int("num_outputs", 0)):
        return None
    x, axis = node.inputs[0], node.attributes.get_int("axis", 0)
    if x.shape is not None and isinstance(length := x.shape[axis], int):
        part = math.ceil(length / count)
        sizes: Any = [part] * (count - 1) + [length - part * (count - 1)]
    else:
        whole = op("Gather", op("Shape", x), [axis])
        each = op("Div", op("Add", whole, count - 1), count)
        sizes = op("Concat", *[each] * (count - 1), op("Sub", whole, op("Mul", each, count - 1)), axis=0)
    return op.several("Split", [x, sizes], {"axis": axis}, count)


def _bitwise_xor(op: _Builder, node: Any) -> ir.Value | None:
    """Flipping a byte's top bit adds 128 and wraps."""
    x, mask = node.inputs
    if mask.dtype != ir.DataType.UINT8 or mask.shape != () or _numbers(mask) != [128]:
        return None
    moved = op("Add", op("Cast", x, to=ir.DataType.INT32), np.int32(128))
    return op("Cast", op("Mod", moved, np.int32(256)), to=ir.DataType.UINT8)


def _pad(op: _Builder, node: Any) -> ir.Value | None:
    if node.attributes.get_string("mode", "") != "wrap":
        return None
    x, pads = node.inputs[0], _numbers(node.inputs[1])
    if pads is None or min(pads) < 0 or _operand(node, 3):
        raise _Lacking("with mode=wrap")
    for axis, (before, after) in enumerate(zip(pads, pads[len(pads) // 2 :], strict=False)):
        if before or after:  # torch does not wrap more than once
            last, first = op("Slice", x, [-before or END], [END], [axis]), op("Slice", x, [0], [after], [axis])
            x = op("Concat", last, x, first, axis=axis)
    return op("Identity", x)


def _max_pool(op: _Builder, node: Any) -> None:
    """Before opset 22, `ceil_mode` keeps a last window that starts in the padding. Torch and onnxruntime drop it."""
    given, before, after = node.attributes, node.inputs[0].shape, node.outputs[0].shape
    if not given.get_int("ceil_mode", 0) or before is None or after is None:
        return
    if not all(isinstance(size, int) for size in (*before[2:], *after[2:])):
        return  # `passes.pooling` has left only those that drop no window
    kernel = np.array(given.get_ints("kernel_shape"))
    strides, gaps = (np.array(given.get_ints(name, [1])) for name in ("strides", "dilations"))
    starts, ends = np.reshape(given.get_ints("pads", [0, 0] * len(kernel)), (2, -1))
    needed = (np.array(after[2:]) - 1) * strides + (kernel - 1) * gaps + 1 - before[2:] - starts
    if (needed < ends).any():
        given["pads"] = ir.AttrInt64s("pads", np.append(starts, np.maximum(needed, 0)).tolist())
        del given["ceil_mode"]


def _average_pool(op: _Builder, node: Any) -> None:
    if set(node.attributes.get_ints("dilations", ())) == {1}:
        del node.attributes["dilations"]


def _lacks(attribute: str, values: Sequence[str], op: _Builder, node: Any) -> None:
    if (value := node.attributes.get_string(attribute, "")) in values:
        raise _Lacking(f"with {attribute}={value}")


def _gelu(op: _Builder, node: Any) -> ir.Value:
    (x,) = node.inputs
    if node.attributes.get_string("approximate", "none") == "tanh":
        cubic = op("Add", x, op("Mul", op("Pow", x, op.constant(3, x)), op.constant(0.044715, x)))
        curve = op("Tanh", op("Mul", cubic, op.constant(math.sqrt(2 / math.pi), x)))
    else:
        curve = op("Erf", op("Div", x, op.constant(math.sqrt(2), x)))
    return op("Mul", op("Mul", x, op("Add", curve, op.constant(1, x))), op.constant(0.5, x))


def _grid_sample(op: _Builder, node: Any) -> None:
    """It took only images, and its modes were named for those."""
    if len(_known(node.inputs[0].shape)) != 4:
        raise _Lacking("of a volume")
    if (mode := node.attributes.get_string("mode", "linear")) != "nearest":
        node.attributes["mode"] = ir.AttrString("mode", f"bi{mode}")


def _dft(op: _Builder, node: Any) -> None:
    """The axis was an attribute, with another default."""
    (axis,) = _known(_numbers(given)) if (given := _operand(node, 2)) else [-2]
    node.attributes["axis"] = ir.AttrInt64("axis", axis if axis >= 0 else axis + len(_known(node.inputs[0].shape)))
    node.resize_inputs(min(len(node.inputs), 2))


# The opset below which a rule applies, its operators, and the rule. A rule returns the results that replace a node's,
# or None to keep the node. The rules apply to the nodes that it adds too.
RULES: list[tuple[int, str, Callable[[_Builder, Any], Any]]] = [
    (OPSET + 1, "Max Min", _extreme),
    (OPSET + 1, "MaxPool", _max_pool),
    (20, "DFT", _dft),
    (20, "Gelu", _gelu),
    (20, "GridSample", _grid_sample),
    (20, "ReduceMax ReduceMin", _of_flags),
    (19, "AveragePool", _average_pool),
    (19, "Pad", _pad),
    (19, "Resize", partial(_lacks, "coordinate_transformation_mode", ["half_pixel_symmetric"])),
    (18, "BitwiseXor", _bitwise_xor),
    (18, "Mish", lambda op, node: op("Mul", *node.inputs, op("Tanh", op("Softplus", *node.inputs)))),
    (18, "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare", _reduce),
    (18, "ReduceMax ReduceMean ReduceMin ReduceProd", _reduce),
    (18, "ScatterElements ScatterND", partial(_lacks, "reduction", ["max", "min"])),
    (18, "Split", _split),
    (17, "LayerNormalization", _layer_normalization),
    (16, "RoiAlign", _roi_align),
    (15, "CastLike", lambda op, node: op("Cast", node.inputs[0], to=_known(node.inputs[1].dtype))),
    (15, "Shape", _shape),
    (14, "Add Div Mul Sub", _in_int32),
    (14, "HardSwish", lambda op, node: op("Mul", *node.inputs, op("HardSigmoid", *node.inputs, alpha=1 / 6, beta=0.5))),
    (14, "Relu", _relu),
    (14, "Reshape", _reshape),
    (14, "Trilu", _trilu),
]
