"""Seeded arguments for quantized operators, and the two ways to call one: in stock torch and in qconvert."""

import random
from dataclasses import dataclass, replace

import torch

from qconvert.backends import choose_backend
from qconvert.engines import ENGINES
from qconvert.model import Embedding, QuantizedArray
from qconvert.runtime.builder import GraphBuilder
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.script.values import leaves, map_leaves
from qconvert.tensors import QTensor, to_runtime

CPU = torch.device("cpu")


@dataclass
class Made:
    """A packed layer, which torch and qconvert each build by calling their own operator `name` on `args`."""

    name: str
    args: list
    ours: object = None  # if set, qconvert is given this instead of calling the operator


class Draw:
    def __init__(self, seed):
        self.random = random.Random(seed)
        torch.manual_seed(seed)

    def pick(self, *options):
        return self.random.choice(options)

    def flag(self):
        return self.pick(False, True)

    def maybe(self, value):
        return self.pick(None, value, value)

    def number(self):
        return round(self.random.uniform(-3, 3), 2)

    def ints(self, count, low, high):
        return [self.random.randint(low, high) for _ in range(count)]

    def qparams(self, scale=0.05):
        return scale * self.random.uniform(0.5, 1.5), self.random.randint(40, 127)

    def floats(self, *shape):
        """Drawn as doubles, because the last bits of a float32 `randn` depend on the CPU."""
        return torch.randn(shape, dtype=torch.float64).float()

    def q(self, *shape, dtype=torch.uint8, qparams=None, top=255):
        """A quantized tensor, in either memory format."""
        shape = shape or (2, 19, 5, 6)
        data = (torch.randint(top + 1, shape) - 128 * (dtype != torch.uint8)).to(dtype)
        if len(shape) == 4 and self.flag():
            data = data.contiguous(memory_format=torch.channels_last)
        scale, zero_point = qparams or self.qparams()
        return torch._make_per_tensor_quantized_tensor(data, scale, zero_point - 128 * (dtype == torch.int8))

    def any_q(self, *shape):
        return self.q(*shape, dtype=self.pick(torch.uint8, torch.uint8, torch.int8))

    def alike(self, count, *shape, qparams=None):
        dtype = self.pick(torch.uint8, torch.uint8, torch.int8, torch.int32)
        return [self.q(*shape, dtype=dtype, qparams=qparams) for _ in range(count)]

    def spatial(self, rank):
        return self.q(2, self.pick(3, 19), *self.ints(rank, 6, 8))

    def weight(self, *shape, per_channel=None, symmetric=False):
        """An int8 weight whose values are small enough that no CPU's kernels saturate."""
        data, count = torch.randint(-60, 61, shape, dtype=torch.int8), shape[0]
        zero_points = torch.randint(-3, 4, (count,)) * (not symmetric and self.flag())
        if self.flag() if per_channel is None else per_channel:
            return torch._make_per_channel_quantized_tensor(data, torch.rand(count) * 0.002 + 0.001, zero_points, 0)
        return torch._make_per_tensor_quantized_tensor(data, 0.002, int(zero_points[0]))

    def linear(self, outputs=9, inputs=12, **options):
        return Made("quantized::linear_prepack", [self.weight(outputs, inputs, **options), self.bias(outputs)])

    def half_linear(self, outputs=9, inputs=12):
        return Made("quantized::linear_prepack_fp16", [self.floats(outputs, inputs), self.bias(outputs)])

    def sparse_linear(self, per_channel=None):
        weight = self.weight(8, 12, per_channel=per_channel, symmetric=True)
        values = weight.dequantize() * (torch.rand(8, 3) < 0.6).repeat_interleave(4, 1)
        return Made("sparse::qlinear_prepack", [weight.clone().copy_(values), self.floats(8), 1, 4])

    def bias(self, count):
        return self.maybe(self.floats(count))

    def convolution(self, rank, transposed=False, **options):
        """A convolution with 6 input and 6 output channels."""
        groups, stride = self.pick(1, 2, 6), self.ints(rank, 1, 2)
        options |= {"per_channel": False} if transposed else {}
        weight = self.weight(6, 6 // groups, *self.ints(rank, 1, 3), **options)
        output_padding = [[self.random.randrange(step) for step in stride]] * transposed
        geometry = [stride, self.ints(rank, 0, 1), *output_padding, self.ints(rank, 1, 2), groups]
        return Made(f"quantized::conv{'_transpose' * transposed}{rank}d_prepack", [weight, self.bias(6), *geometry])

    def table(self, dtype):
        values = self.floats(10, 16)
        low, span = values.amin(1), values.amax(1) - values.amin(1)
        scale = span / (255 if dtype == torch.quint8 else 15)
        weight = torch.quantize_per_channel(values, scale, -low / scale, 0, dtype)
        if dtype == torch.quint8:
            return Made("quantized::embedding_bag_prepack", [weight])
        # The runtime has no 4-bit tensors, only 4-bit layers, so our layer is built here.
        array = QuantizedArray(weight.int_repr().view(10, 8).numpy(), scale.numpy(), (-low / scale).numpy(), 0, bits=4)
        return Made("quantized::embedding_bag_prepack", [weight], Embedding(array))

    def bags(self):
        """The arguments of an embedding bag operator that come after the table."""
        offsets, last = torch.tensor([0, 2, 2, 5]), self.flag()
        indices, dtype = torch.randint(10, (7,)), self.pick(torch.int32, torch.int64)
        offsets = torch.cat([offsets, torch.tensor([7])]) if last else offsets
        return [indices.to(dtype), offsets.to(dtype), False, 0, False, self.maybe(torch.rand(7)), None, last]


def call_stock(name, arguments):
    """The result, and the first argument as it is afterwards."""

    def call(name, *args, **kwargs):
        namespace, _, short_name = name.partition("::")
        if namespace == "method":
            return getattr(args[0], short_name)()
        return getattr(getattr(torch.ops, namespace), short_name)(*args, **kwargs)

    return _called(call, copy_of, name, arguments)


def call_ours(name, arguments, backend, engine):
    backend = choose_backend(backend, ENGINES[engine], CPU) if isinstance(backend, str) else backend
    return call_with(Dispatcher(backend), name, arguments)


def feeding(interpreter):
    """A dispatcher whose nodes this interpreter runs."""
    return Dispatcher(interpreter.backend, builder=GraphBuilder(interpreter, [], lambda tensor: True))


def call_with(ops, name, arguments):
    return _called(ops.call, lambda value: to_runtime(copy_of(value), ops.backend.device), name, arguments)


def copy_of(value):
    """Operators may write to their arguments. Torch cannot clone an embedding table, which none writes to."""
    if isinstance(value, QTensor):
        return replace(value, data=value.data.clone())
    is_table = getattr(value, "is_quantized", False) and value.qscheme() == torch.per_channel_affine_float_qparams
    return value.clone() if isinstance(value, torch.Tensor) and not is_table else value


def _called(call, convert, name, arguments):
    def made(value):
        if not isinstance(value, Made):
            return convert(value)
        return (convert is not copy_of and value.ours) or call(value.name, *map_leaves(made, value.args))

    args = map_leaves(made, list(arguments))
    kwargs = args.pop() if args and isinstance(args[-1], dict) else {}
    result = call(name, *args, **kwargs)
    written = [value for value in leaves(args[0]) if isinstance(value, torch.Tensor | QTensor)]
    return [*leaves(result), *written]
