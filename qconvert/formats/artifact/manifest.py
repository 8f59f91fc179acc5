"""Converts a `Model` to and from an artifact's contents: a JSON manifest, and named tensors in an engine's layout."""

import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from qconvert import limits
from qconvert.engines import ENGINES, Engine
from qconvert.engines.base import LayerSpec, stored_weight
from qconvert.engines.releases import DEFAULT_RELEASE, release_of
from qconvert.errors import BadFile, Unsupported, about
from qconvert.formats.checkpoint.other_entries import restored
from qconvert.formats.checkpoint.prepared import converted
from qconvert.formats.containers.files import tensor_name
from qconvert.formats.containers.records import ORDERED_DICT
from qconvert.formats.containers.torch_files import FLOAT8_DTYPES
from qconvert.model import FloatInputLinear, Geometry, InputQuantizer, Model, Origin, QuantizedArray
from qconvert.model.arrays import Array, TensorSpec, named_dtype, require
from qconvert.model.checks import checked, checked_call, entry
from qconvert.model.layers import Convolution, Embedding, HalfLinear, Layer, Linear, RecurrentCell, SparseLinear
from qconvert.model.tree import OtherEntries, join, layer_name
from qconvert.script.program import Program
from qconvert.script.values import Device, EnumMember, Instance, NamedValues

TRAINED = "trained"  # the path of `Model.trained`
SPARSE_TENSORS = ("row_starts", "columns", "blocks")
# safetensors cannot load these dtypes into NumPy, so they are stored as uint8 with an extra last axis.
BYTEWISE_DTYPES = ("complex128", *FLOAT8_DTYPES)


def describe(model: Model, engine: Engine) -> tuple[dict[str, Any], dict[str, Array]]:
    writer = _ManifestWriter(engine)
    writer.tensors |= model.others.tensors if model.others else {}  # first, since their names are fixed
    described = {
        "engine": engine.name,
        "origin": asdict(model.origin),
        "root": writer.value(model.root, ""),
        "constants": [writer.value(value, f"CONSTANTS.c{index}") for index, value in enumerate(model.constants)],
        "extra_files": {
            name: writer.tensor(np.frombuffer(data, np.uint8), f"extra/{name}")
            for name, data in model.extra_files.items()
        },
        "objects": writer.objects,
        "versions": model.versions,
        "program": model.program and {"version": model.program.version, "sources": model.program.texts},
    }
    if engine.like_torch != DEFAULT_RELEASE:
        described["like_torch"] = engine.like_torch
    if model.example:
        described["example"] = writer.value(model.example, "")
    if model.others:
        described["checkpoint"] = model.others.described | {"tensors": list(model.others.tensors)}
    if model.trained:
        described["trained"] = writer.value(model.trained, TRAINED)
    return described, writer.tensors


def restore(described: dict[str, Any], tensors: dict[str, Array]) -> Model:
    if (engine := entry(described, "engine", str)) not in ENGINES:
        raise Unsupported(f"the artifact is for the unknown engine {engine!r}", "Upgrade qconvert.")
    reader = _ManifestReader(ENGINES[engine], tensors)
    for fields in entry(described, "objects", list[dict[str, Any]]):
        reader.objects.append(reader.object(fields))
    root, program = reader.value(entry(described, "root")), entry(described, "program", dict | None)
    require(isinstance(root, Instance), "the artifact holds no module")
    extra_files = entry(described, "extra_files", dict[str, str])
    model = Model(
        root,
        checked_call(Origin, (), entry(described, "origin", dict), "its origin"),
        None if program is None else Program(entry(program, "sources", dict[str, str]), entry(program, "version", int)),
        [reader.value(value) for value in entry(described, "constants", list)],
        entry(described, "versions", dict[str, int]),
        {name: reader.take_tensor(tensor).tobytes() for name, tensor in extra_files.items()},
        engine,
    )
    if "like_torch" in described:
        model.like_torch = release_of(entry(described, "like_torch", str))
    if "example" in described:
        model.example = checked(reader.value(described["example"]), list[Any], "its example")
    if "checkpoint" in described:
        model.others = _other_entries(entry(described, "checkpoint", dict), tensors)
    if "trained" in described:
        model.trained = checked(reader.value(described["trained"]), dict[str, Any], "its trained entries")
    return converted(model, {}) if model.trained and not root.attributes else model


def _other_entries(described: dict[str, Any], tensors: dict[str, Array]) -> OtherEntries:
    own = {name: entry(tensors, name) for name in entry(described, "tensors", list[str])}
    others = OtherEntries({key: part for key, part in described.items() if key != "tensors"}, own)
    restored(others, ORDERED_DICT())  # raises if invalid
    return others


class _ManifestWriter:
    """Lists modules and layers in `objects`, children first, and refers to them by index so that they can be shared."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.objects: list[dict[str, Any]] = []
        self.tensors: dict[str, Array] = {}
        self._indices: dict[int, int] = {}
        self._names: dict[int, str] = {}

    def tensor(self, array: Array, name: str) -> str:
        name = tensor_name(name, self.tensors)
        self.tensors[name] = np.asarray(array, order="C")
        return name

    def value(self, value: Any, path: str) -> Any:
        match value:
            case None | bool() | int() | str():
                return value
            case float():
                return value if math.isfinite(value) else {"float": str(value)}
            case complex():
                return {"complex": str(value)}
            case list() | tuple():
                items = [self.value(item, join(path, str(index))) for index, item in enumerate(value)]
                fields = {"fields": value._fields} if isinstance(value, NamedValues) else {}
                return items if isinstance(value, list) else {"tuple": items, **fields}
            case dict():
                return {"dict": [[self.value(k, path), self.value(v, join(path, str(k)))] for k, v in value.items()]}
            case Device():
                return {"device": value.name}
            case TensorSpec():
                return {"dtype": value.dtype, "shape": value.shape}
            case EnumMember():
                return {"enum": [value.class_name, value.name, value.value]}
            case np.ndarray():
                is_bytewise = value.dtype.name in BYTEWISE_DTYPES
                if id(value) not in self._names:
                    stored = np.ascontiguousarray(value[..., None]).view(np.uint8) if is_bytewise else value
                    self._names[id(value)] = self.tensor(stored, path)
                return {"tensor": self._names[id(value)], **({"dtype": value.dtype.name} if is_bytewise else {})}
        if id(value) not in self._indices:
            self.objects.append(self._object(value, path))
            self._indices[id(value)] = len(self.objects) - 1
        return {"object": self._indices[id(value)]}

    def _object(self, value: Any, path: str) -> dict[str, Any]:
        match value:
            case Instance():
                attributes = {name: self.value(item, join(path, name)) for name, item in value.attributes.items()}
                return {"kind": "module", "class": value.class_name, "attributes": attributes}
            case RecurrentCell():
                ih, hh = self.value(value.ih, f"{path}.ih"), self.value(value.hh, f"{path}.hh")
                return {"kind": "recurrent cell", "ih": ih, "hh": hh, "reduce_range": value.reduce_range}
            case QuantizedArray():
                fields, tensors = _quantized_parts(value)
                return {"kind": "quantized tensor", **fields, "tensors": self._named(tensors, path)}
        fields, tensors = self._layer_parts(value)
        if value.bias is not None:
            tensors["bias"] = value.bias
        name = layer_name(path)
        return {"kind": value.kind, "name": name, **fields, "tensors": self._named(tensors, name)}

    def _layer_parts(self, layer: Layer) -> tuple[dict[str, Any], dict[str, Array]]:
        match layer:
            case HalfLinear():
                return {}, {"weight": layer.weight}
            case Embedding():
                return _quantized_parts(layer.weight)
            case SparseLinear():
                tensors = {name: getattr(layer, name) for name in SPARSE_TENSORS}
                tensors |= {"weight_scale": layer.scale, "weight_zero_point": layer.zero_point}
                return {"shape": layer.shape, "dynamic": layer.dynamic}, tensors
        fields, tensors = _quantized_parts(layer.weight)
        tensors["weight_zero_point"] = layer.weight.zero_point + self.engine.offset
        geometry = layer.geometry if isinstance(layer, Convolution) else None
        fields |= {"shape": layer.weight.shape, "geometry": geometry and asdict(geometry)}
        if isinstance(layer, FloatInputLinear):
            fields["input"] = described_input(layer)
        if isinstance(layer, Convolution) and not geometry:  # the layout depends on groups and transposed
            return fields, tensors | {"weight": self.engine.stored(layer.weight.values)}
        return fields, tensors | self.engine.pack(layer)

    def _named(self, tensors: dict[str, Array], path: str) -> dict[str, str]:
        return {part: self.tensor(array, join(path, part)) for part, array in tensors.items()}


def described_input(layer: FloatInputLinear) -> str | dict[str, Any]:
    return asdict(layer.quantizer) if layer.quantizer else "float"


def _quantized_parts(array: QuantizedArray) -> tuple[dict[str, Any], dict[str, Array]]:
    tensors = {"weight": array.values, "weight_scale": array.scale, "weight_zero_point": array.zero_point}
    return {"axis": array.axis, "bits": array.bits}, tensors


class _ManifestReader:
    def __init__(self, engine: Engine, tensors: dict[str, Array]) -> None:
        self.engine, self.tensors = engine, tensors
        self.objects: list[Any] = []
        self._depth = limits.Budget(limits.NESTING)
        # Limit the bytes unpacked: many layers could refer to one tensor, and each would make a copy.
        self._bytes = limits.Budget(limits.VIEW_BYTES)
        self._bytes.spend(-2 * sum(tensor.nbytes for tensor in tensors.values()))

    def take_tensor(self, name: str) -> Array:
        tensor = entry(self.tensors, name)
        self._bytes.spend(tensor.nbytes)
        return tensor

    def value(self, described: Any) -> Any:
        if not isinstance(described, list | dict):
            return described
        self._depth.spend()
        value = self._nested_value(described)
        self._depth.spend(-1)
        return value

    def _nested_value(self, described: Any) -> Any:
        match described:
            case list():
                return [self.value(item) for item in described]
            case {"object": int(index)} if 0 <= index < len(self.objects):
                return self.objects[index]
            case {"tensor": str(name), "dtype": str(dtype)} if dtype in BYTEWISE_DTYPES:
                return _from_bytes(entry(self.tensors, name), named_dtype(dtype))
            case {"tensor": str(name)}:
                return entry(self.tensors, name)
            case {"tuple": list(items), "fields": list(names)} if len(items) == len(names):
                return NamedValues(self.value(items), checked(names, list[str], "a named tuple"))
            case {"tuple": list(items)} if "fields" not in described:
                return tuple(self.value(items))
            case {"dict": list(pairs)}:
                return dict(checked(list(map(self.value, pairs)), list[tuple[str | bool | int | float, Any]], "a dict"))
            case {"float": str(text)}:
                return _number(float, text)
            case {"complex": str(text)}:
                return _number(complex, text)
            case {"dtype": str(dtype), "shape": list(shape)}:
                return TensorSpec(dtype, tuple(shape))
            case {"device": str(name)}:
                return Device(name)
            case {"enum": [str(class_name), str(name), int() | float() | str() as value]}:
                return EnumMember(class_name, name, value)
        raise BadFile("the artifact's manifest holds a value of an unknown kind")

    def object(self, fields: dict[str, Any]) -> Any:
        kind = entry(fields, "kind", str)
        if kind == "module":
            attributes = {name: self.value(item) for name, item in entry(fields, "attributes", dict).items()}
            return Instance(entry(fields, "class", str), attributes)
        if kind == "recurrent cell":
            ih, hh = (self.value(entry(fields, part)) for part in ("ih", "hh"))
            return RecurrentCell(ih, hh, entry(fields, "reduce_range", bool))
        with about(layer=str(fields.get("name", ""))):
            tensors = {part: self.take_tensor(name) for part, name in entry(fields, "tensors", dict[str, str]).items()}
            return self._layer(kind, fields, tensors)

    def _layer(self, kind: str, fields: dict[str, Any], tensors: dict[str, Array]) -> Any:
        bias = tensors.get("bias")
        if kind == HalfLinear.kind:
            return HalfLinear(entry(tensors, "weight"), bias)
        scale, zero_point = entry(tensors, "weight_scale"), entry(tensors, "weight_zero_point")
        if kind == SparseLinear.kind:
            shape, dynamic = tuple(entry(fields, "shape", list)), entry(fields, "dynamic")
            starts, indices, blocks = (entry(tensors, name) for name in SPARSE_TENSORS)
            return SparseLinear(shape, starts, indices, blocks, scale, zero_point, bias, dynamic)
        stored, axis = entry(tensors, "weight"), entry(fields, "axis")
        if kind in ("quantized tensor", Embedding.kind):
            array = QuantizedArray(stored, scale, zero_point, axis, entry(fields, "bits"))
            return Embedding(array) if kind == Embedding.kind else array
        require(kind in (Linear.kind, Convolution.kind), f"it is a layer of the unknown kind {kind!r}")
        shape, geometry = tuple(entry(fields, "shape", list[int])), _geometry(entry(fields, "geometry", dict | None))
        has_layout = kind == Linear.kind or geometry
        if has_layout:
            values = self.engine.unpack(tensors, LayerSpec(shape, geometry))
        else:
            values = self.engine.restored(stored_weight(tensors, shape, np.uint8 if self.engine.offset else np.int8))
        require(zero_point.dtype.kind in "iu", "its zero points are not integers")
        weight = QuantizedArray(values, scale, zero_point.astype(np.int64) - self.engine.offset, axis)
        layer = _linear(weight, bias, fields) if kind == Linear.kind else Convolution(weight, bias, geometry)
        # Other readers may use the stored sums and padding as they are, so check them against the weight.
        for part, expected in self.engine.pack(layer).items() if has_layout else ():
            require(np.array_equal(entry(tensors, part), expected), f"its stored {part} does not agree with its weight")
        return layer


def _linear(weight: QuantizedArray, bias: Array | None, fields: dict[str, Any]) -> Linear:
    if "input" not in fields:
        return Linear(weight, bias)
    if fields["input"] == "float":
        return FloatInputLinear(weight, bias)
    return FloatInputLinear(weight, bias, checked_call(InputQuantizer, (), entry(fields, "input", dict), "its input"))


def _geometry(fields: dict[str, Any] | None) -> Geometry | None:
    if fields is None:
        return None
    axes = (tuple(entry(fields, name, list)) for name in ("stride", "padding", "dilation", "output_padding"))
    stride, padding, dilation, output_padding = axes
    return Geometry(stride, padding, dilation, output_padding, entry(fields, "groups"), entry(fields, "transposed"))


def _from_bytes(stored: Array, dtype: np.dtype[Any]) -> Array:
    is_valid = stored.dtype == np.uint8 and stored.shape[-1:] == (dtype.itemsize,)
    require(is_valid, f"a tensor of {dtype} is not stored as its bytes")
    return stored.view(dtype).squeeze(-1)


def _number(kind: Callable[[str], complex], text: str) -> complex:
    try:
        return kind(text)
    except ValueError as error:
        raise BadFile(f"the artifact's manifest holds {text!r} in place of a number") from error
