"""Runs TorchScript by walking its syntax tree. Nothing in a file reaches Python's own `eval` or `getattr`."""

import ast
import math
import operator
import sys
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from qconvert import limits
from qconvert.errors import BadFile, BadInput, Unsupported, summary
from qconvert.script.annotations import has_type, parts
from qconvert.script.builtins import ACCEPTS_TENSORS, ARGUMENT_ERRORS, BUILTINS, MUTATING, NON_ALLOCATING
from qconvert.script.program import Program, ScriptClass, constant_index
from qconvert.script.source import dotted, literal_text, operator_name
from qconvert.script.values import DTYPE_NAMES, EnumMember, Instance, NamedValues
from qconvert.script.workload import Workload

NAMED_NUMBERS = {"inf": math.inf, "nan": math.nan}
CONVERSIONS = {"int": "aten::Int", "float": "aten::Float", "bool": "aten::Bool", "number": "aten::ScalarImplicit"}
NAMED_OPERATORS = {**CONVERSIONS, "str": "aten::str", "sorted": "aten::sorted", "print": "prim::Print"}
# In archives older than these versions the operator had other semantics. The host then receives NAME.old.
MEANING_CHANGED_IN = {"aten::div": 4, "aten::div_": 4, "aten::full": 5, "aten::linspace": 8, "aten::logspace": 9}
LIST_DTYPES = {"int": DTYPE_NAMES.index("int64"), "bool": DTYPE_NAMES.index("bool")}

Variables = dict[str, Any]


class Host(Protocol):
    """Runs tensor operators for the interpreter, which itself handles only numbers, strings and containers."""

    def is_tensor(self, value: Any) -> bool: ...

    def operate(self, name: str, args: list[Any], kwargs: dict[str, Any], owner: Instance | None) -> Any:
        """Run an operator, or `method::NAME` of a tensor or packed layer. `owner` is the calling module."""

    def will_change(self, target: Any) -> None:
        """Called just before the program modifies this object, list or dict."""


@dataclass(frozen=True)
class Closure:
    function: ast.FunctionDef
    variables: Variables


class Interpreter:
    """Runs a program's methods. Use a new interpreter for each model call: the limits count all of its work."""

    def __init__(self, program: Program, constants: Sequence[Any], host: Host) -> None:
        self.program, self.constants, self.host = program, constants, host
        self.owner: Instance | None = None  # the module now running; after an error, the one that failed
        self._steps, self._iterations = limits.Budget(limits.STEPS), limits.Budget(limits.LOOP_TURNS)
        self._depth, self._max_length = limits.Budget(limits.CALL_DEPTH), limits.VALUES.value
        self._workload = Workload()
        self._method = "a constant"  # the entry point, for error messages
        # The annotated dtype of each empty list, by id. `torch.tensor([])` cannot infer it from the items.
        self._list_dtypes: dict[int, tuple[list[Any], int]] = {}

    def run(self, instance: Instance, method: str, args: Sequence[Any], kwargs: Mapping[str, Any] = {}) -> Any:
        self._method = method
        try:
            result = self._call_method(instance, method, args, kwargs)
            self._workload.count([result, instance.attributes])  # callers traverse these, so bound their size
            return result
        except RecursionError as error:
            raise limits.CALL_DEPTH.error() from error

    def evaluate(self, node: ast.expr, variables: Variables) -> Any:
        return EXPRESSIONS[type(node)](self, node, variables)

    def enum_member(self, declared: ScriptClass, name: str) -> EnumMember:
        value = self.evaluate(declared.constants[name], {}) if name in declared.constants else None
        if not isinstance(value, int | float | str):
            raise self._failure(f"{declared.name} has no member {name}")
        return EnumMember(declared.name, name, value)

    def _failure(self, cause: str) -> BadInput:
        return BadInput(f"the model's TorchScript failed in {self._method} ({cause})")

    def _builtin(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a Python function on the program's values, and report invalid arguments as BadInput."""
        try:
            return function(*args, **kwargs)
        except ARGUMENT_ERRORS as error:
            raise self._failure(summary(error)) from error

    # Calls

    def _call_method(self, instance: Instance, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        methods = self.program.class_named(instance.class_name).methods if isinstance(instance, Instance) else {}
        if method not in methods:
            raise self._failure(f"{_type_name(instance)} has no method {method}")
        caller, self.owner = self.owner, instance
        result = self._call_function(Closure(methods[method], {}), [instance, *args], kwargs)
        self.owner = caller
        return result

    def _call_function(self, closure: Closure, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if stand_in := self.program.stand_ins.get(closure.function):
            return stand_in(lambda *args, **kwargs: self._run_function(closure, args, kwargs), *args, **kwargs)
        return self._run_function(closure, args, kwargs)

    def _run_function(self, closure: Closure, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        signature = closure.function.args
        names = [parameter.arg for parameter in signature.args]
        if len(args) > len(names) or not kwargs.keys() <= set(names[len(args) :]):
            raise self._failure(f"{closure.function.name} takes ({', '.join(names)})")
        given = dict(zip(names, args, strict=False), **kwargs)
        for name, default in zip(reversed(names), reversed(signature.defaults), strict=False):
            if name not in given:
                given[name] = self.evaluate(default, {})
        if len(given) < len(names):
            missing = ", ".join(name for name in names if name not in given)
            raise self._failure(f"{closure.function.name} is missing the arguments {missing}")
        variables = closure.variables | given
        self._depth.spend()
        self._block(closure.function.body, variables)
        self._depth.spend(-1)
        return variables.get("return")

    def _call(self, node: ast.Call, variables: Variables) -> Any:
        if type(node.func) is ast.Name and node.func.id in SPECIAL_FORMS and node.func.id not in variables:
            form, counts = SPECIAL_FORMS[node.func.id]
            if len(node.args) not in counts:
                raise BadFile(f"the program calls {node.func.id} with {len(node.args)} arguments")
            return form(self, variables, *node.args)
        name = operator_name(node)
        if name is None and type(node.func) is ast.Name and node.func.id not in variables:
            name = NAMED_OPERATORS.get(node.func.id)
        callee = None if name else self._callee(node.func, variables)
        args = [self.evaluate(argument, variables) for argument in node.args]
        kwargs = {str(keyword.arg): self.evaluate(keyword.value, variables) for keyword in node.keywords}
        return callee(args, kwargs) if callee else self._operate(str(name), args, kwargs)

    def _callee(self, node: ast.expr, variables: Variables) -> Callable[[list[Any], dict[str, Any]], Any]:
        if isinstance(node, ast.Attribute) and (node.attr == "__new__" or not _is_qualified(node)):
            receiver, method = self.evaluate(node.value, variables), node.attr
            if isinstance(receiver, ScriptClass):
                return lambda args, kwargs: Instance(receiver.name)
            if isinstance(receiver, Instance):
                return lambda args, kwargs: self._call_method(receiver, method, args, kwargs)
            return lambda args, kwargs: self._operate(f"method::{method}", [receiver, *args], kwargs)
        target = self.evaluate(node, variables)
        if isinstance(target, ScriptClass):
            return lambda args, kwargs: self._named_tuple(target, args)
        if not isinstance(target, Closure):
            raise self._failure(f"{_type_name(target)} cannot be called")
        return lambda args, kwargs: self._call_function(target, args, kwargs)

    def _named_tuple(self, declared: ScriptClass, values: list[Any]) -> NamedValues:
        if len(values) != len(declared.declarations):
            raise self._failure(f"{declared.name} takes ({', '.join(declared.declarations)})")
        return NamedValues(values, declared.declarations)

    def _operate(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        self._workload.count_arguments(name, [*args, *kwargs.values()])
        is_builtin = name in BUILTINS and (
            name in ACCEPTS_TENSORS
            or not args
            or isinstance(args[0], list | tuple | dict | str)
            or not any(map(self.host.is_tensor, args[:2]))
        )
        if not is_builtin:
            if name in ("aten::tensor", "aten::as_tensor") and args and id(args[0]) in self._list_dtypes:
                kwargs = {"dtype": self._list_dtypes[id(args[0])][1]} | kwargs
            is_old = self.program.version < MEANING_CHANGED_IN.get(name, 0)
            return self.host.operate(f"{name}.old" if is_old else name, args, kwargs, self.owner)
        return self._call_builtin(name, args, kwargs)

    def _call_builtin(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if name in MUTATING:
            if not args:
                raise BadFile(f"the program calls {name} without arguments")
            self.host.will_change(args[0])
        result = self._builtin(BUILTINS[name], *args, **kwargs)
        if name not in NON_ALLOCATING:
            self._workload.count_allocated(result)
        grown = args[0] if name in MUTATING else result
        if isinstance(grown, list | str | tuple) and len(grown) > self._max_length:
            raise limits.VALUES.error()
        if type(result) is int and result.bit_length() > 64:
            raise self._failure(f"{name} overflowed a 64-bit integer")
        return result

    def _annotate(self, variables: Variables, annotation: ast.expr, node: ast.expr) -> Any:
        value, (kind, items) = self.evaluate(node, variables), parts(annotation)
        dtype = LIST_DTYPES.get(parts(items[0])[0]) if kind == "List" and items else None
        if dtype and type(value) is list and not value:
            self._list_dtypes[id(value)] = value, dtype
        conversion = CONVERSIONS.get(kind)
        return self._operate(conversion, [value], {}) if conversion and self.host.is_tensor(value) else value

    def _fork(self, variables: Variables, function: ast.expr, *args: ast.expr) -> Any:
        return self._callee(function, variables)([self.evaluate(argument, variables) for argument in args], {})

    def _getattr(self, variables: Variables, owner: ast.expr, name: ast.expr) -> Any:
        return self._member(self.evaluate(owner, variables), self.evaluate(name, variables))

    def _isinstance(self, variables: Variables, node: ast.expr, annotation: ast.expr) -> bool:
        self._workload.count([value := self.evaluate(node, variables)])
        return self._has_type(value, annotation)

    def _has_type(self, value: Any, annotation: ast.expr) -> bool:
        return has_type(value, annotation, self.host.is_tensor)

    # Other expressions

    def _name(self, node: ast.Name, variables: Variables) -> Any:
        if node.id in variables:
            return variables[node.id]
        if node.id not in NAMED_NUMBERS:
            raise Unsupported(f"the program uses the unknown name {node.id}", "Trace the model, and save it again.")
        return NAMED_NUMBERS[node.id]

    def _attribute(self, node: ast.Attribute, variables: Variables) -> Any:
        if type(node.value) is ast.Name and node.value.id == "CONSTANTS":
            return self.constants[constant_index(node.attr, self.constants)]
        if _is_qualified(node):
            return self._global(str(dotted(node)))
        return self._member(self.evaluate(node.value, variables), node.attr)

    def _member(self, owner: Any, name: str) -> Any:
        if type(name) is not str:
            raise self._failure("an attribute's name is not a string")
        if isinstance(owner, Instance):
            if name in owner.attributes:
                return owner.attributes[name]
            if name in (constants := self.program.class_named(owner.class_name).constants):
                return self.evaluate(constants[name], {})
        elif isinstance(owner, EnumMember) and name in ("name", "value"):
            return owner.name if name == "name" else owner.value
        elif isinstance(owner, NamedValues) and name in owner._fields:
            return owner[owner._fields.index(name)]
        raise self._failure(f"{_type_name(owner)} has no attribute {name}")

    def _global(self, name: str) -> Any:
        if name in self.program.functions:
            return Closure(self.program.functions[name], {})
        class_name, _, member = name.rpartition(".")
        if name not in self.program.classes and class_name in self.program.classes:
            return self.enum_member(self.program.classes[class_name], member)
        return self.program.class_named(name)

    def _subscript(self, node: ast.Subscript, variables: Variables) -> Any:
        return self._item(self.evaluate(node.value, variables), self.evaluate(node.slice, variables))

    def _item(self, container: Any, index: Any) -> Any:
        if self.host.is_tensor(container):
            return self._operate("aten::select", [container, 0, index], {})
        if isinstance(container, Instance):  # a ModuleList or a ModuleDict
            return self._member(container, str(index) if type(index) is int else index)
        self._workload.count([container if type(index) is slice else index])
        return self._builtin(operator.getitem, container, index)

    def _slice(self, node: ast.Slice, variables: Variables) -> slice:
        return slice(*(bound and self.evaluate(bound, variables) for bound in (node.lower, node.upper, node.step)))

    def _dict(self, node: ast.Dict, variables: Variables) -> dict[Any, Any]:
        self._workload.count(keys := [key and self.evaluate(key, variables) for key in node.keys])
        return self._dict_of(keys, [self.evaluate(value, variables) for value in node.values])

    def _dict_of(self, keys: list[Any], values: list[Any]) -> dict[Any, Any]:
        return self._builtin(dict, zip(keys, values, strict=True))

    def _complex(self, node: ast.BinOp, variables: Variables) -> Any:
        """Evaluate a complex literal such as `1+2j`, the only place where torch writes an infix operator."""
        name = "aten::add" if isinstance(node.op, ast.Add) else "aten::sub"
        return self._operate(name, [self.evaluate(node.left, variables), self.evaluate(node.right, variables)], {})

    # Statements

    def _block(self, statements: list[ast.stmt], variables: Variables) -> None:
        self._steps.spend(len(statements))
        for statement in statements:
            if "return" in variables:
                return
            if type(statement) not in STATEMENTS:
                raise BadFile(f"a function holds a {type(statement).__name__}, which torch never writes")
            STATEMENTS[type(statement)](self, statement, variables)

    def _assign(self, node: ast.Assign | ast.AnnAssign, variables: Variables) -> None:
        value = node.value and self.evaluate(node.value, variables)
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            self._store(target, value, variables)

    def _store(self, target: ast.expr, value: Any, variables: Variables) -> None:
        if isinstance(target, ast.Name):
            variables[target.id] = value
        elif isinstance(target, ast.Tuple):
            if not isinstance(value, list | tuple) or len(value) != len(target.elts):
                raise self._failure(f"expected {len(target.elts)} values to unpack; an input may have the wrong rank")
            for item_target, item in zip(target.elts, value, strict=True):
                self._store(item_target, item, variables)
        elif isinstance(target, ast.Attribute):
            owner = self.evaluate(target.value, variables)
            if not isinstance(owner, Instance):
                raise self._failure(f"{_type_name(owner)} has no attribute {target.attr}")
            self.host.will_change(owner)
            owner.attributes[target.attr] = value
        else:
            raise BadFile(f"the program assigns to a {type(target).__name__}, which torch never writes")

    def _truth(self, node: ast.expr, variables: Variables) -> bool:
        value = self.evaluate(node, variables)
        return value if type(value) is bool else self._operate("aten::Bool", [value], {})

    def _if(self, node: ast.If, variables: Variables) -> None:
        self._block(node.body if self._truth(node.test, variables) else node.orelse, variables)

    def _for(self, node: ast.For, variables: Variables) -> None:
        match node.iter:
            case ast.Call(ast.Name("range"), bounds):
                indices = self._builtin(range, *(self.evaluate(bound, variables) for bound in bounds))
            case _:
                raise BadFile("the program loops over something other than a range, which torch never writes")
        self._iterations.spend(self._builtin(len, indices))
        for index in indices:
            self._store(node.target, index, variables)
            self._block(node.body, variables)

    def _while(self, node: ast.While, variables: Variables) -> None:
        while "return" not in variables and self._truth(node.test, variables):
            self._iterations.spend()
            self._block(node.body, variables)

    def _with(self, node: ast.With, variables: Variables) -> None:
        if len(node.items) != 1:
            raise BadFile("a with statement has several items, which torch never writes")
        (item,) = node.items
        manager = self.evaluate(item.context_expr, variables)
        entered = self._call_method(manager, "__enter__", [], {})
        if item.optional_vars:
            self._store(item.optional_vars, entered, variables)
        self._block(node.body, variables)
        self._call_method(manager, "__exit__", [None, None, None], {})

    def _return(self, node: ast.Return, variables: Variables) -> None:
        variables["return"] = node.value and self.evaluate(node.value, variables)  # no variable can have this name

    def _define(self, node: ast.FunctionDef, variables: Variables) -> None:
        variables[node.name] = Closure(node, variables)


def _type_name(value: Any) -> str:
    return value.class_name if isinstance(value, Instance | EnumMember) else f"a {type(value).__name__}"


def _is_qualified(node: ast.expr) -> bool:
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Name) and node.id == "__torch__"


EXPRESSIONS: dict[type, Callable[[Interpreter, Any, Variables], Any]] = {
    ast.Call: Interpreter._call,
    ast.Name: Interpreter._name,
    ast.Attribute: Interpreter._attribute,
    ast.Subscript: Interpreter._subscript,
    ast.Slice: Interpreter._slice,
    ast.Dict: Interpreter._dict,
    ast.BinOp: Interpreter._complex,
    ast.Constant: lambda self, node, _: literal_text(node.value) if type(node.value) is str else node.value,
    ast.List: lambda self, node, variables: [self.evaluate(item, variables) for item in node.elts],
    ast.Tuple: lambda self, node, variables: tuple(self.evaluate(item, variables) for item in node.elts),
    ast.UnaryOp: lambda self, node, variables: self._operate("aten::neg", [self.evaluate(node.operand, variables)], {}),
}
STATEMENTS: dict[type, Callable[[Interpreter, Any, Variables], Any]] = {
    ast.Assign: Interpreter._assign,
    ast.AnnAssign: Interpreter._assign,
    ast.If: lambda self, node, variables: self._if(node, variables),  # a subclass overrides it
    ast.For: Interpreter._for,
    ast.While: Interpreter._while,
    ast.With: Interpreter._with,
    ast.Return: Interpreter._return,
    ast.FunctionDef: Interpreter._define,
    ast.Expr: lambda self, node, variables: self.evaluate(node.value, variables),
    ast.Pass: lambda self, node, variables: None,
}
# Calls that take a type or a function, or are not operators, with the argument counts that each allows.
SPECIAL_FORMS: dict[str, tuple[Callable[..., Any], Container[int]]] = {
    "annotate": (Interpreter._annotate, [2]),
    "getattr": (Interpreter._getattr, [2]),
    "isinstance": (lambda self, *args: self._isinstance(*args), [2]),
    "fork": (Interpreter._fork, range(1, sys.maxsize)),
    "unchecked_cast": (lambda self, variables, annotation, node: self.evaluate(node, variables), [2]),
    "uninitialized": (lambda self, variables, annotation: None, [1]),
}
