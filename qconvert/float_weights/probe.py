"""What the float class's code shows: the order of its layers, and which of them feeds each batch norm."""

import warnings
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.fx import Node

from qconvert.errors import QconvertError, Unsupported
from qconvert.formats.inputs import seeded_inputs
from qconvert.frontends.eager.architecture import call_float_class, float_arguments, parameters_of
from qconvert.frontends.eager.fx.patterns import BATCH_NORMS, WEIGHTED
from qconvert.frontends.eager.fx.tracing import for_evaluation, traced
from qconvert.frontends.eager.rules import CPU
from qconvert.messages import quietly
from qconvert.shapes.first_layer import ShapeAndDtype, convolution_inputs
from qconvert.torch_compat import children_of

NORMS: tuple[Any, ...] = tuple(BATCH_NORMS)
FOLDING_LAYERS: tuple[Any, ...] = tuple(WEIGHTED)


class Probe:
    """Calls a copy of the class once, on the example or on the first made-up input that it takes."""

    def __init__(self, architecture: nn.Module, example: dict[str, Any]) -> None:
        self.architecture = architecture
        self.called: list[str] = []  # the modules' names, in the order of their first calls
        self.shapes: list[ShapeAndDtype] = []  # the shapes to try for a made-up input. The class takes the first.
        self._feeders: dict[str, set[str | None]] = {}
        if example:
            self._watch(example)
            return
        shapes = _likely_shapes(architecture)
        for index, shape in enumerate(shapes):
            with suppress(QconvertError):
                self._watch(seeded_inputs([shape]))
                self.shapes = shapes[index:]
                return

    def feeders(self, norms: list[str]) -> dict[str, set[str | None]]:
        """The layers whose output goes straight into each batch norm, and None for any other input.

        A batch norm is left out if neither the call nor the code shows its input.
        """
        found = dict(self._feeders)
        for name, module in self.architecture.named_modules():
            if any(norm not in found and norm.startswith(f"{name}." if name else "") for norm in norms):
                found = _feeders_in_code(module, f"{name}." if name else "") | found
        return found

    def _watch(self, values: dict[str, Any]) -> None:
        model, called = _runnable(self.architecture), dict[str, None]()
        feeders: dict[str, set[str | None]] = {}
        outputs: dict[int, tuple[ref[Tensor], str]] = {}

        def watch(name: str, module: nn.Module, args: Any, output: Any) -> None:
            called[name] = None
            if isinstance(module, NORMS) and args:
                tensor, layer = outputs.get(id(args[0]), (None, None))
                feeders.setdefault(name, set()).add(layer if tensor and tensor() is args[0] else None)
            elif isinstance(output, Tensor) and isinstance(module, FOLDING_LAYERS):
                outputs[id(output)] = ref(output), name
            elif getattr(module, "inplace", False) and not isinstance(module, nn.Dropout):
                outputs.pop(id(output), None)  # the tensor no longer holds the layer's output

        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # a ScriptModule takes no hooks
                module.register_forward_hook(partial(watch, name))
        call_on(model, values)
        self.called, self._feeders = list(called), feeders


def call_on(model: nn.Module, values: dict[str, Any]) -> Any:
    with quietly():
        return call_float_class(model.float(), "forward", *float_arguments(values, parameters_of(model.forward), CPU))


def _runnable(architecture: nn.Module) -> nn.Module:
    """A copy that can run. Its values do not matter, so a tensor on the meta device becomes zeros."""
    model = for_evaluation(architecture)
    for module in model.modules():
        for key, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if tensor.is_meta:
                zeros = torch.zeros_like(tensor, device=CPU)
                setattr(module, key, nn.Parameter(zeros, False) if isinstance(tensor, nn.Parameter) else zeros)
    return model


def _likely_shapes(architecture: nn.Module) -> list[ShapeAndDtype]:
    """Guesses the input's shape from the first layer that the class defines."""
    module: Any
    for module in architecture.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            return [((2, 8), "int64")]
        if isinstance(module, nn.Linear | nn.RNNBase | nn.RNNCellBase):
            width = module.in_features if isinstance(module, nn.Linear) else module.input_size
            return [((*batch, width), "float32") for batch in ((4,), (4, 4), (1,))]
        if isinstance(module, FOLDING_LAYERS):
            channels, rank = module.in_channels, len(module.kernel_size)
            return [*convolution_inputs(2, channels, rank), *convolution_inputs(1, channels, rank)]
    return []


def _feeders_in_code(module: nn.Module, prefix: str) -> dict[str, set[str | None]]:
    """Finds the feeders by tracing one module with torch.fx. If that fails, a Sequential still shows its order."""
    found: dict[str, set[str | None]] = {}
    try:
        with warnings.catch_warnings(action="ignore"):
            graph = traced(for_evaluation(module))
    except Unsupported:
        row = children_of(module).items() if type(module).forward is nn.Sequential.forward else ()
        for (first, layer), (second, norm) in pairwise(row):
            if isinstance(layer, FOLDING_LAYERS) and isinstance(norm, NORMS):
                found[prefix + second] = {prefix + first}
        return found

    def called(node: Any) -> nn.Module | None:
        return module.get_submodule(str(node.target)) if isinstance(node, Node) and node.op == "call_module" else None

    for node in graph.nodes:
        if isinstance(called(node), NORMS) and node.all_input_nodes:
            source = node.all_input_nodes[0]
            while isinstance(called(source), nn.Identity | nn.Dropout):
                source = source.all_input_nodes[0]
            if source.op != "placeholder" or not prefix:  # a part's input comes from outside it
                is_layer = isinstance(called(source), FOLDING_LAYERS)
                found.setdefault(prefix + node.target, set()).add(prefix + source.target if is_layer else None)
    return found
