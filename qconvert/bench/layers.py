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
        for step, seconds in (steps or {node: milliseconds / 1000}).items():
            parts = _parts(step)
            key = step.layer, "+".join(reported_name(part.op) for part in parts)
            self.milliseconds[key] = self.milliseconds.get(key, 0) + 1000 * seconds
            self.multiply_adds[key] += sum(map(_multiply_adds, parts))
        return result


def time_layers(job: Job, compiled: CompiledModel, peak: float | None) -> list[LayerTime]:
    """Slowest first. `peak` is in multiply-adds a second."""
    args, kwargs = job.bind(job.example)
    capture = compiled.graph_of(job.method, args, kwargs)
    graph = capture.graph if capture.unsupported_reason else compiled.backend.optimize(capture.graph)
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


def _multiply_adds(node: Node) -> int:
    """Each output meets one slice of the weight. In a transposed convolution, each input does."""
    if not isinstance(layer := node.args.get("layer"), Convolution | Linear):
        return 0
    value = node.inputs[0] if isinstance(layer, Convolution) and layer.transposed else node.outputs[-1]
    return math.prod(value.type.shape) * math.prod(layer.weight.shape[1:])
