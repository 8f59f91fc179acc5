"""Builds and runs the programs of docs/cpp.md, by that page's own commands."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cases import ROOT

PAGE, DIGITS = (ROOT / "docs/cpp.md").read_text(), ROOT / "fixtures/digits"
PREFIXES = filter(None, [os.environ.get("ONNXRUNTIME_ROOT"), os.environ.get("CONDA_PREFIX"), "/usr/local", "/usr"])


@pytest.mark.slow
@pytest.mark.old_kernels
def test_the_program_gives_the_same_answers_after_the_move(tmp_path):
    prefix = next((each for each in PREFIXES if any(Path(each, "include").rglob("onnxruntime_cxx_api.h"))), None)
    if not (prefix and shutil.which("c++")):
        pytest.skip("needs a C++ compiler, and onnxruntime's headers and library under ONNXRUNTIME_ROOT")
    folder = shutil.copytree(DIGITS, tmp_path / "digits")
    for name, code in re.findall(r"^```cpp\n// (\S+)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE):
        (folder / name).write_text(code)
    commands = "".join(re.findall(r"^```sh\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(
        ["sh", "-ec", commands], cwd=folder, env=os.environ | {"ONNXRUNTIME_ROOT": prefix, "PATH": path}, check=True
    )
    before, after = np.loadtxt(folder / "before.txt"), np.loadtxt(folder / "after.txt")
    assert (before.argmax(1) == np.load(DIGITS / "labels.npy")).mean() > 0.97
    assert np.array_equal(after.argmax(1), before.argmax(1))
    assert np.abs(after - before).max() < 0.01 * np.ptp(before)
