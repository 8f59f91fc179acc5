"""The native backend gives the bits and the strides of the exact one, node by node and as a compiled plan."""

import warnings
from ctypes import sizeof
from functools import partial

import numpy as np
import pytest
import torch
from architectures import ConvNet
from cases import CONVNET, RUNNABLE, case_id, inputs_of
from draws import call_ours, call_with
from golden import golden_rows, row_id
from native_harness import ENGINE_NAMES, ISAS, Draw, torch_threads

import qconvert
from qconvert import backends, passes
from qconvert.backends import choose_backend
from qconvert.backends.graphs import GuardFailed
from qconvert.backends.native import subgraphs
from qconvert.backends.native.programs import elementwise, structs
from qconvert.backends.native.programs import program as native_program
from qconvert.engines import ENGINES, choose_engine
from qconvert.model import Convolution, Geometry, Linear, QuantizedArray
from qconvert.runtime.builder import GraphBuilder
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.executor import ExecutionPlan, GraphInterpreter, bind_kernel
from qconvert.runtime.plans import Plan
from qconvert.runtime.sizes import SizeTracker, TrackingDispatcher
from qconvert.tensors import data_of, layouts_of, tensors_in, type_of

CPU = torch.device("cpu")


def assert_identical(got, expected):
    for a, b in zip(tensors_in(got), tensors_in(expected), strict=True):
        assert type_of(a) == type_of(b)
        np.testing.assert_array_equal(data_of(a).numpy(), data_of(b).numpy())


def compiled(program, backend, x, expects_these_sizes=False):
    """The result of the captured call, and its plan."""
    tracker = SizeTracker(backend, [x])
    with tracker.watching():
        result = program(TrackingDispatcher(backend, builder=tracker).call, x)
    plan = Plan.of(tracker.finish(tensors_in(result)), tracker, layouts_of([x]), expects_these_sizes)
    return result, plan


def check_program(program, x, engine="fbgemm"):
    """`program` takes a function that calls torch's operators by name, and an input. Returns the plan's operators."""
    native, exact = (choose_backend(name, ENGINES[engine], CPU) for name in ("native", "exact"))
    first, plan = compiled(program, native, x)
    assert_identical(first, program(Dispatcher(exact).call, x))
    assert_identical(plan.execution.run([x.neg_()]), program(Dispatcher(exact).call, x))
    return [instruction.op for instruction in plan.execution.instructions]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("row", golden_rows(), ids=row_id)
def test_every_operator(row):
    backend = choose_backend("native", ENGINES[row.engine], CPU)
    for call in row.calls():
        builder = GraphBuilder(GraphInterpreter(backend), [], lambda tensor: True)
        expected = call_ours(row.name, call.arguments, "exact", row.engine)
        results = call_with(Dispatcher(backend, builder=builder), row.name, call.arguments)
        assert_identical(results, expected)
        graph = passes.eliminate_dead_code(builder.finish(tensors_in(results)))
        if not any(node.writes for node in graph.nodes):  # or the arguments are no longer what they were
            assert_identical(ExecutionPlan(backend.optimize(graph), partial(bind_kernel, backend)).run([]), expected)


def weight(draw, *shape):
    return QuantizedArray(draw.random.integers(-128, 128, shape, np.int8), 0.02 / np.sqrt(np.prod(shape[1:])), 0)


def conv(draw, call, x, channels=None):
    channels, relu = channels or int(call("aten::size", x, 1)), draw.pick("", "_relu")
    groups, size = draw.pick(1, channels), draw.pick(1, 3)
    geometry = Geometry((1, 1), (size // 2,) * 2, (1, 1), (0, 0), groups)
    layer = Convolution(weight(draw, channels, channels // groups, size, size), None, geometry)
    return call("quantized::conv2d" + relu, x, layer, *qparams(draw))


def qparams(draw):
    return draw.qparams().scale, draw.pick(57, 128)


def residual_block(draw, call, x, channels=None):
    body = draw.pick(lambda y: y, partial(call, "aten::relu6"))(conv(draw, call, x, channels))
    total = call("quantized::add" + draw.pick("", "_relu"), *draw.pick((x, body), (body, x)), *qparams(draw))
    return draw.pick(lambda y: y, partial(call, "aten::hardtanh_"))(total)


def gate(draw, call, x):
    pooled = call("aten::hardsigmoid", call("aten::adaptive_avg_pool2d", x, [1, 1]))
    return call("quantized::mul", x, pooled, *qparams(draw))


def shuffle(draw, call, x):
    x = call("quantized::cat", [x, conv(draw, call, x)], 1, *qparams(draw))
    split = call("aten::transpose", call("aten::unflatten", x, 1, [2, -1]), 1, 2)
    if draw.pick(False, True):
        return call("aten::flatten", split, 1, 2)
    return call("aten::reshape", call("aten::contiguous", split), call("aten::size", x))


def through_float(draw, call, x):
    values = draw.pick(lambda y: y, partial(call, "aten::sin"))(call("aten::dequantize", x))
    return call("aten::quantize_per_tensor", values, *qparams(draw), torch.quint8)


def linear(draw, call, x):
    x = call("aten::transpose", x, 1, 3)
    layer = Linear(weight(draw, 6, int(call("aten::size", x, 3))), None)
    return call("aten::transpose", call("quantized::linear", x, layer, *qparams(draw)), 1, 3)


def dynamic_linear(draw, call, x):
    layer = Linear(weight(draw, 6, int(call("aten::size", x, -1))), None)
    values = call("quantized::linear_dynamic", call("aten::dequantize", x), layer, True)
    return call("aten::quantize_per_tensor", values, *qparams(draw), torch.quint8)


STEPS = [
    *(conv, residual_block, residual_block, gate, shuffle, through_float, linear, dynamic_linear),
    lambda draw, call, x: call("aten::max_pool2d", x, [3, 3], [draw.pick(1, 2)] * 2, [1, 1]),
    lambda draw, call, x: call("aten::avg_pool2d", x, [2, 2], [1, 1], [1, 1]),
    lambda draw, call, x: call("aten::adaptive_avg_pool2d", x, [draw.pick(1, 4), 3]),
    lambda draw, call, x: call("aten::mean", x, draw.pick([2, 3], [-1], [0]), True),
    lambda draw, call, x: call("aten::transpose", x, *draw.pick((2, 3), (0, 1), (1, 3))),
    lambda draw, call, x: call("aten::contiguous", x),
    lambda draw, call, x: draw.pick(*call("aten::chunk", x, draw.pick(1, 2), draw.pick(0, 1, -1))),
    lambda draw, call, x: call("aten::relu_", x),
    lambda draw, call, x: call("quantized::hardswish", x, *qparams(draw)),
    lambda draw, call, x: call("quantized::cat_relu", [x, x], draw.pick(0, 1, 2), *qparams(draw)),
]


@pytest.mark.parametrize("seed", range(120))
def test_a_random_network(seed, monkeypatch):
    def program(call, x):
        draw = Draw(seed)
        results = [call("aten::quantize_per_tensor", x, *qparams(draw), torch.quint8)]
        for _ in range(6):
            results.append(draw.pick(*STEPS)(draw, call, results[-1]))
        return results[-1], draw.pick(*results)

    draw = Draw(-seed % 1000)
    monkeypatch.setenv("QCONVERT_ISA", draw.pick(*ISAS).name)
    monkeypatch.setattr(subgraphs, "SLICE_BYTES", draw.pick(1, 2000))
    native, exact = (choose_backend(name, ENGINES[ENGINE_NAMES[seed % 4]], CPU) for name in ("native", "exact"))
    channels, plan = draw.pick(1, 3, 4, 19), None
    for _ in range(5):
        x = draw.floats((draw.pick(1, 3, 4, 6), channels, draw.pick(1, 4, 5, 8), draw.pick(1, 4, 7, 9)))
        expected = program(Dispatcher(exact).call, x)
        with torch_threads(draw.pick(1, 2)):
            try:
                result = plan and plan.execution.run([x])
            except GuardFailed:
                result = None
            if result is None:
                result, plan = compiled(program, native, x)
            assert_identical(result, expected)
            assert plan.only_for is None and "subgraph" in [each.op for each in plan.execution.instructions]
            with monkeypatch.context() as patch:  # by now each subgraph has a program for these sizes
                patch.setattr(subgraphs.Subgraph, "_run_and_compile", None)
                assert_identical(plan.execution.run([x]), expected)
    assert_identical(compiled(program, native, x, expects_these_sizes=True)[1].execution.run([x]), expected)


def quantized(call, x):
    return call("aten::quantize_per_tensor", x, 0.05, 128, torch.quint8)


def test_a_residual_network_with_a_head_is_one_call():
    def program(call, x):
        draw = Draw(0)
        y = call("aten::adaptive_avg_pool2d", residual_block(draw, call, quantized(call, x), 8), [1, 1])
        return call(
            "aten::dequantize",
            call("quantized::linear", call("aten::flatten", y, 1), Linear(weight(draw, 6, 8), None), 0.1, 9),
        )

    assert check_program(program, Draw(0).floats((2, 8, 5, 5))) == ["subgraph"]


@pytest.mark.parametrize("between, calls, quantizations", [("aten::sin", 1, 2), ("aten::mul_", 2, 3)])
def test_dynamic_layers_share_a_quantized_input_unless_it_is_written(between, calls, quantizations, monkeypatch):
    """The last layer has no `reduce_range`, so it cannot take the integers of the others."""
    draw = Draw(0)
    layers = [Linear(weight(draw, outputs, 8), None) for outputs in (3, 5, 7)]

    def program(call, x):
        x = call("aten::cos", x)
        first = call("quantized::linear_dynamic", x, layers[0], True)
        other = call(between, x, 3) if between.endswith("_") else call(between, first)
        later = [call("quantized::linear_dynamic", x, layer, layer is layers[1]) for layer in layers[1:]]
        return first, other, later

    x = draw.floats((4, 8))
    assert check_program(program, x).count("subgraph") == calls
    _, plan = compiled(program, choose_backend("native", ENGINES["fbgemm"], CPU), x)
    opcodes, run = [], native_program.run

    def noting_opcodes(reshaped, externals):
        header = structs.Program.c_type.from_buffer(reshaped)
        instructions = (structs.Instruction.c_type * header.length).from_buffer(reshaped, sizeof(header))
        opcodes.extend(each.opcode for each in instructions)
        run(reshaped, externals)

    monkeypatch.setattr(native_program, "run", noting_opcodes)
    plan.execution.run([x])
    assert opcodes.count(elementwise.QUANTIZE.opcode(elementwise.Quantize())) == quantizations


def test_a_write_through_a_view_reaches_its_base():
    def program(call, x):
        y = call("aten::dequantize", quantized(call, x))
        call("aten::mul_", call("aten::transpose", y, 0, 1), 3)
        return quantized(call, y)

    check_program(program, Draw(0).floats((4, 4)))


def test_a_tensor_that_is_transposed_in_place_is_read_as_it_then_is():
    def program(call, x):
        y = quantized(call, x)
        call("aten::t_", y)
        return call("quantized::linear", y, Linear(weight(Draw(0), 3, 4), None), 0.05, 128)

    check_program(program, Draw(0).floats((4, 4)))


# A trace gives the kernels the same layers as the script beside it.
DISTINCT = [path for path in RUNNABLE if path.stem != "traced" or path.with_stem("scripted") not in RUNNABLE]


@pytest.mark.parametrize("path", DISTINCT, ids=case_id)
def test_a_saved_model_on_its_first_and_later_calls(path):
    model = qconvert.read(path)
    for engine in {choose_engine(model).name, "cuda"}:
        native, exact = (qconvert.load(path, backend=name, engine=engine) for name in ("native", "exact"))
        for _ in range(2):
            assert_identical(native(*inputs_of(path)), exact(*inputs_of(path)))


def test_a_state_dict_in_its_float_class():
    path = CONVNET / "state_dict.pt"
    native, exact = (qconvert.load(path, model=ConvNet(), backend=name) for name in ("native", "exact"))
    for _ in range(3):
        assert_identical(native(*inputs_of(path)), exact(*inputs_of(path)))


def test_without_the_kernels_the_default_falls_back_and_says_so_once(monkeypatch):
    path = CONVNET / "scripted.pt"
    assert "backend=native" in repr(qconvert.load(path))
    monkeypatch.setattr(backends, "available_isas", tuple)
    backends._warn_once.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert all("backend=native" not in repr(qconvert.load(path)) for _ in range(2))
    assert ["falls back to" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(qconvert.QconvertError, match="C compiler"):
        qconvert.load(path, backend="native")


@pytest.mark.skipif("fast" not in backends.available_backends(torch.device("cpu")), reason="needs oneDNN on x86")
def test_with_plain_c_alone_the_default_is_fast(monkeypatch):
    path, plain = CONVNET / "scripted.pt", backends.available_isas()[:1]
    monkeypatch.setattr(backends, "available_isas", lambda: plain)
    backends._warn_once.cache_clear()
    with pytest.warns(UserWarning, match="falls back to fast"):
        assert "backend=fast" in repr(qconvert.load(path))
    assert "backend=native" in repr(qconvert.load(path, backend="native"))
