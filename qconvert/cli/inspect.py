from functools import partial
from pathlib import Path
from typing import Any

import click

from qconvert.cli import batch, options, terminal
from qconvert.formats import read
from qconvert.formats.description import describe


@click.command()
@options.files
@options.as_json
@options.key
@options.jobs
def inspect(paths: tuple[Path, ...], as_json: bool, key: str | None, jobs: int | None) -> int:
    """Show what a file holds, which engines can take it, and every unsupported operator.

    \b
    Example:
      qconvert inspect old.pt
    """
    calls = [(file,) for file in batch.model_files(paths)]
    outcomes = batch.work_on(partial(describe_file, key=key), calls, "Reading", jobs)
    if not as_json:
        for description in (outcome.result for outcome in outcomes if outcome.result):
            show(description)
    elif batch.is_batch(paths):
        terminal.show_json([outcome.result or batch.error_as_json(outcome) for outcome in outcomes])
    elif outcomes[0].result:
        terminal.show_json(outcomes[0].result)
    return batch.finish(outcomes, "read")


def describe_file(file: Path, key: str | None) -> dict[str, Any]:
    return describe(read(file, key=key))


def show(description: dict[str, Any]) -> None:
    facts = {
        "file": description["file"],
        "artifact": description["artifact"]
        and "format {format_version}, for {engine}".format(**description["artifact"]),
        "source" if description["artifact"] else "kind": description["container"]
        + (f", {description['form']}" if description["archive_version"] is None else ""),
        "key": description["key"],
        "archive version": description["archive_version"],
        "old forms": "; ".join(f"{rule} ({count})" for rule, count in description["old_forms"].items()),
        "methods": ", ".join(description["methods"]),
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
            layer["kind"],
            "x".join(map(str, layer["shape"])),
            ", ".join(filter(None, [layer["dtype"], layer["granularity"], layer["asymmetric"] and "asymmetric"])),
            "yes" if layer["bias"] else "no",
            _geometry(layer),
        )
        for layer in description["layers"]
    ]
    terminal.show_table(["layer", "kind", "shape", "weights", "bias", "geometry"], rows)
    terminal.say("")


def _reasons(refused: dict[str, str]) -> str:
    layers_by_reason: dict[str, list[str]] = {}
    for layer, reason in refused.items():
        layers_by_reason.setdefault(reason, []).append(layer)
    return "; ".join(
        f"{first}{f' and {len(rest)} more' if rest else ''}: {reason}"
        for reason, (first, *rest) in layers_by_reason.items()
    )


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
