"""The names of the tensor operators that qconvert runs, so that a file can be checked without importing torch.

This is an allow-list: no other name is looked up in torch. No listed operator touches files, network or process.
"""

from qconvert.model.packing import PACKING
from qconvert.script.builtins import BUILTINS
from qconvert.script.program import Program

RANKS = (1, 2, 3)  # in the names of convolutions and pools: conv1d, conv2d, conv3d


def _named(namespace: str, names: str) -> frozenset[str]:
    return frozenset(f"{namespace}::{name}" for name in names.split())


# The operators that also have an in-place variant, NAME_.
WITH_IN_PLACE_FORM = """
_add_relu abs absolute acos acosh add addbmm addcdiv addcmul addmm addmv asin asinh atan atan2 atanh baddbmm bitwise_and
bitwise_not bitwise_or bitwise_xor ceil celu clamp clamp_max clamp_min clip copysign cos cosh cumprod cumsum deg2rad
digamma div divide elu eq erf erfc erfinv exp exp2 expm1 fill float_power floor floor_divide fmod frac gcd ge gelu gt
hardsigmoid hardswish hardtanh hypot i0 index_add index_copy index_fill index_put index_reduce lcm ldexp le leaky_relu
lerp lgamma log log10 log1p log2 logical_and logical_not logical_or logical_xor logit lt masked_fill masked_scatter mish
mul multiply nan_to_num ne neg negative pow rad2deg reciprocal relu relu6 remainder renorm round rrelu rsqrt scatter
scatter_add scatter_reduce selu sgn sigmoid sign silu sin sinc sinh sqrt square squeeze sub subtract t tan tanh
threshold transpose tril triu true_divide trunc unsqueeze xlogy"""
RANDOM = _named(
    "aten",
    """alpha_dropout alpha_dropout_ bernoulli bernoulli_ dropout dropout_ exponential_ feature_alpha_dropout
    feature_alpha_dropout_ feature_dropout feature_dropout_ multinomial normal normal_ poisson rand rand_like randint
    randint_like randn randn_like random_ randperm rrelu rrelu_ uniform_""",
)
# The shape of the result can depend on the values of the input.
SHAPED_BY_VALUES = _named(
    "aten",
    "_pack_padded_sequence _pad_packed_sequence _unique _unique2 argwhere bincount masked_select nonzero nonzero_numpy "
    "one_hot repeat_interleave tensor_split unique_consecutive unique_dim unique_dim_consecutive",
)

# Float operators, which run as torch's operator of the same name.
FLOAT_GROUPS = {
    "Element-wise and small, with in-place forms": _named("aten", WITH_IN_PLACE_FORM)
    | _named("aten", " ".join(f"{name}_" for name in WITH_IN_PLACE_FORM.split())),
    "Other element-wise": _named(
        "aten",
        """__and__ __iand__ __ior__ __ixor__ __lshift__ __or__ __rshift__ __xor__ angle bitwise_left_shift
        bitwise_right_shift bucketize complex conj conj_physical copy_ fill_diagonal_ fmax fmin glu greater
        greater_equal hardshrink heaviside imag isclose isfinite isin isinf isnan isneginf isposinf less less_equal
        log_sigmoid logaddexp maximum minimum not_equal polar prelu real resolve_conj resolve_neg rsub searchsorted
        signbit softplus softshrink where zero_""",
    ),
    "Special functions": _named(
        "aten",
        """frexp logaddexp2 special_entr special_erf special_erfc special_erfcx special_erfinv special_expit special_i0e
        special_i1 special_log_ndtr special_ndtr special_ndtri special_xlog1py""",
    ),
    "Losses": _named(
        "aten",
        """binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy_loss ctc_loss
        huber_loss kl_div l1_loss margin_ranking_loss mse_loss nll_loss nll_loss2d nll_loss_nd smooth_l1_loss
        triplet_margin_loss""",
    ),
    "Statistics": _named(
        "aten", "corrcoef cov cumulative_trapezoid gradient histc histogram msort nanmedian nanquantile pdist trapezoid"
    ),
    "Linear algebra": _named(
        "aten",
        """addr cholesky_solve linalg_cholesky linalg_eigh linalg_eigvalsh linalg_matrix_exp linalg_matrix_power
        linalg_multi_dot linalg_pinv linalg_qr linalg_slogdet linalg_solve_triangular linalg_svd linalg_svdvals
        linalg_vecdot logdet matrix_exp matrix_power pinverse slogdet svd vdot""",
    ),
    "Reductions": _named(
        "aten",
        """_log_softmax _softmax all allclose amax amin aminmax any argmax argmin argsort cdist cosine_similarity
        count_nonzero cummax cummin diff dist equal frobenius_norm is_nonzero kthvalue linalg_matrix_norm linalg_norm
        linalg_vector_norm log_softmax logcumsumexp logsumexp max mean median min mode nanmean nansum norm
        pairwise_distance prod quantile softmax sort std std_mean sum topk trace var var_mean""",
    ),
    "Products": _named(
        "aten",
        """bilinear bmm cross det dot einsum inner inverse kron linalg_cross linalg_det linalg_inv linalg_matmul
        linalg_solve linear matmul mm mv outer tensordot""",
    ),
    "Layers": _named(
        "aten",
        """_convolution_mode _native_multi_head_attention _transformer_encoder_layer_fwd _weight_norm batch_norm conv1d
        conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution embedding embedding_bag
        grid_sampler_3d group_norm gru gru_cell instance_norm layer_norm lstm lstm_cell native_layer_norm
        norm_except_dim rms_norm rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell scaled_dot_product_attention""",
    ),
    "Pooling and resampling": _named(
        "aten",
        """_adaptive_avg_pool2d _adaptive_avg_pool3d _upsample_bicubic2d_aa _upsample_bilinear2d_aa
        _upsample_lanczos2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
        adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d
        adaptive_max_pool3d affine_grid_generator avg_pool1d avg_pool2d avg_pool3d col2im grid_sampler grid_sampler_2d
        im2col max_pool1d max_pool1d_with_indices max_pool2d max_pool2d_with_indices max_pool3d max_pool3d_with_indices
        max_unpool2d max_unpool3d upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
        upsample_nearest2d upsample_nearest3d upsample_trilinear3d""",
    ),
    "Signals": _named(
        "aten",
        """bartlett_window blackman_window fft_fft fft_fft2 fft_fftfreq fft_fftn fft_fftshift fft_hfft fft_ifft
        fft_ifft2 fft_ifftn fft_ifftshift fft_ihfft fft_irfft fft_irfft2 fft_irfftn fft_rfft fft_rfft2 fft_rfftfreq
        fft_rfftn hamming_window hann_window istft kaiser_window stft view_as_complex view_as_real""",
    ),
    "Shapes and indexing": _named(
        "aten",
        """_pad_circular _shape_as_tensor adjoint alias as_strided atleast_1d atleast_2d atleast_3d block_diag
        broadcast_tensors broadcast_to cartesian_prod cat channel_shuffle chunk clone column_stack combinations concat
        concatenate constant_pad_nd contiguous detach diag diag_embed diagflat diagonal diagonal_scatter dsplit dstack
        expand expand_as flatten flip fliplr flipud gather hsplit hstack index index_select lift_fresh matrix_H meshgrid
        mH moveaxis movedim mT narrow numpy_T pad pad_sequence permute pixel_shuffle pixel_unshuffle ravel
        reflection_pad1d reflection_pad2d reflection_pad3d repeat replication_pad1d replication_pad2d replication_pad3d
        reshape reshape_as roll rot90 select select_scatter slice slice_scatter split split_with_sizes stack sum_to_size
        swapaxes swapdims take take_along_dim tile type_as unbind unflatten unfold unsafe_chunk unsafe_split
        unsafe_split_with_sizes vsplit vstack""",
    ),
    "New tensors": _named(
        "aten",
        """arange eye full full_like linspace logspace new_full new_ones new_zeros ones ones_like scalar_tensor
        tril_indices triu_indices zeros zeros_like""",
    ),
    "Simulated quantization": _named("aten", "fake_quantize_per_channel_affine fake_quantize_per_tensor_affine"),
    "Random": RANDOM,
    "Shaped by values": SHAPED_BY_VALUES,
}
FLOAT = frozenset().union(*FLOAT_GROUPS.values())
# Stock torch runs these on quantized tensors, and qconvert does not. Dequantizing would give other bits than torch's.
NOT_ON_QUANTIZED = _named(
    "aten",
    """broadcast_tensors cartesian_prod column_stack conj conj_physical diag diagonal_scatter embedding fill
    is_nonzero linalg_matrix_power matrix_H matrix_power meshgrid mH msort real resolve_conj resolve_neg select_scatter
    slice_scatter special_expit sum_to_size""",
)

# The operators that exist only for quantized tensors and packed layers.
QUANTIZED_ONLY = frozenset().union(
    _named(
        "quantized",
        """add add_out add_relu add_relu_out add_scalar add_scalar_out add_scalar_relu add_scalar_relu_out batch_norm
        batch_norm1d batch_norm1d_relu batch_norm2d batch_norm2d_relu batch_norm3d batch_norm3d_relu batch_norm_relu cat
        cat_out cat_relu cat_relu_out celu clamp conv1d conv1d_dynamic conv1d_relu conv2d conv2d_add conv2d_add_relu
        conv2d_dynamic conv2d_relu conv3d conv3d_dynamic conv3d_relu conv_transpose1d conv_transpose1d_dynamic
        conv_transpose2d conv_transpose2d_dynamic conv_transpose3d conv_transpose3d_dynamic dropout elu embedding_4bit
        embedding_bag_2bit_prepack embedding_bag_2bit_rowwise_offsets embedding_bag_2bit_unpack embedding_bag_4bit
        embedding_bag_4bit_prepack embedding_bag_4bit_rowwise_offsets embedding_bag_4bit_unpack embedding_bag_byte
        embedding_bag_byte_prepack embedding_bag_byte_rowwise_offsets embedding_bag_byte_unpack embedding_byte
        group_norm hardswish instance_norm layer_norm leaky_relu linear linear_dynamic linear_dynamic_fp16
        linear_dynamic_fp16_unpacked_weight linear_leaky_relu linear_relu linear_relu_dynamic linear_relu_dynamic_fp16
        linear_tanh linear_with_input_q_dq_qweight_dq_output_fp32 linear_with_input_q_dq_qweight_dq_relu_output_fp32
        matmul max_pool1d max_pool2d mul mul_out mul_relu mul_relu_out mul_scalar mul_scalar_out mul_scalar_relu
        mul_scalar_relu_out prelu quantized_gru_cell_dynamic quantized_lstm_cell_dynamic quantized_rnn_relu_cell_dynamic
        quantized_rnn_tanh_cell_dynamic relu6 sigmoid softmax threshold""",
    ),
    _named("sparse", "qlinear qlinear_dynamic qlinear_relu qlinear_relu_dynamic"),
    _named("qconvert", "conv_dynamic conv_to_float conv_weight_only linear_to_float linear_weight_only"),
    _named(
        "aten",
        """_choose_qparams_per_tensor _empty_affine_quantized _index_put_impl_ _make_per_channel_quantized_tensor
        _make_per_tensor_quantized_tensor _prelu_kernel dequantize int_repr q_per_channel_axis q_per_channel_scales
        q_per_channel_zero_points q_scale q_zero_point qscheme quantize_per_channel quantize_per_tensor
        quantize_per_tensor_dynamic quantized_batch_norm quantized_gru quantized_lstm quantized_max_pool1d
        quantized_max_pool2d quantized_max_pool3d""",
    ),
)
TORCHVISION = _named("torchvision", "nms qnms qroi_align roi_align")
# Queries of a tensor's metadata, casts, and other operators that cannot be passed straight to torch.
WITH_OWN_RULE = frozenset().union(
    _named(
        "prim",
        """NumToTensor abs data device dtype is_cpu is_cuda is_meta is_mkldnn is_mps is_nested is_quantized is_sparse
        is_vulkan is_xla is_xpu itemsize layout nbytes requires_grad shape""",
    ),
    _named(
        "aten",
        """Bool Float FloatImplicit Int IntImplicit ScalarImplicit __interpolate __upsample __upsample_bilinear
        __upsample_nearest _cast_Byte _cast_Char _cast_Double _cast_Float _cast_Half _cast_Int _cast_Long _cast_Short
        _convolution _pack_padded_sequence _reshape_alias _unsafe_view alpha_dropout alpha_dropout_ as_tensor cpu cuda
        detach_ dim dropout dropout_ element_size empty empty_like feature_alpha_dropout feature_alpha_dropout_
        feature_dropout feature_dropout_ get_device is_complex is_contiguous is_floating_point is_leaf is_same_size
        is_signed item len new_empty numel promote_types requires_grad_ result_type size stft stride tensor to view
        view_as""",
    ),
)
# The operators that have an adapter in the runtime. A test checks that the runtime has exactly these.
ADAPTED = QUANTIZED_ONLY | TORCHVISION | WITH_OWN_RULE | PACKING.keys()

# Torch's quantized operators that qconvert does not run, by reason.
LEFT_OUT = {
    "It makes a tensor that holds a C++ pointer, which no file can carry.": _named(
        "quantized", "linear_prepack_legacy linear_prepack_fp16_legacy make_quantized_cell_params"
    ),
    "Its weight is laid out for the CPU that packed it, and only torch.compile emits it.": _named(
        "quantized", "int4mm_packed_weight_cpu"
    ),
    "It quantizes a table against given ranges, which is a step of conversion and not of inference.": _named(
        "quantized", " ".join(f"embedding_bag_{rate}_prepack_with_rowwise_min_max" for rate in ("byte", "4bit", "2bit"))
    ),
    "It exposes memory that was never written, or rebinds a storage.": _named(
        "aten", "_empty_per_channel_affine_quantized empty_quantized empty_strided resize_ set_"
    ),
    "The reader replaces this old name with today's.": _named("quantized", "conv_prepack conv_unpack"),
}

SUPPORTED = FLOAT | ADAPTED | BUILTINS.keys()


def unsupported_operators(program: Program) -> list[str]:
    """The unsupported operators anywhere in the program, whether or not a call reaches them."""
    return sorted(program.operators - SUPPORTED)
