"""Exports of models that are built here, against stock torch."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import Tensor, nn
from torch.ao.nn import quantized as nnq
from torch.ao.nn.quantized import dynamic as nnqd
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from qconvert.script.values import leaves

pytestmark = [
    pytest.mark.old_kernels,
    pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning"),
]
OLD = torch.ops.quantized
STEP = 0.03


@pytest.fixture
def export(cli, tmp_path):
    """Gives a function that runs the exported file, and what the command printed."""

    def run(script, inputs, suffix, *options, status=0):
        source, output = tmp_path / "source.pt", tmp_path / f"model{suffix}"
        script.save(source)
        np.savez(tmp_path / "x.npz", *(each.numpy() for each in inputs))
        finished = cli("export", source, "--input", tmp_path / "x.npz", "-o", output, *options, status=status)
        assert output.exists() == (status == 0)

        def exported(*inputs):
            if suffix == ".pt2":
                return list(leaves(torch.export.load(output).module()(*inputs)))
            session = onnxruntime.InferenceSession(output)
            feeds = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
            return [torch.from_numpy(each) for each in session.run(None, feeds)]

        return exported, finished

    return run


def quantize(x, dtype=torch.quint8):
    return torch.quantize_per_tensor(x, STEP, 120 if dtype == torch.quint8 else 3, dtype)


def dynamic(layer):
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(layer))[0]


POOLS = {
    "ceil_mode": lambda x: functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "ceil_mode, padding not counted": lambda x: functional.avg_pool2d(x, 2, 2, 1, True, False),
    "divisor": lambda x: functional.avg_pool2d(x, 3, 2, 1, divisor_override=7),
    "max with ceil_mode": lambda x: functional.max_pool2d(x, 2, 2, 1, ceil_mode=True),
    "uneven": lambda x: functional.adaptive_avg_pool2d(x, (4, 3)),
    "uneven 3d": lambda x: functional.adaptive_avg_pool3d(x[:, None], (3, 4, 3)),
    "nearest-exact": lambda x: functional.interpolate(x, (5, 13), mode="nearest-exact"),
}
GAIN, SHIFT = torch.tensor([0.5, 1, 1.5, 2]), torch.tensor([0.3, -0.2, 0, 1])
OPERATORS = {
    **{f"float {name}": pool for name, pool in POOLS.items()},
    **{name: lambda x, pool=pool: pool(quantize(x)) for name, pool in POOLS.items()},
    "adaptive max": lambda x: functional.adaptive_max_pool2d(x, (4, 3)),
    "stft": lambda x: torch.stft(x.flatten(1), 16, 4, window=torch.hann_window(16), return_complex=True).abs(),
    "batch norm": lambda x: OLD.batch_norm2d_relu(quantize(x), GAIN, SHIFT, SHIFT, GAIN, 1e-5, STEP, 100),
    "group norm": lambda x: OLD.group_norm(quantize(x), 2, GAIN, SHIFT, 1e-5, STEP, 100),
    "celu": lambda x: OLD.celu(quantize(x), STEP, 60, 0.5),
    "mul_relu": lambda x: OLD.mul_relu(quantize(x), quantize(-x.flip(1)), STEP, 10),
    "int8": lambda x: OLD.add_relu(quantize(x, torch.qint8), quantize(x / 3, torch.qint8), STEP, -5),
    "int32": lambda x: OLD.add(quantize(x, torch.qint32), quantize(x * 9, torch.qint32), STEP, -5),
    "sizes": lambda x: x.reshape(x.size(0) * 2, x.size(1) // 2, -1)[:, :, : x.size(2) - 1] / x.size(0),
}


class Operators(nn.Module):
    def forward(self, x):
        return tuple(operator(x) for operator in OPERATORS.values())


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_each_operator_is_within_a_step_of_torch_at_another_batch(export, suffix):
    example, x = torch.randn(1, 4, 9, 10), torch.randn(3, 4, 9, 10)
    exported, _ = export(torch.jit.trace(Operators(), example), [example], suffix)
    for name, got, want in zip(OPERATORS, exported(x), Operators()(x), strict=True):
        allowed = STEP * 1.001 if want.is_quantized else 1e-4
        torch.testing.assert_close(
            got, want.dequantize(), atol=allowed, rtol=0, msg=lambda text, n=name: f"{n}: {text}"
        )


def test_a_bias_beyond_int32_survives_fusion(export):
    layer, x = nnq.Conv2d(2, 2, 1), torch.randn(2, 2, 4, 4)
    weight = torch.tensor([[1e-8, -1e-8], [0.3, 0.2]]).view(2, 2, 1, 1)
    scales, zero_points = torch.tensor([1e-10, 0.005]), torch.zeros(2, dtype=torch.long)
    layer.set_weight_bias(
        torch.quantize_per_channel(weight, scales, zero_points, 0, torch.qint8), torch.tensor([2, 0.1])
    )
    layer.scale, layer.zero_point = STEP, 128
    model = nn.Sequential(nnq.Quantize(STEP, 120, torch.quint8), layer, nnq.DeQuantize())
    exported, _ = export(torch.jit.trace(model, x), [x], ".onnx")
    want = functional.conv2d(quantize(x).dequantize(), weight, layer.bias())
    torch.testing.assert_close(exported(x)[0], want, atol=STEP, rtol=0)


def test_a_dynamic_convolution_keeps_its_quantization(export):
    layer, x = nnqd.Conv1d(3, 4, 3), torch.randn(2, 3, 9)
    layer.set_weight_bias(torch.quantize_per_tensor(torch.randn(4, 3, 3) / 4, 0.01, 0, torch.qint8), torch.randn(4))
    exported, _ = export(torch.jit.script(layer), [x], ".onnx")
    torch.testing.assert_close(exported(x)[0], layer(x), atol=1e-4, rtol=0)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = dynamic(nn.LSTM(5, 6, batch_first=True, bidirectional=True))

    def forward(self, x, lengths):
        packed, (hidden, _) = self.rnn.forward_packed(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return pad_packed_sequence(packed, batch_first=True, padding_value=-1.0)[0], hidden


def test_a_packed_sequence_takes_other_lengths(export):
    model, example = Packed(), (torch.randn(2, 4, 5), torch.tensor([4, 4]))
    exported, _ = export(torch.jit.script(model), example, ".onnx", "--dynamic", "x:1")
    x, lengths = torch.randn(3, 7, 5), torch.tensor([2, 6, 3])
    torch.testing.assert_close(exported(x, lengths), list(model(x, lengths)), atol=1e-4, rtol=0)


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = dynamic(nn.Linear(8, 8))


class BranchOnSize(Base):
    def forward(self, x):
        return self.fc(x) if x.size(0) < 100 else -self.fc(x)


class Nested(Base):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(1)

    def forward(self, x):
        return x

    @torch.jit.export
    def step(self, x: Tensor, state: tuple[Tensor, Tensor], gain: float = 2.0) -> dict[str, Tensor]:
        self.last = self.fc(x.relu_())
        return {"score": self.last * gain, "it's; os": self.fc(state[0]) - state[1]}


def test_a_branch_on_a_dynamic_size_is_refused(export):
    _, finished = export(torch.jit.script(BranchOnSize()), [torch.randn(2, 8)], ".pt2", "--dynamic", "x:0", status=3)
    assert "wrong for input of shape (100, 8)" in finished.err and finished.err.count("\n") == 1


def test_a_batch_that_chooses_the_path_is_fixed(export):
    model, x = BranchOnSize(), torch.randn(2, 8)
    exported, finished = export(torch.jit.script(model), [x], ".onnx")
    assert "x:0 is fixed" in finished.err and "input x: 2 x 8" in finished.out
    torch.testing.assert_close(exported(x)[0], model(x))


def test_ports_are_named_after_arguments_and_a_shared_layer_is_stored_once(export, tmp_path):
    model, (x, hidden, cell) = Nested(), torch.randn(3, 2, 8)
    exported, _ = export(torch.jit.script(model), [x, hidden, cell], ".onnx", "--method", "step")
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert [each.name for each in graph.input] == ["x", "state_0", "state_1"]
    assert [each.name for each in graph.output] == ["output_score", "output_it_s__os"]
    assert [each.name for each in graph.initializer if each.dims == [8, 8]] == ["fc.weight"]
    torch.testing.assert_close(exported(x, hidden, cell), list(model.step(x.clone(), (hidden, cell)).values()))
