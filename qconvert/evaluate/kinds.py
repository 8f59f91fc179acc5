"""One name for what an operator computes, whether it is float or quantized, in place or not."""

from qconvert.ir import Node
from qconvert.model.catalog import RANKS

VARIANTS = ("", "_to_float", "_dynamic", "_weight_only")
CELLS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
RECURRENT_AND_BAGS = {
    "aten::quantized_lstm": "lstm",
    "aten::quantized_gru": "gru",
    **{f"quantized::quantized_{cell}_cell_dynamic": f"{cell}_cell" for cell in CELLS},
    **{f"quantized::embedding_bag_{rate}": "embedding_bag" for rate in ("byte", "4bit")},
}
KINDS = {
    **{f"conv{variant}": "convolution" for variant in VARIANTS},
    **{f"conv{transposed}{rank}d": "convolution" for transposed in ("", "_transpose") for rank in RANKS},
    **{f"linear{variant}": "linear" for variant in (*VARIANTS, "_torchao_dynamic")},
    **dict.fromkeys(("relu", "relu6", "hardtanh", "clamp_min", "clip"), "clamp"),
    **dict.fromkeys(("concat", "concatenate", "unequal_cat"), "cat"),
    "_convolution": "convolution",
    "addmm": "linear",
    "bmm": "matmul",
    "celu": "elu",
    "instance_norm": "group_norm",
}
WEIGHTED = {"convolution", "linear", "embedding", *RECURRENT_AND_BAGS.values()}
FILLS = ("zeros", "ones", "full", "empty")
IGNORING_VALUES = {name for fill in FILLS for name in (f"new_{fill}", f"{fill}_like")}  # their results are constants
SAME_VALUES = {"dequantize", "contiguous", "clone", "detach", "alias", "dropout", "feature_dropout"}


def kind_of(node: Node) -> str:
    if node.op == "activation":
        return node.args["function"]
    name = node.op.removeprefix("aten::").partition(".")[0].removesuffix("_")
    return RECURRENT_AND_BAGS.get(node.op) or KINDS.get(name, name)
