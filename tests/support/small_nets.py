"""Small models whose layers restrict the sizes of their input."""

import torch
from torch import nn


def scripted(body, parameters="x", **attributes):
    """A module with these attributes, and a `forward` whose statements are separated by semicolons."""
    module = type("Defined", (nn.Module,), {})()
    for name, value in attributes.items():
        setattr(module, name, value)
    module = torch.jit.script(module.eval())
    module.define(f"def forward(self, {parameters}):\n    " + body.replace("; ", "\n    ") + "\n")
    return module


class LeNet(nn.Module):
    """With 400 features it is for images of 32x32. It also runs on 224x224, and then gives many rows for each."""

    def __init__(self, features=400):
        super().__init__()
        self.first, self.second, self.last = nn.Conv2d(3, 6, 5), nn.Conv2d(6, 16, 5), nn.Linear(features, 10)
        self.features = features

    def forward(self, x):
        x = torch.max_pool2d(self.second(torch.max_pool2d(self.first(x), 2)), 2)
        return self.last(x.view(-1, self.features))


def saved(model, example=None):
    """Scripts the model, or traces it if there is an example."""
    model = model.eval()
    (torch.jit.script(model) if example is None else torch.jit.trace(model, example)).save("m.pt")
    return "m.pt"
