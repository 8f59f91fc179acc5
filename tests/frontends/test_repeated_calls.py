"""Later calls run a captured graph. They must give what the model's own code gives."""

import contextlib
from collections import OrderedDict

import pytest
import torch
from torch import Tensor, nn

import qconvert
from qconvert.errors import BadInput

pytestmark = [pytest.mark.filterwarnings("ignore")]


class Stateful(nn.Module):
    first: list[Tensor]
    second: list[Tensor]

    def __init__(self):
        super().__init__()
        self.unused = torch.ao.nn.quantized.dynamic.Linear(4, 4)
        self.first, self.second, self.total = [torch.zeros(2)], [torch.zeros(2)], torch.zeros(2)
        self.layers = nn.Sequential(OrderedDict(relu=nn.ReLU()))

    def forward(self, x, index):
        self.total = self.total + 1
        return self.total + x[index]

    @torch.jit.export
    def share(self):
        self.second = self.first

    @torch.jit.export
    def put(self, x):
        self.first[0] = x
        return self.second[0]

    @torch.jit.export
    def compare(self, x, y):
        return x + 1 if x is y else x - y

    @torch.jit.export
    def keep_per_channel(self, x):
        self.total = torch.quantize_per_channel(x, torch.ones(2), torch.zeros(2).long(), 0, torch.qint8)
        return x


def failing_once(model, x, step):
    with contextlib.suppress(RuntimeError, BadInput):
        return model(x, torch.tensor([9 if step == 3 else 0]))


def keeping_per_channel(model, x, step):
    model.total = x
    return model.keep_per_channel(x)


CALLS = {
    "one list in two attributes": lambda model, x, step: model.share() or model.put(x),
    "one tensor twice": lambda model, x, step: model.compare(x, x if step % 2 else -x),
    "an error after an assignment": failing_once,
    "state that is quantized per channel": keeping_per_channel,
}


@pytest.fixture
def stateful(tmp_path):
    torch.jit.script(Stateful().eval()).save(tmp_path / "model.pt")
    return tmp_path / "model.pt"


@pytest.mark.old_kernels
@pytest.mark.parametrize("name", CALLS)
def test_torchscript_with_state(name, stateful):
    models = qconvert.load(stateful), torch.jit.load(stateful)
    results = [[CALLS[name](model, torch.tensor([step + 1.0, 1]), step) for step in range(6)] for model in models]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.old_kernels
def test_a_module_list_is_iterated_and_another_module_is_not(stateful):
    model = qconvert.load(stateful)
    assert [each.original_name for each in model.layers] == [type(each).__name__ for each in Stateful().layers]
    with pytest.raises(TypeError, match="iterated"):
        list(model)
