"""Each layer's error against the float model, summed over a data set."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qconvert.errors import BadInput, Unsupported, about
from qconvert.evaluate.batches import first_working_size
from qconvert.evaluate.float_model import FloatClassRunner
from qconvert.evaluate.kinds import WEIGHTED, kind_of
from qconvert.evaluate.model_runner import ModelRunner
from qconvert.evaluate.pairing import Pair, Pairing
from qconvert.evaluate.recording import activations
from qconvert.evaluate.samples import SampleFile
from qconvert.evaluate.weights import WeightMatcher
from qconvert.ir import Graph, Node, Value
from qconvert.messages import warn
from qconvert.runtime import QTensor
from qconvert.runtime.executor import GraphInterpreter

MOST_DB = 200.0  # stands for no error at all, since JSON has no infinity


@dataclass
class Sqnr:
    """A signal-to-quantization-noise ratio."""

    signal: float = 0.0
    noise: float = 0.0

    def add(self, expected: Tensor, actual: Tensor) -> None:
        self.signal += torch.linalg.vector_norm(expected, dtype=torch.float64).item() ** 2
        self.noise += torch.linalg.vector_norm(expected - actual, dtype=torch.float64).item() ** 2

    @property
    def db(self) -> float:
        if not (self.noise and self.signal):
            return -MOST_DB if self.noise else MOST_DB
        return max(-MOST_DB, min(10 * math.log10(self.signal / self.noise), MOST_DB))


@dataclass
class LayerError:
    index: int  # the layer's place in the order of execution
    layer: str
    operator: str
    total: Sqnr = field(default_factory=Sqnr)
    own: Sqnr = field(default_factory=Sqnr)
    values: int = 0
    clipped_values: int = 0
    unpaired_reason: str | None = None

    @property
    def clipped(self) -> float:
        return self.clipped_values / max(self.values, 1)

    def add(self, pair: Pair, pairing: Pairing) -> None:
        actual, own = _floats(pair.result), list(map(_floats, activations(pair.node)))
        if pair.chain:
            own = [x.reshape(each.const.shape) for x, each in zip(own, activations(pair.chain[0]), strict=True)]
        for node in pair.chain:
            own = [pairing.rerun(node, own)]
        self.total.add(_floats(pair.expected), actual)
        self.own.add(own[0], actual)
        self.values += actual.numel()
        if isinstance(rounded := pair.node.outputs[0].const, QTensor):
            (low, high), steps = rounded.qparams.bounds, (own[0] / rounded.scale).round_().add_(rounded.zero_point)
            self.clipped_values += int(torch.count_nonzero((steps < low) | (steps > high)))
        if not math.isfinite(self.total.noise + self.own.noise):
            self.unpaired_reason = "its values hold NaN or infinity"


class LayerComparison:
    """The constructor runs the first batch, to find a batch size that both models take. `finish` runs the rest."""

    def __init__(
        self, model: ModelRunner, floats: ModelRunner | FloatClassRunner, samples: SampleFile, size: int
    ) -> None:
        self._model, self._floats, self._samples, self._matcher = model, floats, samples, WeightMatcher()
        self._errors: dict[str, LayerError] = {}
        self.sample_count = 0
        sizes = (min(each, samples.count) for each in (size, *model.batch_sizes))
        self._size, _ = first_working_size(sizes, lambda size: self._add(range(size)))
        if not self._errors:
            with about(file=model.file):
                raise Unsupported("it runs no quantized layer", "Give the quantized model as FILE.")

    def __len__(self) -> int:
        return len(self._samples.ranges(self._size)) - 1

    def finish(self, advance: Callable[[], None]) -> None:
        for rows in self._samples.ranges(self._size)[1:]:
            # Padding would count twice, since a layer's output does not show which of its values are the padding's.
            try:
                self._add(rows)
            except BadInput as error:
                if len(rows) == self._size:
                    raise
                warn("", f"the layers' figures leave out the last, smaller batch of {len(rows)}: {error.cause}.")
            advance()

    @property
    def worst_first(self) -> list[LayerError]:
        return sorted(
            (each for each in self._errors.values() if not each.unpaired_reason), key=lambda each: each.own.db
        )

    @property
    def unpaired(self) -> list[LayerError]:
        return [each for each in self._errors.values() if each.unpaired_reason]

    @torch.no_grad()
    def _add(self, rows: range) -> None:
        values, model = self._samples.batch(list(rows)), self._model
        quantized, module = model.record(values), model.model.source.root_name
        if module and {"convolution", "linear"} & {kind_of(node) for node in quantized.nodes if node.layer == module}:
            with about(file=model.file):
                cause = "alone, it cannot be compared with the float layers that may be fused into it"
                raise Unsupported(cause, "Choose a submodule that holds it, or leave out --module.", layer=module)
        pairing = Pairing(quantized, self._floats.record(values), self._matcher, GraphInterpreter(model.model.backend))
        for node, name in _named_nodes(quantized, pairing):
            pair = pairing.pairs.get(node)
            error = self._errors.setdefault(name, LayerError(len(self._errors), name, _operator(node, pair)))
            if pair:
                error.add(pair, pairing)
            else:
                error.unpaired_reason = pairing.unpaired[node]
        self.sample_count += len(rows)


def _named_nodes(graph: Graph, pairing: Pairing) -> Iterator[tuple[Node, str]]:
    """Names each row. A layer's calls share its name. Other nodes take their module's or operator's, and a number."""
    nodes = [node for node in graph.nodes if node in pairing.pairs or node in pairing.unpaired]
    names = [_module_name(node, pairing.pairs.get(node)) for node in nodes]
    counts = Counter({name for node, name in zip(nodes, names, strict=True) if _is_named_layer(node, name)})
    for node, name in zip(nodes, names, strict=True):
        if _is_named_layer(node, name):
            yield node, name
        else:
            name = name or f"({kind_of(node)})"
            counts[name] += 1
            yield node, name + f" #{counts[name]}" * (counts[name] > 1)


def _is_named_layer(node: Node, name: str) -> bool:
    return kind_of(node) in WEIGHTED and bool(name)


def _module_name(node: Node, pair: Pair | None) -> str:
    """A node of a frozen model or a flat graph has lost its name, so it takes the name of the paired float node."""
    twin = pair.chain[0].layer if pair and pair.chain else ""
    return twin if twin and (not node.layer or node.layer.startswith("CONSTANTS.")) else node.layer


def _operator(node: Node, pair: Pair | None) -> str:
    fused = map(kind_of, pair.chain[1:] if pair else ())
    kinds = [kind_of(node), *("relu" if kind == "clamp" else kind for kind in fused)]
    return " + ".join(kinds).replace("_", " ")


def _floats(value: Value) -> Tensor:
    return value.const.dequantize() if isinstance(value.const, QTensor) else value.const
