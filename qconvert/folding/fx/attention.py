"""`nn.MultiheadAttention` on batches, which FX graph mode leaves in floats."""

from typing import Any

from qconvert.folding.fx.calls import Emit, Module, Untranslatable
from qconvert.folding.graphs import GET_ITEM


def attention(
    emit: Emit,
    module: Module,
    query: Any,
    key: Any,
    value: Any,
    key_padding_mask: Any = None,
    need_weights: bool = True,
    attn_mask: Any = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> Any:
    has_extras = module["in_proj_weight"] is None or module["bias_k"] is not None or module["add_zero_attn"]
    if has_extras or is_causal or key_padding_mask is not None or attn_mask is not None:
        raise Untranslatable(f"its attention {module.path} has a mask, added keys, or keys of another size")
    emit.check(emit("eq", emit("dim", query), 3), "attention takes a batch of sequences")
    heads, size, batch_first = module["num_heads"], module["head_dim"], module.get("batch_first")

    def projected(x: Any, index: int) -> Any:
        """The result's axes are batch, head, position and feature."""
        parts = (None if each is None else emit(GET_ITEM, emit("chunk", each, 3), index) for each in weights)
        x = emit("unflatten", emit("linear", x, *parts), 2, [heads, size])
        return emit("permute", x, [0, 2, 1, 3] if batch_first else [1, 2, 0, 3])

    weights = module.each("in_proj_weight in_proj_bias")
    scores = emit("matmul", emit("mul", projected(query, 0), size**-0.5), emit("transpose", projected(key, 1), 2, 3))
    shares = emit("softmax", scores, 3)
    mixed = emit("permute", emit("matmul", shares, projected(value, 2)), [0, 2, 1, 3] if batch_first else [2, 0, 1, 3])
    output = emit("linear", emit("flatten", mixed, 2), *module["out_proj"].each("weight bias"))
    return output, (emit("mean", shares, [1]) if average_attn_weights else shares) if need_weights else None
