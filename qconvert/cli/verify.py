from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from qconvert.cli import batch, options, terminal
from qconvert.cli.destinations import write_report
from qconvert.engines import ENGINES
from qconvert.errors import QconvertError
from qconvert.formats import read
from qconvert.messages import counted
from qconvert.model import Model
from qconvert.verify.report import Report
from qconvert.verify.reports import HEADINGS, Results, row, shown_checks

COLOURS = {"passed": "green", "failed": "bold red", "unchecked": "yellow"}
MAX_LINES = 5  # the most failures that are shown, and the most hazards of one kind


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
    expect: Path | None,
    max_steps: int,
    strict: bool,
    show_all: bool,
    as_json: bool,
    junit: Path | None,
    markdown: Path | None,
    plot: Path | None,
    jobs: int | None,
    **values: Any,
) -> int:
    """Check each quantized operator against onnxruntime.

    Also warns of hazards: layers whose results may differ on other machines. Without --input or --shape, each layer
    is checked alone, on random inputs, and the model on an input that its file shows. --mean-error and --worst-error
    are the limits for --expect and --against.

    \b
    Examples:
      qconvert verify model.safetensors --input images.npz --expect logits.npz
      qconvert verify model.pt --shape 1x3x224x224 --against qnnpack
      qconvert verify model.pt --input images.npz --module backbone --against backbone.onnx
      qconvert verify models/ --strict --junit report.xml
    """
    shared = options.SharedOptions(**values)
    if expect and not shared.input_path:
        raise click.UsageError("--expect needs the --input that gave those outputs.")
    options.check_plot(plot)
    options.keep_apart({"--junit": junit, "--markdown": markdown, "--plot": plot})
    files = batch.model_files(paths)
    for output in (junit, markdown, plot):
        options.protect(output, *files, shared.input_path, expect, shared.other_file)
    # A folder of models may hold their inputs too.
    tensors = {path.resolve() for path in (shared.input_path, expect) if path}
    calls = [(file,) for file in files if file in paths or file.resolve() not in tensors]
    if not calls:
        raise click.UsageError("The folder holds no model besides the files of --input and --expect.")
    job = partial(verify_file, shared=shared, expect=expect, max_steps=max_steps, strict=strict)
    outcomes = batch.work_on(job, calls, "Verifying", jobs)
    reports = [outcome.result for outcome in outcomes if outcome.result]
    if as_json:
        batch.show_json(outcomes, paths, lambda outcome: outcome.result.as_json())
    else:
        for report in reports:
            _show(report, show_all, is_brief=len(outcomes) > 1)
    for report in reports:
        for failure in _first_failures(report):
            terminal.complain(f"{report.file}: {failure}")
    results: Results = {str(each.file): found for each in outcomes if (found := each.result or each.error)}
    _write_reports(results, junit, markdown, plot)
    return batch.finish(outcomes, "passed", sum(not report.passed for report in reports))


def _check_without_input(file: Path, shared: options.SharedOptions) -> None:
    needs_input = {
        "--model": shared.architecture,
        f"--against {shared.against}": shared.against in ENGINES
        or (shared.other_file and options.is_export(shared.other_file)),
    }
    for option, is_given in needs_input.items():
        if is_given:
            raise click.UsageError(f"{option} needs --input or --shape, since {file} does not show what it takes.")


def verify_file(file: Path, shared: options.SharedOptions, **checks: Any) -> Report:
    from qconvert.agreement import Tolerance
    from qconvert.cli import opening
    from qconvert.frontends.own_example import ExampleSearch
    from qconvert.runtime import CompiledModel
    from qconvert.verify.check import ModelCall, verify

    model = read(file, key=shared.key)
    other_model = shared.other_file if shared.other_file and not options.is_export(shared.other_file) else None
    # Without an input, two model files are compared by their weights.
    is_called = shared.has_input or shared.architecture or (model.program and not other_model)
    compiled, own = opening.compiled_model(model, shared) if is_called else None, None
    if compiled and not (shared.has_input or other_model):
        if shared.method != "forward":
            compiled.parameters(shared.method)  # raises for a misspelt method, which would otherwise pass unchecked
        with suppress(QconvertError):  # its layers can still be checked alone
            own = ExampleSearch(model, compiled, shared.method).find()

    def call_of(compiled: CompiledModel) -> ModelCall:
        values = opening.values_of(own, compiled, shared.method) if own else shared.given_inputs()
        return ModelCall(compiled, shared.method, *opening.binder(compiled, shared.method)(values))

    example = call_of(compiled) if compiled and (own or shared.has_input) else None
    if not example:
        _check_without_input(file, shared)
    against: ModelCall | Model | Path | None = shared.other_file
    if shared.against in ENGINES:
        against = call_of(opening.compiled_model(model, replace(shared, engine=shared.against)))
    elif other_model:
        other = read(other_model)
        against = call_of(opening.compiled_model(other, replace(shared, engine=None), True)) if example else other
    return verify(
        model,
        example,
        own_input=opening.describe_example(own) if own else "",
        module=shared.module or "",
        against=against,
        tolerance=Tolerance(**shared.error_limits),
        engine=shared.engine,
        like_torch=shared.like_torch,
        backend=shared.backend,
        device=shared.device,
        **checks,
    )


def _show(report: Report, show_all: bool, is_brief: bool) -> None:
    """Print one file's report. With `is_brief`, as in a batch, a file that passed gets no table."""
    has_table = bool(report.steps) and (show_all or not (is_brief and report.passed))
    if has_table:
        checks = report.worst_first() if show_all else shown_checks(report)
        terminal.show_table(HEADINGS, map(row, checks), COLOURS)
        if rest := len(report.steps) - len(checks):
            terminal.say(f"and {counted(rest, 'more operator')} that passed; --all lists them")
        terminal.say("")
    terminal.say(f"{report.file}: {'passed' if report.passed else 'FAILED'}: {report.summary()}")
    for comparison in report.comparisons:
        terminal.say(f"  {'passed' if comparison.passed else 'FAILED'}: {comparison.describe()}")
    for note in report.notes if has_table or not is_brief else ():
        terminal.say(f"  note: {note}")
    _show_hazards(report, show_all)


def _show_hazards(report: Report, show_all: bool) -> None:
    for kind, remedy in dict.fromkeys((hazard.kind, hazard.remedy) for hazard in report.hazards):
        alike = sorted((each for each in report.hazards if each.remedy == remedy), key=lambda each: -(each.share or 0))
        shown = alike if show_all else alike[:MAX_LINES]
        for hazard in shown:
            terminal.show_warning(f"{report.file}: layer {hazard.name}: {kind}: {hazard.detail}")
        if rest := len(alike) - len(shown):
            terminal.note(f"  and {counted(rest, 'more layer')}; --all lists them")
        terminal.note(f"  remedy: {remedy}")


def _first_failures(report: Report) -> list[str]:
    rest = len(report.failures) - MAX_LINES
    return report.failures[:MAX_LINES] + [f"and {counted(rest, 'more failure')}"] * (rest > 0)


def _write_reports(
    results: Results, junit_path: Path | None, markdown_path: Path | None, plot_path: Path | None
) -> None:
    from qconvert.verify.reports.junit import junit
    from qconvert.verify.reports.markdown import markdown

    if junit_path:
        write_report(junit(results), junit_path)
    if markdown_path:
        write_report(markdown(results), markdown_path)
    if plot_path:
        from qconvert.verify.reports.plot import plot

        write_report(plot(results, plot_path.suffix[1:].lower()), plot_path)
