from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from qconvert.cli import options, terminal
from qconvert.cli.failures import InternalError, as_qconvert_error
from qconvert.errors import CheckFailed, QconvertError

if TYPE_CHECKING:
    from qconvert.scan.findings import Finding, NoModel

FILES_PER_TASK = 100  # a smaller task would take less time than starting a worker


@click.command()
@click.argument("paths", metavar="PATH...", type=options.PATH, nargs=-1, required=True)
@click.option("--check", is_flag=True, help="Exit with 1 if any file is stranded.")
@options.as_json
@options.markdown
@options.jobs
def scan(paths: tuple[Path, ...], check: bool, as_json: bool, markdown: Path | None, jobs: int | None) -> int:
    """Find the models that the newest torch no longer loads.

    Searches files and folders for models, by their content, and gives the command that rescues each. A model is
    "stranded" if torch 2.16 cannot load it by a public call with safe defaults, or if it is a file from `pack` that
    qconvert cannot run. Nothing in a file is executed.

    The exit status is 3 if a file is unreadable: damaged, cut off, or without a file that it needs beside it.

    \b
    Examples:
      qconvert scan models/
      qconvert scan . --check --markdown summary.md
    """
    from qconvert.cli import scan_output
    from qconvert.scan.findings import Finding
    from qconvert.scan.walk import list_files

    listing = list_files(paths)
    found = _examine_all(listing.files, jobs)
    findings = {file: each for file, each in found.items() if isinstance(each, Finding)} | listing.unreadable_folders
    options.protect(markdown, *findings, *paths)
    no_models: dict[NoModel, list[Path]] = defaultdict(list)
    for file, each in found.items():
        if isinstance(each, QconvertError):
            terminal.complain(str(each))
        elif not isinstance(each, Finding):
            no_models[each].append(file)
    report = scan_output.ScanReport(scan_output.rows(findings), no_models, listing.skipped)
    scan_output.show(report, as_json)
    if markdown:
        scan_output.write_markdown(report, markdown)
    errors = [each for each in found.values() if isinstance(each, QconvertError)]
    if check and report.count("stranded") and not any(isinstance(error, InternalError) for error in errors):
        return CheckFailed.exit_status
    return max([QconvertError.exit_status if report.count("unreadable") else 0, *(each.exit_status for each in errors)])


def _examine_all(files: Sequence[Path], jobs: int | None) -> "dict[Path, Finding | NoModel | QconvertError]":
    from qconvert.cli.workers import run_tasks

    parts = [files[start : start + FILES_PER_TASK] for start in range(0, len(files), FILES_PER_TASK)]
    with terminal.progress("Scanning", len(parts) if len(parts) > 1 else None) as advance:
        done = run_tasks([partial(_examine_some, part) for part in parts], jobs, advance)
    if lost := [part for index, part in enumerate(parts) if index not in done]:
        raise QconvertError(f"the process died that scanned the files from {lost[0][0]} on", "Try again with --jobs 1.")
    return {file: each for index in sorted(done) for file, each in done[index].items()}


def _examine_some(files: Sequence[Path]) -> "dict[Path, Finding | NoModel | QconvertError]":
    from qconvert.scan import examine

    found: dict[Path, Finding | NoModel | QconvertError] = {}
    for file in files:
        try:
            found[file] = examine(file)
        except Exception as error:  # a bug, which must not stop the other files
            found[file] = failure = as_qconvert_error(error)
            failure.file = str(file)
    return found
