"""A model's tensors as floats, under the keys that the float class has for them."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from qconvert.formats.checkpoint.bitsandbytes import WEIGHT_FORMAT
from qconvert.formats.checkpoint.pickled_graph import without_own_program
from qconvert.frontends.eager.entries import Entries
from qconvert.frontends.eager.fitting import fitted
from qconvert.frontends.eager.rules import ModuleInfo
from qconvert.frontends.eager.torchao_modules import is_conv1d
from qconvert.matching import unwrapping
from qconvert.migrate.folded import is_folded
from qconvert.model import Convolution, Layer, Model, QuantizedArray, RecurrentCell
from qconvert.model.tree import join
from qconvert.script.values import Instance
from qconvert.torch_compat import buffers_of, children_of, parameters_of

# Freezing, folding and FX give these names to tensors whose own names they drop.
NAMELESS = re.compile(r"(CONSTANTS|prepack_folding)\.|constant\d+$|(.*\.)?(_tensor_constant|[^.]*_packed_weight_)\d+$")
GATES = ("input", "forget", "cell", "output")


class Saved:
    """The file's tensors, dequantized and renamed for the class. `entries` holds them, and records each mismatch."""

    def __init__(self, model: Model, architecture: nn.Module, called: list[str]) -> None:
        model = without_own_program(model)
        # Folding also merges a constant factor or offset into a layer, which the class would apply again.
        self.doubt = "its layers were found in a graph" if is_folded(model) else ""  # why the weights need a check
        is_frozen = model.program is not None and "training" not in model.root.attributes
        model = fitted(_flat(model), architecture)
        self.modules = dict(architecture.named_modules(remove_duplicate=False))
        tensors = {key: value for key, value in model.root.attributes.items() if not _is_packed(value)}
        self._plain = unwrapping([*tensors, *model.layers], architecture.state_dict())
        self._layers = {self._plain(name): layer for name, layer in model.layers.items()}
        tensors = {self._plain(key): _as_floats(value) for key, value in tensors.items()}
        self.entries = Entries(replace(model, root=Instance("", tensors), versions={}))
        self.entries.versions = {self._plain(name): version for name, version in model.versions.items()}
        self.names = {path: self._name_in_file(path) for path in self.modules}
        self.has_lost_names = is_frozen or any(map(NAMELESS.match, self._layers))
        for path, module in self.modules.items():
            self._dequantize(module, self.names[path])
        if self.has_lost_names:
            self.doubt = "it has lost the names of its layers"
            self._match_nameless(called)
        self.entries.exchange([], {join(name, "weight"): layer for name, layer in self._layers.items()})

    def _name_in_file(self, path: str) -> str:
        """Fusing renames `conv` to `conv.0`, and converting undoes that. The class or the file may be fused."""
        name, (parent, _, key) = self._plain(path), path.rpartition(".")
        is_first = key == "0" and ModuleInfo.of(parent, self.modules[parent]).module is self.modules[path]
        if is_first and not self._holds(name):
            return self._plain(parent)
        is_fusable = ModuleInfo.of(path, self.modules[path]).kind and not children_of(self.modules[path])
        return join(name, "0") if is_fusable and self._holds(join(name, "0")) else name

    def _holds(self, name: str) -> bool:
        return name in self._layers or self.entries.holds(name)

    def _dequantize(self, module: nn.Module, name: str) -> None:
        if isinstance(module, nn.RNNBase):
            self._recurrent(module, name)
        elif isinstance(module, nn.RNNCellBase):
            for part in ("ih", "hh"):
                self._put(name, f"{{}}_{part}", self._take(name, f"_packed_weight_{part}"))
        elif isinstance(module, nn.MultiheadAttention):
            self._attention(module, name)
        elif name in self._layers and is_conv1d(module) and self.entries.holds(name, WEIGHT_FORMAT):
            self._put(name, "{}", self._take("", name))
            self.entries.exchange([], {join(name, "weight"): self.entries.values[join(name, "weight")].T})
        elif name in self._layers and ModuleInfo.of(name, module).module is module:
            self._put(name, "{}", [self._in_geometry_of(module, name, self._layers.pop(name))])

    def _take(self, name: str, *keys: str) -> list[Layer]:
        """Removes and returns the layers of these keys. If one is absent, it takes none."""
        names = [join(name, key) for key in keys]
        return [self._layers.pop(each) for each in names] if all(each in self._layers for each in names) else []

    def _put(self, name: str, pattern: str, layers: list[Layer]) -> None:
        """Adds the weight and bias under keys made from `pattern`. Those of several layers are concatenated."""
        for part in ("weight", "bias") if layers else ():
            arrays = [_as_floats(getattr(layer, part)) for layer in layers]
            if all(each is not None and each.shape == arrays[0].shape for each in arrays):
                whole = np.concatenate(arrays) if arrays[1:] else arrays[0]
                self.entries.exchange([], {join(name, pattern.format(part)): whole})

    def _in_geometry_of(self, module: Any, name: str, layer: Layer) -> Layer:
        if not (isinstance(layer, Convolution) and hasattr(module, "padding_mode")):
            return layer
        if (len(module.kernel_size), layer.rank) == (1, 2) and layer.kernel[0] == 1:  # torch packs a Conv1d as 2-d
            layer = layer.with_rank(1)
        has_own_padding = module.padding_mode == "zeros" and not isinstance(module.padding, str)
        for setting in ("stride", "dilation", "groups", "transposed", *["padding"] * has_own_padding):
            own = getattr(module, setting)
            if layer.geometry and np.any(np.ravel(getattr(layer.geometry, setting))[-np.size(own) :] != own):
                self.entries.differ(name, f"{setting} {getattr(layer.geometry, setting)}", own)
        return layer

    def _recurrent(self, module: nn.RNNBase, name: str) -> None:
        """A dynamic layer has its weights in one list. A static LSTM has linear layers, perhaps one for each gate."""
        listed = [key for key in self._layers if key.startswith(join(name, "_all_weight_values."))]
        for index, (pattern, static) in enumerate(_recurrent_weights(module)):
            split = self._take(name, *(join(static, gate) for gate in GATES))
            self._put(name, pattern, split or self._take(name, static) or self._take("", *listed[index : index + 1]))

    def _attention(self, module: nn.MultiheadAttention, name: str) -> None:
        """The quantizable class also saves the float class's own projections, which hold random values."""
        if not (layers := self._take(name, "linear_Q", "linear_K", "linear_V")):
            return
        stale = [join(name, key) for key in ("in_proj_weight", "in_proj_bias", *(f"{x}_proj_weight" for x in "qkv"))]
        self.entries.exchange([key for key in stale if key in self.entries.values], {})
        self._put(name, "in_proj_{}", layers)
        if module.in_proj_weight is None:  # the keys or values have another width
            weights = zip("qkv", layers, strict=True)
            self.entries.exchange([], {join(name, f"{x}_proj_weight"): _as_floats(each.weight) for x, each in weights})

    def _match_nameless(self, called: list[str]) -> None:
        """Packed layers are numbered in the order of their use. A float tensor is matched only by a unique shape."""
        pending = [name for name in self._layers if NAMELESS.match(name)]
        for path in called:
            module, name = self.modules[path], self.names[path]
            for pattern in _weight_patterns(module):
                key = pattern.format("weight")
                if pending and not self.entries.holds(name, key) and _fits(self._layers[pending[0]], module, key):
                    self._put(name, pattern, [self._in_geometry_of(module, name, self._layers.pop(pending.pop(0)))])
        for name in pending:
            self._put(name, "{}", [self._layers.pop(name)])
        spare = {
            key: value
            for key, value in self.entries.values.items()
            if isinstance(value, np.ndarray) and (NAMELESS.match(key) or key.rpartition(".")[0] in pending)
        }
        lacking = {
            join(self.names[path], key): tuple(own.shape)
            for path, module in self.modules.items()
            for key, own in (parameters_of(module) | buffers_of(module)).items()
            if own is not None and own.ndim and not self.entries.holds(self.names[path], key)
        }
        offered, wanted = Counter(value.shape for value in spare.values()), Counter(lacking.values())
        by_shape = {shape: key for key, shape in lacking.items() if offered[shape] == wanted[shape] == 1}
        for key, value in spare.items():
            if value.shape in by_shape:
                self.entries.exchange([key], {by_shape[value.shape]: value})


def _flat(model: Model) -> Model:
    """A TorchScript model's tensors by their paths. Unlike `flatten_program`, it needs no scales."""
    if model.program is None:
        return model
    tensors = {path: value for path, value in model.walk() if isinstance(value, Layer | np.ndarray | QuantizedArray)}
    return Model(Instance("", tensors), model.origin, path=model.path)


def _is_packed(value: Any) -> bool:
    return isinstance(value, Layer | RecurrentCell)


def _as_floats(value: Any) -> Any:
    return value.dequantize() if isinstance(value, QuantizedArray) else value


def _recurrent_weights(module: nn.RNNBase) -> Iterator[tuple[str, str]]:
    """Yields, in torch's order, the key pattern of each weight and bias, and its layer's name in a quantizable LSTM."""
    for level in range(module.num_layers):
        for suffix, direction in [("", "fw"), ("_reverse", "bw")][: 1 + module.bidirectional]:
            for part in "ih":
                yield f"{{}}_{part}h_l{level}{suffix}", f"layers.{level}.layer_{direction}.cell.{part}gates"


def _weight_patterns(module: nn.Module) -> list[str]:
    if isinstance(module, nn.RNNBase):
        return [pattern for pattern, _ in _recurrent_weights(module)]
    return ["{}_ih", "{}_hh"] if isinstance(module, nn.RNNCellBase) else ["{}"]


def _fits(layer: Layer, module: nn.Module, key: str) -> bool:
    shape = tuple(getattr(getattr(module, key, None), "shape", ()))
    is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
    shapes = [shape, (*shape[:2], 1, *shape[2:])]  # torch packs a Conv1d as 2-d
    return is_table == (layer.kind == "embedding") and layer.weight.shape in shapes
