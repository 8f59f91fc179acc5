"""Names the output of each layer in a graph, so that an exported file can be compared with the model layer by layer.

A name travels through torch's passes in an operator of our own, which each target removes before it writes the file.
"""

import re
from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor
from torch.export import ExportedProgram

from qconvert.export.operators import layer_output, traced_operator
from qconvert.ir import Graph, Node, Value
from qconvert.ir.ops import op_def
from qconvert.tensors import QTensor

MARK = traced_operator("layer_output(Tensor x, str name) -> Tensor", lambda x, name: torch.empty_like(x))
torch.library.register_kernel(MARK, "cpu", lambda x, name: x.clone())  # torch.export computes constants as it traces


def name_layer_outputs(graph: Graph) -> Graph:
    """Adds a `layer_output` after each node that rounds, up to the first `cond`.

    The names are such as `layer1.0.conv1.output`, and for that layer's second call `layer1.0.conv1.output_1`.
    """
    nodes, counts = list[Node](), Counter[str]()
    for node in graph.nodes:
        nodes.append(node)
        if not op_def(node.op).rounds:
            continue
        layer = as_layer_name(node.layer)
        name = f"{layer}.output" + (f"_{counts[layer]}" if counts[layer] else "")
        counts[layer] += 1
        if not (node.is_constant and graph.inputs):  # in a model without inputs, every node is constant
            named, *state = node.outputs  # a recurrent layer returns its state too
            nodes[-1] = replace(node, outputs=[unnamed := Value(named.type, named.storage), *state])
            nodes.append(Node(layer_output.name, {"x": unnamed, "name": name, "op": node.op}, [named], node.layer))
    return Graph(graph.inputs, nodes, graph.outputs)


def as_layer_name(layer: str) -> str:
    """Torch puts it into Python source, and it comes from an untrusted file."""
    return re.sub(r"[^\w.]", "_", layer or "model", flags=re.ASCII)


def marked(x: Tensor | QTensor, name: str) -> Tensor | QTensor:
    return replace(x, data=MARK(x.data, name)) if isinstance(x, QTensor) else MARK(x, name)


def remove_marks(program: ExportedProgram) -> dict[torch.fx.Node, str]:
    """Returns the name of each node that was marked."""
    names = {}
    for module in program.graph_module.modules():
        assert isinstance(module, torch.fx.GraphModule)
        for mark in module.graph.find_nodes(op="call_function", target=MARK):
            source, name = mark.args
            assert isinstance(source, torch.fx.Node)
            if module is program.graph_module:
                program.graph_signature.replace_all_uses(mark.name, source.name)
            mark.replace_all_uses_with(source)
            module.graph.erase_node(mark)
            names[source] = str(name)
        module.recompile()
    return names
