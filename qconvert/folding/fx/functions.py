"""The functions and tensor methods that a graph's code may call, as TorchScript's operators.

Most have ATen's name and parameters. The tables list the others, each with the parameters that it has in Python.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from qconvert.folding.fx.calls import Emit, Kind, Untranslatable, number
from qconvert.folding.graphs import CHECK, GET_ITEM
from qconvert.ir import Value
from qconvert.model import catalog
from qconvert.model.catalog import RANKS
from qconvert.model.rescaling import RESCALED
from qconvert.script.numbers import ARITHMETIC
from qconvert.script.values import DTYPE_NAMES, MEMORY_FORMATS, Device

Function = Callable[..., Any]  # takes an `Emit`, then the arguments
FUNCTIONAL = "torch.nn.functional."
KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


def aten(name: str, emit: Emit, /, *args: Any, **kwargs: Any) -> Value:
    """An operator that torch's Python binding calls directly."""
    if not args:
        args = tuple(kwargs.pop(key) for key in ("input", "tensors") if key in kwargs)
    name += "_" * bool(kwargs.pop("inplace", False))
    if f"aten::{name}" not in catalog.FLOAT | catalog.ADAPTED:
        raise Untranslatable(f"it applies the operator aten::{name}, which is not supported")
    given = {
        key: value for key, value in kwargs.items() if key != "requires_grad" and (key != "out" or value is not None)
    }
    return emit(name, *args, **{KEYWORDS.get(key, key): value for key, value in given.items()})


def _with_sizes(name: str, skipped: int, emit: Emit, /, *args: Any, **kwargs: Any) -> Value:
    """Applies an operator such as `view`, whose sizes Python takes one by one as well as in a list."""
    sizes = args[skipped:]
    is_listed = not sizes or (len(sizes) == 1 and emit.kind(sizes[0]) is Kind.NUMBERS)
    if name == "view" and any(isinstance(each, DType) for each in sizes):
        raise Untranslatable("it views a tensor as another dtype")
    return aten(name, emit, *args[:skipped], *(sizes if is_listed else [list(sizes)]), **kwargs)


class DType(int):
    """TorchScript's number for a dtype, which `view` must not take for a size."""


def softmax_axis(emit: Emit, x: Any, dim: Any) -> Any:
    """Without a `dim`, torch chooses by the rank."""
    return emit(GET_ITEM, [0, 0, 1, 0, 1, 1, 1, 1], emit("dim", x)) if dim is None else dim


def _softmax(name: str, emit: Emit, x: Any, dim: Any = None, _stacklevel: int = 3, dtype: Any = None) -> Value:
    return emit(name, x, softmax_axis(emit, x, dim), *([] if dtype is None else [dtype]))


def _dropout(name: str, emit: Emit, x: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    return emit(name, x, p, True) if training else x


def _stochastic_depth(emit: Emit, x: Any, p: float, mode: str, training: bool = True) -> Any:
    if training and p:
        raise Untranslatable("it was traced in training mode, and drops layers at random")
    return x


def per_axis(sizes: Any, rank: int) -> Any:
    return [sizes] * rank if isinstance(sizes, int) else sizes


def _max_pool(
    rank: int,
    emit: Emit,
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value:
    sizes = (per_axis(each, rank) for each in (kernel_size, stride or kernel_size, padding, dilation))
    return emit(f"max_pool{rank}d{'_with_indices' * return_indices}", x, *sizes, ceil_mode)


def _max_pool_with_indices(rank: int, emit: Emit, x: Any, *window: Any, **options: Any) -> Value:
    """Torch takes `return_indices` here too, and ignores it."""
    return _max_pool(rank, emit, x, *window[:5], **options | {"return_indices": True})


def _avg_pool(
    rank: int, emit: Emit, x: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, *rest: Any, **options: Any
) -> Value:
    sizes = (per_axis(each, rank) for each in (kernel_size, stride or kernel_size, padding))
    return emit(f"avg_pool{rank}d", x, *sizes, *rest, **options)


def _adaptive_pool(kind: str, rank: int, emit: Emit, x: Any, output_size: Any, return_indices: bool = False) -> Value:
    sizes = [output_size] * rank if emit.kind(output_size) is Kind.NUMBER else output_size
    if isinstance(sizes, list | tuple):
        sizes = [emit("size", x, axis - rank) if size is None else size for axis, size in enumerate(sizes)]
    result = emit(f"adaptive_{kind}_pool{rank}d", x, sizes)
    return emit(GET_ITEM, result, 0) if kind == "max" and not return_indices else result


def _normalize(emit: Emit, x: Any, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: None = None) -> Value:
    return emit("div", x, emit("clamp_min", emit("linalg_vector_norm", x, p, per_axis(dim, 1), True), eps))


def _norm(
    emit: Emit, x: Any, p: Any = "fro", dim: Any = None, keepdim: bool = False, out: None = None, dtype: Any = None
) -> Value:
    return emit("linalg_vector_norm", x, 2 if p in ("fro", None) else p + 0, per_axis(dim, 1), keepdim, dtype=dtype)


def _grid_sample(emit: Emit, x: Any, grid: Any, mode: str, padding_mode: str, align_corners: bool | None) -> Value:
    modes = ("bilinear", "nearest", "bicubic").index(mode), ("zeros", "border", "reflection").index(padding_mode)
    return emit("grid_sampler", x, grid, *modes, bool(align_corners))


def _embedding(emit: Emit, x: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, **_: Any) -> Value:
    if max_norm is not None:
        raise Untranslatable("it has an embedding with max_norm, which changes its own weight")
    return emit("embedding", weight, x)


def _in_order(op: str, names: str, *last: Any, **defaults: Any) -> Function:
    """Passes the named parameters by position, and then `last`. `defaults` also has those that are not passed on."""

    def function(emit: Emit, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        order = names.split()
        if len(args) > len(order) or not kwargs.keys() <= {*order, *defaults}:
            raise TypeError("unexpected arguments")
        given = defaults | dict(zip(order, args, strict=False)) | kwargs
        return emit(op, x, *(number(given[key]) if key in OUTPUT.split() else given[key] for key in order), *last)

    return function


def _rescaled(name: str, **defaults: Any) -> Function:
    return _in_order(f"quantized::{name}", f" {OUTPUT} ".join(RESCALED[name]), **defaults)


def _quantized(name: str, emit: Emit, /, *args: Any, **kwargs: Any) -> Value:
    """The scale and zero point come last, and a graph keeps them in buffers."""
    numbers = (number(each) if getattr(each, "shape", None) == () else each for each in args[1:])
    return emit(name, args[0], *numbers, **kwargs)


def _on_number(name: str, emit: Emit, /, *args: Any) -> Value:
    return emit.mark(emit(name, *args), Kind.NUMBER)


def _cast(dtype: str) -> Function:
    return lambda emit, x: emit("to", x, DTYPE_NAMES.index(dtype))


def _type(emit: Emit, x: Any, dtype: Any) -> Value:
    if isinstance(dtype, str):
        raise TypeError("a dtype is given by its name")
    return emit("to", x, dtype)


OUTPUT = "output_scale output_zero_point"
AFFINE = {"weight": None, "bias": None, "eps": 1e-5}
# These functions of torch.nn.functional have ATen's parameters, and perhaps `inplace`.
LIKE_ATEN = """relu relu_ relu6 hardtanh hardtanh_ hardswish hardsigmoid elu elu_ celu selu silu mish leaky_relu
leaky_relu_ gelu glu softplus softshrink hardshrink sigmoid tanh threshold linear pixel_shuffle pixel_unshuffle
channel_shuffle one_hot cosine_similarity""".split()
FUNCTIONALS: dict[str, Function] = {
    **{name: partial(aten, name) for name in LIKE_ATEN},
    **{name: partial(_softmax, name) for name in ("softmax", "log_softmax")},
    **{name: partial(_dropout, name) for name in ("dropout", "alpha_dropout", "feature_alpha_dropout")},
    **{f"dropout{rank}d": partial(_dropout, "feature_dropout") for rank in RANKS},
    **{f"max_pool{rank}d": partial(_max_pool, rank) for rank in RANKS},
    **{f"max_pool{rank}d_with_indices": partial(_max_pool_with_indices, rank) for rank in RANKS},
    **{f"avg_pool{rank}d": partial(_avg_pool, rank) for rank in RANKS},
    **{f"adaptive_{kind}_pool{n}d": partial(_adaptive_pool, kind, n) for kind in ("avg", "max") for n in RANKS},
    "_threshold": partial(aten, "threshold"),
    "normalize": _normalize,
    "grid_sample": _grid_sample,
    "embedding": _embedding,
    "pad": _in_order("pad", "pad mode value", mode="constant", value=None),
    "unfold": _in_order("im2col", "kernel_size dilation padding stride", dilation=1, padding=0, stride=1),
    "layer_norm": _in_order("layer_norm", "normalized_shape weight bias eps", **AFFINE),
    "group_norm": _in_order("group_norm", "num_groups weight bias eps", **AFFINE),
    "batch_norm": lambda emit, x, running_mean, running_var, weight, bias, training, momentum, eps: emit(
        "batch_norm", x, weight, bias, running_mean, running_var, training, momentum, eps, False
    ),
    "instance_norm": _in_order(
        "instance_norm", "weight bias running_mean running_var use_input_stats momentum eps", False
    ),
    "interpolate": _in_order(
        "__interpolate",
        "size scale_factor mode align_corners recompute_scale_factor antialias",
        **dict.fromkeys(("size", "scale_factor", "align_corners", "recompute_scale_factor")),
        mode="nearest",
        antialias=False,
    ),
}
CASTS = {"float": "float32", "double": "float64", "half": "float16", "long": "int64", "int": "int32", "byte": "uint8"}
METHODS: dict[str, Function] = {
    **{name: partial(_with_sizes, name, 1) for name in "view reshape permute expand repeat tile flip".split()},
    **{name: partial(_with_sizes, name, 1) for name in ("new_zeros", "new_ones", "new_empty")},
    **{name: _cast(dtype) for name, dtype in (CASTS | {"bool": "bool"}).items()},
    **dict.fromkeys(("ndimension", "dim"), lambda emit, x: emit("dim", x)),
    "type": _type,
    "norm": _norm,
    "split": lambda emit, x, split_size, dim=0: emit(
        "split" if emit.kind(split_size) is Kind.NUMBER else "split_with_sizes", x, split_size, dim
    ),
}
ATTRIBUTES: dict[str, Function] = {
    **{name: partial(aten, op) for name, op in {"shape": "size", "ndim": "dim", "T": "numpy_T", "mT": "mT"}.items()},
    "data": partial(aten, "detach"),
    "dtype": lambda emit, x: emit("prim::dtype", x),
    "device": lambda emit, x: emit("prim::device", x),
    "values": lambda emit, pair: emit(GET_ITEM, pair, 0),
    "indices": lambda emit, pair: emit(GET_ITEM, pair, 1),
}
FUNCTIONS: dict[str, Function] = {
    **{FUNCTIONAL + name: function for name, function in FUNCTIONALS.items()},
    **{f"torch._C._nn.avg_pool{rank}d": partial(_avg_pool, rank) for rank in RANKS},
    **{f"torch.{name}": partial(_with_sizes, name, 0) for name in ("zeros", "ones", "empty")},
    **{f"math.{op[6:]}": partial(_on_number, op) for op in ARITHMETIC if op.startswith("aten::")},
    **dict.fromkeys(("device", "torch.device"), lambda emit, *_, **__: Device("cpu")),
    **{f"torch.ops.quantized.{op}": _rescaled(op) for op in "hardswish leaky_relu layer_norm instance_norm".split()},
    "torch.ops.quantized.elu": _rescaled("elu", alpha=1.0),
    "torch.ops.quantized.dropout": _rescaled("dropout", p=0.5, training=False),
    "torch.avg_pool1d": partial(_avg_pool, 1),
    "torch.quantize_per_tensor": lambda emit, x, scale, zero_point, dtype: emit(
        "quantize_per_tensor", x, number(scale), number(zero_point), dtype
    ),
    "torch.functional.split": lambda emit, x, sizes, dim=0: METHODS["split"](emit, x, sizes, dim),
    "torch.functional.norm": _norm,
    "torch.functional.einsum": lambda emit, equation, *x: emit("einsum", equation, x[0] if _is_list(x) else x),
    "torch._assert": lambda emit, condition, message: emit(CHECK, condition, True, str(message)),
    "torchvision.ops.stochastic_depth.stochastic_depth": _stochastic_depth,
    "slice": lambda emit, *bounds: slice(*bounds),
    "len": lambda emit, x: emit("len", x),
    "abs": lambda emit, x: emit("abs", x) if emit.kind(x) is Kind.TENSOR else _on_number("prim::abs", emit, x),
}
BINDINGS = {"torch", "torch._VF", "torch.ops.aten", *(f"torch._C._{name}" for name in "nn linalg fft special".split())}
CONSTANTS: dict[str, Any] = {
    **{f"torch.{name}": DType(index) for index, name in enumerate(DTYPE_NAMES)},
    **{f"torch.{name}": index for index, name in enumerate(MEMORY_FORMATS)},
    **{f"{module}{name}": float(name) for module in ("", "math.", "torch.") for name in ("inf", "nan")},
    "torch.strided": 0,
    "Ellipsis": ...,
}


def _is_list(operands: tuple[Any, ...]) -> bool:
    return len(operands) == 1 and isinstance(operands[0], list | tuple)


def function_named(name: str) -> Function:
    match name.split("."):
        case ["torch", "ops", namespace, op, _overload]:
            name = f"torch.ops.{namespace}.{op}"
        case ["builtins" | "_operator" | "operator", builtin]:
            name = builtin
    owner, _, op = name.rpartition(".")
    if name in FUNCTIONS:
        return FUNCTIONS[name]
    if owner in BINDINGS:
        return partial(aten, op)
    if owner in ("torch.ops.quantized", "torch.ops.quantized_decomposed"):
        return partial(_quantized, f"{owner.removeprefix('torch.ops.')}::{op}")
    raise Untranslatable(f"its code calls the function {name}, which qconvert does not know")


def method_named(name: str) -> Function:
    if name in ("stft", "istft"):  # their defaults in Python differ from those of the operators
        raise Untranslatable(f"its code calls the method {name}")
    return METHODS.get(name) or partial(aten, name)
