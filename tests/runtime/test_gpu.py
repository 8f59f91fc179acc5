"""The GPU path: on a GPU where there is one, and everywhere on fake tensors, which have shapes and devices alone."""

import numpy as np
import pytest
import torch
from cases import RUNNABLE, arrays, assert_recorded_outputs, case_id, inputs_of
from draws import CPU, call_ours, call_with, feeding
from golden import golden_rows, row_id
from layers import trial
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import qconvert
from qconvert.backends import Backend, choose_backend
from qconvert.engines import ENGINES
from qconvert.frontends import compile_model
from qconvert.model.packing import PACKING
from qconvert.runtime import QTensor
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.executor import GraphInterpreter
from qconvert.runtime.inference import call_for_inference
from qconvert.script.values import map_leaves
from qconvert.tensors import data_of, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore")
# A CPU build of torch cannot index even a fake CUDA tensor, so the meta device is used there.
FAKE_GPU = torch.device("cuda:0" if torch.version.cuda else "meta")
# These return a Python number, or make a layer from values, so they must wait for the device.
READ_VALUES = {"aten::_choose_qparams_per_tensor", "aten::equal", "aten::quantize_per_tensor_dynamic", *PACKING}
ON_THE_HOST = {"packing", "item", "tolist"}


class GpuRules(TorchDispatchMode):
    """Refuses what cuBLAS refuses, a tensor that was left on the host, and any copy back to it."""

    def __init__(self, is_exact=False):
        super().__init__()
        self.is_exact = is_exact  # whether every division must round as on the CPU

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._int_mm.default and args[0].device != CPU:
            left, right = args
            assert left.dtype == right.dtype == torch.int8 and left.is_contiguous() and right.t().is_contiguous()
            assert len(left) > 16 and right.shape[0] % 8 == right.shape[1] % 8 == 0
        if operator.overloadpacket in (torch.ops.aten.div, torch.ops.aten.div_) and self.is_exact:
            assert args[0].device == getattr(args[1], "device", CPU), "CUDA would multiply by the reciprocal"
        result = operator(*args, **kwargs or {})
        given = {x.device for x in tensors_in(args) if x.ndim}
        assert len(given) <= 1, operator
        assert FAKE_GPU not in given or all(x.device == FAKE_GPU for x in tensors_in(result)), operator
        return result


@pytest.mark.parametrize("path", [path for path in RUNNABLE if path.stem != "mobile"], ids=case_id)
def test_a_model_stays_on_a_fake_gpu(path, monkeypatch):
    model, inputs, numbers = qconvert.read(path), arrays(path.parent / "inputs.npz"), []

    class Remembering(Dispatcher):
        def apply(self, operator, args, kwargs):
            result = super().apply(operator, args, kwargs)
            numbers.extend([result] * (operator.name in ON_THE_HOST))
            return result

    class Recalling(Dispatcher):
        def apply(self, operator, args, kwargs):
            return numbers.pop(0) if operator.name in ON_THE_HOST else super().apply(operator, args, kwargs)

    on_cpu = compile_model(model, backend="exact")
    expected = on_cpu.interpret(on_cpu.prepare("forward", inputs, {}), Remembering)
    # Those are sizes and the model's own scales and layers, which a plan does not read again.
    capture = on_cpu.graph_of("forward", inputs, {})
    assert not capture.unsupported_reason and not ON_THE_HOST & {node.op for node in capture.graph.nodes}

    monkeypatch.setattr("qconvert.runtime.model.choose_device", torch.device)
    with FakeTensorMode(allow_non_fake_inputs=True), GpuRules():
        on_gpu = compile_model(model, device=FAKE_GPU)
        result = on_gpu.interpret(on_gpu.prepare("forward", inputs, {}), Recalling)
    assert [(data_of(x).device, x.shape) for x in tensors_in(result)] == [
        (FAKE_GPU, x.shape) for x in tensors_in(expected)
    ]


@pytest.mark.parametrize("row", [row for row in golden_rows() if row.name not in READ_VALUES], ids=row_id)
def test_an_operator_stays_on_a_fake_gpu(row):
    calls = []

    class Collecting(GraphInterpreter):
        def run_node(self, node, args):
            calls.append((node, args))
            return super().run_node(node, args)

    call_with(feeding(Collecting(Backend(ENGINES[row.engine], CPU))), row.name, row.calls()[0].arguments)
    on_gpu = GraphInterpreter(Backend(ENGINES[row.engine], FAKE_GPU))
    with FakeTensorMode(allow_non_fake_inputs=True), GpuRules(is_exact=True):
        for node, args in calls:
            if node.op not in ON_THE_HOST:
                assert all(data_of(x).device == FAKE_GPU for x in tensors_in(on_gpu.run_node(node, moved(args))))


def test_what_is_made_of_host_tensors_is_on_the_device():
    device = torch.device("meta")  # a real CUDA tensor would need a driver
    run, number = Dispatcher(Backend(ENGINES["x86"], device), {}), torch.tensor(3)
    x = torch.empty(3, 2, 4, device=device)
    assert run.call("aten::add", number, number).device == CPU  # it is most often a size
    assert run.call("aten::unsqueeze", number, 0).device == device
    assert run.call("aten::stack", [number, x[0, 0, 0].long()]).device == device
    # What `pad_packed_sequence` does with an unsorted batch.
    _, lengths = run.call("aten::_pad_packed_sequence", x.flatten(0, 1), torch.tensor([2, 2, 2]), False, 0.0, 3)
    assert lengths.device == run.call("aten::cpu", x).device


@pytest.fixture
def precisions():
    settings = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
    before = [setting.fp32_precision for setting in settings]
    yield lambda: [setting.fp32_precision for setting in settings]
    torch.backends.fp32_precision = "none"
    for setting, precision in zip(settings, before, strict=True):
        setting.fp32_precision = precision


@pytest.mark.parametrize("asks_for_tf32", [None, torch.backends.cuda.matmul, torch.backends])
def test_a_call_on_a_gpu_has_no_tf32_and_restores_the_callers_settings(asks_for_tf32, precisions):
    if asks_for_tf32:
        asks_for_tf32.fp32_precision = "tf32"
    before, gpu = precisions(), torch.device("cuda")
    assert "tf32" in before and call_for_inference(CPU, precisions) == before

    def after_another_call():
        call_for_inference(gpu, precisions)
        return precisions()

    assert "tf32" not in call_for_inference(gpu, after_another_call)
    with pytest.raises(ZeroDivisionError):
        call_for_inference(gpu, lambda: 1 / 0)
    assert precisions() == before
    if asks_for_tf32 is torch.backends:
        torch.backends.fp32_precision = "ieee"
        assert precisions()[0] == "ieee"


def test_a_model_on_a_gpu_may_set_flags_of_cudnn(precisions):
    def forward():
        with torch.backends.cudnn.flags(enabled=False):
            pass
        return precisions()

    assert "tf32" not in call_for_inference(torch.device("cuda"), forward)
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(("capability", "has_triton"), [((7, 5), True), ((9, 0), False)])
def test_triton_is_refused_where_it_cannot_run(capability, has_triton, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr("qconvert.backends.triton.find_spec", lambda name: has_triton or None)
    with pytest.raises(qconvert.QconvertError, match=r"needs Triton .* capability 8\.0.* use exact"):
        choose_backend("triton", ENGINES["x86"], torch.device("cuda:0"))
    assert choose_backend(None, ENGINES["x86"], torch.device("cuda:0")).name == "exact"


def test_triton_is_refused_on_a_cpu_without_its_interpreter(cli, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    message = cli("bench", RUNNABLE[0], "--shape", "1x3x8x8", "--backend", "triton", status=3).err
    assert "TRITON_INTERPRET=1" in message and "exact" in message


def moved(args):
    def move(leaf):
        if isinstance(leaf, QTensor):
            return QTensor(move(leaf.data), move(leaf.scale), move(leaf.zero_point), leaf.axis)
        if isinstance(leaf, torch.Tensor):
            return torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device=FAKE_GPU)
        return FAKE_GPU if isinstance(leaf, torch.device) else leaf

    return map_leaves(move, args)


@pytest.mark.cuda
@pytest.mark.parametrize("engine", ["fbgemm", "qnnpack", "x86"])
def test_layers_give_the_integers_of_the_cpu(engine):
    for seed in range(300):
        each = trial(np.random.default_rng(seed))
        assert torch.equal(each.integers("exact", engine, "cuda"), each.integers("exact", engine)), each


@pytest.mark.cuda
@pytest.mark.parametrize("row", golden_rows(), ids=row_id)
def test_operators_give_the_integers_of_the_cpu(row):
    for call in row.calls()[:4]:
        arguments = call.arguments
        on_gpu = call_ours(row.name, arguments, Backend(ENGINES[row.engine], torch.device("cuda:0")), row.engine)
        for got, expected in zip(on_gpu, call_ours(row.name, arguments, "exact", row.engine), strict=True):
            if isinstance(expected, QTensor | torch.Tensor):
                torch.testing.assert_close(data_of(got).cpu(), data_of(expected))  # which is equality for integers
            else:
                assert got == expected


@pytest.mark.cuda
@pytest.mark.parametrize("path", RUNNABLE, ids=case_id)
def test_a_model_runs_on_the_gpu_without_waiting_for_it(path):
    model, inputs = qconvert.load(path).to("cuda"), [x.cuda() for x in inputs_of(path)]
    model(*inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = model(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_recorded_outputs(path, [x.cpu() for x in tensors_in(result)])
