"""Average pooling and `mean` against torch 2.13, bit for bit, on each of its kernels."""

import pytest
import torch
from draws import Draw, call_ours, call_stock

from qconvert.backends import averages
from qconvert.runtime import QTensor

pytestmark = pytest.mark.filterwarnings("ignore")


def image(d, rank):
    """Odd zero points and even windows make ties. 35 channels leave some over after torch's vector loop."""
    x = d.q(2, d.pick(1, 3, 35), *d.ints(rank, 4, 7), dtype=d.pick(torch.uint8, torch.uint8, torch.int8))
    return x.contiguous(memory_format=torch.channels_last_3d) if rank == 3 and d.flag() else x


def window(d, rank, engine):
    takes_all_options = engine != "qnnpack"  # qnnpack's kernel always counts the padding, and takes no divisor
    divisor = [d.pick(None, 6) if takes_all_options else None] * (rank > 1)
    kernel, stride, padding = d.ints(rank, 2, 4), d.ints(rank, 1, 2), d.ints(rank, 0, 1)
    return [kernel, stride, padding, d.flag(), d.flag() or not takes_all_options, *divisor]


CALLS = {
    **{
        f"avg_pool{rank}d": lambda d, engine, rank=rank: [image(d, rank), *window(d, rank, engine)]
        for rank in (1, 2, 3)
    },
    **{
        f"adaptive_avg_pool{rank}d": lambda d, _, rank=rank: [image(d, rank), d.pick([1] * rank, d.ints(rank, 1, 3))]
        for rank in (1, 2, 3)
    },
    "mean": lambda d, _: [image(d, 2), d.pick([2, 3], [-1, -2], [3], [1], [0, 2], [1, 2, 3]), d.flag()],
}


@pytest.mark.old_kernels(since="2.13", before="rounds ties otherwise")
@pytest.mark.parametrize("engine", ["fbgemm", "qnnpack"])
@pytest.mark.parametrize("name", CALLS)
def test_exact_averages_as_torch_does(name, engine):
    if name.startswith("avg_pool") and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("torch's ties in channels-last pooling depend on the width of the CPU's vectors")
    torch.backends.quantized.engine = engine
    for seed in range(150):
        arguments = CALLS[name](Draw(seed), engine)
        ours, stock = call_ours(f"aten::{name}", arguments, "exact", engine), call_stock(f"aten::{name}", arguments)
        assert torch.equal(ours[0].data, stock[0].int_repr()), seed


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
def test_the_shortcut_for_a_whole_image_equals_the_general_case(dtype, monkeypatch):
    low, images = torch.iinfo(dtype).min, []
    for size in [(1, 1), (1, 2), (2, 2), (2, 3), (7, 7), (10, 10), (13, 14), (256, 256)]:  # even counts make ties
        data = torch.randint(low, low + 256, (1 if size[0] > 99 else 40, *size, 16), dtype=dtype).permute(0, 3, 1, 2)
        images += [QTensor(data, 0.1, low + zero_point) for zero_point in (0, 63, 255)]
    assert all(averages._is_small_and_vectorized(x.data) for x in images)
    monkeypatch.setattr(averages, "_is_small_and_vectorized", lambda data: False)
    for x in images:
        assert torch.equal(averages._global_average(x), averages.adaptive_avg_pool(x, [1, 1], "fbgemm")), x.shape
