"""The golden files: seeded arguments for each row of `operator_rows`, with the results of stock torch 2.13.

fixtures/make_operator_results.py writes them. Loading needs no quantized dtype or kernel of torch, and no pickle.
One file is JSON, in which an object like {"$tensor": [...]} stands for a value that JSON lacks. The other holds the
bytes of the tensors, each in row-major order.
"""

import json
import lzma
import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from cases import ROOT
from draws import Made

from qconvert.model import Embedding, QuantizedArray
from qconvert.script.values import DTYPE_NAMES
from qconvert.tensors import QTensor

CALLS_FILE, TENSORS_FILE = ROOT / "fixtures/operators/calls.json.xz", ROOT / "fixtures/operators/tensors.bin.xz"


@dataclass
class Call:
    arguments: list
    results: list  # the flattened result, then the tensors of the first argument as they are after the call
    float_step: float  # the size of one quantization step in a float result, or 0


@dataclass
class GoldenRow:
    id: str
    name: str
    engine: str
    encoded_calls: list
    data: bytes

    def calls(self):
        """One for each seed."""
        return [Call(**self._decode(call)) for call in self.encoded_calls]

    def _decode(self, value):
        match value:
            case {"$tensor": [dtype, shape, strides, offset]}:
                array = np.frombuffer(self.data, dtype, math.prod(shape), offset).reshape(shape)
                tensor = torch.from_numpy(array.copy())
                return torch.empty_strided(shape, strides, dtype=tensor.dtype).copy_(tensor)
            case {"$quantized": parts}:
                return QTensor(*self._decode(parts))
            case {"$made": [name, args]}:
                return Made(name, self._decode(args))
            case {"$table": [name, *arrays, axis, bits]}:
                arrays = [tensor.numpy() for tensor in self._decode(arrays)]
                return Made(name, [], Embedding(QuantizedArray(*arrays, axis, bits)))
            case {"$dtype": [name]}:
                return getattr(torch, name, DTYPE_NAMES.index(name))  # TorchScript's number, if torch has dropped it
            case dict():
                return {key: self._decode(item) for key, item in value.items()}
            case list():
                return [self._decode(item) for item in value]
        return value


def parse_rows(text, data):
    return [GoldenRow(row["id"], row["name"], row["engine"], row["calls"], data) for row in json.loads(text)]


@cache
def golden_rows():
    return parse_rows(*(lzma.decompress(path.read_bytes()) for path in (CALLS_FILE, TENSORS_FILE)))


def row_id(row):
    return row.id
