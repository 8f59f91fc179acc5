"""Recorded files that were never converted, against the recorded result of stock `convert`. This needs no old torch."""

from pathlib import Path

import numpy as np
import pytest

from qconvert import read
from qconvert.formats.checkpoint.prepared import converted
from qconvert.formats.plain import plain_tensors

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.mark.parametrize("name", ["never_converted", "never_converted_module"])
@pytest.mark.parametrize("path", ["checkpoints/{}.pt", "artifacts/v3/{}.safetensors"])
def test_it_reads_as_the_converted_state_dict(path, name):
    model = read(FIXTURES / path.format(name))
    assert bool(model.lacks) == (name == "never_converted")  # a pickled module has its batch norm's eps
    model = converted(model, {"1.bn": {"eps": 1e-5}}) if model.lacks else model
    got, want = (plain_tensors(each, dequantize=False) for each in (model, read(FIXTURES / "checkpoints/converted.pt")))
    assert list(got) == list(want)
    for key, tensor in want.items():
        assert np.array_equal(got[key].ravel(), tensor.ravel()), key
