"""Report formats for CI. Each takes every file's `Report` or error, and escapes names that come from a model."""

from qconvert.errors import QconvertError, printable
from qconvert.verify.report import Check, Report, percent

Results = dict[str, Report | QconvertError]
HEADINGS = ("#", "layer", "operator", "oracle", "steps off", "differ", "verdict")
MOST_PASSED_ROWS = 20


def shown_checks(report: Report) -> list[Check]:
    """Worst first: every check that did not pass, and a screenful of those that did."""
    ordered = report.worst_first()
    return ordered[: sum(check.verdict != "passed" for check in ordered) + MOST_PASSED_ROWS]


def row(check: Check) -> list[str]:
    return [
        str(check.index),
        printable(check.name),
        check.operator + " (seeded)" * check.seeded,
        check.oracle or "-",
        "-" if check.worst_error is None else f"{check.worst_error:g}",
        "-" if check.differing is None else percent(check.differing),
        check.verdict,
    ]
