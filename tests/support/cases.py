"""The generated cases in fixtures/cases: what each release of torch saved, and what it computed."""

import json
import zipfile
from pathlib import Path

import numpy as np
import torch

from qconvert.script.values import leaves

ROOT = Path(__file__).parents[2]
CASES = ROOT / "fixtures/cases"
MODELS = sorted(path for path in CASES.glob("*/*/*") if path.suffix in (".pt", ".ptl"))
ARCHIVES = [path for path in MODELS if path.stem in ("scripted", "traced", "frozen", "mobile")]
RUNNABLE = [path for path in ARCHIVES if (path.parent / "outputs.npz").exists()]
CONVNET = CASES / "torch-2.13/convnet"


def case_id(path):
    return str(path.relative_to(CASES))


def settings_of(path):
    return {"tolerance": 0.02} | json.loads((path.parent / "case.json").read_text())


def arrays(path):
    return list(np.load(path).values())


def inputs_of(path):
    return [torch.from_numpy(array) for array in arrays(path.parent / "inputs.npz")]


def assert_recorded_outputs(path, result, tolerance=None):
    """The largest error is at most `tolerance` times the output's range, and the mean error a third of that."""
    tolerance = tolerance or settings_of(path)["tolerance"]
    for got, want in zip(leaves(result), arrays(path.parent / "outputs.npz"), strict=True):
        assert got.shape == want.shape
        error, allowed = np.abs(np.asarray(got) - want), tolerance * np.ptp(want)
        assert error.max() <= allowed and error.mean() <= allowed / 3


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_zip(path, entries, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return path
