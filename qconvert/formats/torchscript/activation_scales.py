"""Finds the scales and zero points that a program passes to its operators.

Tracing, freezing and folding leave them as constants in the code. The search covers every branch.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np

from qconvert import limits
from qconvert.errors import BadFile, BadInput, Unsupported
from qconvert.formats.containers.files import tensor_name
from qconvert.formats.torchscript.state_host import StateHost
from qconvert.model import Layer, Model
from qconvert.model.arrays import Array
from qconvert.model.tree import join
from qconvert.script.interpreter import Closure, Interpreter
from qconvert.script.program import Program
from qconvert.script.source import dotted, operator_name
from qconvert.script.values import Instance

_OPERATORS_BY_POSITION = {
    1: """aten::quantize_per_tensor aten::_make_per_tensor_quantized_tensor aten::fake_quantize_per_tensor_affine
        aten::_empty_affine_quantized quantized_decomposed::quantize_per_tensor quantized::hardswish quantized::elu
        quantized::celu quantized::sigmoid quantized::dropout quantized::linear_with_input_q_dq_qweight_dq_output_fp32
        quantized::linear_with_input_q_dq_qweight_dq_relu_output_fp32""",
    2: """quantized::add quantized::add_relu quantized::mul quantized::mul_relu quantized::cat quantized::cat_relu
        quantized::matmul quantized::prelu quantized::softmax quantized::linear quantized::linear_relu
        quantized::linear_tanh quantized::linear_leaky_relu sparse::qlinear sparse::qlinear_relu quantized::conv1d
        quantized::conv2d quantized::conv3d quantized::conv1d_relu quantized::conv2d_relu quantized::conv3d_relu
        quantized::conv_transpose1d quantized::conv_transpose2d quantized::conv_transpose3d""",
    3: "quantized::conv2d_add quantized::conv2d_add_relu quantized::leaky_relu",
    4: "quantized::instance_norm",
    5: "quantized::layer_norm quantized::group_norm",
    6: """aten::quantized_batch_norm quantized::batch_norm quantized::batch_norm1d quantized::batch_norm2d
        quantized::batch_norm3d quantized::batch_norm_relu quantized::batch_norm1d_relu quantized::batch_norm2d_relu
        quantized::batch_norm3d_relu""",
}
# The position of each operator's scale among its arguments. The zero point follows it.
SCALE_POSITIONS = {name: position for position, names in _OPERATORS_BY_POSITION.items() for name in names.split()}
# The search evaluates only these calls, which do nothing but fetch a value.
FETCHING = {"getattr", "float", "int", "annotate", "unchecked_cast", "torch.item", "torch.detach"}


def with_activation_scales(tensors: dict[str, Array], model: Model) -> dict[str, Array]:
    """Adds `NAME.scale` and `NAME.zero_point` for each call, unless `tensors` has them under that name already."""
    if model.program is None:
        return tensors
    tensors, numbers = dict(tensors), defaultdict[str, Iterator[int]](lambda: count(1))
    for name, scale, zero_point in _ScaleSearch(model, model.program).named_qparams():
        qparams = {"scale": np.asarray(scale, np.float64), "zero_point": np.asarray(zero_point, np.int64)}
        if all(_is_same(tensors.get(join(name, key)), value) for key, value in qparams.items()):
            continue
        free = name
        while any(join(free, key) in tensors for key in qparams):
            free = f"{name}_{next(numbers[name])}"
        tensors |= {tensor_name(join(free, key), tensors): value for key, value in qparams.items()}
    return tensors


def _is_same(saved: Array | None, number: Array) -> bool:
    return saved is not None and saved.size == 1 and saved.item() == number.item()


class _ScaleSearch:
    def __init__(self, model: Model, program: Program) -> None:
        self.model, self.program = model, program
        self.layer_names = {id(layer): name for name, layer in reversed(model.layers.items())}
        self._steps = limits.Budget(limits.STEPS)
        self._interpreter = Interpreter(program, model.constants, StateHost())

    def named_qparams(self) -> Iterator[tuple[str, float, int]]:
        """Names each pair after the call's layer, or else its module, plus the operator if there are several calls."""
        for path, functions, variables in self._functions():
            found = [each for function in functions for each in self._in_function(function, dict(variables))]
            for operator, layer, scale, zero_point in found:
                yield layer or (path if path and len(found) == 1 else join(path, operator)), scale, zero_point

    def _functions(self) -> Iterator[tuple[str, list[ast.FunctionDef], dict[str, Any]]]:
        for path, value in self.model.walk():
            if isinstance(value, Instance) and value.class_name in self.program.classes:
                methods = self.program.classes[value.class_name].methods
                yield path, [each for name, each in methods.items() if not name.endswith("state__")], {"self": value}
        for name, function in self.program.functions.items():
            yield name.rpartition(".")[2], [function], {}

    def _in_function(
        self, function: ast.FunctionDef, variables: dict[str, Any]
    ) -> Iterator[tuple[str, str, float, int]]:
        self._steps.spend(len(nodes := list(ast.walk(function))))
        # The branches of an `if` may assign several values to one variable. `variables` holds only the last.
        assigned: dict[str, list[Any]] = defaultdict(list)
        for statement in sorted((node for node in nodes if isinstance(node, ast.Assign)), key=_place):
            for name, node in _assignments(statement):
                if (value := self._value(node, variables)) is not None and not _is_saved_scale(node):
                    variables[name] = value
                    assigned[name].append(value)
        for call in sorted((node for node in nodes if isinstance(node, ast.Call)), key=_place):
            operator, at = self._callee(call, variables)
            if at is None:
                continue
            named = {keyword.arg: keyword.value for keyword in call.keywords}
            arguments = call.args[at : at + 2] or [named[key] for key in ("scale", "zero_point") if key in named]
            choices = [assigned.get(dotted(node) or "") or [self._value(node, variables)] for node in arguments]
            layers = (self._value(node, variables) for node in call.args)
            layer = next((self.layer_names.get(id(each), "") for each in layers if isinstance(each, Layer)), "")
            for scale, zero_point in _pairs(choices):
                yield operator, layer, scale, zero_point

    def _callee(self, call: ast.Call, variables: dict[str, Any]) -> tuple[str, int | None]:
        """Returns the name of the called operator or function, and the position of its scale if it takes one."""
        if name := operator_name(call):
            return name.partition("::")[2], SCALE_POSITIONS.get(name)
        if not isinstance(callee := self._value(call.func, variables), Closure):
            return "", None
        names = [parameter.arg for parameter in callee.function.args.args]
        return callee.function.name, names.index("scale") if "scale" in names and "zero_point" in names else None

    def _value(self, node: ast.expr, variables: dict[str, Any]) -> Any:
        """Returns None for a value that depends on the input."""
        if any(isinstance(each, ast.Call) and dotted(each.func) not in FETCHING for each in ast.walk(node)):
            return None
        try:
            return self._interpreter.evaluate(node, variables)
        except (BadFile, BadInput, Unsupported):
            return None


def _is_saved_scale(node: ast.expr) -> bool:
    """Whether a pickled module's program reads a submodule's scale here. That is written under its own key."""
    match node:
        case ast.Call(ast.Name("float"), [ast.Call(ast.Name("getattr"), [_, ast.Constant(str(key))])]):
            return key.endswith(".scale")
    return False


def _place(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def _assignments(statement: ast.Assign) -> Iterator[tuple[str, ast.expr]]:
    match statement.targets[0], statement.value:
        case ast.Name(name), value:
            yield name, value
        case ast.Tuple(targets), ast.Tuple(values):
            pairs = zip(targets, values, strict=False)
            yield from ((target.id, value) for target, value in pairs if isinstance(target, ast.Name))


def _pairs(choices: list[list[Any]]) -> Iterator[tuple[float, int]]:
    """Yields each branch's scale and zero point. One of the two may be the same in every branch."""
    if len(choices) != 2:  # the call has no such arguments, as in the overload that adds a number
        return
    for branch in range(max(map(len, choices))):
        parts = (each[branch % len(each)] for each in choices)
        match [part.item() if isinstance(part, np.ndarray) and part.size == 1 else part for part in parts]:
            case [float(scale), int(zero_point)] if abs(zero_point) < 2**63:
                yield scale, zero_point
