"""Gives a pickled GraphModule the program that its own code describes.

A converted graph keeps its flat attributes, so that it still serves as a state dict, and its program reads them by
their keys. A graph that only simulates quantization is folded, and loses its float weights.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from qconvert.errors import BadFile, Unsupported
from qconvert.folding import fx
from qconvert.folding.fold import fold
from qconvert.folding.fx.calls import translating
from qconvert.folding.graphs import ModelGraphs
from qconvert.folding.quantizers import MOVING_AVERAGE
from qconvert.folding.writer import as_model
from qconvert.formats.checkpoint.pickled_module import CONVOLUTION_FIELDS, PICKLED_MODULE, module_state
from qconvert.formats.containers.decoder import Decoder
from qconvert.formats.containers.records import FX_BUILDERS, Record, mapping
from qconvert.model import Model, QuantizedArray
from qconvert.model.packing import packed_class
from qconvert.model.tree import FOLDED, join
from qconvert.script.values import Instance

TRAINING = "training"  # the one attribute that a program adds to the flat ones


def with_own_program(model: Model, saved: Any, decoder: Decoder) -> Model:
    """Adds a program to `model`, which was flattened from `saved`. If translating fails, sets `model.obstacle`."""
    if not (isinstance(saved, Record) and saved.name in FX_BUILDERS):
        return model
    graphs = ModelGraphs()
    for key, value in model.root.attributes.items():
        graphs.name(value, key)
    try:
        fx.translate(_Saved("", saved, model, decoder, graphs), graphs)
        with translating("a quantizer"):
            folded = None if model.layers else _folded(model, graphs)
        return folded or _beside_weights(model, graphs)
    except (BadFile, Unsupported) as error:
        model.obstacle = error.cause
        return model


def without_own_program(model: Model) -> Model:
    """Removes a converted graph's program, leaving its weights. Any other model is returned unchanged."""
    if model.program is None or model.origin.form != PICKLED_MODULE or FOLDED in model.origin.upgrades:
        return model
    attributes = {key: value for key, value in model.root.attributes.items() if key != TRAINING}
    return replace(model, root=Instance("", attributes), program=None)


def _folded(model: Model, graphs: ModelGraphs) -> Model | None:
    graphs = ModelGraphs(dict(graphs.methods), dict(graphs.names))
    if not (count := fold(graphs)):
        return None
    return as_model(graphs, replace(model.origin, upgrades=model.origin.upgrades | {FOLDED: count}, unsaved=[]))


def _beside_weights(model: Model, graphs: ModelGraphs) -> Model:
    flat = model.root.attributes
    if any(node.op == MOVING_AVERAGE for node in graphs.nodes):
        raise fx.Untranslatable("it has fake quantization that cannot be folded into its layers")
    read = {id(each) for node in graphs.nodes for each in node.operands}
    for key, value in flat.items():
        if id(value) not in read or graphs.path_of(value) != key:  # the writer declares the others
            if not (packed_class(value) or isinstance(value, np.ndarray | QuantizedArray)):
                raise fx.Untranslatable(f"its attribute {key} is neither a tensor nor a layer")
            graphs.attributes[key] = value, packed_class(value) or "Tensor"
    written = as_model(graphs, model.origin)
    if others := sorted(written.root.attributes.keys() ^ {*flat, TRAINING}):
        raise fx.Untranslatable(f"it reads {others[0]}, which is neither a parameter nor a buffer")
    return replace(model, root=Instance(written.root.class_name, flat | {TRAINING: False}), program=written.program)


class _Saved(fx.Module):
    """Wraps a module's record. Only what the code reads is decoded, since the rest may be objects of any class."""

    def __init__(self, path: str, record: Record, model: Model, decoder: Decoder, graphs: ModelGraphs) -> None:
        self.path, self.class_name, self._record = path, record.name, record
        self._flat, self._decoder, self._graphs, self._model = model.root.attributes, decoder, graphs, model
        state = module_state(record)
        self._state = state if isinstance(state, dict) else dict(zip(CONVOLUTION_FIELDS, state or (), strict=False))

    def __getitem__(self, name: str) -> Any:
        tables = (self._state, *map(self._table, ("_parameters", "_buffers", "_modules")))
        if (table := next((each for each in tables if name in each), None)) is None:
            raise KeyError(name)
        value, path = table[name], join(self.path, name)
        if name.endswith("_hooks") or name == "forward":
            return bool(value if mapping(value) is None else mapping(value))
        if module_state(value) is not None:
            return _Saved(path, value, self._model, self._decoder, self._graphs)
        decoded = self._decoder.decode(value, path)
        return self._graphs.name(decoded, path) if isinstance(decoded, np.ndarray | QuantizedArray) else decoded

    def _table(self, name: str) -> dict[Any, Any]:
        return mapping(self._state.get(name)) or {}

    def packed(self, key: str) -> Any:
        return self._flat[join(self.path, key)]

    def children(self) -> list[fx.Module]:
        return [self[name] for name in self._table("_modules")]

    def source(self) -> str | None:
        if self.class_name not in FX_BUILDERS:
            return None
        parts = [*self._record.args[1:2], self._state.get("_code") or self._state.get("code")]  # torch 1.8 has `code`
        if not all(isinstance(part, str) for part in parts):
            raise fx.Untranslatable("its code is missing")
        return "\n".join(map(str, parts))
