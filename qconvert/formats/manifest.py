"""A `Model` as JSON and named tensors in an engine's layout, and back."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from qconvert import limits
from qconvert.engines import ENGINES, Engine
from qconvert.engines.base import Outline
from qconvert.errors import BadFile, Unsupported, about, malformed
from qconvert.formats.containers import FLOAT8_DTYPES
from qconvert.formats.files import tensor_name
from qconvert.model import (
    Convolution,
    Embedding,
    Geometry,
    HalfLinear,
    Layer,
    Linear,
    Model,
    Origin,
    QuantizedArray,
    RecurrentCell,
    SparseLinear,
)
from qconvert.model.arrays import Array, named_dtype, require
from qconvert.model.tree import join, layer_name
from qconvert.script.program import Program
from qconvert.script.values import Device, EnumMember, Instance, NamedValues

SPARSE_TENSORS = ("row_starts", "columns", "blocks")
# The safetensors library cannot give these back to NumPy, so they are stored as bytes along one more axis.
BYTEWISE_DTYPES = ("complex128", *FLOAT8_DTYPES)


def describe(model: Model, engine: Engine) -> tuple[dict[str, Any], dict[str, Array]]:
    writer = _Writer(engine)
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
    return described, writer.tensors


def restore(described: dict[str, Any], tensors: dict[str, Array]) -> Model:
    if described["engine"] not in ENGINES:
        raise Unsupported(f"the artifact is for the unknown engine {described['engine']!r}", "Upgrade qconvert.")
    reader = _Reader(ENGINES[described["engine"]], tensors)
    for entry in described["objects"]:
        reader.objects.append(reader.object(entry))
    root, program = reader.value(described["root"]), described["program"]
    require(isinstance(root, Instance), "the artifact holds no module")
    require(all(type(version) is int for version in described["versions"].values()), "a module version is no number")
    return Model(
        root,
        Origin(**described["origin"]),
        None if program is None else Program(program["sources"], int(program["version"])),
        [reader.value(value) for value in described["constants"]],
        described["versions"],
        {name: reader.counted(tensor).tobytes() for name, tensor in described["extra_files"].items()},
        reader.engine.name,
    )


class _Writer:
    """Modules and layers go into `objects`, children first, and are referred to by index: they can be shared."""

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
        if isinstance(layer, Convolution) and not geometry:  # without groups and transposition there is no layout
            return fields, tensors | {"weight": self.engine.stored(layer.weight.values)}
        return fields, tensors | self.engine.pack(layer)

    def _named(self, tensors: dict[str, Array], path: str) -> dict[str, str]:
        return {part: self.tensor(array, join(path, part)) for part, array in tensors.items()}


def _quantized_parts(array: QuantizedArray) -> tuple[dict[str, Any], dict[str, Array]]:
    tensors = {"weight": array.values, "weight_scale": array.scale, "weight_zero_point": array.zero_point}
    return {"axis": array.axis, "bits": array.bits}, tensors


class _Reader:
    def __init__(self, engine: Engine, tensors: dict[str, Array]) -> None:
        self.engine, self.tensors = engine, tensors
        self.objects: list[Any] = []
        self._depth = limits.Budget(limits.NESTING)
        # Many layers could name one tensor, and each would unpack a copy.
        self._bytes = limits.Budget(limits.VIEW_BYTES)
        self._bytes.spend(-2 * sum(tensor.nbytes for tensor in tensors.values()))

    def counted(self, name: str) -> Array:
        self._bytes.spend(self.tensors[name].nbytes)
        return self.tensors[name]

    def value(self, entry: Any) -> Any:
        if not isinstance(entry, list | dict):
            return entry
        self._depth.spend()
        value = self._nested_value(entry)
        self._depth.spend(-1)
        return value

    def _nested_value(self, entry: Any) -> Any:
        match entry:
            case list():
                return [self.value(item) for item in entry]
            case {"object": int(index)}:
                return self.objects[index]
            case {"tensor": str(name), "dtype": str(dtype)} if dtype in BYTEWISE_DTYPES:
                return self.tensors[name].view(named_dtype(dtype)).squeeze(-1)
            case {"tensor": str(name)}:
                return self.tensors[name]
            case {"tuple": items, "fields": fields}:
                return NamedValues(self.value(items), fields)
            case {"tuple": items}:
                return tuple(self.value(items))
            case {"dict": pairs}:
                return {self.value(key): self.value(item) for key, item in pairs}
            case {"float": str(text)}:
                return float(text)
            case {"complex": str(text)}:
                return complex(text)
            case {"device": str(name)}:
                return Device(name)
            case {"enum": [str(class_name), str(name), int() | float() | str() as value]}:
                return EnumMember(class_name, name, value)
        raise BadFile("the artifact's manifest holds a value of an unknown kind")

    def object(self, entry: dict[str, Any]) -> Any:
        if entry["kind"] == "module":
            return Instance(str(entry["class"]), {name: self.value(item) for name, item in entry["attributes"].items()})
        if entry["kind"] == "recurrent cell":
            return RecurrentCell(self.value(entry["ih"]), self.value(entry["hh"]), bool(entry["reduce_range"]))
        tensors = {part: self.counted(name) for part, name in entry["tensors"].items()}
        with about(layer=str(entry.get("name", ""))), malformed("its entry in the manifest"):
            return self._layer(entry, tensors)

    def _layer(self, entry: dict[str, Any], tensors: dict[str, Array]) -> Any:
        bias = tensors.get("bias")
        if entry["kind"] == HalfLinear.kind:
            return HalfLinear(tensors["weight"], bias)
        scale, zero_point = tensors["weight_scale"], tensors["weight_zero_point"]
        if entry["kind"] == SparseLinear.kind:
            (rows, columns), (starts, indices, blocks) = entry["shape"], (tensors[name] for name in SPARSE_TENSORS)
            return SparseLinear((rows, columns), starts, indices, blocks, scale, zero_point, bias, entry["dynamic"])
        if entry["kind"] in ("quantized tensor", Embedding.kind):
            array = QuantizedArray(tensors["weight"], scale, zero_point, entry["axis"], entry["bits"])
            return Embedding(array) if entry["kind"] == Embedding.kind else array
        is_linear = {Linear.kind: True, Convolution.kind: False}[entry["kind"]]
        fields: dict[str, Any] = {
            name: tuple(part) if isinstance(part, list) else part for name, part in (entry["geometry"] or {}).items()
        }
        outline = Outline(tuple(entry["shape"]), Geometry(**fields) if fields else None)
        has_layout = is_linear or outline.geometry
        values = self.engine.unpack(tensors, outline) if has_layout else self.engine.restored(tensors["weight"])
        require(values.shape == outline.shape, "its weight does not have the shape that the manifest gives")
        weight = QuantizedArray(values, scale, zero_point - self.engine.offset, entry["axis"])
        layer = Linear(weight, bias) if is_linear else Convolution(weight, bias, outline.geometry)
        # A program that takes the sums and the padding on trust must compute what qconvert does.
        for part, expected in self.engine.pack(layer).items() if has_layout else ():
            require(np.array_equal(tensors[part], expected), f"its stored {part} does not agree with its weight")
        return layer
