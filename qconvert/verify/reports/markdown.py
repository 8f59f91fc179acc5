"""Markdown, for a job summary or a comment on a pull request."""

import re
from collections.abc import Iterable, Iterator, Sequence

from qconvert.errors import printable
from qconvert.verify.report import Report
from qconvert.verify.reports import HEADINGS, Results, row, shown_checks


def markdown(results: Results) -> bytes:
    passed = sum(isinstance(result, Report) and result.passed for result in results.values())
    blocks = [f"## qconvert verify: {passed} of {len(results)} passed"]
    for file, result in results.items():
        if isinstance(result, Report):
            blocks += [f"### {'Passed' if result.passed else 'FAILED'}: {code_span(file)}", *_blocks(result)]
        else:
            blocks += [f"### REFUSED: {code_span(file)}", code_span(str(result))]
    return ("\n\n".join(blocks) + "\n").encode()


def _blocks(report: Report) -> Iterator[str]:
    yield f"{report.summary()}."
    lines = [f"- **Failed:** {code_span(failure)}" for failure in report.failures]
    if lines := lines + [f"- Passed: {code_span(each.describe())}" for each in report.comparisons if each.passed]:
        yield "\n".join(lines)
    if report.hazards:
        rows = [(each.kind, code_cell(each.name), each.detail, each.remedy) for each in report.hazards]
        yield table(("hazard", "layer", "what happens", "remedy"), rows)
    if checks := shown_checks(report):
        yield table(HEADINGS, ([index, code_cell(name), *rest] for index, name, *rest in map(row, checks)))
    if rest := len(report.steps) - len(checks):
        yield f"{rest} more operators passed."
    yield from report.notes


def code_span(text: str) -> str:
    """A code span, in which nothing is rendered as markup, a link or an @-mention."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " * ("`" in text)
    return f"{fence}{padding}{printable(text)}{padding}{fence}"


def code_cell(text: str) -> str:
    """Tables are split at `|` even inside a code span, and renderers disagree on how to escape that."""
    return code_span(text.replace("|", r"\x7c"))


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *rows))
