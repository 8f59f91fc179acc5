from pathlib import Path
from typing import Any

import click

from qconvert.cli import options, terminal
from qconvert.cli.migrate import conv_version_option, show_report
from qconvert.cli.pack import read_converted
from qconvert.cli.unpack_integers import with_integer_constants
from qconvert.errors import about
from qconvert.formats import read
from qconvert.formats.checkpoint import bitsandbytes
from qconvert.formats.checkpoint.flat_entries import FlatEntries, flat_other_entries
from qconvert.formats.checkpoint.folded_norms import has_folded_norms
from qconvert.formats.containers.files import write_safetensors
from qconvert.formats.float_checkpoint import read_tensors
from qconvert.formats.plain import plain_tensors, with_entries
from qconvert.messages import counted, listed
from qconvert.migrate import MigrationReport, write_torchscript
from qconvert.migrate.state_dict import write_checkpoint
from qconvert.model import Model
from qconvert.model.arrays import Array


@click.command()
@options.file
@options.output("The file to write.")
@click.option(
    "--to",
    "target",
    type=click.Choice(["torchscript", "state-dict", "plain", "float", "tensors"]),
    required=True,
    help="torchscript or state-dict: a file for torch.jit.load or torch.load. plain: the integers, scales and zero "
    "points, and each static layer's int32 bias, multiplier and shift. float: the dequantized weights. tensors: every "
    "tensor of a checkpoint, which may be a float one. The last three are safetensors files.",
)
@conv_version_option
@options.key
@click.option(
    "--model",
    "architecture",
    metavar="PKG:NAME|FOLDER",
    help="The float class, or a function that makes the module. It is imported and called. Or a Hugging Face model's "
    "folder. With --to float, the "
    "weights are made to fit it. With --to plain, it gives a state dict's layers their input scales. A state dict that "
    "was never converted needs it for the eps of its batch norms.",
)
@options.inputs
@options.shape
@options.error_limits
def unpack(file: Path, output: Path, target: str, conv_version: int, **values: Any) -> None:
    """Write a model for torch to load, or its weights as safetensors.

    A checkpoint's other entries are written too, unless --key asks for the model alone.

    With --to float and --model, the float class is checked against the quantized model. --input, --shape,
    --mean-error and --worst-error are for that check.

    With --to plain, --input or --shape has the model run, for any input scale that its code alone does not show.

    \b
    Examples:
      qconvert unpack model.safetensors --to torchscript -o model.pt
      qconvert unpack model.safetensors --to float -o weights.safetensors
      qconvert unpack old.pt --to float --model nets:MyNet --input x.npz -o weights.safetensors
    """
    shared = options.SharedOptions(**values)
    is_for_class = target == "float" and shared.architecture is not None
    if shared.architecture is not None and target in ("torchscript", "tensors"):
        raise click.UsageError("--model is for --to float, plain or state-dict.")
    if not is_for_class and shared.error_limits:
        raise click.UsageError("--mean-error and --worst-error are for --to float with --model.")
    if shared.has_input and not (is_for_class or target == "plain"):
        raise click.UsageError("--input and --shape are for --to float with --model, and for --to plain.")
    options.protect(output, file, shared.input_path)
    if target == "tensors":
        return _write_tensors({}, read_tensors(file, shared.key), output)
    if shared.architecture is not None and is_for_class:
        return _for_float_class(read(file, key=shared.key), output, shared.architecture, shared)
    model = read_converted(file, shared)
    if target in ("plain", "float"):
        with about(file=file):
            tensors, others = plain_tensors(model, dequantize=target == "float"), flat_other_entries(model)
            tensors, remark = with_integer_constants(tensors, model, shared) if target == "plain" else (tensors, "")
        _write_tensors(tensors, others, output, target == "float", remark)
    else:
        _for_stock_torch(model, output, target, conv_version)
    if target == "float" and has_folded_norms(model):
        terminal.show_warning(
            f"{file}: its batch norms were folded, so its float class computes wrongly with these weights. "
            "Add --model PKG:NAME for weights that fit the class."
        )
    if target == "float" and (names := bitsandbytes.likely_conv1d(model.root.attributes)):
        terminal.show_warning(
            f"{file}: each weight is written as (out, in). If {listed(names, 2)} are GPT-2's Conv1D layers, the float "
            "class needs them transposed. Add --model for weights that fit the class."
        )


def _write_tensors(
    tensors: dict[str, Array], others: FlatEntries, output: Path, dequantize: bool = False, remark: str = ""
) -> None:
    tensors = with_entries(tensors, others, dequantize=dequantize)
    write_safetensors(tensors, output, others.metadata)
    values = f", and {counted(len(others.values), 'plain value')} in its metadata" * bool(others.values)
    terminal.say(f"{output}: {counted(len(tensors), 'tensor')}{remark}{values}")
    show_report(MigrationReport())


def _for_stock_torch(model: Model, output: Path, target: str, conv_version: int) -> None:
    write, loader = (write_torchscript, "jit.load") if target == "torchscript" else (write_checkpoint, "load")
    report = write(model, output, conv_version)
    if target == "torchscript" and model.others:
        report.not_kept.append("the file's other entries, which --to tensors gives")
    elif model.others and model.origin.key:
        report.notes.append(f"it is the whole checkpoint. For the state dict alone, add --key {model.origin.key!r}.")
    terminal.say(f"{output}: {counted(len(model.layers), 'layer')}, for torch.{loader}")
    show_report(report)


def _for_float_class(model: Model, output: Path, architecture: str, shared: options.SharedOptions) -> None:
    from qconvert.agreement import Tolerance
    from qconvert.float_weights import float_weights
    from qconvert.frontends.eager import import_architecture

    example, tolerance = shared.given_inputs(), Tolerance(**shared.error_limits)
    with terminal.progress("Unpacking"):
        float_class = import_architecture(architecture, model)
        done = float_weights(model, float_class, example, bool(shared.shapes), tolerance)
    write_safetensors(done.tensors, output)
    terminal.say(f"{output}: {counted(len(done.tensors), 'tensor')}, for {architecture}")
    if done.identities:
        norms = counted(len(done.identities), "folded batch norm")
        terminal.say(f"written as an identity, which holds only in eval mode: {norms}")
    terminal.say(done.check)
