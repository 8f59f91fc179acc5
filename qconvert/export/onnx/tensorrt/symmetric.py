"""Moves the QuantizeLinear and DequantizeLinear nodes of an ONNX graph to int8 with zero points of 0.

A symmetric scale that holds all 256 of a tensor's codes is up to twice as coarse as the model's. A model that was
calibrated with `reduce_range` expects only the lower 128, which fit at its own scale. No file says which kind it is.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median_high
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from qconvert.export.example import unique_name
from qconvert.export.onnx.saturation import add_initializer
from qconvert.model.arrays import Array
from qconvert.runtime.operators.activations import SIGNED_UNIT_QPARAMS, UNIT_QPARAMS

LOWEST, HIGHEST = -128, 127
TOP_CODE, REDUCED_TOP_CODE = 255, 127
UNCALIBRATED = (UNIT_QPARAMS[torch.uint8], SIGNED_UNIT_QPARAMS[torch.uint8])  # sigmoid and tanh use all codes
LEAST_REACH = 0.25  # the share of its negative range that a tensor must reach in the example, to count as evidence


@dataclass
class Activation:
    """One QuantizeLinear. Its zero point and codes count from 0, for int8 too."""

    node: ir.Node
    scale: float
    zero_point: int
    seen: tuple[int, int] | None  # the lowest and highest code in the example; unknown inside a branch
    factor: float = 1.0  # the new scale divided by the old
    is_cut: bool = False  # whether the model's highest codes no longer fit

    @property
    def is_calibrated(self) -> bool:
        return (self.scale, self.zero_point) not in UNCALIBRATED


def activations_of(graph: ir.Graph, codes: Mapping[ir.Node, Array]) -> list[Activation]:
    found = []
    for node in graph.all_nodes():
        if node.op_type == "QuantizeLinear":
            scale, zero_point = (constant(value) for value in node.inputs[1:])
            shift, seen = int(np.iinfo(zero_point.dtype).min), codes.get(node, np.empty(0))
            extremes = (int(seen.min()) - shift, int(seen.max()) - shift) if seen.size else None
            found.append(Activation(node, float(scale), int(zero_point) - shift, extremes))
    return found


def has_reduced_range(activations: list[Activation]) -> bool:
    """Whether the zero points and the example both show a calibration with `reduce_range`. In doubt, no.

    A weak example keeps to the lower codes in any model. So each signed tensor's values are scaled until their lowest
    is at code 0, which then puts their highest near the top of the calibrated range.
    """
    calibrated = [each for each in activations if each.is_calibrated]
    tops = [
        each.zero_point + (each.seen[1] - each.zero_point) / reach
        for each in calibrated
        if each.seen and each.zero_point and (reach := 1 - each.seen[0] / each.zero_point) >= LEAST_REACH
    ]
    if not tops or any(each.zero_point > REDUCED_TOP_CODE for each in calibrated):
        return False
    return median_high(tops) < (REDUCED_TOP_CODE + TOP_CODE) / 2


def move_activations(graph: ir.Graph, activations: list[Activation]) -> None:
    """Gives each activation a symmetric scale that clips none of the example, and with a full range no value at all."""
    is_reduced = has_reduced_range(activations)
    for each in activations:
        each.is_cut = (
            is_reduced and each.is_calibrated and each.seen is not None and each.seen[1] - each.zero_point <= HIGHEST
        )
        if not each.is_cut:
            each.factor = max(-each.zero_point / LOWEST, (TOP_CODE - each.zero_point) / HIGHEST)
        (codes,), scale = each.node.outputs, each.scale * each.factor
        _set_qparams(graph, [each.node, *codes.consumers()], np.array(scale), str(codes.name))
        codes.dtype = ir.DataType.INT8
        _simplify_clip(each.node, scale)


def move_weights(graph: ir.Graph) -> list[float]:
    """Returns, for each weight that had to change, the largest factor by which its steps grew."""
    factors = []
    for node in [node for node in graph.all_nodes() if node.op_type == "DequantizeLinear"]:
        weight: Any = node.inputs[0]
        if not weight.is_initializer():
            continue
        values, scale, zero_point = map(constant, node.inputs)
        # NVIDIA's guide and its engineers disagree on the channel axis of a ConvTranspose, so it gets a single scale.
        needs_one_scale = scale.ndim and any(user.op_type == "ConvTranspose" for user in node.outputs[0].consumers())
        if values.dtype == np.int8 and not (zero_point.any() or needs_one_scale):
            continue
        axis = node.attributes.get_int("axis", 1)
        others = tuple(each for each in range(values.ndim) if each != axis or not scale.ndim)
        centered = values.astype(np.float32) - np.expand_dims(zero_point, others)
        factor = np.maximum(centered / LOWEST, centered / HIGHEST).max(others, keepdims=True, initial=1)
        scales = scale * factor.reshape(scale.shape)
        if needs_one_scale:
            scales = scales.max()
            factor = scales / np.expand_dims(scale, others)
        name = weight.name
        weight.name = unique_name(f"{name}_asymmetric", graph.initializers)
        node.replace_input_with(0, add_initializer(graph, name, np.rint(centered / factor).astype(np.int8)))
        _set_qparams(graph, [node], scales, name)
        factors.append(float(factor.max()))
    return factors


def constant(value: ir.Value | None) -> Array:
    assert value is not None and value.const_value is not None
    return value.const_value.numpy()


def _set_qparams(graph: ir.Graph, nodes: list[ir.Node], scale: Array, name: str) -> None:
    scales = add_initializer(graph, f"{name}_scale", scale.astype(np.float32))
    zero_points = add_initializer(graph, f"{name}_zero_point", np.zeros(scale.shape, np.int8))
    for node in nodes:
        node.replace_input_with(1, scales)
        node.replace_input_with(2, zero_points)


def _simplify_clip(quantize: ir.Node, scale: float) -> None:
    """Replaces the Clip to the old range with a Relu, or drops it, if QuantizeLinear saturates there anyway."""
    clipped, (codes,) = quantize.inputs[0], quantize.outputs
    clip = clipped and clipped.producer()
    if not (clipped and clip and clip.op_type == "Clip") or len(clipped.uses()) > 1 or clipped.is_graph_output():
        return
    bounds = [round(float(constant(each)) / scale) for each in clip.inputs[1:] if each and each.is_initializer()]
    if len(bounds) < 2 or bounds[1] < HIGHEST or not (bounds[0] <= LOWEST or constant(clip.inputs[1]) == 0):
        return
    source = clip.inputs[0]
    if bounds[0] == 0:
        clip.append(relu := ir.node("Relu", [source]))
        source = relu.outputs[0]
    quantize.replace_input_with(0, source)
    codes.name, clipped.name = clipped.name, None  # it may name a layer's output
