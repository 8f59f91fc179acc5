"""`qconvert.save` writes the model as it is now."""

import shutil

import pytest
import torch
from architectures import ConvNet
from cases import CASES, CONVNET, RUNNABLE, assert_recorded_outputs, case_id, inputs_of
from torch import nn

import qconvert
from qconvert import QconvertError
from qconvert.script.values import leaves

STATE_DICT, SCRIPTED = CONVNET / "state_dict.pt", CONVNET / "scripted.pt"
(X,) = inputs_of(STATE_DICT)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


@pytest.mark.parametrize("file", [each for each in RUNNABLE if each.stem != "traced"][::3], ids=case_id)
def test_a_saved_program_gives_the_recorded_outputs(file, path):
    model = qconvert.load(file)
    qconvert.save(model, path)
    again = qconvert.load(path)(*inputs_of(file))
    assert all(map(torch.equal, leaves(again), leaves(model(*inputs_of(file)))))
    assert_recorded_outputs(file, again)


@pytest.mark.parametrize("name", ["state_dict.pt", "module.pt", "checkpoint.pt"])
def test_a_float_class_is_saved_with_its_engine(name, path):
    model = qconvert.load(CONVNET / name, model=ConvNet(), engine="qnnpack")
    qconvert.save(model, str(path))
    assert qconvert.read(path).engine == "qnnpack"
    assert torch.equal(qconvert.load(path, model=ConvNet())(X), model(X))


def test_an_assigned_attribute_is_saved(path):
    for load in qconvert.load, lambda file: qconvert.load(file, model=ConvNet()):
        model = load(SCRIPTED if load is qconvert.load else STATE_DICT)
        before = model(X)
        model.fc.scale = 3 * model.fc.scale
        qconvert.save(model, path)
        assert torch.equal(load(path)(X), model(X)) and not torch.equal(model(X), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_changed_parameter_of_a_float_class_is_saved(dtype, tmp_path, path):
    class Scaled(ConvNet):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(10, dtype=dtype))

    state = qconvert.load(STATE_DICT, model=ConvNet()).state_dict()
    state["gain"] = torch.ones(10, dtype=dtype)
    torch.save(state, tmp_path / "scaled.pth")
    model = qconvert.load(tmp_path / "scaled.pth", model=Scaled())
    model.gain.data.mul_(3)
    qconvert.save(model, path)
    gain = qconvert.load(path, model=Scaled()).gain
    assert gain.dtype == dtype and gain.tolist() == [3] * 10


@pytest.mark.old_kernels
@pytest.mark.filterwarnings("ignore")
def test_a_shared_module_and_a_parameter_that_is_named_like_a_scale(tmp_path, path):
    class Net(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(4, 4), norm := nn.LayerNorm(4), norm)
            self.scale = nn.Parameter(torch.full((4,), 5.0))

    torch.save(torch.ao.quantization.quantize_dynamic(Net()).state_dict(), tmp_path / "net.pth")
    model = qconvert.load(tmp_path / "net.pth", model=Net())
    model[1].weight.data.mul_(3)
    qconvert.save(model, path)
    again = qconvert.load(path, model=Net())
    assert (again[2].weight.tolist(), again.scale.tolist()) == ([3] * 4, [5] * 4)


def test_what_an_artifact_cannot_hold_is_refused(path):
    program, eager = qconvert.load(SCRIPTED), qconvert.load(STATE_DICT, model=ConvNet())
    refused = {"submodule cannot": program.fc, "not a model that": eager.fc, "this Linear": nn.Linear(2, 2)}
    program.head = eager.head = nn.Linear(10, 2)
    for cause, model in (refused | {"head was added": program, "added or replaced": eager}).items():
        with pytest.raises(QconvertError, match=cause):
            qconvert.save(model, path)
    assert not path.exists()


def test_no_source_is_replaced(cli, tmp_path, path):
    cli("pack", CONVNET / "checkpoint.pt", "-o", path)
    before = path.read_bytes()
    with pytest.raises(QconvertError, match="loaded from"):
        qconvert.save(qconvert.load(path, model=ConvNet()), path)
    with pytest.raises(QconvertError, match="safetensors"):
        qconvert.save(qconvert.load(SCRIPTED), tmp_path / "model.pt")
    assert path.read_bytes() == before


def test_pack_does_not_take_a_saved_model_for_its_source(cli, tmp_path):
    source = shutil.copy(CASES / "torch-2.13/mlp_static/scripted.pt", tmp_path / "model.pt")
    qconvert.save(qconvert.load(source), tmp_path / "model.safetensors")
    cli("inspect", tmp_path / "model.safetensors")
    assert "holds something else" in cli("pack", source, "-o", f"{tmp_path}/", status=3).err


def test_a_pickle_of_a_loaded_model_is_named_for_what_it_is(tmp_path):
    for model in qconvert.load(SCRIPTED), qconvert.load(STATE_DICT, model=ConvNet()):
        torch.save(model, tmp_path / "whole.pth")
        with pytest.raises(QconvertError, match=r"qconvert\.load returned"):
            qconvert.read(tmp_path / "whole.pth")
        assert torch.equal(torch.load(tmp_path / "whole.pth", weights_only=False)(X), model(X))
