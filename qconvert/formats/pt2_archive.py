"""Reads the graph that `torch.export.save` writes as JSON, in schemas 7 and 8. No text in it is evaluated."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from qconvert import limits
from qconvert.errors import Unsupported
from qconvert.formats.files import reading
from qconvert.formats.pt2_container import DTYPES, IN_TORCH, LAYOUTS, Pt2Container, named, parsed
from qconvert.formats.pt2_higher_order import in_todays_form
from qconvert.model.arrays import Array, require
from qconvert.model.checks import checked, entry
from qconvert.script.values import Device, leaves

OLDEST_SCHEMA, NEWEST_SCHEMA = 7, 8
EXPORT_AGAIN = "Give a .pt2 that `qconvert export` wrote."
KEYWORD = 2  # an argument's kind
# Early files give no kinds. These are ATen's keyword-only parameters; any other of the same name may be named too.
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
class Variable:
    """An input of a graph, or a result of one of its nodes."""

    name: str


@dataclass(frozen=True)
class TorchConstant:
    name: str  # of a dtype, layout or memory format in `torch`, such as float32


@dataclass
class Node:
    target: str  # such as torch.ops.aten.add.Tensor
    args: list[Any]  # variables, literals, lists of these, and graphs
    kwargs: dict[str, Any]
    outputs: list[Any]  # variables, lists of them, and None
    custom: dict[str, Any]  # the metadata that torch keeps for its users
    module: str  # the path of the innermost module that made the call


@dataclass
class Graph:
    inputs: list[Any]
    nodes: list[Node]
    outputs: list[Any]


class Input(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int | str, ...]  # a dynamic axis has its symbol's name, or the text of its formula


@dataclass
class Program:
    graph: Graph
    ranges: dict[str, tuple[int | None, int | None]]  # the least and the greatest size of each symbol
    arguments: dict[str, Any] = field(default_factory=dict)  # what the caller gives: variables, and fixed literals
    inputs: list[Input] = field(default_factory=list)  # the tensors among those
    numbers: dict[str, int | str] = field(default_factory=dict)  # the integers among those, as sizes
    weights: dict[str, Array] = field(default_factory=dict)  # the graph's other inputs
    paths: dict[str, str] = field(default_factory=dict)  # where the module kept each of those
    written: dict[int, Variable] = field(default_factory=dict)  # for an output's index, the input that it overwrites


def read_pt2(path: Path) -> Program:
    """A function from tensors to tensors, as `export` writes it."""
    with reading(path) as file:
        program = read_program(Pt2Container(file))
        if len(program.inputs) < len(program.arguments):
            raise Unsupported("it has an input that is not a tensor", EXPORT_AGAIN)
        if program.written:
            raise Unsupported("it changes its own buffers or its inputs", EXPORT_AGAIN)
        return program


def schema_of(container: Pt2Container) -> int:
    version = entry(entry(container.program, "schema_version", dict), "major", int)
    if not OLDEST_SCHEMA <= version <= NEWEST_SCHEMA:
        cause = f"it is a torch.export program of schema {version}, and qconvert reads 7 and 8 (torch 2.5 and later)"
        raise Unsupported(cause, "Run it in the torch that saved it.")
    return version


def read_program(container: Pt2Container) -> Program:
    schema_of(container)
    module = entry(container.program, "graph_module", dict)
    graph, signature = entry(module, "graph", dict), entry(module, "signature", dict)
    bounds = entry(container.program, "range_constraints", dict[str, dict[str, Any]])
    ranges = {name: (_bound(each.get("min_val")), _bound(each.get("max_val"))) for name, each in bounds.items()}
    program = Program(_graph(graph, limits.Budget(limits.NESTING), is_main=True), ranges)
    used = set(variables_in([[(node.args, node.kwargs) for node in program.graph.nodes], program.graph.outputs]))
    specs, outputs = (list(map(_union, entry(signature, key, list))) for key in ("input_specs", "output_specs"))
    fits = (len(specs), len(outputs)) == (len(program.graph.inputs), len(program.graph.outputs))
    require(fits, "it is damaged: its signature fits no graph")
    has_writes = any(kind != "user_output" for kind, _ in outputs)
    for given, (kind, spec) in zip(program.graph.inputs, specs, strict=True):
        checked(spec, dict, "an input")
        if kind in STORED:
            require(_tensor(spec.get("arg")) == given, "it is damaged: its signature fits no graph")
            key, folder = STORED[kind]
            program.paths[given.name] = path = entry(spec, key, str)
            if given in used or has_writes:  # PT2E keeps the float weights too
                program.weights[given.name] = container.tensor(
                    folder if spec.get("persistent", 1) else "constants", path
                )
        else:
            _add_argument(program, graph, given, kind, spec)
    program.graph.inputs = [
        each
        for each in variables_in(program.graph.inputs)
        if each.name in program.weights or each.name in program.arguments
    ]
    for index, (kind, spec) in enumerate(outputs):
        if kind != "user_output":
            program.written[index] = _overwritten(program, kind, checked(spec, dict, "an output"))
    return program


def _add_argument(program: Program, graph: dict[str, Any], given: Any, kind: str, spec: dict[str, Any]) -> None:
    if kind not in ("user_input", "constant_input"):
        raise Unsupported(f"it has an input of the kind {kind}", IN_TORCH)
    if not isinstance(given, Variable):
        checked(given, bool | int | float | str | None, "a constant argument")
    name = given.name if isinstance(given, Variable) else spec.get("name", f"input_{len(program.arguments)}")
    require(isinstance(name, str) and name not in program.arguments, "it is damaged: an input has no name of its own")
    program.arguments[name] = given
    if not isinstance(given, Variable):
        return
    if name in (sizes := entry(graph, "sym_int_values", dict)):
        program.numbers[name] = _size(sizes[name])
    else:
        meta = entry(entry(graph, "tensor_values", dict), name, dict)
        shape = tuple(map(_size, entry(meta, "sizes", list)))
        program.inputs.append(Input(name, named(DTYPES, entry(meta, "dtype")), shape))


def _overwritten(program: Program, kind: str, spec: dict[str, Any]) -> Variable:
    if not kind.endswith("_mutation"):
        raise Unsupported(f"it has an output of the kind {kind}", IN_TORCH)
    target = entry(spec, kind.replace("_mutation", "_name"), str)
    name = target if kind == "user_input_mutation" else {path: name for name, path in program.paths.items()}.get(target)
    require(name in program.paths or name in program.arguments, "it is damaged: it overwrites an unknown tensor")
    return Variable(str(name))


def _bound(saved: Any) -> int | None:
    return None if saved in (None, math.inf, -math.inf) else _integer(saved)


def _graph(saved: dict[str, Any], depth: limits.Budget, is_main: bool = False) -> Graph:
    """Every variable in it is defined before it is used."""
    depth.spend()
    inputs, outputs = (list(map(_argument, entry(saved, key, list))) for key in ("inputs", "outputs"))
    is_named = [isinstance(each, Variable) for each in inputs]
    require(all(is_named) or is_main, "it is damaged: an input of a graph has no name")
    nodes = [_node(in_todays_form(each), depth) for each in entry(saved, "nodes", list[dict])]  # type: ignore[type-arg]
    defined = set(variables_in(inputs))
    for used, made in [*(((node.args, node.kwargs), node.outputs) for node in nodes), (outputs, [])]:
        require(defined.issuperset(variables_in(used)), "it is damaged: it uses a value that nothing has made")
        defined.update(variables_in(made))
    depth.spend(-1)
    return Graph(inputs, nodes, outputs)


def variables_in(value: Any) -> list[Variable]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Variable)]


def _node(saved: dict[str, Any], depth: limits.Budget) -> Node:
    metadata, outputs = entry(saved, "metadata", dict[str, str]), list(map(_argument, entry(saved, "outputs", list)))
    custom = checked(parsed(metadata.get("custom", "{}"), "a node's metadata"), dict, "a node's metadata")
    innermost = INNERMOST_MODULE.fullmatch(metadata.get("nn_module_stack", "").rpartition(";")[2])
    node = Node(entry(saved, "target", str), [], {}, outputs, custom, innermost[1] if innermost else "")
    for each in entry(saved, "inputs", list[dict]):  # type: ignore[type-arg]
        (kind, held), name = _union(entry(each, "arg")), entry(each, "name", str)
        if kind == "as_graph":
            node.args.append(_graph(entry(checked(held, dict, "a subgraph"), "graph", dict), depth))
        elif each.get("kind") == KEYWORD or (not each.get("kind") and _seems_keyword(node, name)):
            node.kwargs[name] = _argument(each["arg"])
        else:
            node.args.append(_argument(each["arg"]))
    return node


def _seems_keyword(node: Node, name: str) -> bool:
    if not node.target.startswith("torch.ops.aten."):
        return name == "out_dtype"
    operator = node.target.split(".")[3].rstrip("_")
    return bool(node.kwargs) or name in KEYWORD_ONLY or f"{operator}.{name}" in KEYWORD_ONLY


def _union(saved: Any) -> tuple[str, Any]:
    """The schema writes one of several kinds of thing as `{kind: thing}`."""
    require(isinstance(saved, dict) and len(saved) == 1, "it is damaged: an argument or a size is malformed")
    return next(iter(saved.items()))


def _argument(saved: Any) -> Any:
    kind, held = _union(saved)
    if kind in LISTS:
        return [LISTS[kind](item) for item in checked(held, list, "a list")]
    if kind not in SINGLES:
        raise Unsupported(f"it has an argument of the kind {kind}", IN_TORCH)
    return SINGLES[kind](held)


def _tensor(saved: Any) -> Variable:
    return Variable(entry(checked(saved, dict, "a tensor"), "name", str))


def _one_of(*kinds: str) -> Callable[[Any], Any]:
    def parse(saved: Any) -> Any:
        require(_union(saved)[0] in kinds, "it is damaged: an argument is of the wrong kind")
        return _argument(saved)

    return parse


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


SINGLES: dict[str, Callable[[Any], Any]] = {
    "as_none": lambda saved: None,
    "as_tensor": _tensor,
    "as_name": lambda saved: Variable(checked(saved, str, "a name")),
    "as_int": _integer,
    "as_float": _float,
    "as_bool": lambda saved: checked(saved, bool, "a flag"),
    "as_string": lambda saved: checked(saved, str, "a string"),
    "as_sym_int": _one_of("as_name", "as_int"),
    "as_sym_float": _one_of("as_name", "as_float"),
    "as_sym_bool": _one_of("as_name", "as_bool"),
    "as_optional_tensor": _one_of("as_tensor", "as_none"),
    "as_scalar_type": lambda saved: TorchConstant(named(DTYPES, saved)),
    "as_memory_format": lambda saved: TorchConstant(named(MEMORY_FORMATS, saved)),
    "as_layout": lambda saved: TorchConstant(named(LAYOUTS, saved)),
    "as_device": lambda saved: Device(entry(checked(saved, dict, "a device"), "type", str)),
    "as_complex": lambda saved: complex(
        *(_float(entry(checked(saved, dict, "a number"), part)) for part in ("real", "imag"))
    ),
}
LISTS = {f"{kind}s": parse for kind, parse in SINGLES.items()}
