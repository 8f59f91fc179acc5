"""Each kernel gives the bits and the strides of `exact`: on a GPU, or else in Triton's interpreter."""

from fractions import Fraction

import numpy as np
import pytest
import torch
import triton.language as tl
from draws import call_ours
from golden import golden_rows, row_id
from kernel_checks import CHECKS, CPU, DEVICE, assert_identical, convolution, launches, run_seeds
from native_harness import Draw
from triton.runtime import interpreter
from triton.runtime.jit import KernelInterface

from qconvert.backends import Backend
from qconvert.backends.triton import formulas, launch
from qconvert.backends.triton.fusion import Triton
from qconvert.engines import ENGINES
from qconvert.runtime import QTensor
from qconvert.runtime.dispatcher import Dispatcher

pytestmark = pytest.mark.filterwarnings("ignore")
only_interpreted = pytest.mark.skipif(DEVICE != CPU, reason="it needs Triton's interpreter")
SEEDS_PER_TEST = 20
BATCHES = [(check, first) for check, seeds in CHECKS.items() for first in range(0, seeds, SEEDS_PER_TEST)]


@pytest.mark.parametrize(("check", "first"), BATCHES, ids=lambda value: getattr(value, "__name__", None))
def test_a_kernel(check, first):
    run_seeds(check, range(first, min(first + SEEDS_PER_TEST, CHECKS[check])))


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_a_kernel_with_offsets_of_64_bits(check, monkeypatch):
    monkeypatch.setattr(launch, "MOST_FOR_INT32", 0)
    run_seeds(check, range(1000, 1003))


@only_interpreted
@pytest.mark.parametrize("row", golden_rows(), ids=row_id)
def test_every_operator(row):
    backend = Triton(ENGINES[row.engine], CPU)
    for call in row.calls()[:2]:
        got, expected = (call_ours(row.name, call.arguments, each, row.engine) for each in (backend, "exact"))
        assert_identical(got, expected)


@launch.kernel
def fused(factor, other, addend, result):
    at = tl.arange(0, 1024)
    tl.store(result + at, formulas.fma(tl.load(factor + at), tl.load(other + at), tl.load(addend + at)))


def test_a_fused_multiply_add_rounds_once():
    """Each sum is a hair from a tie between two float32, and in float64 it rounds onto that tie."""
    random = np.random.default_rng(0)
    hair = np.float32(random.integers(1, 200, 1024) * 2.0**-23)
    factor, other = (1 + hair) * np.float32(random.choice([-1, 1], 1024)), (1 - hair) * np.float32(2.0**-24)
    addend = np.float32(random.uniform(1.1, 1.9, 1024) * random.choice([-1, 1], 1024))
    assert all(abs(Fraction(float(a)) * Fraction(float(b))) < 2**-24 for a, b in zip(factor, other, strict=True))
    assert (np.float32(np.float64(factor) * other + addend) != addend).any()
    tensors = {"factor": factor, "other": other, "addend": addend, "result": np.zeros_like(addend)}
    tensors = {name: torch.from_numpy(array).to(DEVICE) for name, array in tensors.items()}
    launch.launch(fused, 1, DEVICE, **tensors)
    assert torch.equal(tensors["result"], tensors["addend"])


HUGE = {
    "dense": lambda call, x: call("quantized::conv2d", x, convolution(Draw(0), 64, 64, 3), 0.03, 128),
    "depthwise": lambda call, x: call("quantized::conv2d", x, convolution(Draw(0), 64, 64, 3, 64), 0.03, 128),
    "pool": lambda call, x: call("aten::max_pool2d", x, [3, 3], [1, 1], [1, 1]),
    "elementwise": lambda call, x: call("quantized::add", x, x, 0.05, 128),
}


@only_interpreted
@pytest.mark.parametrize("name", HUGE)
def test_offsets_past_2_to_the_31(name, monkeypatch):
    """Only the last programs run, and the memory that nothing touches is never made."""
    last = Draw(0).quantized((1, 64, 8, 8), (0.03, 100))
    x = last.with_data(torch.empty(2**19 + 64, 8, 8, 64, dtype=torch.uint8).movedim(-1, 1))
    x.data[-1:] = last.data
    builder, launcher, skipped = interpreter.interpreter_builder, KernelInterface.__getitem__, []

    def last_programs(kernel, grid):
        skipped.append(grid[0] - 4)
        return launcher(kernel, (4,))

    monkeypatch.setattr(KernelInterface, "__getitem__", last_programs)
    monkeypatch.setattr(builder, "set_grid_idx", lambda x, y, z: setattr(builder, "grid_idx", (skipped[0] + x, y, z)))
    with launches() as launched:
        got = HUGE[name](Dispatcher(Triton(ENGINES["x86"], CPU)).call, x)
    assert launched == [name] and got.data[-1].storage_offset() > 2**31
    assert torch.equal(got.data[-1:], HUGE[name](Dispatcher(Backend(ENGINES["x86"], CPU)).call, last).data)


@only_interpreted  # on a GPU, as in torch, the process could not use the device again
@pytest.mark.parametrize(
    ("indices", "offsets"), [([1, 10], [0]), ([1, -1], [0]), ([1, 2], [1]), ([1, 2], [0, 3]), ([1, 2], [0, 2, 1])]
)
def test_a_bad_index_or_offset_of_a_bag_is_an_error(indices, offsets):
    call = Dispatcher(Triton(ENGINES["x86"], CPU)).call
    table = call("quantized::embedding_bag_byte_prepack", torch.rand(10, 4))
    with pytest.raises(RuntimeError, match="out of range"):
        call("quantized::embedding_bag_byte_rowwise_offsets", table, torch.tensor(indices), torch.tensor(offsets))


def test_an_empty_batch():
    x = QTensor(torch.empty(0, 4, 5, 5, dtype=torch.uint8, device=DEVICE), 0.1, 0)
    call = Dispatcher(Triton(ENGINES["x86"], DEVICE)).call
    y = call("quantized::conv2d", x, convolution(Draw(0), 4, 4, 3), 0.1, 0)
    y = call("quantized::cat", [call("quantized::add", x, y, 0.1, 0), y], 1, 0.1, 0)
    assert call("aten::dequantize", call("aten::max_pool2d", y, [2, 2])).shape == (0, 8, 2, 2)
