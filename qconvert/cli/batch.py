"""Runs one job on many files, with a progress bar and a summary. A bad file does not stop the others."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import click

from qconvert.cli import terminal
from qconvert.cli.failures import InternalError, as_qconvert_error
from qconvert.errors import BadFile, CheckFailed, QconvertError, about
from qconvert.formats.containers.files import CONFIG
from qconvert.formats.containers.shard_index import is_index, model_file, whole_models
from qconvert.formats.pt2.model import holds_model
from qconvert.formats.suffixes import PYTORCH_SUFFIXES
from qconvert.messages import counted, listed

MAX_NAMES_SHOWN = 3
TRAINING_FILE = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?|adapter_model)\.(bin|pth?|safetensors)"
)
Result = TypeVar("Result")


@dataclass
class Outcome(Generic[Result]):
    file: Path
    result: Result | None = None
    error: QconvertError | None = None


def has_pytorch_suffix(path: Path) -> bool:
    """A .pt2 counts as a PyTorch model unless `export` wrote it."""
    name = path.name.lower()
    return name.endswith(PYTORCH_SUFFIXES) or is_index(path) or (name.endswith(".pt2") and holds_model(path))


def is_batch(paths: Sequence[Path]) -> bool:
    """Whether to print a list of results. A folder always counts as a batch, even if it holds a single file."""
    return len(paths) > 1 or os.path.isdir(paths[0])


def as_one_model(paths: Sequence[Path]) -> tuple[Path, ...]:
    """Where the output is one file, a lone folder stands for the weights that transformers would take from it."""
    return (model_file(paths[0]),) if len(paths) == 1 else tuple(paths)


def model_files(paths: Sequence[Path], expected: tuple[str, ...] = ()) -> dict[Path, Path]:
    """Map each model file to its path relative to the folder argument, or to its name if it was given directly.

    Other files are reported as skipped, unless they have one of the `expected` suffixes.
    """
    found: dict[Path, Path] = {}
    for path in whole_models(paths):
        if not os.path.isdir(path):
            found[path] = Path(path.name)
            continue
        # A link to a shard leads to an index elsewhere.
        inside = {x: x.relative_to(path) if _is_within(x, path) else Path(x.name) for x in _search(path, expected)}
        if not inside:
            with about(file=path):
                raise BadFile("the folder holds no model", f"Models are named *{', *'.join(PYTORCH_SUFFIXES)}.")
        found |= inside
    return found


def note_skipped(paths: Sequence[Path], noun: str, reason: str) -> None:
    if paths:
        terminal.note(f"skipped {described(paths, noun, reason)}")


def described(paths: Sequence[Path], noun: str, reason: str) -> str:
    return f"{counted(len(paths), noun)} {reason}: {listed(sorted(paths), MAX_NAMES_SHOWN)}"


def work_on(
    job: Callable[..., Result], calls: Sequence[tuple[Any, ...]], label: str, processes: int | None = None
) -> list[Outcome[Result]]:
    """Call `job` with each tuple, whose first item is the file. Errors are printed, and kept in the outcomes."""
    from qconvert.cli.workers import run_tasks

    with terminal.progress(label, len(calls) if len(calls) > 1 else None) as advance:
        finished = run_tasks([partial(_attempt, job, call) for call in calls], processes, advance)
    outcomes = [finished.get(index) or _died(call[0]) for index, call in enumerate(calls)]
    for outcome in outcomes:
        if outcome.error:
            terminal.complain(str(outcome.error))
    return outcomes


def finish(outcomes: Sequence[Outcome[Any]], verb: str, failed_checks: int = 0) -> int:
    """Print the summary of several files, and return the exit status."""
    errors = [outcome.error for outcome in outcomes if outcome.error]
    if len(outcomes) > 1:
        bugs = sum(isinstance(error, InternalError) for error in errors)
        failed = sum(isinstance(error, CheckFailed) for error in errors)
        refused = len(errors) - bugs - failed
        counts = {"failed": failed_checks + failed, "refused": refused, "with an internal error": bugs}
        rest = "".join(f", {count} {what}" for what, count in counts.items() if count)
        terminal.note(f"{len(outcomes) - sum(counts.values())} of {len(outcomes)} files {verb}{rest}")
    return max([int(failed_checks > 0), *(error.exit_status for error in errors)])


def show_lines(outcomes: Sequence[Outcome[list[str]]]) -> None:
    for outcome in outcomes:
        for line in outcome.result or ():
            terminal.say(line)


def show_json(outcomes: Sequence[Outcome[Result]], paths: Sequence[Path], as_json: Callable[[Any], Any]) -> None:
    """Print a list for a batch. For a single file print its result alone, or nothing if it failed."""
    results = [
        as_json(each) if each.result else {"file": str(each.file), "error": str(each.error)} for each in outcomes
    ]
    if is_batch(paths):
        terminal.show_json(results)
    elif outcomes[0].result:
        terminal.show_json(results[0])


def _is_within(file: Path, folder: Path) -> bool:
    return file.is_relative_to(folder) and ".." not in file.relative_to(folder).parts


def _attempt(job: Callable[..., Result], call: tuple[Any, ...]) -> Outcome[Result]:
    try:
        return Outcome(call[0], job(*call))
    except click.ClickException:
        raise  # a usage error applies to every file, so stop
    except Exception as error:
        return _failed(call[0], as_qconvert_error(error))


def _died(file: Path) -> Outcome[Any]:
    remedy = "It may have run out of memory; try the file alone."
    return _failed(file, QconvertError("the process that worked on it died", remedy))


def _failed(file: Path, error: QconvertError) -> Outcome[Any]:
    """Copies the error, since its traceback would keep the model in memory, and its class may not unpickle."""
    kind = next(kind for kind in type(error).__mro__ if kind is InternalError or kind.__module__ == BadFile.__module__)
    plain = kind(error.cause, error.remedy, layer=error.layer)
    plain.file = error.file or str(file)
    return Outcome(file, error=plain)


def _search(folder: Path, expected: tuple[str, ...]) -> list[Path]:
    """Find the model files under a folder, and report what was skipped on stderr."""
    from qconvert.scan.walk import list_files

    found, models = list_files([folder]), []
    skipped = found.skipped
    skipped["folder", "that cannot be read"] += found.unreadable_folders
    for path in found.files:
        if path.name.startswith("."):
            skipped["file", "with a hidden name"].append(path)
        elif TRAINING_FILE.fullmatch(path.name) and os.path.exists(path.with_name(CONFIG)):
            skipped["file", "from training a Hugging Face model"].append(path)
        elif has_pytorch_suffix(path):
            models.append(path)
        elif not path.name.endswith(expected):
            skipped["file", "without a model's suffix"].append(path)
    for (noun, reason), paths in sorted(skipped.items()):
        note_skipped(paths, noun, reason)
    return models
