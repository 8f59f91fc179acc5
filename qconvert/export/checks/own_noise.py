"""How far a model moves from itself when its floats differ in their last bits, as between any two runtimes.

A dynamic layer rounds its input to 127 or 255 steps. In a language model a few outliers make those steps so coarse
that one value which rounds the other way changes the answer.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch

from qconvert.agreement import compare
from qconvert.backends import Backend
from qconvert.export.checks.layers import graph_outputs
from qconvert.ir import Graph, Node
from qconvert.model.arrays import Array
from qconvert.runtime.executor import GraphInterpreter

TRIES = 3
LAST_BITS = 2**-20  # the last three of a float32
MARGIN = 2  # for an error to count as such noise, which itself differs from try to try
NUDGED = ("linear_dynamic", "linear_torchao_dynamic")
# Each runtime computes these in its own way. Up to the first of them, a file can have the model's own bits.
INEXACT = re.compile(
    r"aten::(\w*norm|\w*softmax|\w*attention|mean|sum|matmul|bmm|gelu|silu|sigmoid|tanh|exp|sin|cos)\b"
)


def own_noise(graph: Graph, backend: Backend, inputs: Sequence[Array], expected: list[Array]) -> float:
    """The largest mean error of a few runs, as a share of the range."""
    runs = (graph_outputs(graph, _Nudging(backend, seed), inputs) for seed in range(TRIES))
    return max(compare(outputs, expected).mean_error for outputs in runs)


class _Nudging(GraphInterpreter):
    def __init__(self, backend: Backend, seed: int) -> None:
        super().__init__(backend)
        self._random = torch.Generator().manual_seed(seed)
        self._is_inexact = False

    def run_node(self, node: Node, args: dict[str, Any]) -> Any:
        self._is_inexact |= bool(INEXACT.match(node.op))
        if self._is_inexact and node.op in NUDGED:
            noise = torch.empty_like(args["x"]).uniform_(-LAST_BITS, LAST_BITS, generator=self._random)
            args = args | {"x": args["x"] * (1 + noise)}
        return super().run_node(node, args)
