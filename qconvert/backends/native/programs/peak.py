"""Measures how fast this machine can multiply int8, as a yardstick for the speed of layers."""

import time

import numpy as np

from qconvert.backends.native.programs import program, weighted
from qconvert.backends.native.programs.builder import Builder
from qconvert.backends.native.programs.library import choose_isa, torch_threads
from qconvert.backends.native.programs.values import UINT8, ByteQParams, View
from qconvert.model import Linear, QuantizedArray

# A product whose operands stay in the cache, and which is so deep that requantizing takes negligible time.
ROWS, DEPTH, COLUMNS = 192, 2040, 64
SLICES_PER_THREAD, TRIES = 16, 20


def peak_rate() -> float:
    """Multiply-adds a second of the chosen instruction set's inner product, on all of torch's threads."""
    builder, qparams, threads = Builder(choose_isa()), ByteQParams(1.0, 0), torch_threads()
    layer = Linear(QuantizedArray(np.ones((COLUMNS, DEPTH), np.int8), np.array(1.0), np.array(0)), None)
    weighted.static(builder, View.constant(np.ones((ROWS, DEPTH), UINT8), qparams), layer, "fbgemm", qparams)
    builder.slices = SLICES_PER_THREAD * threads
    built, seconds = builder.build(), []
    reshaped = built.reshape([], threads)
    assert reshaped is not None
    for _ in range(TRIES):
        start = time.perf_counter()
        program.run(reshaped[0], [])
        seconds.append(time.perf_counter() - start)
    return builder.slices * ROWS * DEPTH * COLUMNS / min(seconds)
