"""What `verify` prints, and the report files that it writes."""

from collections.abc import Sequence
from pathlib import Path

from qconvert.cli import batch, terminal
from qconvert.cli.destinations import write_report
from qconvert.messages import counted
from qconvert.verify.report import Report
from qconvert.verify.reports import HEADINGS, Results, row, shown_steps

Outcomes = Sequence[batch.Outcome[Report]]
COLOURS = {"passed": "green", "failed": "bold red", "unchecked": "yellow"}
MAX_LINES = 5  # the most failures that are shown, and the most hazards of one kind


def show(report: Report, show_all: bool, is_brief: bool) -> None:
    """Print one file's report. With `is_brief`, as in a batch, a file that passed gets no table."""
    has_table = bool(report.steps) and (show_all or not (is_brief and report.passed))
    if has_table:
        steps = report.worst_first() if show_all else shown_steps(report)
        terminal.show_table(HEADINGS, map(row, steps), COLOURS)
        if rest := len(report.steps) - len(steps):
            terminal.say(f"and {counted(rest, 'more step')} that passed; --all lists them")
        terminal.say("")
    terminal.say(f"{report.file}: {'passed' if report.passed else 'FAILED'}: {report.summary()}")
    for comparison in report.comparisons:
        terminal.say(f"  {'passed' if comparison.passed else 'FAILED'}: {comparison.describe()}")
    for note in report.notes if has_table or not is_brief else ():
        terminal.say(f"  note: {note}")
    _show_hazards(report, show_all)


def _show_hazards(report: Report, show_all: bool) -> None:
    for kind, remedy in dict.fromkeys((hazard.kind, hazard.remedy) for hazard in report.hazards):
        alike = sorted((each for each in report.hazards if each.remedy == remedy), key=lambda each: -(each.share or 0))
        shown = alike if show_all else alike[:MAX_LINES]
        for hazard in shown:
            terminal.show_warning(f"{report.file}: layer {hazard.name}: {kind}: {hazard.detail}")
        if rest := len(alike) - len(shown):
            terminal.note(f"  and {counted(rest, 'more layer')}; --all lists them")
        terminal.note(f"  remedy: {remedy}")


def first_failures(report: Report) -> list[str]:
    rest = len(report.failures) - MAX_LINES
    return report.failures[:MAX_LINES] + [f"and {counted(rest, 'more failure')}"] * (rest > 0)


def write(outcomes: Outcomes, junit_path: Path | None, markdown_path: Path | None, plot_path: Path | None) -> None:
    from qconvert.verify.reports.junit import junit
    from qconvert.verify.reports.markdown import markdown

    results: Results = {str(each.file): found for each in outcomes if (found := each.result or each.error)}
    if junit_path:
        write_report(junit(results), junit_path)
    if markdown_path:
        write_report(markdown(results), markdown_path)
    if plot_path:
        from qconvert.verify.reports.plot import plot

        write_report(plot(results, plot_path.suffix[1:].lower()), plot_path)
