"""The instruction of a plain convolution: where its windows lie, and how its work is split into tasks."""

from math import prod
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from qconvert.backends.native.programs import structs, winograd
from qconvert.backends.native.programs.builder import Builder
from qconvert.backends.native.programs.library import QPARAMS_BYTES, CKernel, Footprint
from qconvert.backends.native.programs.sizes import any_of, maximum, minimum, where
from qconvert.backends.native.programs.values import (
    MOST_BYTES,
    Shape,
    View,
    ceil_div,
    dense_strides,
    extent,
    round_up,
    supported,
)
from qconvert.backends.native.programs.weights import PackedWeights

CHUNK_PIXELS = 240  # enough to make the cost of a task, and of fetching its weights, small
CHUNK_OVERLAP = 4  # a chunk's own input is at least this many times what it shares with the next chunk


class ConvWindows(NamedTuple):
    """Each field has a number for each spatial axis. `padding` comes before the input."""

    output_size: Shape
    stride: Shape
    dilation: Shape
    padding: Shape


def emit_conv(
    builder: Builder,
    weights: PackedWeights,
    windows: ConvWindows,
    epilogue: structs.Struct,
    output: View,
    x: View,
    residual: View | None,
    qparams: View,
) -> None:
    """The tensors are contiguous, and have the shape (batch, *size, channels)."""
    isa, channels = builder.isa, int(x.shape[-1])

    def on_all_axes(batch: int, sizes: Shape, fill: int) -> Shape:
        return (*[fill] * (structs.CONV_AXES - 1 - len(sizes)), batch, *sizes)

    input_size = on_all_axes(x.shape[0], x.shape[1:-1], 1)
    output_size = on_all_axes(x.shape[0], windows.output_size, 1)
    stride, dilation, kernel = (on_all_axes(1, part, 1) for part in (windows.stride, windows.dilation, weights.kernel))
    padding = on_all_axes(0, windows.padding, 0)
    axes = zip(input_size, padding, output_size, stride, dilation, kernel, strict=True)
    padded_size = tuple(maximum(p + size, (count - 1) * s + (k - 1) * d + 1) for size, p, count, s, d, k in axes)
    if (
        prod(kernel) == prod(stride) == 1 and not any(padding) and output_size == input_size
    ):  # all pixels can be one row
        input_size = padded_size = output_size = on_all_axes(prod(input_size), (), 1)
        stride = on_all_axes(1, (), 1)
    supported(prod(padded_size) * channels <= MOST_BYTES, "the padded input is too large")

    # The distances between windows and between taps, in pixels. They are 0 along an axis that has only one.
    pitch = dense_strides(padded_size, range(structs.CONV_AXES))
    window_pitch = [p * s * (count > 1) for p, s, count in zip(pitch, stride, output_size, strict=True)]
    tap_pitch = [p * d * (k > 1) for p, d, k in zip(pitch, dilation, kernel, strict=True)]
    element_pitches = [each * channels for each in tap_pitch[structs.CONV_AXES - len(weights.kernel) :]]
    tap_offsets = [sum(map(mul, tap, element_pitches)) for tap in weights.taps.tolist()]
    window_pixels, pixels = extent(kernel, tap_pitch), prod(output_size)

    blocks = weights.groups * ceil_div(weights.group_outputs, isa.block)
    overlap = window_pixels * pixels // prod(padded_size)
    chunk = _chunk_pixels(builder, pixels, blocks, overlap)

    # Vectors read past a window's last value, and multiply what they find there by zero weights.
    read_length = weights.padded_outputs if weights.is_depthwise else weights.tap_length
    reach = (window_pixels - 1) * channels + (weights.groups - 1) * weights.group_inputs + read_length
    last_window = (extent(output_size, window_pitch) - 1) * channels
    is_padded = prod(padded_size) != prod(input_size)
    is_staged = any_of([not isa.reads_uint8, is_padded, last_window + reach > x.size])
    longest = minimum(_longest_walk(chunk - 1, output_size, window_pitch) * channels, last_window)
    builder.need_scratch(is_staged * (longest + maximum(reach, window_pixels * channels)) * isa.input_bytes)

    patches = winograd.split(builder, weights, windows.stride, windows.dilation, (x.shape[0], *windows.output_size))
    builder.need_scratch(patches.scratch_bytes)
    chunks = where(patches.chunk > 0, patches.chunks, ceil_div(pixels, chunk))

    padded_channels, depth = weights.groups * weights.padded_outputs, len(tap_offsets) * weights.tap_length
    conv = structs.Conv(
        input_size=input_size,
        padding=padding,
        padded_size=padded_size,
        in_channels=channels,
        output_size=output_size,
        window_pitch=tuple(each * channels for each in window_pitch),
        pixels=pixels,
        chunk=chunk,
        window_pixels=window_pixels,
        is_staged=is_staged,
        groups=weights.groups,
        group_inputs=weights.group_inputs,
        group_outputs=weights.group_outputs,
        padded_outputs=weights.padded_outputs,
        taps=len(tap_offsets),
        tap_length=weights.tap_length,
        tap_offsets=tap_offsets,
        patch_chunk=patches.chunk,
        weights=builder.table(weights.weights, np.int8, padded_channels * depth),
        weight_sums=builder.table(weights.sums, np.int32, padded_channels + isa.block),
        epilogue=epilogue,
    )
    if weights.overflows is not None:
        turns = padded_channels // isa.lanes * depth // isa.turn_depth
        conv.overflows = builder.table(weights.overflows, np.uint8, turns)
    work = (pixels + 4) * padded_channels * (depth + 32) // (2 * isa.lanes * isa.depth)
    builder.emit(CKernel(weights.c_kernel, _footprint), chunks * blocks, conv, output, x, residual, qparams, work=work)


def _longest_walk(count: int, size: Shape, pitches: list[int]) -> int:
    """A bound on the distance from any window to the one `count` pixels later.

    Each pixel takes the pitch of the last axis. Where a row or a plane ends, the walk also jumps over the rest of it.
    """
    distance, pixels = count * pitches[-1], 1
    for axis in reversed(range(1, len(size))):
        pixels *= size[axis]
        distance += ceil_div(count, pixels) * maximum(pitches[axis - 1] - size[axis] * pitches[axis], 0)
    return distance


def _chunk_pixels(builder: Builder, pixels: int, blocks: int, overlap: int) -> int:
    """Chunks of even size, and enough of them that every thread has several tasks."""
    for_threads = (builder.threads > 1) * ceil_div(2 * builder.threads, blocks)
    chunks = maximum(maximum(pixels // maximum(CHUNK_PIXELS, CHUNK_OVERLAP * overlap), 1), for_threads)
    return round_up(ceil_div(pixels, chunks), builder.isa.tile_rows)


def _footprint(conv: Any, has_other: bool) -> Footprint:
    outputs = conv.pixels * conv.groups * conv.group_outputs
    is_float = conv.epilogue.formula in (structs.Formula.FLOAT_FUSED, structs.Formula.FLOAT_UNFUSED) and not has_other
    output_bytes = outputs * (4 if is_float else 1)
    return Footprint(output_bytes, prod(conv.input_size) * conv.in_channels, outputs * has_other, QPARAMS_BYTES)
