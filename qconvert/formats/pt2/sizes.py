"""Emits checks of the sizes that a .pt2's graph was exported for. On other sizes it may run and give wrong numbers.

Formulas and guards are text, which is parsed and turned into nodes.
"""

import ast
from functools import reduce
from typing import Any

from qconvert import limits
from qconvert.errors import Unsupported
from qconvert.folding.fx.operators import BINARY
from qconvert.folding.graphs import NodeRecorder
from qconvert.formats.pt2.operators import REWRITES
from qconvert.ir import Value
from qconvert.script.values import NamedValues, leaves

SMALLEST_TRACED = 2  # torch records this lower bound for sizes that may well be 0 or 1, and does not enforce it
LONGEST_FORMULA = 10_000
OPERATORS = {kind: name for kind, name in BINARY.items() if kind not in (ast.MatMult, ast.LShift, ast.RShift)}
OPERATORS |= {ast.And: "__and__", ast.Or: "__or__", ast.Not: "__not__", ast.USub: "neg"}
# The functions of SymPy and of Python that take several operands, and those that take one.
OF_SEVERAL = {"Add": "add", "Mul": "mul", "FloorDiv": "floordiv", "Mod": "remainder", "PythonMod": "remainder"} | {
    name: f"prim::{name[-3:].lower()}" for name in ("Max", "Min", "max", "min", "torch.sym_max", "torch.sym_min")
}
OF_ONE = {
    **{f"math.{name}": name for name in "floor ceil sqrt sin cos tan sinh cosh tanh asin acos atan".split()},
    "torch._sym_sqrt": "sqrt",
    "math.trunc": "Int",
    "int": "Int",
    "abs": "prim::abs",
} | dict.fromkeys(("float", "torch.sym_float"), "Float")


class NotUnderstood(Exception):
    pass


class SizeChecks:
    """Emits the checks. `scope` maps each parameter to its value; torch's guards call that mapping `L`."""

    def __init__(
        self, emit: NodeRecorder, ranges: dict[str, tuple[int | None, int | None]], scope: dict[str, Any]
    ) -> None:
        self.emit, self.ranges, self.scope = emit, ranges, scope
        self._symbols: dict[str, tuple[Any, str]] = {}  # each symbol's value, and the axis that defined it
        self._formulas: list[tuple[Any, str, str]] = []

    def add(self, size: Any, declared: int | str, place: str) -> None:
        if isinstance(declared, int):
            self._require("eq", size, declared, f"{place} must be {declared}")
        elif not declared.isidentifier():
            self._formulas.append((size, declared, place))
        elif declared in self._symbols:
            self._require("eq", size, self._symbols[declared][0], f"{place} must equal {self._symbols[declared][1]}")
        else:
            self._define(declared, size, place)

    def finish(self, guards: list[str]) -> None:
        for size, formula, place in self._formulas:
            try:
                self._check_formula(size, _parsed(formula), place)
            except NotUnderstood:
                raise _unchecked(f"{place} is {formula}") from None
        for guard in guards:
            try:
                self.emit.check(self._value(_parsed(guard)), f"it holds only if {guard}")
            except NotUnderstood:
                raise _unchecked(guard) from None

    def _require(self, comparison: str, size: Any, wanted: Any, message: str) -> None:
        self.emit.check(self.emit(comparison, size, wanted), message)

    def _define(self, symbol: str, size: Any, place: str) -> None:
        self._symbols[symbol], (least, most) = (size, place), self.ranges.get(symbol, (None, None))
        if least is not None and least > SMALLEST_TRACED:
            self._require("ge", size, least, f"{place} must be at least {least}")
        if most is not None:
            self._require("le", size, most, f"{place} must be at most {most}")

    def _check_formula(self, size: Any, formula: ast.expr, place: str) -> None:
        """Checks a size against a formula. A symbol that no axis defines must occur as `factor * symbol + start`."""
        if not (unknown := set(map(_symbol, ast.walk(formula))) & self.ranges.keys() - self._symbols.keys()):
            self._require("eq", size, self._value(formula), f"{place} must be {self._shown(formula)}")
            return
        symbol = min(map(str, unknown))
        factor, start = _linear(formula, symbol)
        if factor <= 0:
            raise NotUnderstood
        offset = self.emit("sub", size, start)
        multiple = f"a multiple of {factor}" + f", plus {start}" * bool(start)
        self._require("eq", self.emit("remainder", offset, factor), 0, f"{place} must be {multiple}")
        shown = f"({place} - {start})" if start else place
        self._define(symbol, self.emit("floordiv", offset, factor), shown + f" / {factor}" * (factor > 1))

    def _shown(self, formula: ast.expr) -> str:
        for symbol, (_, place) in self._symbols.items():
            try:
                factor, start = _linear(formula, symbol)
            except NotUnderstood:
                continue
            return f"{factor} times " * (factor != 1) + place + f", plus {start}" * bool(start)
        return ast.unparse(formula)

    def _value(self, node: ast.expr) -> Any:
        if (symbol := _symbol(node)) in self._symbols:
            return self._symbols[str(symbol)][0]
        match node:
            case ast.Constant(int() | float() as number) if abs(number) < 2**63:
                return number
            case ast.Call(ast.Name("Integer"), [number]):
                return self._value(number)
            case ast.Subscript(ast.Call(ast.Attribute(x, "size" | "stride" as method), []), ast.Constant(int(axis))):
                return self.emit(method, self._value(x), axis)
            case ast.Subscript() | ast.Attribute() if isinstance(found := self._held(node), Value | int | float):
                return found
            case ast.BinOp(base, ast.Pow(), exponent):
                return REWRITES["_operator.pow"](self.emit, self._value(base), self._value(exponent))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in OPERATORS:
                return self._applied(OPERATORS[type(op)], [left, right])
            case ast.Compare(left, [first, second], [middle, right]):
                halves: list[ast.expr] = [ast.Compare(left, [first], [middle]), ast.Compare(middle, [second], [right])]
                return self._applied("__and__", halves)
            case ast.BoolOp(connective, operands):
                return self._applied(OPERATORS[type(connective)], operands)
            case ast.UnaryOp(sign, operand) if type(sign) in OPERATORS:
                return self.emit(OPERATORS[type(sign)], self._value(operand))
            case ast.IfExp(test, if_true, if_false):
                return REWRITES["torch.sym_ite"](self.emit, *map(self._value, (test, if_true, if_false)))
            case ast.Call(ast.Name("round"), [operand]):  # TorchScript's `round` gives a float
                return self.emit("Int", self.emit("round", self._value(operand)))
            case ast.Call(function, [operand]) if ast.unparse(function) in OF_ONE:
                return self.emit(OF_ONE[ast.unparse(function)], self._value(operand))
            case ast.Call(function, [_, _, *_] as operands) if ast.unparse(function) in OF_SEVERAL:
                return self._applied(OF_SEVERAL[ast.unparse(function)], operands)
        raise NotUnderstood

    def _applied(self, name: str, operands: list[ast.expr]) -> Any:
        return reduce(lambda left, right: self.emit(name, left, right), map(self._value, operands))

    def _held(self, node: ast.expr) -> Any:
        match node:
            case ast.Name("L"):
                return self.scope
            case ast.Subscript(ast.Subscript(ast.Name("L"), ast.Constant(str(name))), ast.Constant(key)) if (
                name not in self.scope
            ):
                if name == "flat_args" and isinstance(key, int):  # as a strict export names every input
                    return dict(enumerate(leaves(self.scope))).get(key)
                # Each item of *args or **kwargs is a parameter of its own.
                return self.scope.get(key if isinstance(key, str) else f"{name}_{key!r}")
            case ast.Subscript(holder, ast.Constant(key)) if isinstance(
                held := self._held(holder), dict | list | tuple
            ):
                return (held if isinstance(held, dict) else dict(enumerate(held))).get(key)
            case ast.Attribute(holder, field) if isinstance(held := self._held(holder), NamedValues):
                return dict(zip(held._fields, held, strict=True)).get(field)
            case ast.Attribute(holder, field) if isinstance(held := self._held(holder), dict):  # a dataclass
                return held.get(field)
        return None


def _unchecked(condition: str) -> Unsupported:
    cause = f"its graph holds only if {condition[:200]}, which qconvert cannot check"
    return Unsupported(cause, "Export the model again with fixed sizes, or run it in torch.")


def _parsed(text: str) -> ast.expr:
    if len(text) > LONGEST_FORMULA:
        raise NotUnderstood
    try:
        tree = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise NotUnderstood from error
    level: list[ast.AST] = [tree]
    for _ in range(limits.NESTING.value):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise limits.NESTING.error()
    return tree


def _symbol(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name) | ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
            return name
    return None


def _linear(node: ast.expr, symbol: str) -> tuple[int, int]:
    """Returns `factor` and `start` for a formula that equals `factor * symbol + start`."""
    if _symbol(node) == symbol:
        return 1, 0
    match node:
        case ast.Constant(int(number)) if abs(number) < 2**31:
            return 0, number
        case ast.Call(ast.Name("Integer"), [inner]):
            return _linear(inner, symbol)
        case ast.UnaryOp(ast.USub(), inner):
            return _linear(ast.BinOp(ast.Constant(-1), ast.Mult(), inner), symbol)
        case ast.BinOp(left, ast.Sub(), right):
            return _linear(ast.BinOp(left, ast.Add(), ast.UnaryOp(ast.USub(), right)), symbol)
        case ast.BinOp(left, ast.Add(), right) | ast.Call(ast.Name("Add"), [left, right]):
            (a, b), (c, d) = _linear(left, symbol), _linear(right, symbol)
            return a + c, b + d
        case ast.BinOp(left, ast.Mult(), right) | ast.Call(ast.Name("Mul"), [left, right]):
            (a, b), (c, d) = _linear(left, symbol), _linear(right, symbol)
            if not (a and c) and max(map(abs, (a, b, c, d))) < 2**31:
                return a * d + b * c, b * d
    raise NotUnderstood
