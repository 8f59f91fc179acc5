"""Every private API of torch that qconvert uses, so that a new release of torch can break only this file."""

import ctypes
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from operator import attrgetter, truediv
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import register_pytree_node, tree_flatten, tree_unflatten

from qconvert.model.arrays import contiguous_strides
from qconvert.script.values import NamedValues

__all__ = ["is_fake", "tree_flatten", "tree_unflatten"]

Function = TypeVar("Function", bound=Callable[..., Any])

register_pytree_node(NamedValues, lambda values: (list(values), values._fields), NamedValues)


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first operator would import dynamo, which takes a second


def storage_id(tensor: Tensor) -> int:
    """Equal for live tensors that share their memory. Unlike `data_ptr`, it works for fake and empty ones."""
    return tensor.untyped_storage()._cdata


def suggests_channels_last(tensor: Tensor) -> bool:
    """Whether torch's kernels take it for channels last. If sizes of 1 make it contiguous too, strides decide."""
    return suggest_memory_format(tensor) != torch.contiguous_format


def assert_on_device(condition: Tensor, message: str) -> None:
    """On a GPU it does not wait. A failure shows at a later call, as that of an index in torch's own kernels does."""
    torch._assert_async(condition, message)


def schema_of(overload: Any) -> Any:
    """None for a higher-order operator."""
    return getattr(overload, "_schema", None)


def schemas_named(name: str) -> list[Any]:
    """Of every overload, TorchScript's own among them."""
    return torch._C._jit_get_schemas_for_operator(name)


def qualified_name(func: Any) -> str | None:
    """Such as quantized::add, for an operator of `torch.ops`. None for any other function."""
    return getattr(getattr(func, "overloadpacket", func), "_qualified_op_name", None)


def has_kernel(overload: Any) -> bool:
    """False for TorchScript's overloads on numbers and lists."""
    return torch._C._dispatch_has_kernel(overload.name())


def has_function_modes() -> bool:
    """A default device is one. Asking this is far cheaper than asking for that device."""
    return torch._C._len_torch_function_stack() > 0


def is_recording() -> bool:
    """Whether a tracer or a dispatch mode, such as that of `make_fx`, is watching torch's operators."""
    if is_jit_tracing() or _is_included(_PRE_DISPATCH):
        return True
    return _dispatch_modes() > 0 and not torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)


def is_making_fx() -> bool:
    """Whether `make_fx` is tracing, alone or for `torch.export`."""
    if _is_included(_PRE_DISPATCH):
        return True
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


# Looked up once, since each call of a small model asks.
_PRE_DISPATCH, _is_included = torch._C.DispatchKey.PreDispatch, torch._C._dispatch_tls_is_dispatch_key_included
_dispatch_modes = torch._C._len_torch_dispatch_stack
has_autocast = torch._C._is_any_autocast_enabled
set_grad_enabled = torch._C._set_grad_enabled
is_jit_tracing = torch._C._is_tracing
is_transforming = torch._C._are_functorch_transforms_active  # as under `torch.vmap`


def outside_dynamo(reason: str) -> Callable[[Function], Function]:
    """As `torch.compiler.disable`, which would import dynamo. That takes a second."""

    def mark(function: Function) -> Function:
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))  # and all that it calls
        vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=reason)  # or a caller inlines it
        return function

    return mark


def without_dispatch_modes() -> AbstractContextManager[Any]:
    return torch._C._DisableTorchDispatch()


def below_autograd() -> AbstractContextManager[Any]:
    """Within, a dispatch mode sees `aten::linear` and its like whole, not decomposed."""
    return torch._C._AutoDispatchBelowAutograd()


def with_function_modes() -> AbstractContextManager[Any]:
    """Even if the caller has turned them off."""
    return torch._C._EnableTorchFunction()


def without_function_modes() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


@contextmanager
def without_any_modes() -> Iterator[None]:
    """Unlike in `untraced`, a subclass of `Tensor` keeps its `__torch_function__`."""
    with _disable_current_modes(), ExitStack() as popped:
        while has_function_modes():
            popped.enter_context(torch.overrides._pop_mode_temporarily())
        yield


def wrapper_tensor(cls: Any, shape: Sequence[int] = (0,), device: torch.device | None = None) -> Any:
    """An instance of a subclass of `Tensor` that has no memory."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=device)


without_subclasses = torch._C.DisableTorchFunctionSubclass


def torch_library() -> ctypes.CDLL:
    """It finds the C symbols of torch and of its OpenMP."""
    return ctypes.CDLL(torch._C.__file__)


# Kernels

int_mm = torch._int_mm
onednn_ops = torch.ops.onednn


def direct(overload: Any) -> Callable[..., Any]:
    """An overload's C++ entry point, which saves a Python frame on each call."""
    return overload.op


def quantized_tensor(integers: Tensor, scale: Any, zero_point: Any, axis: int | None) -> Tensor:
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(integers, scale.item(), zero_point.item())
    return torch._make_per_channel_quantized_tensor(integers, torch.tensor(scale), torch.tensor(zero_point), axis)


def empty_quantized(scale: float, zero_point: int, dtype: torch.dtype) -> Tensor:
    return torch._empty_affine_quantized(0, scale=scale, zero_point=zero_point, dtype=dtype)


# A module's own tables. Unlike the public iterators, they keep None, repeated entries and the order, and can be edited.

children_of, parameters_of, buffers_of = map(attrgetter, ("_modules", "_parameters", "_buffers"))
unsaved_buffers_of = attrgetter("_non_persistent_buffers_set")
COMPILED_MODULE = "_orig_mod"  # the child in which the result of `torch.compile` holds the original


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """By each hook's id: the pre-hooks, the hooks, and for each of these whether it takes keyword arguments."""
    return [
        getattr(module, f"_forward{kind}_hooks{detail}") for detail in ("", "_with_kwargs") for kind in ("_pre", "")
    ]


def apply_to_tensors(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """What `Module.to` calls, as the module's class defines it."""
    return type(module)._apply(module, *args, **kwargs)


# State dicts


def metadata_of(state_dict: Any, new: Any = None) -> Any:
    """The modules' versions, or None if it is a plain dict. `new` replaces them."""
    if new is not None:
        state_dict._metadata = new
    return getattr(state_dict, "_metadata", None)


def run_state_dict_pre_hooks(module: torch.nn.Module, prefix: str, keep_vars: bool) -> None:
    for hook in module._state_dict_pre_hooks.values():
        hook(module, prefix, keep_vars)


def run_state_dict_post_hooks(module: torch.nn.Module, destination: Any, prefix: str) -> None:
    metadata = getattr(destination, "_metadata", {}).get(prefix[:-1], {})
    for hook in module._state_dict_hooks.values():
        hook(module, destination, prefix, metadata)


def load_own_tensors(module: nn.Module, *arguments: Any) -> None:
    """The part of `load_state_dict` that leaves out the submodules."""
    module._load_from_state_dict(*arguments)


def pickled_as_quantized(stored: Tensor, dtype: torch.dtype, shape: tuple[int, ...], parameters: Any) -> Any:
    """What `__reduce_ex__` gives for a contiguous quantized tensor with these bytes."""
    storage = torch.storage.TypedStorage(wrap_storage=stored.clone().untyped_storage(), dtype=dtype, _internal=True)
    return torch._utils._rebuild_qtensor, (
        storage,
        0,
        shape,
        contiguous_strides(shape),
        parameters,
        False,
        OrderedDict(),
    )


def packed_state(packed: Any) -> Any:
    return packed.__getstate__()[0]


# torch.export. What takes long to import is imported when it is called.

assume = torch._check


@contextmanager
def untraced() -> Iterator[None]:
    """Within, tensors are real and torch.export records nothing."""
    with _disable_current_modes(), without_function_modes():
        yield


def scan(*args: Any) -> Any:
    from torch._higher_order_ops.scan import scan_op

    return scan_op(*args)


def quantized_decomposed() -> Any:
    """The namespace of PT2E's quantize and dequantize operators. Importing torch alone does not register them."""
    import torch.ao.quantization.fx._decomposed

    return torch.ops.quantized_decomposed


def symbolic_ones() -> AbstractContextManager[Any]:
    """Without this, torch takes an example's batch of 1 for a constant."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def is_data_dependent_error(error: BaseException) -> bool:
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return isinstance(error, GuardOnDataDependentSymNode)


to_copy = torch.ops.aten._to_copy.default  # a core ATen operator, despite its name


def is_always_decomposed(target: Any) -> bool:
    """Whether `run_decompositions` replaces it with any table, since it writes in place or may return its input."""
    from torch._export.utils import _check_valid_to_preserve, _is_cia_op

    if not isinstance(target, torch._ops.OpOverload):
        return False
    return target._schema.is_mutable or (_is_cia_op(target) and not _check_valid_to_preserve(target))


def is_metadata_assertion(target: Any) -> bool:
    return target is torch.ops.aten._assert_tensor_metadata.default


def formula_of(number: Any) -> Any:
    """A symbolic number, or a plain size, as a sympy expression."""
    import sympy

    return sympy.Integer(number) if isinstance(number, int) else number.node.expr


def hint_of(number: Any) -> Any:
    """A symbolic number's value in the example, without a guard. It is 0 if it depends on a tensor's values."""
    if isinstance(number, int):
        return number
    node = number.node
    return node.pytype((node.hint or 0) if node.expr.free_symbols else node.expr)


def guards_behind(shapes: Any) -> list[Any]:
    """All that was assumed of any size while these symbolic shapes were traced."""
    symbol = next((size for shape in shapes for size in shape if isinstance(size, torch.SymInt)), None)
    return [] if symbol is None else [symbol.node.shape_env.replace(each.expr) for each in symbol.node.shape_env.guards]


class Watcher(Protocol):
    def on_question(self, formula: Any, answer: Callable[[], Any]) -> Any: ...

    def on_assumption(self, formula: Any) -> None: ...


class SymbolicTensors:
    """Fake tensors whose sizes may be symbols. A watcher sees each use of a symbol's value, and may answer it."""

    def __init__(self) -> None:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        class WatchedShapeEnv(ShapeEnv):
            watcher: Watcher | None = None

            def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
                answer = partial(super().evaluate_sym_node, sym_node, *args, **kwargs)
                return self.watcher.on_question(sym_node.expr, answer) if self.watcher else answer()

            def guard_or_defer_runtime_assert(self, formula: Any, *args: Any, **kwargs: Any) -> bool:  # type: ignore[override]
                if self.watcher:
                    self.watcher.on_assumption(formula)
                return super().guard_or_defer_runtime_assert(formula, *args, **kwargs)

        self._shapes = WatchedShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._shapes, allow_non_fake_inputs=True, export=True)
        self.has_symbols = False

    def input(self, tensor: Tensor, name: str, axes: set[int]) -> Tensor:
        """A fake tensor with a symbol for the size of each of `axes`."""
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext

        self.has_symbols |= bool(axes)
        kinds = [DimDynamic.DYNAMIC if axis in axes else DimDynamic.STATIC for axis in range(tensor.ndim)]
        context: Any = StatelessSymbolicContext(dynamic_sizes=kinds)
        return self._mode.from_tensor(tensor, source=ConstantSource(name), symbolic_context=context)

    def unknown_integer(self) -> Any:
        return self._shapes.create_unbacked_symint()

    def constant(self, tensor: Tensor) -> Tensor:
        with untraced():
            return self._mode.from_tensor(tensor, static_shapes=True)

    @contextmanager
    def as_in_export(self) -> Iterator[None]:
        """Within, operators give fake tensors, and a model's code finds all that torch.export would set up for it."""
        from torch._dispatch.python import enable_python_dispatcher
        from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler, _override_builtin_ops
        from torch._export.utils import _compiling_state_context
        from torch.export._trace import _ignore_backend_decomps

        with (
            _compiling_state_context(),
            _ignore_backend_decomps(),
            _override_builtin_ops(),
            enable_python_dispatcher(),
            self._mode,
            _NonStrictTorchFunctionHandler(),
        ):
            yield

    @contextmanager
    def watched_by(self, watcher: Watcher) -> Iterator[None]:
        self._shapes.watcher = watcher
        try:
            yield
        finally:
            self._shapes.watcher = None

    def simplified(self, formula: Any) -> Any:
        """With one symbol in place of any others that have turned out to be equal to it."""
        return self._shapes.replace(formula)

    def guards(self) -> list[Any]:
        return [self.simplified(each.expr) for each in self._shapes.guards]


def cond_operator() -> Any:
    from torch._higher_order_ops.cond import cond_op

    return cond_op


def symbols_in(values: Any) -> set[Any]:
    """Of the sizes of tensors, and of numbers."""
    from torch.fx.experimental.symbolic_shapes import free_symbols

    kinds = Tensor | torch.SymInt | torch.SymFloat | torch.SymBool
    return set(free_symbols([leaf for leaf in tree_flatten(values)[0] if isinstance(leaf, kinds)]))


def is_tensor_assertion(func: Any) -> bool:
    """As a function mode sees it. It takes a tensor, and perhaps a message."""
    return func in (torch._assert, torch._assert_async, assertion_operator())


def evaluated(formula: Any, numbers: dict[Any, Any]) -> Any:
    """A sympy expression, with these plain or symbolic numbers for its symbols. Nothing is assumed of the result."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    class OnNumbers(PythonReferenceAnalysis):
        int_truediv = staticmethod(truediv)
        trunc_to_int = staticmethod(lambda x, dtype: math.trunc(x))

        @staticmethod
        def round_to_int(x: Any, dtype: Any) -> Any:
            """No format can hold the `round` of a size. A tie goes to the even side, as in Python."""
            up, down = math.floor(x + 0.5), math.ceil(x - 0.5)
            return up - (up - down) * (up % 2)

    return sympy_interp(OnNumbers, numbers, formula)


def assertion_operator() -> Any:
    return torch.ops.aten._assert_async.msg


def depends_on_values(number: Any) -> bool:
    """Whether it is a symbol that comes from a tensor's values, and not from sizes alone."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) and bool(free_unbacked_symbols(number))
