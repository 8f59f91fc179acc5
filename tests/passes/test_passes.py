"""Each pass leaves the expected nodes, and does not change what the graph computes."""

from functools import partial

import numpy as np
import pytest
import torch
from graphs import BACKEND, TABLE, graph_of, quantized

from qconvert import passes
from qconvert.model import Linear, QuantizedArray
from qconvert.runtime import QTensor
from qconvert.runtime.builder import GraphBuilder
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.executor import ExecutionPlan, GraphInterpreter, bind_kernel
from qconvert.tensors import data_of, tensors_in

fold_constants = partial(passes.fold_constants, evaluate=lambda value: GraphInterpreter(BACKEND).evaluate(value))


def assert_pass_leaves(program, graph_pass, ops):
    """The pass leaves these nodes, and they compute what the program does, on each of two calls."""
    graph = passes.run_passes(graph_of(program), [graph_pass, passes.eliminate_dead_code])
    assert [node.op.removeprefix("aten::").partition(".")[0] for node in graph.nodes] == ops.split()
    plan = ExecutionPlan(graph, partial(bind_kernel, BACKEND))
    for x in torch.randn(2, 2, 3, generator=torch.Generator().manual_seed(0)):
        expected = tensors_in(program(Dispatcher(BACKEND).call, x.clone()))
        for got, wanted in zip(outputs := plan.run([x.clone()]), expected, strict=True):
            assert torch.equal(data_of(got), data_of(wanted)) and getattr(got, "scale", 0) == getattr(
                wanted, "scale", 0
            )
        for got in outputs:
            data_of(got).zero_()  # a caller may overwrite an output, which must not affect the next call


def test_dead_code_is_removed_but_not_a_write_through_a_view():
    def program(call, x):
        y = call("aten::neg", x)
        call("aten::exp", y)
        call("aten::zero_", call("aten::select", y, 0, 1))
        return y

    assert_pass_leaves(program, passes.eliminate_dead_code, "neg select zero_")


def test_constants_are_folded():
    assert_pass_leaves(
        lambda call, x: call("aten::mul", x, call("aten::exp", call("aten::neg", TABLE))), fold_constants, "mul"
    )


def test_a_constant_that_is_returned_or_written_is_made_anew_for_each_call():
    def program(call, x):
        total = call("aten::exp", TABLE)
        doubled = call("aten::mul", total, 2)
        call("aten::add_", total, x)
        return call("aten::add", total, doubled), call("aten::neg", TABLE)

    assert_pass_leaves(program, fold_constants, "exp add_ add neg")


def test_a_random_tensor_is_not_folded():
    graph = fold_constants(graph_of(lambda call, x: call("aten::add", x, call("aten::rand", [2, 3]))))
    assert len(graph.nodes) == 2


@pytest.mark.parametrize(("name", "op"), [("relu_", "clamp"), ("hardsigmoid_", "activation")])
def test_an_in_place_activation_loses_its_copy(name, op):
    assert_pass_leaves(
        lambda call, x: call(f"aten::{name}", quantized(call, x)), passes.functionalize, f"quantize {op}"
    )


def test_the_copy_stays_if_a_view_sees_it():
    def program(call, x):
        row = call("aten::select", q := quantized(call, x), 0, 1)
        return call("aten::relu_", q), row

    assert_pass_leaves(program, passes.functionalize, "quantize int_repr select make_quantized clamp assign")


def test_the_copy_stays_if_its_source_is_used_again():
    def program(call, x):
        target, source = quantized(call, x), quantized(call, call("aten::neg", x))
        return call("aten::fill_", call("aten::copy_", target, source), 1.0), source

    assert_pass_leaves(program, passes.functionalize, "quantize neg quantize assign int_repr fill_")


def test_a_write_to_an_input_stays():
    x = QTensor(torch.arange(4, dtype=torch.uint8), 1.0, 2)
    builder = GraphBuilder(GraphInterpreter(BACKEND), [x], lambda tensor: False)
    graph = builder.finish([Dispatcher(BACKEND, builder=builder).call("aten::relu_", x)])
    assert [node.op for node in passes.functionalize(graph).nodes] == ["clamp", "assign"]


def test_few_dynamic_layers_are_gathered_since_their_results_take_memory():
    layer = Linear(QuantizedArray(np.ones((2, 3), np.int8), 0.1, 0), None)

    def program(call, x):
        return [call("aten::sum", call("quantized::linear_dynamic", x, layer)) for _ in range(7)]

    gathered = passes.gather_dynamic_layers(graph_of(program))
    assert "".join("L" if node.op == "linear_dynamic" else "s" for node in gathered.nodes) == "LLLsssLLLsssLs"
