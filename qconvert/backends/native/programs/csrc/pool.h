// Max and average pooling of a channels-last input.

enum { POOL_AXES = 3 };  // depth, height, width

// The windows of a pooling along one axis. With a kernel of 0 they are adaptive, and divide the input evenly.
typedef struct {
    int64_t input_size, output_size, kernel, stride, padding, dilation;
} PoolAxis;

// How the sum of a window becomes its average.
typedef enum { ZERO_POINT_AFTER, ZERO_POINT_BEFORE, ZERO_POINT_FUSED, SUM_TIMES_FACTOR, SUM_OVER_FACTOR } Averaging;

typedef struct {
    Span span;  // of output pixels
    PoolAxis axes[POOL_AXES];
    int64_t channels;
    int64_t vector_channels;  // the channels below this take averaging[0], and the rest averaging[1]
    int64_t divisor, counts_padding;  // with a divisor of 0, each window is divided by its own length
    int32_t averaging[2], zero_point;
    float scale;  // qnnpack multiplies by it and divides again. It is 1 for the other engines.
} Pool;

// The input indices that one output index covers along one axis: the first, their count, and the count with padding.
typedef struct {
    int64_t first, count, padded_count;
} Window;

INLINE Window window_at(const PoolAxis *axis, int64_t index) {
    if (!axis->kernel) {
        const int64_t first = index * axis->input_size / axis->output_size;
        const int64_t count = ceil_div((index + 1) * axis->input_size, axis->output_size) - first;
        return (Window){first, count, count};
    }
    const int64_t start = index * axis->stride - axis->padding, room = axis->input_size - start;
    const int64_t skipped = start < 0 ? ceil_div(-start, axis->dilation) : 0;
    const int64_t inside = (axis->kernel - 1) * axis->dilation < room ? axis->kernel : ceil_div(room, axis->dilation);
    const int64_t count = max(inside - skipped, 0);
    return (Window){count ? start + skipped * axis->dilation : 0, count, min(axis->kernel, room + axis->padding)};
}

// One output pixel's window: the address of its first pixel, and its length and pitch along each axis.
typedef struct {
    const uint8_t *first;
    int64_t count[POOL_AXES], pitch[POOL_AXES];
    int64_t padded_pixels;
} Box;

#define EACH_PIXEL(box, pixel)                                                                              \
    for (int64_t d = 0; d < box.count[0]; d++)                                                              \
        for (int64_t h = 0; h < box.count[1]; h++)                                                          \
            for (int64_t w = 0, pixel = d * box.pitch[0] + h * box.pitch[1]; w < box.count[2]; \
                 w++, pixel += box.pitch[2])

INLINE Box box_of(const Call *call, int64_t pixel) {
    const Pool *pool = call->parameters;
    Box box = {.first = call->input, .padded_pixels = 1};
    int64_t pitch = pool->channels;
    UNROLL for (int i = POOL_AXES - 1; i >= 0; i--) {
        const PoolAxis *axis = &pool->axes[i];
        const Window window = window_at(axis, pixel % axis->output_size);
        box.first += window.first * pitch;
        box.count[i] = window.count;
        box.pitch[i] = window.count > 1 ? axis->dilation * pitch : 0;
        box.padded_pixels *= window.padded_count;
        pitch *= axis->input_size;
        pixel /= axis->output_size;
    }
    box.first += pixel * pitch;  // what is left of `pixel` is its image's index
    return box;
}

static void max_pool_kernel(Call *call, int64_t task) {
    const Pool *pool = call->parameters;
    const Range pixels = task_range(&pool->span, task);
    const int64_t channels = pool->channels;
    const PoolAxis across = pool->axes[POOL_AXES - 1];
    Box box = {0};
    for (int64_t pixel = pixels.begin, column = pixel % across.output_size; pixel < pixels.end; pixel++) {
        // The divisions in box_of cost more than a small window does. So a window is usually its neighbor's, shifted.
        const int64_t last = column * across.stride - across.padding + (across.kernel - 1) * across.dilation;
        if (column && box.count[POOL_AXES - 1] == across.kernel && last < across.input_size)
            box.first += across.stride * channels;
        else box = box_of(call, pixel);
        if (++column == across.output_size) column = 0;
        for (int64_t channel = 0; channel < channels; channel += BLOCK) {
            Bytes largest = splat_bytes(0);
            EACH_PIXEL(box, at) largest = max_bytes(largest, load_bytes(box.first + at + channel, channels - channel));
            store_bytes((uint8_t *)call->output + pixel * channels + channel, largest, channels - channel);
        }
    }
}

// Torch has several kernels for averages, and each rounds in its own order.
INLINE float factor_of(const Pool *pool, Averaging averaging, const Box *box) {
    const int64_t pixels = pool->counts_padding ? box->padded_pixels : box->count[0] * box->count[1] * box->count[2];
    const float divisor = (float)(pool->divisor ? pool->divisor : pixels);
    switch (averaging) {
        case ZERO_POINT_AFTER: return pool->scale / (pool->scale * divisor);
        case SUM_TIMES_FACTOR: return 1.0f / (float)box->count[0] / (float)box->count[1] / (float)box->count[2];
        case SUM_OVER_FACTOR: return divisor;
        default: return 1.0f / (1.0f / (1.0f / divisor));  // as torch inverts it, which can change the last bit
    }
}

INLINE Ints average(Averaging averaging, Ints sums, int32_t count, float factor, int32_t zero_point) {
    const Floats centered = to_floats(sums - count * zero_point), shift = splat((float)zero_point);
    switch (averaging) {
        case ZERO_POINT_AFTER: return round_to_ints(centered * factor) + zero_point;
        case ZERO_POINT_BEFORE: return round_to_ints(centered * factor + shift);
        case ZERO_POINT_FUSED: return round_to_ints(fused_multiply_add(centered, splat(factor), shift));
        case SUM_TIMES_FACTOR: return round_to_ints(to_floats(sums) * factor);
        default: return round_to_ints(to_floats(sums) / factor);
    }
}

static void avg_pool_kernel(Call *call, int64_t task) {
    const Pool *pool = call->parameters;
    const Range pixels = task_range(&pool->span, task);
    const int64_t channels = pool->channels;
    for (int64_t pixel = pixels.begin; pixel < pixels.end; pixel++) {
        const Box box = box_of(call, pixel);
        const int32_t count = (int32_t)(box.count[0] * box.count[1] * box.count[2]);
        const float factors[2] = {factor_of(pool, pool->averaging[0], &box), factor_of(pool, pool->averaging[1], &box)};
        for (int64_t channel = 0; channel < channels; channel += BLOCK) {
            Ints sums[BLOCK_VECTORS] = {0}, values[BLOCK_VECTORS];
            EACH_PIXEL(box, at) {
                load_block(values, box.first + at + channel, channels - channel);
                EACH_VECTOR(v, BLOCK_VECTORS) sums[v] += values[v];
            }
            EACH_VECTOR(v, BLOCK_VECTORS) {
                const int loop = channel + v * LANES >= pool->vector_channels;
                values[v] = average(pool->averaging[loop], sums[v], count, factors[loop], pool->zero_point);
            }
            store_bytes((uint8_t *)call->output + pixel * channels + channel, narrow(values, 0), channels - channel);
        }
    }
}

#define POOL_KERNELS KERNEL(max_pool, Pool), KERNEL(avg_pool, Pool)
