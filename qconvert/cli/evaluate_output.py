"""What `evaluate` prints and draws."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qconvert.cli import terminal
from qconvert.cli.destinations import write_report
from qconvert.messages import counted
from qconvert.verify.report import percent

if TYPE_CHECKING:
    from qconvert.evaluate.accuracy import Accuracy
    from qconvert.evaluate.layers import LayerComparison

HEADINGS = ("#", "layer", "operator", "own SQNR", "SQNR", "clipped")
MOST_LISTED = 20  # the most layers or samples that are shown without --all


@dataclass
class Evaluation:
    file: str
    samples: int
    float_file: str | None
    model: "Accuracy | None" = None
    other: "Accuracy | None" = None
    floats: "Accuracy | None" = None
    layers: "LayerComparison | None" = None

    @property
    def top1(self) -> float | None:
        return self.model.top1 if self.model else None

    def reaches(self, min_top1: float | None) -> bool:
        return min_top1 is None or round(self.top1 or 0, 12) >= min_top1


def shortfall(found: Evaluation, min_top1: float | None) -> str:
    right = f"{round((found.top1 or 0) * found.samples):,} of {found.samples:,}"
    return f"top-1 is {found.top1:.2%} ({right}), below the {100 * (min_top1 or 0):g}% of --min-top1"


def as_json(found: Evaluation, min_top1: float | None) -> dict[str, Any]:
    report: dict[str, Any] = {"file": found.file, "samples": found.samples, "top1": None, "top5": None}
    if found.model:
        report |= _figures(found.model)
        for key, other in (("against", found.other), ("float", found.floats)):
            if other:
                differing = found.model.differing(other)
                agreement = (found.samples - len(differing)) / found.samples
                report[key] = _figures(other) | {"agreement": agreement, "differing": differing}
    if found.layers is not None:
        report["layers"] = [
            {
                "index": each.index,
                "layer": each.layer,
                "operator": each.operator,
                "sqnr_db": each.total.db,
                "own_sqnr_db": each.own.db,
                "clipped": each.clipped,
            }
            for each in found.layers.worst_first
        ]
        report["unpaired"] = [
            {"layer": each.layer, "operator": each.operator, "reason": each.unpaired_reason}
            for each in found.layers.unpaired
        ]
    return report | {"passed": found.reaches(min_top1)}


def _figures(accuracy: "Accuracy") -> dict[str, Any]:
    names = ("file", "top1", "top5", "classes", "batch_size", "tied", "with_nan")
    return {name: getattr(accuracy, name) for name in names}


def show(found: Evaluation, show_all: bool) -> None:
    most = None if show_all else MOST_LISTED
    if found.layers is not None:
        _show_layers(found, found.layers, most)
    if not found.model:
        return
    for each in filter(None, (found.model, found.other, found.floats)):
        shares = [f"top-{k} {share:.2%}" for k, share in ((1, each.top1), (5, each.top5)) if share is not None]
        figures = ", ".join([counted(found.samples, "sample"), *shares])
        terminal.say(f"{each.file}: {figures} ({each.setting}, batches of {each.batch_size})")
        if each.tied:
            terminal.say(f"  the highest score is tied in {counted(each.tied, 'sample')}; the first class wins")
        if each is not found.model:
            differing = found.model.differing(each)
            agreed = found.samples - len(differing)
            terminal.say(
                f"  agrees with {found.file} on {agreed:,} of {found.samples:,} ({agreed / found.samples:.2%})"
            )
            if differing:
                terminal.say(f"  differs on samples {', '.join(map(str, differing[:most]))}{_rest(differing, most)}")


def _show_layers(found: Evaluation, comparison: "LayerComparison", most: int | None) -> None:
    layers, unpaired = comparison.worst_first, comparison.unpaired
    rows = [
        (
            each.index,
            each.layer,
            each.operator,
            f"{each.own.db:.1f} dB",
            f"{each.total.db:.1f} dB",
            percent(each.clipped),
        )
        for each in layers[:most]
    ]
    if rows:
        terminal.show_table(HEADINGS, rows)
        if rest := _rest(layers, most):
            terminal.say(rest.strip())
        terminal.say("")
    counts = f"{len(layers)} of {counted(len(layers) + len(unpaired), 'layer')}"
    worst = f"; {layers[0].layer} loses most" if layers else ""
    samples = counted(comparison.sample_count, "sample")
    terminal.say(f"{found.file}: {counts} compared with {found.float_file} on {samples}{worst}")
    for each in unpaired[:most]:
        terminal.say(f"  not compared: {each.layer}: {each.unpaired_reason}")
    if rest := _rest(unpaired, most):
        terminal.say(f" {rest}")


def _rest(items: list[Any], most: int | None) -> str:
    rest = len(items) - len(items[:most])
    return f" and {rest:,} more; --all lists them" if rest else ""


def draw(found: Evaluation, path: Path) -> None:
    from qconvert.evaluate.plot import plot

    assert found.layers is not None
    title = f"{Path(found.file).name} against {Path(found.float_file or '').name}"
    write_report(plot(title, found.layers.worst_first, path.suffix[1:].lower()), path)
