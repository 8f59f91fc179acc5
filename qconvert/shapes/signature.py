"""A method's inputs, from the file's stored example and from the conditions that its code puts on their sizes."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, product
from typing import Any

import numpy as np

from qconvert.model import Model
from qconvert.model.arrays import TensorSpec
from qconvert.script.annotations import parts
from qconvert.script.builtins import ARGUMENT_ERRORS
from qconvert.script.source import printed
from qconvert.script.values import Instance, leaves, map_leaves
from qconvert.shapes.example import GUESSES, ExampleCall, InputSpec, map_inputs, named_inputs, type_of
from qconvert.shapes.guesses import USUAL_SIZES, guessed_sizes, is_batch, oddness
from qconvert.shapes.layer_rules import INDICES
from qconvert.shapes.sizes import Argument, Axis, Conditions, Lost, SymSize
from qconvert.shapes.tensors import RANKS, Input, Shaped
from qconvert.shapes.walk import walk

BUNDLED = "get_all_bundled_inputs"
UNKNOWN_TENSOR = TensorSpec(None, None)
# For an input that the code converts, and for the mask of a model that takes tokens.
GUESSED_DTYPES = [("float32", "int64"), ("int64", "bool"), ("bool", "float32")]


@dataclass(frozen=True)
class _NotTensor:
    annotation: str


class InputSignature:
    def __init__(self, model: Model, method: str = "forward", module: Instance | None = None) -> None:
        """`module` is the submodule that has the method, if that is not the model itself."""
        assert model.program is not None
        self._model, self._method, self._module = model, method, module or model.root
        self._class = model.program.class_named(self._module.class_name)
        declared = self._class.methods[method].args
        parameters = {each.arg: each.annotation for each in declared.args[1:]}
        required = list(parameters)[: max(len(parameters) - len(declared.defaults), 0)]
        stored = (model.example or self._bundled()) if (self._module, method) == (model.root, "forward") else []
        is_stored = bool(stored) and len(required) <= len(stored) <= len(parameters)
        given = stored if is_stored else [_declared(parameters[name]) for name in required]
        self._arguments = dict(zip(parameters, given, strict=False))
        self._tensors = {name: kind for name, leaf in named_inputs(self._arguments) if (kind := type_of(leaf))}
        self.optional = [name for name in parameters if name not in self._arguments]

    @cached_property
    def inputs(self) -> list[InputSpec]:
        return [
            self._tensor_spec(name) if name in self._tensors else _other_spec(name, leaf)
            for name, leaf in named_inputs(self._arguments)
        ]

    def examples(self) -> Iterator[ExampleCall]:
        """Arguments that the model may take, the likeliest first. Their tensors have a dtype and all sizes."""
        shapes = [kind.shape for kind in self._tensors.values()]
        if any(isinstance(leaf, _NotTensor) for leaf in leaves(self._arguments)):
            return
        if all(shape is not None and None not in shape for shape in shapes):
            axes = (((each.name, index), n) for each in self.inputs for index, n in enumerate(each.shape or ()))
            unstated = frozenset(axis for axis, size in axes if size is None)
            batch = unstated & self._batch_axes()
            yield ExampleCall(self._arguments, (), True, unstated - batch, is_only_shape=not unstated, batch_axes=batch)
            return
        alike = defaultdict[Any, list[Conditions]](list)
        for path in sorted(self._paths, key=lambda path: (not path.is_complete, path.gains_axes)):
            alike[path.is_complete, *path.ranks.items()].append(path)
        for paths, usual in product(alike.values(), USUAL_SIZES):
            found = [(path, sizes) for path in paths if (sizes := guessed_sizes(path, usual))]
            for path, sizes in sorted(found, key=lambda each: oddness(each[0], each[1], usual)):
                yield from self._guesses(path, sizes)

    def splits_samples(self, shapes: list[Any]) -> bool:
        """Whether, on tensors of these shapes, a `view` would not give each sample a row of its own."""
        given = dict(zip(self._tensors, shapes, strict=False))
        sizes = {(name, index): size for name, shape in given.items() for index, size in enumerate(shape)}
        paths = [path for path in self._paths if path.ranks == {name: len(shape) for name, shape in given.items()}]
        with suppress(Lost, RecursionError, *ARGUMENT_ERRORS):
            return len(paths) == 1 and not paths[0].all_hold(paths[0].one_row, sizes)
        return False

    def _guesses(self, path: Conditions, sizes: dict[Axis, int]) -> Iterator[ExampleCall]:
        shapes = {name: tuple(sizes[name, index] for index in range(rank)) for name, rank in path.ranks.items()}
        dtypes = {name: kind.dtype or path.dtypes.get(name) for name, kind in self._tensors.items()}
        open_axes = frozenset(axis for axis in sizes if not (is_batch(path, axis) or path.fixed(axis)))
        is_sure = path.is_complete and shapes.keys() == dtypes.keys()
        arbitrary = open_axes - path.held(sizes) if is_sure else frozenset[Axis]()
        rivals = [each for each in self._paths if each.is_complete and each.ranks == path.ranks]
        open_axes |= {  # another path may take another size, as for grey and for coloured images
            axis for axis in sizes if not is_batch(path, axis) and len({each.fixed(axis) for each in rivals}) > 1
        }
        first = next(iter(shapes))  # it stands for an input that was not reached, such as a mask
        open_axes |= {(name, index) for name in dtypes.keys() - shapes for owner, index in open_axes if owner == first}
        stated = [each for each in self.inputs if each.name in dtypes]
        is_only_shape = all(each.shape is not None and None not in each.shape for each in stated)
        is_guess = (not all(each.dtype for each in stated), any(each.shape is None for each in stated), bool(open_axes))
        guessed = tuple(compress(GUESSES, is_guess))
        masks = {name for name in dtypes if "mask" in name} if INDICES in dtypes.values() else ()
        for usual, of_mask in GUESSED_DTYPES[: 1 if all(dtypes.values()) else None]:
            types = {
                name: TensorSpec(dtype or (of_mask if name in masks else usual), shapes.get(name, shapes[first]))
                for name, dtype in dtypes.items()
            }
            arguments = map_inputs(types.get, self._arguments)
            yield ExampleCall(arguments, guessed, is_sure, open_axes, arbitrary, is_only_shape)

    def _batch_axes(self) -> set[Axis]:
        recurrent = {axis for path in self._paths for axis in path.batch}
        return recurrent | {(name, 0) for name in self._tensors.keys() - {name for name, _ in recurrent}}

    @cached_property
    def _paths(self) -> list[Conditions]:
        if self._class.listed("__forward_pre_hooks__"):  # a hook may change the input
            return []
        return [path for path, _ in walk(self._model, self._module, self._method, self._stand_ins)]

    def _stand_ins(self, conditions: Conditions) -> dict[str, Any]:
        def stand_in(name: str, leaf: Any) -> Any:
            if name in self._tensors:
                shape = self._tensors[name].shape
                return Input(name, conditions, RANKS if shape is None else [len(shape)])
            return None if leaf is None else Argument(conditions)

        return map_inputs(stand_in, self._arguments)

    def _tensor_spec(self, name: str) -> InputSpec:
        stored, paths = self._tensors[name], self._paths
        dtype = stored.dtype or _agreed([path.dtypes.get(name) for path in paths])
        if stored.shape is not None:
            return InputSpec(name, dtype, tuple(self._size((name, i), size) for i, size in enumerate(stored.shape)))
        rank = _agreed([path.ranks.get(name) for path in paths])
        if rank in (None, max(RANKS)):
            return InputSpec(name, dtype, None)
        return InputSpec(name, dtype, tuple(self._size((name, index), None) for index in range(rank)))

    def _size(self, axis: Axis, in_example: int | None) -> int | None:
        """Where a layer leaves a few sizes, as 32 to 35 after a pool, the stored example says which one is meant."""
        if in_example is None:
            return _agreed([_fixed(path, axis) for path in self._paths])
        is_held = [axis in held or _fixed(path, axis) is not None for path, held in self._held]
        return in_example if _agreed(is_held) else None

    @cached_property
    def _held(self) -> list[tuple[Conditions, set[Axis]]]:
        sizes = {(name, i): n for name, kind in self._tensors.items() for i, n in enumerate(kind.shape or ()) if n}
        return [(path, path.held(sizes)) for path in self._paths]

    def _bundled(self) -> list[Any]:
        """The first of the inputs that `torch.utils.bundled_inputs` added, which code of the model unpacks."""
        if BUNDLED not in self._class.methods:
            return []
        match walk(self._model, self._module, BUNDLED, lambda conditions: {}):
            case [(_, [tuple(first), *_])] if not any(isinstance(leaf, SymSize | Instance) for leaf in leaves(first)):
                example = map_leaves(_as_stored, list(first))
                return [] if any(leaf is UNKNOWN_TENSOR for leaf in leaves(example)) else example
        return []


def _as_stored(leaf: Any) -> Any:
    """Bundled tensors are often all zeros, on which a check would show little."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f" and leaf.size > 1 and not leaf.min() < leaf.max():
        return TensorSpec.of(leaf)
    if not isinstance(leaf, Shaped):
        return leaf
    is_known = isinstance(leaf.dtype, str) and all(type(size) is int and size >= 0 for size in leaf.shape)
    return TensorSpec(str(leaf.dtype), tuple(leaf.shape)) if is_known else UNKNOWN_TENSOR


def _declared(annotation: ast.expr | None) -> Any:
    kind, items = parts(annotation or ast.Name("Tensor"))
    if kind == "Optional" and items:
        return _declared(items[0])
    if kind == "Tuple":
        return tuple(map(_declared, items))
    return UNKNOWN_TENSOR if kind == "Tensor" else _NotTensor(printed(annotation or ast.Name("Any")))


def _other_spec(name: str, value: Any) -> InputSpec:
    """An argument that is no tensor has its TorchScript type in place of a dtype."""
    kind = value.annotation if isinstance(value, _NotTensor) else type(value).__name__
    return InputSpec(name, kind, () if kind in ("bool", "int", "float", "str") else None)


def _fixed(path: Conditions, axis: Axis) -> int | None:
    return path.fixed(axis) if axis in path.candidates else None


def _agreed(values: list[Any]) -> Any:
    """The value that every path gives, or None."""
    return values[0] if len(set(values)) == 1 else None
