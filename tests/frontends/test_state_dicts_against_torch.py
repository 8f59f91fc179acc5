"""State dicts in their float architectures, against the models that stock torch converts."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import qconvert
from qconvert import QconvertError, QconvertWarning
from qconvert.script.values import leaves

recipes = pytest.importorskip("quantization_recipes", exc_type=ImportError)
pytestmark = [
    pytest.mark.old_kernels,
    pytest.mark.filterwarnings("ignore", "error::qconvert.QconvertWarning"),
    pytest.mark.filterwarnings("ignore:.*unlike scales"),  # torch's static LSTM does that
]
# In steps, by output. Torch's bilinear kernel breaks ties in its own way.
ALLOWED_STEPS = {"resampling": {4: 1, 5: 1}}


@pytest.fixture
def load(tmp_path):
    def saved_and_loaded(saved, model):
        torch.save(saved, tmp_path / "saved.pt")
        return qconvert.load(tmp_path / "saved.pt", model=model, backend="exact", engine="fbgemm")

    return saved_and_loaded


def assert_same(loaded, original, inputs, steps=None):
    with torch.no_grad():
        pairs = zip(leaves(loaded(*inputs)), leaves(original(*inputs)), strict=True)
    for index, (got, want) in enumerate(pairs):
        assert len(want.unique()) > 3, "a constant result would show nothing"
        step = want.unique().diff().min().item() * steps[index] if index in (steps or ()) else 0
        torch.testing.assert_close(got, want, rtol=0, atol=step + 1e-5, msg=lambda text, at=index: f"{at}: {text}")


def convert(model, *inputs, **options):
    torch.backends.quantized.engine = "fbgemm"
    return recipes.static(**options)(copy.deepcopy(model).eval(), inputs)


@pytest.mark.parametrize("variant", ["float class", "no metadata", "converted model", "pickled module"])
@pytest.mark.parametrize("name", recipes.RECIPES)
def test_it_computes_what_the_converted_model_did(load, name, variant):
    architecture, original, inputs = recipes.quantized(name)
    saved = {"no metadata": dict(original.state_dict()), "pickled module": original}.get(variant, original.state_dict())
    loaded = load(saved, original if variant == "converted model" else architecture)
    assert_same(loaded, original, inputs, ALLOWED_STEPS.get(name))


@pytest.mark.parametrize("stage", ["fused", "prepared", "fused for training", "prepared for training", "uncalibrated"])
def test_an_architecture_may_have_gone_part_of_the_way(load, stage):
    architecture, original, inputs = recipes.quantized("residual")
    tq, groups = recipes.tq, [group.split() for group in recipes.RESIDUAL_FUSIONS]
    is_training = "training" in stage
    architecture = (tq.fuse_modules_qat if is_training else tq.fuse_modules)(architecture.train(is_training), groups)
    architecture.qconfig = tq.get_default_qat_qconfig() if is_training else tq.get_default_qconfig()
    if "fused" not in stage:
        architecture = (tq.prepare_qat if is_training else tq.prepare)(architecture)
    if stage == "uncalibrated":
        architecture = tq.convert(architecture)
    assert_same(pickle.loads(pickle.dumps(load(original.state_dict(), architecture))), original, inputs)


@pytest.mark.parametrize("activation", [nn.ELU(0.5), nn.PReLU(4, init=1.5)], ids=["ELU", "PReLU"])
def test_what_a_state_dict_loses_is_refused_and_a_pickled_module_has_it(load, activation):
    architecture, inputs = recipes.branches(activation), recipes.images()
    original = convert(architecture, *inputs, qconfig=recipes.tq.default_qconfig)
    for model in (architecture, original):
        with pytest.raises(QconvertError, match=r"branches\.0.*scale.*torch\.save\(model\)"):
            load(original.state_dict(), model)
    assert_same(load(original, architecture), original, inputs)


class Branching(recipes.Stubbed):
    def forward(self, x):
        return self.dequant(self.elu(self.quant(x)) if x.ndim == 4 else x)


def test_a_lost_scale_behind_a_branch_is_refused_when_it_is_reached(load):
    architecture, inputs = Branching(elu=nn.ELU()), recipes.images()
    loaded = load(convert(architecture, *inputs).state_dict(), architecture)
    with pytest.raises(QconvertError, match=r"layer elu: .*scale"):
        loaded(*inputs)


class ReusedRelu(recipes.Stubbed):
    def __init__(self):
        super().__init__(a=nn.Conv2d(3, 4, 1), b=nn.Conv2d(4, 4, 1), relu=nn.ReLU())

    def forward(self, x):
        return self.dequant(self.relu(self.b(self.relu(self.a(self.quant(x))))))


class ReluAfterAdd(recipes.Stubbed):
    def __init__(self):
        add = torch.ao.nn.quantized.FloatFunctional()
        super().__init__(a=nn.Conv2d(3, 3, 1), b=nn.Conv2d(3, 3, 1), relu=nn.ReLU(), add=add)

    def forward(self, x):
        x = self.quant(x)
        return self.dequant(self.relu(self.add.add(self.b(self.relu(self.a(x))), x)))


@pytest.mark.parametrize("make", [ReusedRelu, ReluAfterAdd])
def test_a_relu_that_was_fused_and_is_called_again_is_refused_with_a_remedy_that_works(load, make):
    inputs = recipes.images()
    unfused, fused = convert(make(), *inputs), convert(make(), *inputs, fuse=["a relu"])
    assert_same(load(unfused.state_dict(), make()), unfused, inputs)
    with pytest.raises(QconvertError, match=r"layer relu: .*fused"):
        load(fused.state_dict(), make())(*inputs)
    assert_same(load(fused.state_dict(), recipes.tq.fuse_modules(make(), ["a", "relu"])), fused, inputs)


def prepared_with(qconfig, model, x, fuse=(), in_float=()):
    model = copy.deepcopy(model).eval()
    model = recipes.tq.fuse_modules(model, list(fuse)) if fuse else model
    model.qconfig = qconfig
    for name in in_float:
        model.get_submodule(name).qconfig = None
    recipes.tq.prepare(model, inplace=True)(x)
    return model


def symmetric(dtype):
    observer = recipes.tq.MinMaxObserver.with_args(dtype=dtype, qscheme=torch.per_tensor_symmetric)
    return recipes.tq.QConfig(observer, recipes.tq.default_weight_observer.with_args(**recipes.SEVEN_BITS))


def test_a_symmetric_range_does_not_show_whether_a_shared_relu_was_fused(load):
    (x,) = recipes.images()
    fused = recipes.tq.convert(prepared_with(symmetric(torch.quint8), ReusedRelu(), x, ["a", "relu"]))
    with pytest.raises(QconvertError, match=r"layer relu: .*fused"):
        load(fused.state_dict(), ReusedRelu())(x)


def test_a_shared_relu_that_was_fused_into_a_float_layer_is_refused(load):
    class FloatStem(ReusedRelu):
        def forward(self, x):
            return self.dequant(self.relu(self.b(self.quant(self.relu(self.a(x))))))

    (x,), qconfig = recipes.images(), recipes.tq.get_default_qconfig("fbgemm")
    fused = recipes.tq.convert(prepared_with(qconfig, FloatStem(), x, ["a", "relu"], in_float=["a"]))
    with pytest.raises(QconvertError, match=r"layer relu: .*fused"):
        load(fused.state_dict(), FloatStem())(x)


def test_negative_zero_points_mean_signed_activations(load):
    architecture, original, inputs = recipes.quantized("residual")
    signed = {key: value - 128 if key.endswith("zero_point") else value for key, value in original.state_dict().items()}
    loaded = load(signed, architecture)
    assert loaded.quant(*inputs).int_repr().dtype == torch.int8
    assert_same(loaded, original, inputs)


@pytest.mark.parametrize("remedy", ["dtype", "qconfig"])
@pytest.mark.parametrize("layer", [nn.Conv2d(3, 4, 1), nn.Hardswish()], ids=["conv", "hardswish"])
def test_symmetric_qint8_is_refused_with_remedies_that_work(load, layer, remedy):
    """Not every build of torch runs qint8. Symmetric quint8 has the same real values, with zero points of 128."""
    architecture, (x,), torch.backends.quantized.engine = recipes.stubbed(layer), recipes.images(), "fbgemm"
    # Calibrated on x itself, its largest value would lie exactly between two steps.
    original = recipes.tq.convert(prepared_with(symmetric(torch.quint8), architecture, x * 0.9))
    saved = {key: value * 0 if key.endswith("zero_point") else value for key, value in original.state_dict().items()}
    with pytest.raises(QconvertError, match=r"layer 0: .*quint8 and qint8"):
        load(saved, architecture)
    if remedy == "dtype":
        architecture[0].dtype = torch.int8
    else:
        architecture.qconfig = symmetric(torch.qint8)
    assert_same(load(saved, architecture), original, [x])


@pytest.mark.parametrize(
    ("zero_points", "dtype"),
    [((3, 20), None), ((0, 0), None), ((64, 70), torch.uint8), ((0, 30), torch.uint8), ((3, -5), torch.int8)],
)
def test_the_dtype_is_taken_from_zero_points_only_where_they_show_it(load, zero_points, dtype):
    architecture, inputs = recipes.stubbed(nn.Conv2d(3, 4, 1)), recipes.images()
    saved = convert(architecture, *inputs).state_dict()
    saved["0.zero_point"], saved["1.zero_point"] = map(torch.tensor, zero_points)
    if dtype is None:
        with pytest.raises(QconvertError, match="quint8 and qint8"):
            load(saved, architecture)
    else:
        assert load(saved, architecture)[0](*inputs).int_repr().dtype == dtype


def test_a_bag_that_averages_sums_as_it_did_in_torch(load):
    architecture, inputs = nn.Sequential(nn.EmbeddingBag(9, 8, mode="mean")), (torch.randint(9, (2, 3)),)
    original = recipes.tq.quantize_dynamic(architecture, {"0": recipes.tq.float_qparams_weight_only_qconfig})
    with pytest.warns(QconvertWarning, match="layer 0: .*sums"):
        assert_same(load(original.state_dict(), architecture), original, inputs)


def test_an_old_module_version_means_the_full_range(load):
    architecture, original, inputs = recipes.quantized("dynamic_fused")
    saved = original.state_dict()
    saved._metadata["0"]["version"] = 3
    low, high = inputs[0].aminmax()
    scale = (high - low) / 255
    zero_point = (-low / scale).round()
    x = (((inputs[0] / scale).round() + zero_point).clamp(0, 255) - zero_point) * scale
    want = original[2](F.linear(x, original[0].weight().dequantize(), original[0].bias()).relu())
    torch.testing.assert_close(load(saved, architecture)(*inputs), want.detach(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_sequence_needs_no_batch_axis(load, layer):
    architecture, x = nn.Sequential(layer(5, 4, batch_first=True)), torch.randn(6, 5)
    original = recipes.tq.quantize_dynamic(architecture)
    loaded = load(original.state_dict(), architecture)[0]
    (_, state), (_, batched_state) = loaded(x), original[0](x[None])
    torch.testing.assert_close(loaded(x, state)[0], original[0](x[None], batched_state)[0][0])


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.weight = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.Parameter(torch.randn(4, 6))

    def forward(self, x):
        x = torch.cat([x, F.relu(x + self.norm(self.conv(x)))], 1)
        return F.linear(x.mean([2, 3]), self.weight).softmax(1)


def test_an_fx_state_dict_takes_the_float_class_or_a_converted_graph(load):
    from torch.ao.quantization import quantize_fx

    def converted(*inputs):
        prepared = quantize_fx.prepare_fx(Graph().eval(), recipes.tq.get_default_qconfig_mapping("fbgemm"), inputs)
        prepared(*inputs)
        return quantize_fx.convert_fx(prepared)

    torch.backends.quantized.engine, inputs = "fbgemm", recipes.images()
    original = converted(*inputs)
    assert_same(load(original.state_dict(), Graph()), original, inputs)
    assert_same(load(original.state_dict(), converted(inputs[0] * 9)), original, inputs)


def test_a_converted_architecture_never_runs_its_own_weights(load):
    architecture, original, _ = recipes.quantized("dynamic_fused")
    with pytest.raises(QconvertError, match=r"missing from the file: 2 \(as a quantized layer\); unexpected: 2\.w"):
        load(original.state_dict(), recipes.tq.quantize_dynamic(architecture))


def test_a_module_cannot_be_shared_if_the_file_has_two(load):
    block = nn.Sequential(nn.Linear(3, 3))
    original = recipes.tq.quantize_dynamic(nn.Sequential(block, nn.Sequential(nn.Linear(3, 3))))
    with pytest.raises(QconvertError, match=r"1\.0 \(unlike 0\.0"):
        load(original.state_dict(), nn.Sequential(block, block))


def test_a_quantized_input_and_output_pass(load):
    inputs = recipes.images()
    original = convert(recipes.stubbed(nn.Conv2d(3, 4, 3)), *inputs)
    x = original[0](*inputs)
    got, want = load(original[1].state_dict(), nn.Conv2d(3, 4, 3))(x), original[1](x)
    assert torch.equal(got.int_repr(), want.int_repr()) and got.q_scale() == want.q_scale()


def test_a_forward_may_call_torchs_quantized_operators_but_not_write_to_their_tensors(load):
    class Direct(recipes.Stubbed):
        def forward(self, x, function):
            return self.dequant(function(self.quant(x)))

    def add(x):
        return torch.ops.quantized.add(x, x, scale=0.125, zero_point=60)

    def leak(x):
        return torch.ao.nn.quantized.functional.leaky_relu(x, scale=0.125, zero_point=60)

    (x,) = recipes.images()
    original = convert(Direct(), x, lambda x: x)
    loaded = load(original.state_dict(), Direct())
    assert_same(loaded, original, (x, add))
    with pytest.raises(QconvertError, match="writes to a tensor"):
        loaded(x, leak)


def test_a_new_tensor_takes_its_sizes_in_any_form(load):
    class Pads(recipes.Stubbed):
        def forward(self, x):
            q, floats = self.quant(x), {"dtype": torch.float32}
            made = q.new_ones(2, 3, **floats), q.new_zeros((1, 3), **floats), q.new_ones(size=q.shape[:2], **floats)
            return torch.cat(made)[..., None] * self.dequant(q)[0, :, 0]

    (x,) = recipes.images()
    original = convert(Pads(), x)
    assert_same(load(original.state_dict(), Pads()), original, (x,))
