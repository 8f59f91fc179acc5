"""A float class's quantized operators are noted and fused, whatever its code does between them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from architectures import ConvNet
from cases import CONVNET, assert_recorded_outputs, inputs_of
from torch.nn import functional as F

import qconvert
from qconvert import QconvertError
from qconvert.backends.native.programs import program

STATE_DICT = CONVNET / "state_dict.pt"
(X,) = inputs_of(STATE_DICT)


class Body(ConvNet):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return self.body(self, self.stem(self.quant(x)))


def in_place_on_an_input_of_a_noted_layer(net, x):
    x.int_repr()
    y = net.depthwise(x)
    F.hardtanh_(x, 0.1, 0.3)
    return x, y


def in_place_on_a_noted_tensor_that_was_used(net, x):
    y = net.depthwise(x)
    F.hardtanh_(x, 0.1, 0.3)
    return x, y, net.depthwise(x)


def in_place_through_a_view(net, x):
    y = net.depthwise(x)
    F.hardtanh_(y[:, :3], 0.1, 0.3)
    return (net.skip.add(x, y),)


def in_place_in_another_thread(net, x):
    y = net.depthwise(x)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(F.hardtanh_, x, 0.1, 0.3).result()
    return x, y


def branch_on_values(net, x):
    y = net.depthwise(x)
    return (net.depthwise(y) if int(y.int_repr().sum()) % 2 else F.max_pool2d(y, 2),)


def branch_on_sizes(net, x):
    for _ in range(x.shape[-1] % 3):
        x = net.skip.add_relu(x, net.depthwise(x))
    return (F.adaptive_avg_pool2d(x, x.shape[-2] // 2),)


def unused_and_kept_results(net, x):
    kept = [x := net.depthwise(x) for _ in range(3)]
    net.grouped(x)
    return kept[0], net.join.cat([x, kept[1]], 1)


@pytest.mark.parametrize(
    "body",
    [
        in_place_on_an_input_of_a_noted_layer,
        in_place_on_a_noted_tensor_that_was_used,
        in_place_through_a_view,
        in_place_in_another_thread,
        branch_on_values,
        branch_on_sizes,
        unused_and_kept_results,
    ],
)
def test_it_has_the_bits_of_one_operator_at_a_time(body):
    fused, exact = (qconvert.load(STATE_DICT, model=Body(body), backend=name) for name in ("native", "exact"))
    torch.manual_seed(0)
    for _ in range(12):
        x = torch.randn(int(torch.randint(1, 4, ())), 3, *torch.randint(2, 12, (2,)).tolist())
        for got, want in zip(fused(x), exact(x), strict=True):
            assert got.q_scale() == want.q_scale() and torch.equal(got.int_repr(), want.int_repr())


def test_the_layers_between_two_reads_are_one_native_call(monkeypatch):
    model, calls, run = qconvert.load(STATE_DICT, model=ConvNet(), backend="native"), [], program.run
    model(X)
    monkeypatch.setattr(program, "run", lambda *args: calls.append(run(*args)))
    assert_recorded_outputs(STATE_DICT, model(X))
    assert len(calls) == 4  # quantize, all up to `view`, the linear layer, dequantize


def test_the_error_of_a_noted_layer_names_that_layer():
    model = qconvert.load(STATE_DICT, model=Body(lambda net, x: net.depthwise(net.grouped(x))), backend="native")
    with pytest.raises(QconvertError) as raised:
        model(X)
    assert raised.value.layer == "depthwise"


@pytest.mark.parametrize("failure", [lambda net, x: net.depthwise(net.grouped(x)).int_repr(), lambda net, x: 1 / 0])
def test_what_a_failed_call_has_kept_has_its_values(failure):
    def body(net, x):
        if not hasattr(net, "kept"):
            net.kept = x, net.depthwise(x)
            return failure(net, net.kept[1])
        F.hardtanh_(net.kept[0], 0.1, 0.3)
        return net.kept[1].int_repr()

    models = [qconvert.load(STATE_DICT, model=Body(body), backend=name) for name in ("native", "exact")]
    for model in models:
        with pytest.raises((QconvertError, ZeroDivisionError)):
            model(X)
    assert torch.equal(models[0](X), models[1](X))


def test_a_layer_whose_result_is_unused_raises_its_error_at_any_call():
    def body(net, x):
        F.max_pool2d(x, 4)
        return net.depthwise(x)

    model = qconvert.load(STATE_DICT, model=Body(body), backend="native")
    for size in 6, 7:
        model(torch.ones(1, 3, size, size))
    with pytest.raises(QconvertError):
        model(torch.ones(1, 3, 3, 3))
