"""A small model to derive others from, and ways to open it and to run its exports."""

import onnxruntime
import torch
from torch import nn

import qconvert
from qconvert.frontends import compile_model
from qconvert.tensors import tensors_in

X = torch.linspace(-0.5, 0.5, 8).reshape(2, 4)  # too small to change a running peak of 1


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.register_buffer("buffer", torch.ones(1))
        self.tensor, self.items, self.table = torch.ones(1), [torch.ones(1)], {"peak": torch.ones(1)}
        self.count, self.is_ready = 0, False


def opened(architecture, source, folder):
    """A dynamically quantized model, compiled by qconvert and in stock torch."""
    torch.manual_seed(0)
    model, path = torch.ao.quantization.quantize_dynamic(architecture().eval()), folder / "source.pt"
    if source == "script":
        torch.jit.script(model).save(path)
        return compile_model(qconvert.read(path)), model
    torch.save(model.state_dict(), path)
    return compile_model(qconvert.read(path), architecture()), model


def runner(path):
    if path.suffix == ".pt2":
        with path.open("rb") as file:
            module = torch.export.load(file).module()
        return lambda *inputs: tensors_in(module(*inputs))
    session = onnxruntime.InferenceSession(path)
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: [
        torch.tensor(each) for each in session.run(None, {n: x.numpy() for n, x in zip(names, inputs, strict=True)})
    ]


def run_file(path, *inputs):
    return runner(path)(*inputs)


def from_both_sources(*rows):
    return [(*row, source) for row in rows for source in ("script", "state dict")]
