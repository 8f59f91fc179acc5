"""Reads the graph that `torch.export.save` writes as JSON, in schemas 7 and 8. No text in it is evaluated.

The result is a `Graph` without types, whose operators keep the file's names, such as torch.ops.aten.add.Tensor.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from qconvert import limits
from qconvert.errors import Unsupported
from qconvert.formats.containers.files import reading
from qconvert.formats.pt2.container import DTYPES, IN_TORCH, LAYOUTS, Pt2Container, named, parsed
from qconvert.formats.pt2.higher_order import PREFIX, in_todays_form
from qconvert.ir.graph import RETURN, Graph, Node, Value, values_in
from qconvert.model.arrays import Array, require
from qconvert.model.checks import checked, entry
from qconvert.script.values import Device, leaves

OLDEST_SCHEMA, NEWEST_SCHEMA = 7, 8
EXPORT_AGAIN = "Give a .pt2 that `qconvert export` wrote."
MISFIT = "it is damaged: its signature does not match its graph"
LIST_ITEM = "_operator.getitem"
LAYER_OUTPUT = "layer_output"  # the key of a node's custom metadata under which `export` names a layer's output
KEYWORD = 2  # the `kind` of an argument that is passed by keyword
# Early files do not mark keyword arguments, so these are ATen's keyword-only parameters, as `name` or `op.name`.
KEYWORD_ONLY = """alpha approximate assume_unique beta correction decimals device dtype enable_gqa implicit include_self
indexing interpolation invert keepdim layout memory_format out_int32 path pin_memory reduce right rounding_mode side
sorter sparse_grad stable addcdiv.value addcmul.value aminmax.dim linalg_cross.dim linalg_vecdot.dim
repeat_interleave.output_size scaled_dot_product_attention.scale _to_copy.non_blocking""".split()
INNERMOST_MODULE = re.compile(r"[^,]*,(?:L\['\w+'\]\.)?([\w.]*),[^,]*")  # key, path, class
MEMORY_FORMATS = dict(enumerate(["contiguous_format", "channels_last", "channels_last_3d", "preserve_format"], 1))
# For each kind of input that the file stores: the field that names it, and the folder that holds it.
STORED = {
    "parameter": ("parameter_name", "weights"),
    "buffer": ("buffer_name", "weights"),
    "tensor_constant": ("tensor_constant_name", "constants"),
}


@dataclass(frozen=True)
class TorchConstant:
    name: str  # torch's name for a dtype, layout or memory format, such as float32


class TensorInput(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int | str, ...]  # a dynamic axis has its symbol's name, or the text of its formula


@dataclass
class Pt2Program:
    graph: Graph
    ranges: dict[str, tuple[int | None, int | None]]  # the least and the greatest size of each symbol
    layer_outputs: dict[Value, str]  # the values that `export` marked, with their layers' names
    arguments: dict[str, Any] = field(default_factory=dict)  # what the caller gives: values, and fixed literals
    inputs: list[TensorInput] = field(default_factory=list)  # the arguments that are tensors
    numbers: dict[str, int | str] = field(default_factory=dict)  # the arguments that are integers, with their sizes
    weights: dict[str, Array] = field(default_factory=dict)  # the graph's inputs that the file stores
    paths: dict[str, str] = field(default_factory=dict)  # each stored input's attribute path in the module
    written: dict[int, str] = field(default_factory=dict)  # maps an output's index to the input that it overwrites


def read_pt2(path: Path) -> Pt2Program:
    """Reads a .pt2 that is a function from tensors to tensors, as `export` writes it."""
    with reading(path) as file:
        program = read_program(Pt2Container(file))
        if len(program.inputs) < len(program.arguments):
            raise Unsupported("it has an input that is not a tensor", EXPORT_AGAIN)
        if program.written:
            raise Unsupported("it changes its own buffers or its inputs", EXPORT_AGAIN)
        return program


def check_schema(schema: int) -> None:
    if not OLDEST_SCHEMA <= schema <= NEWEST_SCHEMA:
        cause = f"it is a torch.export program of schema {schema}, and qconvert reads 7 and 8 (torch 2.5 and later)"
        raise Unsupported(cause, "Run it in the torch that saved it.")


def read_program(container: Pt2Container) -> Pt2Program:
    check_schema(container.schema)
    module = entry(container.program, "graph_module", dict)
    graph, signature = entry(module, "graph", dict), entry(module, "signature", dict)
    bounds = entry(container.program, "range_constraints", dict[str, dict[str, Any]])
    ranges = {name: (_bound(each.get("min_val")), _bound(each.get("max_val"))) for name, each in bounds.items()}
    reader = _GraphReader()
    inputs, nodes = reader.read(graph)
    program = Pt2Program(Graph([], nodes, []), ranges, reader.layer_outputs)
    use_counts = program.graph.use_counts()
    specs, outputs = (list(map(_union, entry(signature, key, list))) for key in ("input_specs", "output_specs"))
    require((len(specs), len(outputs)) == (len(inputs), len(nodes[-1].positional)), MISFIT)
    has_writes = any(kind != "user_output" for kind, _ in outputs)
    for given, (kind, spec) in zip(inputs, specs, strict=True):
        checked(spec, dict, "an input")
        if kind in STORED:
            require(isinstance(given, Value) and given.name == _tensor_name(spec.get("arg")), MISFIT)
            key, folder = STORED[kind]
            program.paths[given.name] = path = entry(spec, key, str)
            if use_counts[given] or has_writes:  # PT2E keeps the float weights too
                program.weights[given.name] = container.tensor(
                    folder if spec.get("persistent", 1) else "constants", path
                )
        else:
            _add_argument(program, graph, given, kind, spec)
    names = {*program.weights, *program.arguments}
    program.graph.inputs = [each for each in inputs if isinstance(each, Value) and each.name in names]
    for index, (kind, spec) in enumerate(outputs):
        if kind != "user_output":
            program.written[index] = _overwritten(program, kind, checked(spec, dict, "an output"))
    return program


def _add_argument(program: Pt2Program, graph: dict[str, Any], given: Any, kind: str, spec: dict[str, Any]) -> None:
    if kind not in ("user_input", "constant_input"):
        raise Unsupported(f"it has an input of the kind {kind}", IN_TORCH)
    if not isinstance(given, Value):
        checked(given, bool | int | float | str | None, "a constant argument")
    name = given.name if isinstance(given, Value) else spec.get("name", f"input_{len(program.arguments)}")
    require(isinstance(name, str) and name not in program.arguments, "it is damaged: an input has no name of its own")
    program.arguments[name] = given
    if not isinstance(given, Value):
        return
    if name in (sizes := entry(graph, "sym_int_values", dict)):
        program.numbers[name] = _size(sizes[name])
    else:
        meta = entry(entry(graph, "tensor_values", dict), name, dict)
        shape = tuple(map(_size, entry(meta, "sizes", list)))
        program.inputs.append(TensorInput(name, named(DTYPES, entry(meta, "dtype")), shape))


def _overwritten(program: Pt2Program, kind: str, spec: dict[str, Any]) -> str:
    if not kind.endswith("_mutation"):
        raise Unsupported(f"it has an output of the kind {kind}", IN_TORCH)
    target = entry(spec, kind.replace("_mutation", "_name"), str)
    name = target if kind == "user_input_mutation" else {path: name for name, path in program.paths.items()}.get(target)
    require(name in program.paths or name in program.arguments, "it is damaged: it overwrites an unknown tensor")
    return str(name)


def _bound(saved: Any) -> int | None:
    return None if saved in (None, math.inf, -math.inf) else _integer(saved)


class _GraphReader:
    """Reads one graph, whose RETURN takes each output as an argument. A subgraph has a reader of its own."""

    def __init__(self, depth: int = 1) -> None:
        limits.NESTING.check(depth)
        self.depth, self.nodes = depth, list[Node]()
        self.values: dict[str, Value] = {}
        self.layer_outputs: dict[Value, str] = {}

    def read(self, saved: dict[str, Any]) -> tuple[list[Any], list[Node]]:
        """Returns the inputs, which may include literals, and the nodes."""
        inputs = [_argument(each, self._define) for each in entry(saved, "inputs", list)]
        for each in entry(saved, "nodes", list[dict[str, Any]]):
            self._read_node(in_todays_form(each))
        self._add(RETURN, [_argument(each, self._use) for each in entry(saved, "outputs", list)], [])
        return inputs, self.nodes

    def _define(self, name: str) -> Value:
        self.values[name] = Value(name=name)
        return self.values[name]

    def _use(self, name: str) -> Value:
        require(name in self.values, "it is damaged: it uses a value that nothing has made")
        return self.values[name]

    def _add(self, op: str, args: list[Any], outputs: list[Value], layer: str = "") -> Node:
        self.nodes.append(Node(op, {"args": args, "kwargs": {}}, outputs, layer))
        return self.nodes[-1]

    def _read_node(self, saved: dict[str, Any]) -> None:
        metadata = entry(saved, "metadata", dict[str, str])
        innermost = INNERMOST_MODULE.fullmatch(metadata.get("nn_module_stack", "").rpartition(";")[2])
        node = self._add(entry(saved, "target", str), [], [], innermost[1] if innermost else "")
        for each in entry(saved, "inputs", list[dict[str, Any]]):
            (kind, held), name = _union(entry(each, "arg")), entry(each, "name", str)
            if kind == "as_graph":
                node.positional.append(self._subgraph(checked(held, dict, "a subgraph")))
            elif each.get("kind") == KEYWORD or (not each.get("kind") and _seems_keyword(node, name)):
                node.keywords[name] = _argument(each["arg"], self._use)
            else:
                node.positional.append(_argument(each["arg"], self._use))
        outputs = [_argument(each, self._define) for each in entry(saved, "outputs", list)]
        # An operator's output may be a list, whose items get a node each. A higher-order node's outputs are flat.
        for output in leaves(outputs) if node.op.startswith(PREFIX) else outputs:
            node.outputs.append(output if isinstance(output, Value) else Value())
            for index, item in enumerate(output if isinstance(output, list) else ()):
                self._add(LIST_ITEM, [node.outputs[-1], index], [item if isinstance(item, Value) else Value()])
        custom = checked(parsed(metadata.get("custom", "{}"), "a node's metadata"), dict, "a node's metadata")
        if len(list(leaves(outputs))) == 1 and isinstance(custom.get(LAYER_OUTPUT), str):
            self.layer_outputs |= dict.fromkeys(values_in(outputs), custom[LAYER_OUTPUT])

    def _subgraph(self, saved: dict[str, Any]) -> Graph:
        inputs, nodes = (reader := _GraphReader(self.depth + 1)).read(entry(saved, "graph", dict))
        require(all(isinstance(each, Value) for each in inputs), "it is damaged: an input of a graph has no name")
        self.layer_outputs |= reader.layer_outputs
        return Graph(inputs, nodes, [])


def _seems_keyword(node: Node, name: str) -> bool:
    if not node.op.startswith("torch.ops.aten."):
        return name == "out_dtype"
    operator = node.op.split(".")[3].rstrip("_")
    return bool(node.keywords) or name in KEYWORD_ONLY or f"{operator}.{name}" in KEYWORD_ONLY


def _union(saved: Any) -> tuple[str, Any]:
    """Splits `{kind: value}`, which is how the schema writes a union."""
    require(isinstance(saved, dict) and len(saved) == 1, "it is damaged: an argument or a size is malformed")
    return next(iter(saved.items()))


def _argument(saved: Any, value_named: Callable[[str], Value]) -> Any:
    kind, held = _union(saved)
    if kind in LISTS:
        return [_argument({LISTS[kind]: item}, value_named) for item in checked(held, list, "a list")]
    if kind in CHOICES:
        require(_union(held)[0] in CHOICES[kind], "it is damaged: an argument is of the wrong kind")
        return _argument(held, value_named)
    if kind in ("as_tensor", "as_name"):
        return value_named(_tensor_name(held) if kind == "as_tensor" else checked(held, str, "a name"))
    if kind not in LITERALS:
        raise Unsupported(f"it has an argument of the kind {kind}", IN_TORCH)
    return LITERALS[kind](held)


def _tensor_name(saved: Any) -> str:
    return entry(checked(saved, dict, "a tensor"), "name", str)


def _integer(saved: Any) -> int:
    require(-(2**63) <= checked(saved, int, "an integer") < 2**63, "it is damaged: an integer has more than 64 bits")
    return saved


def _float(saved: Any) -> float:
    if saved in ("Infinity", "-Infinity", "NaN") or type(saved) is float:
        return float(saved)
    return float(_integer(saved))


def _size(saved: Any) -> int | str:
    kind, held = _union(saved)
    if kind == "as_int":
        return _integer(held)
    formula = entry(checked(held, dict, "a size"), "expr_str", str)
    return symbol[1] if (symbol := re.fullmatch(r"Symbol\('(\w+)'[^()]*\)", formula)) else formula


LITERALS: dict[str, Callable[[Any], Any]] = {
    "as_none": lambda saved: None,
    "as_int": _integer,
    "as_float": _float,
    "as_bool": lambda saved: checked(saved, bool, "a flag"),
    "as_string": lambda saved: checked(saved, str, "a string"),
    "as_scalar_type": lambda saved: TorchConstant(named(DTYPES, saved)),
    "as_memory_format": lambda saved: TorchConstant(named(MEMORY_FORMATS, saved)),
    "as_layout": lambda saved: TorchConstant(named(LAYOUTS, saved)),
    "as_device": lambda saved: Device(entry(checked(saved, dict, "a device"), "type", str)),
    "as_complex": lambda saved: complex(
        *(_float(entry(checked(saved, dict, "a number"), part)) for part in ("real", "imag"))
    ),
}
# An argument of each of these kinds holds one of two other kinds.
CHOICES = {f"as_sym_{kind}": ("as_name", f"as_{kind}") for kind in ("int", "float", "bool")}
CHOICES["as_optional_tensor"] = "as_tensor", "as_none"
LISTS = {f"{kind}s": kind for kind in (*LITERALS, *CHOICES, "as_tensor", "as_name")}
