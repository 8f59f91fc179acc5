"""When a plan is replayed, and whose memory its results are, against a stand-in for CUDA's graphs and streams."""

import gc
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from qconvert import QconvertWarning
from qconvert.backends.graphs import GuardFailed
from qconvert.backends.triton import cuda_graphs
from qconvert.backends.triton.cuda_graphs import CALLS_FOR_A_GRAPH, GraphPool
from qconvert.ir import Graph, Node, Storage, TensorType, Value
from qconvert.runtime import QTensor

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="`make gpu` checks the real ones")
NO_NODES = Graph([], [], [])


class StandInGraph(TorchDispatchMode):
    """As a real one, it runs the same operators on the same memory again, and none of the Python around them."""

    def __init__(self, log):
        super().__init__()
        self.operators, self.log = [], log

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.operators.append((operator, args, kwargs or {}, result))
        return result

    def capture_begin(self, pool, capture_error_mode):
        self.memory = pool or object()
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def pool(self):
        return self.memory

    def replay(self):
        self.log.append("replay")
        for operator, args, kwargs, result in self.operators:
            result.copy_(operator(*args, **kwargs))


class StandInStream:
    def __init__(self, name, log):
        self.name, self.log = name, log

    def wait_event(self, event):
        self.log.append(f"{self.name} waits for {event.stream}")

    def wait_stream(self, other):
        pass


@pytest.fixture
def cuda(monkeypatch):
    log, event = [], SimpleNamespace(stream=None)
    event.record = lambda stream: setattr(event, "stream", stream.name)
    cuda = SimpleNamespace(log=log, current=StandInStream("first", log), is_capturing=False, sync_mode=0)
    replacements = {
        "CUDAGraph": lambda: StandInGraph(log),
        "Event": lambda: event,
        "current_stream": lambda: cuda.current,
        "device": nullcontext,
        "stream": nullcontext,
        "is_current_stream_capturing": lambda: cuda.is_capturing,
        "get_sync_debug_mode": lambda: cuda.sync_mode,
        "set_sync_debug_mode": lambda mode: setattr(cuda, "sync_mode", mode),
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    monkeypatch.setattr(cuda_graphs, "new_stream", lambda device: StandInStream("capture", log))
    cuda.pool = GraphPool(torch.device("cpu"))
    return cuda


def warmed_up(cuda, function, *inputs, graph=NO_NODES):
    run = cuda.pool.replaying(graph, lambda inputs: function(*inputs))
    for _ in range(CALLS_FOR_A_GRAPH):
        run(list(inputs))
    assert "replay" not in cuda.log
    cuda.log.clear()
    return lambda *inputs: run(list(inputs))


def test_results_stay_the_callers_own(cuda):
    def function(x):
        return [x.data.float() * 2, x.with_data(x.data + 1)]

    inputs = [QTensor(torch.full((2, 3), value, dtype=torch.uint8), 0.5, 3) for value in (1, 2, 3)]
    run = warmed_up(cuda, function, inputs[0])
    results = [run(x) for x in inputs]
    assert cuda.log.count("replay") == 3
    for value, x, (floats, integers) in zip((1, 2, 3), inputs, results, strict=True):
        assert (x.data == value).all() and (floats == 2 * value).all() and (integers.data == value + 1).all()
        assert integers.qparams == x.qparams


def test_results_share_memory_as_they_would_without_a_graph(cuda):
    constant = torch.arange(4.0)

    def function(x, state):
        y = x + constant
        return [y, y.t()[1:], y, state, constant, 7]

    x, state = torch.rand(3, 4), torch.zeros(1)
    y, view, again, same_state, same_constant, number = warmed_up(cuda, function, x * 2, torch.ones(1))(x, state)
    assert "replay" in cuda.log and torch.equal(y, x + constant) and number == 7
    assert again is y and same_state is state and same_constant is constant
    assert (view.data_ptr(), view.stride()) == (y.t()[1:].data_ptr(), (1, 4))


def test_each_layout_and_number_has_its_own_graph(cuda):
    x = torch.rand(4, 4)
    run = warmed_up(cuda, lambda x, factor: [x * factor], x, 2)
    calls = [(x, 2), (x, 3), (x.t(), 2), (x[:2], 2), (x[:, ::2], 2), (x[:1].expand(4, 4), 2)]
    for _ in range(CALLS_FOR_A_GRAPH + 1):
        cuda.log.clear()
        x.normal_()
        for given, factor in calls:
            (result,) = run(given, factor)
            assert torch.equal(result, given * factor) and result.stride() == (given * factor).stride()
    assert cuda.log.count("replay") == len(calls)
    assert len({graph.pool() for graph in cuda.pool.graphs}) == 1


def test_graphs_are_bounded(cuda, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_GRAPHS", 2)
    run = warmed_up(cuda, lambda x: [-x], torch.ones(1))
    for length in [2, 3, 4] * (CALLS_FOR_A_GRAPH + 1):
        assert run(torch.ones(length))[0].sum() == -length
    assert len(cuda.pool.graphs) == 2


def test_a_replay_waits_for_the_one_before_on_another_stream(cuda):
    run = warmed_up(cuda, lambda x: [-x], torch.ones(1))
    run(torch.ones(1))
    cuda.current = StandInStream("second", cuda.log)
    run(torch.ones(1))
    assert cuda.log == ["first waits for first", "replay", "second waits for first", "replay"]


def test_a_graph_made_in_inference_mode_serves_calls_outside_it(cuda):
    with torch.inference_mode():
        run = warmed_up(cuda, lambda x: [x * 2], torch.ones(1))
    assert run(torch.tensor([4.0])) == [8] and "replay" in cuda.log


def test_a_graph_keeps_what_a_cache_drops(cuda):
    cache = {"table": torch.arange(3.0)}
    run, table = warmed_up(cuda, lambda x: [x + cache["table"]], torch.ones(3)), weakref.ref(cache["table"])
    (graph,) = cuda.pool.graphs
    intermediate = weakref.ref(graph.operators[0][3].untyped_storage())
    graph.operators.clear()  # a real graph holds no tensor
    cache.clear()
    gc.collect()
    assert table() is not None
    del run
    gc.collect()
    assert table() is None and intermediate() is None


@pytest.mark.parametrize("variance", [torch.var, torch.ops.aten.var.default])
def test_a_call_that_waits_for_the_device_runs_as_it_is(cuda, variance, monkeypatch):
    """Another warning of torch's C++ stands for that of a synchronization."""
    monkeypatch.setattr(cuda_graphs, "SYNC_WARNING", "degrees of freedom")

    def function(x):
        if cuda.sync_mode == "warn":
            variance(x)
        return [x * x.item()]

    run = warmed_up(cuda, function, torch.ones(1))
    assert run(torch.tensor([3.0])) == [9] and "replay" not in cuda.log and cuda.sync_mode == 0


def test_a_capture_that_fails_is_reported_once(cuda):
    def function(x):
        if cuda_graphs.is_recording():
            raise torch.OutOfMemoryError
        return [x * x]

    with pytest.warns(QconvertWarning, match="could not be captured") as caught:
        run = warmed_up(cuda, function, torch.ones(1))
        assert run(torch.tensor([3.0])) == [9]
    assert len(caught) == 1 and "replay" not in cuda.log


def test_a_conjugate_stays_one(cuda):
    x = torch.tensor([1 + 2j])
    assert warmed_up(cuda, lambda x: [(x + 0).conj()], x)(x) == [1 - 2j]


def test_graphs_can_be_turned_off(cuda, monkeypatch):
    monkeypatch.setenv("QCONVERT_CUDA_GRAPHS", "0")
    assert warmed_up(cuda, lambda x: [-x], torch.ones(1))(torch.ones(1)) == [-1] and not cuda.log


def test_a_view_of_an_input_stays_one(cuda):
    x = torch.ones(3)
    assert warmed_up(cuda, lambda x: [x[1:]], torch.zeros(3))(x)[0].data_ptr() == x[1:].data_ptr()


CALLERS = Value(TensorType("float32", (1,), (1,)), Storage(True, is_external=True))


@pytest.mark.parametrize(
    "node",
    [
        Node("aten::add_.Tensor", {"self": CALLERS}, [], "", writes=("self",)),
        Node("aten::rand", {}, [], "", is_random=True),
        Node("aten::as_strided", {"self": CALLERS}, [], ""),
    ],
    ids=lambda node: node.op,
)
def test_a_plan_with_effects_runs_once_for_each_call(cuda, node):
    x = torch.zeros(1)
    warmed_up(cuda, lambda x: [x.add_(1) * 1], x, graph=Graph([], [node], []))(x)
    assert x == CALLS_FOR_A_GRAPH + 1


def test_within_a_callers_capture_the_kernels_are_launched(cuda):
    run = warmed_up(cuda, lambda x: [-x], torch.ones(1))
    cuda.is_capturing = True
    assert run(torch.ones(1)) == [-1] and not cuda.log


def test_a_plan_whose_guard_fails_is_never_captured(cuda):
    def failing(inputs):
        raise GuardFailed

    run = cuda.pool.replaying(NO_NODES, failing)
    for _ in range(CALLS_FOR_A_GRAPH + 1):
        with pytest.raises(GuardFailed):
            run([torch.ones(1)])
    assert not cuda.log
