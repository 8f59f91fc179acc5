"""Unusual models and callers, on which the native backend must still do what the exact one does."""

import math
import sys

import numpy as np
import pytest
import torch
from cases import CONVNET, inputs_of
from native_harness import ENGINE_NAMES, ISAS, Draw
from test_native_backend import assert_identical, check_program, quantized, weight
from torch.fx.experimental.proxy_tensor import make_fx

import qconvert
from qconvert.backends.native import programs as native
from qconvert.backends.native.programs import elementwise, movement, program
from qconvert.model import Linear, QuantizedArray


@pytest.mark.parametrize("pre_dispatch", [False, True])
@pytest.mark.parametrize("earlier_calls", [0, 1])
def test_make_fx_records_the_computation(earlier_calls, pre_dispatch):
    path = CONVNET / "scripted.pt"
    model, x = qconvert.load(path, backend="native"), torch.as_tensor(inputs_of(path)[0])
    for _ in range(earlier_calls):
        model(x)
    traced = make_fx(lambda y: model(y), pre_dispatch=pre_dispatch)(x)
    assert_identical(traced(-x), qconvert.load(path, backend="exact")(-x))


def test_a_chunk_keeps_the_storage_that_as_strided_reads():
    def program(call, x):
        _, second = call("aten::chunk", call("aten::dequantize", quantized(call, x)), 2)
        return call("aten::as_strided", second, [4], [1], 1)

    check_program(program, Draw(0).floats((4, 4)).contiguous())


class UnsqueezesInPlace(torch.nn.Module):
    def forward(self, x):
        y = torch.quantize_per_tensor(x, 0.05, 128, torch.quint8)
        y.unsqueeze_(0)
        return torch.cat([y, y], 1).dequantize()


@pytest.mark.old_kernels
@pytest.mark.filterwarnings("ignore")
def test_a_quantized_tensor_that_gains_an_axis_in_place(tmp_path):
    torch.jit.script(UnsqueezesInPlace()).save(tmp_path / "model.pt")
    model = qconvert.load(tmp_path / "model.pt", backend="native")
    for seed in range(3):
        x = Draw(seed).floats((3, 4))
        assert torch.equal(model(x), UnsqueezesInPlace()(x))


@pytest.mark.parametrize("engine", ENGINE_NAMES)
@pytest.mark.parametrize(("scale", "weight_scale"), [(1e-30, 1e-30), (1e-10, 1e-37), (1e30, 1e30), (1e11, 1e37)])
@pytest.mark.filterwarnings("ignore:overflow")
def test_scales_whose_product_is_not_a_float32(scale, weight_scale, engine):
    def program(call, x):
        y = call("aten::quantize_per_tensor", x, scale, 128, torch.quint8)
        layer = Linear(QuantizedArray(np.eye(4, dtype=np.int8), weight_scale, 0), None)
        return call("quantized::linear_relu", y, layer, 0.1, 57), call("quantized::mul_relu", y, y, 0.1, 57)

    check_program(program, Draw(0).floats((2, 4)), engine)


@pytest.mark.parametrize("engine", ENGINE_NAMES)
@pytest.mark.parametrize("number", [math.inf, -math.inf, math.nan, 3e38])
def test_a_dynamic_linear_on_an_extreme_input(number, engine):
    layer, x = Linear(weight(Draw(0), 8, 4), None), Draw(0).floats((2, 4))
    x[0, 0] = number
    check_program(lambda call, y: call("quantized::linear_dynamic", y, layer, False), x, engine)


def test_a_huge_workspace_is_freed(monkeypatch):
    monkeypatch.setattr(program, "_idle_workspaces", [])
    monkeypatch.setattr(program, "MOST_IDLE_BYTES", 1 << 16, raising=False)
    for size, kept in ((100, 1), (1 << 17, 0)):
        check_program(lambda call, x: call("aten::dequantize", quantized(call, x)), Draw(0).floats((size,)))
        assert len(program._idle_workspaces) == kept


def test_the_work_to_plan_an_arena_grows_as_the_program_does():
    def lines_run(count):
        builder, lines = native.Builder(ISAS[0]), []
        x = builder.input((4,), (1,), native.UINT8, native.ByteQParams(0.1, 0))
        parts = [elementwise.clamp(builder, x, (0, 9)) for _ in range(count)]  # all are needed at the end
        movement.output(builder, movement.cat(builder, parts, 0, (0,)))

        def count_line(*_):
            lines.append(None)
            return count_line

        before = sys.gettrace()
        sys.settrace(count_line)
        try:
            builder.build()
        finally:
            sys.settrace(before)
        return len(lines)

    assert lines_run(400) < 5 * lines_run(100)


def test_a_workspace_that_cannot_be_allocated_is_reported_as_by_exact(monkeypatch):
    model, inputs = qconvert.load(CONVNET / "scripted.pt", backend="native"), inputs_of(CONVNET / "scripted.pt")
    monkeypatch.setattr(program, "_idle_workspaces", [])
    monkeypatch.setattr(program, "aligned_empty", lambda nbytes: np.empty(1 << 60, np.uint8))
    with pytest.raises(qconvert.QconvertError, match="not enough memory"):
        model(*inputs)
