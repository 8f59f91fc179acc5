"""Running a captured graph node by node gives what the model's own code gives."""

import pytest
import torch
from cases import RUNNABLE, case_id, inputs_of

import qconvert
from qconvert.frontends import compile_model
from qconvert.runtime.executor import GraphInterpreter
from qconvert.tensors import tensors_in


@pytest.mark.parametrize("path", [path for path in RUNNABLE if path.stem == "scripted"], ids=case_id)
def test_the_graph_of_a_model_computes_what_its_code_does(path):
    compiled = compile_model(qconvert.read(path))
    capture = compiled.graph_of("forward", inputs_of(path), {})
    outputs = GraphInterpreter(compiled.backend).run(capture.graph, capture.inputs)
    expected = tensors_in(compiled.interpret(compiled.prepare("forward", inputs_of(path), {})))
    assert capture.unsupported_reason is None and all(map(torch.equal, outputs, expected))
