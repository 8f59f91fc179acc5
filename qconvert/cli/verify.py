from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from qconvert.cli import batch, exports, options, terminal, verify_output
from qconvert.engines import ENGINES
from qconvert.formats import read
from qconvert.verify.report import Report

if TYPE_CHECKING:
    from qconvert.model import Model
    from qconvert.verify.check import ModelCall


@dataclass
class Request:
    """The options that apply to each file."""

    input_path: Path | None
    shapes: list[tuple[tuple[int, ...], str]]
    expect: Path | None
    against: str | None
    max_steps: int
    mean_error: float | None
    worst_error: float | None
    strict: bool
    module: str | None
    method: str
    device: str
    backend: str | None
    engine: str | None
    like_torch: str | None
    architecture: str | None
    key: str | None

    @property
    def has_input(self) -> bool:
        return bool(self.input_path or self.shapes)

    @property
    def other_file(self) -> Path | None:
        return Path(self.against) if self.against is not None and self.against not in ENGINES else None

    @property
    def is_against_export(self) -> bool:
        return self.other_file is not None and exports.is_export(self.other_file)


@click.command()
@options.files
@options.inputs
@options.shape
@click.option("--expect", type=options.PATH, help="The outputs that --input should give, in the same formats.")
@click.option("--against", metavar="OTHER", help="Another model file, an exported file or an engine, to compare with.")
@click.option(
    "--max-steps", type=click.IntRange(0), default=1, show_default=True, help="Allowed error, in quantization steps."
)
@click.option(
    "--mean-error",
    metavar="SHARE",
    callback=options.parse_share,
    help="Allowed mean error, as a share of the range. Default: 4%.",
)
@click.option(
    "--worst-error", metavar="SHARE", callback=options.parse_share, help="The same for any one value. Default: 20%."
)
@click.option("--strict", is_flag=True, help="Fail on hazards too.")
@options.runtime
@click.option("--all", "show_all", is_flag=True, help="List every step, not only the worst.")
@options.as_json
@click.option("--junit", type=options.PATH, help="Also write JUnit XML.")
@click.option("--markdown", type=options.PATH, help="Also write Markdown, for a job summary.")
@click.option("--plot", type=options.PATH, help="Also draw each step's error, as .png or .svg. Needs qconvert[plot].")
@options.jobs
def verify(
    paths: tuple[Path, ...],
    show_all: bool,
    as_json: bool,
    junit: Path | None,
    markdown: Path | None,
    plot: Path | None,
    jobs: int | None,
    **settings: Any,
) -> int:
    """Check each quantized step against onnxruntime, and warn of results that may differ on other machines.

    Without --input or --shape, each layer is checked alone, on seeded inputs.

    \b
    Examples:
      qconvert verify model.safetensors --input images.npz --expect logits.npz
      qconvert verify model.pt --shape 1x3x224x224 --against qnnpack
      qconvert verify model.pt --input images.npz --module backbone --against backbone.onnx
      qconvert verify models/ --strict --junit report.xml
    """
    request = Request(**settings)
    _check_usage(request, plot)
    options.keep_apart({"--junit": junit, "--markdown": markdown, "--plot": plot})
    files = batch.model_files(paths)
    for output in (junit, markdown, plot):
        options.protect(output, *files, request.input_path, request.expect, request.other_file)
    # A folder of models may hold their inputs too.
    tensors = {path.resolve() for path in (request.input_path, request.expect) if path}
    calls = [(file,) for file in files if file in paths or file.resolve() not in tensors]
    if not calls:
        raise click.UsageError("The folder holds no model besides the files of --input and --expect.")
    outcomes = batch.work_on(partial(verify_file, request=request), calls, "Verifying", jobs)
    reports = [outcome.result for outcome in outcomes if outcome.result]
    if as_json:
        batch.show_json(outcomes, paths, lambda outcome: outcome.result.as_json())
    else:
        for report in reports:
            verify_output.show(report, show_all, is_brief=len(outcomes) > 1)
    for report in reports:
        for failure in verify_output.first_failures(report):
            terminal.complain(f"{report.file}: {failure}")
    verify_output.write(outcomes, junit, markdown, plot)
    return batch.finish(outcomes, "passed", sum(not report.passed for report in reports))


def _check_usage(request: Request, plot: Path | None) -> None:
    needs_input = {
        "--model": request.architecture,
        f"--against {request.against}": request.against in ENGINES or request.is_against_export,
    }
    for option, is_given in needs_input.items():
        if is_given and not request.has_input:
            raise click.UsageError(f"{option} needs --input or --shape.")
    if request.expect and not request.input_path:
        raise click.UsageError("--expect needs the --input that gave those outputs.")
    if request.input_path and request.shapes:
        raise click.UsageError("Give either --input or --shape.")
    options.check_plot(plot)


def verify_file(file: Path, request: Request) -> Report:
    from qconvert.cli import opening
    from qconvert.runtime.agreement import DEFAULT_TOLERANCE, Tolerance
    from qconvert.verify import check

    def example_of(model: "Model", engine: str | None, architecture: str | None) -> "ModelCall":
        choices = {"device": request.device, "backend": request.backend, "like_torch": request.like_torch}
        compiled = opening.compiled_model(model, architecture, engine=engine, module=request.module, **choices)
        given = opening.example_call(compiled, request.method, request.input_path, request.shapes)
        return check.ModelCall(compiled, request.method, *given)

    model = read(file, key=request.key)
    example = example_of(model, request.engine, request.architecture) if request.has_input else None
    against: ModelCall | Model | Path | None = request.other_file
    if request.against in ENGINES:
        against = example_of(model, request.against, request.architecture)
    elif request.other_file and not request.is_against_export:
        other = read(request.other_file)
        against = example_of(other, None, None if other.program else request.architecture) if example else other
    tolerance = Tolerance(
        DEFAULT_TOLERANCE.mean if request.mean_error is None else request.mean_error,
        DEFAULT_TOLERANCE.worst if request.worst_error is None else request.worst_error,
    )
    return check.verify(
        model,
        example,
        module=request.module or "",
        expect=request.expect,
        against=against,
        tolerance=tolerance,
        max_steps=request.max_steps,
        strict=request.strict,
        engine=request.engine,
        like_torch=request.like_torch,
        backend=request.backend,
        device=request.device,
    )
