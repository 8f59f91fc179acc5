"""A picture of each node's error, in the order in which the nodes ran."""

import io
import warnings
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter

from qconvert.errors import printable
from qconvert.verify.report import Report
from qconvert.verify.reports import Results

MOST_FILES, MOST_CHECKS = 6, 100
ROW_HEIGHT, FRAME_HEIGHT, WIDTH = 0.19, 1.5, 11  # inches
STYLES = {"passed": ("#3b76af", "o"), "failed": ("#d1342f", "X"), "unchecked": ("#8a8a8a", "s")}
# Never parse a layer's name as math, and make SVG output reproducible.
SETTINGS: Any = {"text.parse_math": False, "text.usetex": False, "svg.hashsalt": "qconvert", "font.size": 9}


def plot(results: Results, suffix: str) -> bytes:
    """If there are too many files or checks, only the worst are drawn."""
    reports = sorted((each for each in results.values() if isinstance(each, Report)), key=lambda each: each.passed)
    shown, output = reports[:MOST_FILES], io.BytesIO()
    heights = [FRAME_HEIGHT + ROW_HEIGHT * min(len(report.steps), MOST_CHECKS) for report in shown] or [FRAME_HEIGHT]
    # A name may have letters that the font lacks.
    with matplotlib.rc_context(SETTINGS), warnings.catch_warnings(action="ignore"):
        figure = Figure((WIDTH, sum(heights) + 0.4), layout="constrained")
        panels = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
        for panel, report in zip(panels, shown, strict=False):
            _draw(panel, report)
        if len(shown) < len(results):
            figure.suptitle(f"{len(shown)} of {len(results)} files are drawn, those that failed first")
        figure.savefig(output, format=suffix, dpi=110, metadata={"Date": None} if suffix == "svg" else None)
    return output.getvalue()


def _draw(panel: SubFigure, report: Report) -> None:
    checks = sorted(report.worst_first()[:MOST_CHECKS], key=lambda check: check.index)
    errors, shares = panel.subplots(1, 2, sharey=True)
    for place, check in enumerate(checks):
        colour, marker = STYLES[check.verdict]
        for axes, value in ((errors, check.worst_error or 0), (shares, 100 * (check.differing or 0))):
            axes.barh(place, value, 0.16, color=colour)
            axes.plot(value, place, marker=marker, color=colour, markersize=6, clip_on=False, zorder=3)
    errors.set_yticks(
        range(len(checks)), [f"{shortened(check.name, 40)}  ({check.operator})" for check in checks], fontsize=8
    )
    for tick, check in zip(errors.get_yticklabels(), checks, strict=True):
        tick.set_color("black" if check.verdict == "passed" else STYLES[check.verdict][0])
    errors.set_ylim(len(checks) - 0.3, -0.7)
    largest = max([report.max_steps, 1, *(check.worst_error or 0 for check in checks)])
    _scale(errors, "worst error, in steps", 1, 2 * largest)
    _scale(shares, "values that differ, in percent", 0.001, 100)
    shares.tick_params(left=False)
    limit = errors.axvline(report.max_steps, color="black", linestyle="--", linewidth=0.8, label="allowed")
    keys = [
        Line2D([], [], color=colour, marker=mark, linestyle="", label=name) for name, (colour, mark) in STYLES.items()
    ]
    panel.legend(handles=[*keys, limit], loc="outside lower center", ncols=4, frameon=False)
    part = f"; the {len(checks)} worst are drawn" if len(checks) < len(report.steps) else ""
    panel.suptitle(f"{shortened(report.file, 90)}: {'passed' if report.passed else 'FAILED'}\n{report.summary()}{part}")


def _scale(axes: Axes, label: str, linear_below: float, end: float) -> None:
    axes.set_xscale("symlog", linthresh=linear_below)
    axes.set(xlabel=label, xlim=(0, end), axisbelow=True)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.grid(color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)


def shortened(name: str, most: int) -> str:
    text = printable(name)
    return text if len(text) <= most else f"...{text[3 - most :]}"
