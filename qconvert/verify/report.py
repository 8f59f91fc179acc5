"""What a verification found, as plain data. docs/verify.md describes its JSON."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

SCHEMA_VERSION = 1
Verdict = Literal["failed", "unchecked", "passed"]
VERDICTS: tuple[Verdict, ...] = ("failed", "unchecked", "passed")
NOTHING_CHECKED = "no quantized operator was checked"
WHOLE_MODEL = "(model)"  # shown in place of a layer's name for the root module


@dataclass
class Check:
    """The verdict on one node, or on one property of the model. Reports and their JSON list these as `steps`."""

    index: int
    layer: str
    operator: str
    verdict: Verdict
    seeded: bool = False
    oracle: str | None = None
    worst_error: float | None = None  # in steps
    differing: float | None = None  # the share of values that differ
    reason: str | None = None

    @property
    def name(self) -> str:
        return self.layer or WHOLE_MODEL


@dataclass
class Hazard:
    kind: str
    layer: str
    detail: str
    remedy: str
    share: float | None = None  # the share of the layer's outputs that it affects

    @property
    def name(self) -> str:
        return self.layer or WHOLE_MODEL


@dataclass
class Difference:
    layer: str
    detail: str


@dataclass
class Comparison:
    """An end-to-end check. Errors are shares of an output's range."""

    kind: Literal["expect", "against"]
    reference: str
    passed: bool
    summary: str
    mean_error: float | None = None
    worst_error: float | None = None
    top1_agreed: int | None = None
    top1_total: int | None = None
    first_difference: Difference | None = None

    def describe(self) -> str:
        text = f"{self.kind} {self.reference}: {self.summary}"
        if first := self.first_difference:
            text += f"; the first layer that differs is {first.layer or WHOLE_MODEL} ({first.detail})"
        return text


@dataclass
class Report:
    file: str
    engine: str
    backend: str
    device: str
    max_steps: int
    strict: bool
    steps: list[Check] = field(default_factory=list)
    hazards: list[Hazard] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        """Whether nothing was checked. A float model has no quantized nodes, so it needs a comparison of outputs."""
        is_compared = not self.steps and any(each.mean_error is not None for each in self.comparisons)
        return all(check.oracle is None for check in self.steps) and not is_compared

    @property
    def failures(self) -> list[str]:
        """One line for each reason why the verification failed."""
        found = [f"layer {check.name}: {check.reason}" for check in self.steps if check.verdict != "passed"]
        found += [NOTHING_CHECKED] * self.is_empty
        found += [comparison.describe() for comparison in self.comparisons if not comparison.passed]
        return found + [f"layer {each.name}: {each.kind}: {each.detail}" for each in self.hazards if self.strict]

    @property
    def passed(self) -> bool:
        return not self.failures

    def worst_first(self) -> list[Check]:
        return sorted(
            self.steps,
            key=lambda check: (VERDICTS.index(check.verdict), -(check.worst_error or 0), -(check.differing or 0)),
        )

    def summary(self) -> str:
        """One line of counts. Failures that do not belong to a check come first."""
        counts = Counter(check.verdict for check in self.steps)
        parts = [f"the --{each.kind} comparison failed" for each in self.comparisons if not each.passed]
        parts += ["--strict allows no hazard"] * (self.strict and bool(self.hazards))
        parts += [NOTHING_CHECKED] * self.is_empty
        parts += [f"{counts['passed']} of {len(self.steps)} steps passed"]
        parts += [f"{counts[verdict]} {verdict}" for verdict in VERDICTS[:2] if counts[verdict]]
        parts += [f"{len(self.hazards)} hazard{'s' * (len(self.hazards) > 1)}"] if self.hazards else []
        return f"{', '.join(parts)} (engine {self.engine}, backend {self.backend}, device {self.device})"

    def as_json(self) -> dict[str, Any]:
        verdict = {"schema_version": SCHEMA_VERSION, "file": self.file, "passed": self.passed}
        return verdict | {"failures": self.failures} | asdict(self)


def percent(share: float) -> str:
    """Only exactly zero is shown as 0%."""
    return "0%" if not share else "<0.01%" if share < 1e-4 else f"{share:.2%}"
