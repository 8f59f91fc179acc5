"""Exports a model that is built in a test, and runs the file without qconvert."""

import onnxruntime
import torch

import qconvert
from qconvert.export.exporter import export
from qconvert.frontends import compile_model
from qconvert.script.values import leaves


def exported(script, path, inputs, **options):
    """What `export` reports, and a function that runs the file."""
    script.save(source := path.with_name("source.pt"))
    return export(compile_model(qconvert.read(source)), path, inputs, **options), runner(path)


def runner(path):
    if path.suffix == ".pt2":
        module = torch.export.load(path).module()
        return lambda *inputs: list(leaves(module(*inputs)))
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # fused kernels saturate without VNNI
    session = onnxruntime.InferenceSession(path, options)
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: [
        torch.from_numpy(each) for each in session.run(None, {n: x.numpy() for n, x in zip(names, inputs, strict=True)})
    ]


def assert_each_close(names, got, want, atol):
    for name, ours, theirs in zip(names, got, want, strict=True):
        torch.testing.assert_close(
            ours, theirs.dequantize(), atol=atol, rtol=0, msg=lambda text, n=name: f"{n}: {text}"
        )
