"""The spatial axes of a convolution or a pooling, within a kernel."""

from typing import NamedTuple

import triton.language as tl

from qconvert.backends.triton.launch import decoded, device_function


class Axis(NamedTuple):
    """A kernel takes a tuple of these, each `encoded`."""

    input_size: int
    output_size: int
    kernel: int
    stride: int
    padding: int
    dilation: int


@device_function
def decoded_axes(axes: tl.tuple) -> tl.tuple:
    return [_decoded_axis(sizes) for sizes in axes]


@device_function
def _decoded_axis(sizes: tl.tuple) -> Axis:
    input_size, output_size, kernel, stride, padding, dilation = [decoded(size) for size in sizes]
    return Axis(input_size, output_size, kernel, stride, padding, dilation)


@device_function
def located(pixel: tl.tensor, axes: tl.tuple) -> tl.tuple:
    """The image that each pixel of the result belongs to, and its position along each axis."""
    positions: tl.tuple = ()
    for index in tl.static_range(len(axes) - 1, -1, -1):
        positions = (pixel % axes[index].output_size,) + positions
        pixel //= axes[index].output_size
    return pixel, positions
