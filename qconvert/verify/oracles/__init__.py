"""An oracle for each of the runtime's operators: the same computation through onnxruntime.

An oracle takes a `Context` and the operator's own arguments, as NumPy arrays. It imports neither torch nor the
runtime, so the two share no arithmetic. The few steps for which onnxruntime has no operator are written in NumPy.
"""

from collections.abc import Callable
from functools import partial

from qconvert.verify.oracles import arithmetic, detection, embedding, norms, pooling, recurrent, weighted
from qconvert.verify.oracles.answer import Answer

ORACLES: dict[str, Callable[..., Answer]] = {
    **dict.fromkeys(["conv", "linear"], weighted.static),
    **dict.fromkeys(["conv_to_float", "linear_to_float"], weighted.static_to_float),
    **dict.fromkeys(["conv_dynamic", "linear_dynamic"], weighted.dynamic),
    **dict.fromkeys(["conv_weight_only", "linear_weight_only"], weighted.weight_only),
    "linear_torchao_dynamic": weighted.torchao_dynamic,
    "fake_quantize_dynamic": weighted.fake_quantize_dynamic,
    "rnn_layer": recurrent.rnn_layer,
    "gates": recurrent.gates,
    "embedding_bag": embedding.embedding_bag,
    "embedding": embedding.look_up,
    "embedding_fused": embedding.embedding_fused,
    "embedding_prepack": embedding.embedding_prepack,
    "choose_qparams": arithmetic.choose_qparams,
    "quantize": arithmetic.quantize,
    "quantize_per_channel": arithmetic.quantize_per_channel,
    "dequantize": arithmetic.dequantize,
    "activation": arithmetic.activation,
    "clamp": arithmetic.clamp,
    "prelu": arithmetic.prelu,
    "softmax": arithmetic.softmax,
    "add": partial(arithmetic.binary, "Add"),
    "mul": partial(arithmetic.binary, "Mul"),
    "matmul": partial(arithmetic.binary, "MatMul"),
    "cat": arithmetic.cat,
    "unequal_cat": arithmetic.cat,
    "max_pool": pooling.max_pool,
    "avg_pool": pooling.avg_pool,
    "adaptive_avg_pool": pooling.adaptive_avg_pool,
    "mean": pooling.mean,
    "std": pooling.std,
    "bilinear": pooling.bilinear,
    "grid_sample": pooling.grid_sample,
    "batch_norm": norms.batch_norm,
    "layer_norm": norms.layer_norm,
    "group_norm": norms.group_norm,
    "nms": detection.nms,
    "roi_align": detection.roi_align,
}
# These only move or relabel values, or are only in plans, so they are not checked as steps.
NO_QUANTIZED_ARITHMETIC = frozenset(
    """assemble assign cast int_repr make_quantized new_tensor packing part tolist item reinterpret to_device
    to_host adapter builtin guard size""".split()
)
