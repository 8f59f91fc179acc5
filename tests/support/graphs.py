"""Small graphs, captured from functions that call torch's operators by name."""

import torch
from draws import CPU

from qconvert.backends import Backend
from qconvert.engines import ENGINES
from qconvert.runtime.builder import GraphBuilder
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.executor import GraphInterpreter
from qconvert.runtime.plans import Plan
from qconvert.runtime.sizes import SizeTracker, TrackingDispatcher
from qconvert.tensors import layouts_of, tensors_in

BACKEND = Backend(ENGINES["fbgemm"], CPU)
TABLE = torch.linspace(-1, 1, 6).reshape(2, 3)


def graph_of(program):
    """`program` takes a function that calls torch's operators by name, and a float input."""
    x = torch.randn(2, 3)
    builder = GraphBuilder(GraphInterpreter(BACKEND), [x], lambda tensor: tensor is TABLE)
    graph = builder.finish(tensors_in(program(Dispatcher(BACKEND, builder=builder).call, x)))
    assert builder.unsupported_reason is None
    return graph


def quantized(call, x):
    return call("aten::quantize_per_tensor", x, 0.05, 128, torch.quint8)


def plan_of(program, backend, *inputs):
    """`program` takes a function that calls torch's operators by name, and the inputs."""
    tracker = SizeTracker(backend, list(inputs))
    with tracker.watching():
        result = program(TrackingDispatcher(backend, builder=tracker).call, *inputs)
    return Plan.of(tracker.finish(tensors_in(result)), tracker, layouts_of(inputs), expects_these_sizes=False)
