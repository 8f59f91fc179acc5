// Convolutions and linear layers.

#ifndef HAS_ROUTES
// Adds the products of the next TURN_DEPTH inputs of each window, from `at` on.
INLINE void multiply_turn(int rows, int vectors, Ints sums[][BLOCK_VECTORS], const Input *const *windows, int64_t at,
                          const int8_t *weights, Routes *routes) {
    (void)routes;
    Weights panel[TILE_VECTORS];
    EACH_VECTOR(v, vectors) panel[v] = load_weights(weights + v * LANES * DEPTH);
    EACH_ROW(row, rows) {
        const Inputs inputs = broadcast_inputs(windows[row] + at);
        EACH_VECTOR(v, vectors) sums[row][v] = dot(sums[row][v], inputs, panel[v]);
    }
}
#endif

// Sums `rows` windows against a panel of `vectors` vectors of output channels, which starts at vector `first`.
// The panel's weights are packed in the order in which they are read: tap, depth, output channel.
INLINE void multiply_tile(Finish finish, int rows, int vectors, const Conv *conv, const Input *const *windows,
                          Strip *strip, int64_t first_row, int first, Routes *routes) {
    Ints sums[TILE_ROWS][BLOCK_VECTORS];
    const Input *starts[TILE_ROWS];
    EACH_ROW(row, rows) {
        starts[row] = windows[first_row + row];
        EACH_VECTOR(v, vectors) sums[row][v] = strip->initial[first + v];
    }
    const uint64_t depth = conv->taps * conv->tap_length, start = (strip->padded_channel + first * LANES) * depth;
    const int8_t *weights = conv->weights + start;
    routes->turn = start / (LANES * TURN_DEPTH);
    // A full tile has little time to spare, so it prefetches only every other cache line. CPUs fetch them in pairs.
    const int turn_bytes = vectors * LANES * TURN_DEPTH;
    const int64_t fetches = ceil_div(turn_bytes, rows == TILE_ROWS ? 2 * CACHE_LINE : CACHE_LINE);
    const uintptr_t pace = strip->pace * turn_bytes / fetches / CACHE_LINE;
    uintptr_t ahead = strip->ahead;
    int64_t tap = 0;
    do {
        int64_t at = conv->tap_offsets[tap];
        const int64_t end = at + conv->tap_length;
        do {
            UNROLL for (int i = 0; i < fetches; i++, ahead += pace) PREFETCH(ahead);
            multiply_turn(rows, vectors, sums, starts, at, weights, routes);
            weights += vectors * LANES * TURN_DEPTH;
        } while ((at += TURN_DEPTH) < end);
    } while (++tap < conv->taps);
    strip->ahead = ahead;
    finish_tile(finish, rows, vectors, sums, destination_of(strip, first), first_row);
}

INLINE void multiply_dense(Finish finish, int vectors, const Conv *conv, const Input *const *windows, Strip *strip,
                           int first) {
    Routes routes = {.overflows = conv->overflows};
    int64_t row = 0;
    for (; row + TILE_ROWS <= strip->rows; row += TILE_ROWS)
        multiply_tile(finish, TILE_ROWS, vectors, conv, windows, strip, row, first, &routes);
    for (; row + 2 <= strip->rows; row += 2)
        multiply_tile(finish, 2, vectors, conv, windows, strip, row, first, &routes);
    if (row < strip->rows) multiply_tile(finish, 1, vectors, conv, windows, strip, row, first, &routes);
}

// Each channel has a lane of its own, and `dot` sums DEPTHWISE_DEPTH taps at a time.
INLINE void multiply_depthwise(Finish finish, int vectors, const Conv *conv, const Input *const *windows, Strip *strip,
                               int first) {
    const int8_t *weights = conv->weights + strip->padded_channel * conv->taps;
    const Destination to = destination_of(strip, first);
    for (int64_t row = 0; row < strip->rows; row++) {
        const Input *window = windows[row] + strip->padded_channel;
        Ints sums[BLOCK_VECTORS];
        EACH_VECTOR(v, vectors) sums[v] = strip->initial[v];
        for (int64_t tap = 0; tap < conv->taps; tap += DEPTHWISE_DEPTH) {
            const Input *taps[DEPTHWISE_DEPTH];
            UNROLL for (int i = 0; i < DEPTHWISE_DEPTH; i++) taps[i] = window + conv->tap_offsets[tap + i];
            Inputs inputs[BLOCK_VECTORS];
            interleave_taps(inputs, taps);
            EACH_VECTOR(v, vectors)
                sums[v] = dot(sums[v], inputs[v], load_weights(weights + tap * BLOCK + v * LANES * DEPTHWISE_DEPTH));
        }
        finish_tile(finish, 1, vectors, &sums, to, row);
    }
}

// A column of a 3x3 window: its three taps, interleaved for as many calls of `dot` as they need.
enum { COLUMN_TURNS = (3 + DEPTHWISE_DEPTH - 1) / DEPTHWISE_DEPTH, COLUMN_VECTORS = COLUMN_TURNS * BLOCK_VECTORS };

// An input column is the last of one window, the middle of the next, and the first of a third. Afterwards sums[i]
// belongs to the window whose columns 0 to `i` have been added.
INLINE void add_column(int vectors, Ints sums[3][BLOCK_VECTORS], const Strip *strip, Weights weights[3][COLUMN_VECTORS],
                       const Input *top, int64_t down) {
    const Input *taps[COLUMN_TURNS * DEPTHWISE_DEPTH];
    UNROLL for (int i = 0; i < COLUMN_TURNS * DEPTHWISE_DEPTH; i++) taps[i] = top + min(i, 2) * down;
    EACH_VECTOR(v, vectors) sums[2][v] = sums[1][v], sums[1][v] = sums[0][v], sums[0][v] = strip->initial[v];
    UNROLL for (int turn = 0; turn < COLUMN_TURNS; turn++) {
        Inputs inputs[BLOCK_VECTORS];
        interleave_taps(inputs, taps + turn * DEPTHWISE_DEPTH);
        EACH_VECTOR(v, vectors) UNROLL for (int i = 0; i < 3; i++)
            sums[i][v] = dot(sums[i][v], inputs[v], weights[i][turn * BLOCK_VECTORS + v]);
    }
}

// A depthwise layer with a 3x3 kernel, whose taps are listed by column. A window reuses its left neighbor's columns.
INLINE void multiply_depthwise_3x3(Finish finish, int vectors, const Conv *conv, const Input *const *windows,
                                   Strip *strip, int first) {
    const int64_t down = conv->tap_offsets[1], right = conv->tap_offsets[COLUMN_TURNS * DEPTHWISE_DEPTH];
    const int64_t rows = strip->rows, channel = strip->padded_channel;
    Weights weights[3][COLUMN_VECTORS];
    UNROLL for (int column = 0; column < 3; column++) EACH_VECTOR(v, COLUMN_VECTORS) weights[column][v] =
        load_weights(conv->weights + channel * conv->taps + (column * COLUMN_VECTORS + v) * LANES * DEPTHWISE_DEPTH);
    const Destination to = destination_of(strip, first);
    for (int64_t row = 0; row < rows;) {
        Ints sums[3][BLOCK_VECTORS] = {0};
        const Input *window = windows[row] + channel;
        add_column(vectors, sums, strip, weights, window, down);
        if (conv->window_pitch[CONV_AXES - 1] == right) {
            add_column(vectors, sums, strip, weights, window + right, down);
            do {
                add_column(vectors, sums, strip, weights, window + 2 * right, down);
                finish_tile(finish, 1, vectors, sums + 2, to, row);
            } while (++row < rows && windows[row] + channel == (window += right));
        } else {
            do {
                add_column(vectors, sums, strip, weights, window + right, down);
                add_column(vectors, sums, strip, weights, window + 2 * right, down);
                finish_tile(finish, 1, vectors, sums + 2, to, row);
            } while (++row < rows && windows[row] + channel == (window += 2 * right));
        }
    }
}

// Computes some vectors of a strip, from `first` on.
typedef void Multiply(const Conv *conv, const Input *const *windows, Strip *strip, int first);

// Each Finish and number of vectors gets a function of its own, since compilers run out of registers in a larger one.
#define SPECIALIZE(body, finish, vectors)                                                                              \
    static void body##_##finish##_##vectors(const Conv *conv, const Input *const *windows, Strip *strip, int first) { \
        body(finish, vectors, conv, windows, strip, first);                                                            \
    }
#define NAME_OF(body, finish, vectors) [vectors][finish] = body##_##finish##_##vectors,
#define EACH_FINISH(apply, body, vectors) \
    apply(body, IN_STRIP, vectors) apply(body, IN_TILE_FBGEMM, vectors) apply(body, IN_TILE_ONEDNN, vectors)
#define UP_TO_2(apply, body) EACH_FINISH(apply, body, 1) EACH_FINISH(apply, body, 2)
#define UP_TO_4(apply, body) UP_TO_2(apply, body) EACH_FINISH(apply, body, 3) EACH_FINISH(apply, body, 4)
#define DEFINE_TABLE(table, each, body) \
    each(SPECIALIZE, body) static Multiply *const table[][FINISHES] = {each(NAME_OF, body)}

#if TILE_VECTORS == 2
DEFINE_TABLE(DENSE, UP_TO_2, multiply_dense);
#else
DEFINE_TABLE(DENSE, UP_TO_4, multiply_dense);
#endif
DEFINE_TABLE(DEPTHWISE, UP_TO_4, multiply_depthwise);
DEFINE_TABLE(DEPTHWISE_3X3, UP_TO_4, multiply_depthwise_3x3);

static void convolve(Call *call, int64_t task, Multiply *const table[][FINISHES], int most_vectors) {
    const Conv *conv = call->parameters;
    const int64_t blocks = ceil_div(conv->group_outputs, BLOCK), chunk = task / blocks / conv->groups;
    const int64_t group = task / blocks % conv->groups, channel = task % blocks * BLOCK;
    const Range pixels = task_range(&(Span){conv->pixels, conv->chunk}, chunk);
    Cursor cursor = cursor_at(conv, pixels.begin);
    const Input *input = chunk_input(call, chunk, pixels, cursor.offset) + group * conv->group_inputs;
    cursor.offset = 0;

    Strip strip;
    begin_block(&strip, call, group, channel, INPUT_OFFSET);
    const int vectors = (int)ceil_div(strip.channels, LANES);
    // Each tile reads all weights of its panel, and meanwhile fetches its share of the next block's.
    const int64_t rows = pixels.end - pixels.begin, tiles = rows / TILE_ROWS + ceil_div(rows % TILE_ROWS, 2);
    strip.ahead = (uintptr_t)conv->weights + (strip.padded_channel + vectors * LANES) * conv->taps * conv->tap_length;
    strip.pace = ceil_div(CACHE_LINE, tiles);
    for (int64_t pixel = pixels.begin; pixel < pixels.end; pixel += STRIP_ROWS) {
        const Input *windows[STRIP_ROWS];
        strip.rows = min(pixels.end - pixel, STRIP_ROWS);
        strip.output_offset = pixel * strip.pitch + group * conv->group_outputs + channel;
        list_windows(conv, &cursor, input, windows, strip.rows);
        for (int first = 0; first < vectors; first += most_vectors)
            table[min(vectors - first, most_vectors)][conv->epilogue.finish](conv, windows, &strip, first);
        finish_strip(call, &strip);
    }
}

static void conv_kernel(Call *call, int64_t task) {
    if (((const Conv *)call->parameters)->patch_chunk) winograd_kernel(call, task);
    else convolve(call, task, DENSE, TILE_VECTORS);
}

static void depthwise_kernel(Call *call, int64_t task) { convolve(call, task, DEPTHWISE, BLOCK_VECTORS); }
static void depthwise_3x3_kernel(Call *call, int64_t task) { convolve(call, task, DEPTHWISE_3X3, BLOCK_VECTORS); }

#define CONV_KERNELS KERNEL(conv, Conv), KERNEL(depthwise, Conv), KERNEL(depthwise_3x3, Conv)
