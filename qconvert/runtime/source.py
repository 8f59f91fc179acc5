"""What a frontend gives the runtime: a model's code and attributes, which it can run on example arguments."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from qconvert.errors import BadInput
from qconvert.formats.inputs import Parameters
from qconvert.model import Model
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.submodules import missing_submodule, outermost


class Call(NamedTuple):
    module: Any  # the root, or one of its submodules
    method: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class ModelSource(ABC):
    root: Any  # the module that is called: the whole model, or the submodule that `select` chose
    root_name = ""
    named: list[tuple[Any, str]]  # each packed layer with its name, and each module that the dispatcher must name
    can_be_replayed: bool  # whether a graph may run in place of the code. If so, the code runs under a lock.
    hooked: tuple[torch.nn.Module, ...] = ()  # the modules that have a caller's hooks. No plan runs with any.

    @abstractmethod
    def open(self, model: Model) -> Model:
        """Load the model's contents. Returns the model with any layer settings that only the source knows."""

    def select(self, name: str) -> None:
        """Make this submodule the root, or with an empty name the whole model. Layers keep their names."""
        if not self.root_name:
            self._modules = self.submodules() | {"": self.root}
        if name not in self._modules:
            raise missing_submodule(name, name, self._modules)
        self.root, self.root_name = self._modules[name], name

    @abstractmethod
    def submodules(self) -> dict[str, Any]:
        """All submodules by their dotted names, each parent before its children."""

    @abstractmethod
    def methods(self, module: Any) -> list[str]:
        """The names of the module's methods that are worth suggesting to a user."""

    def require_forward(self) -> None:
        """Raises if the selected submodule has no `forward`."""
        if not self.root_name or "forward" in (methods := self.methods(self.root)):
            return
        callable_ones = [name for name, module in self._modules.items() if "forward" in self.methods(module)]
        if methods:
            remedy = f"Choose one of its methods with --method: {', '.join(methods)}."
        elif inside := outermost(callable_ones, self.root_name):
            remedy = f"Choose one within it: {inside}."
        else:
            remedy = "Its code was inlined or never saved. Choose one that holds it, or leave out --module."
        raise BadInput(f"the submodule {self.root_name} has no forward", remedy)

    @abstractmethod
    def move_to(self, device: torch.device) -> None: ...

    @abstractmethod
    def parameters(self, module: Any, method: str) -> Parameters: ...

    @abstractmethod
    def arguments(self, call: Call) -> Call:
        """The call, with its arrays and tensors converted to the runtime's types and moved to the device."""

    @abstractmethod
    def run(self, ops: Dispatcher, call: Call) -> Any:
        """Run the code, and send at least its quantized operators to `ops`."""

    def capture(self, ops: Dispatcher, call: Call) -> Any:
        """Like `run`, but sends every operator. Tells `ops.builder` if the graph cannot replace the code."""
        return self.run(ops, call)

    def track(self, ops: Dispatcher, call: Call) -> Any:
        """Like `run`, with sizes and other numbers tracked by `ops.builder`. Needed only if `can_be_replayed`."""
        raise NotImplementedError

    def get_state(self) -> list[Any]:
        """The attributes that can change between calls. A graph takes them as inputs, and returns their new values."""
        return []

    def set_state(self, values: list[Any]) -> None: ...  # noqa: B027
