"""The graph of a model, with a printer and a checker. It needs no torch."""

from qconvert.ir.checker import check_graph
from qconvert.ir.graph import NUMBER, Graph, Node, Storage, TensorType, Value, values_in
from qconvert.ir.printer import format_graph

__all__ = ["NUMBER", "Graph", "Node", "Storage", "TensorType", "Value", "check_graph", "format_graph", "values_in"]
