// From int32 accumulators to a layer's output, with each operation rounded as each engine rounds.

// A task works in strips, which stay in the first-level cache. A strip holds the sums that a tile did not requantize.
enum { STRIP_ROWS = 24 };

// Up to STRIP_ROWS output pixels by up to BLOCK output channels.
typedef struct {
    Ints sums[STRIP_ROWS][BLOCK_VECTORS];
    Ints initial[BLOCK_VECTORS];  // what each row of sums starts from
    Floats scale[BLOCK_VECTORS], bias[BLOCK_VECTORS];
    Bytes low, high;
    const Epilogue *op;
    int64_t rows, channels;
    int64_t padded_channel;  // where its channels begin in the weights and the per-channel arrays
    int64_t output_offset;   // of its first element
    int64_t pitch;            // from one pixel of the output to the next
    uint8_t *output;         // the whole tensor
    uintptr_t ahead, pace;   // the weights to fetch next, and how far that moves for each cache line that is read
} Strip;

// Sets what the strips of one block of channels share. The products will be of the inputs minus `offset`.
INLINE void begin_block(Strip *strip, const Call *call, int64_t group, int64_t channel, int32_t offset) {
    const Conv *conv = call->parameters;
    const Epilogue *op = strip->op = &conv->epilogue;
    strip->low = splat_bytes(op->saturation.low), strip->high = splat_bytes(op->saturation.high);
    strip->channels = min(conv->group_outputs - channel, BLOCK);
    strip->padded_channel = group * conv->padded_outputs + channel;
    strip->output = call->output, strip->pitch = conv->groups * conv->group_outputs;
    EACH_VECTOR(v, BLOCK_VECTORS) {
        const int64_t at = strip->padded_channel + v * LANES;
        strip->scale[v] = load_floats(op->scale + at, LANES), strip->bias[v] = load_floats(op->bias + at, LANES);
        // sum((x - zero_point) * w) is sum((x - offset) * w) + (offset - zero_point) * sum(w).
        const UnsignedInts sums = (UnsignedInts)load_ints(conv->weight_sums + at);
        const UnsignedInts bias = (UnsignedInts)load_ints(op->integer_bias + at);
        strip->initial[v] = (Ints)((uint32_t)(offset - call->qparams->zero_point) * sums + bias);
    }
}

// qnnpack adds its bias as an integer. This does so for a bias that could overflow int32.
INLINE Floats add_in_double(Ints sums, Floats bias) {
    int32_t integers[LANES];
    float floats[LANES];
    store_ints(integers, sums);
    store_floats(floats, bias, LANES);
    for (int lane = 0; lane < LANES; lane++) floats[lane] = (float)((double)integers[lane] + floats[lane]);
    return load_floats(floats, LANES);
}

// Scales a sum to steps of the output's scale. The caller rounds the result.
INLINE Floats rescale(const Epilogue *op, Formula formula, Ints sums, Floats scale, Floats bias) {
    if (formula == REQUANTIZE_WIDE_BIAS) return add_in_double(sums, bias) * scale;
    if (formula == REQUANTIZE_FBGEMM)
        return fused_multiply_add(bias, splat(op->bias_multiplier), to_floats(sums)) * scale;
    const Floats values = to_floats(sums) * op->input_scale * scale + bias;
    return values * op->output_multiplier + (float)op->saturation.zero_point;
}

INLINE Bytes saturate_as(const Epilogue *op, Formula formula, const Ints block[BLOCK_VECTORS], const Strip *strip) {
    const int32_t zero_point = formula == REQUANTIZE_ONEDNN ? 0 : op->saturation.zero_point;  // `rescale` added it
    return min_bytes(max_bytes(narrow(block, zero_point), strip->low), strip->high);
}

// The destination of the tiles that begin at vector `first` of a strip. As a local copy it can stay in registers.
typedef struct {
    Strip *strip;
    Epilogue op;
    uint8_t *output;
    int64_t pitch, channels;
    int first;
} Destination;

INLINE Destination destination_of(Strip *strip, int first) {
    uint8_t *output = strip->output + strip->output_offset + first * LANES;
    return (Destination){strip, *strip->op, output, strip->pitch, strip->channels - first * LANES, first};
}

INLINE void finish_tile(Finish finish, int rows, int vectors, Ints sums[][BLOCK_VECTORS], Destination to,
                        int64_t first_row) {
    if (finish == IN_STRIP) {
        EACH_ROW(row, rows) EACH_VECTOR(v, vectors) to.strip->sums[first_row + row][to.first + v] = sums[row][v];
        return;
    }
    const Formula formula = finish == IN_TILE_FBGEMM ? REQUANTIZE_FBGEMM : REQUANTIZE_ONEDNN;
    const Floats *scale = to.strip->scale + to.first, *bias = to.strip->bias + to.first;
    const int block_rows = vectors == BLOCK_VECTORS / 2 && rows % 2 == 0 ? 2 : 1;  // the rows that fill one block
    EACH_ROW(group, rows / block_rows) {
        Ints block[BLOCK_VECTORS] = {0};
        EACH_ROW(row, block_rows) EACH_VECTOR(v, vectors) {
            const Floats values = rescale(&to.op, formula, sums[group * block_rows + row][v], scale[v], bias[v]);
            block[row * vectors + v] = round_in_range(values);
        }
        const Bytes bytes = saturate_as(&to.op, formula, block, to.strip);
        EACH_ROW(row, block_rows) {
            uint8_t *output = to.output + (first_row + group * block_rows + row) * to.pitch;
            store_part(output, row ? upper_half(bytes) : bytes, vectors * LANES, to.channels);
        }
    }
}

static void requantize_strip(const Strip *strip, uint8_t *output) {
    const Epilogue *op = strip->op;
    for (int64_t row = 0; row < strip->rows; row++) {
        Ints block[BLOCK_VECTORS] = {0};
        for (int v = 0; v * LANES < strip->channels; v++)
            block[v] = round_to_ints(rescale(op, op->formula, strip->sums[row][v], strip->scale[v], strip->bias[v]));
        store_bytes(output + row * strip->pitch, saturate_as(op, op->formula, block, strip), strip->channels);
    }
}

static void dequantize_strip(const Strip *strip, float input_scale, float *output) {
    const bool is_fused = strip->op->formula == FLOAT_FUSED;
    const int64_t rows = strip->rows, channels = strip->channels, pitch = strip->pitch;
    Floats scale[BLOCK_VECTORS], bias[BLOCK_VECTORS];
    EACH_VECTOR(v, BLOCK_VECTORS) scale[v] = strip->scale[v] * input_scale, bias[v] = strip->bias[v];
    for (int64_t row = 0; row < rows; row++) {
        EACH_VECTOR(v, BLOCK_VECTORS) {
            if (v * LANES >= channels) continue;  // these sums were never written
            const Floats sums = to_floats(strip->sums[row][v]);
            const Floats values = is_fused ? fused_multiply_add(sums, scale[v], bias[v]) : sums * scale[v] + bias[v];
            store_floats(output + row * pitch + v * LANES, values, channels - v * LANES);
        }
    }
}

// The roundings are those of dequantize_strip, dequantize_kernel, a float add and quantize_kernel.
static void add_float_residual(const Strip *strip, float input_scale, uint8_t *output, const uint8_t *residual) {
    const Epilogue op = *strip->op;  // a copy can stay in registers, since no store can change it
    const int64_t rows = strip->rows, channels = strip->channels, pitch = strip->pitch;
    const Floats inverse = splat(op.output_multiplier), zero_point = splat((float)op.saturation.zero_point);
    Floats scale[BLOCK_VECTORS], bias[BLOCK_VECTORS];
    EACH_VECTOR(v, BLOCK_VECTORS) scale[v] = strip->scale[v] * input_scale, bias[v] = strip->bias[v];
    for (int64_t row = 0; row < rows; row++) {
        Ints block[BLOCK_VECTORS];
        load_block(block, residual + row * pitch, channels);
        EACH_VECTOR(v, BLOCK_VECTORS) {
            if (v * LANES >= channels) continue;  // these sums were never written
            const Floats sums = to_floats(strip->sums[row][v]);
            const Floats values =
                op.formula == FLOAT_FUSED ? fused_multiply_add(sums, scale[v], bias[v]) : sums * scale[v] + bias[v];
            const Floats other = to_floats(block[v] - op.residual_zero_point) * op.residual_scale;
            block[v] = quantize(values + other, inverse, zero_point, op.adds_zero_point_after);
        }
        store_bytes(output + row * pitch, clamp_bytes(narrow(block, 0), op.saturation), channels);
    }
}

// Turns the sums that finish_tile left in the strip into outputs, and adds any residual.
OUT_OF_LINE void finish_strip(const Call *call, const Strip *strip) {
    const Epilogue *op = strip->op;
    const int64_t pitch = strip->pitch;
    const bool is_float = op->formula == FLOAT_FUSED || op->formula == FLOAT_UNFUSED;
    if (is_float && !call->other) {
        dequantize_strip(strip, call->qparams->scale, (float *)call->output + strip->output_offset);
        return;
    }
    uint8_t *output = strip->output + strip->output_offset;
    if (is_float) {
        add_float_residual(strip, call->qparams->scale, output, (const uint8_t *)call->other + strip->output_offset);
        return;
    }
    if (op->finish == IN_STRIP) requantize_strip(strip, output);
    if (!call->other) return;
    // The residual is added to the requantized output, so fusing the add changes no bit.
    const uint8_t *residual = (const uint8_t *)call->other + strip->output_offset;
    if (strip->channels == pitch) combine_adjacent(&op->add, output, output, residual, strip->rows * pitch);
    else combine_rows(&op->add, output, output, residual, strip->rows, pitch, strip->channels);
}
