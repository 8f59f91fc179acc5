"""Functions from graph to graph, one to a file. None changes a bit of the result."""

from collections.abc import Callable, Iterable

from qconvert.ir import Graph, check_graph
from qconvert.passes.eliminate_dead_code import eliminate_dead_code
from qconvert.passes.fix_sizes import fix_sizes
from qconvert.passes.fold_constants import fold_constants
from qconvert.passes.functionalize import functionalize
from qconvert.passes.fuse_epilogues import fuse_epilogues
from qconvert.passes.fuse_float_residuals import fuse_float_residuals
from qconvert.passes.gather_dynamic_layers import gather_dynamic_layers
from qconvert.passes.partition import partition

__all__ = [
    "Pass",
    "eliminate_dead_code",
    "fix_sizes",
    "fold_constants",
    "functionalize",
    "fuse_epilogues",
    "fuse_float_residuals",
    "gather_dynamic_layers",
    "partition",
    "run_passes",
]

Pass = Callable[[Graph], Graph]


def run_passes(graph: Graph, passes: Iterable[Pass]) -> Graph:
    for each in passes:
        graph = each(graph)
        check_graph(graph)
    return graph
