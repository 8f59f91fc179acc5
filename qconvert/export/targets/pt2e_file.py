"""Converts a trace to a .pt2 file in the quantize/dequantize form that PyTorch's compilers take."""

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from qconvert.export.pt2e.lowering import PASSES
from qconvert.export.pt2e.pairs import add_pairs
from qconvert.export.signature import unique_name
from qconvert.export.targets.base import Request, Target, Written
from qconvert.export.targets.pt2_file import decomposed, save


def write(request: Request) -> Written:
    program = decomposed(request.trace.program, {})  # makes it functional, and keeps `linear` and its like whole
    _number_constants(program)
    add_pairs(program)
    return save(program, request.path)


def _number_constants(program: ExportedProgram) -> None:
    """A search of the nodes' targets for `conv` or `linear` then finds only operators. The buffers keep their names."""
    inputs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    taken = {node.name for node in program.graph.nodes}
    for index, (node, spec) in enumerate(inputs):
        if spec.kind == InputKind.BUFFER:
            node.name = node.target = spec.arg.name = unique_name(f"b_{index}", taken)


TARGET = Target(".pt2", PASSES, write, variant="pt2e")
