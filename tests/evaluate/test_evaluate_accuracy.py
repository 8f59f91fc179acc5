"""`evaluate` and `run --batch-size`, on the digits and on small ONNX files whose results are known by hand."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from cases import CASES, ROOT
from safetensors.numpy import save_file

import qconvert
from qconvert.errors import OverLimit, QconvertWarning, Unsupported
from qconvert.evaluate.batches import Batches
from qconvert.evaluate.labels import read_labels
from qconvert.evaluate.runners import Runner
from qconvert.evaluate.samples import open_samples

DIGITS = ROOT / "fixtures/digits"
X = np.random.default_rng(0).normal(size=(11, 7)).astype(np.float32)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def onnx_file(body="y = Identity(x)", inputs="float[N, C] x", outputs="float[N, C] y", path="m.onnx"):
    text = f'<ir_version: 9, opset_import: ["" : 18]> model ({inputs}) => ({outputs}) {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), path)
    return path


@pytest.fixture
def evaluate(cli):
    """By default the model returns its input, so the input is the scores."""

    def run(scores, labels, *flags, model=None, status=0):
        np.save("x.npy", np.asarray(scores, np.float32)), np.save("y.npy", labels)
        data = "--input", "x.npy", "--labels", "y.npy", "--batch-size", 4, "--json"
        done = cli("evaluate", model or onnx_file(), *data, *flags, status=status)
        return json.loads(done.out) | {"err": done.err} if status < 2 else done.err

    return run


def test_the_example_in_the_docs(cli):
    shutil.copytree(DIGITS, ".", dirs_exist_ok=True)
    example = (ROOT / "docs/evaluate.md").read_text().split("```console\n$ qconvert ")[1].partition("```")[0]
    command, _, shown = example.partition("\n")
    printed = cli(*shlex.split(command)).out
    logits = qconvert.load("digits.pt")(torch.from_numpy(np.load("images.npz")["images"])).numpy()
    assert f"top-1 {np.mean(logits.argmax(1) == np.load('labels.npy')):.2%}" in printed.splitlines()[0]
    assert printed.partition(" (")[0] == shown.partition(" (")[0]


def test_a_tie_goes_to_the_first_class_and_nan_is_wrong(evaluate):
    scores = np.zeros((9, 7))
    scores[7:, 0] = np.nan
    report = evaluate(scores, [0, 1, 2, 3, 4, 5, 6, 0, 1])
    assert [report[key] for key in ("samples", "top1", "top5", "tied", "with_nan")] == [9, 1 / 9, 5 / 9, 7, 2]


def test_top5_counts_the_five_highest_and_is_left_out_if_it_cannot_fail(evaluate):
    labels = np.argsort(-X)[np.arange(11), np.arange(11) % 7]
    report = evaluate(X, labels)
    assert (report["top1"], report["top5"]) == (2 / 11, 9 / 11)
    assert evaluate(X[:, :5], labels % 5)["top5"] is None


@pytest.mark.parametrize("size", [1, 4, 16])
def test_a_fixed_batch_takes_any_number_of_samples(evaluate, size):
    model = onnx_file(inputs=f"float[{size}, 7] x", outputs=f"float[{size}, 7] y")
    report = evaluate(X, np.append(X.argmax(1)[:-1], X[-1].argmin()), model=model)
    assert (report["samples"], report["top1"], report["batch_size"]) == (11, 10 / 11, size)


def test_against_lists_the_samples_that_differ(evaluate):
    other = evaluate(X, X.argmax(1), "--against", onnx_file("y = Abs(x)", path="abs.onnx"))["against"]
    differing = np.flatnonzero(X.argmax(1) != np.abs(X).argmax(1)).tolist()
    assert differing and other["differing"] == differing
    assert other["agreement"] == other["top1"] == (11 - len(differing)) / 11


def test_min_top1_passes_at_the_share_and_fails_below_it(evaluate):
    labels = np.append(X.argmax(1)[:7], X.argmin(1)[7:10])
    assert evaluate(X[:10], labels, "--min-top1", "70%")["passed"]
    assert "7 of 10" in evaluate(X[:10], labels, "--min-top1", "0.71", status=1)["err"]
    assert "share of the samples" in evaluate(X[:10], labels, "--min-top1", "70", status=2)


@pytest.mark.parametrize("form", [lambda y: np.eye(7)[y], lambda y: y[:, None], np.float32, lambda y: y.astype(">u2")])
def test_other_forms_of_labels(evaluate, form):
    assert evaluate(X, form(X.argmax(1)))["top1"] == 1


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.arange(11) % 7 + 1, "subtract 1"),
        (np.arange(11) % 7 - 1, "go from -1 to 5"),
        (np.zeros(10), "10 labels, and there are 11 samples"),
        (np.full(11, 0.5), "the label 0.5"),
        (np.full(11, np.nan), "the label nan"),
        (np.full((11, 7), 1 / 7), "not one-hot"),
        (np.eye(11), "11 classes, and the model has 7"),
        (np.full(11, "cat"), "not an array of numbers"),
    ],
)
def test_wrong_labels_are_refused(evaluate, labels, message):
    error = evaluate(X, labels, status=3)
    assert "y.npy: " in error and message in error


def test_labels_that_are_off_by_one_within_the_range_warn(evaluate):
    assert "100.00% with -1" in evaluate(np.eye(7)[:6], np.arange(1, 7))["err"]


def test_labels_may_lie_beside_the_inputs(cli):
    np.savez("data.npz", labels=X.argmax(1), x=X)
    assert "top-1 100.00%" in cli("evaluate", onnx_file(), "--input", "data.npz", "--labels", "data.npz").out


def test_outputs_that_are_not_plainly_scores_need_a_word(evaluate):
    single = [[-1], [0], [0.2], [2]]
    assert "--threshold" in evaluate(single, [0, 0, 1, 1], status=3)
    assert [evaluate(single, [0, 0, 1, 1], "--threshold", at)["top1"] for at in (0, 0.5)] == [1, 0.75]
    two = onnx_file("y = Neg(x) z = Identity(x)", outputs="float[N, C] y, float[N, C] z", path="two.onnx")
    assert "--scores" in evaluate(X, X.argmax(1), model=two, status=3)
    assert [evaluate(X, X.argmax(1), "--scores", index, model=two)["top1"] for index in (0, 1)] == [0, 1]
    deep = onnx_file(inputs="float[N, A, B] x", outputs="float[N, A, B] y", path="deep.onnx")
    assert evaluate(X[..., None], X.argmax(1), model=deep)["top1"] == 1
    assert "for classifiers" in evaluate(np.dstack([X, X]), X.argmax(1), model=deep, status=3)


SAVERS = {
    "x.npy": np.save,
    "fortran.npy": lambda path, x: np.save(path, np.asfortranarray(x, ">f8")),
    "x.npz": np.savez,
    "zipped.npz": np.savez_compressed,
    "zipped_fortran.npz": lambda path, x: np.savez_compressed(path, np.asfortranarray(x)),
    "x.safetensors": lambda path, x: save_file({"x": x}, path),
    "x.pt": lambda path, x: torch.save(torch.tensor(x), path),
    "old.pt": lambda path, x: torch.save(torch.tensor(x), path, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("path", SAVERS)
def test_every_format_is_read_in_batches(cli, path):
    SAVERS[path](path, X)
    cli("run", onnx_file(), "--input", path, "--batch-size", 4, "-o", "out.npy")
    assert np.array_equal(np.load("out.npy"), X)
    Path(path).write_bytes(Path(path).read_bytes()[:-30])
    assert path in cli("run", "m.onnx", "--input", path, "--batch-size", 4, "-o", "out.npy", status=3).err


@pytest.mark.parametrize("path", ["x.npz", "zipped.npz", "x.pt"])
def test_a_damaged_sample_is_found_by_its_checksum(cli, path):
    SAVERS[path](path, np.random.default_rng(0).normal(size=(2000, 7)).astype(np.float32))
    content = bytearray(Path(path).read_bytes())
    content[len(content) // 2] ^= 1
    Path(path).write_bytes(content)
    assert "damaged" in cli("run", onnx_file(), "--input", path, "--batch-size", 999, "-o", "out.npy", status=3).err


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's count of resident pages")
@pytest.mark.parametrize("path", ["x.npy", "x.npz", "zipped.npz", "x.safetensors", "x.pt"])
def test_memory_follows_the_batch(path):
    SAVERS[path](path, x := np.zeros((64, 2**16), np.float32))
    before, most = resident_bytes(), 0
    with open_samples(Path(path)) as samples:
        for rows in samples.ranges(1):
            samples.batch(list(rows))
            most = max(most, resident_bytes() - before)
    assert most < x.nbytes / 2


def test_run_in_batches_gives_the_bits_of_a_whole_run(cli):
    words = "run", DIGITS / "digits.pt", "--input", DIGITS / "images.npz", "-o"
    cli(*words, "whole.npy")
    assert "warning" not in cli(*words, "parts.npy", "--batch-size", 100).err
    assert np.array_equal(np.load("whole.npy"), np.load("parts.npy"))


def test_several_inputs_are_cut_alike_and_a_shared_one_is_not(cli):
    model = onnx_file("p = Mul(x, mask) y = Add(p, bias)", "float[N, C] x, float[N, C] mask, float[C] bias")
    np.savez("x.npz", mask=X[::-1], x=X, bias=X[0])
    assert "bias has 7 rows" in cli("run", model, "--input", "x.npz", "--batch-size", 4, "-o", "out.npy").err
    assert np.allclose(np.load("out.npy"), X * X[::-1] + X[0], atol=1e-6)


def test_dynamic_quantization_is_said_to_depend_on_the_batch(cli):
    case = CASES / "torch-2.13/mlp_dynamic"
    done = cli("run", case / "traced.pt", "--input", case / "inputs.npz", "--batch-size", 2, "-o", "out.npz")
    assert "depend on the batch" in done.err


class Function(Runner):
    file = setting = "function"

    def __init__(self, function):
        self.function = function

    def outputs(self, values):
        return [self.function(*values.values())]


def in_batches(function, size):
    np.save("x.npy", X)
    with open_samples(Path("x.npy")) as samples:
        return Batches(Function(function), samples, size).joined(lambda: None)[0]


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.cumsum(0), "depends on the other rows"),
        (lambda x: x - x.mean(0), "depends on the other rows"),
        (lambda x: x[None], "no row for each sample"),
        (lambda x, calls=[]: x + 1e-3 * len(calls.append(0) or calls), "keeps state"),
    ],
)
def test_a_model_whose_rows_are_not_samples_is_refused(function, message, size):
    with pytest.raises(Unsupported, match=message):
        in_batches(function, size)


def test_padding_leaves_the_range_of_the_last_batch_as_it_is():
    with pytest.warns(QconvertWarning, match="depend on the batch"):
        found = in_batches(lambda x: x + 1e-2 * np.ptp(x + 9), 4)
    assert np.array_equal(found[8:], X[8:] + 1e-2 * np.ptp(X[8:] + 9))


def test_an_export_with_state_is_refused(evaluate):
    model = onnx_file("y = Add(x, h) g = Neg(h)", "float[N, C] x, float[1] h", "float[N, C] y, float[1] g")
    np.savez("m.state.npz", h=np.zeros(1, np.float32))
    assert "keeps state" in evaluate(X, X.argmax(1), "--scores", 0, model=model, status=3)


@pytest.mark.old_kernels
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_trace_with_a_frozen_batch_runs_at_that_size(evaluate):
    torch.jit.trace(torch.nn.Sequential(torch.nn.Flatten(0), torch.nn.Unflatten(0, (8, 7))), torch.ones(8, 7)).save(
        "m.pt"
    )
    report = evaluate(X, X.argmax(1), model="m.pt")
    assert (report["top1"], report["batch_size"]) == (1, 8)


def test_only_what_is_held_of_a_compressed_file_counts_against_the_limit(monkeypatch):
    monkeypatch.setenv("QCONVERT_MAX_INFLATED_BYTES", str(2**20))
    monkeypatch.setattr("qconvert.evaluate.labels.VALUES_AT_ONCE", 2**16)
    labels = np.random.default_rng(0).integers(1000, size=1500)
    np.savez_compressed("y.npz", np.eye(1000)[labels])
    assert np.array_equal(read_labels(Path("y.npz")).indices, labels)
    for held_whole in (np.zeros((1, 2**20)), np.zeros((2**10, 2**10), order="F")):
        np.savez_compressed("y.npz", held_whole)
        with pytest.raises(OverLimit):
            read_labels(Path("y.npz"))


@pytest.mark.parametrize("model", [DIGITS / "digits.pt", "digits.onnx"], ids=["model", "export"])
def test_an_input_that_is_mostly_clipped_is_named(cli, evaluate, model):
    images, labels = np.load(DIGITS / "images.npz")["images"][:8], np.load(DIGITS / "labels.npy")[:8]
    if model == "digits.onnx":
        cli("export", DIGITS / "digits.pt", "--input", DIGITS / "images.npz", "-o", model)
    assert "clipped" not in evaluate(images, labels, model=model)["err"]
    assert "clipped" in evaluate(images * 255, labels, model=model)["err"]


def test_rows_that_are_mixed_only_a_little_are_refused(evaluate):
    body = "axis = Constant<value_int = 0>() gain = Constant<value_float = 0.005>() sums = CumSum(x, axis)"
    model = onnx_file(f"{body} little = Mul(sums, gain) y = Add(x, little)")
    assert "depends on the other rows" in evaluate(X, np.arange(11) % 7, model=model, status=3)
