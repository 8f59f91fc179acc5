"""The package as users install it, away from the checkout."""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig

import numpy as np
import pytest
import setuptools
from cases import ROOT, arrays

pytest.importorskip("pip")
OFFLINE = "--no-deps", "--no-index", "--no-build-isolation"


def python(*arguments, **options):
    finished = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stderr
    return finished


def copy_of_sources(folder):
    """A build writes into its source tree, and would reuse the kernels that it finds compiled there."""
    shutil.copytree(ROOT / "qconvert", folder / "source/qconvert", ignore=shutil.ignore_patterns("*.so", "*.pyd"))
    for name in "pyproject.toml", "setup.py", "README.md", "LICENSE":
        shutil.copy(ROOT / name, folder / "source")
    return folder / "source"


def wheel(folder):
    """Built from a source distribution, as a release is."""
    build = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
    python("-c", build, folder, cwd=copy_of_sources(folder))
    python("-m", "pip", "wheel", *OFFLINE, "--wheel-dir", folder, next(folder.glob("*.tar.gz")))
    return next(folder.glob("*-abi3-*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a clone")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source, has_compiler", [(wheel, True), (git_url, True), (copy_of_sources, False)])
def test_it_does_the_main_job(source, has_compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("QCONVERT_CFLAGS", "-O0")  # which compiles fastest
    if not has_compiler:
        monkeypatch.setenv("CC", "false")
    site, digits = tmp_path / "site", ROOT / "fixtures/digits"
    python("-m", "pip", "install", *OFFLINE, "--target", site, source(tmp_path))
    assert (site / "qconvert/py.typed").exists()
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert python("-c", "import qconvert; print(qconvert.__file__)", **away).stdout.startswith(str(site))
    run = python(
        site / "bin/qconvert", "run", digits / "digits.pt", "--input", digits / "images.npz", "-o", "y.npz", **away
    )
    assert ("backend native" in run.stderr) == has_compiler
    assert run.stderr.count("falls back to") == (not has_compiler)
    assert np.mean(arrays(tmp_path / "y.npz")[0].argmax(1) == np.load(digits / "labels.npy")) > 0.97


@pytest.mark.parametrize("is_free_threaded", [False, True])
def test_free_threaded_python_is_not_asked_for_the_limited_api(is_free_threaded, monkeypatch):
    given = {}
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", int(is_free_threaded))
    monkeypatch.setattr(setuptools, "setup", given.update)
    runpy.run_path(ROOT / "setup.py")
    (extension,) = given["ext_modules"]
    asks = extension.py_limited_api, bool(extension.define_macros), "bdist_wheel" in given["options"]
    assert asks == (not is_free_threaded,) * 3
