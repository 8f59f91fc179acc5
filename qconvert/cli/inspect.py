from functools import partial
from pathlib import Path
from typing import Any

import click

from qconvert.cli import batch, options, terminal
from qconvert.errors import BadInput, about
from qconvert.formats import read
from qconvert.formats.description import describe
from qconvert.ir import format_graph
from qconvert.messages import listed
from qconvert.shapes.example import doubts


@click.command()
@options.files
@click.option("--graph", "with_graph", is_flag=True, help="Print the graph of one call.")
@options.inputs
@options.shape
@options.method
@options.model
@options.as_json
@options.key
@options.jobs
def inspect(paths: tuple[Path, ...], with_graph: bool, as_json: bool, jobs: int | None, **values: Any) -> int:
    """Show a file's format, inputs and layers, and the engines for it.

    Also lists every operator that qconvert does not support. FILE may be a folder.

    \b
    Examples:
      qconvert inspect old.pt
      qconvert inspect old.pt --graph --shape 1x3x224x224
    """
    shared = options.SharedOptions(**values)
    if with_graph:
        if batch.is_batch(paths := batch.as_one_model(paths)):
            raise click.UsageError("--graph takes one file.")
        show_graph(paths[0], shared, as_json)
        return 0
    if shared.has_input or shared.architecture:
        raise click.UsageError("--input, --shape and --model go with --graph.")
    calls = [(file,) for file in batch.model_files(paths)]
    outcomes = batch.work_on(partial(describe_file, key=shared.key, method=shared.method), calls, "Reading", jobs)
    if as_json:
        batch.show_json(outcomes, paths, lambda outcome: outcome.result)
    else:
        for description in (outcome.result for outcome in outcomes if outcome.result):
            show(description)
    return batch.finish(outcomes, "read")


def describe_file(file: Path, key: str | None, method: str) -> dict[str, Any]:
    model = read(file, key=key)
    if model.methods and method not in ("forward", *model.methods):
        with about(file=file):
            raise BadInput(f"the model has no method {method}", f"It has {listed(model.methods, 8)}.")
    return describe(model, method)


def show_graph(file: Path, shared: options.SharedOptions, as_json: bool) -> None:
    from qconvert.cli import opening

    compiled, inputs, _ = opening.open_with_input(file, shared)
    with about(file=file):
        capture = compiled.graph_of(shared.method, *opening.binder(compiled, shared.method)(inputs()))
    lines, reason = format_graph(capture.graph), capture.unsupported_reason
    if as_json:
        terminal.show_json({"file": str(file), "graph": lines, "interpreted_because": reason})
        return
    for line in lines:
        terminal.say(line)
    if reason:
        terminal.show_warning(
            f"this graph is of one call only, and may lack float operators. Each call is interpreted, since {reason}."
        )


def show(description: dict[str, Any]) -> None:
    facts = {
        "file": description["file"],
        "artifact": description["artifact"]
        and "format {format_version}, for {engine}".format(**description["artifact"]),
        "like torch": description["like_torch"],
        "source" if description["artifact"] else "kind": description["container"]
        + f", {description['form']}" * (description["archive_version"] is None or "pickled" in description["form"]),
        "key": description["key"],
        "archive version": description["archive_version"],
        "old forms": "; ".join(f"{rule} ({count})" for rule, count in description["old_forms"].items()),
        "lacks": description["lacks"] and f"{description['lacks']}, which --model gives",
        "methods": ", ".join(description["methods"]),
        "inputs": "; ".join(map(_input, description["inputs"])),
        "optional inputs": ", ".join(description["optional_inputs"]),
        "example": description["example"] and _example(**description["example"]),
        "engines": ", ".join(name for name, refused in description["engines"].items() if not refused),
        **{f"not {name}": _reasons(refused) for name, refused in description["engines"].items()},
        "unsupported": ", ".join(description["unsupported_operators"]),
    }
    for label, fact in facts.items():
        if fact:
            terminal.say(f"{label + ':':17}{fact}")
    terminal.say("")
    rows = [
        (
            layer["name"],
            _kind(layer),
            "x".join(map(str, layer["shape"])),
            ", ".join(filter(None, [layer["dtype"], layer["granularity"], layer["asymmetric"] and "asymmetric"])),
            "yes" if layer["bias"] else "no",
            _geometry(layer),
        )
        for layer in description["layers"]
    ]
    terminal.show_table(["layer", "kind", "shape", "weights", "bias", "geometry"], rows)
    terminal.say("")
    if float_layers := description["float_layers"]:
        terminal.show_table(["float layer", "dtype", "tensors"], map(_float_row, float_layers))
        terminal.say("")


def _input(described: dict[str, Any]) -> str:
    name, dtype, shape = described.values()
    sizes = "of unknown shape" if shape is None else " x ".join("any" if size is None else str(size) for size in shape)
    return f"{name}: {dtype or 'unknown dtype'} {sizes}".rstrip()


def _example(inputs: list[dict[str, Any]], guessed: list[str], options: str | None) -> str:
    shapes = options or "; ".join(map(_input, inputs))
    return f"{shapes} ({doubts(guessed) if guessed else 'from the file'})"


def _float_row(layer: dict[str, Any]) -> tuple[str, str, str]:
    tensors = (f"{name} {'x'.join(map(str, shape))}" for name, shape in layer["shapes"].items())
    return layer["name"] or "(top)", layer["dtype"], ", ".join(tensors)


def _reasons(refused: dict[str, str]) -> str:
    layers_by_reason: dict[str, list[str]] = {}
    for layer, reason in refused.items():
        layers_by_reason.setdefault(reason, []).append(layer)
    return "; ".join(f"{listed(layers, 1)}: {reason}" for reason, layers in layers_by_reason.items())


def _kind(layer: dict[str, Any]) -> str:
    if "input" not in layer:
        return layer["kind"]
    return f"{'weight-only' if layer['input'] == 'float' else 'dynamic'} {layer['kind']}"


def _geometry(layer: dict[str, Any]) -> str:
    geometry = layer["geometry"]
    if not geometry:
        return "not stored" if layer["kind"] == "convolution" else ""
    usual = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
    parts = [
        f"{name.replace('_', ' ')} {'x'.join(map(str, geometry[name]))}"
        for name, value in usual.items()
        if set(geometry[name]) != {value}
    ]
    parts += [f"{geometry['groups']} groups"] * (geometry["groups"] > 1) + ["transposed"] * geometry["transposed"]
    return ", ".join(parts)
