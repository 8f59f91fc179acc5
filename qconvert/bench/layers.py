"""Times each layer alone, and compares its speed with the machine's int8 peak."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Any

from qconvert.bench.baselines import Job
from qconvert.bench.timing import timed
from qconvert.ir import Node
from qconvert.model import Convolution, Linear
from qconvert.runtime import CompiledModel
from qconvert.runtime.backends import Backend
from qconvert.runtime.executor import GraphInterpreter, bind_kernel
from qconvert.runtime.operators import reported_name
from qconvert.runtime.tensors import tensors_in

ROUNDS = 5


@dataclass
class LayerTime:
    layer: str
    operator: str
    milliseconds: float
    multiply_adds: int | None  # of an int8 convolution or linear layer
    share_of_peak: float | None


class Timer(GraphInterpreter):
    """Totals for each layer and operator."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.milliseconds: dict[tuple[str, str], float] = {}
        self.multiply_adds: Counter[tuple[str, str]] = Counter()

    def run_node(self, node: Node, args: dict[str, Any]) -> Any:
        kernel, tensors = bind_kernel(self.backend, node), tensors_in(args)
        milliseconds, result = timed(lambda: kernel(*tensors), self.backend.device)
        key = node.layer, reported_name(node.op)
        self.milliseconds[key] = self.milliseconds.get(key, 0) + milliseconds
        self.multiply_adds[key] += _multiply_adds(args.get("layer"), [*tensors, *tensors_in(result)])
        return result


def time_layers(job: Job, compiled: CompiledModel, peak: float | None) -> list[LayerTime]:
    """Slowest first. `peak` is in multiply-adds a second."""
    args, kwargs = job.bind(job.example)
    capture = compiled.graph_of(job.method, args, kwargs)
    timers = [Timer(compiled.backend) for _ in range(ROUNDS)]
    for timer in timers:
        if capture.unsupported_reason:
            compiled.interpret(compiled.prepare(job.method, args, kwargs), timer)
        else:
            timer.run(capture.graph, capture.inputs)
    times = []
    for key, count in timers[0].multiply_adds.items():
        milliseconds = statistics.median(timer.milliseconds.get(key, 0) for timer in timers)
        share = count / (milliseconds / 1000 * peak) if count and milliseconds and peak else None
        times.append(LayerTime(*key, milliseconds, count or None, share))
    return sorted(times, key=lambda each: -each.milliseconds)


def _multiply_adds(layer: object, inputs_and_outputs: list[Any]) -> int:
    """Each output meets one slice of the weight. In a transposed convolution, each input does."""
    if not isinstance(layer, Convolution | Linear):
        return 0
    tensor = inputs_and_outputs[0 if isinstance(layer, Convolution) and layer.transposed else -1]
    return math.prod(tensor.shape) * math.prod(layer.weight.shape[1:])
