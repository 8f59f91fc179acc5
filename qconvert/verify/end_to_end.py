"""Compares a model's outputs with expected outputs or another model's."""

from typing import Literal

import numpy as np

from qconvert.agreement import Tolerance, compare
from qconvert.model import Convolution, HalfLinear, Layer, Model
from qconvert.runtime.submodules import is_within, layers_within
from qconvert.verify.oracles.weighted import FLOAT_NOISE
from qconvert.verify.outputs import NameMismatch, Output, by_name, has_names, names_of
from qconvert.verify.report import Comparison, Difference, percent
from qconvert.verify.seeded import output_qparams


def comparison(
    kind: Literal["expect", "against"],
    reference: str,
    outputs: list[Output],
    expected: list[Output],
    tolerance: Tolerance,
) -> Comparison:
    """Outputs are paired by name. Where either side has no names, or unrelated names, they are paired in order."""
    numeric = [each for each in outputs if each.values.dtype.kind != "U"]
    skips_text = len(numeric) < len(outputs) and all(each.values.dtype.kind != "U" for each in expected)
    outputs = numeric if skips_text else outputs
    try:
        paired = by_name(outputs, expected)
    except NameMismatch as error:
        return Comparison(kind, reference, False, str(error))
    order = ""
    if paired is None and has_names(expected) and len(expected) > 1:
        order = f"; paired in the order {names_of(expected)}, since the model has no outputs of these names"
    found = compare([each.values for each in outputs], [each.values for each in paired or expected], tolerance)
    result = Comparison(
        kind, reference, found.ok, found.describe() + order + "; strings were not compared" * skips_text
    )
    if not found.mismatch:
        result.mean_error, result.worst_error = found.mean_error, found.worst_error
        result.top1_agreed, result.top1_total = found.top1_agreed, found.top1_total
    return result


def plan_difference(outputs: list[Output], checked: list[Output]) -> str | None:
    """Describes how a plan's outputs differ from the interpreter's. Only the order of float sums may differ."""
    if [each.name for each in outputs] != [each.name for each in checked]:
        return f"its outputs are {names_of(outputs)}, and should be {names_of(checked)}"
    for (name, values), (_, wanted) in zip(outputs, checked, strict=True):
        if not np.array_equal(values, wanted, equal_nan=values.dtype.kind != "U"):
            found = compare([values], [wanted], Tolerance(FLOAT_NOISE, FLOAT_NOISE))
            if not found.ok:
                size = found.mismatch or f"up to {percent(found.worst_error)} of its range"
                return f"{f'the output {name}' if name else 'the output'} differs ({size})"
    return None


def same_weights(model: Model, other: Model, module: str = "") -> Comparison:
    """Compares weights, biases, geometry and scales. Layers are paired by name, or in order if the names differ."""
    ours, theirs = layers_within(model, module), layers_within(other, module)
    partners = [theirs[name] for name in ours] if ours.keys() == theirs.keys() else list(theirs.values())
    reference = str(other.path)
    if len(ours) != len(theirs):
        return Comparison("against", reference, False, f"{len(ours)} layers against {len(theirs)}")
    found = [
        Difference(name, f"its {part} differs")
        for (name, layer), partner in zip(ours.items(), partners, strict=True)
        if (part := _unequal_part(layer, partner))
    ]
    text = f"{len(ours) - len(found)} of {len(ours)} layers hold the same weights"
    found += _unequal_qparams(model, other, module)
    return Comparison("against", reference, not found, text, first_difference=found[0] if found else None)


def _unequal_qparams(model: Model, other: Model, module: str) -> list[Difference]:
    """Compares the modules that store an output scale in both files. A trace or a frozen file has it in its code."""
    ours, theirs = output_qparams(model), output_qparams(other)
    return [
        Difference(name, "its output scale or zero point differs")
        for name, qparams in ours.items()
        if is_within(name, module) and not np.allclose(qparams, theirs.get(name, qparams), rtol=1e-6, atol=0)
    ]


def _unequal_part(one: Layer, two: Layer) -> str | None:
    if isinstance(one, Convolution) and isinstance(two, Convolution):
        one, two = (layer.with_rank(max(layer.rank, 2)) for layer in (one, two))
        if one.geometry and two.geometry and one.geometry != two.geometry:
            return "geometry"
    weights = [layer.weight if isinstance(layer, HalfLinear) else layer.weight.dequantize() for layer in (one, two)]
    if not np.array_equal(weights[0], weights[1]):
        return "weight"
    biases = [0.0 if layer.bias is None else layer.bias for layer in (one, two)]
    return None if np.all(biases[0] == biases[1]) else "bias"
