"""Runs an operator on the exact backend, and a native program on every instruction set, to compare their bits."""

import ctypes
import mmap
from contextlib import contextmanager

import numpy as np
import torch

from qconvert.backends import choose_backend
from qconvert.backends.native import programs as native
from qconvert.backends.native.programs import movement, program
from qconvert.backends.native.programs.values import extent, memory_order
from qconvert.engines import ENGINES
from qconvert.runtime import QTensor
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.tensors import data_of

ISAS = native.available_isas()
THREADS = (1, 3, 3)  # for each call of a program
ENGINE_NAMES = ("x86", "fbgemm", "qnnpack", "onednn")


class Draw:
    """Seeded random choices."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def sizes(self, count, low, high):
        return tuple(self.random.integers(low, high + 1, count).tolist())

    def qparams(self, scale=0.03):
        """Powers of two put many results on ties."""
        scale *= self.random.uniform(0.5, 2)
        return native.ByteQParams(self.pick(scale, 2.0 ** round(np.log2(scale))), self.pick(0, 57, 128, 255))

    def layout(self, array):
        """A tensor of the same values: contiguous, with its axes in any order, or with gaps."""
        order = self.pick(range(array.ndim), self.random.permutation(array.ndim))
        tensor = torch.from_numpy(array).permute(*order).contiguous().permute(*np.argsort(order))
        return self.pick(tensor, tensor, tensor, tensor.repeat_interleave(2, -1)[..., ::2])

    def quantized(self, shape, qparams=None):
        return QTensor(self.layout(self.random.integers(0, 256, shape, np.uint8)), *(qparams or self.qparams()))

    def floats(self, shape, scale=1.0):
        return self.layout((self.random.standard_normal(shape) * scale).astype(np.float32))

    def resized(self, *tensors, axes):
        """Other values in the same memory format, with each of these axes longer unless it has a size of 1.

        `axes` count from the end, so that tensors which broadcast grow alike.
        """
        growth = {axis: self.sizes(1, 0, self.pick(1, 2, 7))[0] for axis in axes}

        def resized(x):
            data, order = data_of(x), memory_order(x.shape, data_of(x).stride())
            shape = [size + growth.get(axis, 0) * (size > 1) for axis, size in enumerate(data.shape, -data.ndim)]
            values = data.flatten()[self.random.integers(data.numel(), size=shape)].permute(*order).contiguous()
            if extent(data.shape, data.stride()) > data.numel():
                values = values.permute(*np.argsort(order)).repeat_interleave(2, -1)[..., ::2].permute(*order)
            values = values.permute(*np.argsort(order))
            return x.with_data(values) if isinstance(x, QTensor) else values

        return [resized(x) for x in tensors]


def exact_backend(engine):
    return choose_backend("exact", ENGINES[engine], torch.device("cpu"))


def exact(engine, name, *args):
    """A torch operator, by name, on the exact backend."""
    return Dispatcher(exact_backend(engine), {}).call(name, *args)


def exact_dynamic(engine, x, layer, reduce_range):
    return exact_backend(engine).dynamic(layer, x, reduce_range)(x)


def guarded(nbytes):
    """Bytes that end where unreadable memory begins, so that going past them crashes, also without a sanitizer."""
    size = nbytes + -nbytes % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    memory[:size] = 0xA5
    return memory[size - nbytes : size]


def view(memory, shape, strides, dtype):
    return np.ndarray(shape, dtype, memory, 0, [stride * dtype.itemsize for stride in strides])


def declare(builder, x):
    data, qparams = (x.data, native.ByteQParams(x.scale, x.zero_point)) if isinstance(x, QTensor) else (x, None)
    return builder.input(*builder.layout(data.shape, data.stride()), data.numpy().dtype, qparams)


def array_of(x):
    return data_of(x).numpy()


@contextmanager
def torch_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def compiled(build, inputs, isa):
    """The program of `build(builder, *values)` for an example, and its result."""
    builder = native.Builder(isa)
    result = movement.output(builder, build(builder, *(declare(builder, x) for x in inputs)))
    builder.work += 1 << 20  # so that it uses threads, however small it is
    return builder.build(), result


def run(built, result, inputs, threads):
    """None if the program does not take these inputs."""
    layouts = [(tuple(data_of(x).shape), data_of(x).stride()) for x in inputs]
    if (reshaped := built.reshape([part for layout in layouts for part in layout], threads)) is None:
        return None
    layouts, dtypes = [*layouts, reshaped[1]], [*(array_of(x).dtype for x in inputs), result.dtype]
    memories = [guarded(extent(*layout) * dtype.itemsize) for layout, dtype in zip(layouts, dtypes, strict=True)]
    *given, output = (view(memory, *at, dtype) for memory, at, dtype in zip(memories, layouts, dtypes, strict=True))
    for array, x in zip(given, inputs, strict=True):
        array[...] = array_of(x)
    with torch_threads(threads):
        program.run(reshaped[0], [(memory.ctypes.data, memory.nbytes) for memory in memories])
    return output


def assert_same_bits(reference, build, *inputs, growing=(), draw=None, is_one_program=True):
    """Calls one program several times, each with other sizes along the axes that are `growing`."""
    assert ISAS, "the native kernels are not built"
    calls = [inputs, *(draw.resized(*inputs, axes=growing) if growing else inputs for _ in THREADS[1:])]
    results = [reference(*call) for call in calls]
    for isa in ISAS:
        built, result = compiled(build, inputs, isa)
        for call, expected, threads in zip(calls, results, THREADS, strict=True):
            if (output := run(built, result, call, threads)) is None:
                assert not is_one_program, "the program does not take other sizes"
                output = run(*compiled(build, call, isa), call, threads)
            np.testing.assert_array_equal(output, array_of(expected), f"{isa.name}, {threads} threads", strict=True)
            assert result.qparams == ((expected.scale, expected.zero_point) if isinstance(expected, QTensor) else None)


def all_axes(x):
    return range(-x.ndim, 0)


def batch_and_pixels(x):
    return [axis for axis in all_axes(x) if axis != 1 - x.ndim]
