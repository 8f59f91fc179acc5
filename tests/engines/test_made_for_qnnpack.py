"""A model that shows that it was made for qnnpack gets that engine by default."""

import numpy as np
import pytest
import torch
from cases import CASES, CONVNET, MODELS, inputs_of, settings_of
from torch import nn

import qconvert
from qconvert.engines import choose_engine

FOR_QNNPACK = CASES / "torch-2.13/convnet_qnnpack"


@pytest.mark.filterwarnings("ignore::qconvert.QconvertWarning")
def test_it_is_the_default_of_mobile_files_and_of_those_with_its_qconfig():
    names = ("convnet_qnnpack", "convnet_onednn", "convnet_asymmetric", "fx_graph")
    static = [path for path in MODELS if path.parent.name in names or path.suffix == ".ptl"]
    static = [path for path in static if path.stem != "scripted"]  # the slowest to read
    expected = [path for path in static if path.suffix == ".ptl" or settings_of(path)["engine"] == "qnnpack"]
    assert [path for path in static if choose_engine(qconvert.read(path)).name == "qnnpack"] == expected
    assert 0 < len(expected) < len(static)


def test_qint8_activations_are_a_sign():
    model = qconvert.read(CONVNET / "state_dict.pt")
    model.root.attributes["fc.zero_point"] = np.array(-3)
    assert (choose_engine(model).name, choose_engine(model, "x86").name) == ("qnnpack", "x86")


@pytest.mark.old_kernels
@pytest.mark.filterwarnings("ignore", "error::qconvert.QconvertWarning")
def test_a_mobile_file_and_its_artifact_give_what_the_phone_gave(cli, tmp_path):
    """qnnpack ignores reduce_range, which halves the steps of a dynamic layer's input on x86."""
    torch.backends.quantized.engine, x = "qnnpack", torch.randn(16, 64)
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(64, 64)))
    torch.jit.trace(model, x)._save_for_lite_interpreter(str(path := tmp_path / "model.ptl"))
    cli("pack", path, "-o", packed := tmp_path / "model.safetensors")
    for file in (path, packed):
        torch.testing.assert_close(qconvert.load(file)(x), model(x))
    assert not torch.allclose(qconvert.load(path, engine="x86")(x), model(x), atol=1e-3)


def test_an_artifact_keeps_the_engine_that_was_chosen(cli, tmp_path):
    cli("pack", source := FOR_QNNPACK / "traced.pt", "-o", packed := tmp_path / "m.safetensors", "--engine", "x86")
    inputs = inputs_of(source)
    assert qconvert.load(packed)(*inputs).equal(qconvert.load(source, engine="x86")(*inputs))
