"""An exported model's signature: the arguments of a call, flattened to named tensors."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from qconvert.errors import BadInput
from qconvert.export.names import identifier
from qconvert.export.state.snapshot import Snapshot
from qconvert.export.state.values import Quantize, State
from qconvert.frontends.eager.generation import GeneratingMethod, generating_method
from qconvert.model.arrays import Array
from qconvert.runtime import CompiledModel
from qconvert.runtime.source import Call
from qconvert.script.values import map_leaves, named_leaves
from qconvert.tensors import QTensor, flat_arrays, is_tensor

Axis = tuple[str, int]  # an input's name, and one of its axes


@dataclass(frozen=True)
class Example:
    """One call of a model. Its tensors become inputs, and its other arguments become constants."""

    model: CompiledModel
    call: Call
    inputs: dict[str, Tensor]  # quantized arguments are dequantized; the state's tensors come last
    state: State = field(default_factory=State)
    ties: list[set[Axis]] = field(default_factory=list)  # the groups of `shared_axes`, if the method states them

    @classmethod
    def of(cls, model: CompiledModel, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Self:
        module, _, listed, given = model.prepare(method, args, kwargs)
        if generating := generating_method(module, method):
            return cls._of_generating(model, method, generating, generating.named(listed, given))
        parameters = list(model.parameters(method))
        named = {name: given[name] for name in parameters if name in given} | dict(given)
        names = [*parameters, *["input"] * len(listed)]
        inputs: dict[str, Tensor] = {}
        for parameter, value in (*zip(names, listed, strict=False), *named.items()):
            for name, leaf in named_leaves(parameter, value):
                if is_tensor(leaf):
                    plain = leaf.dequantize() if isinstance(leaf, QTensor) else leaf.detach()
                    inputs[unique_name(identifier(name), inputs)] = plain.clone(memory_format=torch.contiguous_format)
        return cls(model, Call(module, method, listed, named), inputs)

    @classmethod
    def _of_generating(
        cls, model: CompiledModel, method: str, generating: GeneratingMethod, given: dict[str, Tensor]
    ) -> Self:
        found = generating.inputs(given, lambda name: model.call(name, (), given))
        inputs = {name: x.detach().clone(memory_format=torch.contiguous_format) for name, x in found.items()}
        ties = [{(name, 0) for name in inputs}, *generating.tied_axes(inputs)]
        return cls(model, Call(generating.model, method, [], inputs), inputs, ties=ties)

    def named_results(self, result: Any) -> Iterator[tuple[str, Any]]:
        if generating_method(*self.call[:2]):
            return iter(result.items())
        return ((identifier(name), leaf) for name, leaf in named_leaves("output", result))

    @property
    def lengths(self) -> set[Axis]:
        """The axes that must be dynamic without being asked for."""
        return {(name, index) for group in self.ties for name, index in group if index}

    def size(self, axis: Axis) -> int:
        return self.inputs[axis[0]].shape[axis[1]]

    def with_state(self, state: State) -> Self:
        """The state's inputs are named after its attributes, and start with their present values."""
        names = [
            name
            for attribute, template in state.templates.items()
            for name, leaf in named_leaves(re.sub(r"\W+", "_", attribute).strip("_"), template)
            if leaf is not None
        ]
        inputs = dict(self.inputs)
        for name, tensor in zip([*names, "has_started"], state.read(self.model), strict=False):
            inputs[unique_name(identifier(name), inputs)] = tensor
        return replace(self, inputs=inputs, state=state)

    @property
    def own_inputs(self) -> list[Tensor]:
        return list(self.inputs.values())[: len(self.inputs) - len(self.state.first_values)]

    @property
    def state_inputs(self) -> list[str]:
        return list(self.inputs)[len(self.own_inputs) :]

    def snapshot(self) -> Snapshot:
        return Snapshot(self.model, self.call.method)

    def call_with(self, inputs: Sequence[Tensor], quantize: Quantize) -> Call:
        """Gives the model its state from `inputs`, and returns the call with the others in place of the example's.

        The tensors are copied, since a model may write to its arguments.
        """
        self.state.load(self.model, inputs[len(self.own_inputs) :], quantize)
        pending = iter(inputs)

        def fill(leaf: Any) -> Any:
            if isinstance(leaf, QTensor):
                return quantize(next(pending), leaf.qparams)
            return next(pending).clone() if isinstance(leaf, Tensor) else leaf

        return Call(*self.call[:2], *map_leaves(fill, self.call[2:]))

    def axis(self, name: str, index: int) -> Axis:
        """Validate an axis that the user named, and make its index non-negative."""
        if name not in self.inputs:
            raise BadInput(f"the model has no input {name}", f"It has {', '.join(self.inputs) or 'none'}.")
        rank = self.inputs[name].ndim
        if not -rank <= index < rank:
            raise BadInput(f"the input {name} has no axis {index}", f"Its shape is {tuple(self.inputs[name].shape)}.")
        return name, index % rank


def flat_inputs(model: CompiledModel, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Array]:
    """A model's arguments, as the arrays that its exports take."""
    return flat_arrays(Example.of(model, method, args, kwargs).inputs)


def unique_name(name: str, taken: Container[str]) -> str:
    found, count = name, 0
    while found in taken:
        count += 1
        found = f"{name}_{count}"
    return found
