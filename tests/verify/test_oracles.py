"""Each oracle agrees with a correct runtime, and notices a wrong result."""

import ast
from pathlib import Path

import numpy as np
import pytest
import torch
from verify_calls import (
    INDICES,
    OUT,
    STATE,
    X,
    Y,
    activations,
    cells,
    checked,
    convolution,
    linear,
    normal,
    table,
    weight,
)

from qconvert.backends.exact import ACTIVATIONS
from qconvert.ir.ops import OPS, ops_where
from qconvert.model import HalfLinear, Linear, QuantizedArray
from qconvert.runtime import QTensor
from qconvert.runtime.registry import OPERATORS
from qconvert.verify import oracles

QINT8 = 12  # as TorchScript numbers it
SIGNED, WIDE = (activations(2, 6, 9, 7, zero_point=-3, dtype=dtype) for dtype in (torch.int8, torch.int32))
HUGE_BIAS = Linear(QuantizedArray(weight(4, 7).values, 1e-12, 0), normal(4).numpy())
CALLS = [
    ("quantized::conv2d_relu", X, convolution(4, 3, 3, 2, stride=2, padding=1, groups=2, asymmetric=True), *OUT),
    ("quantized::conv2d", SIGNED, convolution(6, 1, 3, 3, dilation=2, padding=3, groups=6), 0.05, -7),
    ("quantized::conv1d", activations(2, 6, 9), convolution(4, 6, 1, 3), *OUT),
    ("quantized::conv3d", activations(1, 2, 4, 5, 6), convolution(4, 2, 2, 3, 2, padding=1), *OUT),
    (
        "quantized::conv_transpose2d",
        X,
        convolution(6, 2, 3, 2, stride=2, padding=2, extra=1, groups=2, transposed=True),
        *OUT,
    ),
    ("quantized::conv2d_add", X, Y, convolution(6, 6, 1, 1), *OUT),
    ("quantized::conv2d_dynamic", normal(2, 6, 9, 7), convolution(4, 6, 3, 3, asymmetric=True), True),
    ("quantized::linear", X, linear(5, 7, asymmetric=True), *OUT),
    ("quantized::linear", X, HUGE_BIAS, *OUT),
    ("quantized::linear", X, linear(5, 7, axis=None), 2e-5, 128),
    ("quantized::linear_dynamic", normal(3, 7), linear(5, 7, asymmetric=True), True),
    ("quantized::linear_dynamic", torch.linspace(-1, 1, 509).repeat(2, 1), linear(5, 509), True),  # ties
    ("quantized::linear_dynamic", torch.zeros(3, 7), linear(5, 7), False),
    ("quantized::linear_dynamic_fp16", normal(3, 7), HalfLinear(normal(5, 7).numpy(), None)),
    ("aten::quantized_lstm", normal(4, 3, 5), [STATE, STATE], cells(4, 2), True, 1, 0.0, False, True, False),
    ("aten::quantized_gru", normal(6, 5), torch.tensor([3, 2, 1]), STATE, cells(3, 2), True, 1, 0.0, False, True),
    *(
        (f"quantized::quantized_{kind}_cell_dynamic", normal(3, 5), state, linear(6 * gates, 5), linear(6 * gates, 6))
        for kind, gates, state in [("lstm", 4, list(STATE)), ("gru", 3, STATE[0]), ("rnn_tanh", 1, STATE[0])]
    ),
    ("quantized::embedding_bag_byte", table(8), INDICES),
    ("quantized::embedding_bag_byte", table(8), INDICES.flatten(), torch.tensor([0, 0, 3])),
    *(("quantized::embedding_byte", table(bits), INDICES) for bits in (8, 4, 2)),
    ("aten::quantize_per_tensor", normal(5, 7), 0.02, -3, QINT8),
    ("aten::quantize_per_channel", normal(2, 7), torch.tensor([0.02, 0.03]), torch.tensor([1, -2]), 0, QINT8),
    ("aten::dequantize", [SIGNED, WIDE, QTensor(X.data, torch.tensor([0.1, 0.2]), torch.tensor([3, 4]), 0)]),
    *(
        (f"aten::{name}", x)
        for name in ("relu6", "sigmoid", "tanh", "hardsigmoid", "gelu", "leaky_relu")
        for x in (X, SIGNED, WIDE)
    ),
    ("aten::threshold", X, 0.31, -1.0),
    ("quantized::elu", X, *OUT, 0.7, 1.2, 0.8),
    ("quantized::hardswish", X, *OUT),
    ("quantized::softmax", X, 1, 2**-8, 0),
    ("quantized::prelu", X, activations(6, scale=0.01, zero_point=50), *OUT),
    *((f"quantized::{name}_scalar", X, -1.7) for name in ("add", "mul")),
    *((f"quantized::{name}", X, Y, *OUT) for name in ("add", "add_relu", "mul", "mul_relu")),
    ("quantized::add", X, activations(2, 6, 9, 7, zero_point=8), 0.062, 121),  # half of all sums are ties
    ("quantized::add", WIDE, WIDE, *OUT),
    ("quantized::mul", X, activations(2, 6, 1, 1), *OUT),
    ("quantized::matmul", X, activations(7, 4), 0.3, 99),
    ("quantized::cat_relu", [X, Y], 1, *OUT),
    ("aten::cat", [X, Y], -1),
    *(("aten::max_pool2d", x, [3, 2], [2, 3], [1, 1], [2, 1], True) for x in (X, WIDE, activations(6, 9, 8))),
    *(("aten::avg_pool2d", X, [2, 4], [2, 3], [1, 1], ceil, pad) for ceil in (False, True) for pad in (False, True)),
    ("aten::avg_pool3d", X, [2, 2, 2], [2, 2, 2], [0, 0, 0], True, True, 5),
    ("aten::avg_pool1d", activations(2, 6, 9), [2]),
    *(("aten::adaptive_avg_pool2d", X, size) for size in ([1, 1], [4, 5], [11, 2])),
    ("aten::mean", X, [2, -1], True),
    ("aten::std", X, [1]),
    *(("aten::upsample_bilinear2d", X, [13, 4], corners) for corners in (False, True)),
    *(("aten::upsample_bilinear2d", X, None, corners, [1.7, 0.6]) for corners in (False, True)),
    *(("aten::grid_sampler", X, normal(2, 4, 5, 2), 0, edge, False) for edge in range(3)),
    ("quantized::batch_norm2d", X, normal(6), None, normal(6), normal(6).abs() + 1, 1e-5, *OUT),
    ("quantized::layer_norm", X, [9, 7], normal(9, 7), normal(9, 7), 1e-5, *OUT),
    ("quantized::group_norm", X, 2, None, normal(6), 1e-5, *OUT),
]
CALLS = [pytest.param(call, id=f"{index}-{call[0]}") for index, call in enumerate(CALLS)]


def shifted(result):
    """Three steps off in a single value, or where there are no such steps, a twentieth of the largest or more."""
    first = result[0] if isinstance(result, tuple | list) else result
    values = first.data if isinstance(first, QTensor) else first
    corner = (-1,) * values.ndim
    size = 3 if values.itemsize == 1 else 1 + int(values.double().abs().max()) // 20
    values[corner] += -size if values[corner] > 100 else size
    return result


@pytest.mark.filterwarnings("ignore::qconvert.QconvertWarning")
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("backend", "engine"), [(None, "cuda"), ("exact", "cuda"), ("exact", "qnnpack")])
def test_a_right_result_passes(call, backend, engine):
    report = checked(*call, backend=backend, engine=engine)
    assert report.steps and [step.reason for step in report.steps if step.verdict != "passed"] == []


@pytest.mark.filterwarnings("ignore::qconvert.QconvertWarning")
@pytest.mark.parametrize("call", CALLS)
def test_one_wrong_value_fails(call):
    assert {step.verdict for step in checked(*call, spoil=shifted).steps} == {"failed"}


@pytest.mark.parametrize("bits", ["byte", "4bit", "2bit"])
def test_a_table_that_is_quantized_as_the_model_runs_is_checked_and_so_is_its_look_up(bits):
    name, made = f"quantized::embedding_bag_{bits}", []
    values = torch.cat([normal(99, 8), torch.ones(1, 8)])
    assert checked(f"{name}_prepack", values, spoil=lambda result: made.append(result) or result).passed
    assert not checked(
        f"{name}_prepack", values, spoil=lambda result: result ^ (torch.arange(result.shape[1]) == 0)
    ).passed
    assert [step.verdict for step in checked(f"{name}_unpack", made[0]).steps] == ["passed"]


@pytest.mark.parametrize("spoil", [lambda found: (found[0] * 1.01, found[1]), lambda found: (found[0], found[1] + 1)])
def test_a_scale_and_zero_point_that_are_chosen_as_the_model_runs_are_checked(spoil):
    call = "aten::_choose_qparams_per_tensor", normal(9, 8), True
    assert checked(*call).passed and not checked(*call, spoil=spoil).passed


@pytest.mark.parametrize(("zero_point", "dtype"), [(torch.tensor([99.5, 130.2]), 13), (torch.tensor([5, -3]), 14)])
def test_channels_with_float_zero_points_or_int32_are_checked(zero_point, dtype):
    call, made = ("aten::quantize_per_channel", normal(2, 50), torch.tensor([0.03, 0.05]), zero_point, 0, dtype), []
    assert checked(*call, spoil=lambda result: made.append(result) or result).passed
    assert not checked(*call, spoil=lambda result: QTensor(result.data + 1, result.scale, zero_point, 0)).passed
    assert checked("aten::dequantize", made[0]).passed
    assert not checked("aten::dequantize", made[0], spoil=lambda result: result + 0.03).passed


def test_a_result_with_the_wrong_qparams_fails_although_its_integers_are_right():
    report = checked("quantized::add", X, Y, *OUT, spoil=lambda result: QTensor(result.data, result.scale, 0))
    assert "zero point" in report.failures[0]


def test_a_linear_layer_that_cannot_be_checked_fails():
    report = checked("quantized::linear_dynamic", torch.full((2, 7), torch.inf), linear(5, 7))
    assert report.steps[0].verdict == "unchecked" and "not checked" in report.failures[0]


def test_the_oracle_does_not_saturate():
    layer = Linear(QuantizedArray(np.full((2, 64), 127, np.int8), 1.0, 0), None)
    x = oracles.answer.Integers.of(np.full((1, 64), 255, np.uint8), 1.0, 0)
    answer = oracles.ORACLES["linear"](oracles.answer.Context("x86", None), x, layer, 64 * 255.0, 0)
    assert answer.real.tolist() == [[64 * 255 * 127] * 2] and answer.integers.tolist() == [[127, 127]]


def test_every_operator_has_a_kernel_and_an_oracle_if_it_computes():
    assert OPERATORS.keys() == OPS.keys()
    assert oracles.ORACLES.keys() == set(ops_where(lambda op: op.computes))
    assert ACTIVATIONS.keys() == oracles.arithmetic.FUNCTIONS.keys()


def test_the_oracles_import_neither_torch_nor_the_runtime_nor_an_engine():
    nodes = [node for path in Path(oracles.__path__[0]).glob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert "onnxruntime" in imported
    assert not [name for name in imported if name.startswith(("torch", "qconvert.runtime", "qconvert.engines"))]
