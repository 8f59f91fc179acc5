// The data that Python hands to C. structs.py mirrors these types, field for field. The parameters that only one
// family of kernels reads are in that family's header.
//
// The kernels trust every size in them. For each call, sizes.c derives those from the shapes of the inputs, and checks
// each against its buffer.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { CONV_AXES = 4 };  // batch, depth, height, width
enum { CACHE_LINE = 64 };

typedef struct {
    float scale;
    int32_t zero_point;
} QParams;

// The last stage of a uint8 result: add `zero_point` to a rounded value, and clamp to low..high.
typedef struct {
    int32_t zero_point, low, high;
} Saturation;

// Elementwise instructions take `count` elements, `chunk` of them in each task.
typedef struct {
    int64_t count, chunk;
} Span;

typedef enum { ADD_FBGEMM, ADD_QNNPACK, MUL } Arithmetic;

typedef struct {
    Span span;
    int32_t arithmetic;
    int32_t zero_points[2];
    float scales[2], offsets[2];    // ADD_FBGEMM dequantizes with fma(q, scale, offset)
    int32_t multipliers[2], shift;  // ADD_QNNPACK works in fixed point
    float output_multiplier;
    Saturation saturation;
} Binary;

// How accumulators become outputs. epilogue.h has the formulas.
typedef enum { REQUANTIZE_FBGEMM, REQUANTIZE_ONEDNN, REQUANTIZE_WIDE_BIAS, FLOAT_FUSED, FLOAT_UNFUSED } Formula;

// The two usual formulas are applied while the sums are in registers, if their results always fit int32.
typedef enum { IN_STRIP, IN_TILE_FBGEMM, IN_TILE_ONEDNN, FINISHES } Finish;

typedef struct {
    const int32_t *integer_bias;  // these three have a value for each padded output channel
    const float *bias, *scale;
    int32_t formula, finish;
    float bias_multiplier, input_scale, output_multiplier;
    Saturation saturation;
    Binary add;  // of the residual, if the instruction has one
    // With a float formula, a residual is dequantized with these and added instead, and the sum is quantized.
    float residual_scale;
    int32_t residual_zero_point, adds_zero_point_after;
} Epilogue;

// Whether one turn's weights can overflow a 16-bit sum: of two products with any inputs (PAIRS), or of four
// products with inputs below 128 (FOURS).
enum { PAIRS_OVERFLOW = 1, FOURS_OVERFLOW = 2 };

// A convolution over a channels-last input. A linear layer is one with a 1x1 kernel.
//
// Offsets count elements of the padded input. A window is read as `taps` runs of `tap_length` adjacent elements.
// A task computes one block of output channels for one chunk of output pixels, or of Winograd's patches.
typedef struct {
    int64_t input_size[CONV_AXES], padding[CONV_AXES], padded_size[CONV_AXES], in_channels;
    int64_t output_size[CONV_AXES], window_pitch[CONV_AXES], pixels, chunk;
    int64_t window_pixels;  // from the first pixel of a window to its last, in the padded input
    int64_t is_staged;      // whether each chunk's input is first padded and converted into scratch memory
    int64_t groups, group_inputs, group_outputs, padded_outputs;
    int64_t taps, tap_length;
    int64_t patch_chunk;  // unless it is 0, winograd.h computes the layer, in chunks of so many patches
    const int8_t *weights;
    const uint8_t *overflows;  // for each vector of output channels and each turn, if the inner product has routes
    const int32_t *weight_sums;
    Epilogue epilogue;
    int64_t tap_offsets[];
} Conv;

// What an operand's offset counts from. Constants have absolute addresses, and an absent operand is the constant 0.
enum { BASE_CONSTANT, BASE_ARENA, BASE_FIRST_EXTERNAL };

typedef struct {
    int64_t base, offset;
} Operand;

// Its tasks are independent of each other, so they run in any order and on any thread.
typedef struct {
    int64_t opcode;  // the index of its kernel in the instruction set's list
    int64_t tasks;
    int64_t parameters;  // in bytes from the start of the program
    Operand output, input, other, qparams;
} Instruction;

// A program with the sizes of one call. Its instructions, the size of each external buffer, and the parameters follow.
// It runs `slices` times, on consecutive slices of each external buffer.
typedef struct {
    int64_t length, externals, arena_bytes, scratch_bytes, isa, slices, threads;
    Instruction instructions[];
} Program;

static inline const int64_t *external_bytes(const Program *program) {
    return (const int64_t *)(program->instructions + program->length);
}

// One operation of the arithmetic on a program's sizes. Its result and its operands are indices of the program's words.
typedef enum { PLUS, MINUS, TIMES, FLOOR_DIVIDE, MAXIMUM, EQUAL, LESS, LARGEST_DIVISOR, REQUIRE } SizeOperator;

typedef struct {
    int32_t operator, result, left, right;
} SizeOperation;

// A Program whose sizes are still to be filled in, followed by the words that its operations work on.
//
// The first input is the number of threads. The other inputs, and the results, come in groups, such as a shape.
typedef struct {
    const int64_t *words;
    const SizeOperation *operations;
    const int64_t *group_lengths;  // of the inputs, and then of the results
    int64_t word_count, operation_count, first_input, input_groups, first_result, result_groups;
} Template;

// Sums of rows of an embedding table, whose values have 8, 4 or 2 bits. bags.h has the formula.
typedef struct {
    const uint8_t *values;
    const uint8_t *qparams;  // a scale and an offset for each row: float32 with 8 bits, and otherwise float16
    int64_t rows, columns, bits, values_stride, qparams_stride;  // the strides count bytes
} Table;

// Bag `b` is indices[offsets[b]] up to indices[offsets[b + 1]]. The last bag may have no offset for its end.
typedef struct {
    const Table *table;
    const int64_t *indices, *offsets;
    const float *weights;  // one for each index, or NULL
    float *output;
    int64_t index_count, offset_count, bags;
} Bags;

static inline int64_t bag_end(const Bags *op, int64_t bag) {
    return bag + 1 < op->offset_count ? op->offsets[bag + 1] : op->index_count;
}

// An instruction as one thread's kernel sees it.
typedef struct {
    const void *parameters;
    void *output;
    const void *input, *other;  // `other` is a second input, a residual or a look-up table
    const QParams *qparams;     // of the uint8 side of a conversion, or of a convolution's input
    void *scratch;              // this thread's own
    int64_t staged_chunk;       // the chunk whose input `scratch` holds, or -1
} Call;

typedef struct {
    const char *name;  // Python finds the kernel's opcode by this name
    void (*run)(Call *call, int64_t task);
    int parameter_bytes;  // Python checks its own copy of the struct against this
} Kernel;

// The entry for the function NAME_kernel. Each family's header ends with a list of these.
#define KERNEL(name, Parameters) {#name, name##_kernel, (int)sizeof(Parameters)}

// The kernels for one instruction set, and the sizes that decide how weights are packed for them.
typedef struct {
    const char *name;
    int lanes, depth, turn_depth, depthwise_depth, tile_rows, tile_vectors, input_bytes, input_offset;
    const Kernel *kernels;
    int kernel_count;
    void (*sum_bags)(int64_t begin, int64_t end, void *bags);
} Isa;

#undef min  // macros on Windows
#undef max
static inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
