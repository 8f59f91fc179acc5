"""One job on many files: a process pool, a progress bar, and one summary. A bad file does not stop the rest."""

import os
import signal
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import click

from qconvert.cli import terminal
from qconvert.errors import BadFile, QconvertError, about

MODEL_SUFFIXES = (".pt", ".pth", ".ptl", ".jit", ".bin", ".ckpt", ".pth.tar", ".torchscript", ".safetensors")
Result = TypeVar("Result")


@dataclass
class Outcome(Generic[Result]):
    file: Path
    result: Result | None = None
    error: QconvertError | None = None


def is_batch(paths: Sequence[Path]) -> bool:
    """The form of a command's output follows its arguments, not how many files a folder happens to hold."""
    return len(paths) > 1 or paths[0].is_dir()


def model_files(paths: Sequence[Path]) -> dict[Path, Path]:
    """Each file to work on, with its path within the folder that was given, or its bare name."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.is_dir():
            found[path] = Path(path.name)
            continue
        inside = {file: file.relative_to(path) for file in sorted(path.rglob("*")) if _is_model_file(file, path)}
        if not inside:
            with about(file=path):
                raise BadFile("the folder holds no model", f"Models are named *{', *'.join(MODEL_SUFFIXES)}.")
        found |= inside
    return found


def destinations(paths: Sequence[Path], output: Path, suffix: str | None = None) -> dict[Path, Path]:
    """Where each file's result goes: to `output` itself, or into it if it is a folder or there are several."""
    if not is_batch(paths) and not output.is_dir():
        return {paths[0]: output}
    places = {
        file: output / (name.with_suffix(suffix) if suffix else name) for file, name in model_files(paths).items()
    }
    place, count = Counter(places.values()).most_common(1)[0]
    if count > 1:
        raise click.UsageError(f"{count} files would be written to {place}. Give their common folder, or rename one.")
    try:
        for place in places.values():
            place.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise click.UsageError(f"{output} cannot be made a folder ({error.strerror}).") from error
    return places


def work_on(
    job: Callable[..., Result], calls: Sequence[tuple[Any, ...]], label: str, processes: int | None = None
) -> list[Outcome[Result]]:
    """Call `job` with each tuple, whose first item is the file. Errors are printed, and kept in the outcomes."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    processes = min(processes or cores, len(calls))
    outcomes: dict[int, Outcome[Result]] = {}
    with terminal.progress(label, len(calls) if len(calls) > 1 else None) as advance:
        if processes == 1:
            for index, call in enumerate(calls):
                outcomes[index] = _attempt(job, call)
                advance()
        else:
            threads = max(1, cores // processes)
            _on_pool(job, dict(enumerate(calls)), processes, threads, outcomes, advance)
            # A worker that dies takes the whole pool with it. Alone, each file shows whether it was to blame.
            for index in sorted(set(range(len(calls))) - outcomes.keys()):
                _on_pool(job, {index: calls[index]}, 1, threads, outcomes, advance)
                outcomes.setdefault(index, _died(calls[index][0]))
    ordered = [outcomes[index] for index in range(len(calls))]
    for outcome in ordered:
        if outcome.error:
            terminal.complain(str(outcome.error))
    return ordered


def finish(outcomes: Sequence[Outcome[Any]], verb: str, failed_checks: int = 0) -> int:
    """Print the summary of several files, and return the exit status."""
    errors = [outcome.error for outcome in outcomes if outcome.error]
    if len(outcomes) > 1:
        done = len(outcomes) - len(errors) - failed_checks
        rest = "".join(
            f", {count} {what}" for count, what in ((failed_checks, "failed"), (len(errors), "refused")) if count
        )
        terminal.note(f"{done} of {len(outcomes)} files {verb}{rest}")
    return max([int(failed_checks > 0), *(error.exit_status for error in errors)])


def error_as_json(outcome: Outcome[Any]) -> dict[str, Any]:
    return {"file": str(outcome.file), "error": str(outcome.error)}


def _attempt(job: Callable[..., Result], call: tuple[Any, ...]) -> Outcome[Result]:
    try:
        with about(file=call[0]):
            return Outcome(call[0], job(*call))
    except QconvertError as error:
        return Outcome(call[0], error=error)


def _on_pool(
    job: Callable[..., Result],
    calls: dict[int, tuple[Any, ...]],
    processes: int,
    threads: int,
    outcomes: dict[int, Outcome[Result]],
    advance: Callable[[], None],
) -> None:
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
    from multiprocessing import get_context

    # Not fork: torch's thread pool does not survive it.
    pool = ProcessPoolExecutor(processes, get_context("spawn"), _start_worker, (threads,))
    try:
        futures = {pool.submit(_attempt_in_worker, job, call): index for index, call in calls.items()}
        for future in as_completed(futures):
            if not isinstance(future.exception(), BrokenExecutor):
                outcomes[futures[future]] = future.result()
                advance()
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(threads: int) -> None:
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    warnings.showwarning = terminal.show_warning
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # an idle worker has nothing to remove, and no traceback to show


def _attempt_in_worker(job: Callable[..., Result], call: tuple[Any, ...]) -> Outcome[Result]:
    """A worker that is told to stop first unwinds, which removes its half-written output."""
    try:
        _on_stop(_unwind)
        return _attempt(job, call)
    except KeyboardInterrupt:
        os._exit(1)  # the pool would catch an exception, and hand it the next file
    finally:
        _on_stop(signal.SIG_DFL)


def _unwind(*_: Any) -> None:
    # After Ctrl-C, the first worker to end makes the pool terminate the others, while they are cleaning up.
    _on_stop(lambda *_: None)
    raise KeyboardInterrupt


def _on_stop(handler: Callable[..., None] | signal.Handlers) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _died(file: Path) -> Outcome[Any]:
    error = QconvertError("the process that worked on it died", "It may have run out of memory; try the file alone.")
    error.file = str(file)
    return Outcome(file, error=error)


def _is_model_file(file: Path, folder: Path) -> bool:
    is_hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
    return file.name.lower().endswith(MODEL_SUFFIXES) and not is_hidden and not file.is_dir()
