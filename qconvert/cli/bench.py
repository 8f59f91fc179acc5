import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from qconvert.cli import exports, options, terminal
from qconvert.errors import about
from qconvert.formats import read
from qconvert.messages import counted

if TYPE_CHECKING:
    from qconvert.bench import LayerTime, Timing
    from qconvert.bench.requests import Request, Shapes
    from qconvert.export.runtimes.calls import FileCall

SLOWEST_LAYERS = 30


@dataclass
class Race:
    timings: list["Timing"]  # each one's outputs are compared with those of the first
    baseline: str
    setting: str  # what ran the first, in words
    engine: str | None = None
    device: str = "cpu"
    layers: list["LayerTime"] = field(default_factory=list)
    peak: float | None = None


@click.command()
@options.file
@options.inputs
@options.changing_shape
@click.option(
    "--only",
    metavar="NAME",
    multiple=True,
    help="Time the default backend and only these: exact, legacy, torch-x86, onnxruntime, openvino and so on.",
)
@click.option(
    "--against",
    metavar="EXPORT",
    type=options.PATH,
    multiple=True,
    help="Also time this exported file, in its own runtime. May be repeated.",
)
@click.option("--seconds", type=click.FloatRange(0), default=5.0, show_default=True, help="How long to measure.")
@click.option("--threads", type=click.IntRange(1), help="How many threads to run on. Default: one per core.")
@click.option(
    "--layers", "with_layers", is_flag=True, help="Also time each layer, and compare with the CPU's int8 peak."
)
@options.runtime
@options.as_json
def bench(file: Path, against: tuple[Path, ...], threads: int | None, as_json: bool, **settings: Any) -> None:
    """Time a model in qconvert, torch, onnxruntime and OpenVINO.

    Each of qconvert's backends is timed. If FILE is a file that `export` wrote, it is timed in its own runtime.

    \b
    Examples:
      qconvert bench old.pt --shape 1x3x224x224 --layers
      qconvert bench text.pt --shape 1x5..200:int64
      qconvert bench old.pt --shape 1x3x224x224 --only torch-qnnpack --against model.pte
      qconvert bench model.tflite --shape 1x3x224x224
    """
    import torch

    from qconvert.bench.requests import changing_axes

    torch.set_num_threads(threads or torch.get_num_threads())
    for path in against:
        if not exports.is_export(path):
            raise click.UsageError(f"--against takes a file that `qconvert export` wrote, and not {path}.")
    if exports.is_export(file):
        exports.refuse_model_options(file)
        found = _race_exports([file, *against], **settings)
    else:
        found = _race_model(file, against, **settings)
    has_changing_shapes = bool(changing_axes(settings["shapes"]))
    if as_json:
        setting = {"engine": found.engine, "device": found.device, "threads": torch.get_num_threads()}
        times = {"timings": list(map(asdict, found.timings)), "layers": list(map(asdict, found.layers))}
        figures = {"int8_peak": found.peak, "baseline": found.baseline, "changing_shapes": has_changing_shapes, **times}
        terminal.show_json({"file": str(file), "torch": torch.__version__, **setting, **figures})
        return
    terminal.note(f"{found.setting}, {counted(torch.get_num_threads(), 'thread')}")
    _show_timings(found, has_changing_shapes)
    for each in found.timings:
        if each.skipped:
            terminal.say(f"{each.name} was not run: {each.skipped}")
    if found.layers:
        _show_layers(found.layers, found.peak)


def _show_timings(found: Race, has_changing_shapes: bool) -> None:
    first, ratio = found.timings[0], f"Ratio to {found.baseline}"
    columns = {"Median ms": "{0.milliseconds:.3f}", ratio: "{0.ratio:.2f}"}
    if has_changing_shapes:
        columns = {
            f"Total ms of {first.calls} calls": "{0.total_milliseconds:.1f}",
            ratio: "{0.ratio:.2f}",
            "p99 ms": "{0.p99_milliseconds:.3f}",
            "Ratio of p99": "{0.p99_ratio:.2f}",
        }
    rows = [
        (each.name, *(cell.format(each) for cell in columns.values()), _share(each.worst_error))
        for each in found.timings
        if not each.skipped
    ]
    terminal.show_table(["Runs on", *columns, f"Worst difference from {first.name}"], rows)


def _race_model(
    file: Path,
    against: Sequence[Path],
    input_path: Path | None,
    shapes: "Shapes",
    only: tuple[str, ...],
    seconds: float,
    with_layers: bool,
    method: str,
    backend: str | None,
    **choices: Any,
) -> Race:
    from qconvert.bench import Job, baselines, race, time_layers
    from qconvert.bench.requests import changing_axes
    from qconvert.cli import opening
    from qconvert.export.runtimes.calls import call_in_order, flat_inputs
    from qconvert.native import peak_rate
    from qconvert.runtime.backends import BACKENDS, available_backends

    compiled = opening.open_model(file, backend=backend, **choices)
    with about(file=file), terminal.progress("Timing"), tempfile.TemporaryDirectory() as folder:
        (example, requests), bind = _requests(input_path, shapes), opening.binder(compiled, method)
        reader, reopen = partial(read, file, key=choices["key"]), partial(opening.open_model, file, **choices)
        job = Job(reader, lambda name: reopen(backend=name), method, bind, example, changing_axes(shapes))
        makers = baselines(job, compiled, Path(folder))
        if unknown := set(only) - makers.keys():
            raise click.UsageError(f"--only takes {', '.join(makers)}, and not {min(unknown)}.")
        makers = {name: make for name, make in makers.items() if not only or name in (compiled.backend.name, *only)}

        def inputs(request: "Request") -> list[Any]:
            return flat_inputs(compiled, method, *bind(request))

        files = _contenders((call_in_order(path, inputs(example)) for path in against), inputs)
        peers = makers.keys() - BACKENDS.keys()
        timings, baseline = race({**makers, **files}, peers, compiled.device, seconds, requests)
        peak = peak_rate() if with_layers and "native" in available_backends(compiled.device) else None
        layers = time_layers(job, compiled, peak) if with_layers else []
    return Race(timings, baseline, opening.choices(compiled), compiled.engine.name, str(compiled.device), layers, peak)


def _race_exports(paths: list[Path], input_path: Path | None, shapes: "Shapes", seconds: float, **_: Any) -> Race:
    import torch

    from qconvert.bench import race
    from qconvert.export.runtimes.calls import call_in_order, call_with

    with terminal.progress("Timing"):
        example, requests = _requests(input_path, shapes)
        first = call_with(paths[0], example)

        def inputs(request: "Request") -> list[Any]:
            return first.without_state(call_with(first.path, request, first.file).inputs)

        others = [call_in_order(path, inputs(example)) for path in paths[1:]]
        timings, baseline = race(_contenders([first, *others], inputs), set(), torch.device("cpu"), seconds, requests)
    return Race(timings, baseline, f"runtime {first.file.runtime}")


def _requests(input_path: Path | None, shapes: "Shapes") -> tuple["Request", Any]:
    """An example, and what `race` is to time."""
    from qconvert.bench.requests import changing_axes, drawn_requests, largest
    from qconvert.cli.opening import example_values

    example = example_values(input_path, largest(shapes))
    return example, drawn_requests(shapes) if changing_axes(shapes) else example


def _contenders(calls: Iterable["FileCall"], inputs: Callable[["Request"], list[Any]]) -> dict[str, Callable[[], Any]]:
    """Each file is run once first. The user asked for it, so its failure is an error and not a skipped row."""
    from qconvert.bench import in_own_runtime

    makers: dict[str, Callable[[], Any]] = {}
    for call in calls:
        call.outputs()
        makers[str(call.path)] = partial(in_own_runtime, call, inputs)
    return makers


def _show_layers(layers: list[Any], peak: float | None) -> None:
    total = sum(each.milliseconds for each in layers)
    rows = [
        (
            each.layer or "(top)",
            each.operator,
            f"{each.milliseconds:.3f}",
            _share(each.milliseconds / total),
            _share(each.share_of_peak) if each.share_of_peak else "",
        )
        for each in layers[:SLOWEST_LAYERS]
    ]
    terminal.say("")
    terminal.show_table(["Layer", "Operator", "ms", "Share", "Of int8 peak"], rows)
    if peak:
        terminal.say(f"The measured int8 peak is {peak / 1e9:,.0f} billion multiply-adds a second.")


def _share(share: float | None) -> str:
    return "not comparable" if share is None else f"{share:.1%}"
