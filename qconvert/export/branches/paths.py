"""Traces each path that a model's code can take through its branches on a tensor's values.

The model is run once for each path, into one flat graph, and `select` joins the results. `conds.py` then moves what
only one side needs into that side of a `torch.cond`.
"""

import dis
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qconvert.errors import BadInput, Unsupported, summary
from qconvert.export.branches.input_checks import FAILED, checked
from qconvert.export.state.values import ANOTHER_PART
from qconvert.torch_compat import deciding_unknowns, is_fake, is_known_equal, is_tensor_assertion

MOST_PATHS, MOST_BRANCHES_ON_A_PATH = 64, 16
NOT_THE_MODEL = ("torch", "sympy", "qconvert")
Outputs = dict[str, Tensor]

_library = torch.library.Library("qconvert", "FRAGMENT")
_library.define("select(Tensor condition, Tensor[] if_true, Tensor[] if_false) -> Tensor[]")
SELECT = torch.ops.qconvert.select.default


def _select(condition: Tensor, if_true: list[Tensor], if_false: list[Tensor]) -> list[Tensor]:
    new_size = torch.library.get_ctx().new_dynamic_size
    return [
        one.new_empty([a if is_known_equal(a, b) else new_size() for a, b in zip(one.shape, other.shape, strict=True)])
        for one, other in zip(if_true, if_false, strict=True)
    ]


torch.library.register_fake("qconvert::select", _select, lib=_library)


class _FailedAssertion(BadInput):
    """Stands for the error of one of torch's assertions on a tensor."""


class Paths(TorchFunctionMode):
    """`run` calls the model and returns its outputs by name. `layer` gives the name of the layer that is running."""

    def __init__(self, run: Callable[[], dict[str, Tensor]], layer: Callable[[], str], may_branch: bool) -> None:
        super().__init__()
        self._run, self._layer, self._may_branch = run, layer, may_branch
        self.count = 0
        self.raising = 0  # how many of the paths end in an error that the model raises
        self._planned: list[bool] = []
        self._taken: dict[Any, tuple[Tensor, bool, str]] = {}  # for each condition on this path: it, its value, a layer

    @property
    def has_branched(self) -> bool:
        """On the path that is being traced."""
        return bool(self._taken)

    def trace(self) -> dict[str, Tensor]:
        with self, deciding_unknowns(self._decide):
            outputs = self._all_from([])
        if isinstance(outputs, str):
            raise Unsupported("it raises an error on every path through its branches", ANOTHER_PART)
        return outputs

    def _all_from(self, start: list[bool]) -> Outputs | str:
        """The joined outputs of the paths that start with these decisions, or the model's error if all end in one."""
        self.count += 1
        if self.count > MOST_PATHS:
            raise self._refusal(f"has more than {MOST_PATHS} paths through its branches on the values in a tensor")
        self._planned, self._taken = start, {}
        outputs: Outputs | str
        try:
            outputs = self._run()
        except BadInput as error:
            if not (self._taken and _is_raised_by_model(error)):
                raise
            self.raising, outputs = self.raising + 1, _message_of(error)
        taken = list(self._taken.values())
        for depth in reversed(range(len(start), len(taken))):
            condition, _, layer = taken[depth]
            others = self._all_from([*(value for _, value, _ in taken[:depth]), False])
            outputs = _joined(condition, outputs, others, layer)
        return outputs

    def _decide(self, condition: Any, formula: Any) -> bool:
        if formula not in self._taken:
            if not self._may_branch:
                raise Unsupported(
                    "it branches on the values in a tensor, which this format cannot hold",
                    "Export to ONNX or .pt2, or export a part without the branch, with --module or --method.",
                    layer=self._layer() or None,
                )
            if (depth := len(self._taken)) == MOST_BRANCHES_ON_A_PATH:
                raise self._refusal(f"loops on the values in a tensor, or branches on them more than {depth} times")
            value = self._planned[depth] if depth < len(self._planned) else True
            self._taken[formula] = torch.scalar_tensor(condition, dtype=torch.bool), value, self._layer()
        return self._taken[formula][1]

    def _refusal(self, cause: str) -> Unsupported:
        return Unsupported(f"it {cause}", ANOTHER_PART, layer=self._layer() or None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """`if tensor:` asks C++ for the value, which cannot be intercepted. So ask for it through `item`."""
        if func in (Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero) and is_fake(args[0]):
            return bool(args[0].item())
        if self._may_branch and is_tensor_assertion(func) and args and is_fake(args[0]):  # ONNX would drop it
            if not args[0].item():
                raise _FailedAssertion(": ".join([FAILED, *args[1:]]))
            return None
        return func(*args, **kwargs or {})


def _joined(condition: Tensor, if_true: Outputs | str, if_false: Outputs | str, layer: str) -> Outputs | str:
    if isinstance(if_false, str):
        return if_true if isinstance(if_true, str) else checked(if_true, condition, if_false)
    if isinstance(if_true, str):
        return checked(if_false, condition.logical_not(), if_true)
    kinds = [[(name, x.dtype, x.ndim) for name, x in side.items()] for side in (if_true, if_false)]
    if kinds[0] != kinds[1]:
        cause = "it branches on the values in a tensor, and the two sides give outputs of another number, type or rank"
        raise Unsupported(cause, ANOTHER_PART, layer=layer or None)
    return dict(zip(if_true, SELECT(condition, list(if_true.values()), list(if_false.values())), strict=True))


def _message_of(error: BadInput) -> str:
    if error.__cause__ is None or isinstance(error.__cause__, BadInput):
        return error.cause
    return f"{FAILED}: {summary(error.__cause__)}"


def _is_raised_by_model(error: BaseException) -> bool:
    """By a `raise` or an `assert` in its own code, and not by an operator that tracing cannot handle."""
    while error.__cause__:
        error = error.__cause__
    if isinstance(error, _FailedAssertion):
        return True
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if frame.f_globals["__name__"] == "qconvert.script.builtins":
        return isinstance(error, BadInput)
    is_users = frame.f_globals["__name__"].partition(".")[0] not in NOT_THE_MODEL
    return is_users and frame.f_code.co_code[frame.f_lasti] == dis.opmap["RAISE_VARARGS"]
