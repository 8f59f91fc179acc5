"""`.pte` files, run in ExecuTorch's stock runtime. Lowering is slow, so each test covers much."""

import os
import sys
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from cases import CASES, assert_recorded_outputs, inputs_of
from planted_faults import plant
from torch import nn
from torch.ao.nn import quantized as nnq
from torch.ao.nn.quantized import dynamic as nnqd
from torch.nn import functional
from wide_integers import INT64_OPERATORS, LARGE_INTEGERS

from qconvert.errors import BadFile, BadInput
from qconvert.export import runner
from qconvert.export.executorch import runner as pte_runner
from qconvert.export.executorch.runner import PteFile

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:torch", "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)
needs_executorch = pytest.mark.skipif(find_spec("executorch") is None, reason="needs executorch")
MLP = CASES / "torch-2.13/mlp_static/traced.pt"
OLD = torch.ops.quantized
STEP = 0.03


def run_file(path, inputs):
    program = pte_runner.runtime().load_program(path)
    return program.load_method("forward").execute(list(inputs))


@pytest.fixture
def export(cli, tmp_path):
    """Takes a recorded case, or a module and its input."""

    def run(source, x=None, *options, status=0):
        output, example = tmp_path / "model.pte", tmp_path / "inputs.npz"
        if x is None:
            example = source.parent / "inputs.npz"
        else:
            torch.jit.trace(source, x, check_trace=False).save(source := tmp_path / "source.pt")
            np.savez(example, x.numpy())
        finished = cli("export", source, "--input", example, "-o", output, *options, status=status)
        assert output.exists() == (status == 0)
        return output, finished

    return run


def layer(kind, *args, weight_scale=0.004, weight_zero_point=0, scale=STEP, spread=35, **options):
    made = kind(*args, **options)
    weight = torch.randn(made.weight().shape) * spread * weight_scale
    weight = torch.quantize_per_tensor(weight, weight_scale, weight_zero_point, torch.qint8)
    made.set_weight_bias(weight, torch.randn(args[1]) / 3)
    made.scale, made.zero_point = scale, 110
    return made


def quantize(x, scale=STEP):
    return torch.quantize_per_tensor(x, scale, 120, torch.quint8)


class Awkward(nn.Module):
    """What XNNPACK lacks, or takes and then gets wrong. Each result is one rounding away from exact values."""

    def __init__(self):
        super().__init__()
        self.conv, self.solid = layer(nnq.Conv2d, 4, 4, 3), layer(nnq.Conv3d, 2, 4, 2, stride=2, padding=1, groups=2)
        self.asymmetric = layer(nnq.Conv2d, 4, 4, 1, weight_zero_point=9)
        self.steep = layer(nnq.Linear, 10, 3, scale=1e-7)
        self.faint = layer(nnq.Conv2d, 4, 4, 1, weight_scale=1e-10)
        self.clipped = layer(nnq.Conv2d, 4, 4, 3, groups=4, spread=150)

    def forward(self, x):
        y = quantize(x)
        pooled = functional.max_pool2d(y, 3, 1, 1)  # the delegate holds this one as channels last
        return {
            "clamp after a layer": functional.hardtanh(self.conv(y), -0.5, 1.0),
            "the same layer at another scale": self.conv(quantize(x, STEP / 3)),
            "3-d convolution": self.solid(y.reshape(2, 2, 2, 9, 10)),
            "weight with a zero point": self.asymmetric(y),
            "ratio of scales over 256": self.steep(y),
            "bias beyond int32": self.faint(y),
            "many weights of -128": self.clipped(y),
            "add of unlike scales": OLD.add(y, quantize(x, STEP / 1e4), STEP, 100),
            "cat of unlike scales": OLD.cat([pooled, y], 3, 0.05, 100),
            "slice from before the start": pooled[:, :, -100:-2],
            "softmax of the last axis": pooled.dequantize().softmax(-1) * 10,
            "resampling by a factor": functional.interpolate(pooled.dequantize(), scale_factor=1.5, mode="bilinear"),
            "integers": pooled.int_repr().float(),
        }


class Values(nn.Sequential):
    def forward(self, x):
        return tuple(self[0](x).values())


@needs_executorch
@pytest.mark.old_kernels
def test_what_xnnpack_cannot_take_is_still_within_a_step_of_torch(export):
    model, x = Awkward(), torch.randn(2, 4, 9, 10)
    output, finished = export(Values(model), torch.randn_like(x))
    assert not finished.err
    assert "weights outside the delegate, used in float: 0.asymmetric, 0.steep\n" in finished.out
    # In floats, since stock torch saturates on these weights on a CPU without VNNI.
    weight, bias = model.clipped.weight().dequantize(), model.clipped.bias()
    in_float = functional.conv2d(quantize(x).dequantize(), weight, bias, groups=4)
    wanted = model(x) | {
        "bias beyond int32": model.faint.bias()[:, None, None].expand_as(x),
        "many weights of -128": torch.quantize_per_tensor(in_float, STEP, model.clipped.zero_point, torch.quint8),
    }
    for (name, want), got in zip(wanted.items(), run_file(output, [x]), strict=True):
        step = want.q_scale() if want.is_quantized else STEP
        assert got.shape == want.shape and (got - want.dequantize()).abs().max() <= step * 1.01, name


@needs_executorch
@pytest.mark.old_kernels
def test_an_lstm_is_one_delegate_that_stores_each_weight_once(export):
    class Last(nn.Sequential):
        def forward(self, x):
            return self[0](x)[0]

    model, x = torch.ao.quantization.quantize_dynamic(Last(nn.LSTM(128, 128))), torch.randn(3, 2, 128)
    output, finished = export(model, x)
    assert "1 XNNPACK delegate\n" in finished.out and "weights outside" not in finished.out
    assert 1 < output.stat().st_size / (2 * 512 * 128) < 1.4  # either weight again would add 0.5
    torch.testing.assert_close(run_file(output, [x])[0], model(x))


class Dynamic(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.asymmetric = layer(nnqd.Linear, 32, 12), layer(nnqd.Linear, 32, 12, weight_zero_point=-7)
        self.clipped, self.narrow = layer(nnqd.Linear, 32, 12, spread=150), layer(nnqd.Linear, 1, 3)

    def forward(self, x):
        return self.plain(x), self.asymmetric(x), self.clipped(x), self.plain(x[0, :1]), self.narrow(x[..., :1])


@needs_executorch
@pytest.mark.old_kernels
@pytest.mark.parametrize("engine", ["fbgemm", pytest.param("qnnpack", marks=pytest.mark.slow)])
def test_a_dynamic_layer_quantizes_its_input_as_its_source_does(export, monkeypatch, engine):
    monkeypatch.setattr(torch.backends.quantized, "engine", engine)  # qnnpack ignores reduce_range
    model, x = Dynamic(), torch.randn(2, 5, 32)
    output, finished = export(model, x, "--engine", engine)
    assert "1 XNNPACK delegate, with nothing outside" in finished.out
    with_outlier = x.index_put([torch.tensor(1)] * 3, torch.tensor(60.0))
    for each in with_outlier, x.abs(), -x.abs(), x * 0, x * 1e-4:
        torch.testing.assert_close(run_file(output, [each]), list(model(each)), atol=1e-4, rtol=0)


class Wide(nn.Module):
    def forward(self, x):
        doubles = (x % 10**15).double()
        return (
            *(each(x) for each in INT64_OPERATORS.values()),
            x**3,
            doubles[:, :4].sum(1),
            doubles % -7.1,
            0.1 - doubles,
        )


@needs_executorch
@pytest.mark.old_kernels
def test_int64_and_float64_keep_every_bit(export):
    output, _ = export(Wide(), torch.arange(1, LARGE_INTEGERS.numel() + 1).view_as(LARGE_INTEGERS))
    torch.testing.assert_close(run_file(output, [LARGE_INTEGERS]), list(Wide()(LARGE_INTEGERS)), atol=0, rtol=0)


@needs_executorch
def test_a_static_model_is_all_in_the_delegate_and_damage_to_it_is_refused(export, tmp_path, monkeypatch, capsys):
    output, finished = export(MLP)
    assert "1 XNNPACK delegate, with nothing outside" in finished.out and not finished.err
    assert_recorded_outputs(MLP, [each.numpy() for each in run_file(output, inputs_of(MLP))], tolerance=0.05)
    data = output.read_bytes()
    assert b".py" not in data and data.endswith(b"qconvert") and data.count(b"qconvert") == 1
    assert pte_runner.runtime().load_program(data).method_names == {"forward"}
    with pytest.raises(BadInput, match=r"exported for \(4, 24\)"):
        PteFile(output).run([np.zeros((5, 24), np.float32)])
    for damaged in b"", data[: len(data) // 2], data[:40] + b"\xff" * 200 + data[240:]:
        (path := tmp_path / "damaged.pte").write_bytes(damaged)
        with pytest.raises(BadFile):
            PteFile(path)
    monkeypatch.setattr(PteFile, "run", lambda *_: os.abort())
    with pytest.raises(BadFile, match="crashes on it"):
        PteFile(output)
    assert capsys.readouterr() == ("", "")


@needs_executorch
def test_a_wrong_layer_inside_the_delegate_is_named(export, monkeypatch):
    def flipped(emit, x, layer):
        weight = replace(layer.weight, values=layer.weight.values[::-1].copy())
        return emit.again(layer=replace(layer, weight=weight)) if layer.bias is None else None

    plant(monkeypatch, ".pte", {"float_layer": flipped})
    assert "the first layer that differs is 3 " in export(MLP, status=1)[1].err


@needs_executorch
@pytest.mark.slow
def test_a_model_that_xnnpack_rejects_runs_without_it(export, monkeypatch):
    def preprocess(*_):
        raise RuntimeError("not today")

    pte_runner.runtime()
    monkeypatch.setattr("executorch.backends.xnnpack.xnnpack_preprocess.XnnpackBackend.preprocess", preprocess)
    source = CASES / "torch-2.13/mlp_dynamic/traced.pt"
    output, finished = export(source)
    assert "not today" in finished.err and "0 XNNPACK delegates" in finished.out
    assert_recorded_outputs(source, [each.numpy() for each in run_file(output, inputs_of(source))], tolerance=0.02)


@needs_executorch
@pytest.mark.old_kernels
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.sort()[0], "no kernel for aten::sort"),
        (lambda x: 3 ** x.long().abs(), "aten::pow with fewer bits than torch.int64"),
        (lambda x: functional.layer_norm(x.double(), [5]), "aten::native_layer_norm with fewer bits"),
    ],
)
def test_an_operator_without_a_right_kernel_is_named(export, function, message):
    class Refused(nn.Module):
        def forward(self, x):
            return function(quantize(x).dequantize())

    assert message in export(Refused(), torch.randn(2, 5), status=3)[1].err


@pytest.mark.parametrize(
    ("is_installed", "message"),
    [(False, "pip install 'qconvert[executorch]'"), pytest.param(True, "beside torch", marks=needs_executorch)],
)
def test_a_missing_or_unfit_executorch_is_explained(export, monkeypatch, is_installed, message):
    pte_runner.runtime.cache_clear()
    monkeypatch.setattr(runner, "find_spec", lambda name: is_installed or None)
    monkeypatch.setitem(sys.modules, "executorch.extension.pybindings.portable_lib", None)  # its import then fails
    assert message in export(MLP, status=3)[1].err
