"""How large the sums of a layer's products can get. The kernels' fast routes are exact only within such bounds.

Inputs are never negative. So a sum is largest with the largest input at each positive weight and 0 at the others, and
smallest the other way round. The weights are contiguous int8, of the shape (groups, out, taps, tap length).
"""

from collections.abc import Iterator

import numpy as np

from qconvert.backends.native.programs.library import Isa
from qconvert.model.arrays import Array

PAIRS_OVERFLOW, FOURS_OVERFLOW = 1, 2  # as in csrc/program.h
INT16_MAX = (1 << 15) - 1
PIECE_BYTES = 1 << 17  # so that NumPy's temporaries stay in the cache


def largest_sum(weight: Array) -> int:
    """The largest absolute sum that any output channel can reach."""
    return 255 * max(int(side.sum(axis=1, dtype=np.int64).max()) for sides in _by_sign(weight, 1) for side in sides)


def overflows(weight: Array, isa: Isa) -> Array:
    """For each turn of the inner loop, the flags that say whether its 16-bit sums can overflow (see csrc/program.h).

    A panel is two vectors of channels. The kernel reads only the first one's flags, so they include the second's.
    A turn has eight weights of each channel. Its pairs are neighbors, and its fours are 0, 1, 4, 5 and 2, 3, 6, 7.
    """
    assert (isa.tile_vectors, isa.turn_depth) == (2, 8)
    flags = np.concatenate([_flags(pos, isa) | _flags(neg, isa) for pos, neg in _by_sign(weight, isa.lanes)])
    by_group = flags.reshape(len(weight), -1, flags.shape[1])
    by_group[:, :-1:2] |= by_group[:, 1::2]
    return flags


def _flags(side: Array, isa: Isa) -> Array:
    pairs = (side.view(np.uint16) & 255) + (side.view(np.uint16) >> 8)
    halves = pairs.view(np.uint32)  # each holds two sums, which are too small to carry into each other
    fours = (halves[:, 0::2] + halves[:, 1::2]).view(np.uint16)

    def exceeds(sums: Array, largest_input: int, per_turn: int) -> Array:
        by_vector = sums.reshape(-1, isa.lanes, sums.shape[1]).max(axis=1)
        return (by_vector > INT16_MAX // largest_input).view(f"u{per_turn}").astype(bool).view(np.uint8)

    return exceeds(pairs, 255, 4) * np.uint8(PAIRS_OVERFLOW) | exceeds(fours, 127, 2) * np.uint8(FOURS_OVERFLOW)


def _by_sign(weight: Array, multiple: int) -> Iterator[tuple[Array, Array]]:
    """The positive weights and the negated negative ones, as uint8, for a multiple of channels at a time."""
    rows = weight.reshape(weight.shape[0] * weight.shape[1], -1)
    count = (PIECE_BYTES // (multiple * rows.shape[1]) + 1) * multiple
    for start in range(0, len(rows), count):
        piece = rows[start : start + count]
        positive = piece * (piece > 0)
        yield positive.view(np.uint8), (positive - piece).view(np.uint8)
