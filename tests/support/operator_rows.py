"""One row for each way to call a quantized operator: its name, and how to draw its arguments.

A dict at the end of the arguments holds keywords. A row names an engine if fbgemm lacks the operator.
After changing a row, run fixtures/make_operator_results.py: the tests read the golden files that it writes.
"""

from dataclasses import dataclass
from functools import partial

import torch
from draws import Made

RANKS = (1, 2, 3)
RATES = {"byte": torch.quint8, "4bit": torch.quint4x2, "2bit": None}


@dataclass
class Row:
    id: str  # the name, and the row's position among those of that name
    name: str
    arguments: object
    engine: str = "fbgemm"


ROWS = []


def rows(names, *ways, engine="fbgemm"):
    namespace, _, names = names.partition("::")
    for name in (f"{namespace}::{name}" for name in names.split()):
        for way in ways:
            ROWS.append(Row(f"{name}-{sum(row.name == name for row in ROWS)}", name, way, engine))


def out_like(d, x):
    return d.q(*x.shape, dtype=x.int_repr().dtype, qparams=d.qparams(0.1))


def with_out(name, way):
    """The same call, with `out=` of the result's shape."""

    def arguments(d):
        args = way(d)
        kwargs = args.pop() if isinstance(args[-1], dict) else {}
        result = getattr(torch.ops.aten, name)(*args, **kwargs)
        return [*args, kwargs | {"out": torch.empty_like(result).copy_(result).fill_(0)}]

    return arguments


def rows_with_out(names, way):
    for name in names.split():
        rows(f"aten::{name}", way, with_out(name, way))


# Convolutions and linear layers
for rank in RANKS:
    for transposed in (False, True):
        name = f"conv{'_transpose' * transposed}{rank}d"

        def layer(d, rank=rank, transposed=transposed):
            return d.convolution(rank, transposed)

        size = (2, 6, *[7] * rank)
        static = f"quantized::{name}" + ("" if transposed else f" {name}_relu")
        rows(static, lambda d, layer=layer, size=size: [d.q(*size), layer(d), *d.qparams()])
        rows(f"quantized::{name}_dynamic", lambda d, layer=layer, size=size: [d.floats(*size), layer(d), d.flag()])
        rows(f"quantized::{name}_unpack", lambda d, layer=layer: [layer(d)])
        parts = "stride padding output_padding dilation groups transpose".split()
        rows(f"method::unpack weight bias {' '.join(parts)}", lambda d, layer=layer: [layer(d)])
        if rank > 1:
            rows("quantized::" + " ".join(f"{name}_{part}" for part in parts), lambda d, layer=layer: [layer(d)])
rows("quantized::conv2d_unpack_sizes", lambda d: [d.convolution(2)])
rows(
    "quantized::conv2d_add conv2d_add_relu",
    lambda d: [
        d.q(2, 6, 5, 5),
        d.q(2, 6, 5, 5),
        Made("quantized::conv2d_prepack", [d.weight(6, 6, 3, 3, symmetric=True), d.bias(6), *[[1, 1]] * 3, 1]),
        *d.qparams(0.1),
    ],
    engine="onednn",
)
for engine in ("fbgemm", "qnnpack"):
    rows(
        "quantized::linear linear_relu",
        lambda d: [d.q(*d.pick((3,), (2, 3)), 12), d.linear(), *d.qparams()],
        engine=engine,
    )
    rows(
        "quantized::linear_dynamic linear_relu_dynamic",
        lambda d: [d.floats(2, 3, 12), d.linear(), d.flag()],
        engine=engine,
    )
    rows("quantized::add add_relu", lambda d: [d.q(), d.q(), *d.qparams(0.1)], engine=engine)
rows("quantized::linear_tanh", lambda d: [d.q(3, 12), d.linear(symmetric=True), *d.qparams(0.01)], engine="onednn")
rows(
    "quantized::linear_leaky_relu", lambda d: [d.q(3, 12), d.linear(symmetric=True), *d.qparams(), 0.2], engine="onednn"
)
rows("quantized::linear_dynamic_fp16 linear_relu_dynamic_fp16", lambda d: [d.floats(3, 12), d.half_linear()])
rows("quantized::linear_dynamic_fp16_unpacked_weight", lambda d: [d.floats(3, 12), d.floats(9, 12), d.floats(9)])
rows(
    "quantized::linear_with_input_q_dq_qweight_dq_output_fp32 linear_with_input_q_dq_qweight_dq_relu_output_fp32",
    lambda d: [d.floats(3, 12), *d.qparams(), d.linear()],
)
for rank, transposed in (1, False), (2, False), (2, True), (3, False):

    def folded(d, x, rank=rank, transposed=transposed):
        return [x(2, 6, *[5] * rank), d.convolution(rank, transposed)]

    rows("qconvert::conv_to_float", lambda d, folded=folded: folded(d, d.q))
    rows("qconvert::conv_weight_only", lambda d, folded=folded: folded(d, d.floats))
rows("qconvert::conv_dynamic", lambda d: [d.floats(2, 6, 5, 5), d.convolution(2), d.flag()])
rows("qconvert::linear_to_float", lambda d: [d.q(*d.pick((3,), (2, 3)), 12), d.linear()])
rows("qconvert::linear_weight_only", lambda d: [d.floats(*d.pick((), (3,), (2, 3)), 12), d.linear()])
rows("quantized::linear_unpack", lambda d: [d.linear()])
rows("quantized::linear_unpack_fp16", lambda d: [d.half_linear()])
rows("sparse::qlinear qlinear_relu", lambda d: [d.q(3, 12), d.sparse_linear(), *d.qparams()])
rows("sparse::qlinear_dynamic", lambda d: [d.floats(3, 12), d.sparse_linear()], engine="qnnpack")
rows(  # torch registers a kernel that refuses every call, so this row is checked against its parts
    "sparse::qlinear_relu_dynamic", lambda d: [d.floats(3, 12), d.sparse_linear()], engine="qnnpack"
)
rows("sparse::qlinear_unpack", lambda d: [d.sparse_linear()])

# Embeddings
for rate, dtype in RATES.items():

    def fused(d, rate=rate):
        return getattr(torch.ops.quantized, f"embedding_bag_{rate}_prepack")(d.floats(10, 16))

    def pruned(d, fused=fused):
        indices, offsets, _, _, _, weights, _, last = d.bags()
        return [fused(d), indices, offsets, False, 0, True, weights, torch.randint(-1, 10, (10,)).int(), last]

    rows(f"quantized::embedding_bag_{rate}_prepack", lambda d: [d.floats(10, 16)])
    rows(f"quantized::embedding_bag_{rate}_unpack", lambda d, fused=fused: [fused(d)])
    rows(f"quantized::embedding_bag_{rate}_rowwise_offsets", lambda d, fused=fused: [fused(d), *d.bags()], pruned)
    if dtype:
        rows(
            f"quantized::embedding_{rate}",
            lambda d, dtype=dtype: [d.table(dtype), torch.randint(10, d.pick((4,), (2, 3)))],
        )
        rows(
            f"quantized::embedding_bag_{rate}",
            lambda d, dtype=dtype: [d.table(dtype), *d.bags()],
            lambda d, dtype=dtype: [d.table(dtype), torch.randint(10, (2, 3))],
        )
        rows("method::bit_rate version", lambda d, dtype=dtype: [d.table(dtype)])
rows("quantized::embedding_bag_unpack", lambda d: [d.table(torch.quint8)])


# Recurrent layers
def cell_arguments(gates, d):
    layers = [Made("quantized::linear_prepack", [d.weight(gates * 5, size), d.floats(gates * 5)]) for size in (4, 5)]
    state = [d.floats(3, 5), d.floats(3, 5)] if gates == 4 else d.floats(3, 5)
    return [d.floats(3, 4), state, *layers, *(layer.args[1] for layer in layers)]


def layer_arguments(gates, is_packed, d):
    depth, directions, is_half, reduce_range, cells = d.pick(1, 2), d.pick(1, 2), d.flag(), d.flag(), []
    for index in range(depth * directions):
        sizes = (4 if index < directions else 5 * directions, 5)
        if is_half:
            cells.append(
                Made("quantized::make_quantized_cell_params_fp16", [d.half_linear(gates * 5, n) for n in sizes])
            )
        else:
            layers = [d.linear(gates * 5, size) for size in sizes]
            biases = [torch.zeros(gates * 5)] * 2
            cells.append(Made("quantized::make_quantized_cell_params_dynamic", [*layers, *biases, reduce_range]))
    state = [d.floats(depth * directions, 3, 5) for _ in range(2)]
    rest = [state if gates == 4 else state[0], cells, True, depth, 0.0, False, directions == 2]
    return [d.floats(8, 4), torch.tensor([3, 2, 2, 1]), *rest] if is_packed else [d.floats(3, 3, 4), *rest, d.flag()]


for kind, gates in {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}.items():
    rows(f"quantized::quantized_{kind}_cell_dynamic", partial(cell_arguments, gates))
    if gates > 1:
        rows(f"aten::quantized_{kind}", partial(layer_arguments, gates, False), partial(layer_arguments, gates, True))

# Arithmetic
for name in ("add", "mul"):
    scale = 0.1 if name == "add" else 0.3

    def pair(d, scale=scale):
        return [*d.alike(2), *d.qparams(scale)]

    def broadcast(d, scale=scale):
        return [d.q(), d.q(2, 19, 1, 1), *d.qparams(scale)]

    def into(d):
        return [*(pair := d.alike(2)), out_like(d, pair[0])]

    def scalar(d):
        return [d.any_q(), d.pick(0, d.number(), d.number(), 20 * d.number())]

    def scalar_into(d):
        return [*(args := scalar(d)), out_like(d, args[0])]

    def tensor_scalar(d):
        """No result is negative, since torch forgets the ReLU of these sums."""
        return [d.q(qparams=(0.05, 0)), torch.tensor(abs(d.number()))]

    rows(f"quantized::{name} {name}_relu", pair, broadcast, into, scalar, scalar_into, lambda d: scalar(d)[::-1])
    rows(f"quantized::{name}_out {name}_relu_out", into)
    rows(f"quantized::{name}_scalar {name}_scalar_relu", scalar, tensor_scalar)
    rows(f"quantized::{name}_scalar_out {name}_scalar_relu_out", scalar_into, lambda d: [*tensor_scalar(d), d.q()])
rows("quantized::matmul", lambda d: [d.q(2, 3, 4), d.q(2, 4, 5), *d.qparams(0.5)])
rows(
    "quantized::cat cat_relu",
    lambda d: [d.alike(3), d.pick(0, 1, -1), *d.qparams()],
    lambda d: [d.alike(2), d.pick(0, 1), None, None],
)
rows("quantized::cat_out cat_relu_out", lambda d: [[d.q(2, 3), d.q(2, 4)], 1, d.q(2, 7)])
rows_with_out("cat", lambda d: [d.alike(2, qparams=d.qparams()), d.pick(0, 1, 3)])
rows("aten::cat concat concatenate stack", lambda d: [d.alike(2), d.pick(0, 1)])


# Norms
def statistics(rank, d):
    return [
        d.spatial(rank)[:, :3].contiguous(),
        d.floats(3),
        d.floats(3),
        d.floats(3),
        torch.rand(3) + 0.5,
        1e-5,
        *d.qparams(0.1),
    ]


for rank in RANKS:
    rows(f"quantized::batch_norm{rank}d batch_norm{rank}d_relu batch_norm batch_norm_relu", partial(statistics, rank))
rows("aten::quantized_batch_norm", partial(statistics, 2))
rows("quantized::layer_norm", lambda d: [d.q(2, 3, 40), [40], d.bias(40), d.bias(40), 1e-5, *d.qparams()])
rows(
    "quantized::group_norm", lambda d: [d.q(2, 6, 5, 5), d.pick(1, 2, 6), d.floats(6), d.floats(6), 1e-5, *d.qparams()]
)
rows(
    "quantized::instance_norm", lambda d: [d.q(2, 6, 5, 5), *d.pick([None] * 2, [d.floats(6)] * 2), 1e-5, *d.qparams()]
)

# Activations
rows("aten::relu relu_ relu6 relu6_ sigmoid tanh", lambda d: [d.any_q()])
rows_with_out("hardsigmoid", lambda d: [d.any_q()])
rows("aten::gelu gelu_", lambda d: [d.any_q(), {"approximate": d.pick("none", "tanh")}])
rows_with_out("hardtanh", lambda d: [d.any_q(), -abs(d.number()), abs(d.number())])
rows("aten::hardtanh_", lambda d: [d.any_q()], lambda d: [d.q(), 0, 6])
rows_with_out("leaky_relu", lambda d: [d.any_q(), d.pick(0.01, 0.3)])
rows("aten::leaky_relu_", lambda d: [d.any_q(), d.pick(0.01, 0.3)])
for name in ("aten::clamp clip", "quantized::clamp"):
    rows(name, lambda d: [d.any_q(), *d.pick((-1.3, 2.2), (None, 0.7), (0.2, None), (-90, 90))])
for name in ("aten::threshold", "quantized::threshold"):
    rows(name, lambda d: [d.any_q(), d.number(), d.number()])
rows("aten::prelu", lambda d: [d.q(), d.q(d.pick(1, 19), qparams=(0.005, 100))])
rows("aten::_prelu_kernel", lambda d: [d.q(), d.q(1, 19, 1, 1, qparams=(0.005, 100))])
rows("quantized::prelu", lambda d: [d.q(), d.q(d.pick(1, 19), qparams=(0.005, 100)), *d.qparams()])
rows("quantized::relu6", lambda d: [d.any_q(), d.flag()])
rows("quantized::hardswish", lambda d: [d.any_q(), *d.qparams()])
rows("quantized::sigmoid", lambda d: [d.any_q(), *d.qparams(0.01)])
rows("quantized::celu", lambda d: [d.any_q(), *d.qparams(), d.pick(1, 0.5, 2)])
rows("quantized::elu", lambda d: [d.any_q(), *d.qparams(), d.pick(1, 2), d.pick(1, 1.05), d.pick(1, 0.5)])
rows("quantized::leaky_relu", lambda d: [d.any_q(), 0.2, d.flag(), *d.qparams()])
rows("quantized::softmax", lambda d: [d.q(), d.pick(1, -1), *d.pick((2**-8, 0), d.qparams(0.01))])
rows("quantized::dropout", lambda d: [d.q(), *d.qparams(), 0.3, False])


# Pooling and resampling
def window(rank, d):
    x = d.spatial(rank)
    return [x[0] if rank < 3 and d.flag() else x, d.ints(rank, 2, 3), d.ints(rank, 1, 2), d.ints(rank, 0, 1)]


for rank in RANKS:

    def max_window(d, rank=rank):
        return [*window(rank, d), d.ints(rank, 1, 2), d.flag()]

    def average_window(d, rank=rank):
        return [*window(rank, d), d.flag(), d.flag(), *[d.pick(None, None, 5)] * (rank > 1)]

    def resized(d, rank=rank):
        return [d.spatial(rank), d.ints(rank, 1, 9)]

    def scaled(d, rank=rank):
        return [d.spatial(rank), None, [d.pick(2.0, 1.5)] * rank]

    rows(f"aten::max_pool{rank}d quantized_max_pool{rank}d", max_window)
    rows(f"aten::avg_pool{rank}d", average_window, lambda d, rank=rank: [d.spatial(rank), [2] * rank])
    rows(f"aten::adaptive_avg_pool{rank}d", resized, lambda d, rank=rank: [d.spatial(rank), [1] * rank])
    if rank < 3:
        rows(f"quantized::max_pool{rank}d", max_window)
    if rank > 1:
        rows(f"aten::_adaptive_avg_pool{rank}d", resized)
        rows(f"aten::upsample_nearest{rank}d _upsample_nearest_exact{rank}d", resized, scaled)
rows("aten::max_pool2d", lambda d: [d.q(2, 5, 7, 7, dtype=torch.int8), [3, 3], [2, 2], [1, 1], [1, 1], d.flag()])
rows("aten::upsample_nearest2d", lambda d: [d.q(dtype=torch.int8), [7, 9]])
rows(
    "aten::upsample_bilinear2d",
    lambda d: [d.any_q(), d.ints(2, 2, 12), d.flag()],
    lambda d: [d.q(), None, d.flag(), [d.pick(2.0, 1.5)] * 2],
)
rows("aten::grid_sampler grid_sampler_2d", lambda d: [d.q(), torch.rand(2, 4, 4, 2) * 2 - 1, 0, 0, d.flag()])
rows_with_out("mean", lambda d: [d.q(), d.pick([1], [2, 3], [-1]), d.flag()])
rows("aten::mean", lambda d: [d.q()])
rows_with_out("std", lambda d: [d.q(), d.pick([3], [2, 3]), {"correction": d.pick(0, 1), "keepdim": d.flag()}])

# Moving, selecting and comparing
rows(
    "aten::clone squeeze flatten ravel contiguous detach alias int_repr dequantize max min",
    lambda d: [d.any_q(2, 1, 5, 6)],
)
rows("aten::q_scale q_zero_point", lambda d: [d.any_q()])
rows(
    "aten::q_per_channel_axis q_per_channel_scales q_per_channel_zero_points dequantize int_repr",
    lambda d: [d.weight(4, 5, per_channel=True)],
)
rows("aten::qscheme", lambda d: [d.weight(4, 5)])
rows("aten::dequantize", lambda d: [d.alike(2)])
rows("aten::squeeze unsqueeze unbind", lambda d: [d.q(2, 1, 5), 1])
rows("aten::squeeze flip", lambda d: [d.q(2, 1, 5), [1, 2]])
rows("aten::view reshape", lambda d: [d.q(2, 3, 4), [4, -1]])
rows("aten::_reshape_alias", lambda d: [d.q(2, 3, 4), [6, 4], [4, 1]])
rows("aten::as_strided", lambda d: [d.q(2, 3, 4), [3, 3], [2, 1]])
rows("aten::permute", lambda d: [d.q(), [0, 2, 3, 1]])
rows("aten::transpose select chunk split", lambda d: [d.q(), 2, 1])
rows("aten::slice", lambda d: [d.q(), 1, 2, 9, 2])
rows("aten::expand repeat", lambda d: [d.q(1, 3), [2, 3]])
rows("aten::unfold", lambda d: [d.q(), 1, 4, 3])
rows("aten::channel_shuffle pixel_shuffle", lambda d: [d.q(2, 8, 3, 3), 2])
rows("aten::index", lambda d: [d.q(4, 5), [None, torch.tensor([3, 0])]])
rows_with_out("index_select", lambda d: [d.q(4, 5), 1, torch.tensor([3, 0])])
rows_with_out("reflection_pad1d", lambda d: [d.q(2, 3, 5), [2, 1]])
rows_with_out("reflection_pad2d", lambda d: [d.q(), [2, 1, 0, 3]])
rows("aten::constant_pad_nd", lambda d: [d.any_q(), [2, 1, 0, 3], d.pick(0, d.number())])
rows("aten::max min", lambda d: [d.q(3, 1, 4), 1, d.flag()])
rows("aten::sort", lambda d: [d.q(3, 9), {"stable": True, "dim": d.pick(0, 1), "descending": d.flag()}])
rows(
    "aten::topk",
    lambda d: [torch.quantize_per_tensor(torch.randperm(12).float(), 0.1, 3, torch.quint8), 3, -1, d.flag()],
)
rows_with_out("eq ne ge gt le lt", lambda d: [d.q(), d.number()])
rows_with_out("eq ne ge gt le lt", lambda d: [d.q(top=2, qparams=(0.5, 1)), d.q(top=2, qparams=(0.25, 1))])
rows("aten::equal", lambda d: [(x := d.q()), d.pick(x, d.q())])

# Writing and making
rows("aten::fill_", lambda d: [d.any_q(), d.number()], lambda d: [d.q(), torch.tensor(d.number())])
rows("aten::masked_fill_", lambda d: [d.any_q(3, 4), torch.rand(3, 4) < 0.5, d.pick(d.number(), torch.tensor(0.7))])
rows("aten::_index_put_impl_ index_put_", lambda d: [d.q(4, 5), [torch.tensor([3, 0])], d.floats(2, 5)])
rows("aten::copy_", lambda d: [d.q(3, 4), d.pick(d.q(3, 4), d.floats(3, 4))])
TYPES = (torch.quint8, torch.qint8, torch.qint32)
rows(
    "aten::quantize_per_tensor",
    lambda d: [d.floats(5, 40) * 4, *d.qparams(), d.pick(*TYPES)],
    lambda d: [d.floats(5, 40), *map(torch.tensor, d.qparams()), torch.quint8],
    lambda d: [[d.floats(5), d.floats(3)], torch.tensor([0.1, 0.02]), torch.tensor([7, 100]), torch.quint8],
)
rows("aten::quantize_per_tensor_dynamic", lambda d: [d.floats(5, 40) + d.number(), d.pick(*TYPES[:2]), d.flag()])
rows("aten::_choose_qparams_per_tensor", lambda d: [d.floats(5, 40) + d.number(), d.flag()])
rows(
    "aten::quantize_per_channel",
    lambda d: [d.floats(3, 5), torch.rand(5) + 0.01, torch.randint(9, (5,)), 1, d.pick(*TYPES)],
)
rows("aten::_make_per_tensor_quantized_tensor", lambda d: [d.any_q().int_repr(), *d.qparams()])
rows(
    "aten::_make_per_channel_quantized_tensor",
    lambda d: [d.q(3, 5).int_repr(), torch.rand(3).double(), torch.randint(9, (3,)), 0],
)
rows("aten::empty", lambda d: [[2, 3]])
rows("aten::empty_like", lambda d: [d.any_q()])
rows("aten::_empty_affine_quantized", lambda d: [[2, 3], {"scale": 0.1, "zero_point": 3, "dtype": d.pick(*TYPES)}])
