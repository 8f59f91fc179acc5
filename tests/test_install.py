"""The package as users install it, away from the checkout."""

import os
import subprocess
import sys

import pytest
from cases import ROOT

pytest.importorskip("pip")


def python(*arguments, **options):
    finished = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def wheel(folder):
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a clone")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_does_the_main_job(source, tmp_path):
    site = tmp_path / "site"
    python(
        "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, source(tmp_path)
    )
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert python("-c", "import qconvert; print(qconvert.__file__)", **away).startswith(str(site))
    assert "version" in python(site / "bin/qconvert", "--version", **away)
    assert "%  qconvert" in python(ROOT / "fixtures/digits/demo.py", **away)
