"""The tile sizes: how much of a result each program of a kernel computes. They affect only the speed."""

from typing import NamedTuple

VECTOR_BYTES = 16  # the most that a thread loads at once
ELEMENTS = 2048  # for each program of an elementwise operator, a depthwise convolution or a pooling
CHANNELS = 32  # how many channels those elements span
FEWEST_PROGRAMS = 128  # about one for each multiprocessor of a large GPU


class Tile(NamedTuple):
    rows: int  # pixels, or a linear layer's rows
    columns: int  # output channels
    depth: int  # the most input channels that one turn multiplies
    warps: int
    stages: int  # how many loads are under way at once


class Tiles(NamedTuple):
    large: Tile
    small: Tile  # where the large one would make fewer than FEWEST_PROGRAMS


# For layers with at most so many output channels in a group. The last is also for all larger ones.
# These are untuned. benchmarks/tune_tiles.py measures the candidates on a GPU, and prints a table for this place.
TILES = {
    32: Tiles(Tile(128, 32, 64, 4, 3), Tile(64, 32, 128, 4, 4)),
    64: Tiles(Tile(128, 64, 64, 8, 4), Tile(64, 32, 128, 4, 4)),
    128: Tiles(Tile(128, 64, 128, 8, 3), Tile(64, 32, 128, 4, 4)),
}


def tiles_for(outputs: int) -> Tiles:
    return TILES[min((most for most in TILES if outputs <= most), default=max(TILES))]
