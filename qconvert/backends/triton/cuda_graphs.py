"""Replays a plan as a CUDA graph once its inputs' shapes repeat, which spares a launch from Python for each kernel."""

import ctypes
import os
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qconvert.errors import QconvertError, QconvertWarning, summary
from qconvert.forking import ForkSafeLock
from qconvert.ir import Graph
from qconvert.tensors import QTensor, data_of, is_tensor, layouts_of, storage_of, tensors_in, without_repeats
from qconvert.torch_compat import is_recording, with_function_modes

Run = Callable[[list[Any]], list[Any]]
CALLS_FOR_A_GRAPH, RECENT_CALLS, MOST_GRAPHS = 3, 64, 128
SEES_PAST_ITS_INPUT = "aten::as_strided"  # a graph has only a copy of the input's own elements
SYNC_WARNING = "called a synchronizing CUDA operation"
CU_STREAM_NON_BLOCKING = 1
_capturing = ForkSafeLock()  # torch allows one capture at a time in a process


class GraphPool:
    """A model's CUDA graphs share their memory, so they take turns, whichever streams their callers use."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # The graphs are all freed together, since freeing any one makes torch free the stream's cuBLAS workspace.
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self._lock, self._finished = ForkSafeLock(), torch.cuda.Event()

    @cached_property
    def capture_stream(self) -> torch.cuda.Stream:
        return new_stream(self.device)

    def replaying(self, graph: Graph, run: Run) -> Run:
        has_effects = any(
            node.is_random or node.op == SEES_PAST_ITS_INPUT or any(x.storage.is_external for x in node.written)
            for node in graph.nodes
        )
        return run if has_effects or os.environ.get("QCONVERT_CUDA_GRAPHS") == "0" else _Replayer(self, run)

    @contextmanager
    def turn(self) -> Iterator[torch.cuda.Stream]:
        """Yields the caller's stream. Work that is queued within this context runs after that of the previous turn."""
        with self._lock, torch.cuda.device(self.device):
            stream = torch.cuda.current_stream()
            stream.wait_event(self._finished)
            try:
                yield stream
            finally:
                self._finished.record(stream)


def new_stream(device: torch.device) -> torch.cuda.Stream:
    """Creates a stream that no one else has. Torch reuses 32, and a capture would record another thread's work."""
    handle = ctypes.c_void_p()
    if status := ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), CU_STREAM_NON_BLOCKING):
        raise RuntimeError(f"cuStreamCreate returned {status}")
    return torch.cuda.ExternalStream(handle.value, device)


class _Replayer:
    def __init__(self, pool: GraphPool, run: Run) -> None:
        self._pool, self._run = pool, run
        self._graphs: dict[Hashable, Captured | None] = {}  # None for a call that cannot be captured
        self._recent = deque[int](maxlen=RECENT_CALLS)

    def __call__(self, inputs: list[Any]) -> list[Any]:
        if is_recording() or torch.cuda.is_current_stream_capturing():  # the caller's own graph takes the kernels
            return self._run(inputs)
        layouts = layouts_of(inputs)
        if captured := self._graphs.get(layouts):
            with self._pool.turn() as stream:
                return captured.replay(inputs, stream)
        outputs = self._run(inputs)  # which raises if a guard fails, or an input is bad
        self._recent.append(hash(layouts))
        is_repeated = self._recent.count(hash(layouts)) >= CALLS_FOR_A_GRAPH
        if is_repeated and layouts not in self._graphs and max(len(self._graphs), len(self._pool.graphs)) < MOST_GRAPHS:
            self._graphs[layouts] = None
            self._graphs[layouts] = self._capture(inputs, outputs)
        return outputs

    def _capture(self, inputs: list[Any], outputs: list[Any]) -> "Captured | None":
        # A graph would not notice new values on the host, and a view of an input must be one of the caller's tensor.
        tensors = list(map(data_of, tensors_in([inputs, outputs])))
        if any(x.device != self._pool.device or x.is_conj() or x.is_neg() for x in tensors):
            return None
        given = set(map(storage_of, tensors_in(inputs)))
        if any(storage_of(x) in given and not any(x is each for each in inputs) for x in tensors_in(outputs)):
            return None
        if any(isinstance(x, QTensor) and x.axis is not None for x in outputs):  # its scales would be the graph's
            return None
        try:
            with _capturing, self._pool.turn() as stream, torch.inference_mode(False), torch.no_grad():
                return Captured.of(self._pool, self._run, inputs, outputs, stream)
        except (RuntimeError, OSError, QconvertError) as error:  # such as no memory. The plan itself just ran.
            message = f"a CUDA graph could not be captured ({summary(error)}), so calls of this shape run without one."
            warnings.warn(message, QconvertWarning, stacklevel=1)
            return None


@dataclass(eq=False)
class Captured:
    """A CUDA graph, with the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    outputs: list[Any]
    made: list[Any]  # the outputs that each replay overwrites
    read: list[Tensor]  # all that it reads from outside its memory pool
    streams: set[torch.cuda.Stream] = field(default_factory=set)

    @classmethod
    def of(
        cls, pool: GraphPool, run: Run, example: list[Any], results: list[Any], stream: torch.cuda.Stream
    ) -> "Captured | None":
        """`results` are those of an ordinary run on the `example`. None if the run waits for the device."""
        inputs, graph = [_copy_of(x) if is_tensor(x) else x for x in example], torch.cuda.CUDAGraph()
        pool.capture_stream.wait_stream(stream)
        try:
            with torch.cuda.stream(pool.capture_stream):
                if _waits_for_device(run, inputs):  # this run also lets cuBLAS and cuDNN set up for the stream
                    return None
                graph.capture_begin(pool.graphs[0].pool() if pool.graphs else None, capture_error_mode="thread_local")
                try:
                    with with_function_modes(), _NotingConstants(pool.device) as noted:
                        outputs = run(inputs)
                finally:
                    graph.capture_end()
                    pool.graphs.append(graph)
        finally:
            stream.wait_stream(pool.capture_stream)
        earlier = set(map(storage_of, tensors_in(results)))  # what both runs return is the model's own
        made = [x for x in tensors_in(outputs) if storage_of(x) not in earlier and not any(x is y for y in inputs)]
        return cls(graph, inputs, outputs, made, list(noted.constants.values()))

    def replay(self, inputs: list[Any], stream: torch.cuda.Stream) -> list[Any]:
        if stream not in self.streams:  # so that their memory is not reused while this stream still reads it
            self.streams.add(stream)
            for tensor in self.read:
                tensor.record_stream(stream)
        for own, given in zip(self.inputs, inputs, strict=True):
            if is_tensor(own):
                without_repeats(data_of(own)).copy_(without_repeats(data_of(given)))
        self.graph.replay()
        # The results are copied out of the graph. Results that share memory in the graph share it in the copies too.
        storages = {storage_of(x): data_of(x).untyped_storage() for x in self.made}
        copies = {key: storage.clone() for key, storage in storages.items()}
        results = {id(x): _in_storage(x, copies[storage_of(x)]) for x in self.made}
        results |= {id(own): given for own, given in zip(self.inputs, inputs, strict=True) if is_tensor(own)}
        return [results.get(id(x), x) for x in self.outputs]


def _copy_of(x: Any) -> Any:
    if isinstance(x, QTensor):
        return replace(x, data=_copy_of(x.data))
    copy = x.new_empty_strided(x.shape, x.stride())
    without_repeats(copy).copy_(without_repeats(x))
    return copy


def _in_storage(x: Any, storage: torch.UntypedStorage) -> Any:
    if isinstance(x, QTensor):
        return replace(x, data=_in_storage(x.data, storage))
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())


def _waits_for_device(run: Run, inputs: list[Any]) -> bool:
    """Whether the run reads a value, or copies one from the host. A capture would fail, and spoil torch's state."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        caught.clear()  # setting the mode warns that it is a prototype
        try:
            _PassingOnWarnings.apply(lambda: run(inputs))
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return any(SYNC_WARNING in str(warning.message) for warning in caught)


class _PassingOnWarnings(torch.autograd.Function):
    """Torch 2.11 prints the warnings of `torch.ops` to stderr, unless they arise within a call such as `apply`."""

    @staticmethod
    def forward(context: Any, function: Callable[[], Any]) -> None:
        function()


class _NotingConstants(TorchFunctionMode):
    """Keeps each tensor that a capture uses and did not make. A graph has only its address, and caches evict."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.constants: dict[int, Tensor] = {}  # by storage
        self._made: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in tensors_in([args, kwargs]):
            if x.device == self._device and storage_of(x) not in self._made:
                self.constants.setdefault(storage_of(x), x)
        result = func(*args, **kwargs or {})
        self._made.update({storage_of(x) for x in tensors_in(result)} - self.constants.keys())
        return result
