"""Plans and whole models on the triton backend: on a GPU, or else in Triton's interpreter."""

import pytest
import torch
from architectures import ConvNet
from cases import CONVNET, RUNNABLE, case_id, inputs_of
from graphs import plan_of
from kernel_checks import (
    CPU,
    DEVICE,
    assert_identical,
    convolution,
    image_network,
    launches,
    on_device,
    torch_operators,
    transformer,
)
from native_harness import Draw
from torch.fx.experimental.proxy_tensor import make_fx

import qconvert
from qconvert.backends import Backend
from qconvert.backends.triton.fusion import Triton
from qconvert.engines import ENGINES
from qconvert.runtime.dispatcher import Dispatcher

pytestmark = pytest.mark.filterwarnings("ignore")
only_interpreted = pytest.mark.skipif(DEVICE != CPU, reason="a GPU's float operators differ in their last bits")
FIXTURES = [path for path in RUNNABLE if path.parent.parent.name == "torch-2.13" and path.stem == "scripted"]


def exactly(program, *inputs, engine="x86"):
    return program(Dispatcher(Backend(ENGINES[engine], CPU)).call, *inputs)


@only_interpreted
@pytest.mark.parametrize("path", FIXTURES, ids=case_id)
def test_a_saved_model(path):
    model, exact = (qconvert.load(path, backend=name) for name in ("triton", "exact"))
    for _ in range(2):
        assert_identical(model(*inputs_of(path)), exact(*inputs_of(path)))


def test_a_float_class():
    path, (x,) = CONVNET / "state_dict.pt", inputs_of(CONVNET / "scripted.pt")
    model = qconvert.load(path, DEVICE, model=ConvNet(), backend="triton")
    for batch in (x, x, x[:1]):
        assert_identical(model(batch.to(DEVICE)), qconvert.load(path, model=ConvNet(), backend="exact")(batch))


@pytest.mark.parametrize("engine", ["x86", "qnnpack"])
def test_an_image_network_is_one_kernel_for_each_layer_and_leaves_nothing_to_torch(engine):
    program, x = image_network(Draw(0)), Draw(1).floats((1, 3, 12, 12)).contiguous()
    plan, given = plan_of(program, Triton(ENGINES[engine], DEVICE), x.to(DEVICE)), x.to(DEVICE)
    plan.run([given])
    with launches() as launched, torch_operators() as operators:
        got = plan.run([given])
    assert_identical(got, exactly(program, x, engine=engine))
    assert " ".join(launched) == "elementwise dense pool dense dense dense depthwise dense pool dense elementwise"
    assert not operators


@only_interpreted
def test_a_dynamic_transformer_at_three_lengths():
    program = transformer(Draw(0))
    plan = plan_of(program, Triton(ENGINES["x86"], CPU), torch.randn(1, 5, 64))
    for length in (1, 16, 37):
        x = Draw(length).floats((1, length, 64))
        with launches() as launched, torch_operators() as operators:
            got = plan.run([x])
        assert_identical(got, exactly(program, x))
        assert launched.count("dense") == 6
        assert operators <= {"add", "gelu", "layer_norm", "scaled_dot_product_attention"}


def test_an_add_that_cannot_be_fused_at_some_size_runs_on_its_own():
    layer = convolution(Draw(0), 4, 4)

    def program(call, x, other):
        x = call("quantized::conv2d", x, layer, 0.04, 120)  # which is held as int8
        y = call("quantized::add", call("quantized::conv2d", x, layer, 0.05, 100), other, 0.06, 110)
        return call("quantized::conv2d", call("aten::relu6", y), layer, 0.05, 90)

    def image(*shape, layout=torch.channels_last):
        x = Draw(sum(shape)).quantized(shape, (0.03, 128))
        return x.with_data(x.data.clone(memory_format=layout))

    x = image(2, 4, 3, 3)
    plan = plan_of(program, Triton(ENGINES["qnnpack"], DEVICE), on_device(x), on_device(x.with_data(x.data + 1)))
    for other in (image(2, 4, 3, 3), image(1, 4, 1, 1), image(2, 4, 3, 3, layout=torch.contiguous_format)):
        assert_identical(plan.run([on_device(x), on_device(other)]), exactly(program, x, other, engine="qnnpack"))


def test_a_wrong_shape_names_its_layer():
    model, (x,) = qconvert.load(CONVNET / "scripted.pt", DEVICE, backend="triton"), inputs_of(CONVNET / "scripted.pt")
    model(x), model(x[:1])
    with pytest.raises(qconvert.BadInput, match=r"stem.* takes 3 channels"):
        model(x[:1, :2])


@only_interpreted
def test_a_trace_sees_the_arithmetic():
    path, (x,) = CONVNET / "state_dict.pt", inputs_of(CONVNET / "scripted.pt")
    model = qconvert.load(path, model=ConvNet(), backend="triton")
    with torch.no_grad():
        traced = make_fx(model)(x)
    assert torch.equal(traced(-x), model(-x))
