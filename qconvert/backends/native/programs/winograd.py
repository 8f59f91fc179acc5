"""When a 3x3 convolution takes the kernel of csrc/winograd.h, and how its work is then split into tasks."""

from typing import NamedTuple

from qconvert.backends.native.programs.builder import Builder
from qconvert.backends.native.programs.sizes import maximum
from qconvert.backends.native.programs.values import Shape, ceil_div, round_up
from qconvert.backends.native.programs.weights import PackedWeights

PATCH, POSITIONS, SLAB, PATCH_VECTORS = 4, 36, 64, 2  # as in the kernel
SUM_LIMIT = 1 << 25  # the kernel recovers only sums that are smaller
CHUNK_PATCHES, CHUNK_CHANNELS = 32, 8192  # so that a chunk's sums and inputs stay in a core's own cache

# The cost of a 16-bit product, in percent of the direct kernel's. NEON's is an instruction count, the others are timed.
PRODUCT_COSTS = {"plain": 140, "avx2": 140, "avxvnni": 240, "avx512vnni": 240, "neon": 800}
# Transforming the weights costs as much as WEIGHT_COST more patches would. Transforming a patch costs as much as
# PATCH_COST more input channels and output channels would.
WEIGHT_COST, PATCH_COST = 4, 10


class PatchSplit(NamedTuple):
    """How the patches are split into tasks. All fields are 0 if the direct kernel runs instead."""

    chunk: int = 0  # in patches
    chunks: int = 0
    scratch_bytes: int = 0


def split(builder: Builder, weights: PackedWeights, stride: Shape, dilation: Shape, output_size: Shape) -> PatchSplit:
    """Chooses between the two kernels, at each call. `output_size` is the batch size and then the spatial sizes."""
    isa, inputs, outputs = builder.isa, weights.group_inputs, weights.group_outputs
    if not (stride == dilation == (1, 1) and _takes(builder, weights)):
        return PatchSplit()
    batch, height, width = output_size
    patches = batch * ceil_div(height, PATCH) * ceil_div(width, PATCH)
    most_patches = max(min(CHUNK_PATCHES, CHUNK_CHANNELS // inputs), 1)
    # Small chunks transform the weights more often, so they are only for the slices that the threads share.
    threads_per_slice = maximum(ceil_div(builder.threads * (builder.slices % builder.threads), builder.slices), 1)
    for_threads = ceil_div(threads_per_slice, ceil_div(outputs, isa.block))
    chunk = ceil_div(patches, round_up(ceil_div(patches, most_patches), for_threads))
    chunks = ceil_div(patches, chunk)

    products = patches * (inputs + PATCH_COST) * (outputs + PATCH_COST) + chunks * WEIGHT_COST * inputs * outputs
    direct_products = batch * height * width * (9 * inputs * outputs)
    is_faster = products * (POSITIONS * PRODUCT_COSTS[isa.name]) < direct_products * 100
    patch_bytes = (POSITIONS + 1) * isa.block * 4 + POSITIONS * round_up(inputs, SLAB) * 2
    return PatchSplit(is_faster * chunk, is_faster * chunks, is_faster * ((chunk + 1) * patch_bytes + inputs))


def _takes(builder: Builder, weights: PackedWeights) -> bool:
    """Whether the kernel can run this layer: its sums must be small, and its channels must fill whole vectors."""
    inputs, outputs = weights.group_inputs, weights.group_outputs
    return (
        weights.largest_sum is not None
        and weights.largest_sum < SUM_LIMIT
        and (weights.groups, len(weights.taps), weights.tap_length) == (1, 3, 3 * inputs)
        and outputs % (PATCH_VECTORS * builder.isa.lanes) == 0
    )
