"""A server holds each weight once, and `load` has prepared it."""

import gc
import tracemalloc

import pytest
import torch
from torch import nn
from torch.ao import quantization

import qconvert

pytestmark = [pytest.mark.old_kernels, pytest.mark.filterwarnings("ignore")]
WEIGHT_BYTES = 1 << 22


def table():
    model = nn.Sequential(nn.EmbeddingBag(WEIGHT_BYTES // 512, 512, mode="sum"))
    qconfigs = {nn.EmbeddingBag: quantization.float_qparams_weight_only_qconfig}
    return quantization.quantize_dynamic(model, qconfigs), torch.arange(6).view(2, 3)


def linear():
    return quantization.quantize_dynamic(nn.Sequential(nn.Linear(2048, WEIGHT_BYTES // 2048))), torch.ones(2, 2048)


@pytest.mark.parametrize("make", [table, linear])
def test_weights_are_in_memory_once_and_no_call_copies_them(make, tmp_path):
    """tracemalloc sees the file's bytes and NumPy's arrays, which is where weights are."""
    stock, x = make()
    torch.jit.trace(stock, x).save(path := tmp_path / "model.pt")
    qconvert.load(path, backend="native")(x)  # for its imports
    gc.disable()
    tracemalloc.start()
    try:
        model = qconvert.load(path, backend="native")
        loaded = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        model(x), model(x[:1])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert WEIGHT_BYTES <= loaded < 1.3 * WEIGHT_BYTES and peak - loaded < 0.3 * WEIGHT_BYTES
