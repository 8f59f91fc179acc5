"""Native embedding bags and recurrent layers have the bits of the exact backend, and bags those of stock torch."""

import numpy as np
import pytest
import torch
from native_harness import ISAS, Draw

from qconvert.backends import choose_backend
from qconvert.backends.embedding_tables import Bags, fused_table
from qconvert.backends.native import sequences
from qconvert.engines import ENGINES
from qconvert.model import Linear, QuantizedArray
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.operators.recurrent import rnn_layer

CPU = torch.device("cpu")
EXACT = choose_backend("exact", ENGINES["x86"], CPU)
NAMES = {8: "byte", 4: "4bit", 2: "2bit"}


def drawn_bags(seed, bits):
    """A fused table, and bags of which some are empty."""
    draw, _ = Draw(seed), torch.manual_seed(seed)
    rows, columns = draw.pick(1, 7, 300), draw.pick(4, 12, 16, 60, 64, 68, 200) - draw.pick(0, bits == 8)
    fused = Dispatcher(EXACT).call(f"quantized::embedding_bag_{NAMES[bits]}_prepack", torch.randn(rows, columns))
    ends = torch.randint(0, draw.pick(2, 40), (draw.pick(1, 5, 70),)).cumsum(0)
    indices, offsets = torch.randint(0, rows, (int(ends[-1]),)), torch.cat([torch.tensor([0]), ends])
    weights = draw.pick(None, torch.randn(len(indices)))
    return fused, Bags(indices, draw.pick(offsets, offsets[:-1]), len(ends), weights, False)


@pytest.mark.parametrize("bits", NAMES)
@pytest.mark.parametrize("seed", range(12))
def test_bags(seed, bits):
    fused, bags = drawn_bags(seed, bits)
    if seed % 3 == 0:
        bags = bags._replace(indices=bags.indices.masked_fill(bags.indices % 3 == 1, -1), is_pruned=True)
    table = fused_table(fused, bits)
    for isa in ISAS:
        assert torch.equal(sequences.sum_bags(isa, sequences.native_table(table), bags), EXACT.sum_bags(table, bags))


@pytest.mark.old_kernels
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs fbgemm")
@pytest.mark.parametrize("bits", NAMES)
@pytest.mark.parametrize("seed", range(6))
def test_bags_have_the_bits_of_stock_torch(seed, bits):
    fused, bags = drawn_bags(seed, bits)
    stock = getattr(torch.ops.quantized, f"embedding_bag_{NAMES[bits]}_rowwise_offsets")
    options = {"per_sample_weights": bags.weights, "include_last_offset": len(bags.offsets) > bags.bag_count}
    sums = sequences.sum_bags(ISAS[0], sequences.native_table(table := fused_table(fused, bits)), bags)
    assert table and torch.equal(sums, stock(fused, bags.indices, bags.offsets, **options))


@pytest.mark.parametrize(
    ("indices", "offsets"), [([0, 5], [0]), ([-1], [0]), ([0, 1], [0, 3]), ([0, 1], [1]), ([0, 1, 2], [0, 2, 1])]
)
def test_the_kernel_reads_nothing_out_of_range(indices, offsets):
    table = fused_table(torch.zeros(5, 24, dtype=torch.uint8), 8)
    bags = Bags(torch.tensor(indices), torch.tensor(offsets), len(offsets), None, False)
    assert sequences.sum_bags(ISAS[0], sequences.native_table(table), bags) is None


@pytest.mark.skipif(not sequences.torch_functions(), reason="needs torch's stable C interface")
@pytest.mark.parametrize(("kind", "gates", "parts"), [("lstm", 4, 2), ("gru", 3, 1)])
@pytest.mark.parametrize("seed", range(10))
def test_time_steps(seed, kind, gates, parts):
    draw, _ = Draw(seed), torch.manual_seed(seed)
    size, reduce_range = draw.pick(1, 5, 16, 37, 64, 128), draw.pick(False, True)
    integers = draw.random.integers(-128, 128, (gates * size, size), np.int8)
    layer = Linear(QuantizedArray(integers, np.array(0.002), np.array(0)), torch.randn(gates * size).numpy())
    products = [sequences.hidden_product(layer, isa, EXACT.engine, reduce_range) for isa in ISAS]
    for _ in range(3):
        batch, length, reverse = draw.pick(1, 2, 9), draw.pick(1, 4, 12), draw.pick(False, True)
        batch_sizes = draw.pick(None, [batch, *sorted(draw.sizes(length - 1, 1, batch), reverse=True)])
        from_input = torch.randn(*((length, batch) if batch_sizes is None else [sum(batch_sizes)]), gates * size)
        state = [torch.randn(batch, size) for _ in range(parts)]
        output, last = rnn_layer.function(EXACT, from_input, state, layer, kind, reduce_range, reverse, batch_sizes)
        for product in products:
            got, got_last = sequences.time_steps(product, from_input, state, batch_sizes, reverse)
            assert all(map(torch.equal, [got, *got_last], [output, *last]))
