import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side

import gc
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, settings

from qconvert.cli import main

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

HAS_OLD_KERNELS = torch.__version__ < "2.15"


def pytest_collectstart():
    torch.manual_seed(0)  # for the layers and tensors that a test file makes when it is imported


def pytest_collection_finish():
    """Exporting makes many objects, and each full collection would scan all of torch and every test again."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_sessionfinish():
    gc.unfreeze()  # or extension modules report what was frozen as leaked


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("old_kernels") and not HAS_OLD_KERNELS:
        pytest.skip("needs the quantized kernels and the TorchScript loader of an older torch")
    for marker in item.iter_markers("old_kernels"):
        if torch.__version__ < marker.kwargs.get("since", "0"):
            pytest.skip(f"before {marker.kwargs['since']}, stock torch {marker.kwargs['before']}")


@pytest.fixture(autouse=True)
def seeded():
    """What a test draws must not depend on which tests its worker ran before."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def usual_engine():
    engine = torch.backends.quantized.engine
    yield
    torch.backends.quantized.engine = engine


@dataclass
class Finished:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and checks its exit status."""

    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        finished = Finished(stop.value.code, *capsys.readouterr())
        assert finished.status == status, finished.err + finished.out
        return finished

    return run
