"""Sends every operator that a model's code calls to the recorder, and tells it whose code is running."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from qconvert.errors import BadInput
from qconvert.export import operators
from qconvert.export.capture import detection
from qconvert.export.capture.recorder import PathRecorder
from qconvert.export.input_checks import FAILED
from qconvert.export.packed_sequences import PACK, PAD, pack, pad
from qconvert.frontends.eager.scope import CURRENT
from qconvert.model.catalog import TORCHVISION
from qconvert.runtime.aten import aten_operator
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.failures import TORCH_ERRORS
from qconvert.runtime.operators.prim_ops import NUMBER_CASTS
from qconvert.runtime.registry import OPERATORS, Operator
from qconvert.tensors import storage_of
from qconvert.torch_compat import DispatchMode, below_autograd, is_fake, is_tensor_assertion, qualified_name, schema_of

# A view may fail in the file, whose tensors can have other strides. And `lift_fresh` would share a constant's memory.
RECORDED_AS = {"aten::view": "aten::reshape", "aten::view_as": "aten::reshape_as", "aten::lift_fresh": "aten::clone"}


@contextmanager
def recording(recorder: PathRecorder) -> Iterator[None]:
    """Below autograd, an operator such as `aten::linear` is recorded whole."""
    with recorder.symbolic.watched_by(recorder), _TorchFunctions(recorder), _AtenOperators(recorder), below_autograd():
        yield


class CapturingDispatcher(Dispatcher):
    builder: PathRecorder

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name == "aten::_shape_as_tensor":  # so that fixed sizes are constants
            return super().call("aten::tensor", list(args[0].shape), dtype=torch.int64)
        if name in NUMBER_CASTS:  # as in `if bool(size > 3)`, which is the model's own branch
            return super().call(name, *args, **kwargs)
        with self.builder.in_operator():
            return super().call(name, *args, **kwargs)

    def apply(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator.name in (PACK, PAD):  # `_TorchFunctions` replaces these with other operators
            return operator.function(*args, **kwargs)
        if operator.name in detection.OPERATORS:
            self.builder.layer = self.layer
            return detection.OPERATORS[operator.name](self, *args, **kwargs)
        return super().apply(operator, args, kwargs)


class _TorchFunctions(TorchFunctionMode):
    def __init__(self, recorder: PathRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = self._recorder
        # Dynamo traces the functions that `torch.cond` and its like are given, and this method with them.
        if torch.compiler.is_dynamo_compiling() or recorder.is_in_node:
            return func(*args, **kwargs or {})
        if recorder.may_branch and is_tensor_assertion(func) and args and is_fake(args[0]):  # ONNX would drop it
            if not args[0].item():
                raise BadInput(": ".join([FAILED, *args[1:]]))
            return None
        if (qualified := qualified_name(func)) in TORCHVISION and (scope := CURRENT.get()):
            scope.ops.layer = scope.layer
            return scope.ops.call(qualified, *args, **kwargs or {})
        name = f"aten::{getattr(func, '__name__', '').partition('.')[0]}"
        with recorder.in_operator():
            if name == PACK:
                data, packing = pack(*args)
                recorder.packings[storage_of(packing.batch_sizes)] = packing
                return data, packing.batch_sizes
            if name == PAD and storage_of(args[1]) in recorder.packings:
                return pad(recorder.packings[storage_of(args[1])], args[0], *args[2:])
            return func(*args, **kwargs or {})


class _AtenOperators(DispatchMode):
    """Records the operators that do not come through the dispatcher, such as those of a float class's own code."""

    def __init__(self, recorder: PathRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Lets dynamo run, so that `torch.cond` and its like arrive with every tensor that they use as an operand."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._recorder.is_in_node or func.namespace == "prim":
            return func(*args, **kwargs or {})
        scope = CURRENT.get()
        try:
            return self._record(func, args, kwargs or {}, scope.layer if scope else self._recorder.layer)
        except Exception as error:
            if scope and not isinstance(error, TORCH_ERRORS):
                scope.runtime_error = error  # so that it is not blamed on the user's code
            raise

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any], layer: str) -> Any:
        recorder, name = self._recorder, func.name()
        if name in ("aten::item", "aten::_local_scalar_dense", "aten::is_nonzero"):
            number = recorder.add(OPERATORS["item"], {"x": args[0]}, layer)
            return bool(number) if name == "aten::is_nonzero" else number
        if func.namespace != "aten":
            writes = ("args", "kwargs") if getattr(schema_of(func), "is_mutable", False) else ()
            call = replace(operators.call, writes=writes)
            return recorder.add(call, {"function": func, "args": args, "kwargs": kwargs}, layer)
        operator = aten_operator(RECORDED_AS.get(name, name))
        return recorder.add(operator, operator.named(args, kwargs), layer)
