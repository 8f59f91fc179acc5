"""The observer that gives each quantized step's input to its oracle too, and notes how the two results differ."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from qconvert.engines import Engine
from qconvert.errors import STRUCTURE_ERRORS, summary
from qconvert.model import Convolution, Embedding, Layer
from qconvert.runtime.calls import Call
from qconvert.runtime.tensors import QTensor, data_of, dtype_name, tensors_in, to_numpy
from qconvert.script.values import map_leaves
from qconvert.verify import hazards
from qconvert.verify.judge import measure
from qconvert.verify.oracles import NO_QUANTIZED_ARITHMETIC, ORACLES
from qconvert.verify.oracles.answer import Context, Quantized
from qconvert.verify.oracles.ort import NoAnswer
from qconvert.verify.report import Hazard, Report, Step


class Checker:
    def __init__(self, report: Report, engine: Engine) -> None:
        self.report, self.engine = report, engine
        self._reached: set[Layer | str] = set()
        self._hazards: dict[tuple[str, str], Hazard] = {}

    def __call__(self, call: Call, seeded: bool = False) -> Any:
        result = call()
        if is_step(call) and not is_empty(result):
            self._check(call, result, seeded)
        return result

    def has_reached(self, name: str, layer: Layer) -> bool:
        """A layer that has two names is found by its identity, and one that was rebuilt by its name."""
        return layer in self._reached or name in self._reached

    def add(self, **fields: Any) -> None:
        self.report.steps.append(Step(len(self.report.steps), **fields))

    def warn(self, found: Iterable[Hazard]) -> None:
        """A layer that is called many times has each hazard once, at its worst."""
        for hazard in found:
            known = self._hazards.setdefault((hazard.kind, hazard.layer), hazard)
            if (hazard.share or 0) > (known.share or 0):
                self._hazards[hazard.kind, hazard.layer] = hazard
        self.report.hazards = list(self._hazards.values())

    def _check(self, call: Call, result: Any, seeded: bool) -> None:
        layer, operator = layer_of(call), call.operator.name
        place = {"layer": call.layer, "operator": label(call), "seeded": seeded}
        if layer is not None:
            self._reached |= {layer, call.layer}
        args, kwargs, result = map_leaves(for_oracle, (call.args, call.kwargs, result))
        with np.errstate(all="ignore"):
            try:
                if operator not in ORACLES:
                    raise NoAnswer("onnxruntime has no such operator")
                answer = ORACLES[operator](Context(self.engine.name, result), *args, **kwargs)
            except (NoAnswer, *STRUCTURE_ERRORS) as error:
                is_essential = layer is not None and not isinstance(layer, Embedding)
                self.add(
                    **place, verdict="failed" if is_essential else "unchecked", reason=f"not checked: {summary(error)}"
                )
                return
            found = measure(result[0] if isinstance(result, tuple) else result, answer, self.report.max_steps)
            self.warn(hazards.of_step(self.engine, call.layer, operator, args, answer, seeded))
        figures = {"worst_error": found.worst_error, "differing": found.differing, "reason": found.fault}
        self.add(**place, **figures, oracle=answer.oracle, verdict="failed" if found.fault else "passed")


def is_step(call: Call) -> bool:
    return not call.operator.is_float and call.operator.name not in NO_QUANTIZED_ARITHMETIC


def is_empty(result: Any) -> bool:
    return any(not data_of(tensor).numel() for tensor in tensors_in(result))


def layer_of(call: Call) -> Layer | None:
    return next((value for value in call.args if isinstance(value, Layer)), None)


def label(call: Call) -> str:
    """What a user would call the step."""
    name, layer = call.operator.name, layer_of(call)
    if name in ("activation", "recur"):
        return call.args[3]
    if layer is None:
        return name.replace("_", " ")
    kind = "transposed convolution" if isinstance(layer, Convolution) and layer.transposed else layer.kind
    return f"dynamic {kind}" if name == "dynamic" and "float16" not in kind else kind


def for_oracle(value: Any) -> Any:
    match value:
        case QTensor(axis=None):
            return Quantized.of(to_numpy(value.data), value.scale, value.zero_point)
        case QTensor() | torch.Tensor():
            return to_numpy(value)
        case torch.dtype():
            return np.dtype(dtype_name(value))
    return value
