"""One plan serves inputs of every size. Each call is compared with the interpreter's, on seeded random shapes."""

import copy
import io
import random
from typing import Optional

import pytest
import torch
from cases import RUNNABLE, case_id, inputs_of
from torch import Tensor, nn
from torch.nn import functional as F

import qconvert
from qconvert import QconvertError
from qconvert.frontends import compile_model
from qconvert.runtime import plans
from qconvert.script.values import leaves, map_leaves
from qconvert.tensors import data_of, is_tensor, to_numpy

pytestmark = pytest.mark.filterwarnings("ignore")


def outcome(function, *args):
    """Strides count too, where they mean anything."""
    torch.manual_seed(0)
    try:
        result = function(*args)
    except QconvertError:
        return "refused"
    return [described(leaf) if is_tensor(leaf) else repr(leaf) for leaf in leaves((result, args))]


def described(x):
    data = data_of(x)
    strides = [stride for size, stride in zip(data.shape, data.stride(), strict=True) if size > 1 and data.numel()]
    return data.shape, strides, data.dtype, getattr(x, "qparams", None), to_numpy(data).tobytes()


def assert_as_interpreted(model, calls):
    """Returns how many plans the calls took besides each key's first for one shape, and how many were refused."""
    planned, interpreted, refused = compile_model(model), compile_model(model), 0
    for args in calls:
        wanted = outcome(lambda *given: interpreted.interpret(interpreted.prepare("forward", given, {})), *cloned(args))
        assert outcome(lambda *given: planned.call("forward", given, {}), *cloned(args)) == wanted, args
        refused += wanted == "refused"
    kept = planned.plans._by_key.values()
    return sum(len(each) - (len(each) > 1 and each[0].only_for is not None) for each in kept), refused


def cloned(args):
    return copy.deepcopy(args)


def resized(x, draw, growth):
    """Each axis keeps its size or, as all others of that size do, takes a new one."""
    x = torch.as_tensor(x)
    shape = [growth.setdefault(size, draw.choice([size] * 4 + [0, 1, 1, 2, size + 1, size + 7])) for size in x.shape]
    values = x.flatten()[torch.randint(x.numel(), shape, generator=torch.Generator().manual_seed(0))]
    return values.contiguous(memory_format=torch.channels_last) if x.ndim == 4 and draw.random() < 0.3 else values


SAMPLE = [path for path in RUNNABLE if path.match("torch-2.13/*/*") or path.match("torch-1.[37]/*/traced.pt")]


@pytest.mark.parametrize("path", SAMPLE, ids=case_id)
def test_a_saved_model(path):
    draw, example = random.Random(0), inputs_of(path)
    calls = [example, *([resized(x, draw, growth) for x in example] for growth in [{} for _ in range(12)])]
    count, refused = assert_as_interpreted(qconvert.read(path), calls)
    assert 0 < count <= 4 and refused < len(calls)


def quantized(x: Tensor) -> Tensor:
    return torch.quantize_per_tensor(x, 0.03, 128, torch.quint8)


def arithmetic(self, x: Tensor):
    rows, half = x.size(0), x.size(-1) // 2
    return x[..., :half] * (rows + 1) ** 0.5, x.view(rows, -1).sum(1) / max(x.numel(), 1), [rows % 2, len(x)]


def branch(self, x: Tensor):
    return x * 2 if x.size(0) > 2 else x + 1 if x.shape[1] == x.shape[2] else -x


def loop(self, x: Tensor):
    total = torch.zeros(x.shape[1:])
    for index in range(x.size(0)):
        total = total * 2 + x[index]
    return total


def fixed_batch(self, x: Tensor):
    return torch.relu(quantized(x).reshape(2, -1)).dequantize()


def counted_parts(self, x: Tensor):
    return x * len(x.unbind(1)) + len(x.chunk(3, 2))


def squeezed(self, x: Tensor):
    return x * x.squeeze().dim(), quantized(x).squeeze(0).dim()


def copy_or_view(self, x: Tensor):
    y = x.clone()
    z = y.transpose(0, 1).contiguous()
    z.add_(1)
    y.transpose(1, 2).reshape(-1).mul_(2)
    return y, z, y.transpose(0, 1).is_contiguous()


def itself_or_a_copy(self, x: Tensor):
    y = x.transpose(0, 1)
    z = y.contiguous()
    return y, z.stride(), z is y


def written_input(self, x: Tensor):
    x.add_(1)
    return x + torch.rand_like(x) if x.size(0) > 2 else x * 2


def reshaped_input(self, x: Tensor):
    x.unsqueeze_(0)
    return x + 1 if x.size(1) > 2 else x


def assertion(self, x: Tensor):
    torch._assert(x.size(1) != 2, f"the shape is {x.shape}")
    return x + 1


def sizes_in_containers(self, x: Tensor):
    sizes = sorted(x.shape)
    names = {x.size(0): "rows", 3: "three"}
    sizes.append(sum(sizes))
    return sizes, names[3], f"{x.size(1)}", x.size(2) in sizes[:1], [1.0, 2.0][x.size(0) % 2]


def values(self, x: Tensor):
    kept = x[x > 0]
    return kept.view(-1, 1).expand(kept.size(0), 2), x * float(x.sum()), x if bool(x.sum() > 0) else -x


def resampled(self, x: Tensor):
    q = quantized(x[:, None])
    doubled = F.interpolate(q, size=[x.size(1) * 2, 3], mode="bilinear")
    return doubled, F.interpolate(q, scale_factor=1.5), torch.zeros_like(x).expand_as(x), F.avg_pool2d(q, 1)


def averaged(self, x: Tensor):
    q = quantized(x[None].expand(2, -1, -1, -1)).permute(0, 3, 1, 2)
    return q.mean([2, 3]), F.adaptive_avg_pool2d(q, [2, 2]), torch.cat([q, q.relu()], 1), q[:, :1].relu_()


def counter(self, x: Tensor):
    self.last, self.seen = x.size(0), torch.cat([self.seen, x.flatten()[:2]])
    return self.seen * self.last


def numbers(self, x: Tensor, count: int = 2, gain: float = 1.5, mask: Optional[Tensor] = None):  # noqa: UP045
    return x[:count] * gain + (count > 1), count - 1


# Each with the most plans that it may take.
PROGRAMS = {
    **dict.fromkeys([arithmetic, assertion, numbers, resampled], 1),
    **dict.fromkeys([averaged, fixed_batch, copy_or_view, itself_or_a_copy, written_input], 3),
    **dict.fromkeys([branch, values], 4),
    **dict.fromkeys([counter, loop], 8),
    **dict.fromkeys([counted_parts, reshaped_input, sizes_in_containers, squeezed], 32),
}


def scripted(forward):
    module = type("Net", (nn.Module,), {"forward": forward})()
    module.unused, module.last, module.seen = torch.ao.nn.quantized.dynamic.Linear(2, 2), 0, torch.zeros(0)
    module.table = torch.ones(4, 6)
    torch.jit.save(torch.jit.script(module), file := io.BytesIO())
    return io.BytesIO(file.getvalue())


@pytest.mark.old_kernels
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("forward", PROGRAMS, ids=lambda function: function.__name__)
def test_code_that_reads_sizes(forward, seed):
    draw, calls = random.Random(seed), []
    torch.manual_seed(seed)
    for _ in range(30):
        x = torch.randn([draw.choice([0, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]) for _ in range(3)])
        calls.append([x, draw.randrange(4), draw.random()] if forward is numbers else [x])
    count, refused = assert_as_interpreted(qconvert.read(scripted(forward)), calls)
    assert count <= PROGRAMS[forward] and refused < 20


@pytest.mark.old_kernels
@pytest.mark.parametrize("forward", [arithmetic, branch, loop, counted_parts, copy_or_view, sizes_in_containers])
def test_the_first_call_gives_torchs_result_in_plain_numbers(forward):
    x = torch.randn(3, 4, 5)
    got, wanted = qconvert.load(scripted(forward))(x), torch.jit.load(scripted(forward))(x)
    as_plain = lambda leaf: leaf.tolist() if isinstance(leaf, Tensor) else (type(leaf), leaf)  # noqa: E731
    assert map_leaves(as_plain, got) == map_leaves(as_plain, wanted)


@pytest.mark.old_kernels
def test_a_trace_of_a_transformer_is_captured_once():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.positions = nn.Linear(8, 24), nn.Parameter(torch.randn(1, 40, 8))

        def forward(self, x):
            batch, length, width = x.shape
            q, k, v = self.qkv(x + self.positions[:, :length]).view(batch, length, 3, 2, width // 2).unbind(2)
            scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) / width**0.5 + torch.ones(length, length).tril().log()
            return (scores.softmax(-1) @ v.transpose(1, 2)).transpose(1, 2).reshape(batch, length, width)

    torch.jit.save(
        torch.jit.trace(torch.ao.quantization.quantize_dynamic(Attention()), torch.randn(2, 5, 8)), file := io.BytesIO()
    )
    calls = [[torch.randn(1 + length % 3, length, 8)] for length in (7, *range(1, 42))]
    assert assert_as_interpreted(qconvert.read(io.BytesIO(file.getvalue())), calls) == (1, 1)


@pytest.mark.old_kernels
def test_a_shape_that_keeps_coming_gets_a_plan_that_computes_no_sizes():
    def doubled(self, x: Tensor):
        return x.view(x.size(0) * x.size(1)) * 2

    model, other = qconvert.load(scripted(doubled)), torch.ones(4, 5)
    for x in torch.ones(2, 3), torch.ones(3, 3), *[other] * plans.REPEATS_FOR_A_PLAN_OF_ITS_OWN, torch.ones(1, 7):
        assert model(x).tolist() == [2] * x.numel()
    (kept,) = model._compiled.plans._by_key.values()
    assert [(plan.only_for and plan.only_for[0][0], plan.computes_sizes) for plan in kept] == [
        ((4, 5), False),
        ((2, 3), False),
        (None, True),
    ]
    assert [each.op for each in kept[0].execution.instructions] == ["aten::reshape", "aten::mul.Scalar"]


def listed(self, x: Tensor):
    items: list[int] = torch.nonzero(x[:, 0] > 0).flatten().tolist()
    return items


def broadcast(self, x: Tensor, y: Tensor):
    first, second = torch.broadcast_tensors(x, y)
    return first * second, y.sum()


def copied(self, x: Tensor, y: Tensor):
    return quantized(x).copy_(quantized(y)).dequantize()


def own_tensor_written(self, x: Tensor):
    total = float(self.table.sum())
    return self.table[:, : x.size(0)].contiguous().add_(1) * total


def flattened(self, x: Tensor, start: int):
    return x.flatten(start).dim()


def filled(self, x: Tensor):
    x.fill_(1.0)
    return x + 1 if x.size(0) > 3 else x + 2


def compared_with_is(self, x: Tensor, number: int):
    one = 1
    return x.size(0) is not one, number is one


def summed_to_size(self, x: Tensor):
    return x.sum_to_size([1, x.size(1)]).long() * 100


def reshaped_copy(self, x: Tensor):
    source = (x + 1).t()
    source.contiguous().unsqueeze_(0)
    return source.size()


def tensor_as_key(self, x: Tensor):
    source = x.t()
    return source.contiguous() in {source: 1}


def statistics_updated(self, x: Tensor):
    torch.batch_norm(x, None, None, self.table[0], self.table[1], True, 0.1, 1e-5, False)
    return self.table * (2 if x.size(0) > 3 else 3)


def only_its_rank(self, x: Tensor, y: Tensor):
    return (x + y).dim()


def dropped(self, x: Tensor, share: float):
    return torch.dropout(x, share, True)


def batches(*counts, dtype=torch.float32):
    return [[torch.arange(6 * count).view(count, 6).to(dtype)] for count in counts]


PAIRS = [[torch.randn(a, 4), torch.randn(b, 4)] for a, b in [(2, 2), (3, 3), (5, 1), (5, 2), (4, 4)]]
# In each, an early call hides something that depends on the sizes.
MISLEADING_CALLS = {
    listed: [[torch.full((count, 2), value)] for count, value in [(3, -1.0), (3, 1.0), (4, -1.0), (5, 1.0), (3, 1.0)]],
    broadcast: PAIRS,
    only_its_rank: PAIRS,
    compared_with_is: [[torch.ones(count), count] for count in (2, 3, 1, 2)],
    summed_to_size: batches(2, 3, 1, dtype=torch.int8),
    reshaped_copy: batches(2, 3, 1),
    tensor_as_key: batches(2, 3, 1),
    statistics_updated: batches(2, 3, 2, 4, 5),
    dropped: [[torch.ones(count), share] for count, share in [(8, 0.0), (9, 0.0), (9, 0.5), (9, 0.2)]],
    copied: PAIRS,
    own_tensor_written: [[torch.ones(count)] for count in (2, 3, 4, 6, 6, 3, 2)],
    flattened: [[torch.ones(2, 3, 4), start] for start in (0, 1, 2, 0)],
    filled: [[torch.zeros(1, 4).expand(count, 4)] for count in (2, 3, 4, 5)],
}


@pytest.mark.old_kernels
@pytest.mark.parametrize("forward", MISLEADING_CALLS, ids=lambda function: function.__name__)
def test_what_an_early_call_does_not_show(forward):
    calls = MISLEADING_CALLS[forward]
    assert assert_as_interpreted(qconvert.read(scripted(forward)), calls)[1] == (calls is PAIRS)


@pytest.mark.old_kernels
def test_sizes_are_watched_though_the_caller_has_turned_function_modes_off():
    calls = [[torch.randn(size, size + 1, size + 2)] for size in range(1, 6)]
    with torch._C.DisableTorchFunction():
        assert assert_as_interpreted(qconvert.read(scripted(resampled)), calls)[1] == 0


@pytest.mark.old_kernels
def test_an_adapter_that_reads_a_size_is_run_again_at_each_call(monkeypatch):
    def negated(self, x: Tensor):
        return torch.neg(x)

    monkeypatch.setitem(
        qconvert.runtime.registry.ADAPTERS,
        "aten::neg",
        lambda ops, x: ops.call("aten::mul", x, x.shape[0] + x.stride(0)),
    )
    calls = [[torch.randn(size, size + 1)] for size in range(1, 6)]
    assert assert_as_interpreted(qconvert.read(scripted(negated)), calls) == (1, 0)


@pytest.mark.old_kernels
def test_a_model_that_branches_on_values_in_many_ways_is_interpreted():
    def repeated(self, x: Tensor):
        for _ in range(int(x.sum())):
            x = x + 1
        return x

    calls = [[torch.full((1,), float(count))] for count in range(2 * plans.MOST_PLANS_THAT_READ_VALUES)]
    assert assert_as_interpreted(qconvert.read(scripted(repeated)), calls) == (0, 0)
