"""A bug that is planted in the runtime or in an oracle makes `verify` fail."""

import json

import pytest
import torch
from architectures import ARCHITECTURE
from cases import CASES, CONVNET
from draws import CPU, call_with
from golden import golden_rows, row_id
from verify_calls import OUT, STATE, X, Y, checked, linear, normal

from qconvert.backends import available_backends, choose_backend
from qconvert.engines import ENGINES
from qconvert.model.catalog import QUANTIZED_ONLY
from qconvert.runtime import operators
from qconvert.runtime.executor import ExecutionPlan
from qconvert.runtime.model import CompiledModel
from qconvert.runtime.registry import ADAPTERS, QUANTIZED_ADAPTERS, Operator
from qconvert.script.values import map_leaves
from qconvert.verify import oracles
from qconvert.verify.expected_nodes import rule_of
from qconvert.verify.nodes import CheckedDispatcher, Checker
from qconvert.verify.report import Report

LSTM, GRU, BAGS = (CASES / "torch-2.13" / name for name in ("lstm_dynamic", "gru_dynamic", "embedding_8bit"))


@pytest.fixture
def failures(cli):
    def run(case, *options, file="scripted.pt"):
        found = cli("verify", case / file, "--input", case / "inputs.npz", *options, "--json", status=1)
        return " | ".join(json.loads(found.out)["failures"])

    return run


def zeroed(value):
    return map_leaves(lambda leaf: torch.zeros_like(leaf) if isinstance(leaf, torch.Tensor) else leaf, value)


def spoil_operator(monkeypatch, name, spoil):
    right = Operator.run
    monkeypatch.setattr(
        Operator, "run", lambda self, *args: (spoil if self.name == name else _same)(right(self, *args))
    )


def _same(result):
    return result


@pytest.mark.parametrize(
    ("case", "spoil"),
    [
        (LSTM, lambda state: [zeroed(state[0]), state[1]]),
        (LSTM, lambda state: [state[0], zeroed(state[1])]),
        (LSTM, lambda state: [state[0], state[1] * 1.1]),
        (GRU, zeroed),
    ],
    ids=["hidden", "cell", "slightly", "gru"],
)
def test_a_wrong_final_state(failures, monkeypatch, case, spoil):
    spoil_operator(monkeypatch, "rnn_layer", lambda result: (result[0], spoil(result[1])))
    assert "in its final state" in failures(case)


@pytest.mark.parametrize("spoil", [lambda y, h, c: (y, c, h), lambda y, h, c: (y, h, zeroed(c))])
def test_final_states_that_are_put_together_wrongly(failures, monkeypatch, spoil):
    right = ADAPTERS["aten::quantized_lstm"]
    monkeypatch.setitem(ADAPTERS, "aten::quantized_lstm", lambda *args, **kwargs: spoil(*right(*args, **kwargs)))
    assert "does not return what its last node computed" in failures(LSTM)


def test_a_wrong_state_of_a_cell(monkeypatch):
    call = "quantized::quantized_lstm_cell_dynamic", normal(3, 5), list(STATE), linear(24, 5), linear(24, 6)
    assert checked(*call).passed
    spoil_operator(monkeypatch, "gates", lambda state: [state[0], zeroed(state[1])])
    assert "in its final state" in checked(*call).failures[0]


def test_a_wrong_sum_of_a_bag(failures, monkeypatch):
    spoil_operator(monkeypatch, "embedding_bag", lambda sums: sums.flip(0))
    assert "further from float" in failures(BAGS)


@pytest.mark.parametrize("spoil", [zeroed, lambda outputs: [y * 1.001 for y in outputs]], ids=["zeroed", "slightly"])
def test_a_wrong_result_of_an_execution_plan(failures, monkeypatch, spoil):
    right = ExecutionPlan.run
    monkeypatch.setattr(ExecutionPlan, "run", lambda *args: spoil(right(*args)))
    assert "second call does not give" in failures(CONVNET)


def test_an_execution_plan_that_ignores_its_input(failures, monkeypatch):
    right, first = ExecutionPlan.run, {}
    monkeypatch.setattr(ExecutionPlan, "run", lambda *args: first.setdefault("result", right(*args)))
    assert "call with other values does not give" in failures(CONVNET)


def test_a_wrong_result_while_capturing_the_graph(failures, monkeypatch):
    right = CompiledModel._run_without_plan
    monkeypatch.setattr(CompiledModel, "_run_without_plan", lambda *args: zeroed(right(*args)))
    assert "first call does not give" in failures(CONVNET)


class Counting(torch.nn.Module):
    """Its third call differs from the first two."""

    def __init__(self):
        super().__init__()
        self.fc, self.calls = torch.nn.Linear(4, 4), 0

    def forward(self, x):
        self.calls += 1
        return self.fc(x) * (self.calls // 3 + 1)


class Noisy(Counting):
    def forward(self, x):
        return self.fc(x + torch.randn_like(x))


@pytest.mark.old_kernels
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("net", [Counting, Noisy])
def test_a_model_whose_calls_differ_is_not_mistaken_for_a_wrong_plan(cli, tmp_path, net):
    torch.jit.script(torch.ao.quantization.quantize_dynamic(net())).save(tmp_path / "model.pt")
    assert "passed: 1 of 1 steps" in cli("verify", tmp_path / "model.pt", "--shape", "2x4").out


@pytest.mark.parametrize(
    "oracle",
    [lambda *_: [][0], lambda *_: torch.zeros(2).view(3), lambda *_: None, lambda *_: oracles.ort.run("Add", 1.0)],
    ids=["IndexError", "RuntimeError", "no answer", "refused by onnxruntime"],
)
def test_an_oracle_that_crashes(failures, monkeypatch, oracle):
    monkeypatch.setitem(oracles.ORACLES, "add", oracle)
    assert "layer skip: not checked: internal error" in failures(CONVNET)


@pytest.mark.parametrize("file", ["scripted.pt", "state_dict.pt"])
@pytest.mark.parametrize(
    ("name", "other", "reason"),
    [
        ("quantized::add_relu", "quantized::mul_relu", "it ran mul, and should run add"),
        ("quantized::add_relu", "quantized::add", "wrong relu: False for True"),
        ("quantized::conv2d", "quantized::conv2d_relu", "wrong relu: True for False"),
    ],
)
def test_an_operator_that_is_mapped_to_another(failures, monkeypatch, tmp_path, file, name, other, reason):
    (tmp_path / "verified_net.py").write_text(ARCHITECTURE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(ADAPTERS, name, ADAPTERS[other])
    options = ("--model", "verified_net:Net") if file == "state_dict.pt" else ()
    assert reason in failures(CONVNET, *options, file=file)


WINDOW, NORM = ([3, 3], [2, 2], [1, 1]), (normal(6), None, normal(6), normal(6).abs() + 1, 1e-5, *OUT)


def like(name):
    return ADAPTERS.get(name) or QUANTIZED_ADAPTERS[name]


WRONG_ADAPTERS = [
    (("quantized::add", X, Y, *OUT), lambda run, a, b, *qparams: operators.arithmetic.add(run, a, a, *qparams)),
    (("quantized::add", X, Y, *OUT), lambda run, a, b, *qparams: operators.arithmetic.add(run, a, b, *a.qparams[:2])),
    (("quantized::add", X, Y, *OUT), lambda run, a, *rest: operators.arithmetic.add(run, a, *rest) and a),
    (("quantized::add_scalar", X, 1.5), like("quantized::mul_scalar")),
    (("quantized::cat_relu", [X, Y], 1, *OUT), like("quantized::cat")),
    (("quantized::batch_norm2d_relu", X, *NORM), like("quantized::batch_norm2d")),
    (("quantized::linear_relu_dynamic", normal(3, 7), linear(5, 7)), like("quantized::linear_dynamic")),
    (
        ("quantized::linear_dynamic", normal(3, 7), linear(5, 7), True),
        lambda *args: operators.weighted.linear_dynamic(*args[:3]),
    ),
    (("quantized::elu", X, *OUT, 0.7), like("quantized::celu")),
    (("aten::sigmoid", X), like("aten::hardsigmoid")),
    (("aten::relu6", X), like("aten::relu")),
    (("aten::relu", X), lambda run, x: x),
    (("aten::max_pool2d", X, *WINDOW), like("aten::avg_pool2d")),
    (("aten::avg_pool2d", X, *WINDOW, False, False), lambda *args: operators.pooling._avg_pool(2, *args[:5])),
    (("aten::flip", X, [1]), lambda run, x, dims: run.call("aten::clone", x)),
    (("aten::clone", X), like("aten::relu")),
]


@pytest.mark.parametrize(("call", "adapter"), WRONG_ADAPTERS, ids=[call[0] for call, _ in WRONG_ADAPTERS])
def test_a_wrong_adapter_whose_steps_all_agree_with_their_oracles(monkeypatch, call, adapter):
    name = call[0]
    assert [step for step in checked(*call).steps if step.verdict != "passed"] == []
    monkeypatch.setitem(ADAPTERS if name in ADAPTERS else QUANTIZED_ADAPTERS, name, adapter)
    (failed,) = [step for step in checked(*call).steps if step.verdict != "passed"]
    assert failed.operator == name and failed.reason.startswith(f"for {name}, it ")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("row", golden_rows(), ids=row_id)
def test_every_operator_row_passes_when_no_bug_is_planted(row):
    for backend, call in zip(available_backends(CPU), row.calls(), strict=False):
        report = Report("model", row.engine, backend, "cpu", max_steps=1, strict=False)
        checker = Checker(report, choose_backend(backend, ENGINES[row.engine], CPU))
        call_with(CheckedDispatcher(checker.backend, checker=checker), row.name, call.arguments)
        assert [step.reason for step in report.steps if step.verdict == "failed"] == []


def test_every_quantized_operator_that_computes_has_a_rule():
    only_moves = """quantized::dropout aten::_empty_affine_quantized aten::_index_put_impl_ aten::int_repr aten::qscheme
        aten::_make_per_channel_quantized_tensor aten::_make_per_tensor_quantized_tensor""".split()
    assert {name for name in QUANTIZED_ONLY if "::q_" not in name and not rule_of(name)} == set(only_moves)
