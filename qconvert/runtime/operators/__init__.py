"""The operators and their adapters, in one file for each family. Importing a file registers what it defines."""

from qconvert.model.packing import PACKING
from qconvert.runtime.operators import (  # noqa: F401
    activations,
    arithmetic,
    conversion,
    detection,
    embedding,
    movement,
    norms,
    pooling,
    prim_ops,
    recurrent,
    weighted,
)
from qconvert.runtime.registry import ADAPTERS

TORCHVISION = {name for name in ADAPTERS if name.startswith("torchvision::")}
# Torch's operators that exist only for quantized tensors and packed layers.
QUANTIZED_ONLY = ADAPTERS.keys() - prim_ops.PRIM_ADAPTERS.keys() - PACKING.keys() - TORCHVISION
# The operators' names in the reports of `verify` and `bench`. Programs read those reports, so these must not change.
REPORTED_NAMES = {
    **dict.fromkeys(["conv", "linear"], "static"),
    **dict.fromkeys(["conv_to_float", "linear_to_float"], "static_to_float"),
    **dict.fromkeys(["conv_dynamic", "linear_dynamic", "linear_torchao_dynamic"], "dynamic"),
    **dict.fromkeys(["conv_weight_only", "linear_weight_only"], "weight_only"),
    "adaptive_avg_pool": "adaptive_average_pool",
    "avg_pool": "average_pool",
    "choose_qparams": "choose_grid",
    "embedding": "look_up",
    "embedding_bag": "sum_bags",
    "embedding_fused": "look_up_fused",
    "embedding_prepack": "fuse_table",
    "fake_quantize_dynamic": "snap",
    "int_repr": "unwrap",
    "item": "read_number",
    "make_quantized": "wrap",
    "rnn_layer": "recur",
    "std": "deviation",
    "tolist": "read_list",
    "unequal_cat": "plain_cat",
}


def reported_name(op: str) -> str:
    return REPORTED_NAMES.get(op, op.partition(".")[0])
