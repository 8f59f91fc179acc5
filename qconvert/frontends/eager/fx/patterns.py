"""The operators that `prepare_fx` and `convert_fx` know, by how they treat them. See `target_of` for the keys."""

import operator
from typing import Any

import torch
from torch import nn
from torch.fx import Node
from torch.nn import functional as F


def _each(owner: Any, names: str) -> set[Any]:
    return {getattr(owner, name.replace("#", rank)) for name in names.split() for rank in "123"}


CONVOLUTIONS, TRANSPOSED, BATCH_NORMS = _each(nn, "Conv#d"), _each(nn, "ConvTranspose#d"), _each(nn, "BatchNorm#d")
WEIGHTED = {nn.Linear, *CONVOLUTIONS, *TRANSPOSED}
WEIGHTED_FUNCTIONS: dict[Any, str] = {
    getattr(F, name): name
    for name in ("linear", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in "123"))
}
RECURRENT, TABLES = _each(nn, "LSTM GRU LSTMCell GRUCell RNNCell"), _each(nn, "Embedding EmbeddingBag")
BINARY: dict[Any, str] = {
    operator.add: "add",
    torch.add: "add",
    operator.mul: "mul",
    torch.mul: "mul",
    torch.matmul: "matmul",
}
RELUS = {nn.ReLU, F.relu}
# The quantized form of each of these saves its output's scale, so the file shows whether it was quantized.
SAVING_SCALES = _each(nn, "BatchNorm2d BatchNorm3d InstanceNorm#d LayerNorm LeakyReLU Hardswish")
RESCALING_FUNCTIONS = _each(F, "elu hardswish leaky_relu dropout layer_norm instance_norm")
NORM_FUNCTIONS = _each(F, "layer_norm group_norm instance_norm")
OWN_SCALE = {nn.ELU, nn.PReLU, nn.Dropout, F.group_norm, *SAVING_SCALES, *RESCALING_FUNCTIONS}
# The scale and zero point of each of these follow from its range.
FIXED: dict[Any, tuple[float, int]] = {
    **dict.fromkeys((nn.Sigmoid, nn.Hardsigmoid, nn.Softmax, torch.sigmoid, F.hardsigmoid), (1 / 256, 0)),
    **dict.fromkeys(("sigmoid", "sigmoid_", "hardsigmoid", "hardsigmoid_"), (1 / 256, 0)),
    **dict.fromkeys((nn.Tanh, torch.tanh, "tanh", "tanh_"), (2 / 256, 128)),
}
# These keep the scale of their input.
SHARING = {
    *_each(nn, "AdaptiveAvgPool#d AvgPool#d MaxPool#d Hardtanh Identity PixelShuffle PixelUnshuffle ReLU ReLU6"),
    *_each(F, "adaptive_avg_pool#d avg_pool#d max_pool#d hardtanh hardtanh_ interpolate pixel_shuffle pixel_unshuffle"),
    *_each(torch, "cat clamp flatten mean narrow repeat_interleave transpose squeeze stack unsqueeze"),
    *"contiguous clamp detach detach_ mean permute repeat repeat_interleave reshape resize_ relu relu_".split(),
    *"squeeze squeeze_ transpose unsqueeze unsqueeze_ view".split(),
    *(F.relu, F.relu6, operator.floordiv),
}
# Between a dequantize and a quantize, each of these runs on the integers, and the quantizer's scale is dropped.
ON_INTEGERS = {nn.Dropout, nn.ChannelShuffle, torch.channel_shuffle, *SHARING, *FIXED} - {nn.Softmax}
# For each method, the arguments that are sizes or masks, and are never observed.
UNOBSERVED = {
    **dict.fromkeys("permute repeat reshape transpose view".split(), slice(1, None)),
    **dict.fromkeys("size unsqueeze unsqueeze_".split(), slice(1, 2)),
    "masked_fill": slice(1, 3),
}


def target_of(node: Any) -> Any:
    """A module's class, a function, or a method's name. None for anything that is not a call."""
    if not isinstance(node, Node) or not node.op.startswith("call_"):
        return None
    return node.meta["class"] if node.op == "call_module" else node.target


def lacks_tensors(node: Any) -> bool:
    """Whether `prepare_fx` takes this for arithmetic on sizes."""
    if not isinstance(node, Node) or (node.op == "call_method" and node.target == "size"):
        return True
    if node.op not in ("call_function", "call_method"):
        return False
    if "lacks_tensors" not in node.meta:
        if node.target is operator.getitem:
            found = lacks_tensors(node.args[0])
        elif node.target is getattr and node.args[1] in ("ndim", "shape"):
            found = True
        else:
            found = bool(node.args) and all(map(_is_size, node.args))
        node.meta["lacks_tensors"] = found
    return node.meta["lacks_tensors"]


def _is_size(argument: Any) -> bool:
    if isinstance(argument, list):
        return all(map(lacks_tensors, argument))
    return isinstance(argument, int) or (isinstance(argument, Node) and lacks_tensors(argument))


def sole_user(node: Node, targets: Any) -> Node | None:
    """The node's only user, if that calls one of `targets` on this node alone. The two can then be fused."""
    user = next(iter(node.users)) if len(node.users) == 1 else None
    return user if user and target_of(user) in targets and user.args == (node,) else None
