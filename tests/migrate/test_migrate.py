"""What migrate and unpack write, judged by stock torch."""

import argparse
import importlib
import io
import itertools
import json
import pickletools
import re
import shutil

import numpy as np
import pytest
import torch
from cases import (
    CASES,
    CONVNET,
    MODELS,
    ROOT,
    RUNNABLE,
    assert_recorded_outputs,
    case_id,
    inputs_of,
    members,
    settings_of,
    write_zip,
)

import qconvert
from qconvert.engines import ENGINES
from qconvert.formats.containers.pickler import dumps
from qconvert.formats.containers.records import Global, Record
from qconvert.formats.containers.torch_files import open_container
from qconvert.formats.containers.zip_writer import ZipContents
from qconvert.formats.containers.zip_writer import write_zip as write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")
OLD_SCRIPT, OLD_STATE = CASES / "torch-1.3/convnet/scripted.pt", CASES / "torch-1.3/convnet/state_dict.pt"
FROZEN = CONVNET / "frozen.pt"
# The first lack weights or scales; the next were built otherwise than today; torch cannot load its own sparse layers.
UNLOADABLE = re.compile(r"1\.[34]/lstm|1\.6/gated|1\.9/fx|1\.12/embedding|sparse")
WITHOUT_REDUCE_RANGE = re.compile(r"1\.[345]/\w+_dynamic")
LOADABLE = [
    path for path in MODELS if path.stem in ("state_dict", "no_metadata") and not UNLOADABLE.search(case_id(path))
]


def recipes():
    """Imported late, since it needs the quantized modules of an older torch."""
    return importlib.import_module("make_cases")


def use_engine_of(source):
    # Without reduce_range, fbgemm saturates its sums on a CPU that lacks VNNI. qnnpack never does.
    would_saturate = WITHOUT_REDUCE_RANGE.search(case_id(source))
    torch.backends.quantized.engine = "qnnpack" if would_saturate else settings_of(source)["engine"]


def assert_stock_torch_runs(source, path):
    if case_id(source) == "torch-2.13/gated/scripted.pt" and torch.__version__ < "2.13":
        pytest.skip("its copy of `interpolate` names a Lanczos operator, so this torch cannot load the source either")
    use_engine_of(source)
    with torch.no_grad():
        assert_recorded_outputs(source, torch.jit.load(str(path)).eval()(*inputs_of(source)), 0.05)


def assert_todays_model_loads(source, path):
    module = getattr(recipes(), source.parent.name)()[0]
    use_engine_of(source)
    with torch.serialization.safe_globals([torch.ScriptObject]):
        module.load_state_dict(torch.load(path, weights_only=b"CellParamsBase" not in path.read_bytes()))
    with torch.no_grad():
        assert_recorded_outputs(source, module(*inputs_of(source)), 0.05)


@pytest.mark.old_kernels
@pytest.mark.parametrize(
    "path", [path for path in RUNNABLE if path.stem != "traced" or "-1." in str(path)], ids=case_id
)
def test_stock_torch_runs_a_migrated_archive_and_migrating_again_changes_nothing(cli, tmp_path, path):
    cli("migrate", path, "-o", once := tmp_path / "once")
    assert_stock_torch_runs(path, once)
    assert "nothing was stale" in cli("migrate", once, "-o", tmp_path / "twice").out
    assert (tmp_path / "twice").read_bytes() == once.read_bytes()


@pytest.mark.old_kernels
@pytest.mark.parametrize("path", LOADABLE, ids=case_id)
def test_todays_model_loads_a_migrated_or_unpacked_state_dict(cli, tmp_path, path):
    cli("migrate", path, "-o", once := tmp_path / "once")
    assert_todays_model_loads(path, once)
    cli("migrate", once, "-o", tmp_path / "twice")
    assert (tmp_path / "twice").read_bytes() == once.read_bytes()
    cli("pack", path, "-o", tmp_path / "packed")
    cli("unpack", tmp_path / "packed", "-o", tmp_path / "unpacked", "--to", "state-dict")
    assert_todays_model_loads(path, tmp_path / "unpacked")


@pytest.mark.old_kernels
@pytest.mark.parametrize("engine", ENGINES)
def test_an_artifact_of_any_engine_goes_back_to_stock_torch(cli, tmp_path, engine):
    cli("pack", OLD_SCRIPT, "-o", tmp_path / "packed", "--engine", engine)
    cli("unpack", tmp_path / "packed", "-o", tmp_path / "script", "--to", "torchscript")
    assert_stock_torch_runs(OLD_SCRIPT, tmp_path / "script")
    cli("unpack", tmp_path / "packed", "-o", tmp_path / "state", "--to", "state-dict")
    assert_todays_model_loads(OLD_SCRIPT, tmp_path / "state")


@pytest.mark.old_kernels
@pytest.mark.parametrize("release", ["1.12", "2.13"])
def test_stock_torch_runs_a_migrated_whole_module(cli, monkeypatch, tmp_path, release):
    monkeypatch.setattr("__main__.ConvNet", recipes().ConvNet, raising=False)
    cli("migrate", source := CASES / f"torch-{release}/convnet/module.pt", "-o", tmp_path / "migrated")
    assert_recorded_outputs(source, torch.load(tmp_path / "migrated", weights_only=False)(*inputs_of(source)), 0.05)


@pytest.mark.old_kernels
@pytest.mark.parametrize("layer", [(torch.nn.Linear, 6, 4), (torch.nn.Conv2d, 3, 4, 3)], ids=["linear", "convolution"])
def test_stock_torch_runs_a_migrated_fx_module(cli, tmp_path, layer):
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    net, x = torch.nn.Sequential(layer[0](*layer[1:]), torch.nn.ReLU()).eval(), torch.randn(2, 3, 6, 6)
    prepared = quantize_fx.prepare_fx(net, get_default_qconfig_mapping(torch.backends.quantized.engine), (x,))
    prepared(x)
    torch.save(model := quantize_fx.convert_fx(prepared), tmp_path / "old")
    cli("migrate", tmp_path / "old", "-o", tmp_path / "once")
    assert torch.equal(torch.load(tmp_path / "once", weights_only=False)(x), model(x))
    cli("migrate", tmp_path / "once", "-o", tmp_path / "twice")
    assert (tmp_path / "twice").read_bytes() == (tmp_path / "once").read_bytes()


@pytest.mark.old_kernels
@pytest.mark.parametrize(("has_byteorder", "bags"), [(True, 2), (False, 3)])
def test_an_embedding_bag_gives_the_same_bags_after_migrating_or_unpacking(cli, tmp_path, has_byteorder, bags):
    from torch.ao import quantization

    net = torch.nn.ModuleList([torch.nn.EmbeddingBag(10, 8, mode="sum", include_last_offset=True)]).eval()
    net.qconfig = quantization.float_qparams_weight_only_qconfig
    converted = quantization.convert(quantization.prepare(net))  # it must outlive its state dict
    torch.save(converted.state_dict(), tmp_path / "saved")
    kept = {
        name: data for name, data in members(tmp_path / "saved").items() if has_byteorder or "byteorder" not in name
    }
    source = write_zip(tmp_path / "source", kept)
    cli("migrate", source, "-o", tmp_path / "migrated")
    cli("unpack", source, "-o", tmp_path / "unpacked", "--to", "state-dict")
    cli("pack", source, "-o", tmp_path / "packed")
    cli("unpack", tmp_path / "packed", "-o", tmp_path / "round trip", "--to", "state-dict")

    inputs = torch.arange(6), torch.tensor([0, 2, 6])
    want = qconvert.load(source, model=net)[0](*inputs)
    assert len(want) == bags
    for name in ("migrated", "unpacked", "round trip"):
        assert torch.equal(qconvert.load(tmp_path / name, model=net)[0](*inputs), want), name
        converted.load_state_dict(torch.load(tmp_path / name))


@pytest.mark.parametrize(("first", "second"), list(itertools.product([1, 2, 3], repeat=2)))
def test_every_pair_of_convolution_versions_round_trips(cli, tmp_path, first, second):
    start, middle, end = (tmp_path / name for name in ("start", "middle", "end"))
    cli("migrate", FROZEN, "-o", start, "--conv-version", first)
    report = json.loads(cli("migrate", start, "-o", middle, "--conv-version", second, "--json").out)
    assert report["changes"] == ({} if first == second else {f"convolution state of version {first}": 3})
    cli("migrate", middle, "-o", end, "--conv-version", first)
    assert end.read_bytes() == start.read_bytes()
    assert (middle.read_bytes() == start.read_bytes()) == (first == second)


@pytest.mark.old_kernels
@pytest.mark.parametrize("version", [1, 2, 3])
def test_stock_torch_computes_the_same_from_each_convolution_version(cli, tmp_path, version):
    cli("migrate", FROZEN, "-o", tmp_path / "out", "--conv-version", version)
    got, want = (torch.jit.load(str(path))(*inputs_of(FROZEN)) for path in (tmp_path / "out", FROZEN))
    assert torch.equal(got, want)


@pytest.mark.old_kernels
def test_version_1_refuses_a_transposed_convolution(cli, tmp_path):
    torch.jit.freeze(torch.jit.script(recipes().deconv2d()[0])).save(str(tmp_path / "frozen"))
    message = cli("migrate", tmp_path / "frozen", "-o", tmp_path / "out", "--conv-version", 1, status=3).err
    assert "cannot be transposed" in message and not (tmp_path / "out").exists()


class TwoMethods(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = recipes().mlp_dynamic()[0]
        self.labels = {"é": [1, 2**40]}

    def forward(self, x):
        return self.body(x)

    def best(self, x, count: int = 2):
        return self.body(x).topk(count)[1], self.labels["é"]


@pytest.mark.old_kernels
@pytest.mark.parametrize("through_artifact", [False, True])
def test_methods_submodules_and_extra_files_survive(cli, tmp_path, through_artifact):
    torch.jit.export(TwoMethods.best)
    original, x = torch.jit.script(TwoMethods()), torch.randn(3, 24)
    original.save(str(path := tmp_path / "model"), _extra_files={"labels.bin": b"\0\xff"})
    if through_artifact:
        cli("pack", path, "-o", tmp_path / "packed")
    command = ["unpack", tmp_path / "packed", "--to", "torchscript"] if through_artifact else ["migrate", path]
    cli(*command, "-o", tmp_path / "out")
    loaded = torch.jit.load(str(tmp_path / "out"), _extra_files=(extras := {"labels.bin": ""}))
    assert torch.equal(loaded.best(x)[0], original.best(x)[0]) and loaded.best(x)[1] == [1, 2**40]
    assert torch.equal(getattr(loaded.body, "0")(x), getattr(original.body, "0")(x))
    assert extras == {"labels.bin": b"\0\xff"}


@pytest.mark.old_kernels
def test_the_submodules_of_an_old_archive_work_alone(cli, tmp_path):
    cli("migrate", OLD_SCRIPT, "-o", tmp_path / "out")
    loaded, truth = torch.jit.load(str(tmp_path / "out")), np.load(OLD_SCRIPT.parent / "weights.npz")
    x = loaded.quant(*inputs_of(OLD_SCRIPT))
    weight, bias = (torch.from_numpy(truth[f"stem.{part}"]) for part in ("dequantized", "bias"))
    got, want = loaded.stem(x), torch.conv2d(x.dequantize(), weight, bias, padding=1).relu()
    assert (got.dequantize() - want.clamp(max=255 * got.q_scale())).abs().max() <= got.q_scale()


@pytest.mark.old_kernels
def test_a_checkpoint_keeps_all_its_other_entries(cli, tmp_path):
    state = {f"module.{key}": value for key, value in torch.load(CONVNET / "state_dict.pt").items()}
    layer, shared = torch.nn.Linear(3, 2), torch.arange(10.0)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(3)).sum().backward()
    optimizer.step()
    plain = {"epoch": 7, "seed": 2**80, "raw": b"\xff", "best": np.float64(0.9), "args": argparse.Namespace(tags={"a"})}
    tensors = {"optimizer": optimizer.state_dict()["state"], "losses": np.arange(3.0), "views": (shared, shared[2::3])}
    (loop := []).append(loop)
    saved = {**plain, "model": state, **tensors, "loop": loop}
    torch.save(saved, tmp_path / "old", _use_new_zipfile_serialization=False)
    cli("migrate", tmp_path / "old", "-o", tmp_path / "new")

    loaded = torch.load(tmp_path / "new", weights_only=False)
    assert list(loaded) == list(saved) and list(loaded["model"]) == list(state)
    assert {key: loaded[key] for key in plain} == plain and loaded["loop"][0] is loaded["loop"]
    torch.testing.assert_close({key: loaded[key] for key in tensors}, tensors, rtol=0, atol=0)
    assert loaded["views"][1].data_ptr() == loaded["views"][0][2:].data_ptr()
    assert torch.equal(loaded["model"]["module.stem.weight"], state["module.stem.weight"])
    assert loaded["model"]._metadata["module.fc"] == {"version": 3}


def test_a_migrated_state_dict_is_a_zip_with_todays_keys(cli, tmp_path):
    report = json.loads(cli("migrate", OLD_STATE, "-o", tmp_path / "out", "--json").out)
    assert report["changes"]["linear layer under old keys"] == report["changes"]["pickle stream"] == 1
    pickled = io.BytesIO(members(tmp_path / "out")["archive/data.pkl"])
    texts = {argument for _, argument, _ in pickletools.genops(pickled)}
    assert "fc._packed_params._packed_params" in texts and "fc.weight" not in texts
    np.testing.assert_array_equal(
        qconvert.read(tmp_path / "out").layers["fc"].weight.values, np.load(OLD_STATE.parent / "weights.npz")["fc.int"]
    )


def test_check_exits_1_for_a_stale_file(cli):
    assert "up to date" in cli("migrate", "--check", CONVNET / "scripted.pt").out
    finished = cli("migrate", "--check", CONVNET / "scripted.pt", OLD_SCRIPT, "--jobs", 1, status=1)
    assert f"{OLD_SCRIPT}: stale" in finished.out and "1 of 2 files up to date" in finished.err
    cli("migrate", OLD_SCRIPT, status=2)


def test_it_says_what_was_not_kept_and_when_an_option_changed_nothing(cli, tmp_path):
    mobile = CASES / "torch-1.12/convnet/mobile.ptl"
    assert "not kept: the mobile bytecode" in cli("migrate", mobile, "-o", tmp_path / "a").out
    assert "changed nothing" in cli("migrate", OLD_SCRIPT, "-o", tmp_path / "b", "--conv-version", 3).out


def test_a_stale_mobile_file_is_not_migrated_in_place(cli, tmp_path):
    path = shutil.copyfile(mobile := CASES / "torch-1.12/convnet/mobile.ptl", tmp_path / "model.ptl")
    assert "bytecode" in cli("migrate", path, "-o", tmp_path, "--conv-version", 3, status=3).err
    assert path.read_bytes() == mobile.read_bytes()


def test_a_mobile_file_that_is_up_to_date_stays_as_it_is(cli, tmp_path):
    cli("migrate", CONVNET / "scripted.pt", "-o", path := tmp_path / "model.ptl")
    before = write_zip(path, members(path) | {"archive/bytecode.pkl": b"bytecode"}).read_bytes()
    assert "not kept" not in cli("migrate", path, "-o", path).out
    assert path.read_bytes() == before


def test_it_says_that_new_torch_loads_no_torchscript(cli, tmp_path):
    note = "torch 2.16 loads no TorchScript"
    assert note in cli("migrate", "--check", CONVNET / "scripted.pt").out
    assert note in json.loads(cli("migrate", "--check", CONVNET / "scripted.pt", "--json").out)["notes"][0]
    assert note in cli("unpack", OLD_SCRIPT, "-o", tmp_path / "out", "--to", "torchscript").out
    assert note not in cli("migrate", "--check", CONVNET / "state_dict.pt").out


@pytest.mark.parametrize(
    ("source", "target", "missing"), [(OLD_STATE, "torchscript", "no TorchScript"), (FROZEN, "state-dict", "frozen")]
)
def test_unpack_says_what_the_source_lacks(cli, tmp_path, source, target, missing):
    assert missing in cli("unpack", source, "-o", tmp_path / "out", "--to", target, status=3).err.split(": ", 2)[2]


def test_a_trace_that_lost_its_recurrent_weights_is_refused(cli, tmp_path):
    source = CASES / "torch-1.3/lstm_dangling/traced.pt"
    for command in (["migrate"], ["unpack", "--to", "torchscript"]):
        assert "saved only pointers" in cli(*command, source, "-o", tmp_path / "out", status=3).err


DAMAGED_RECORDS = {
    "quantized tensor": Global("torch._utils", "_rebuild_qtensor")(1, 2),
    "packed object": Record(Global("torch", "ScriptObject"), (), is_new=True, state=3),
    "linear parameters": Record(Global("torch.nn.quantized.modules.linear", "LinearPackedParams"), (), state=(1,)),
}


@pytest.mark.parametrize("name", DAMAGED_RECORDS)
def test_a_damaged_entry_beside_the_model_is_refused(cli, tmp_path, name):
    with (CONVNET / "state_dict.pt").open("rb") as file:
        saved = {"model": open_container(file).unpickle(), "other": {1: DAMAGED_RECORDS[name]}}
        write_checkpoint(tmp_path / "old", ZipContents({"data": dumps(saved)}))
    assert "damaged" in cli("migrate", tmp_path / "old", "--check", status=3).err


def test_the_docs_list_every_rule_that_the_old_fixtures_meet(cli):
    old = [path for path in MODELS if "torch-1." in case_id(path) and path.stem != "traced"]
    reports = json.loads(cli("migrate", "--check", "--json", "--jobs", 1, *old, status=1).out)
    rules = {rule.rstrip("0123456789 ") for report in reports for rule in report["changes"]}
    page = (ROOT / "docs/formats.md").read_text()
    assert rules and not {rule for rule in rules if f"`{rule}" not in page}


def test_a_submodule_that_its_class_does_not_declare_is_not_dropped(cli, tmp_path):
    entries = members(CASES / "torch-2.13/convnet/scripted.pt")
    undeclared = {
        name: re.sub(rb"\n  fc : .*", b"", data) if name.endswith(".py") else data for name, data in entries.items()
    }
    found = cli("migrate", write_zip(tmp_path / "old.pt", undeclared), "-o", tmp_path / "new.pt", status=3)
    assert "does not declare its submodule fc" in found.err
