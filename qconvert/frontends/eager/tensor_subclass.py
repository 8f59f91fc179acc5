"""A quantized activation as the user's `forward` sees it: a tensor subclass that calls the runtime's operators."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from qconvert.errors import Unsupported
from qconvert.frontends.eager.noted import AS_INPUT, NOTED, NotedCall, Run, as_literals
from qconvert.frontends.eager.scope import CURRENT, Scope
from qconvert.frontends.eager.stand_ins import StandIn, as_floats, writes_in_place
from qconvert.ir.ops import REARRANGING
from qconvert.model.catalog import RANKS
from qconvert.runtime.dispatcher import Dispatcher, takes_only_floats
from qconvert.runtime.failures import explained
from qconvert.runtime.operators import movement
from qconvert.script.values import map_leaves
from qconvert.tensors import QUANTIZED_NAMES, QTensor, tensors_in, to_runtime
from qconvert.torch_compat import qualified_name, schema_of, wrapper_tensor


class QTensorSubclass(Tensor):
    """Wraps a `QTensor`. It subclasses `Tensor` only to pass `isinstance` checks, and has no storage of its own."""

    computed: QTensor
    run: Run | None = None  # until it is computed, the noted operators of which it is a result
    position: int  # of its operator in that run
    scope: Scope  # used if the tensor outlives its call, as when a hook stores it
    integers: torch.dtype
    known_zero_point: int | None = None  # while it is not computed
    is_quantized = True
    fusable_layer: str | None = None  # the name of the layer that it comes from, if a ReLU can be fused into that
    has_had_relu = False

    def __new__(cls, value: QTensor | None, scope: Scope) -> Self:
        made = wrapper_tensor(cls)
        made.scope = scope
        if value is not None:
            made.computed, made.integers = value, value.integer_type
        return made

    @property
    def value(self) -> QTensor:
        if (run := self.run) is not None:
            with _noting_errors(self.scope):
                run.compute()
        return self.computed

    def per_tensor_zero_point(self) -> int | None:
        """None if it is quantized per channel. The tensor is computed only if the noted operator does not tell."""
        if self.run is not None and self.known_zero_point is not None:
            return self.known_zero_point
        return self.value.zero_point if self.value.axis is None else None

    @property
    def has_fused_relu(self) -> bool:
        """Whether it comes from a layer whose output cannot be negative."""
        return self.fusable_layer is not None and self.per_tensor_zero_point() == LOWEST_INTEGERS[self.integers]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(func, list(args), dict(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise Unsupported("compiled code is given a quantized tensor", "Run that code as plain Python instead.")

    def __getitem__(self, index: Any) -> Any:
        return apply(partial(_on_integers, lambda data: data[index]), self)

    def __float__(self) -> float:
        return float(self.item())

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _same, (self.value,)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()


def follow_writes(scope: Scope, leaf: Any) -> Any:
    """If a float operator has changed this tensor in place, it stands for the new floats from now on."""
    is_computed = type(leaf) is QTensorSubclass and leaf.run is None
    if is_computed and (values := scope.ops.fallbacks.current(leaf.computed)) is not leaf.computed:
        leaf.__class__, leaf.__dict__ = StandIn, {"floats": values}
    return leaf


def apply(operator: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls an operator, given by name or as an adapter. Unwraps `QTensorSubclass` arguments and wraps the results."""
    scope = CURRENT.get() or next((x.scope for x in tensors_in((args, kwargs)) if isinstance(x, QTensorSubclass)), None)
    if scope is None:
        raise Unsupported("a quantized layer is called from outside its model", "Call it through the loaded module.")
    if scope.ops.fallbacks.overwritten:
        map_leaves(partial(follow_writes, scope), (args, kwargs))
    if scope.plans is not None and (result := _noted(scope, operator, args, kwargs)) is not None:
        return result
    if scope.noted is not None:  # this operator may change one of their inputs in place
        with _noting_errors(scope):
            scope.compute_noted()
    ops, given = scope.ops, dict[int, QTensorSubclass]()

    def for_runtime(leaf: Any) -> Any:
        if isinstance(leaf, QTensorSubclass):
            given[id(leaf.value)] = leaf
            return leaf.value
        return to_runtime(as_floats(leaf), ops.backend.device) if isinstance(leaf, Tensor) else leaf

    def for_user(leaf: Any) -> Any:
        if isinstance(leaf, QTensor):
            return given[id(leaf)] if id(leaf) in given else QTensorSubclass(leaf, scope)
        return leaf

    args, kwargs = map_leaves(for_runtime, (args, kwargs))
    adapter = partial(ops.call, operator) if isinstance(operator, str) else partial(operator, ops)
    ops.layer, scope.is_in_runtime = scope.layer, True
    try:
        result = map_leaves(for_user, adapter(*args, **kwargs))
        if ops.fallbacks.overwritten and given:
            follow_writes(scope, next(iter(given.values())))
        return result
    except Exception as error:
        scope.runtime_error = error
        with explained(operator if isinstance(operator, str) else "an operator", ops.layer, args, kwargs):
            raise
    finally:
        scope.is_in_runtime = False


def _noted(scope: Scope, operator: Any, args: Any, kwargs: dict[str, Any]) -> QTensorSubclass | None:
    """The result of an operator that is not run yet. None if it has to run now."""
    name = operator.removesuffix("_") if type(operator) is str else ""
    if name not in NOTED or not args or scope is not CURRENT.get():
        return None
    count = 2 if len(args) > 1 and type(args[1]) is QTensorSubclass else 1
    tensors = args[0] if "::cat" in name else args[:count]
    others, named = as_literals(args[count:]), as_literals(kwargs.values()) if kwargs else ()
    if others is None or named is None:
        return None
    run, first, place = scope.noted, tensors[0], NOTED[name]
    for x in tensors:
        if type(x) is not QTensorSubclass:
            return None
        # The results of other runs are computed here, since to take their locks within ours could deadlock.
        if (x.run is None or x.run is not run) and (x.value.axis is not None or not x.value.data.is_cpu):
            return None
    if run is None or run.is_closed:
        run = scope.noted = Run(scope.ops.backend, scope.plans)  # type: ignore[arg-type]
    if name != operator and first.run is not run:  # a computed tensor may have views, which must see the write
        return None
    with run.lock:
        if run.is_closed:
            return None
        keywords = tuple(zip(kwargs, named, strict=True)) if kwargs else ()
        call = NotedCall(name, scope.layer, tuple(map(run.operand, tensors)), others, keywords)
        zero_point = others[place] if 0 <= place < len(others) else None
        if place == AS_INPUT:
            zero_point = first.known_zero_point if first.run else first.per_tensor_zero_point()
        result = first if name != operator else QTensorSubclass(None, scope)
        result.integers, result.known_zero_point = first.integers, zero_point
        run.add(call, result)
    return result


@contextmanager
def _noting_errors(scope: Scope) -> Iterator[None]:
    """Wraps qconvert's own code, so that the user's code is not blamed for an error in it."""
    was_in_runtime, scope.is_in_runtime = scope.is_in_runtime, True
    try:
        yield
    except Exception as error:
        scope.runtime_error = error
        raise
    finally:
        scope.is_in_runtime = was_in_runtime


class QuantizingCalls(TorchFunctionMode):
    """Sends `torch.quantize_per_tensor` and similar calls to the runtime. FX graphs and static LSTMs make them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        scope, kwargs = CURRENT.get(), kwargs or {}
        is_quantizing = _name_of(func).startswith(("aten::quantize_per_", "quantized::"))
        if is_quantizing and scope and not scope.is_in_runtime:
            return _call(func, list(args), dict(kwargs))
        return func(*args, **kwargs)


def _name_of(func: Any) -> str:
    """The name that TorchScript has for a function, method or property."""
    if qualified := qualified_name(func):
        return qualified
    name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
    return f"aten::{name.strip('_') if name.startswith('__') else name}"


def _call(func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    name = _name_of(func)
    if not args:
        args = [kwargs.pop(key) for key in ("input", "tensors") if key in kwargs]
    if _needs_floats(func, name, args):
        _refuse_in_place_of_relu(name, args)
        return _on_floats(func, name, args, kwargs)
    kwargs = {KEYWORDS.get(key, key): value for key, value in kwargs.items() if key != "out" or value is not None}
    if kwargs.pop("inplace", False):
        name += "_"
    if kwargs.pop("return_indices", False):
        name += "_with_indices"
    if name.startswith("quantized::"):  # adapters expect these by position, as TorchScript passes them
        for parameter in schema_of(getattr(func, "default", func)).arguments[len(args) :]:
            if parameter.name not in kwargs:
                break
            args.append(kwargs.pop(parameter.name))
    target = kwargs.get("out", args[0] if name.endswith("_") else None)
    if type(target) is Tensor and target.is_quantized:  # the runtime would write to a copy of it
        raise Unsupported(f"{name} writes to a tensor of torch's quantized types", "Use the result that it returns.")
    short = name.removeprefix("aten::")
    if short in METADATA:
        return func(args[0].value.data, *args[1:], **kwargs)
    if short in PYTHON_ADAPTERS:
        return PYTHON_ADAPTERS[short](*args, **kwargs)
    if short in MOVING and isinstance(args[0], QTensorSubclass):
        return apply(partial(_on_integers, MOVING[short] or func), *args, **kwargs)
    return apply(name, *args, **kwargs)


def _needs_floats(func: Any, name: str, args: list[Any]) -> bool:
    """Whether torch refuses this call. The dispatcher finds the others, whose Python arguments are the schema's."""
    if name == "aten::setitem":
        return not isinstance(args[0], QTensorSubclass) or bool((CURRENT.get() or args[0].scope).ops.fallbacks)
    return takes_only_floats(name, args) or name in FLOAT_FUNCTIONS or func is functional.unfold


def _refuse_in_place_of_relu(name: str, args: list[Any]) -> None:
    """SiLU is often swapped for ReLU before quantizing. The keys stay the same, but a fused layer's range shows it."""
    x = args[0] if args and name.removesuffix("_") in SIGNED_ACTIVATIONS else None
    if isinstance(x, QTensorSubclass) and x.has_fused_relu and not x.has_had_relu and x.value.scale != 1:
        raise Unsupported(
            f"its saved range starts at 0, as with a fused ReLU, but the architecture has {name[6:].strip('_')} here",
            "Give the architecture that was quantized. If this is it, put a DeQuantStub after the layer.",
            layer=x.fusable_layer,
        )


def _on_floats(func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    def dequantized(ops: Dispatcher, args: list[Any], kwargs: dict[str, Any]) -> Any:
        ops.fallbacks.note(name)
        return ops.dequantized(args, kwargs, writes_in_place(func, kwargs))

    args, kwargs = apply(dequantized, args, kwargs)
    return func(*args, **kwargs)


def _on_integers(func: Any, ops: Dispatcher, x: QTensor, *args: Any, **kwargs: Any) -> Any:
    """Applies a view or indexing function to the integers. Torch parses the arguments, which vary more in Python."""
    if not isinstance(x, QTensor):  # it has been changed in place under another name
        return func(x, *args, **kwargs)
    moved = func(movement.int_repr(ops, x), *args, **kwargs)
    return map_leaves(lambda data: movement.make_quantized(ops, data, x.scale, x.zero_point), moved)


def _view(data: Tensor, *sizes: Any, size: Any = None) -> Tensor:
    """Runs as `reshape`, since a tensor's strides here may differ from those that it had in stock torch."""
    return data.reshape(*sizes or [size])


def _new(name: str, x: QTensorSubclass, *sizes: Any, size: Any = None, **options: Any) -> Any:
    """Python takes the sizes as one sequence, or one by one."""
    if size is None:
        size = sizes[0] if isinstance(sizes[0], list | tuple) else sizes
    return apply(f"aten::{name}", x, list(size), **options)


def _same(value: Any) -> Any:
    return value


def _relu(name: str, x: QTensorSubclass) -> QTensorSubclass:
    x.has_had_relu = True
    return x if x.has_fused_relu else apply(f"aten::{name}", x)


def _select(name: str, *args: Any, **kwargs: Any) -> Any:
    result = apply(f"aten::{name}", *args, **kwargs)
    return getattr(torch.return_types, name)(result) if isinstance(result, tuple) else result


def _dropout(x: QTensorSubclass, p: float = 0.5, training: bool = False, train: bool = False) -> QTensorSubclass:
    if p and (training or train):
        raise Unsupported("dropout would zero a quantized tensor's values at random", "Pass training=self.training.")
    return x


def _interpolate(x: QTensorSubclass, **options: Any) -> QTensorSubclass:
    listed = {key: list(value) if isinstance(value, tuple) else value for key, value in options.items()}
    return apply("aten::__interpolate", x, **listed)


def _adaptive_pool(rank: int, x: QTensorSubclass, output_size: Any) -> QTensorSubclass:
    sizes = output_size if isinstance(output_size, list | tuple) else [output_size] * rank
    sizes = [x.shape[axis - rank] if size is None else size for axis, size in enumerate(sizes)]
    return apply(f"aten::adaptive_avg_pool{rank}d", x, sizes)


def _grid_sample(
    x: QTensorSubclass, grid: Tensor, mode: str, padding_mode: str, align_corners: bool | None
) -> QTensorSubclass:
    modes = ("bilinear", "nearest", "bicubic").index(mode), ("zeros", "border", "reflection").index(padding_mode)
    return apply("aten::grid_sampler", x, grid, *modes, bool(align_corners))


def _set_item(x: Any, index: Any, value: Any) -> None:
    parts = index if isinstance(index, tuple) else (index,)
    is_view = not any(isinstance(part, Tensor | list) for part in parts)
    if not is_view or (isinstance(value, QTensorSubclass) and value.value.qparams != x.value.qparams):
        raise Unsupported(
            "a quantized `x[i] = y` needs a plain slice and equal qparams", "Dequantize both sides first."
        )
    apply("aten::copy_" if isinstance(value, Tensor) else "aten::fill_", x[index], value)


LOWEST_INTEGERS = {dtype: torch.iinfo(dtype).min for dtype in QUANTIZED_NAMES}
KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
# Properties and methods that give the same answer for the integers as for the quantized tensor.
METADATA = set(
    """device dim element_size get_device grad grad_fn is_complex is_contiguous is_cpu is_cuda is_floating_point is_leaf
    is_meta is_mkldnn is_nested is_sparse layout len ndim ndimension nelement numel requires_grad shape size
    stride""".split()
)
SIGNED_ACTIVATIONS = {f"aten::{name}" for name in "celu elu hardswish mish selu silu".split()}
# Python's functions that torch refuses on a quantized tensor, and that are no operator of the same name.
FLOAT_FUNCTIONS = {
    f"aten::{name}"
    for name in """adaptive_max_pool1d_with_indices adaptive_max_pool2d_with_indices adaptive_max_pool3d_with_indices
    affine_grid bfloat16 double float floordiv fold gumbel_softmax half idiv ifloordiv ipow local_response_norm long
    lp_pool1d lp_pool2d lp_pool3d multi_head_attention_forward new_tensor normalize rdiv rfloordiv rmatmul rmod rpow
    softmin softsign stft tanhshrink type""".split()
}
MOVING: dict[str, Any] = dict.fromkeys([*REARRANGING, "T", "data"]) | {"view": _view}
DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_dropout feature_alpha_dropout".split()
PYTHON_ADAPTERS: dict[str, Callable[..., Any]] = {
    "dtype": lambda x: getattr(torch, QUANTIZED_NAMES[x.value.integer_type]),
    "qscheme": lambda x: torch.per_tensor_affine if x.value.axis is None else torch.per_channel_affine,
    # Contiguous, since the user's code may call `view` on the result, as it could in the float model.
    "dequantize": lambda x: map_leaves(Tensor.contiguous, apply("aten::dequantize", x)),
    "interpolate": _interpolate,
    "grid_sample": _grid_sample,
    "pad": lambda x, pad, mode="constant", value=None: apply("aten::pad", x, list(pad), mode, value),
    "setitem": _set_item,
    "format": lambda x, specification: format(x.dequantize(), specification),
    "type_as": partial(apply, "aten::to"),
    **{f"_threshold{suffix}": partial(apply, f"aten::threshold{suffix}") for suffix in ("", "_")},
    **{name: partial(_relu, name) for name in ("relu", "relu_")},
    **{name: partial(_new, name) for name in ("new_empty", "new_ones", "new_zeros")},
    **{name: partial(_select, name) for name in movement.SELECTING},
    **{f"adaptive_avg_pool{rank}d": partial(_adaptive_pool, rank) for rank in RANKS},
    **{f"{name}{suffix}": _dropout for name in DROPOUTS for suffix in ("", "_")},
}
