"""A state dict in a copy of its float architecture, whose own Python code runs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from qconvert.errors import BadInput, QconvertError, Unsupported
from qconvert.formats.checkpoint.pickled_graph import without_own_program
from qconvert.formats.inputs import Parameters
from qconvert.frontends.eager.architecture import parameters_of
from qconvert.frontends.eager.calls import Setup, for_user
from qconvert.frontends.eager.capture import float_operators_sent_to
from qconvert.frontends.eager.contents import CONTENTS, Contents
from qconvert.frontends.eager.entries import Entries
from qconvert.frontends.eager.fitting import fitted
from qconvert.frontends.eager.fx import assemble_with_graphs
from qconvert.frontends.eager.fx.module import ConvertedGraph
from qconvert.frontends.eager.generation import GeneratingMethod, generating_method
from qconvert.frontends.eager.loaded import make_loaded
from qconvert.frontends.eager.quantized_modules import dequantize_inputs, is_static
from qconvert.frontends.eager.saved_entries import keep_entries
from qconvert.frontends.eager.scope import Scope
from qconvert.frontends.eager.stand_ins import as_floats
from qconvert.frontends.eager.tensor_subclass import QTensorSubclass
from qconvert.model import Layer, Model, RecurrentCell
from qconvert.model.tree import layer_name
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.failures import bad_arguments
from qconvert.runtime.source import Call, ModelSource
from qconvert.script.values import Instance
from qconvert.tensors import map_tree, to_runtime

READING_DTYPES = (nn.RNN, nn.LSTM, nn.GRU, nn.RNNCell, nn.LSTMCell, nn.GRUCell, nn.MultiheadAttention)


class EagerSource(ModelSource):
    """Python code may behave differently each time, so it runs at every call and no graph replaces it."""

    can_be_replayed = False

    def __init__(self, architecture: nn.Module) -> None:
        self.root = architecture

    def open(self, model: Model) -> Model:
        model = without_own_program(model)
        if model.program is not None:
            raise Unsupported("it holds its own program, and takes no architecture", "Leave out --model or model=.")
        if not isinstance(self.root, nn.Module) or isinstance(self.root, torch.jit.ScriptModule):
            given = (
                f"the class {self.root.__name__}" if isinstance(self.root, type) else f"a {type(self.root).__name__}"
            )
            raise BadInput(f"the architecture is {given}", "Give a plain module, as in model=MyNet().")
        model = fitted(model, self.root)
        entries = Entries(model)
        self.root, names, prefixes = assemble_with_graphs(self.root, entries)
        keep_entries(self.root, entries)
        self.setup = Setup(model.path, any(map(_quantizes_itself, names)))
        make_loaded(names, self.setup)
        if any(map(is_static, names)):
            for module in (each for each in names if type(each) in READING_DTYPES):
                module.register_forward_pre_hook(dequantize_inputs)
        # A submodule is found by its path or by its name in the file. These differ if one side has a DataParallel.
        self._submodules = dict(self.root.named_modules(remove_duplicate=False))
        self._submodules |= {name: module for module, name in names.items() if name}
        model = replace(model, root=Instance("", entries.values))  # now its convolutions have their geometry
        vars(self.root)[CONTENTS] = Contents(model, self.root, prefixes, self.setup)
        self.named = [
            (each, layer_name(path)) for path, each in model.walk() if isinstance(each, Layer | RecurrentCell)
        ]
        return model

    def submodules(self) -> dict[str, nn.Module]:
        return dict(self._submodules)

    def methods(self, module: nn.Module) -> list[str]:
        return [] if getattr(module.forward, "__func__", None) is nn.Module.forward else ["forward"]

    def move_to(self, device: torch.device) -> None:
        self.setup.device = device
        self._submodules[""].to(device)

    def parameters(self, module: nn.Module, method: str) -> Parameters:
        function = _function(module, method)
        if isinstance(function, ConvertedGraph):
            return function.declared_parameters
        if isinstance(function, GeneratingMethod):
            return function.parameters
        return parameters_of(function.forward if isinstance(function, nn.Module) else function)

    def arguments(self, call: Call) -> Call:
        def on_device(value: Any) -> Any:
            if isinstance(value, PackedSequence):
                return value.to(self.setup.device)  # type: ignore[arg-type]
            return to_runtime(_unwrapped(value), self.setup.device)

        return Call(*call[:2], *map_tree(on_device, (list(call.args), dict(call.kwargs))))

    def run(self, ops: Dispatcher, call: Call) -> Any:
        function, scope = _function(call.module, call.method), Scope(ops, owner=self.setup)
        args, kwargs = map_tree(partial(for_user, scope), (call.args, call.kwargs))  # a tool may run the call again
        try:
            return map_tree(_unwrapped, self.setup.run(scope, function, args, kwargs))
        except Exception as error:
            if isinstance(error, QconvertError | MemoryError) or error is scope.runtime_error:
                raise
            raise bad_arguments(f"the model's {call.method}", scope.layer, call[2:], error) from error

    def capture(self, ops: Dispatcher, call: Call) -> Any:
        with float_operators_sent_to(ops):
            return self.run(ops, call)


def _function(module: nn.Module, method: str) -> Callable[..., Any]:
    """A forward is called through its module, so that its hooks run."""
    found = module if method == "forward" else generating_method(module, method) or getattr(module, method, None)
    if not callable(found):
        raise BadInput(f"the model has no method {method}", "Name a method of the architecture.")
    return found


def _unwrapped(value: Any) -> Any:
    return value.value if isinstance(value, QTensorSubclass) else as_floats(value)


def _quantizes_itself(module: nn.Module) -> bool:
    is_quantizable = any(".quantizable." in cls.__module__ for cls in type(module).__mro__)
    return is_quantizable or isinstance(module, torch.fx.GraphModule)
