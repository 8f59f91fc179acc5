"""Non-maximum suppression and RoI Align, with every operation rounded as torchvision's CPU kernels round it."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qconvert.backends.rounding import inverse, single, to_integers
from qconvert.errors import BadInput
from qconvert.tensors import QTensor

MOST_SAMPLES = 1 << 24  # for one box and channel: as many as the pixels of a 4096x4096 image
CHUNK = 1 << 17  # the number of values that are interpolated at once, which stay in the cache


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Each choice depends on those before it, so this runs in NumPy on the host, where small operations cost least."""
    order = scores.argsort(descending=True, stable=True)
    ranked = boxes[order].to(torch.float64 if boxes.dtype == torch.float64 else torch.float32)
    left, top, right, bottom = np.ascontiguousarray(ranked.numpy(force=True).T)
    is_kept = np.ones(len(order), bool)
    with np.errstate(all="ignore"):  # two empty boxes give 0 / 0, which suppresses neither
        areas = (right - left) * (bottom - top)
        for index in range(len(order)):
            if is_kept[index]:
                rest = slice(index + 1, None)
                width = np.minimum(right[index], right[rest]) - np.maximum(left[index], left[rest])
                height = np.minimum(bottom[index], bottom[rest]) - np.maximum(top[index], top[rest])
                shared = np.fmax(width, 0) * np.fmax(height, 0)
                is_kept[rest] &= ~(shared / (areas[index] + areas[rest] - shared) > np.float64(iou_threshold))
    return order[torch.from_numpy(is_kept).to(order.device)]


class SamplePoints(NamedTuple):
    """Along one axis, the two pixels around each sample and their weights, as (2, samples in a bin, boxes, bins)."""

    pixels: Tensor
    weights: Tensor


def roi_align(
    x: Tensor | QTensor, rois: Tensor, spatial_scale: float, size: tuple[int, int], sampling_ratio: int, aligned: bool
) -> Tensor:
    """Gives integers for a quantized `x`. Each row of `rois` is an image's index, then left, top, right and bottom."""
    data = x.data if isinstance(x, QTensor) else x
    _, channels, height, width = data.shape
    pixels = data.permute(0, 2, 3, 1).flatten(0, 2).to(rois.dtype).contiguous()
    corners = rois[:, [2, 1, 4, 3]] * spatial_scale - 0.5 * aligned
    starts, extents = corners[:, :2], corners[:, 2:] - corners[:, :2]
    bins = (extents if aligned else extents.clamp(min=1)) / rois.new_tensor(size)
    first_pixels = rois[:, 0].long() * (height * width)
    result = data.new_empty(len(rois), channels, *size)
    for grid, boxes in _by_grid(bins, size, sampling_ratio).items():
        at_once = max(CHUNK // max(grid[1] * size[0] * size[1] * channels, 1), 1)
        for chunk in torch.tensor(boxes, device=data.device).split(at_once):
            rows, columns = (
                _samples(starts[chunk, axis], bins[chunk, axis], size[axis], grid[axis], length)
                for axis, length in enumerate((height, width))
            )
            rows = rows._replace(pixels=rows.pixels * width + first_pixels[chunk, None])
            sums, weights = _weighted_sums(pixels, rows, columns)
            count = sums.new_full((1,), max(grid[0] * grid[1], 1))
            if isinstance(x, QTensor):
                means = (sums - x.zero_point * weights) * single(x.scale) / count
                means = to_integers(means * inverse(x.scale), x.qparams, shift=x.zero_point)
            else:
                means = sums / count
            result[chunk] = means.permute(0, 3, 1, 2)
    return result


def _by_grid(bins: Tensor, size: tuple[int, int], sampling_ratio: int) -> dict[tuple[int, int], list[int]]:
    """Groups boxes by the rows and columns of samples in a bin. Without a `sampling_ratio`, each pixel is a sample."""
    grids = torch.full_like(bins, sampling_ratio) if sampling_ratio > 0 else bins.ceil().nan_to_num().clamp(min=0)
    groups = defaultdict(list)
    for index, (rows, columns) in enumerate(grids.tolist()):
        if rows * columns * size[0] * size[1] > MOST_SAMPLES:
            raise BadInput(f"box {index} would be sampled at more than {MOST_SAMPLES:,} points")
        groups[(int(rows), int(columns)) if rows and columns else (0, 0)].append(index)
    return groups


def _samples(starts: Tensor, bin_sizes: Tensor, bins: int, grid: int, length: int) -> SamplePoints:
    starts, bin_sizes = starts[:, None], bin_sizes[:, None]
    edges = starts + torch.arange(bins).to(starts) * bin_sizes
    places = edges + (torch.arange(grid).to(starts) + 0.5).view(-1, 1, 1) * bin_sizes / starts.new_full((1,), grid)
    is_inside = (places >= -1) & (places <= length)
    places = torch.where(is_inside, places, 0).clamp(0, length - 1)
    low, fraction = places.long(), places.frac()
    pixels = torch.stack([low, (low + 1).clamp(max=length - 1)])
    return SamplePoints(pixels, torch.stack([1 - fraction, fraction]) * is_inside)


def _weighted_sums(pixels: Tensor, rows: SamplePoints, columns: SamplePoints) -> tuple[Tensor, Tensor]:
    """Each bin's sum of interpolated values and of their weights, as (boxes, rows, columns, channels or 1)."""
    _, row_count, *bins = rows.pixels.shape
    shape = (*bins, columns.pixels.shape[-1])
    sums, weight_sums = pixels.new_zeros(*shape, pixels.shape[1]), pixels.new_zeros(*shape, 1)
    for row in range(row_count):
        values, weights = sums.new_zeros(()), sums.new_zeros(())
        for down, across in ((0, 0), (0, 1), (1, 0), (1, 1)):
            places = rows.pixels[down, row, :, :, None] + columns.pixels[across, :, :, None]
            weight = (rows.weights[down, row, :, :, None] * columns.weights[across, :, :, None])[..., None]
            values, weights = torch.embedding(pixels, places).mul_(weight).add_(values), weights + weight
        for value, weight in zip(values, weights, strict=True):  # `sum` would add them in another order
            sums += value
            weight_sums += weight
    return sums, weight_sums
