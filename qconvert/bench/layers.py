"""Times each step of a call as the backend fuses it, and compares its speed with the machine's int8 peak."""

import math
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from qconvert.bench.baselines import Job
from qconvert.bench.timing import timed
from qconvert.ir import Node
from qconvert.model import Convolution, Linear
from qconvert.runtime import CompiledModel
from qconvert.runtime.backends import Backend, Kernel
from qconvert.runtime.backends.native.subgraphs import Subgraph
from qconvert.runtime.executor import GraphInterpreter, bind_kernel
from qconvert.runtime.operators import reported_name
from qconvert.runtime.tensors import tensors_in

ROUNDS = 9
CALLS = "calls of the C kernels"  # the row for the time of those calls that is not spent in a step


@dataclass
class LayerTime:
    layer: str
    operator: str  # those of a fused step are joined by +
    milliseconds: float
    multiply_adds: int | None  # of an int8 convolution or linear layer
    share_of_peak: float | None


class Timer(GraphInterpreter):
    """Totals for each layer and operator."""

    def __init__(self, backend: Backend, bind: Callable[[Node], Kernel]) -> None:
        super().__init__(backend)
        self._bind = bind
        self.milliseconds: dict[tuple[str, str], float] = {}
        self.multiply_adds: Counter[tuple[str, str]] = Counter()

    def run_node(self, node: Node, args: dict[str, Any]) -> Any:
        kernel, tensors = self._bind(node), tensors_in(args)
        milliseconds, result = timed(lambda: kernel(*tensors), self.backend.device)
        # A subgraph writes to none of its inputs, so it can run again, this time with the clock in C.
        steps = kernel.seconds_of_steps(*tensors) if isinstance(kernel, Subgraph) else {}
        for step, seconds in steps.items():
            self._add(step.layer, _name(step), 1000 * seconds, _multiply_adds_of_parts(step))
        if steps:
            self._add("", CALLS, max(milliseconds - 1000 * sum(steps.values()), 0), 0)
        elif node.outputs:
            self._add(node.layer, _name(node), milliseconds, _multiply_adds_of_parts(node))
        else:  # in an interpreted call, a node gets its outputs only after it has run
            self._add(node.layer, _name(node), milliseconds, _multiply_adds(node, [*tensors, *tensors_in(result)]))
        return result

    def _add(self, layer: str, operator: str, milliseconds: float, multiply_adds: int) -> None:
        self.milliseconds[layer, operator] = self.milliseconds.get((layer, operator), 0) + milliseconds
        self.multiply_adds[layer, operator] += multiply_adds


def time_layers(job: Job, compiled: CompiledModel, peak: float | None) -> list[LayerTime]:
    """Slowest first. `peak` is in multiply-adds a second."""
    args, kwargs = job.bind(job.example)
    capture = compiled.graph_of(job.method, args, kwargs)
    # A float class calls its dynamic layers one by one, and only its static ones are fused.
    has_dynamic = any(node.op.endswith("_dynamic") for node in capture.graph.nodes)
    is_fused = not capture.unsupported_reason and (compiled.source.can_be_replayed or not has_dynamic)
    graph = compiled.backend.optimize(capture.graph) if is_fused else capture.graph
    # An interpreted call makes new nodes each time, so only a graph's kernels are kept.
    bind = lru_cache(0 if capture.unsupported_reason else None)(partial(bind_kernel, compiled.backend))
    timers = [Timer(compiled.backend, bind) for _ in range(ROUNDS)]
    for timer in timers:
        if capture.unsupported_reason:
            compiled.interpret(compiled.prepare(job.method, args, kwargs), timer)
        else:
            timer.run(graph, capture.inputs)
    times = []
    for key, count in timers[0].multiply_adds.items():
        milliseconds = statistics.median(timer.milliseconds.get(key, 0) for timer in timers)
        share = count / (milliseconds / 1000 * peak) if count and milliseconds and peak else None
        times.append(LayerTime(*key, milliseconds, count or None, share))
    return sorted(times, key=lambda each: -each.milliseconds)


def _parts(node: Node) -> list[Node]:
    """The operators that a fused step or a subgraph stands for."""
    return [part for each in node.args["graph"].nodes for part in _parts(each)] if "graph" in node.args else [node]


def _name(node: Node) -> str:
    return "+".join(reported_name(part.op) for part in _parts(node))


def _multiply_adds_of_parts(node: Node) -> int:
    return sum(_multiply_adds(part, [x.type for x in (*part.inputs, *part.outputs)]) for part in _parts(node))


def _multiply_adds(node: Node, inputs_and_outputs: list[Any]) -> int:
    """Each output meets one slice of the weight. In a transposed convolution, each input does."""
    if not isinstance(layer := node.args.get("layer"), Convolution | Linear):
        return 0
    tensor = inputs_and_outputs[0 if isinstance(layer, Convolution) and layer.transposed else -1]
    return math.prod(tensor.shape) * math.prod(layer.weight.shape[1:])
