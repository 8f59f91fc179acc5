"""The command passes correct models, and names the layer in which a bug is planted."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from architectures import ARCHITECTURE
from cases import CASES, CONVNET, MODELS, RUNNABLE, arrays, case_id, settings_of

from qconvert import read
from qconvert.backends import exact, int_gemm, rounding
from qconvert.engines import ENGINES, unsupported_layers
from qconvert.engines.qnnpack import Qnnpack
from qconvert.formats import artifact
from qconvert.verify import oracles

MODEL, INPUT, OUTPUTS = CONVNET / "scripted.pt", ("--input", CONVNET / "inputs.npz"), CONVNET / "outputs.npz"
RECENT = CASES / "torch-2.13"
WITH_AND_WITHOUT_INPUT = pytest.mark.parametrize("given", [INPUT, ()], ids=["input", "seeded"])


@pytest.fixture
def verify(cli):
    return lambda *arguments, status=0: json.loads(cli("verify", *arguments, "--json", status=status).out)


def failed_layers(report):
    return [step["layer"] for step in report["steps"] if step["verdict"] == "failed"]


def changed(folder, layer, change):
    """An artifact with a valid checksum, in which one layer's integers are not those of the source."""
    model = read(MODEL)
    model.layers[layer].weight.values = change(model.layers[layer].weight.values)
    artifact.write(model, ENGINES["x86"], folder / "changed.safetensors")
    return folder / "changed.safetensors"


@pytest.mark.parametrize("path", [path for path in RUNNABLE if path.stem in ("scripted", "frozen")], ids=case_id)
def test_every_step_of_a_correct_model_is_checked_and_passes(verify, path):
    given = "--input", path.parent / "inputs.npz", "--expect", path.parent / "outputs.npz"
    report = verify(path, *given, "--engine", settings_of(path)["engine"])
    assert {step["verdict"] for step in report["steps"]} == {"passed"}
    assert not any(step["seeded"] for step in report["steps"])
    assert read(path).layers.keys() <= {step["layer"] for step in report["steps"]}


@pytest.mark.parametrize("path", [path for path in MODELS if path.match("torch-2.13/*/state_dict.pt")], ids=case_id)
def test_each_layer_of_a_state_dict_is_checked_on_seeded_inputs(verify, path):
    report = verify(path)
    assert [step["layer"] for step in report["steps"]] == list(read(path).layers)
    has_convolutions = any(layer.kind == "convolution" for layer in read(path).layers.values())
    assert any("stride 1 and one group" in note for note in report["notes"]) == has_convolutions


def test_shape_can_replace_an_input_file(verify):
    shape = "x".join(map(str, arrays(INPUT[1])[0].shape))
    assert [step["operator"] for step in verify(MODEL, "--shape", shape)["steps"]][:3] == [
        "quantize",
        "convolution",
        "max pool",
    ]


@WITH_AND_WITHOUT_INPUT
def test_a_kernel_that_reads_its_weight_in_the_wrong_layout_is_named(cli, monkeypatch, given):
    right = int_gemm.centred_weight
    monkeypatch.setattr(int_gemm, "centred_weight", lambda layer: right(layer).swapaxes(-1, -2))
    finished = cli("verify", MODEL, *given, "--backend", "exact", status=1)
    assert finished.out.splitlines()[1].split()[1] == "depthwise" and "layer depthwise: " in finished.err
    assert f"{1 if given else 2} failed" in finished.out


def test_an_engine_that_packs_and_unpacks_in_the_same_wrong_layout_is_named(cli, verify, monkeypatch, tmp_path):
    monkeypatch.setattr(Qnnpack, "pack", lambda self, layer: {"weight": self.stored(layer.weight.values)})
    monkeypatch.setattr(Qnnpack, "unpack", lambda self, tensors, spec: self.restored(tensors["weight"]))
    cli("pack", MODEL, "-o", tmp_path / "wrong.safetensors", "--engine", "qnnpack")
    assert failed_layers(verify(tmp_path / "wrong.safetensors", *INPUT, status=1)) == ["stem", "depthwise", "grouped"]


@pytest.mark.parametrize("case", ["convnet", "deconv2d", "conv3d"])
def test_each_engine_packs_in_its_documented_layout(verify, case):
    path = RECENT / case / "scripted.pt"
    able = [name for name, engine in ENGINES.items() if not unsupported_layers(engine, read(path).layers)]
    assert len(able) >= 4 and all(verify(path, "--engine", name)["passed"] for name in able)


@WITH_AND_WITHOUT_INPUT
def test_a_dropped_input_zero_point_is_named(verify, monkeypatch, given):
    right = int_gemm.Accumulator.__call__
    monkeypatch.setattr(int_gemm.Accumulator, "__call__", lambda self, x, zero_point: right(self, x, 0))
    assert failed_layers(verify(MODEL, *given, "--backend", "exact", status=1))[0] == "stem"


def test_a_dropped_weight_zero_point_is_named(verify, monkeypatch):
    right = int_gemm.per_output_channel
    monkeypatch.setattr(int_gemm, "per_output_channel", lambda layer: (right(layer)[0], 0 * right(layer)[1]))
    assert "stem" in failed_layers(verify(RECENT / "convnet_asymmetric/state_dict.pt", "--backend", "exact", status=1))


@WITH_AND_WITHOUT_INPUT
def test_floor_for_round_is_named_although_it_is_never_more_than_a_step_off(verify, monkeypatch, given):
    right = rounding.to_integers
    monkeypatch.setattr(rounding, "to_integers", lambda steps, *rest, **named: right(steps.floor(), *rest, **named))
    report = verify(MODEL, *given, "--backend", "exact", status=1)
    assert set(failed_layers(report)) >= {"stem", "depthwise", "grouped", "fc"}
    assert max(step["worst_error"] for step in report["steps"]) == 1
    verify(MODEL, *given, "--backend", "exact", "--max-steps", 2)


@pytest.mark.parametrize("case", ["mlp_dynamic", "lstm_dynamic", "gru_dynamic"])
def test_floor_for_round_is_named_in_a_dynamic_layer(verify, monkeypatch, case):
    right, path = rounding.to_integers, RECENT / case / "scripted.pt"
    monkeypatch.setattr(rounding, "to_integers", lambda steps, *rest, **named: right(steps.floor(), *rest, **named))
    report = verify(path, "--input", path.parent / "inputs.npz", "--backend", "exact", status=1)
    assert set(failed_layers(report)) == read(path).layers.keys()


def test_an_error_does_not_spill_into_later_steps(verify, monkeypatch):
    right = exact.Backend.add
    monkeypatch.setattr(exact.Backend, "add", lambda self, *args: lambda a, b: right(self, *args)(a, a))
    assert failed_layers(verify(MODEL, *INPUT, "--backend", "exact", status=1)) == ["skip"]


@pytest.mark.parametrize("place", [0.05, 0.5, 0.999])
def test_an_artifact_with_a_flipped_bit_is_refused(cli, tmp_path, place):
    path = tmp_path / "model.safetensors"
    cli("pack", MODEL, "-o", path)
    content = bytearray(path.read_bytes())
    content[int(place * len(content))] ^= 1
    path.write_bytes(content)
    assert str(path) in cli("verify", path, *INPUT, status=3).err


def test_a_step_without_an_answer_is_shown_and_fails(verify, monkeypatch):
    def no_answer(*_, **__):
        raise oracles.ort.NoAnswer("its result is not defined")

    monkeypatch.setitem(oracles.ORACLES, "add", no_answer)
    steps = verify(MODEL, *INPUT, status=1)["steps"]
    assert [step["layer"] for step in steps if step["verdict"] == "unchecked"] == ["skip"]


def test_a_layer_that_the_input_does_not_reach_gets_seeded_inputs(verify, tmp_path):
    model = read(MODEL)
    model.root.attributes["spare"] = read(MODEL).layers["fc"]
    artifact.write(model, ENGINES["x86"], tmp_path / "spare.safetensors")
    report = verify(tmp_path / "spare.safetensors", *INPUT)
    assert [step["layer"] for step in report["steps"] if step["seeded"]] == ["spare"]


def test_expect_gives_the_figures_and_options_set_both_limits(cli, verify, tmp_path):
    (logits,) = arrays(OUTPUTS)
    np.save(tmp_path / "off.npy", logits + 0.1 * np.ptp(logits))
    given = MODEL, *INPUT, "--expect", tmp_path / "off.npy"
    (found,) = verify(*given, status=1)["comparisons"]
    assert found["mean_error"] == pytest.approx(0.1, abs=0.01) and found["top1_agreed"] == len(logits)
    assert "FAILED: the --expect comparison failed, " in cli("verify", *given, status=1).out
    verify(*given, "--mean-error", "12%")
    verify(*given, "--mean-error", "0.12", "--worst-error", "5%", status=1)


@pytest.mark.parametrize("spoil", [lambda y: [y, y], lambda y: [y[:1]], lambda y: [y * np.nan], lambda y: []])
def test_outputs_that_cannot_be_compared_fail(verify, tmp_path, spoil):
    torch.save([torch.from_numpy(each) for each in spoil(arrays(OUTPUTS)[0])], tmp_path / "other.pt")
    (found,) = verify(MODEL, *INPUT, "--expect", tmp_path / "other.pt", status=1)["comparisons"]
    assert not found["passed"] and found["mean_error"] is None


@WITH_AND_WITHOUT_INPUT
def test_against_names_the_first_layer_that_differs(verify, tmp_path, given):
    wrong = changed(tmp_path, "grouped", lambda values: values[::-1])
    (found,) = verify(wrong, *given, "--against", CONVNET / "frozen.pt", status=1)["comparisons"]
    assert found["first_difference"]["layer"] == "grouped"


@WITH_AND_WITHOUT_INPUT
def test_against_finds_no_difference_between_two_files_of_one_model(verify, given):
    other = CONVNET / ("traced.pt" if given else "state_dict.pt")
    assert verify(MODEL, *given, "--against", other)["comparisons"][0]["first_difference"] is None


def test_against_an_engine_shows_where_its_rounding_first_differs(verify):
    (found,) = verify(MODEL, *INPUT, "--backend", "exact", "--against", "qnnpack")["comparisons"]
    assert found["first_difference"]["layer"] == "stem" and found["reference"].endswith("on qnnpack")


def test_against_an_onnx_file(cli, verify, tmp_path):
    exported = tmp_path / "model.onnx"
    cli("export", MODEL, *INPUT, "-o", exported)
    assert verify(MODEL, *INPUT, "--against", exported)["comparisons"][0]["top1_agreed"] == 4
    wrong = changed(tmp_path, "fc", lambda values: values[::-1])
    assert str(exported) in verify(wrong, *INPUT, "--against", exported, status=1)["failures"][0]


def test_a_state_dict_in_its_architecture_is_checked_with_its_true_geometry(verify, monkeypatch, tmp_path):
    (tmp_path / "verified_net.py").write_text(ARCHITECTURE)
    monkeypatch.syspath_prepend(tmp_path)
    command = CONVNET / "state_dict.pt", "--model", "verified_net:Net", *INPUT, "--backend", "exact"
    report = verify(*command, "--expect", OUTPUTS, "--against", MODEL)
    assert not any(step["seeded"] for step in report["steps"]) and report["comparisons"][1]["first_difference"] is None

    # This bug shows only in a grouped convolution.
    right = int_gemm.centred_weight
    monkeypatch.setattr(int_gemm, "centred_weight", lambda layer: right(layer)[::-1])
    assert failed_layers(verify(*command, status=1)) == ["depthwise"]
    verify(CONVNET / "state_dict.pt", "--backend", "exact")


@pytest.mark.cuda
@pytest.mark.parametrize("path", [path for path in RUNNABLE if path.match("torch-2.13/*/scripted.pt")], ids=case_id)
def test_a_gpu_passes(verify, path):
    assert verify(path, "--input", path.parent / "inputs.npz", "--device", "cuda")["device"].startswith("cuda")
    verify(path, "--device", "cuda")


@pytest.mark.parametrize("name", ["missing.onnx", "damaged.onnx", "missing.pt"])
def test_a_bad_other_file_is_named(cli, tmp_path, name):
    (tmp_path / "damaged.onnx").write_bytes(b"not a model")
    assert name in cli("verify", MODEL, *INPUT, "--against", tmp_path / name, status=3).err


@pytest.mark.parametrize(
    "options",
    [
        ("--expect", OUTPUTS),
        ("--shape", "1x3", "--expect", OUTPUTS),
        ("--shape", "1x3", *INPUT),
        ("--mean-error", "4"),
        ("--mean-error", "nan"),
        ("--plot", "errors.jpg"),
        ("--junit", MODEL),
    ],
)
def test_options_that_would_check_less_than_they_say_are_wrong_usage(cli, options):
    cli("verify", MODEL, *options, status=2)


@pytest.mark.parametrize("against", ["qnnpack", "model.onnx"])
def test_a_comparison_needs_an_input_if_the_file_shows_none(cli, against):
    assert (
        "needs --input"
        in cli("verify", CASES / "torch-2.13/embedding_8bit/traced.pt", "--against", against, status=2).err
    )


def test_a_folder_is_verified_on_a_pool_and_a_bad_file_does_not_stop_the_rest(cli, tmp_path):
    shutil.copy(MODEL, tmp_path / "a.pt")
    (tmp_path / "b.pt").write_bytes(MODEL.read_bytes()[:999])
    shutil.copy(CONVNET / "traced.pt", tmp_path / "c.pt")
    torch.save(torch.from_numpy(arrays(INPUT[1])[0]), tmp_path / "input.pt")
    finished = cli("verify", tmp_path, "--input", tmp_path / "input.pt", "--jobs", 2, "--json", status=3)
    assert [each.get("passed") for each in json.loads(finished.out)] == [True, None, True]
    assert "2 of 3 files passed, 1 refused" in finished.err


@pytest.mark.parametrize(("chosen", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_before_onnxruntime_is_imported_unless_the_user_has_chosen(chosen, expected):
    code = "import os, sys, qconvert.cli; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    others = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=others | chosen, text=True) == f"{expected} False\n"
    )
