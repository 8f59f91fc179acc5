"""Programs of many instructions: their memory, their threads, and the checks before C."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from native_harness import ISAS, Draw, exact, torch_threads

from qconvert.backends.native import programs as native
from qconvert.backends.native.programs import (
    FLOAT32,
    UINT8,
    Builder,
    ByteQParams,
    View,
    elementwise,
    library,
    movement,
    program,
    structs,
    weighted,
)
from qconvert.backends.native.programs.weights import packed
from qconvert.errors import Unsupported
from qconvert.model import Convolution, Geometry, QuantizedArray

SHAPE, QPARAMS, BLOCKS = (1, 24, 20, 20), ByteQParams(0.05, 120), 6
WEIGHT = QuantizedArray(Draw(0).random.integers(-128, 128, (24, 24, 3, 3), np.int8), 0.0005, 0)
LAYER = Convolution(WEIGHT, None, Geometry((1, 1), (1, 1), (1, 1), (0, 0)))


def residual_network():
    """Its first activation is needed again at the very end."""
    builder = Builder(ISAS[-1])
    (batch, *sample), strides = builder.layout(SHAPE, torch.empty(SHAPE).stride())
    images = builder.input((builder.slice_batch(batch, 1), *sample), strides, FLOAT32)
    x = first = elementwise.quantize(builder, images, QPARAMS)
    for _ in range(BLOCKS):
        residual = weighted.Residual(x, QPARAMS, (0, 255), "fbgemm")
        x = weighted.static(builder, x, LAYER, "fbgemm", QPARAMS, residual=residual)
    x = elementwise.add(builder, x, first, QPARAMS, (0, 255), "fbgemm")
    movement.output(builder, elementwise.dequantize(builder, x), (0, 1, 2, 3))
    return builder.build()


def images_and_results(count):
    images = Draw(count).floats((count, *SHAPE[1:])).contiguous()
    x = first = exact("fbgemm", "aten::quantize_per_tensor", images, *QPARAMS, torch.quint8)
    for _ in range(BLOCKS):
        x = exact("fbgemm", "quantized::add", exact("fbgemm", "quantized::conv2d", x, LAYER, *QPARAMS), x, *QPARAMS)
    return images, exact("fbgemm", "quantized::add", x, first, *QPARAMS).dequantize()


def reshaped(built, images, threads):
    return built.reshape([images.shape, images.stride()], threads)[0]


def call(built, images, threads):
    result = torch.empty_like(images)
    program.run(reshaped(built, images, threads), [(x.data_ptr(), x.nbytes) for x in (images, result)])
    return result


@pytest.mark.parametrize("count", [1, 2, 7])
@pytest.mark.parametrize("asked, started", [(1, 1), (2, 2), (3, 3), (4, 1), (5, 2), (2, 4)])
def test_any_batch_runs_on_however_many_threads_torch_starts(count, asked, started):
    images, expected = images_and_results(count)
    with torch_threads(started):
        assert torch.equal(call(residual_network(), images, asked), expected)


def test_it_finds_the_threads_of_this_torch():
    assert library.torch_parallel_for()


def test_it_runs_without_torchs_threads(monkeypatch):
    monkeypatch.setattr("qconvert.backends.native.programs.program.torch_parallel_for", lambda: 0)
    images, expected = images_and_results(3)
    assert torch.equal(call(residual_network(), images, 2), expected)


def test_several_threads_run_one_program_at_once():
    built, cases = residual_network(), [images_and_results(count) for count in (1, 2, 3)] * 20
    with torch_threads(2), ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda case: torch.equal(call(built, case[0], 2), case[1]), cases))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_it_runs_after_a_fork():
    built, (images, expected) = residual_network(), images_and_results(3)
    with torch_threads(2):
        call(built, images, 2)
        if not (child := os.fork()):
            try:
                signal.alarm(60)
                os._exit(0 if torch.equal(call(built, images, 2), expected) else 1)
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_the_arena_holds_only_what_is_needed_at_once():
    """The peak is the float result before its last copy, beside the integers that it comes from and their gaps."""
    header = structs.Program.c_type.from_buffer(reshaped(residual_network(), torch.empty(SHAPE), 1))
    assert header.arena_bytes <= 7 * np.prod(SHAPE) < (BLOCKS + 6) * np.prod(SHAPE)


def test_programs_share_a_layers_packed_weights():
    weights = packed(LAYER, ISAS[-1]).weights
    for size in 5, 9:
        builder = Builder(ISAS[-1])
        weighted.static(builder, View.empty((1, 24, size, size), UINT8, QPARAMS), LAYER, "fbgemm", QPARAMS)
        assert builder.instructions[-1].parameters.weights == weights.ctypes.data


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("missing", [(1, 0), (0, 1)])
def test_c_refuses_a_buffer_that_is_too_small(missing, count):
    tensors = [torch.zeros(count, *SHAPE[1:]) for _ in range(2)]
    externals = [(x.data_ptr(), x.nbytes - short) for x, short in zip(tensors, missing, strict=True)]
    with pytest.raises(ValueError, match="too small"):
        program.run(reshaped(residual_network(), tensors[0], 1), externals)


def test_c_checks_each_instruction_against_its_operands_at_every_call():
    builder = Builder(ISAS[0])
    x = builder.input(*builder.layout((9,), (1,)), UINT8)
    builder.emit(elementwise.CLAMP, 1, elementwise.Clamp(structs.Span(9, 9)), View.empty((9,), UINT8), x, work=0)
    built = builder.build()
    assert [built.reshape([(length,), (1,)], 1) is not None for length in (8, 9, 10)] == [False, True, True]


def test_c_refuses_too_little_room_for_the_times_of_instructions():
    images, seconds = torch.empty(SHAPE), np.zeros(2)
    externals = [(x.data_ptr(), x.nbytes) for x in (images, images)]
    with pytest.raises(ValueError, match="too small"):
        program.run(reshaped(residual_network(), images, 1), externals, (seconds.ctypes.data, seconds.nbytes))


def test_c_refuses_another_number_of_buffers():
    with pytest.raises(ValueError, match="number of buffers"):
        program.run(reshaped(residual_network(), torch.empty(SHAPE), 1), [])


@pytest.mark.parametrize("change", [{"offset": 1}, {"offset": -1}, {"strides": (4, 1)}, {"strides": (3, -1)}])
def test_a_view_cannot_leave_its_buffer(change):
    with pytest.raises(ValueError, match="outside its buffer"):
        replace(View.empty((2, 3), UINT8), **change)


def test_an_instruction_cannot_touch_more_than_its_operands():
    small, large = View.empty((8,), UINT8), View.empty((9,), UINT8)
    for operands in (small, large), (large, small), (large, large.narrow(0, 1, 8)):
        with pytest.raises(ValueError, match="touches 9 bytes"):
            Builder(ISAS[0]).emit(elementwise.CLAMP, 1, elementwise.Clamp(structs.Span(9, 9)), *operands, work=0)


def test_qconvert_isa_caps_the_instruction_set(monkeypatch):
    for isa in ISAS:
        monkeypatch.setenv("QCONVERT_ISA", isa.name)
        assert native.choose_isa() == isa
    monkeypatch.delenv("QCONVERT_ISA")
    assert native.choose_isa() == ISAS[-1]
    monkeypatch.setenv("QCONVERT_ISA", "avx3")
    with pytest.raises(Unsupported, match=r"QCONVERT_ISA is 'avx3'.*plain, avx2"):
        native.choose_isa()
