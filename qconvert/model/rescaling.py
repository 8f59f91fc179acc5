"""The arguments of torch's quantized operators that have an output scale of their own and no packed weight."""

# For each `quantized::` operator: the arguments between the input and the output's scale and zero point, and those
# after them. Each is named as in the module's attributes and in the parameters of torch.nn.functional.
RESCALED = {
    "batch_norm": ("weight bias running_mean running_var eps", ""),
    "dropout": ("", "p training"),
    "elu": ("", "alpha"),
    "group_norm": ("num_groups weight bias eps", ""),
    "hardswish": ("", ""),
    "instance_norm": ("weight bias eps", ""),
    "layer_norm": ("normalized_shape weight bias eps", ""),
    "leaky_relu": ("negative_slope inplace", ""),
    "prelu": ("weight", ""),
}
# The operator that each class of quantized module applies. A batch norm's operator has a name for each rank.
RESCALED_BY_CLASS = {
    **{f"InstanceNorm{rank}d": "instance_norm" for rank in (1, 2, 3)},
    **{kind: kind.lower() for kind in ("ELU", "Hardswish", "PReLU")},
    **{"GroupNorm": "group_norm", "LayerNorm": "layer_norm", "LeakyReLU": "leaky_relu"},
}
