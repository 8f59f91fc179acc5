// A 3x3 convolution of stride 1 by Winograd's F(4x4, 3x3), which takes a quarter of the products, in exact integers.
//
// A patch is 4x4 output pixels, and has 6x6 input pixels. Inputs and weights are each transformed to 6x6 positions,
// which fit 16 bits. At each position they are multiplied and summed over the input channels, and those sums are
// transformed back. All of that wraps modulo 2^32 and ends as 576 times the true sum, which can be recovered if it is
// below 2^25 in size. winograd.py proves that for each layer.
//
// The weights are those of the direct kernel. Transformed, they would take eight times the bytes, so a few at a time
// are transformed in the first-level cache.

enum { PATCH = 4, SIDE = PATCH + 2, POSITIONS = SIDE * SIDE };
// The weights of so many input channels and so many output channels are transformed at once.
enum { SLAB = 64, PATCH_VECTORS = 2, PATCH_WIDTH = PATCH_VECTORS * LANES };

// Bytes are widened where they lie, so each array has the even channels first, and then the odd ones.
typedef int16_t SlabInputs[2][SLAB / 2];
// The spare turn, and the spare position, keep neighbors in different sets of the cache.
typedef int16_t SlabWeights[SLAB / DEPTH + 1][2][PATCH_WIDTH * DEPTH / 2];
typedef UnsignedInts PatchSums[BLOCK_VECTORS][POSITIONS + 1];

// A task's patches, and its parts of the scratch memory.
typedef struct {
    Range range;
    int64_t down, across;  // how many patches an image has
    int64_t slabs, pitch;
    PatchSums *sums;     // (patch)
    SlabInputs *inputs;  // (row of positions, slab, position in the row, patch), with `pitch` patches
    uint8_t *padding;    // a pixel of zero points
} Patches;

// Where a patch begins in the output.
typedef struct {
    int64_t image, top, left;
} Corner;

INLINE Patches patches_of(const Call *call, int64_t chunk) {
    const Conv *conv = call->parameters;
    Patches patches = {
        .down = ceil_div(conv->output_size[CONV_AXES - 2], PATCH),
        .across = ceil_div(conv->output_size[CONV_AXES - 1], PATCH),
        .slabs = ceil_div(conv->in_channels, SLAB),
        .pitch = conv->patch_chunk | 1,  // odd, so that rows fall into different sets of the cache
        .sums = call->scratch,
    };
    const int64_t count = conv->output_size[CONV_AXES - 3] * patches.down * patches.across;
    patches.range = task_range(&(Span){count, conv->patch_chunk}, chunk);
    patches.inputs = (SlabInputs *)(patches.sums + patches.pitch);
    patches.padding = (uint8_t *)(patches.inputs + POSITIONS * patches.slabs * patches.pitch);
    return patches;
}

INLINE Corner corner_of(const Patches *patches, int64_t patch) {
    const int64_t row = patch / patches->across;
    return (Corner){row / patches->down, row % patches->down * PATCH, patch % patches->across * PATCH};
}

INLINE SlabInputs *inputs_at(const Patches *patches, int64_t row, int64_t slab, int64_t column) {
    return patches->inputs + ((row * patches->slabs + slab) * SIDE + column) * patches->pitch;
}

// Each of the three transforms is applied along one axis and then along the other.

// Transformed inputs are at most 255 * 10 * 10 in size, which fits 16 bits.
INLINE void transform_inputs(Shorts x[SIDE]) {
    const Shorts a = x[4] - 4 * x[2], b = x[3] - 4 * x[1], c = x[4] - x[2], d = 2 * (x[3] - x[1]);
    x[0] = 4 * (x[0] - x[2]) + c;
    x[5] = x[5] - x[3] - 2 * d;
    x[1] = a + b, x[2] = a - b, x[3] = c + d, x[4] = c - d;
}

// The rows of Winograd's matrix G, each scaled to small integers, so weights end within 128 * 7 * 7. The true rows are
// these times 6, -4, -4, 1, 1 and 24, divided by 24. transform_sums applies those factors.
INLINE Shorts transform_weights(int position, Shorts first, Shorts second, Shorts third) {
    switch (position) {
        case 0: return first;
        case 1: return first + third + second;
        case 2: return first + third - second;
        case 3: return first + 4 * third + 2 * second;
        case 4: return first + 4 * third - 2 * second;
        default: return third;
    }
}

// Transforms six sums back, and leaves 24 times the results in the first four places.
INLINE void transform_sums(UnsignedInts x[SIDE]) {
    const UnsignedInts a = 4 * (x[1] + x[2]), b = 4 * (x[1] - x[2]), c = x[3] + x[4], d = x[3] - x[4];
    x[0] = 6 * x[0] + c - a;
    x[1] = 2 * d - b;
    x[2] = 4 * c - a;
    x[3] = 8 * (3 * x[5] + d) - b;
}

INLINE UnsignedInts divide_by_576(UnsignedInts multiples) {
    const uint32_t inverse_of_9 = 954437177;  // modulo 2^32
    return (UnsignedInts)((Ints)(multiples * inverse_of_9) >> 6);
}

// Transforms `count` channels of a patch, or as many as a vector has bytes.
INLINE void stage_channels(const Patches *patches, const uint8_t *pixels[SIDE][SIDE], int64_t patch, int64_t channel,
                           int64_t count) {
    Shorts columns[2][SIDE][SIDE];
    for (int row = 0; row < SIDE; row++) {
        Shorts x[2][SIDE];
        UNROLL for (int column = 0; column < SIDE; column++) {
            const UnsignedShorts bytes = load_shorts(pixels[row][column] + channel, count);
            x[0][column] = (Shorts)(bytes & 255), x[1][column] = (Shorts)(bytes >> 8);
        }
        UNROLL for (int parity = 0; parity < 2; parity++) {
            transform_inputs(x[parity]);
            UNROLL for (int column = 0; column < SIDE; column++) columns[parity][column][row] = x[parity][column];
        }
    }
    for (int column = 0; column < SIDE; column++) {
        UNROLL for (int parity = 0; parity < 2; parity++) {
            Shorts x[SIDE];
            EACH_ROW(row, SIDE) x[row] = columns[parity][column][row];
            transform_inputs(x);
            EACH_ROW(row, SIDE) {
                int16_t *slab = inputs_at(patches, row, channel / SLAB, column)[patch][parity];
                store_shorts(slab + channel % SLAB / 2, x[row]);
            }
        }
    }
}

OUT_OF_LINE void stage_patches(const Call *call, const Patches patches) {
    const Conv *conv = call->parameters;
    const int64_t height = conv->input_size[CONV_AXES - 2], width = conv->input_size[CONV_AXES - 1];
    const int64_t channels = conv->in_channels, chunk = sizeof(Shorts);
    memset(patches.padding, call->qparams->zero_point, (size_t)channels);
    for (int64_t patch = 0; patch < patches.range.end - patches.range.begin; patch++) {
        const Corner corner = corner_of(&patches, patches.range.begin + patch);
        const uint8_t *image = (const uint8_t *)call->input + corner.image * height * width * channels;
        const uint8_t *pixels[SIDE][SIDE];
        for (int64_t row = 0, y = corner.top - conv->padding[CONV_AXES - 2]; row < SIDE; row++, y++)
            for (int64_t column = 0, x = corner.left - conv->padding[CONV_AXES - 1]; column < SIDE; column++, x++) {
                const bool is_inside = 0 <= y && y < height && 0 <= x && x < width;
                pixels[row][column] = is_inside ? image + (y * width + x) * channels : patches.padding;
            }
        int64_t channel = 0;
        for (; channel + chunk <= channels; channel += chunk) stage_channels(&patches, pixels, patch, channel, chunk);
        if (channel < channels) stage_channels(&patches, pixels, patch, channel, channels - channel);
    }
}

// The packed weights of PATCH_WIDTH output channels for one slab. The next DEPTH input channels lie `pitch` further.
typedef struct {
    const int8_t *first;
    int64_t turns, pitch, tap_pitch;
} Slab;

INLINE void stage_weights_as(int row, Slab slab, SlabWeights staged[SIDE]) {
    for (int64_t turn = 0; turn < slab.turns; turn++) {
        for (int byte = 0; byte < PATCH_WIDTH * DEPTH; byte += sizeof(Shorts)) {
            Shorts x[2][3];
            UNROLL for (int column = 0; column < 3; column++) {
                Shorts even[3], odd[3];
                UNROLL for (int tap = 0; tap < 3; tap++) {
                    const int8_t *address = slab.first + turn * slab.pitch + (3 * tap + column) * slab.tap_pitch + byte;
                    const UnsignedShorts bytes = load_shorts(address, sizeof(Shorts));
                    even[tap] = (Shorts)(bytes << 8) >> 8, odd[tap] = (Shorts)bytes >> 8;
                }
                x[0][column] = transform_weights(row, even[0], even[1], even[2]);
                x[1][column] = transform_weights(row, odd[0], odd[1], odd[2]);
            }
            UNROLL for (int column = 0; column < SIDE; column++)
                UNROLL for (int parity = 0; parity < 2; parity++)
                    store_shorts(staged[column][turn][parity] + byte / 2,
                                 transform_weights(column, x[parity][0], x[parity][1], x[parity][2]));
        }
    }
}

// Transforms a panel's weights to one row of positions.
OUT_OF_LINE void stage_weights(int row, const Slab *slab, SlabWeights staged[SIDE]) {
    switch (row) {
        case 0: stage_weights_as(0, *slab, staged); break;
        case 1: stage_weights_as(1, *slab, staged); break;
        case 2: stage_weights_as(2, *slab, staged); break;
        case 3: stage_weights_as(3, *slab, staged); break;
        case 4: stage_weights_as(4, *slab, staged); break;
        default: stage_weights_as(5, *slab, staged);
    }
}

// Which of a patch's sums a product adds to. The first slab's products begin them.
typedef struct {
    int vector, position;
    bool is_first;
} Target;

// Multiplies `count` patches at one position. Meanwhile it fetches a cache line at each turn, from `ahead` on.
INLINE void multiply_patches(int count, SlabInputs *inputs, SlabWeights weights, int64_t turns, PatchSums *totals,
                             Target at, uintptr_t ahead) {
    Ints sums[TILE_PATCHES][PATCH_VECTORS];
    UNROLL for (int patch = 0; patch < count; patch++) EACH_VECTOR(v, PATCH_VECTORS)
        sums[patch][v] = at.is_first ? (Ints){0} : (Ints)totals[patch][at.vector + v][at.position];
    for (int64_t turn = 0; turn < turns; turn++) {
        PREFETCH(ahead + (uintptr_t)turn * CACHE_LINE);
        UNROLL for (int parity = 0; parity < 2; parity++) {
            Wide panel[PATCH_VECTORS];
            EACH_VECTOR(v, PATCH_VECTORS) panel[v] = load_wide(weights[turn][parity] + v * LANES * DEPTH / 2);
            UNROLL for (int patch = 0; patch < count; patch++) {
                const Wide values = broadcast_wide(inputs[patch][parity] + turn * (DEPTH / 2));
                EACH_VECTOR(v, PATCH_VECTORS) sums[patch][v] = dot_wide(sums[patch][v], values, panel[v]);
            }
        }
    }
    UNROLL for (int patch = 0; patch < count; patch++) EACH_VECTOR(v, PATCH_VECTORS)
        totals[patch][at.vector + v][at.position] = (UnsignedInts)sums[patch][v];
}

// Sums all positions of all patches for PATCH_WIDTH output channels, which begin at `vector` of the block.
OUT_OF_LINE void multiply_positions(const Conv *conv, const Patches *patches, int64_t channel, int vector) {
    enum { PANEL = TILE_VECTORS * LANES };
    const int64_t panel = channel / PANEL * PANEL, width = min(conv->padded_outputs - panel, PANEL);
    const int64_t depth = conv->taps * conv->tap_length, count = patches->range.end - patches->range.begin;
    const int8_t *weights = conv->weights + panel * depth + (channel - panel) * DEPTH;
    // Tiles get equal sizes, since a small tile stalls on the latency of its own sums.
    const int64_t tiles = ceil_div(count, TILE_PATCHES), smaller = count / tiles, larger_tiles = count % tiles;
    // While a panel is in use, the next one is fetched, a part for each position.
    uintptr_t ahead = (uintptr_t)conv->weights + (uintptr_t)((channel + width) * depth);
    _Alignas(CACHE_LINE) SlabWeights staged[SIDE];
    for (int row = 0; row < SIDE; row++) {
        for (int64_t index = 0; index < patches->slabs; index++) {
            const int64_t turns = min(conv->in_channels - index * SLAB, SLAB) / DEPTH;
            stage_weights(row, &(Slab){weights + index * SLAB * width, turns, width * DEPTH, width * conv->in_channels},
                          staged);
            for (int column = 0; column < SIDE; column++, ahead += (uintptr_t)turns * PATCH_WIDTH * DEPTH / 4) {
                const Target at = {vector, row * SIDE + column, index == 0};
                SlabInputs *inputs = inputs_at(patches, row, index, column);
                PatchSums *totals = patches->sums;
                for (int64_t tile = 0; tile < tiles; tile++) {
                    const int64_t size = smaller + (tile < larger_tiles);
                    UNROLL for (int each = 1; each <= TILE_PATCHES; each++)
                        if (size == each) multiply_patches(each, inputs, staged[column], turns, totals, at, ahead);
                    inputs += size, totals += size;
                }
            }
        }
    }
}

// Writes the accumulators of a patch's pixels into four strips, one for each row, from `first` on.
INLINE void unfold_patch(PatchSums sums, Strip strips[PATCH], int64_t first) {
    for (int64_t v = 0, vectors = strips[0].channels / LANES; v < vectors; v++) {
        const UnsignedInts initial = (UnsignedInts)strips[0].initial[v];
        UnsignedInts rows[PATCH][SIDE];
        UNROLL for (int column = 0; column < SIDE; column++) {
            UnsignedInts x[SIDE];
            EACH_ROW(row, SIDE) x[row] = sums[v][row * SIDE + column];
            transform_sums(x);
            EACH_ROW(row, PATCH) rows[row][column] = x[row];
        }
        EACH_ROW(row, PATCH) {
            transform_sums(rows[row]);
            UNROLL for (int column = 0; column < PATCH; column++)
                strips[row].sums[first + column][v] = (Ints)(divide_by_576(rows[row][column]) + initial);
        }
    }
}

// A block has all its vectors or half of them, since the layer has a multiple of PATCH_WIDTH channels.
INLINE void finish_rows(Finish finish, Strip *strip) {
    const Destination to = destination_of(strip, 0);
    for (int64_t row = 0, rows = strip->rows; row < rows; row++) {
        if (to.channels == BLOCK) finish_tile(finish, 1, BLOCK_VECTORS, strip->sums + row, to, row);
        else finish_tile(finish, 1, PATCH_VECTORS, strip->sums + row, to, row);
    }
}

// Patches that lie side by side share their strips.
OUT_OF_LINE void finish_patches(const Call *call, const Patches *patches, Strip strips[PATCH]) {
    const Conv *conv = call->parameters;
    const int64_t height = conv->output_size[CONV_AXES - 2], width = conv->output_size[CONV_AXES - 1];
    for (int64_t patch = patches->range.begin, count; patch < patches->range.end; patch += count) {
        const Corner corner = corner_of(patches, patch);
        count = min(min(patches->range.end - patch, patches->across - corner.left / PATCH), STRIP_ROWS / PATCH);
        for (int64_t i = 0; i < count; i++)
            unfold_patch(patches->sums[patch - patches->range.begin + i], strips, i * PATCH);
        for (int64_t row = 0; row < min(height - corner.top, PATCH); row++) {
            const int64_t pixel = (corner.image * height + corner.top + row) * width + corner.left;
            strips[row].rows = min(width - corner.left, count * PATCH);
            strips[row].output_offset = pixel * conv->group_outputs + strips[row].padded_channel;
            if (conv->epilogue.finish == IN_TILE_FBGEMM) finish_rows(IN_TILE_FBGEMM, &strips[row]);
            if (conv->epilogue.finish == IN_TILE_ONEDNN) finish_rows(IN_TILE_ONEDNN, &strips[row]);
            finish_strip(call, &strips[row]);
        }
    }
}

// A task computes one block of output channels for one chunk of patches.
static void winograd_kernel(Call *call, int64_t task) {
    const Conv *conv = call->parameters;
    const int64_t blocks = ceil_div(conv->group_outputs, BLOCK), chunk = task / blocks, channel = task % blocks * BLOCK;
    const Patches patches = patches_of(call, chunk);
    if (call->staged_chunk != chunk) stage_patches(call, patches);
    call->staged_chunk = chunk;

    Strip strips[PATCH];
    for (int row = 0; row < PATCH; row++) begin_block(&strips[row], call, 0, channel, 0);
    for (int vector = 0; vector * LANES < strips[0].channels; vector += PATCH_VECTORS)
        multiply_positions(conv, &patches, channel + vector * LANES, vector);
    finish_patches(call, &patches, strips);
}
