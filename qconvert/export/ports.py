"""Decides how a file's inputs and outputs hold the model's tensors, from `--io` and `--channels-last`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from qconvert.backends import rounding
from qconvert.errors import Unsupported
from qconvert.export.encodings import NHWC, PLAIN, DecodedFile, Encoding, permuted
from qconvert.export.example import Example
from qconvert.export.passes.integer_ports import DataFlow, as_dtype, with_integer_ports
from qconvert.export.runner import ExportedFile
from qconvert.export.target import Options
from qconvert.ir import Graph, Node, Value
from qconvert.ir.ops import op_def
from qconvert.model.arrays import Array
from qconvert.tensors import QParams, to_numpy

# These give another order to the axes of a tensor.
PERMUTING = {f"aten::{name}" for name in "permute transpose swapaxes swapdims movedim moveaxis".split()}
CONVOLVING = ("conv", "aten::conv", "aten::_conv")


class Ports:
    """`graph` is the model's with the ports that the file has, though still in torch's order of axes."""

    def __init__(self, graph: Graph, example: Example, outputs: list[str], options: Options) -> None:
        self.graph, self.encodings = graph, dict[str, Encoding]()
        self._backend, self._qparams = example.model.backend, dict[str, QParams]()
        named = zip([*example.inputs, *outputs], [*graph.inputs, *graph.outputs], strict=True)
        self._values = dict(named) if options.io or options.channels_last else {}
        self._options, self._inputs = options, list(example.inputs)
        state = dict(zip(reversed(example.state_inputs), reversed(outputs), strict=False))
        if options.io:
            self._make_integers(options.io, state)
        if options.channels_last:
            self._make_channels_last(DataFlow(graph), {*state, *state.values()})

    def _make_integers(self, dtype: str, state: dict[str, str]) -> None:
        self.graph, self._qparams = with_integer_ports(self.graph, list(self._values), getattr(torch, dtype))
        for name, qparams in self._qparams.items():
            scale, zero_point, _ = as_dtype(qparams, getattr(torch, dtype))
            self.encodings[name] = Encoding(dtype, rounding.single(scale), zero_point)
        for old, new in state.items():
            if self.encodings.get(old) != self.encodings.get(new):
                cause = f"its state {old} comes back with another scale, so its integers could not be passed in again"
                raise Unsupported(cause, "Leave out --io.")

    def _make_channels_last(self, flow: DataFlow, state: set[str]) -> None:
        for name, value in self._values.items():
            is_image = len(value.type.shape) == 4 and name not in state
            if is_image and not _is_channels_last_already(value, flow, name in self._inputs):
                self.encodings[name] = self.encodings.get(name, PLAIN)._replace(is_channels_last=True)

    def for_tracing(self, example: Example) -> Example:
        types = {name: getattr(torch, each.dtype) for name, each in self.encodings.items() if each.dtype}
        return replace(example, inputs={name: x.to(types.get(name, x.dtype)) for name, x in example.inputs.items()})

    def for_check(self, file: ExportedFile) -> ExportedFile:
        return _RoundedByModel(file, self._rounded) if self.encodings else file

    def encoded(self, name: str, values: Array) -> Array:
        return self.encodings.get(name, PLAIN).encoded(self._rounded(name, values))

    def shape(self, name: str, shape: Sequence[int | None]) -> tuple[int | None, ...]:
        return permuted(shape, NHWC) if self.encodings.get(name, PLAIN).is_channels_last else tuple(shape)

    def notes(self) -> Iterator[str]:
        for name, value in self._values.items():
            encoding = self.encodings.get(name, PLAIN)
            parts = [encoding.describe()] * (encoding != PLAIN)
            if self._options.io and not encoding.dtype:
                parts.insert(0, f"stays {value.type.dtype}")
            if self._options.channels_last and len(value.type.shape) == 4 and not encoding.is_channels_last:
                parts.append("keeps the model's own order of axes")
            if parts:
                yield f"{name}: {', '.join(parts)}"
        if self._options.channels_last and all(len(each.type.shape) != 4 for each in self._values.values()):
            yield "--channels-last changes nothing: no input or output has four axes"

    def _rounded(self, name: str, values: Array) -> Array:
        if name not in self._qparams:
            return values
        return to_numpy(self._backend.quantize(torch.tensor(values), self._qparams[name]).dequantize())


class _RoundedByModel(DecodedFile):
    """Each engine breaks ties in its own way, and the file must get the very integers that the model computes with."""

    def __init__(self, file: ExportedFile, rounded: Callable[[str, Array], Array]) -> None:
        super().__init__(file)
        self._rounded = rounded

    def encoded(self, inputs: Sequence[Array]) -> list[Array]:
        return super().encoded([self._rounded(port.name, x) for port, x in zip(self.inputs, inputs, strict=True)])


def _is_channels_last_already(port: Value, flow: DataFlow, is_input: bool) -> bool:
    """Whether the model moves an input's last axis to second place before any layer, or an output's back after them."""
    pending, seen = [port], {port}
    for value in pending:  # the loop appends to it
        for node in flow.users[value] if is_input else filter(None, [flow.producers.get(value)]):
            if (order := _order_after(node))[1] != 1:
                if order[1] == 3 if is_input else order[3] == 1:
                    return True
            elif not (node.op.startswith(CONVOLVING) or op_def(node.op).mode):
                further = {each for each in (node.outputs if is_input else node.inputs) if len(each.type.shape) == 4}
                pending += further - seen
                seen |= further
    return False


def _order_after(node: Node) -> Sequence[int]:
    """Which of its operand's four axes each axis of the result is."""
    if (name := node.op.partition(".")[0]) not in PERMUTING:
        return range(4)
    _, *axes = node.args.values()
    return getattr(torch, name.removeprefix("aten::"))(torch.empty(0, 1, 2, 3), *axes).shape
