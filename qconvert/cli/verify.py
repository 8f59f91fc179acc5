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
class VerifyOptions(options.ComparisonOptions):
    """The options that apply to each file."""

    input_path: Path | None
    shapes: list[tuple[tuple[int, ...], str]]
    expect: Path | None
    max_steps: int
    mean_error: float | None
    worst_error: float | None
    strict: bool

    @property
    def has_input(self) -> bool:
        return bool(self.input_path or self.shapes)

    @property
    def is_against_export(self) -> bool:
        return self.other_file is not None and exports.is_export(self.other_file)


@click.command()
@options.files
@options.inputs
@options.shape
@click.option("--expect", type=options.PATH, help="The outputs that --input should give, in a file like --input.")
@options.against
@click.option(
    "--max-steps",
    type=click.IntRange(0),
    default=1,
    help="The error allowed in each operator, in steps: units of its output's integers. Default: 1.",
)
@options.error_limits
@click.option("--strict", is_flag=True, help="Also fail where results may differ on other machines.")
@options.runtime
@click.option("--all", "show_all", is_flag=True, help="List every operator, not only the worst.")
@options.as_json
@click.option("--junit", type=options.PATH, help="Also write the report to this file as JUnit XML.")
@options.markdown
@click.option("--plot", type=options.PATH, help="Draw each operator's error: .png or .svg. Needs matplotlib.")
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
    """Check each quantized operator against onnxruntime.

    Also warns of hazards: layers whose results may differ on other machines. Without --input or --shape, each layer
    is checked alone, on random inputs. --mean-error and --worst-error are the limits for --expect and --against.

    \b
    Examples:
      qconvert verify model.safetensors --input images.npz --expect logits.npz
      qconvert verify model.pt --shape 1x3x224x224 --against qnnpack
      qconvert verify model.pt --input images.npz --module backbone --against backbone.onnx
      qconvert verify models/ --strict --junit report.xml
    """
    request = VerifyOptions(**settings)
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


def _check_usage(request: VerifyOptions, plot: Path | None) -> None:
    needs_input = {
        "--model": request.architecture,
        f"--against {request.against}": request.against in ENGINES or request.is_against_export,
    }
    for option, is_given in needs_input.items():
        if is_given and not request.has_input:
            raise click.UsageError(f"{option} needs --input or --shape.")
    if request.expect and not request.input_path:
        raise click.UsageError("--expect needs the --input that gave those outputs.")
    options.check_example(request.input_path, request.shapes)
    options.check_plot(plot)


def verify_file(file: Path, request: VerifyOptions) -> Report:
    from qconvert.cli import opening
    from qconvert.verify import check

    def example_of(model: "Model", engine: str | None, architecture: str | None) -> "ModelCall":
        compiled = opening.compiled_model(model, architecture, engine=engine, **request.for_both_models)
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
    return check.verify(
        model,
        example,
        module=request.module or "",
        expect=request.expect,
        against=against,
        tolerance=opening.tolerance_of(request.mean_error, request.worst_error),
        max_steps=request.max_steps,
        strict=request.strict,
        engine=request.engine,
        like_torch=request.like_torch,
        backend=request.backend,
        device=request.device,
    )
