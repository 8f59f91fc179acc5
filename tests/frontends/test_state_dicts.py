"""State dicts of old releases in their float architectures. Nothing here needs torch's own quantization."""

import copy
import pickle
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from architectures import ConvNet, DeQuantStub, FloatFunctional, QuantStub
from cases import CASES, CONVNET, assert_recorded_outputs, case_id, inputs_of
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import qconvert
from qconvert import QconvertError, QconvertWarning
from qconvert.formats.inputs import bind
from qconvert.frontends import compile_model
from qconvert.frontends.eager import import_architecture
from qconvert.model import Geometry
from qconvert.script.values import Instance, leaves

pytestmark = pytest.mark.filterwarnings("error")
STATE_DICT = CONVNET / "state_dict.pt"


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.scale, self.shift = QuantStub(), FloatFunctional(), FloatFunctional()
        self.conv, self.squeeze, self.out = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 4, 1)
        self.act, self.leaky = nn.Hardswish(), nn.LeakyReLU(0.1)
        self.bn, self.norm = nn.BatchNorm2d(8), nn.GroupNorm(2, 8)

    def forward(self, x):
        x = self.act(self.conv(self.quant(x)))
        x = self.scale.mul(x, F.hardsigmoid(self.squeeze(F.adaptive_avg_pool2d(x, 1))))
        x = self.leaky(self.bn(F.interpolate(x, scale_factor=2)))
        return self.shift.add_scalar(self.out(self.norm(x)), 0.5).sigmoid().dequantize()


class Tagger(nn.Module):
    def __init__(self, rnn=nn.LSTM):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(50, 16), rnn(16, 12, 2, bidirectional=True), nn.Linear(24, 5)

    def forward(self, tokens):
        self.rnn.flatten_parameters()
        return self.head(self.rnn(self.embed(tokens))[0])


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.bags = nn.Embedding(40, 16), nn.EmbeddingBag(40, 16, mode="sum", include_last_offset=True)

    def forward(self, indices, offsets):
        return self.rows(indices), self.bags(indices, offsets)


def stubbed(*layers):
    return nn.Sequential(QuantStub(), *layers, DeQuantStub())


def mlp():
    return nn.Sequential(nn.Linear(24, 48), nn.ReLU(), nn.Linear(48, 10, bias=False))


def mixed():
    return nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(24, 5))


ARCHITECTURES = {
    "convnet*": ConvNet,
    "conv1d": lambda: stubbed(nn.Conv1d(4, 8, 5, 2, 2), nn.ReLU(), nn.Conv1d(8, 6, 3, dilation=2, groups=2)),
    "conv3d": lambda: stubbed(nn.Conv3d(2, 8, (2, 3, 3), 1, (0, 1, 1)), nn.ReLU(), nn.Conv3d(8, 4, 1, groups=2)),
    "deconv2d": lambda: stubbed(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2)),
    "deconv3d": lambda: stubbed(nn.ConvTranspose3d(4, 6, (2, 3, 3), 2, groups=2)),
    "embedding_*": Tables,
    "gated": Gated,
    "gru_dynamic": lambda: Tagger(nn.GRU),
    "lstm_dynamic": Tagger,
    "mixed_float": mixed,
    "mlp_dynamic": mlp,
    "mlp_fp16": mlp,
    "mlp_static": lambda: stubbed(*mlp()),
    "sparse_dynamic": lambda: nn.Sequential(nn.Linear(24, 32)),
    "sparse_static": lambda: stubbed(nn.Linear(24, 32)),
}
FILES = {
    path: make
    for case, make in ARCHITECTURES.items()
    for path in sorted(CASES.glob(f"*/{case}/*.pt"))
    if path.stem in ("state_dict", "no_metadata", "checkpoint", "module")
}
LOST = {path: "rnn" for path in FILES if path.match("torch-1.[34]/lstm*/*")}
LOST |= {path: "act" for path in FILES if path.match("torch-1.*/gated/*")}
OLD_BAGS = [path for path in FILES if path.match("torch-1.*/embedding*/*")]


def changed(model, **parts):
    for name, part in parts.items():
        setattr(model, name, part)
    return model


def assert_runs(loaded, path=STATE_DICT):
    assert_recorded_outputs(path, loaded(*inputs_of(path)))


class NoQuantizedTensors(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        assert not any(getattr(leaf, "is_quantized", False) for leaf in leaves(result)), func
        return result


@pytest.mark.parametrize("path", [path for path in FILES if path not in (*LOST, *OLD_BAGS)], ids=case_id)
def test_it_computes_what_the_release_did(path):
    assert_runs(qconvert.load(path, model=FILES[path]()), path)


@pytest.mark.parametrize("path", LOST, ids=case_id)
def test_lost_weights_and_scales_are_refused_by_name(path):
    refusal = pytest.raises(QconvertError, match=rf"(layer|file:) {LOST[path]}\b.*TorchScript")
    with refusal, warnings.catch_warnings(action="ignore"):  # the reader warns too
        qconvert.load(path, model=FILES[path]())


@pytest.mark.parametrize("path", OLD_BAGS, ids=case_id)
def test_an_old_bag_ignores_its_last_offset_and_its_artifact_does_too(path, cli, tmp_path):
    cli("pack", path, "-o", tmp_path / "packed.safetensors")
    for file in (path, tmp_path / "packed.safetensors"):
        with pytest.warns(QconvertWarning, match="layer bags: .*include_last_offset"):
            assert_runs(qconvert.load(file, model=Tables()), path)


def test_no_quantized_dtype_is_used():
    with NoQuantizedTensors():
        assert_runs(qconvert.load(STATE_DICT, model=ConvNet(), backend="exact"))


@pytest.mark.parametrize("case", ["convnet", "lstm_dynamic", "mixed_float"])
def test_the_users_object_is_left_unchanged(case):
    path = CASES / "torch-2.13" / case / "state_dict.pt"
    model = FILES[path]()
    before = pickle.dumps([(name, type(each), sorted(vars(each))) for name, each in model.named_modules()])
    weights = copy.deepcopy(model.state_dict())
    assert_runs(qconvert.load(path, model=model), path)
    assert pickle.dumps([(name, type(each), sorted(vars(each))) for name, each in model.named_modules()]) == before
    assert all(each.training and not each._forward_pre_hooks for each in model.modules())
    assert all(each.requires_grad for each in model.parameters())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("case", ["convnet", "gated", "lstm_dynamic"])
def test_it_survives_copying_pickling_and_moving(case):
    path = CASES / "torch-2.13" / case / "state_dict.pt"
    loaded, inputs = qconvert.load(path, model=FILES[path]()), inputs_of(path)
    want = loaded(*inputs)
    for twin in (copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded)), loaded.to("cpu").train()):
        assert torch.equal(twin(*inputs), want)
    with pytest.raises(QconvertError, match="float16"):
        loaded.half()


@pytest.mark.cuda
@pytest.mark.parametrize("case", ["convnet", "gated", "lstm_dynamic", "mixed_float"])
def test_it_runs_on_a_gpu(case):
    path = CASES / "torch-2.13" / case / "state_dict.pt"
    result = qconvert.load(path, model=FILES[path]()).cuda()(*inputs_of(path))
    assert result.is_cuda
    assert_recorded_outputs(path, result.cpu())


def test_threads_share_a_module():
    loaded = qconvert.load(STATE_DICT, model=ConvNet())
    batches = [torch.randn(1 + index % 3, 3, 18, 18) for index in range(24)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(loaded, batches))
    assert all(torch.equal(result, loaded(batch)) for result, batch in zip(results, batches, strict=True))


def test_methods_submodules_and_hooks_work():
    model, seen = ConvNet(), []
    model.stem.register_forward_hook(lambda module, args, result: seen.append(result))
    loaded, (x,) = qconvert.load(STATE_DICT, model=model), inputs_of(STATE_DICT)
    assert loaded.features(x).shape == (4, 24, 9, 9) and loaded.fc.in_features == 96
    assert torch.equal(seen[0].dequantize(), loaded.stem(loaded.quant(x)).dequantize())


def on_meta():
    with torch.device("meta"):
        return ConvNet()


@pytest.mark.parametrize(
    "make", [on_meta, lambda: nn.DataParallel(ConvNet()), lambda: changed(ConvNet(), bn=nn.Identity())]
)
def test_equivalent_float_architectures_are_accepted(make):
    assert_runs(qconvert.load(STATE_DICT, model=make()))


def test_an_eval_that_rewrites_weights_leaves_the_files_alone():
    class Merging(nn.Conv2d):
        def train(self, mode=True):
            self.weight.data += 1
            return super().train(mode)

    path = CASES / "torch-2.13/mixed_float/state_dict.pt"
    assert_runs(qconvert.load(path, model=changed(mixed(), **{"0": Merging(3, 6, 3)})), path)


def test_the_graph_has_each_layer_with_its_name_and_geometry():
    nodes = (
        compile_model(qconvert.read(STATE_DICT), ConvNet()).graph_of("forward", inputs_of(STATE_DICT), {}).graph.nodes
    )
    seen = {node.layer: getattr(node.args.get("layer"), "geometry", None) for node in nodes}
    assert seen.keys() >= {"quant", "stem", "depthwise", "skip", "grouped", "join", "fc", "dequant"}
    assert seen["grouped"] == Geometry((1, 1), (2, 0), (2, 1), (0, 0), groups=2)


def test_a_mismatch_is_one_error_that_lists_everything():
    model = changed(ConvNet(), extra=nn.Linear(2, 2), fc=nn.Linear(96, 7), grouped=nn.Conv2d(16, 8, (3, 1)))
    del model.depthwise
    with pytest.raises(QconvertError) as caught:
        qconvert.load(STATE_DICT, model=model)
    assert str(caught.value).startswith(
        f"{STATE_DICT}: it does not fit the architecture; missing from the file: extra.weight, extra.bias; "
        "unexpected: depthwise; wrongly shaped: grouped ((8, 8, 3, 1) in the file, (8, 16, 3, 1) in the architecture), "
        "fc ((10, 96) in the file, (7, 96) in the architecture). "
    )


class OwnForward(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


@pytest.mark.parametrize(
    ("file", "parts", "message"),
    [
        ("state_dict", {"skip": None, "quant": None}, "unexpected: quant, skip.*QuantStub"),
        ("no_metadata", {"extra": nn.BatchNorm2d(5)}, "missing from the file: extra"),
        ("state_dict", {"fc": OwnForward(96, 10)}, r"fc\.bias; unexpected: fc"),
        ("module", {"stem": nn.Conv2d(3, 16, 3, stride=2, padding=1)}, r"stem \(.*stride=\(1, 1\).*stride=\(2, 2\)"),
        ("scripted", {}, "its own program"),
    ],
)
def test_what_does_not_fit_is_refused(file, parts, message):
    with pytest.raises(QconvertError, match=message):
        qconvert.load(CONVNET / f"{file}.pt", model=changed(ConvNet(), **parts))


@pytest.mark.parametrize("lost", ["bn.", "bn.running_var", "conv.zero_point", "quant.", "scale.", "norm.weight"])
def test_entries_that_were_dropped_are_never_guessed(lost):
    path = CASES / "torch-2.13/gated/state_dict.pt"
    model = qconvert.read(path)
    kept = {key: value for key, value in model.root.attributes.items() if not key.startswith(lost)}
    with pytest.raises(QconvertError, match=rf"(layer|file:) {lost.rstrip('.')}"):
        compile_model(replace(model, root=Instance("", kept)), Gated()).call("forward", inputs_of(path), {})


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: self.quant(x).msort(), "msort .*Dequantize"),
        (lambda self, x: F.dropout(self.quant(x)), "at random"),
        (lambda self, x: self.stem(self.quant(x[:, :2])), "layer stem: .*3 channels"),
        (lambda self, x: x.view(7, -1), r"forward failed on input of shape \(4, 3, 18, 18\)"),
    ],
)
def test_a_forward_that_cannot_be_the_original_is_explained(forward, message):
    loaded = qconvert.load(STATE_DICT, model=type("Other", (ConvNet,), {"forward": forward})())
    with pytest.raises(QconvertError, match=message):
        loaded(*inputs_of(STATE_DICT))


def test_a_class_is_refused_in_place_of_an_instance():
    with pytest.raises(QconvertError, match=r"the class ConvNet.*MyNet\(\)"):
        qconvert.load(STATE_DICT, model=ConvNet)


def test_annotations_group_a_flat_run_of_inputs():
    class Stateful(Tagger):
        def forward(self, tokens, state: tuple[torch.Tensor, torch.Tensor] | None = None, **options): ...

    compiled = compile_model(qconvert.read(CASES / "torch-2.13/lstm_dynamic/state_dict.pt"), Stateful())
    assert bind({"arr_0": 1, "arr_1": 2, "arr_2": 3}, compiled.parameters("forward")) == ([1, (2, 3)], {})


@pytest.fixture
def users_directory(tmp_path, monkeypatch):
    source = f"from {__name__} import ConvNet, Tagger\nprint('noise')\ndef make(): return ConvNet()\n"
    (tmp_path / "users_nets.py").write_text(source + "def sized(width): ...\ndef number(): return 3\n")
    (tmp_path / "users_broken.py").write_text("import a_package_that_is_absent")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("users_nets", None)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("users_nets", "package.module:name"),
        ("users_nets.py:make", "models.net:Net"),
        ("users_absent:Net", "users_absent cannot be imported"),
        ("users_broken:Net", "a_package_that_is_absent"),
        ("users_nets:Net", "users_nets has no Net"),
        ("users_nets:sized", "width.*no arguments"),
        ("users_nets:number", "gives the type int"),
    ],
)
def test_a_bad_reference_is_explained(users_directory, reference, message):
    with pytest.raises(QconvertError, match=message):
        import_architecture(reference)


@pytest.mark.parametrize("name", ["ConvNet", "make"])
def test_run_takes_a_checkpoint_or_its_artifact(cli, users_directory, name):
    cli("pack", CONVNET / "checkpoint.pt", "-o", "packed.safetensors")
    for file in (CONVNET / "checkpoint.pt", "packed.safetensors"):
        run = cli("run", file, "--model", f"users_nets:{name}", "--input", CONVNET / "inputs.npz", "-o", "out.npz")
        assert_recorded_outputs(STATE_DICT, list(np.load("out.npz").values()))
        assert "noise" not in run.out


def test_a_state_dict_alone_says_what_to_pass(cli, tmp_path):
    finished = cli("run", STATE_DICT, "--input", CONVNET / "inputs.npz", "-o", tmp_path / "out.npz", status=3)
    assert "--model" in finished.err


def test_verify_checks_each_layer(cli, users_directory):
    finished = cli("verify", STATE_DICT, "--model", "users_nets:ConvNet", "--input", CONVNET / "inputs.npz")
    convolutions = {line.split()[1] for line in finished.out.splitlines() if "QLinearConv " in line}
    assert convolutions == {"stem", "depthwise", "grouped"}


def test_export_traces_the_users_forward(cli, users_directory):
    cli("export", STATE_DICT, "--model", "users_nets:ConvNet", "--input", CONVNET / "inputs.npz", "-o", "model.pt2")
    assert_runs(torch.export.load("model.pt2").module())


@pytest.mark.parametrize("setting", [lambda: torch.autocast("cpu"), lambda: torch.device("meta")])
def test_the_settings_of_a_caller_do_not_reach_the_kernels(setting):
    model, inputs = qconvert.load(STATE_DICT, model=ConvNet()), inputs_of(STATE_DICT)
    with setting():
        result = model(*inputs)
    assert_recorded_outputs(STATE_DICT, result)


class Saving(ConvNet):
    def save_pretrained(self):
        return self.state_dict()

    def save_tensors(self):
        return [value.data_ptr() for value in self.state_dict().values()]


def test_the_models_own_method_saves_the_quantized_layers_too(tmp_path):
    model, inputs = qconvert.load(STATE_DICT, model=Saving()), inputs_of(STATE_DICT)
    torch.save(model.save_pretrained(), tmp_path / "again.pt")
    assert torch.equal(qconvert.load(tmp_path / "again.pt", model=ConvNet())(*inputs), model(*inputs))
    with pytest.raises(QconvertError, match=r"save_tensors fails .* torch\.save"):
        model.save_tensors()


def test_a_hook_on_a_submodule_fires_until_it_is_removed():
    model, inputs, shapes = qconvert.load(STATE_DICT, model=ConvNet()), inputs_of(STATE_DICT), []
    model(*inputs)
    handles = [
        model.fc.register_forward_pre_hook(lambda module, args: shapes.append(args[0].shape[1])),
        model.fc.register_forward_hook(lambda module, args, result: shapes.append(result.shape[1])),
    ]
    model(*inputs), model(*inputs)
    for handle in handles:
        handle.remove()
    model(*inputs)
    assert shapes == [96, 10] * 2


@pytest.mark.parametrize(("path", "architecture"), [(STATE_DICT, ConvNet), (CONVNET / "scripted.pt", lambda: None)])
@pytest.mark.parametrize("bug", [KeyError, TypeError, AttributeError, ZeroDivisionError, AssertionError])
def test_a_bug_in_an_operator_is_not_blamed_on_the_input(path, architecture, bug, monkeypatch):
    def broken(*_):
        raise bug

    monkeypatch.setattr("qconvert.backends.rounding.add", broken)
    with pytest.raises(bug):
        qconvert.load(path, model=architecture(), backend="exact")(*inputs_of(path))


def test_a_buffer_on_the_meta_device_that_no_state_dict_holds_is_not_missed_in_the_file():
    architecture = ConvNet()
    architecture.register_buffer("position_ids", torch.arange(8, device="meta"), persistent=False)
    with pytest.raises(QconvertError, match="position_ids is on the meta device"):
        qconvert.load(CONVNET / "state_dict.pt", model=architecture)
