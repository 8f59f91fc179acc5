"""What `scan` prints, and its Markdown."""

from dataclasses import asdict, dataclass
from pathlib import Path

from qconvert.cli import batch, terminal
from qconvert.cli.destinations import write_report
from qconvert.errors import printable
from qconvert.messages import counted
from qconvert.scan.commands import EXPORT, CommandWriter
from qconvert.scan.findings import STATUSES, Finding, NoModel, Status
from qconvert.verify.reports.markdown import code_cell, code_span, table

COLOURS = {"stranded": "red", "unreadable": "yellow", "fine": "green"}
STATUS_WIDTH = 2 + max(map(len, STATUSES))


@dataclass
class Row:
    file: str
    kind: str
    status: Status
    reason: str
    next: str | None
    export: str | None


@dataclass
class ScanReport:
    rows: list[Row]
    no_models: dict[NoModel, list[Path]]
    skipped: dict[tuple[str, str], list[Path]]

    def count(self, status: Status) -> int:
        return sum(row.status == status for row in self.rows)

    def no_model_count(self) -> int:
        return sum(map(len, self.no_models.values()))

    def summary(self) -> str:
        counts = ", ".join(f"{self.count(status):,} {status}" for status in STATUSES)
        return f"{counts}; {counted(self.no_model_count(), 'other file')} with no model"

    def notes(self) -> list[str]:
        """Describes the files that have no row in the report, but may still hold a model."""
        doubtful = [(each.value, self.no_models[each]) for each in NoModel if each.value and each in self.no_models]
        return [
            *(f"no model in {batch.described(paths, 'file', reason)}" for reason, paths in doubtful),
            *(f"skipped {batch.described(paths, *why)}" for why, paths in sorted(self.skipped.items())),
        ]


def rows(findings: dict[Path, Finding]) -> list[Row]:
    """The report's rows, sorted by status with the worst first, and then by path."""
    writer = CommandWriter()
    return [
        Row(
            str(file),
            each.kind,
            each.status,
            each.reason,
            each.command and writer.write(each.command, file, each.keys, each.float_keys),
            writer.write(EXPORT, file, [None], []) if each.has_program else None,
        )
        for file, each in sorted(findings.items(), key=lambda item: (STATUSES.index(item[1].status), item[0]))
    ]


def show(report: ScanReport, as_json: bool) -> None:
    if as_json:
        terminal.show_json({"files": list(map(asdict, report.rows)), "no_models": report.no_model_count()})
    # A table would wrap a long command, which then could not be pasted.
    for row in () if as_json else report.rows:
        label = row.status.ljust(STATUS_WIDTH)
        terminal.say_labelled(label, COLOURS[row.status], f"{row.file} ({row.kind}): {row.reason}")
        for label, command in (("  next:", row.next), ("  or:", row.export)):
            if command:
                terminal.say(f"{label.ljust(STATUS_WIDTH)}{command}")
    for note in report.notes():
        terminal.note(note)
    (terminal.note if as_json else terminal.say)(report.summary())


def write_markdown(report: ScanReport, path: Path) -> None:
    blocks = [f"## qconvert scan: {report.summary()}"]
    if report.rows:
        cells = ([row.status, code_cell(row.file), row.kind, code_cell(row.reason)] for row in report.rows)
        blocks.append(table(("status", "file", "kind", "reason"), cells))
    # The commands go in a code block, since a table's cell would change some of their characters.
    sections = {"Next": [row.next for row in report.rows], "Or export": [row.export for row in report.rows]}
    for title, commands in sections.items():
        if lines := [f"    {printable(command)}" for command in commands if command]:
            blocks += [f"### {title}", "\n".join(lines)]
    write_report(("\n\n".join([*blocks, *map(code_span, report.notes())]) + "\n").encode(), path)
