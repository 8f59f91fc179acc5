"""Times each candidate tile on a GPU, and prints the table for qconvert/backends/triton/tiles.py.

usage: python benchmarks/tune_tiles.py [ROW...]

A ROW is a key of the table, such as 128. Most of the time goes into compiling, which all the CPU's cores share.

Afterwards run tests/backends/gpu/test_machine_code.py. It refuses a tile that spills or needs too much memory.
"""

import itertools
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import torch
from triton.testing import do_bench_cudagraph

from qconvert.backends.triton import formulas, tiles
from qconvert.backends.triton.fusion import Triton
from qconvert.backends.triton.tiles import Tile, Tiles
from qconvert.engines import ENGINES
from qconvert.model import Convolution, Geometry, QuantizedArray
from qconvert.tensors import QParams

# Layers of ResNet-50, MobileNetV2 and DistilBERT, for each row of the table: inputs, outputs, kernel, image, residual.
LAYERS = {
    32: [(32, 16, 1, 112, False), (144, 24, 1, 56, True), (192, 32, 1, 28, True)],
    64: [(64, 64, 3, 56, False), (256, 64, 1, 56, False), (384, 64, 1, 14, True)],
    128: [
        *[(16, 96, 1, 112, False), (64, 256, 1, 56, True), (128, 128, 3, 28, False), (256, 1024, 1, 14, True)],
        *[(1024, 256, 1, 14, False), (512, 512, 3, 7, False), (768, 3072, 1, 8, False)],
    ],
}
BATCHES = Tiles(large=64, small=1)
MOST_SHARED_BYTES = 99 * 1024  # on the smallest card that the backend serves
QPARAMS = QParams(0.05, 128)


def candidates(most_outputs, kind):
    rows = (128, 256) if kind == "large" else (16, 32, 64)
    columns = [each for each in (32, 64, 128) if each <= most_outputs]
    for tile in itertools.starmap(Tile, itertools.product(rows, columns, (64, 128, 256), (4, 8), (3, 4))):
        sums_per_thread = tile.rows * tile.columns // (32 * tile.warps)
        if 4 <= sums_per_thread <= 64 and (tile.rows + tile.columns) * tile.depth * tile.stages <= MOST_SHARED_BYTES:
            yield tile


def launcher(backend, batch, inputs, outputs, kernel, size, has_residual):
    values = np.random.default_rng(0).integers(-128, 128, (outputs, inputs, kernel, kernel), np.int8)
    weight = QuantizedArray(values, np.full(outputs, 1e-4, np.float32), np.zeros(outputs, int), 0)
    packed, _ = backend.packed(Convolution(weight, None, Geometry((1, 1), (kernel // 2,) * 2, (1, 1), (0, 0))), 2)
    x = torch.randint(-128, 128, (batch, size, size, inputs), dtype=torch.int8, device=backend.device).movedim(-1, 1)
    result = packed.empty_result((batch, outputs, size, size), x, torch.int8)
    finish, residual = packed.requantizing(QPARAMS, QPARAMS, (0, 255), "fbgemm"), None
    if has_residual:
        finish = finish.with_residual(*formulas.addition(QPARAMS, QPARAMS, QPARAMS, (0, 255), "fbgemm"))
        residual = torch.zeros_like(result)
    given = backend.static_input(packed, x, QPARAMS.zero_point)
    return lambda: packed.run(given, finish, result, residual)


def launchers(most_outputs, kind, tile):
    """For each of this row's layers. Each has run once, which leaves its kernel in Triton's cache on disk."""
    tiles.TILES[most_outputs], backend = Tiles(tile, tile), Triton(ENGINES["fbgemm"], torch.device("cuda", 0))
    found = [launcher(backend, getattr(BATCHES, kind), *layer) for layer in LAYERS[most_outputs]]
    for launch in found:
        launch()
    return found


def compile_for(most_outputs, kind, tile):
    launchers(most_outputs, kind, tile)


def fastest(workers, most_outputs, kind):
    times = dict.fromkeys(candidates(most_outputs, kind))
    list(workers.map(partial(compile_for, most_outputs, kind), times))
    for tile in times:
        each = [do_bench_cudagraph(launch, rep=2) for launch in launchers(most_outputs, kind, tile)]
        times[tile] = statistics.geometric_mean(each)
        print(f"{most_outputs} {kind} {tuple(tile)}: {times[tile] * 1000:.1f} us", file=sys.stderr)
    return min(times, key=times.get)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This torch sees no GPU.")
    print(f"# Tuned on an {torch.cuda.get_device_name(0)}.\nTILES = {{")
    with ProcessPoolExecutor(min(multiprocessing.cpu_count(), 16), multiprocessing.get_context("spawn")) as workers:
        for most_outputs in map(int, sys.argv[1:] or LAYERS):
            large, small = (fastest(workers, most_outputs, kind) for kind in Tiles._fields)
            print(f"    {most_outputs}: Tiles(Tile{tuple(large)}, Tile{tuple(small)}),")
    print("}")
