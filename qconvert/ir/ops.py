"""One `OpDef` for each of qconvert's own operators, with the traits that passes, backends and tools ask about.

An operator's kernel is in `runtime/operators/`, and that function's parameters are the arguments of its nodes. Its
oracle is in `verify/oracles/`. Both register under the operator's name here, and fail if there is no such name.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

# `static` takes and returns quantized tensors, and `static_to_float` takes one and returns floats. `dynamic` quantizes
# its float input at each call, and `weight_only` multiplies its float input by the dequantized weight.
LayerMode = Literal["static", "static_to_float", "dynamic", "weight_only"]


@dataclass(frozen=True)
class OpDef:
    name: str
    computes: bool = True  # it does qconvert's own arithmetic, and so has an oracle; if not, it only moves values
    rounds: bool = True  # its result has been rounded to integers, so an export names it as a layer's output
    mode: LayerMode | None = None  # set for a convolution or a linear layer, whose `layer` argument is packed
    is_elementwise: bool = False  # each element of the result depends only on the same element of each input
    stays_in_range: bool = False  # its result keeps its input's qparams, and never needs a clamp
    is_shaped_by_values: bool = False  # the shape of its result depends on the values of its inputs
    writes: tuple[str, ...] = ()  # the arguments whose tensors it changes in place
    needs_constants: str = ""  # if export needs its arguments to be constant: the cause to report when they are not
    reported_as: str = ""  # its name in the reports of `verify` and `bench`. Programs read those, so it is fixed.

    @property
    def takes_floats(self) -> bool:
        """Whether it is a layer with a quantized weight and a float input."""
        return self.mode in ("dynamic", "weight_only")


def _moving(name: str, **traits: Any) -> OpDef:
    """An operator that moves or relabels values, and does no arithmetic."""
    return OpDef(name, computes=False, rounds=False, **traits)


_DEFINITIONS = [
    # Layers with a packed weight
    OpDef("conv", mode="static"),
    OpDef("conv_to_float", mode="static_to_float"),
    OpDef("conv_dynamic", mode="dynamic"),
    OpDef("conv_weight_only", mode="weight_only"),
    OpDef("linear", mode="static"),
    OpDef("linear_to_float", mode="static_to_float"),
    OpDef("linear_dynamic", mode="dynamic"),
    OpDef("linear_torchao_dynamic", mode="dynamic"),
    OpDef("linear_weight_only", mode="weight_only"),
    OpDef("rnn_layer", reported_as="recur"),
    OpDef("gates", rounds=False),
    OpDef("embedding", rounds=False, reported_as="look_up"),
    OpDef("embedding_fused", rounds=False, reported_as="look_up_fused"),
    OpDef("embedding_bag", rounds=False, reported_as="sum_bags"),
    OpDef(
        "embedding_prepack",
        rounds=False,
        needs_constants="it quantizes a table that depends on the input",
        reported_as="fuse_table",
    ),
    # Conversions
    OpDef("quantize", is_elementwise=True),
    OpDef("quantize_per_channel", rounds=False),
    OpDef("dequantize", rounds=False, is_elementwise=True),
    OpDef("fake_quantize_dynamic", rounds=False, reported_as="snap"),
    OpDef(
        "choose_qparams",
        rounds=False,
        needs_constants="it chooses a scale from the input, outside a dynamic layer",
        reported_as="choose_grid",
    ),
    # Activations, arithmetic and norms
    *(OpDef(name, is_elementwise=True) for name in ("activation", "clamp", "add", "mul")),
    *map(OpDef, ("prelu", "softmax", "matmul", "cat", "batch_norm", "layer_norm", "group_norm")),
    OpDef("unequal_cat", reported_as="plain_cat"),
    # Pooling, resampling and detection
    *(OpDef(name, stays_in_range=True) for name in ("max_pool", "mean", "bilinear")),
    OpDef("adaptive_avg_pool", stays_in_range=True, reported_as="adaptive_average_pool"),
    OpDef("avg_pool", reported_as="average_pool"),  # with a `divisor`, it can leave its input's range
    OpDef("std", reported_as="deviation"),
    OpDef("grid_sample"),
    OpDef("nms", rounds=False, is_shaped_by_values=True),
    OpDef("roi_align", rounds=False),
    # Moving and relabelling
    _moving("assign", writes=("target",)),
    _moving("int_repr", reported_as="unwrap"),
    _moving("make_quantized", reported_as="wrap"),
    _moving("item", reported_as="read_number"),
    _moving("tolist", needs_constants="it reads a list from the values of its input", reported_as="read_list"),
    _moving("packing", needs_constants="it packs a weight that depends on the input"),
    *map(_moving, ("assemble", "part", "cast", "reinterpret", "new_tensor", "to_device", "to_host")),
    # Sizes and guards, in a graph that holds for inputs of any size
    *map(_moving, ("size", "builtin", "guard", "adapter")),
    # Only in the graph of an export
    *map(_moving, ("call", "cond", "layer_output")),
    OpDef("packed_rnn_layer", computes=False),
]
OPS = {op.name: op for op in _DEFINITIONS}

# ATen's operators that only move data, without their `aten::`. Each element of a result is an element of the input, so
# they give the same values on a quantized tensor's integers as on its floats.
REARRANGING = """adjoint alias as_strided atleast_1d atleast_2d atleast_3d broadcast_to channel_shuffle chunk clone
contiguous detach diagonal dsplit expand flatten flip fliplr flipud gather hsplit index index_select lift_fresh
moveaxis movedim mT narrow numpy_T permute pixel_shuffle pixel_unshuffle ravel
reflection_pad1d reflection_pad2d reflection_pad3d repeat repeat_interleave replication_pad1d replication_pad2d
replication_pad3d reshape roll rot90 select slice split split_with_sizes squeeze swapaxes swapdims t tensor_split
tile transpose unbind unflatten unfold unsafe_chunk unsafe_split unsafe_split_with_sizes unsqueeze vsplit""".split()
VIEWING = ["view", "_unsafe_view"]  # the runtime runs these as `reshape`
NEAREST = [f"{name}{rank}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)]


def op_def(name: str) -> OpDef:
    """The traits of any node's operator. An ATen operator, or a node that a pass has fused, has none of them."""
    return OPS.get(name) or _moving(name)


def ops_where(has_trait: Callable[[OpDef], object]) -> tuple[str, ...]:
    return tuple(name for name, op in OPS.items() if has_trait(op))


def layers_in(mode: LayerMode) -> tuple[str, ...]:
    return ops_where(lambda op: op.mode == mode)


def reported_name(name: str) -> str:
    op = op_def(name)
    return op.reported_as or op.mode or name.partition(".")[0]
