"""Keeps the plans of a model, and finds one that holds for a call."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from qconvert import passes
from qconvert.backends import Backend
from qconvert.backends.budget import CompileBudget
from qconvert.backends.graphs import GuardFailed
from qconvert.forking import ForkSafeLock
from qconvert.ir import Graph
from qconvert.runtime.executor import ExecutionPlan, GraphInterpreter, bind_kernel
from qconvert.runtime.sizes import SizeTracker
from qconvert.tensors import layouts_of

MOST_KEYS, PLANS_PER_KEY = 64, 16
REPEATS_FOR_A_PLAN_OF_ITS_OWN = 8  # after so many calls in a row with one shape, a plan is made for just that shape
# A plan with guards on a tensor's values may run almost to its end before one fails, so only a few are tried.
MOST_PLANS_THAT_READ_VALUES = 4


def optimized(graph: Graph, backend: Backend) -> Graph:
    """Runs the passes that all backends share."""
    fold_constants = partial(passes.fold_constants, evaluate=GraphInterpreter(backend).evaluate)
    common = passes.eliminate_dead_code, fold_constants, passes.functionalize, passes.eliminate_dead_code
    return passes.run_passes(graph, common)


@dataclass(eq=False)
class Plan:
    execution: ExecutionPlan
    run: Callable[[list[Any]], list[Any]]  # `execution.run`, or the backend's replay of it, such as a CUDA graph
    only_for: Hashable | None  # the inputs' shapes and strides, if the plan holds only for those
    reads_values: bool  # whether a size or a guard depends on a tensor's values
    computes_sizes: bool  # if so, a plan for one shape would be faster

    @classmethod
    def of(cls, graph: Graph, tracker: SizeTracker, layouts: Hashable, expects_these_sizes: bool) -> "Plan":
        """Optimizes a captured graph and binds its kernels. `layouts` are those of the inputs before the call."""
        backend, graph = tracker.interpreter.backend, passes.eliminate_dead_code(graph)
        computes_sizes = tracker.computes_sizes(graph)
        # Backends have only a slow kernel for an empty tensor, which a plan for all sizes would go on using.
        has_empty = any(0 in value.type.shape for node in graph.nodes if "layer" in node.args for value in node.inputs)
        if is_fixed := tracker.is_for_these_sizes or has_empty or (computes_sizes and expects_these_sizes):
            graph = tracker.with_fixed_sizes(graph)
        graph = backend.optimize(optimized(graph, backend))
        execution = ExecutionPlan(graph, partial(bind_kernel, backend), may_fail=True)
        if backend.device.type == "cuda":  # its constants must be ready for a call on any stream
            torch.cuda.current_stream(backend.device).synchronize()
        run = execution.run if tracker.has_read_values else backend.replaying(graph, execution.run)
        only_for = layouts if is_fixed else None
        return cls(execution, run, only_for, tracker.has_read_values, computes_sizes and not is_fixed)


class Plans:
    """A model's plans, by key. A key holds what a graph assumes and no guard checks: ranks, dtypes, scales, literals.

    Several threads may use it at once.
    """

    def __init__(self) -> None:
        self._by_key: dict[Hashable, tuple[Any, ...]] = {}
        self._not_captured: set[Hashable] = set()
        self._repeated: tuple[Hashable, int] = None, 0  # the latest key and layouts, and how often in a row
        self._budget, self._lock = CompileBudget(2 * PLANS_PER_KEY), ForkSafeLock()
        self._fixes_sizes = True

    def expect_any_size(self) -> None:
        """Stops making plans for single shapes, so that the model's code runs as seldom as possible."""
        self._fixes_sizes = False

    def __getitem__(self, key: Hashable) -> tuple[Any, ...]:
        return self._by_key.get(key, ())

    def run(self, key: Hashable, plans: tuple[Any, ...], inputs: list[Any]) -> tuple[Any, list[Any]] | None:
        """Runs the first of `plans` that holds, and returns it with its outputs. None asks for a new plan."""
        layouts = None
        for plan in plans:
            if plan.only_for is not None or plan.computes_sizes:
                layouts = layouts or layouts_of(inputs)
                if plan.only_for is None and self._has_settled((key, layouts)):
                    return None
                if plan.only_for not in (None, layouts):
                    continue
            try:
                outputs = plan.run(inputs)
            except GuardFailed:
                continue
            if plan is not plans[0] and plan.only_for is None:
                self._put_first(key, plan)
            return plan, outputs
        return None

    def _has_settled(self, case: Hashable) -> bool:
        """Counts this call, and says whether its key and layouts have now repeated often enough for their own plan."""
        latest, count = self._repeated
        self._repeated = case, count + 1 if case == latest else 1
        return self._fixes_sizes and self._repeated[1] == REPEATS_FOR_A_PLAN_OF_ITS_OWN

    def _put_first(self, key: Hashable, plan: Plan) -> None:
        """Moves a plan to the front of its kind. Plans for one shape come first: they are fast to run or to reject."""
        with self._lock:
            plans = list(dict.fromkeys([plan, *self._by_key.pop(key, ())]))
            fixed, general = ([each for each in plans if (each.only_for is None) == kind] for kind in (False, True))
            self._by_key[key] = (*fixed[:PLANS_PER_KEY], *general[:PLANS_PER_KEY])

    def make(self, key: Hashable, graph: Graph, tracker: SizeTracker, layouts: Hashable) -> Plan:
        """Many models only ever see one shape. So a key's first plan is for that shape, and its second for all."""
        has_settled = self._repeated == ((key, layouts), REPEATS_FOR_A_PLAN_OF_ITS_OWN)
        return Plan.of(
            graph, tracker, layouts, expects_these_sizes=self._fixes_sizes and (has_settled or not self[key])
        )

    def is_worth_capturing(self, key: Hashable, inputs: list[Any]) -> bool:
        return key not in self._not_captured and self._budget.allows((key, layouts_of(inputs)))

    def add(self, key: Hashable, plan: Plan | None) -> None:
        """Stores a plan. None means that the call has no graph, and then no other call with this key is captured."""
        with self._lock:
            plans = self._by_key.setdefault(key, ())
            if plan and plan.reads_values and sum(each.reads_values for each in plans) >= MOST_PLANS_THAT_READ_VALUES:
                plan, self._by_key[key] = None, ()
            if plan is None:
                self._not_captured.add(key)
            else:
                self._put_first(key, plan)
            if len(self._by_key) > MOST_KEYS:
                del self._by_key[oldest := next(iter(self._by_key))]
                self._not_captured.discard(oldest)
