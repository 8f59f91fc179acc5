"""State that a float class keeps outside its modules is refused, and neither frozen nor left changed."""

import functools
import threading

import pytest
import small_models
import torch
from small_models import Base, X, opened, run_file

from qconvert.errors import Unsupported
from qconvert.export.exporter import export

pytestmark = [
    pytest.mark.old_kernels,
    pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning"),
]
MEMORY, CACHE, LOG = {}, {}, []
FIRST, CALLS, PEAK, LOCAL = None, 0, torch.ones(()), threading.local()


def in_dict(x):
    return MEMORY.setdefault("first", x.clone())


def in_global(x):
    global FIRST
    FIRST = x if FIRST is None else FIRST
    return FIRST


def in_counter(x):
    global CALLS
    CALLS += 1
    return x * (CALLS > 1000)


def in_place(x):
    return PEAK.clamp_(min=x.max())


def in_function(x):
    return vars(in_function).setdefault("first", x)


def in_default(x, seen=[]):  # noqa: B006
    seen.append(x)
    return seen[0]


def in_module(x):
    if not hasattr(small_models, "first"):
        small_models.first = x
    return small_models.first


def in_thread(x):
    return vars(LOCAL).setdefault("first", x)


def make_closure():
    first = None

    def in_closure(x):
        nonlocal first
        first = x if first is None else first
        return first

    return in_closure


class Slotted:
    __slots__ = ("first",)

    def __call__(self, x):
        self.first = getattr(self, "first", x)
        return self.first


class Shared:
    first = None

    @classmethod
    def in_class(cls, x):
        cls.first = x if cls.first is None else cls.first
        return cls.first


def subtracting(remember):
    class Model(Base):
        @torch.no_grad()
        def forward(self, x):
            return self.fc(self.centered(x))

        def centered(self, x):
            return x - remember(x) / 2

    return Model


@pytest.mark.parametrize(
    ("remember", "name"),
    [
        (in_dict, "MEMORY"),
        (functools.partial(in_global), "FIRST"),
        (in_counter, "CALLS"),
        (in_place, "PEAK"),
        (in_function, "in_function.first"),
        (in_default, "in_default"),
        (in_module, "small_models.first"),
        (in_thread, "LOCAL.first"),
        (make_closure(), "in_closure.first"),
        (Slotted(), "remember.first"),
        (Shared.in_class, "Shared.first"),
    ],
)
def test_state_outside_the_model_is_refused_by_name(remember, name, tmp_path):
    compiled, _ = opened(subtracting(remember), "state dict", tmp_path)
    with pytest.raises(Unsupported, match=f"outside the model, in .*{name}"):
        export(compiled, tmp_path / "model.onnx", [X])
    assert [each.name for each in tmp_path.iterdir()] == ["source.pt"]
    assert (MEMORY, FIRST, CALLS, PEAK, Shared.first) == ({}, None, 0, 1, None)


class Registry(dict):
    """As one in transformers, it changes what `get` takes."""

    def get(self, key):
        return self[key]


REGISTRY = Registry(gain=1.0)


def cached_and_logged(x):
    LOG.append(x)
    if "ramp" not in CACHE:
        CACHE["ramp"] = torch.arange(4.0) * REGISTRY.get("gain")
    return CACHE["ramp"]


def test_a_cache_and_a_log_outside_the_model_are_no_state(tmp_path):
    compiled, model = opened(subtracting(cached_and_logged), "state dict", tmp_path)
    done = export(compiled, path := tmp_path / "model.onnx", [X])
    assert done.inputs == {"x": (None, 4)} and not LOG and X.numpy().tobytes() not in path.read_bytes()
    x = torch.linspace(-2, 3, 20).view(5, 4)
    torch.testing.assert_close(run_file(path, x)[0], model(x))
