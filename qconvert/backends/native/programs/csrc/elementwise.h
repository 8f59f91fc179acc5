// Operators on dense tensors, whatever the order of their axes.

INLINE Ints combine(const Binary *op, Arithmetic arithmetic, Ints a, Ints b) {
    if (arithmetic == ADD_FBGEMM) {
        Floats left = fused_multiply_add(to_floats(a), splat(op->scales[0]), splat(op->offsets[0]));
        Floats right = fused_multiply_add(to_floats(b), splat(op->scales[1]), splat(op->offsets[1]));
        return round_to_ints((left + right) * op->output_multiplier);
    }
    a -= op->zero_points[0];
    b -= op->zero_points[1];
    if (arithmetic == MUL) return round_to_ints(to_floats(a * b) * op->output_multiplier);
    Ints sum = a * op->multipliers[0] + b * op->multipliers[1];
    // Divides by 2^shift. Taking 1 from negative sums makes halves round away from zero.
    return (((sum + (sum >> 31)) >> (op->shift - 1)) + 1) >> 1;
}

// Combines `rows` runs of at most BLOCK elements, which lie `pitch` apart. `output` may be `a`.
INLINE void combine_rows_as(const Binary *parameters, Arithmetic arithmetic, uint8_t *output, const uint8_t *a,
                            const uint8_t *b, int64_t rows, int64_t pitch, int64_t count) {
    const Binary op = *parameters;  // a copy can stay in registers, since no store can change it
    for (int64_t at = 0; at < rows * pitch; at += pitch) {
        Ints left[BLOCK_VECTORS], right[BLOCK_VECTORS];
        load_block(left, a + at, count);
        load_block(right, b + at, count);
        EACH_VECTOR(v, BLOCK_VECTORS) left[v] = combine(&op, arithmetic, left[v], right[v]);
        store_bytes(output + at, saturate(left, op.saturation), count);
    }
}

OUT_OF_LINE void combine_rows(const Binary *op, uint8_t *output, const uint8_t *a, const uint8_t *b, int64_t rows,
                              int64_t pitch, int64_t count) {
    switch (op->arithmetic) {
        case ADD_FBGEMM: combine_rows_as(op, ADD_FBGEMM, output, a, b, rows, pitch, count); break;
        case ADD_QNNPACK: combine_rows_as(op, ADD_QNNPACK, output, a, b, rows, pitch, count); break;
        case MUL: combine_rows_as(op, MUL, output, a, b, rows, pitch, count); break;
    }
}

static void combine_adjacent(const Binary *op, uint8_t *output, const uint8_t *a, const uint8_t *b, int64_t count) {
    const int64_t whole = count / BLOCK * BLOCK;
    combine_rows(op, output, a, b, count / BLOCK, BLOCK, BLOCK);
    if (whole < count) combine_rows(op, output + whole, a + whole, b + whole, 1, BLOCK, count - whole);
}

static void binary_kernel(Call *call, int64_t task) {
    const Binary *op = call->parameters;
    const Range range = task_range(&op->span, task);
    const uint8_t *a = call->input, *b = call->other;
    uint8_t *output = call->output;
    combine_adjacent(op, output + range.begin, a + range.begin, b + range.begin, range.end - range.begin);
}

typedef struct {
    Span span;
    Saturation saturation;
} Clamp;

static void clamp_kernel(Call *call, int64_t task) {
    const Clamp op = *(const Clamp *)call->parameters;
    const Range range = task_range(&op.span, task);
    const uint8_t *input = call->input;
    uint8_t *output = call->output;
    for (int64_t i = range.begin; i < range.end; i += BLOCK)
        store_bytes(output + i, clamp_bytes(load_bytes(input + i, range.end - i), op.saturation), range.end - i);
}

static void look_up_kernel(Call *call, int64_t task) {
    const Range range = task_range(call->parameters, task);
    const uint8_t *input = call->input, *table = call->other;
    uint8_t *output = call->output;
    for (int64_t i = range.begin; i < range.end; i++) output[i] = table[input[i]];
}

// Releases of torch add the zero point either in a fused multiply-add, or after rounding.
typedef struct {
    Span span;
    int64_t adds_zero_point_after;
} Quantize;

INLINE Ints quantize(Floats values, Floats inverse_scale, Floats zero_point, bool adds_zero_point_after) {
    if (!adds_zero_point_after) return round_to_ints(fused_multiply_add(values, inverse_scale, zero_point));
    const Floats rounder = splat(0x1.8p23f);  // adding this rounds to an integer, and NaN stays NaN
    return round_to_ints((values * inverse_scale + rounder) - (rounder - zero_point));
}

static void quantize_kernel(Call *call, int64_t task) {
    const Quantize op = *(const Quantize *)call->parameters;
    const Range range = task_range(&op.span, task);
    const Floats inverse = splat(1.0f / call->qparams->scale), zero_point = splat((float)call->qparams->zero_point);
    const float *input = call->input;
    uint8_t *output = call->output;
    for (int64_t i = range.begin; i < range.end; i += BLOCK) {
        Ints block[BLOCK_VECTORS];
        EACH_VECTOR(v, BLOCK_VECTORS) {
            const int64_t at = min(i + v * LANES, range.end);
            block[v] = quantize(load_floats(input + at, range.end - at), inverse, zero_point, op.adds_zero_point_after);
        }
        store_bytes(output + i, narrow(block, 0), range.end - i);
    }
}

static void dequantize_kernel(Call *call, int64_t task) {
    const Range range = task_range(call->parameters, task);
    const QParams qparams = *call->qparams;
    const uint8_t *restrict input = call->input;
    float *restrict output = call->output;
    for (int64_t i = range.begin; i < range.end; i++)
        output[i] = (float)(input[i] - qparams.zero_point) * qparams.scale;
}

// Writes the minimum and maximum of the task's values and 0. The maximum is NaN if a value is not finite.
static void min_max_kernel(Call *call, int64_t task) {
    const Range range = task_range(call->parameters, task);
    const float *input = call->input;
    Floats lows[BLOCK_VECTORS], highs[BLOCK_VECTORS], zeros[BLOCK_VECTORS];
    EACH_VECTOR(v, BLOCK_VECTORS) lows[v] = highs[v] = zeros[v] = splat(0);
    for (int64_t i = range.begin; i < range.end; i += BLOCK) {
        EACH_VECTOR(v, BLOCK_VECTORS) {
            const int64_t at = min(i + v * LANES, range.end);
            const Floats values = load_floats(input + at, range.end - at);
            lows[v] = min_floats(lows[v], values);
            highs[v] = max_floats(highs[v], values);
            zeros[v] += values - values;  // NaN for infinity and for NaN
        }
    }
    float low[LANES], high[LANES], zero[LANES];
    store_floats(low, min_floats(min_floats(lows[0], lows[1]), min_floats(lows[2], lows[3])), LANES);
    store_floats(high, max_floats(max_floats(highs[0], highs[1]), max_floats(highs[2], highs[3])), LANES);
    store_floats(zero, zeros[0] + zeros[1] + zeros[2] + zeros[3], LANES);
    for (int lane = 1; lane < LANES; lane++) {
        if (low[lane] < low[0]) low[0] = low[lane];
        if (high[lane] > high[0]) high[0] = high[lane];
        zero[0] += zero[lane];
    }
    float *output = call->output;
    output[2 * task] = low[0];
    output[2 * task + 1] = high[0] + zero[0];
}

typedef struct {
    int64_t ranges;  // the number of (min, max) pairs in the input
    int64_t steps;   // 255, or 127 with reduce_range
} ChooseQParams;

// The qparams of dynamic quantization. An input that is not finite gets the scale NaN, so all outputs are NaN.
static void choose_qparams_kernel(Call *call, int64_t task) {
    (void)task;
    const ChooseQParams *op = call->parameters;
    const float *ranges = call->input, smallest_scale = 6.1e-5f;
    QParams *output = call->output;
    double low = 0, high = 0;
    for (int64_t i = 0; i < op->ranges; i++) {
        if (isnan(ranges[2 * i + 1])) {
            *output = (QParams){NAN, 0};
            return;
        }
        low = fmin(low, ranges[2 * i]);
        high = fmax(high, ranges[2 * i + 1]);
    }
    double scale = (high - low) / (double)op->steps;
    if (isinf(1.0f / (float)scale)) scale = 0.1;
    *output = (QParams){(float)fmax(scale, smallest_scale), (int32_t)fmin(rint(-low / scale), (double)op->steps)};
}

#define ELEMENTWISE_KERNELS \
    KERNEL(binary, Binary), KERNEL(clamp, Clamp), KERNEL(look_up, Span), KERNEL(quantize, Quantize), \
    KERNEL(dequantize, Span), KERNEL(min_max, Span), KERNEL(choose_qparams, ChooseQParams)
