"""Follows a call through torch's containers, and through a GraphModule's code: assignments and a `return`."""

import ast
import re
import warnings
from dataclasses import dataclass
from typing import Any

from qconvert import limits
from qconvert.errors import summary
from qconvert.folding.fx import float_modules, operators, quantized_modules
from qconvert.folding.fx.calls import Emit, Kind, Module, Untranslatable, operand, translating
from qconvert.folding.fx.float_modules import Forward
from qconvert.folding.fx.functions import ATTRIBUTES, CONSTANTS, function_named, method_named
from qconvert.folding.graphs import MethodInput, ModelGraphs
from qconvert.script.source import dotted
from qconvert.script.values import leaves

# The first pattern that matches a class's qualified name gives the table in which to find it.
FAMILIES: dict[str, dict[str, Forward]] = {
    r"torch\.(ao\.)?quantization\.stubs\.": dict.fromkeys(("QuantStub", "DeQuantStub"), float_modules.identity),
    r"torch\.(ao\.)?quantization\.": dict.fromkeys(
        (*float_modules.FAKE_QUANTIZERS, "PlaceholderObserver", "NoopObserver"), float_modules.fake_quantize
    ),
    r"torch\.(ao\.)?nn\.quantized\._?reference\.": float_modules.WEIGHTED,
    r"torch\.(ao\.)?nn\.(intrinsic\.)?quantized\.dynamic\.": quantized_modules.DYNAMIC,
    r"torch\.(ao\.)?nn\.(intrinsic\.)?quantized\.modules\.": quantized_modules.STATIC,
    r"torch\.ao\.nn\.sparse\.quantized\.dynamic\.": quantized_modules.SPARSE_DYNAMIC,
    r"torch\.ao\.nn\.sparse\.quantized\.": quantized_modules.SPARSE,
    r"torch\.(ao\.)?nn\.(intrinsic\.)?qat\.modules\.": float_modules.QAT,
    r"torch\.nn\.modules\.": float_modules.FLOAT,
}
SEQUENCES = re.compile(r"torch\.nn\.modules\.container\.Sequential|torch\.(ao\.)?nn\.intrinsic\.modules\.fused\.\w+")
COMPILED = "torch._dynamo.eval_frame.OptimizedModule"
# These only call their child of this name.
WRAPPERS = {
    "torch.nn.parallel.data_parallel.DataParallel": "module",
    "torch.nn.parallel.distributed.DistributedDataParallel": "module",
    COMPILED: "_orig_mod",
}
QUANT_WRAPPER = re.compile(r"torch\.(ao\.)?quantization\.(stubs|quantize)\.QuantWrapper")
# The parameters of torch's layers that take more than an input, by the names of their classes.
SIGNATURES = {
    **dict.fromkeys(("GRU", "RNN", "GRUCell", "RNNCell"), "input, hx=None"),
    **dict.fromkeys(("LSTM", "LSTMCell"), "input, hx: Optional[Tuple[Tensor, Tensor]] = None"),
    **dict.fromkeys(("ConvAdd2d", "ConvAddReLU2d"), "input, extra_input"),
    "EmbeddingBag": "indices, offsets=None, per_sample_weights=None",
}
PARAMETER_KINDS = {
    **dict.fromkeys(("int", "float", "bool"), Kind.NUMBER),
    **dict.fromkeys(("List[int]", "Tuple[int, int]"), Kind.NUMBERS),
    "List[Tensor]": Kind.TENSORS,
}


@dataclass(frozen=True)
class ImportedName:
    """A module or a function that the code names. It is never imported."""

    name: str


def translate(root: Module, graphs: ModelGraphs) -> None:
    """Adds the method `forward`. Raises Untranslatable if the graph holds something that the tables lack."""
    translator = _Translator(Emit(graphs))
    try:
        names, function = translator.signature(root)
        defaults = _Frame(translator, names).defaults(function)
        parameters = [_parameter(each, defaults) for each in function.args.args[1:]]
        for each in parameters:
            translator.emit.mark(each, PARAMETER_KINDS.get(each.annotation, Kind.TENSOR))
        result = operand(translator.call(root, parameters, {}))
    except RecursionError as error:
        raise limits.NESTING.error() from error
    translator.emit.finish("forward", parameters, result)


class _Translator:
    def __init__(self, emit: Emit) -> None:
        self.emit, self.steps = emit, limits.Budget(limits.STEPS)
        self._depth, self._source_bytes = limits.Budget(limits.CALL_DEPTH), limits.Budget(limits.SOURCE_BYTES)

    def signature(self, module: Module) -> tuple[dict[str, Any], ast.FunctionDef]:
        """Like `parsed`, but for any module. Only the parameters of the function count."""
        with translating("its own forward"):
            while module.class_name in WRAPPERS:
                self.steps.spend()
                module = module[WRAPPERS[module.class_name]]
        parameters = SIGNATURES.get(module.class_name.rpartition(".")[2], "input")
        return self.parsed(module.source() or f"def forward(self, {parameters}): pass")

    def parsed(self, text: str) -> tuple[dict[str, Any], ast.FunctionDef]:
        """Returns the names that the source imports, and its `forward`."""
        limits.SOURCE_FILE_BYTES.check(len(text))
        self._source_bytes.spend(len(text))
        try:
            with warnings.catch_warnings(action="ignore"):
                body = ast.parse(text).body
        except MemoryError as error:
            raise limits.SOURCE_DEPTH.error() from error
        except (SyntaxError, ValueError) as error:
            raise Untranslatable(f"its code does not parse ({summary(error)})") from error
        imports = ((node.module, each) for node in body if isinstance(node, ast.ImportFrom) for each in node.names)
        names = {each.asname or each.name: ImportedName(f"{source}.{each.name}") for source, each in imports}
        match body[-1:]:
            case [ast.FunctionDef("forward", ast.arguments([], [_, *_], None, [], [], None), _, []) as function]:
                return names, function
        raise Untranslatable("its code has no forward with a fixed number of parameters")

    def call(self, module: Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
        self._depth.spend()
        self.steps.spend()
        outer, self.emit.layer = self.emit.layer, module.path
        what = f"the module {module.path}" if module.path else "its own forward"
        with translating(what):
            if module.has_hook():
                raise Untranslatable(f"{what} has a hook, whose code the file does not hold")
            result = self._forward(module, args, kwargs)
        self.emit.layer = outer
        self._depth.spend(-1)
        return result

    def _forward(self, module: Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if (source := module.source()) is not None:
            names, function = self.parsed(source)
            own, *parameters = (each.arg for each in function.args.args)
            given = _Frame(self, names).defaults(function) | dict(zip(parameters, args, strict=False)) | kwargs
            return _Frame(self, names | {own: module} | {name: given[name] for name in parameters}).run(function.body)
        if module.class_name in WRAPPERS:
            return self.call(module[WRAPPERS[module.class_name]], args, kwargs)
        is_between_stubs = QUANT_WRAPPER.fullmatch(module.class_name)
        if is_between_stubs or (SEQUENCES.fullmatch(module.class_name) and "Add" not in module.class_name):
            (x,) = args
            for child in module.each("quant module dequant") if is_between_stubs else module.children():
                x = self.call(child, [x], {})
            return x
        table = next((table for pattern, table in FAMILIES.items() if re.match(pattern, module.class_name)), {})
        if (forward := table.get(module.class_name.rpartition(".")[2])) is None:
            what = f"its module {module.path}" if module.path else "it"
            raise Untranslatable(f"{what} is a {module.class_name}, whose forward qconvert does not know")
        return forward(self.emit, module, *(args or [kwargs.pop("input")]), **kwargs)


class _Frame:
    """One call of one `forward`."""

    def __init__(self, translator: _Translator, names: dict[str, Any]) -> None:
        self.translator, self.emit, self.names = translator, translator.emit, names

    def defaults(self, function: ast.FunctionDef) -> dict[str, Any]:
        pairs = zip(reversed(function.args.args), reversed(function.args.defaults), strict=False)
        with translating("a parameter's default"):
            return {parameter.arg: self.value(default) for parameter, default in pairs}

    def run(self, body: list[ast.stmt]) -> Any:
        for statement in body:
            match statement:
                case ast.Assign(targets, value) if all(isinstance(each, ast.Name) for each in targets):
                    self.names |= dict.fromkeys(map(str, map(dotted, targets)), self.value(value))
                case ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    self.names[name] = self.value(value)
                case ast.Return(ast.expr() as value):
                    return self.value(value)
                case _:
                    raise Untranslatable(f"its code has a statement of the kind {type(statement).__name__}")
        return None

    def value(self, node: ast.expr) -> Any:
        self.translator.steps.spend()
        match node:
            case ast.Constant(value) if not (type(value) is int and value.bit_length() > 63):
                return value
            case ast.Name(name):
                found = self.names.get(name, ImportedName(name))
                for _ in leaves(found):  # a few lines can build a tuple of exponential size
                    self.translator.steps.spend()
                return CONSTANTS.get(found.name, found) if isinstance(found, ImportedName) else found
            case ast.Attribute(owner, name) | ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name))], []):
                return self._attribute(self.value(owner), name)
            case ast.Call():
                return self._call(node)
            case ast.List(items) | ast.Tuple(items):
                return (list if isinstance(node, ast.List) else tuple)(map(self.value, items))
            case ast.Dict(keys, values) if all(isinstance(key, ast.Constant) for key in keys):
                return {
                    operand(key and self.value(key)): self.value(each) for key, each in zip(keys, values, strict=True)
                }
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in operators.BINARY:
                return operators.binary(self.emit, operators.BINARY[type(op)], self.value(left), self.value(right))
            case ast.UnaryOp(sign, inner):
                return operators.unary(self.emit, sign, self.value(inner))
            case ast.Subscript(inner, index):
                return operators.subscript(self.emit, self.value(inner), self.value(index))
            case ast.Slice(lower, upper, step):
                return slice(*(bound and self.value(bound) for bound in (lower, upper, step)))
        raise Untranslatable(f"its code has an expression of the kind {type(node).__name__}")

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, ImportedName):
            return CONSTANTS.get(f"{owner.name}.{name}", ImportedName(f"{owner.name}.{name}"))
        if isinstance(owner, Module):
            return owner[name]
        if name not in ATTRIBUTES:
            raise Untranslatable(f"its code reads the attribute {name} of a value")
        return ATTRIBUTES[name](self.emit, owner)

    def _call(self, node: ast.Call) -> Any:
        args, kwargs = (
            list(map(self.value, node.args)),
            {str(each.arg): self.value(each.value) for each in node.keywords},
        )
        if isinstance(node.func, ast.Attribute):
            owner, name = self.value(node.func.value), node.func.attr
            if not isinstance(owner, ImportedName | Module):
                with translating(f"a call of the method {name}"):
                    return method_named(name)(self.emit, owner, *args, **kwargs)
            callee = self._attribute(owner, name)
        else:
            callee = self.value(node.func)
        if isinstance(callee, Module):
            return self.translator.call(callee, args, kwargs)
        with translating(f"a call of {callee.name}"):
            return function_named(callee.name)(self.emit, *args, **kwargs)


def _parameter(declared: ast.arg, defaults: dict[str, Any]) -> MethodInput:
    annotation, default = _annotation(declared.annotation), defaults.get(declared.arg)
    if declared.arg not in defaults:
        return MethodInput(name=declared.arg, annotation=annotation)
    if default is None:
        annotation = annotation if "Optional" in annotation else f"Optional[{annotation}]"
    elif isinstance(default, int | float):
        annotation = type(default).__name__ if type(default) in (bool, float) else "int"
    else:
        raise Untranslatable(f"the default of its parameter {declared.arg} is neither a number nor None")
    return MethodInput(name=declared.arg, annotation=annotation, default=repr(default))


def _annotation(node: ast.expr | None) -> str:
    """Spells a type as TorchScript does. Releases of torch write `typing_List`, `typing.List` or `list`."""
    head = node.value if isinstance(node, ast.Subscript) else node
    name = re.split(r"[._]", (head and dotted(head)) or "")[-1]
    if not isinstance(node, ast.Subscript):
        return name if name in ("int", "float", "bool", "str") else "Tensor"
    items = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    if name == "Union" and len(items) == 2 and ast.unparse(items[1]) in ("None", "NoneType"):
        name, items = "Optional", items[:1]
    is_known = {"List": 1, "Optional": 1, "Dict": 2, "Tuple": len(items) or 1}.get(name.title()) == len(items)
    return f"{name.title()}[{', '.join(map(_annotation, items))}]" if is_known else "Tensor"
