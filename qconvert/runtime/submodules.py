"""The names that `--module` takes: dotted paths, as in the names of layers."""

from collections.abc import Collection, Iterable

from qconvert.errors import BadInput, about
from qconvert.messages import listed
from qconvert.model import Layer, Model

MOST_NAMES_SHOWN = 30
NO_SUBMODULES = (
    "It has none. Freezing, or optimizing for mobile, inlines them all: "
    "leave out --module, or give the file from before that was done."
)


def is_within(name: str, module: str) -> bool:
    """Whether `name` is `module` or lies within it. An empty `module` stands for the whole model."""
    return not module or name == module or name.startswith(f"{module}.")


def layers_within(model: Model, module: str) -> dict[str, Layer]:
    """Finds a submodule's layers without running it. Raises if the name is wrong, or there are none."""
    layers = model.layers
    found = {name: layer for name, layer in layers.items() if is_within(name, module)}
    if module and not found:
        names = [each for name in layers if not name.startswith("CONSTANTS.") for each in (*parents(name), name)]
        with about(file=model.path):
            raise missing_submodule(f"{module} with quantized weights", module, names)
    return found


def outermost(names: Iterable[str], module: str) -> str:
    """Lists the names that are nearest below the module. The text is empty if there are none."""
    inside = {name: None for name in names if name != module and is_within(name, module)}
    nearest = [name for name in inside if not any(parent in inside for parent in parents(name))]
    return listed(nearest, MOST_NAMES_SHOWN)


def parents(name: str) -> list[str]:
    """The names of the modules that hold this one, the innermost first, and without the root."""
    return [name[:index] for index in reversed(range(len(name))) if name[index] == "."]


def missing_submodule(what: str, name: str, names: Collection[str]) -> BadInput:
    """Lists the submodules at the place where the path goes wrong."""
    cause = f"the model has no submodule {what}"
    for parent in (*parents(name), ""):
        if inside := outermost(names, parent):
            return BadInput(cause, f"{f'Its submodule {parent}' if parent else 'It'} has {inside}.")
    return BadInput(cause, NO_SUBMODULES)
