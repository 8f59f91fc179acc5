import filecmp
import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from qconvert.cli import batch, options, terminal
from qconvert.cli.destinations import Destination, destinations
from qconvert.formats.containers.files import is_same_file
from qconvert.formats.containers.states import USUAL_CONVOLUTION_VERSION
from qconvert.messages import counted

if TYPE_CHECKING:
    from qconvert.migrate import MigrationReport

conv_version_option = click.option(
    "--conv-version",
    type=click.IntRange(1, 3),
    metavar="1|2|3",
    default=USUAL_CONVOLUTION_VERSION,
    help="The version of torch's format for packed convolution weights. Default: 2, which torch itself writes.",
)


@click.command()
@options.files
@options.output("The migrated file, or a folder for several. It may be FILE itself.", required=False)
@click.option("--check", is_flag=True, help="Write nothing, and exit with 1 if any file needs migrating.")
@conv_version_option
@options.as_json
@options.jobs
def migrate(
    paths: tuple[Path, ...], output: Path | None, check: bool, conv_version: int, as_json: bool, jobs: int | None
) -> int:
    """Update an old file to the current version of its format.

    The result is the same kind of file, which torch loads without qconvert.

    \b
    Examples:
      qconvert migrate old.pt -o new.pt
      qconvert migrate models/ --check
    """
    if check == (output is not None):
        raise click.UsageError("Give either -o to write the result, or --check to write nothing.")
    places = destinations(paths, output) if output else dict.fromkeys(batch.model_files(paths))
    job = partial(migrate_file, conv_version=conv_version)
    outcomes = batch.work_on(job, list(places.items()), "Checking" if check else "Migrating", jobs)
    outputs = {file: destination.path for file, destination in places.items() if destination}
    if as_json:
        batch.show_json(outcomes, paths, lambda each: _as_json(each.file, outputs.get(each.file), each.result))
    else:
        for file, report in ((each.file, each.result) for each in outcomes if each.result):
            terminal.say(_headline(file, outputs.get(file), report))
            show_report(report, with_losses=not check or report.is_stale)
    stale = sum(outcome.result.is_stale for outcome in outcomes if outcome.result and check)
    return batch.finish(outcomes, "up to date" if check else "migrated", stale)


def migrate_file(file: Path, destination: Destination | None, conv_version: int) -> "MigrationReport":
    from qconvert.migrate import migrate

    if destination is None or is_same_file(file, destination.path):
        return migrate(file, destination.path if destination else None, conv_version)
    destination.check()
    if not (destination.is_in_folder and destination.path.is_file()):
        return migrate(file, destination.path, conv_version)
    # The user did not name this file, and nothing in it says where it came from. It may be another model.
    with tempfile.TemporaryDirectory() as folder:
        report = migrate(file, draft := Path(folder, destination.path.name), conv_version)
        if not filecmp.cmp(draft, destination.path, shallow=False):
            raise destination.holds_something_else()
    return report


def show_report(report: "MigrationReport", with_losses: bool = True) -> None:
    for rule, count in (+report.changes).items():
        terminal.say(f"{count:6,}  {rule}")
    for what in report.not_kept if with_losses else ():
        terminal.say(f"  not kept: {what}")
    for note in report.notes:
        terminal.say(f"  note: {note}")
    is_chosen = click.get_current_context().get_parameter_source("conv_version") is not ParameterSource.DEFAULT
    if is_chosen and not report.convolution_states:
        terminal.say("  --conv-version changed nothing: the file holds no packed convolution object")


def _as_json(file: Path, output: Path | None, report: "MigrationReport") -> dict[str, Any]:
    described = {name: value for name, value in vars(report).items() if name != "lost"}
    return {"file": str(file), "output": output and str(output), "stale": report.is_stale} | described


def _headline(file: Path, output: Path | None, report: "MigrationReport") -> str:
    if output is None:
        return f"{file}: {'stale' if report.is_stale else 'up to date'}"
    replaced = counted(report.changes.total(), "old form")
    return f"{file} -> {output}: {f'{replaced} replaced' if report.is_stale else 'nothing was stale'}"
