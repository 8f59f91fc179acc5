"""A whole model: its tree of modules and attributes, and its TorchScript program if it has one."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qconvert import limits
from qconvert.errors import Unsupported, about
from qconvert.model.arrays import Array, QuantizedArray, check_scale, require
from qconvert.model.layers import Layer, RecurrentCell
from qconvert.script.program import Program
from qconvert.script.values import Device, EnumMember, Instance

# Attributes that only wrap a layer's packed params. They are left out of the layer's name.
WRAPPERS = ("._packed_params", "._packed_weight", ".param")
FOLDED = "dequantize, float layer, quantize"  # a key of `Origin.upgrades`
GIVE_ARCHITECTURE = "Give its float architecture with --model, or with model= in qconvert.load."
STORED = np.ndarray | QuantizedArray | Layer | RecurrentCell  # the values that hold a model's weights
PLAIN_VALUES = bool | int | float | complex | str | Device | EnumMember | None


@dataclass
class Origin:
    """Describes the PyTorch file that a model came from. Artifacts store this in their manifest."""

    container: str  # pickle stream, zip checkpoint, TorchScript archive or mobile archive
    form: str  # state dict, checkpoint, pickled module or TorchScript
    sha256: str = ""
    key: str | None = None  # the checkpoint key that held the model
    prefix: str = ""  # the prefix that a wrapper such as DataParallel added to every key
    upgrades: dict[str, int] = field(default_factory=dict)  # how often each legacy format was upgraded on reading
    unsaved: list[str] = field(default_factory=list)  # a pickled module's attributes that state_dict() omits
    is_before_2_1: bool = False  # a zip checkpoint without the `byteorder` record that torch 2.1 added


@dataclass(eq=False)
class OtherEntries:
    """The entries that a checkpoint holds beside its model, in the form in which an artifact stores it."""

    described: dict[str, Any]
    tensors: dict[str, Array]


@dataclass(eq=False)
class Model:
    """For TorchScript, `root` is the module tree and `constants` is the `program`'s CONSTANTS table.

    Otherwise `root.attributes` is flat, like a state dict. Each layer is under the key where current torch keeps its
    packed params, such as `conv._packed_params`, and `versions` has the module versions for `_metadata`.
    """

    root: Instance
    origin: Origin
    program: Program | None = None
    constants: list[Any] = field(default_factory=list)
    versions: dict[str, int] = field(default_factory=dict)
    extra_files: dict[str, bytes] = field(default_factory=dict)
    engine: str | None = None  # the engine that an artifact was packed for; None for a PyTorch file
    like_torch: str | None = None  # the release whose rounding an artifact was packed for, unless that is the default
    path: str | None = None  # the file that was read, for messages
    obstacle: str = ""  # why a pickled module has no `program`
    format_version: int | None = None  # set if an artifact was read
    example: list[Any] = field(default_factory=list)  # the arguments of `forward`, with a TensorSpec for each tensor
    others: OtherEntries | None = None  # only if the file was read `whole`
    trained: dict[str, Any] = field(default_factory=dict)  # the float entries of a model that was never converted
    # Names a setting that converting `trained` needs and that only the architecture has. Until then `root` is empty.
    lacks: str = ""

    def __post_init__(self) -> None:
        require(all(isinstance(name, str) for name in self.versions), "a module's name is not a string")
        for name, value in () if self.lacks else self.walk():
            known = isinstance(value, PLAIN_VALUES | STORED | Instance | list | tuple | dict)
            require(known, f"{name} holds a {type(value).__name__}, which qconvert cannot store")
            require(not isinstance(value, np.ndarray) or value.dtype.kind not in "OSU", f"{name} is not numeric")
            require(type(value) is not int or -(2**63) <= value < 2**63, f"{name} is an integer of more than 64 bits")
            if isinstance(value, Instance):
                require(all(isinstance(key, str) for key in value.attributes), "an attribute's name is not a string")
                _check_output_scales(name, value.attributes)

    def require_converted(self) -> None:
        if self.lacks:
            with about(file=self.path):
                raise Unsupported(f"it was never converted, and does not hold {self.lacks}", GIVE_ARCHITECTURE)

    def walk(self) -> Iterator[tuple[str, Any]]:
        """Yield every value with its dotted path, parents first. A shared value is yielded once for each path."""
        self.require_converted()
        budget, max_depth = limits.Budget(limits.VALUES), limits.NESTING.value
        constants = [(f"CONSTANTS.c{index}", value, 1) for index, value in enumerate(self.constants)]
        pending: list[tuple[str, Any, int]] = [*reversed(constants), ("", self.root, 0)]
        while pending:
            path, value, depth = pending.pop()
            if depth > max_depth:
                raise limits.NESTING.error()
            yield path, value
            children = [(join(path, str(name)), child, depth + 1) for name, child in _children(value)]
            budget.spend(len(children))
            pending += reversed(children)

    @property
    def layers(self) -> dict[str, Layer]:
        """The quantized layers by name. A recurrent cell gives two, `NAME.ih` and `NAME.hh`."""
        found: dict[str, Layer] = {}
        for path, value in self.walk():
            if isinstance(value, Layer):
                found[unused_name(layer_name(path), found)] = value
        return found

    @property
    def methods(self) -> list[str]:
        """The names of the root module's TorchScript methods, without special methods."""
        names = self.program.class_named(self.root.class_name).methods if self.program else ()
        return [name for name in names if not name.startswith("__")]


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def layer_name(path: str) -> str:
    """The layer's name for an attribute path: `fc` for `fc._packed_params._packed_params`."""
    name = f".{path}".replace(".param.ih", ".ih").replace(".param.hh", ".hh")
    while name.endswith(WRAPPERS):
        name = name.rpartition(".")[0]
    return name[1:]


def unused_name(name: str, taken: dict[str, Any]) -> str:
    """Add a suffix if `name` is taken. Attribute names may contain dots, so two paths can be the same string."""
    while name in taken:
        name = f"{name}#{len(taken)}"
    return name


def _children(value: Any) -> list[tuple[Any, Any]]:
    match value:
        case Instance():
            return list(value.attributes.items())
        case RecurrentCell():
            return [("ih", value.ih), ("hh", value.hh)]
        case dict():
            require(all(isinstance(key, str | int | float) for key in value), "a dict has keys of an unknown kind")
            return list(value.items())
        case list() | tuple():
            return list(enumerate(value))
    return []


def _check_output_scales(path: str, attributes: dict[str, Any]) -> None:
    for key, value in attributes.items():
        owner, _, name = key.rpartition(".")
        if name == "scale" and join(owner, "zero_point") in attributes and isinstance(value, float | np.ndarray):
            with about(layer=join(path, owner)):
                check_scale(value)
