"""Reads a model that was trained with fake quantization, and never converted, as `convert` would leave it."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from qconvert.errors import Unsupported, about
from qconvert.folding.fake_quantizers import CONVERT_IT, FakeQuantizer, Scheme, chosen_scheme
from qconvert.folding.observers import quantized
from qconvert.formats.checkpoint.pickled_module import PICKLED_MODULE
from qconvert.formats.checkpoint.saved_quantizers import Settings, floats, read_quantizers
from qconvert.formats.checkpoint.state_dict import PACKED_LINEAR, Entries, current_versions
from qconvert.model import Convolution, Geometry, Linear, Model, QuantizedArray
from qconvert.model.arrays import Array, require
from qconvert.model.checks import checked, fits
from qconvert.model.tree import join
from qconvert.script.values import Instance

CONVERTED = "fake quantization, never converted"  # a key of `Origin.upgrades`
# Two keys that torch's state dict lacks: the eps of a folded batch norm, and the dtype of an observed output.
FOLDED_EPS, OUTPUT_DTYPE = "bn.eps", "activation_post_process.dtype"
STAND_IN_EPS = 1e-5
FEWEST_STEPS = 126  # from -63 to 63
# A fused batch norm's tensors, and their names up to torch 1.5.
NORM_KEYS = {"running_mean": "running_mean", "running_var": "running_var", "weight": "gamma", "bias": "beta"}
TRAINING_MODULE = re.compile(r"(^|\.)(activation_post_process|weight_fake_quant|observer)(\.|$)")


def converted(model: Model, settings: Settings) -> Model:
    """Converts the `trained` entries of `model`. `settings` holds whatever is known of the modules' attributes.

    If a number depends on an unknown setting, the result has no layers, and its `lacks` names the setting.
    """
    made, lacks = _converted(model, settings)
    return replace(made, root=Instance("", {}), lacks=lacks) if lacks else made


def outline(model: Model) -> Model:
    """Returns a model with the right layer names, shapes and kinds. If it `lacks` a setting, its numbers are fake."""
    return _converted(model, {})[0] if model.lacks else model


def _converted(model: Model, settings: Settings) -> tuple[Model, str]:
    with np.errstate(all="ignore"):  # a result that is not finite is refused by the layer that gets it
        converter = _Converter(model.trained, settings, model.origin.form == PICKLED_MODULE)
        attributes = converter.convert()
    added = [key for key in attributes if f".{key}".endswith((f".{FOLDED_EPS}", f".{OUTPUT_DTYPE}"))]
    unsaved = list(dict.fromkeys(model.origin.unsaved + added))
    origin = replace(model.origin, unsaved=unsaved, upgrades=model.origin.upgrades | {CONVERTED: converter.count})
    versions = {
        name: version
        for name, version in model.versions.items()
        if not TRAINING_MODULE.search(name) and name.rpartition(".")[0] not in converter.outputs
    }
    versions = current_versions(attributes, versions)
    return replace(model, root=Instance("", attributes), origin=origin, versions=versions, lacks=""), converter.lacks


class _Converter:
    def __init__(self, trained: Entries, settings: Settings, is_whole: bool) -> None:
        self.settings, self.is_whole, self.count = settings, is_whole, 0
        self.lacks = ""
        self.weights, self.outputs = read_quantizers(trained, settings)
        for name in self.weights.keys() - self.outputs.keys():
            raise Unsupported("it was never converted, and its output has no observer", CONVERT_IT, layer=name)
        self.candidates = {each: each.candidates() for each in (*self.weights.values(), *self.outputs.values())}
        self.settled: dict[bool, set[Scheme]] = {False: set(), True: set()}
        for quantizer, schemes in self.candidates.items():
            self.settled[quantizer.is_weight].update(schemes if len(schemes) == 1 else ())
        self.trained = trained

    def convert(self) -> Entries:
        """Returns the converted entries, with the modules in their original order."""
        groups: dict[str, Entries] = defaultdict(dict)
        for key, value in self.trained.items():
            is_training = TRAINING_MODULE.search(key)
            owner = key[: is_training.start()] if is_training else key.rpartition(".")[0]
            parent, _, child = owner.rpartition(".")
            if child in ("bn", "0") and parent in self.outputs:  # a member of a fused module
                owner = parent
            if owner not in self.outputs:
                groups[owner][key.removeprefix(f"{owner}.")] = value
            elif is_training:
                groups.setdefault(owner, {})
            else:
                groups[owner][key.removeprefix(f"{owner}.").removeprefix("0.")] = value
        attributes: Entries = {}
        for name, own in groups.items():
            with about(layer=name):
                made = self._module(name, own) if name in self.outputs else own
            attributes |= {join(name, key): value for key, value in made.items()}
        return attributes

    def _module(self, name: str, own: Entries) -> Entries:
        weight, settings = own.get("weight"), self.settings.get(join(name, "0"), self.settings.get(name, {}))
        # Preparing gives no weight quantizer to a Conv1d or a transposed convolution. A LayerNorm may look like one.
        is_convolution = isinstance(weight, np.ndarray) and weight.ndim > 2 and getattr(own.get("bias"), "ndim", 0) < 2
        if name in self.weights or is_convolution:
            own = self._layer(name, own, settings)
            self.count += 1
        elif "num_parameters" in settings:  # a PReLU
            slopes = floats(weight, "weight")
            fitted = self._like_the_others(slopes, may_be_per_channel=False)
            own["weight"] = quantized(slopes, fitted.scale, fitted.zero_point, None, (0, 255))
        return own | self._output(self.outputs[name])

    def _output(self, quantizer: FakeQuantizer) -> Entries:
        scale, zero_point, schemes = quantizer.scale, quantizer.zero_point, self.candidates[quantizer]
        if quantizer.is_fused and not quantizer.has_range:  # a module that `forward` never calls
            scale, zero_point = np.ones(1), np.zeros(1)
        elif quantizer.is_fused:
            schemes = [self._scheme(quantizer)]
            scale, zero_point = quantizer.output(schemes[0])
        if scale.size != 1:
            raise Unsupported("its output is quantized per channel, which no engine takes", "Quantize it per tensor.")
        dtypes = {"qint8" if scheme.bounds[0] < 0 else "quint8" for scheme in schemes}
        return {
            "scale": np.asarray(scale, np.float32).reshape(()),
            "zero_point": np.asarray(zero_point, np.int64).reshape(()),
            OUTPUT_DTYPE: dtypes.pop() if len(dtypes) == 1 else "",
        }

    def _scheme(self, quantizer: FakeQuantizer) -> Scheme:
        return chosen_scheme(self.candidates[quantizer], self.settled[quantizer.is_weight], quantizer.is_weight)

    def _layer(self, name: str, own: Entries, settings: Entries) -> Entries:
        weight, bias = floats(own.pop("weight", None), "weight"), own.pop("bias", None)
        require(weight.ndim > 1 and weight.size, f"its weight has the shape {weight.shape}")
        bias = None if bias is None else floats(bias, "bias")
        if "bn.running_var" in own or "gamma" in own:
            eps = checked(self.settings.get(join(name, "bn"), {}).get("eps"), float | int | None, "a batch norm's eps")
            if eps is None:
                self.lacks = self.lacks or f"the eps of the batch norm that is fused into {name}"
            eps = STAND_IN_EPS if eps is None else float(eps)
            weight, bias = _with_norm(weight, bias, own, eps)
            own |= {} if self.is_whole else {FOLDED_EPS: eps}
        require(np.isfinite(weight).all(), "its weight is not finite")
        if (quantizer := self.weights.get(name)) is None:
            # Without a quantizer, only a Conv1d is not transposed. No engine takes a transposed one per channel.
            integers = self._like_the_others(weight, weight.ndim == 3 and settings.get("transposed") is not True)
            if integers.axis is not None and "transposed" not in settings:
                self.lacks = self.lacks or f"whether the convolution {name} is transposed"
        else:
            axis = 0 if quantizer.smallest.ndim else None
            require(quantizer.smallest.shape in ((), (0,), weight.shape[:1]), "its observer does not fit its weight")
            integers = quantizer.weight(weight, self._scheme(quantizer), axis)
        if weight.ndim == 2:
            return {PACKED_LINEAR: Linear(integers, bias)} | own
        return {"_packed_params": Convolution(integers, bias, _geometry(settings))} | own

    def _like_the_others(self, weight: Array, may_be_per_channel: bool) -> QuantizedArray:
        """Quantizes a weight for which `convert` makes a new observer, from a qconfig that is not saved.

        The weight was trained in float, so any scheme of 7 or 8 bits represents it well. A narrower one does not.
        """
        kinds = {
            (self._scheme(each), each.eps, may_be_per_channel and each.smallest.ndim > 0)
            for each in self.weights.values()
        }
        if len(kinds) != 1 or any(high - low < FEWEST_STEPS for ((low, high), _), _, _ in kinds):
            cause = "it was never converted, and neither it nor the other layers show how to quantize its weight"
            raise Unsupported(cause, CONVERT_IT)
        (scheme, eps, is_per_channel), empty = kinds.pop(), np.zeros(0, np.float32)
        fresh = FakeQuantizer(empty, empty, empty, empty, is_weight=True, eps=eps)
        return fresh.weight(weight, scheme, 0 if is_per_channel else None)


def _with_norm(weight: Array, bias: Array | None, own: Entries, eps: float) -> tuple[Array, Array]:
    """Takes the batch norm out of `own`, and folds it in. The order of the operations is torch's, to the last bit."""
    parts = [floats(own.pop(f"bn.{key}", own.pop(old, None)), f"bn.{key}") for key, old in NORM_KEYS.items()]
    for key in ("bn.num_batches_tracked", "num_batches_tracked"):
        own.pop(key, None)
    mean, variance, gamma, beta = parts
    bias = np.zeros_like(mean) if bias is None else bias
    require(all(part.shape == weight.shape[:1] for part in (*parts, bias)), "its batch norm does not fit its weight")
    inverse = np.float32(1) / np.sqrt(variance + np.float32(eps))
    factor = gamma * inverse
    shift = (bias - mean) * factor if weight.ndim == 2 else (bias - mean) * inverse * gamma
    return weight * factor.reshape(-1, *[1] * (weight.ndim - 1)), shift + beta


def _geometry(settings: Entries) -> Geometry | None:
    """Returns a pickled convolution's geometry, or None for a state dict or a padding mode other than zeros."""
    axes: list[Any] = [settings.get(key) for key in ("stride", "padding", "dilation", "output_padding")]
    if settings.get("padding_mode") != "zeros" or not fits(axes, list[list[int]]):
        return None
    stride, padding, dilation, output_padding = map(tuple, axes)
    return Geometry(stride, padding, dilation, output_padding, settings.get("groups", 1), settings.get("transposed", 0))
