"""Times each node of a call as the backend fuses it, and compares its speed with the machine's int8 peak."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from qconvert.backends import Backend, Kernel
from qconvert.backends.native.subgraphs import Subgraph
from qconvert.bench.baselines import Job
from qconvert.bench.timing import timed
from qconvert.ir import Node, TensorType
from qconvert.ir.ops import op_def, reported_name
from qconvert.model import Convolution, Linear
from qconvert.runtime import CompiledModel
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.executor import GraphInterpreter, bind_kernel
from qconvert.runtime.registry import Operator
from qconvert.tensors import AnyTensor, tensors_in

ROUNDS = 9
CALLS = "calls of the C kernels"  # the row for the time that those calls spend outside any node


@dataclass
class LayerTime:
    layer: str
    operator: str  # the operators of a fused node are joined by +
    milliseconds: float
    multiply_adds: int | None  # None unless it is an int8 convolution or linear layer
    share_of_peak: float | None


class Timer(GraphInterpreter):
    """Runs a graph, and adds up the time of each layer and operator."""

    def __init__(self, backend: Backend, bind: Callable[[Node], Kernel]) -> None:
        super().__init__(backend)
        self._bind = bind
        self.milliseconds: dict[tuple[str, str], float] = {}
        self.multiply_adds: Counter[tuple[str, str]] = Counter()

    def run_node(self, node: Node, args: dict[str, Any]) -> Any:
        kernel, tensors = self._bind(node), tensors_in(args)
        milliseconds, result = timed(lambda: kernel(*tensors), self.backend.device)
        # A subgraph writes to none of its inputs, so it can run again, this time with the clock in C.
        parts = kernel.seconds_of_nodes(*tensors) if isinstance(kernel, Subgraph) else {}
        for part, seconds in parts.items():
            self.add(part.layer, _name(part), 1000 * seconds, _multiply_adds_of_parts(part))
        if parts:
            self.add("", CALLS, max(milliseconds - 1000 * sum(parts.values()), 0), 0)
        else:
            self.add(node.layer, _name(node), milliseconds, _multiply_adds_of_parts(node))
        return result

    def add(self, layer: str, operator: str, milliseconds: float, multiply_adds: int) -> None:
        self.milliseconds[layer, operator] = self.milliseconds.get((layer, operator), 0) + milliseconds
        self.multiply_adds[layer, operator] += multiply_adds


class _TimedDispatcher(Dispatcher):
    """Times the nodes of a call that has no graph, while the model's code runs."""

    def __init__(self, *args: Any, timer: Timer) -> None:
        super().__init__(*args)
        self._timer = timer

    def apply(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        milliseconds, result = timed(partial(super().apply, operator, args, kwargs), self.backend.device)
        count = _multiply_adds(operator.named(args, kwargs), tensors_in((args, result)))
        self._timer.add(self.layer_of(args), reported_name(operator.name), milliseconds, count)
        return result


def time_layers(job: Job, compiled: CompiledModel, peak: float | None) -> list[LayerTime]:
    """Returns each layer's median time, slowest first. `peak` is in multiply-adds a second."""
    args, kwargs = job.bind(job.example)
    capture = compiled.graph_of(job.method, args, kwargs)
    # A float class calls its dynamic layers one by one, and only its static ones are fused.
    has_dynamic = any(op_def(node.op).mode == "dynamic" for node in capture.graph.nodes)
    is_fused = not capture.unsupported_reason and (compiled.source.can_be_replayed or not has_dynamic)
    graph = compiled.backend.optimize(capture.graph) if is_fused else capture.graph
    bind = cache(partial(bind_kernel, compiled.backend))
    timers = [Timer(compiled.backend, bind) for _ in range(ROUNDS)]
    for timer in timers:
        if capture.unsupported_reason:
            dispatcher = partial(_TimedDispatcher, timer=timer)
            compiled.interpret(compiled.prepare(job.method, args, kwargs), dispatcher=dispatcher)
        else:
            timer.run(graph, capture.inputs)
    times = []
    for key, count in timers[0].multiply_adds.items():
        milliseconds = statistics.median(timer.milliseconds.get(key, 0) for timer in timers)
        share = count / (milliseconds / 1000 * peak) if count and milliseconds and peak else None
        times.append(LayerTime(*key, milliseconds, count or None, share))
    return sorted(times, key=lambda each: -each.milliseconds)


def _parts(node: Node) -> list[Node]:
    """The operators that a fused node or a subgraph stands for."""
    return [part for each in node.args["graph"].nodes for part in _parts(each)] if "graph" in node.args else [node]


def _name(node: Node) -> str:
    return "+".join(reported_name(part.op) for part in _parts(node))


def _multiply_adds_of_parts(node: Node) -> int:
    return sum(_multiply_adds(part.args, [x.type for x in (*part.inputs, *part.outputs)]) for part in _parts(node))


def _multiply_adds(args: dict[str, Any], inputs_and_outputs: Sequence[AnyTensor | TensorType]) -> int:
    """Each output element takes one slice of the weight. In a transposed convolution, each input element does."""
    if not isinstance(layer := args.get("layer"), Convolution | Linear):
        return 0
    tensor = inputs_and_outputs[0 if isinstance(layer, Convolution) and layer.transposed else -1]
    return math.prod(tensor.shape) * math.prod(layer.weight.shape[1:])
