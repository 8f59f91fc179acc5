"""Reads a TorchScript archive: its program, its constants and its module tree."""

import ast
from collections.abc import Callable
from typing import Any

import numpy as np

from qconvert import limits
from qconvert.errors import BadFile, BadInput, Unsupported
from qconvert.formats import near_misses
from qconvert.formats.containers import ZipContainer
from qconvert.formats.decoder import Decoder
from qconvert.formats.records import Record
from qconvert.formats.states import packed_class
from qconvert.model import Convolution, Layer, Model, Origin, QuantizedArray, RecurrentCell, SparseLinear
from qconvert.model.arrays import require
from qconvert.model.packing import PACKING
from qconvert.script import upgrades
from qconvert.script.annotations import conform
from qconvert.script.interpreter import Interpreter
from qconvert.script.program import Program, ScriptClass
from qconvert.script.source import Source, dotted, expression, operator_name
from qconvert.script.values import EnumMember, Instance


def _size(array: Any, axis: int | None = None) -> Any:
    return list(array.shape) if axis is None else array.shape[axis]


def _unchanged(array: Any, **_: Any) -> Any:
    return array


STATE_OPERATORS: dict[str, Callable[..., Any]] = {
    **PACKING,
    "aten::Int": lambda array: int(array.item()),
    "aten::Float": lambda array: float(array.item()),
    "aten::Bool": lambda array: bool(array.item()),
    "aten::item": lambda array: array.item(),
    "aten::dim": lambda array: len(array.shape),
    "aten::size": _size,
    "aten::dequantize": lambda array: array.dequantize(),
    **dict.fromkeys(("aten::clone", "aten::contiguous", "aten::detach"), _unchanged),
}


class StateHost:
    """The tensor operators that `__setstate__` and `__getstate__` may use, on NumPy arrays."""

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, np.ndarray | QuantizedArray)

    def operate(self, name: str, args: list[Any], kwargs: dict[str, Any], owner: Instance | None) -> Any:
        if name not in STATE_OPERATORS:
            raise Unsupported(
                f"saving or restoring its state takes the operator {name}",
                "Save the model with a __setstate__ that only assigns and packs values.",
            )
        return STATE_OPERATORS[name](*args, **kwargs)

    def will_change(self, target: Any) -> None:
        pass


class _ArchiveDecoder(Decoder):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        self.constants: list[Any] = []
        self.interpreter = Interpreter(program, self.constants, StateHost())
        self.retyped: set[Source] = set()

    def decode_object(self, record: Record, path: str) -> Any:
        declared = self.program.class_named(record.name)
        if declared.base == "Enum":
            members = {self.interpreter.evaluate(node, {}): name for name, node in declared.constants.items()}
            return EnumMember(declared.name, members[record.args[0]], record.args[0])
        instance, state = Instance(declared.name), self.decode(record.state, path)
        if "__setstate__" in declared.methods:
            try:
                self.interpreter.run(instance, "__setstate__", [state])
            except BadInput as error:
                raise BadFile(f"its saved state is damaged: {error.cause}") from error
        else:
            require(isinstance(state, dict) and all(isinstance(name, str) for name in state), "its state is no dict")
            instance.attributes = state
        for name in instance.attributes.keys() & declared.declarations.keys():
            self._conform(instance, declared, name)
        return instance

    def _conform(self, instance: Instance, declared: ScriptClass, name: str) -> None:
        value, annotation = instance.attributes[name], declared.attribute_type(name)
        instance.attributes[name] = conformed = conform(value, annotation, self.program)
        self.upgrades["number saved as a tensor"] += isinstance(value, np.ndarray) and conformed is not value
        # Before 1.6 a packed object passed for a tensor.
        is_list = isinstance(value, list) and len(value) > 0
        if (class_name := packed_class(value[0] if is_list else value)) and "Tensor" in ast.unparse(annotation):
            declared.declare(name, expression(f"List[{class_name}]" if is_list else class_name))
            self.retyped.add(declared.source)
            self.upgrades["packed parameters declared as a tensor"] += 1


def read_archive(container: ZipContainer) -> tuple[Model, Decoder]:
    """The decoder knows the record that each tensor came from."""
    program = _read_program(container)
    applied = upgrades.upgrade(program)
    decoder = _ArchiveDecoder(program)
    if "constants.pkl" in container.members:
        for index, constant in enumerate(container.unpickle("constants")):
            decoder.constants.append(decoder.decode(constant, f"CONSTANTS.c{index}"))
    root = decoder.decode(container.unpickle())
    require(isinstance(root, Instance), "it holds no module")
    for source in decoder.retyped:
        source.reprint()
    _restore_one_dimension(program, decoder.constants)
    extras = {name[6:]: container.read(name) for name in sorted(container.members) if name.startswith("extra/")}
    model = Model(root, Origin(container.kind, "TorchScript"), program, decoder.constants, extra_files=extras)

    values, operators = dict(model.walk()), program.operators
    quantizes = any(name.startswith(("quantized::", "aten::quantize")) for name in operators)
    if not quantizes and not any(isinstance(value, Layer | QuantizedArray) for value in values.values()):
        raise near_misses.unquantized(values)
    has_cells = any(isinstance(value, RecurrentCell) for value in values.values())
    if not has_cells and not any("make_quantized_cell_params" in name for name in operators):
        applied["LSTM with a flat list of weights"] = upgrades.pair_lstm_weights(program)
    for value in values.values():
        if isinstance(value, SparseLinear):
            value.dynamic = any(name.startswith("sparse::") and name.endswith("dynamic") for name in operators)
    model.origin.upgrades = dict(sorted((applied + decoder.upgrades).items()))
    return model, decoder


def _read_program(container: ZipContainer) -> Program:
    files = {
        name.removeprefix("code/").removesuffix(".py").replace("/", "."): name
        for name in container.members
        if name.startswith("code/") and name.endswith(".py")
    }
    limits.SOURCE_BYTES.check(sum(container.members[name].file_size for name in files.values()))
    texts = {module: container.read(name, limits.SOURCE_FILE_BYTES).decode() for module, name in files.items()}
    version = container.read(".data/version" if ".data/version" in container.members else "version")
    # Torch writes an empty file for each namespace of packed classes.
    return Program({module: text for module, text in texts.items() if text.strip()}, int(version))


def _restore_one_dimension(program: Program, constants: list[Any]) -> None:
    """A frozen 1-d convolution is saved as a 2-d one. Only the operator that it is given to tells."""
    calls = (call for source in program.sources.values() for call in source.calls if len(call.args) > 1)
    for call in calls:
        name, packed = operator_name(call) or "", dotted(call.args[1]) or ""
        if name.startswith(("quantized::conv1d", "quantized::conv_transpose1d")) and packed.startswith("CONSTANTS.c"):
            index = int(packed.removeprefix("CONSTANTS.c"))
            if isinstance(constants[index], Convolution):
                constants[index] = constants[index].with_rank(1)
