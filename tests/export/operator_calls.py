"""A model that makes recorded calls of quantized operators, so that one export holds many of them."""

import torch
from cases import CASES
from draws import CPU, Made, copy_of

import qconvert
from qconvert.backends import choose_backend
from qconvert.engines import ENGINES
from qconvert.runtime import CompiledModel
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.operators.movement import make_quantized
from qconvert.runtime.source import ModelSource
from qconvert.script.values import leaves, map_leaves
from qconvert.tensors import QTensor, data_of, is_channels_last, to_runtime


class Calls(ModelSource):
    """`calls` are pairs of an operator's name and its arguments. Quantized ones, and the first tensor, are inputs."""

    root, named, can_be_replayed = torch.nn.Module(), (), False

    def __init__(self, calls, engine):
        packer = Dispatcher(choose_backend("exact", ENGINES[engine], CPU))

        def made(value):
            if not isinstance(value, Made):
                return to_runtime(copy_of(value), CPU)
            return value.ours or packer.call(value.name, *map_leaves(made, value.args))

        self.calls = [(name, map_leaves(made, list(arguments))) for name, arguments in calls]
        self.operands = [leaf for _, args in self.calls for leaf in leaves(args) if _is_input(leaf, args)]

    def run(self, ops, call):
        given = {}
        for like, x in zip(self.operands, call.args, strict=True):
            if is_channels_last(data_of(like)):
                x = x.movedim(1, -1).contiguous().movedim(-1, 1)
            given[id(like)] = make_quantized(ops, x, like.scale, like.zero_point) if isinstance(like, QTensor) else x
        results = []
        for name, arguments in self.calls:
            args = map_leaves(lambda leaf: given.get(id(leaf), leaf), arguments)
            kwargs = args.pop() if isinstance(args[-1], dict) else {}
            results.append(ops.call(name, *args, **kwargs))
        return results

    def open(self, model):
        return model

    def parameters(self, module, method):
        return dict.fromkeys(f"x{place}" for place in range(len(self.operands)))

    def arguments(self, call):
        return call._replace(args=[each.clone() for each in call.args])

    submodules = methods = move_to = lambda *_: None


def _is_input(leaf, args):
    if isinstance(leaf, QTensor):
        return leaf.axis is None
    return leaf is next((each for each in leaves(args) if isinstance(each, torch.Tensor | QTensor)), None)


def model_of(calls, engine):
    """The model, and its inputs."""
    source, any_model = Calls(calls, engine), qconvert.read(CASES / "torch-2.13/mlp_static/scripted.pt")
    model = CompiledModel(any_model, source, backend="exact", engine=engine)
    return model, [data_of(each).contiguous() for each in source.operands]
