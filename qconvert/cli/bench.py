import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from qconvert.cli import options, terminal
from qconvert.errors import about
from qconvert.formats import read
from qconvert.messages import counted

if TYPE_CHECKING:
    from qconvert.bench import LayerTime, Timing
    from qconvert.bench.requests import Request
    from qconvert.export.file_calls import FileCall

SLOWEST_LAYERS = 30


@dataclass(frozen=True, kw_only=True)
class BenchOptions(options.SharedOptions):
    only: tuple[str, ...]
    seconds: float
    with_layers: bool


@dataclass
class Race:
    timings: list["Timing"]  # each one's outputs are compared with those of the first
    baseline: str
    setting: str  # names the engine and backend, or the runtime, of the first timing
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
def bench(file: Path, against: tuple[Path, ...], threads: int | None, as_json: bool, **values: Any) -> None:
    """Time a model in qconvert, torch, onnxruntime and OpenVINO.

    Each of qconvert's backends is timed. If FILE is a file that `export` wrote, it is timed in its own runtime.

    \b
    Examples:
      qconvert bench old.pt --layers
      qconvert bench text.pt --shape 1x5..200:int64
      qconvert bench old.pt --shape 1x3x224x224 --only torch-qnnpack --against model.pte
      qconvert bench model.tflite --shape 1x3x224x224
    """
    import torch

    from qconvert.bench.requests import changing_axes

    chosen = BenchOptions(**values)
    torch.set_num_threads(threads or torch.get_num_threads())
    for path in against:
        if not options.is_export(path):
            raise click.UsageError(f"--against takes a file that `qconvert export` wrote, and not {path}.")
    if options.is_export(file):
        options.refuse_model_options(file)
        found = _race_exports([file, *against], options.with_declared_shapes(chosen, file))
    else:
        found = _race_model(file, against, chosen)
    has_changing_shapes = bool(changing_axes(chosen.shapes))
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


def _race_model(file: Path, against: Sequence[Path], chosen: BenchOptions) -> Race:
    from qconvert.backends import BACKENDS, available_backends
    from qconvert.backends.native.programs import peak_rate
    from qconvert.bench import Job, baselines, race, time_layers
    from qconvert.bench.requests import changing_axes, largest
    from qconvert.cli import opening
    from qconvert.export.example import flat_inputs
    from qconvert.export.file_calls import call_in_order
    from qconvert.runtime import CompiledModel

    def reopen(backend: str | None) -> CompiledModel:
        return opening.open_model(file, replace(chosen, backend=backend))

    opened = opening.open_with_input(file, replace(chosen, shapes=largest(chosen.shapes)))
    compiled, method, only = opened.compiled, chosen.method, chosen.only
    with about(file=file), terminal.progress("Timing"), tempfile.TemporaryDirectory() as folder:
        example, bind = opened.inputs(), opening.binder(compiled, method)
        job = Job(partial(read, file, key=chosen.key), reopen, method, bind, example, changing_axes(chosen.shapes))
        makers = baselines(job, compiled, Path(folder))
        if unknown := set(only) - makers.keys():
            raise click.UsageError(f"--only takes {', '.join(makers)}, and not {min(unknown)}.")
        makers = {name: make for name, make in makers.items() if not only or name in (compiled.backend.name, *only)}

        def inputs(request: "Request") -> list[Any]:
            return flat_inputs(compiled, method, *bind(request))

        files = _contenders((call_in_order(path, inputs(example)) for path in against), inputs)
        peers = makers.keys() - BACKENDS.keys()
        timings, baseline = race({**makers, **files}, peers, compiled.device, chosen.seconds, _timed(chosen, example))
        peak = peak_rate() if chosen.with_layers and "native" in available_backends(compiled.device) else None
        layers = time_layers(job, compiled, peak) if chosen.with_layers else []
    setting = opening.describe_setting(compiled)
    return Race(timings, baseline, setting, compiled.engine.name, str(compiled.device), layers, peak)


def _race_exports(paths: list[Path], chosen: BenchOptions) -> Race:
    import torch

    from qconvert.bench import race
    from qconvert.bench.requests import largest
    from qconvert.export.file_calls import call_in_order, call_with

    with terminal.progress("Timing"):
        example = replace(chosen, shapes=largest(chosen.shapes)).given_inputs()
        first = call_with(paths[0], example)

        def inputs(request: "Request") -> list[Any]:
            return first.without_state(call_with(first.path, request, first.file).inputs)

        others = [call_in_order(path, inputs(example)) for path in paths[1:]]
        files = _contenders([first, *others], inputs)
        timings, baseline = race(files, set(), torch.device("cpu"), chosen.seconds, _timed(chosen, example))
    return Race(timings, baseline, f"runtime {first.file.runtime}")


def _timed(chosen: BenchOptions, example: "Request") -> Any:
    """The input to time: the example, or a stream of inputs of changing sizes."""
    from qconvert.bench.requests import changing_axes, drawn_requests

    return drawn_requests(chosen.shapes) if changing_axes(chosen.shapes) else example


def _contenders(calls: Iterable["FileCall"], inputs: Callable[["Request"], list[Any]]) -> dict[str, Callable[[], Any]]:
    """Each file is run once first. The user asked for it, so its failure is an error and not a skipped row."""
    from qconvert.bench import in_own_runtime

    makers: dict[str, Callable[[], Any]] = {}
    for call in calls:
        call.outputs()
        makers[str(call.path)] = partial(in_own_runtime, call, inputs)
    return makers


def _show_layers(layers: list["LayerTime"], peak: float | None) -> None:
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
