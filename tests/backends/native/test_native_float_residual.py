"""A float result plus a residual is quantized within the kernel of its layer, with the bits of `exact`."""

import numpy as np
import pytest
import torch
from native_harness import ENGINE_NAMES, ISAS, Draw
from test_native_backend import check_program, qparams, weight

from qconvert.backends.native import subgraphs
from qconvert.model import Convolution, Geometry, Linear


def block(draw, call, x):
    _, channels, _, width = map(int, call("aten::size", x))
    y = call("aten::quantize_per_tensor", x, *qparams(draw), torch.quint8)
    groups, size = draw.pick(1, channels), draw.pick(1, 3)
    geometry = Geometry((1, 1), (size // 2,) * 2, (1, 1), (0, 0), groups)
    bias = draw.random.standard_normal(channels, np.float32)
    kind, layer = draw.pick(
        *[("conv", Convolution(weight(draw, channels, channels // groups, size, size), bias, geometry))] * 3,
        ("linear", Linear(weight(draw, width, width), None)),
    )
    other, result = call("aten::dequantize", y), call(f"qconvert::{kind}_to_float", y, layer)
    total = call("aten::add", *draw.pick((result, other), (other, result)))
    total = call("aten::relu", total) if draw.pick(False, True) else total
    return call("aten::quantize_per_tensor", total, *qparams(draw), torch.quint8), draw.pick(y, other)


@pytest.mark.parametrize("isa", ISAS, ids=lambda isa: isa.name)
def test_the_block_is_one_call(isa, monkeypatch):
    monkeypatch.setenv("QCONVERT_ISA", isa.name)
    monkeypatch.setattr(
        subgraphs.Subgraph, "_run_and_compile", None
    )  # no subgraph may fall back to running node by node
    for seed in range(12):
        x = Draw(seed).floats((2, (3, 19, 70)[seed % 3], 5, 6))
        ops = check_program(lambda call, x, seed=seed: block(Draw(seed), call, x), x, ENGINE_NAMES[seed % 4])
        assert [op for op in ops if op not in ("size", "guard")] == ["subgraph"]


@pytest.mark.parametrize("case", ["alpha", "broadcast", "shared", "written"])
def test_what_the_kernel_would_get_wrong_stays_in_torch(case):
    def program(call, x):
        y = call("aten::quantize_per_tensor", x, 0.05, 128, torch.quint8)
        other = call("aten::dequantize", call("aten::slice", y, 0, 0, 1) if case == "broadcast" else y)
        result = call("qconvert::linear_to_float", y, Linear(weight(Draw(0), 6, 6), None))
        if case == "written":
            call("aten::mul_", call("aten::select", other, 0, 0), 2)
        total = call("aten::add", result, other, alpha=1 + (case == "alpha"))
        return call("aten::quantize_per_tensor", total, 0.04, 100, torch.quint8), total if case == "shared" else y

    assert "aten::add.Tensor" in check_program(program, Draw(0).floats((4, 6)))
