"""Opens a .pt2 as a model: its graph gets checks of its inputs, and its quantization is folded."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from qconvert.errors import BadFile, QconvertError
from qconvert.folding import folded_graphs
from qconvert.folding.graphs import GET_ITEM, MethodInput, ModelGraphs, NodeRecorder
from qconvert.formats.containers.files import reading
from qconvert.formats.pt2.container import SAMPLE_INPUTS, Pt2Container, is_pt2
from qconvert.formats.pt2.operators import add_graph
from qconvert.formats.pt2.program import LAYER_OUTPUT, Pt2Program, read_program
from qconvert.formats.pt2.signature import Signature
from qconvert.formats.pt2.sizes import SizeChecks
from qconvert.ir import Value
from qconvert.model import Model, Origin
from qconvert.model.arrays import TensorSpec
from qconvert.model.checks import checked, entry, fits
from qconvert.script.values import map_leaves

FORM = "exported program"


def holds_model(path: Path) -> bool:
    """Whether the file is a .pt2 that torch, and not `export`, wrote. It looks at no tensor."""
    with suppress(QconvertError), reading(path) as file:
        return is_pt2(file) and not is_own_export(Pt2Container(file))
    return False


def is_own_export(container: Pt2Container) -> bool:
    """Whether `export` wrote the file. It removes the sample inputs and source metadata, which torch always saves."""
    if SAMPLE_INPUTS not in container.members or container.members[SAMPLE_INPUTS].file_size:
        return False
    nodes = entry(entry(entry(container.program, "graph_module", dict), "graph", dict), "nodes", list[dict[str, Any]])
    metadata = [entry(node, "metadata", dict[str, str]) for node in nodes]
    if any("nn_module_stack" in each or "torch_fn" in each for each in metadata):
        return False
    is_pt2e = any("quantized_decomposed" in entry(node, "target", str) for node in nodes)
    return not is_pt2e or any(f'"{LAYER_OUTPUT}"' in each.get("custom", "") for each in metadata)


def read_model(container: Pt2Container) -> Model:
    if is_own_export(container):
        raise BadFile(
            "it is a .pt2 that `qconvert export` wrote",
            "Give the file that it was made from. Under a name that ends in .pt2, `run`, `bench` and "
            "`verify --against` take this one.",
        )
    program, graphs = read_program(container), ModelGraphs()
    emit, signature = NodeRecorder(graphs), Signature(container.program["graph_module"])
    values = {name: graphs.name(array, program.paths[name]) for name, array in program.weights.items()}
    nesting, parameters, places = signature.parameters(list(program.arguments)), [], dict[str, str]()

    def unpack(value: Value, held: Any, place: str) -> None:
        if isinstance(held, str):
            values[held], places[held] = value, place
            return
        emit.check(emit("eq", emit("len", value), len(held)), f"{place} must have {len(held)} items")
        for key, inner in held.items() if isinstance(held, dict) else enumerate(held):
            if isinstance(held, dict):
                emit.check(emit("__contains__", value, key), f"{place} must have the key {key!r}")
            unpack(emit(GET_ITEM, value, key), inner, f"{place}[{key!r}]")

    for name, held in nesting.items():
        parameters.append(MethodInput(name=name, annotation=_annotation(held, program)))
        unpack(parameters[-1], held, name)
    _add_defaults(parameters, nesting, program)
    sizes = SizeChecks(emit, program.ranges, map_leaves(values.__getitem__, nesting))
    _check_arguments(sizes, program, values, places)
    sizes.finish(checked(container.program.get("guards_code", []), list[str], "its guards"))
    outputs = add_graph(emit, program.graph, *(values[each.name] for each in program.graph.inputs))
    for index, target in program.written.items():
        emit("copy_", values[target], outputs[index])
    result = signature.result([each for index, each in enumerate(outputs) if index not in program.written])
    emit.finish("forward", parameters, result)
    model = folded_graphs(graphs, Origin(container.kind, FORM))
    model.extra_files = container.extra_files()
    model.example = _example(nesting, program)
    return model


def _example(nesting: dict[str, Any], program: Pt2Program) -> list[Any]:
    """The arguments as the signature declares them. An integer that may vary has no example."""
    types = {
        name: TensorSpec(dtype, tuple(size if isinstance(size, int) else None for size in shape))
        for name, dtype, shape in program.inputs
    }
    return [] if program.numbers else map_leaves((program.arguments | types).__getitem__, list(nesting.values()))


def _is_fixed(name: str, program: Pt2Program) -> bool:
    return fits(program.arguments[name], bool | int | float | str | None)


def _annotation(held: Any, program: Pt2Program) -> str:
    """Returns a parameter's TorchScript type. A list is declared as a tuple, since its length is fixed."""
    if isinstance(held, str):
        if _is_fixed(held, program):
            return "Optional[Tensor]" if program.arguments[held] is None else type(program.arguments[held]).__name__
        return "int" if held in program.numbers else "Tensor"
    kinds = [_annotation(each, program) for each in (held.values() if isinstance(held, dict) else held)]
    if isinstance(held, dict):
        key = "int" if int in map(type, held) else "str"
        return f"Dict[{key}, {kinds[0] if len(set(kinds)) == 1 else 'Any'}]"
    return f"Tuple[{', '.join(kinds) or '()'}]"


def _add_defaults(parameters: list[MethodInput], nesting: dict[str, Any], program: Pt2Program) -> None:
    """Makes trailing parameters optional if the export fixed their values."""
    for parameter in reversed(parameters):
        held = nesting[parameter.name]
        if not (isinstance(held, str) and _is_fixed(held, program)):
            return
        parameter.default = ascii(program.arguments[held])


def _check_arguments(sizes: SizeChecks, program: Pt2Program, values: dict[str, Any], places: dict[str, str]) -> None:
    emit = sizes.emit
    for name, fixed in program.arguments.items():
        if _is_fixed(name, program):
            is_same = emit("__is__" if fixed is None else "eq", values[name], fixed)
            emit.check(is_same, f"{places[name]} must be {fixed!r}")
    for name, declared in program.numbers.items():
        sizes.add(values[name], declared, places[name])
    for name, _, shape in program.inputs:
        has_rank = emit("eq", emit("dim", values[name]), len(shape))
        emit.check(has_rank, f"{places[name]} must have {len(shape)} axes")
        for axis, declared in enumerate(shape):
            sizes.add(emit("size", values[name], axis), declared, f"axis {axis} of {places[name]}")
