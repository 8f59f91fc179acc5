"""Gives a pickled module the program that it describes: a GraphModule by its code, any other by its classes.

A converted model keeps its flat attributes, so that it still serves as a state dict, and its program reads them by
their keys. A graph that only simulates quantization is folded, and loses its float weights.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from qconvert.errors import BadFile, OverLimit, Unsupported
from qconvert.folding import fx
from qconvert.folding.fold import fold
from qconvert.folding.fx.calls import translating
from qconvert.folding.fx.quantized_modules import STATIC
from qconvert.folding.graphs import ModelGraphs
from qconvert.folding.quantizers import FAKE_QUANTIZE, MOVING_AVERAGE
from qconvert.folding.writer import as_model
from qconvert.formats.checkpoint.pickled_module import CONVOLUTION_FIELDS, PICKLED_MODULE, is_wrapped, module_state
from qconvert.formats.checkpoint.prepared import OUTPUT_DTYPE
from qconvert.formats.containers.decoder import Decoder
from qconvert.formats.containers.records import FX_BUILDERS, Global, Record, mapping
from qconvert.model import FloatInputLinear, Model, QuantizedArray
from qconvert.model.packing import packed_class
from qconvert.model.tree import FOLDED, join
from qconvert.script.values import DTYPE_NAMES, Instance

TRAINING = "training"  # the one attribute that a program adds to the flat ones
HOOKS = ("_forward_pre_hooks", "_forward_hooks")
OBSERVER_HOOK = re.compile(r"torch\.(ao\.)?quantization\.quantize\._observer_forward_(pre_)?hook")
OBSERVER = re.compile(r"torch\.(ao\.)?quantization\.observer\.\w+")
QUANTIZED = "torch.ao.nn.quantized.modules."
CONVERTED_NAMES = {"QuantStub": "Quantize", "DeQuantStub": "DeQuantize", "LinearBn1d": "Linear"}


def with_own_program(model: Model, saved: Any, decoder: Decoder) -> Model:
    """Adds a program to `model`, which was flattened from `saved`. If translating fails, sets `model.obstacle`."""
    if module_state(saved) is None or model.lacks:
        return model
    graphs, is_graph = ModelGraphs(), saved.name in FX_BUILDERS
    for key, value in model.root.attributes.items():
        graphs.name(value, key)
    try:
        if name := next(
            (key or "it" for key, each in model.layers.items() if isinstance(each, FloatInputLinear)), None
        ):
            raise fx.Untranslatable(f"{name} has a weight that another library quantized")
        fx.translate((_Trained if model.trained else _Saved)("", saved, model, decoder, graphs), graphs)
        if not is_graph and any(node.op in FAKE_QUANTIZE for node in graphs.nodes):
            raise fx.Untranslatable("a part of it has fake quantization, and was never converted")
        with translating("a quantizer"):
            folded = _folded(model, graphs) if is_graph and not model.layers else None
        return folded or _beside_weights(model, graphs)
    except (BadFile, Unsupported, OverLimit) as error:
        if is_graph and isinstance(error, OverLimit):
            raise
        model.obstacle = error.cause
        return model


def without_own_program(model: Model) -> Model:
    """Removes a converted module's program, leaving its weights. Any other model is returned unchanged."""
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
            if not (packed_class(value) or isinstance(value, np.ndarray | QuantizedArray | str)):
                raise fx.Untranslatable(f"its attribute {key} is neither a tensor nor a layer")
            graphs.attributes[key] = value, "str" if isinstance(value, str) else packed_class(value) or "Tensor"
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
        if module_state(value) is not None:
            path = self.path if is_wrapped(self._record, name) else path
            return type(self)(path, value, self._model, self._decoder, self._graphs)
        decoded = self._decoder.decode(value, path)
        return self._graphs.name(decoded, path) if isinstance(decoded, np.ndarray | QuantizedArray) else decoded

    def _table(self, name: str) -> dict[Any, Any]:
        return mapping(self._state.get(name)) or {}

    def packed(self, key: str) -> Any:
        return self._flat[join(self.path, key)]

    def has_hook(self) -> bool:
        hooks = [hook for name in HOOKS for hook in self._table(name).values()]
        are_observers = all(isinstance(each, Global) and OBSERVER_HOOK.fullmatch(str(each)) for each in hooks)
        return "forward" in self._state or bool(hooks and not (are_observers and self._only_observes()))

    def _only_observes(self) -> bool:
        """`convert` may leave an observer behind, which changes no value, unlike a fake quantizer."""
        observers = (self._table("_modules").get(name) for name in ("activation_post_process", "observer"))
        return any(isinstance(each, Record) and OBSERVER.fullmatch(each.name) for each in observers)

    def children(self) -> list[fx.Module]:
        return [self[name] for name in self._table("_modules")]

    def source(self) -> str | None:
        if self.class_name not in FX_BUILDERS:
            return None
        parts = [*self._record.args[1:2], self._state.get("_code") or self._state.get("code")]  # torch 1.8 has `code`
        if not all(isinstance(part, str) for part in parts):
            raise fx.Untranslatable("its code is missing")
        return "\n".join(map(str, parts))


class _Trained(_Saved):
    """A module that was never converted, seen as the one that `convert` would put in its place."""

    def __init__(self, path: str, record: Record, model: Model, decoder: Decoder, graphs: ModelGraphs) -> None:
        super().__init__(path, record, model, decoder, graphs)
        name, is_observed = record.name.rpartition(".")[2], join(path, OUTPUT_DTYPE) in self._flat
        name = CONVERTED_NAMES.get(name, name.replace("Bn", ""))
        has_quantized_form = name in STATIC and name not in ("Softmax", "Sigmoid", "ReLU6")  # `convert` leaves these
        if record.name.startswith("torch.") and (name == "DeQuantize" or (is_observed and has_quantized_form)):
            self.class_name = QUANTIZED + name
            if name.startswith(("Conv", "BNReLU")) and (first := module_state(self._table("_modules").get("0"))):
                hooks = {key: self._state.get(key) for key in HOOKS}
                self._state = (mapping(first) or {}) | hooks  # a fused sequence has the settings of its first layer

    def __getitem__(self, name: str) -> Any:
        is_converted = self.class_name != self._record.name
        if name == "dtype" and is_converted:
            return DTYPE_NAMES.index(self.packed(OUTPUT_DTYPE))
        if name == "padding_mode" and is_converted and not self.packed("_packed_params").geometry:
            raise fx.Untranslatable(f"its convolution {self.path} was never converted, and does not pad with zeros")
        return self._flat[key] if (key := join(self.path, name)) in self._flat else super().__getitem__(name)

    def _only_observes(self) -> bool:
        return True  # converting removes the fake quantizers
