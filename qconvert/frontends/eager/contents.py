"""Remembers what the file held, so that a loaded float class can be saved again."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from qconvert.errors import Unsupported, about
from qconvert.frontends.eager.calls import Setup
from qconvert.frontends.eager.quantized_modules import QuantizedModule
from qconvert.model import Model
from qconvert.model.tree import join
from qconvert.script.values import Instance, map_leaves
from qconvert.tensors import to_saved
from qconvert.torch_compat import buffers_of, parameters_of

CONTENTS = "_qconvert_contents"  # the attribute in which the loaded module keeps its `Contents`


class Contents:
    """The file's entries. For a float tensor it keeps no copy, but notes which module holds it."""

    def __init__(self, model: Model, root: nn.Module, prefixes: list[tuple[nn.Module, str]], setup: Setup) -> None:
        """`prefixes` has every module with each name that it has in the file."""
        self.setup, self._prefixes, self._modules = setup, prefixes, list(root.named_modules(remove_duplicate=False))
        values = model.root.attributes
        self._holders = {
            join(name, attribute): (module, attribute)
            for module, name in prefixes
            for attribute, tensor in (parameters_of(module) | buffers_of(module)).items()
            if tensor is not None and isinstance(values.get(join(name, attribute)), np.ndarray)
        }
        rest = {key: None if key in self._holders else value for key, value in values.items()}
        self._model = replace(model, root=Instance("", rest))

    def as_model(self, root: nn.Module) -> Model:
        if list(root.named_modules(remove_duplicate=False))[1:] != self._modules[1:]:
            with about(file=self._model.path):
                remedy = "Save its state_dict() with torch.save, and run `qconvert pack` on that."
                raise Unsupported("a submodule has been added or replaced since the model was loaded", remedy)
        values = self._model.root.attributes | {key: to_saved(getattr(*at)) for key, at in self._holders.items()}
        for module, name in self._prefixes:
            values |= {key: now for key, now in _other_values(module, name, values).items() if key in values}
        return replace(self._model, root=Instance("", values))


def _other_values(module: nn.Module, name: str, saved: dict[str, Any]) -> dict[str, Any]:
    """The present values of what a caller may change besides parameters and buffers: extra state and output qparams."""
    if type(module).get_extra_state is not nn.Module.get_extra_state:
        return {join(name, "_extra_state"): map_leaves(to_saved, module.get_extra_state())}
    if not (isinstance(module, QuantizedModule) and module.output):
        return {}
    now = zip((join(name, "scale"), join(name, "zero_point")), module.output, strict=True)
    return {
        key: np.full(np.shape(saved[key]), x) for key, x in now if key in saved and np.any(np.array(x) != saved[key])
    }
