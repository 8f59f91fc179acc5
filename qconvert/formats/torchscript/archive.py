"""Reads a TorchScript archive: its program, its constants and its module tree."""

import ast
from typing import Any

import numpy as np

from qconvert import limits
from qconvert.errors import BadFile, BadInput
from qconvert.formats.containers import wrong_format
from qconvert.formats.containers.decoder import Decoder
from qconvert.formats.containers.records import Record
from qconvert.formats.containers.torch_files import ZipContainer
from qconvert.formats.torchscript.state_host import StateHost
from qconvert.formats.torchscript.traced_inputs import traced_inputs
from qconvert.model import Convolution, Layer, Model, Origin, QuantizedArray, RecurrentCell, SparseLinear
from qconvert.model.arrays import require
from qconvert.model.checks import checked
from qconvert.model.packing import packed_class
from qconvert.script import upgrades
from qconvert.script.annotations import conform
from qconvert.script.interpreter import Interpreter
from qconvert.script.program import Program, ScriptClass, constant_index
from qconvert.script.source import Source, dotted, expression, operator_name
from qconvert.script.values import EnumMember, Instance


class _ArchiveDecoder(Decoder):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        self.constants: list[Any] = []
        self.interpreter = Interpreter(program, self.constants, StateHost())
        self.retyped: set[Source] = set()

    def decode_object(self, record: Record, path: str) -> Any:
        declared = self.program.class_named(record.name)
        try:
            if declared.base == "Enum":
                return self._enum_member(record, declared)
            return self._instance(record, declared, path)
        except BadInput as error:  # the input of __setstate__ is the saved state, so the file is at fault
            raise BadFile(f"its saved state is damaged: {error.cause}") from error

    def _enum_member(self, record: Record, declared: ScriptClass) -> EnumMember:
        (value,) = checked(record.args, tuple[int | float | str], "the value of an enum")
        members = (self.interpreter.enum_member(declared, name) for name in declared.constants)
        if (member := next((member for member in members if member.value == value), None)) is None:
            raise BadFile(f"it is damaged: no member of {declared.name} has the saved value")
        return member

    def _instance(self, record: Record, declared: ScriptClass, path: str) -> Instance:
        instance, state = Instance(declared.name), self.decode(record.state, path)
        if "__setstate__" in declared.methods:
            self.interpreter.run(instance, "__setstate__", [state])
        else:
            require(isinstance(state, dict) and all(isinstance(key, str) for key in state), "its state is not a dict")
            instance.attributes = state
        for name in instance.attributes.keys() & declared.declarations.keys():
            self._conform(instance, declared, name)
        return instance

    def _conform(self, instance: Instance, declared: ScriptClass, name: str) -> None:
        value, annotation = instance.attributes[name], declared.attribute_type(name)
        instance.attributes[name] = conformed = conform(value, annotation, self.program)
        self.upgrades["number saved as a tensor"] += isinstance(value, np.ndarray) and conformed is not value
        # Before torch 1.6, packed params were declared as Tensor.
        is_list = isinstance(value, list) and len(value) > 0
        if (class_name := packed_class(value[0] if is_list else value)) and "Tensor" in ast.unparse(annotation):
            declared.declare(name, expression(f"List[{class_name}]" if is_list else class_name))
            self.retyped.add(declared.source)
            self.upgrades["packed parameters declared as a tensor"] += 1


def read_archive(container: ZipContainer) -> tuple[Model, Decoder]:
    """Return the model, and the decoder, which maps each pickle record to its decoded value."""
    program = _read_program(container)
    applied = upgrades.upgrade(program)
    decoder = _ArchiveDecoder(program)
    if "constants.pkl" in container.members:
        for index, constant in enumerate(checked(container.unpickle("constants"), list[Any], "constants.pkl")):
            decoder.constants.append(decoder.decode(constant, f"CONSTANTS.c{index}"))
    root = decoder.decode(container.unpickle())
    require(isinstance(root, Instance), "it holds no module")
    for source in decoder.retyped:
        source.reprint()
    _restore_one_dimension(program, decoder.constants)
    extras = container.extra_files()
    model = Model(root, Origin(container.kind, "TorchScript"), program, decoder.constants, extra_files=extras)
    model.example = traced_inputs(container)

    values, operators = dict(model.walk()), program.operators
    quantizes = any(name.startswith(("quantized", "aten::quantize")) or "fake_quant" in name for name in operators)
    is_float = not quantizes and not any(isinstance(value, Layer | QuantizedArray) for value in values.values())
    # An observer holds tensors. A float FloatFunctional has an Identity under the same name.
    tensors = [name for name, value in values.items() if isinstance(value, np.ndarray)]
    if is_float and any(map(wrong_format.OBSERVER_KEY.search, tensors)):
        raise wrong_format.unquantized(tensors)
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
    texts = {module: _source_text(container, name) for module, name in files.items()}
    version = container.read(".data/version" if ".data/version" in container.members else "version").strip()
    require(version.isdigit() and len(version) < 10, "it is damaged: its version is not a number")
    # Torch writes an empty file for each namespace of packed classes.
    return Program({module: text for module, text in texts.items() if text.strip()}, int(version))


def _source_text(container: ZipContainer, name: str) -> str:
    data = container.read(name, limits.SOURCE_FILE_BYTES)
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise BadFile(f"its member {name} is damaged: it is not UTF-8 text") from error


def _restore_one_dimension(program: Program, constants: list[Any]) -> None:
    """Freezing saves a 1-d convolution as 2-d. Restore those that the program passes to a 1-d operator."""
    calls = (call for source in program.sources.values() for call in source.calls if len(call.args) > 1)
    for call in calls:
        name, packed = operator_name(call) or "", dotted(call.args[1]) or ""
        if name.startswith(("quantized::conv1d", "quantized::conv_transpose1d")) and packed.startswith("CONSTANTS.c"):
            index = constant_index(packed.removeprefix("CONSTANTS."), constants)
            if isinstance(constants[index], Convolution):
                constants[index] = constants[index].with_rank(1)
