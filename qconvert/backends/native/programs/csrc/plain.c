// Plain C, for any compiler and CPU. A vector has one lane, and the compiler may vectorize the inner product.
#include "isa.h"

#define ISA isa_plain
#define ISA_NAME "plain"
#define LANES 1
#define DEPTH 16
#define TILE_ROWS 2
#define TILE_VECTORS 2
#define TILE_PATCHES 2
#define INPUT_OFFSET 0

// Compilers vectorize these short loops only if they have not unrolled them first.
#if defined(__GNUC__)
#define KEEP_LOOP PRAGMA(GCC unroll 1)
#else
#define KEEP_LOOP
#endif

typedef int32_t Ints;
typedef float Floats;
typedef int16_t Input;
typedef struct {
    uint8_t at[4];
} Bytes;
typedef struct {
    int16_t at[DEPTH];
} Inputs, Weights;
typedef struct {
    int16_t at[DEPTH / 2];
} Wide;

INLINE Ints dot(Ints sums, Inputs inputs, Weights weights) {
    int32_t products = 0;
    KEEP_LOOP for (int i = 0; i < DEPTH; i++) products += inputs.at[i] * weights.at[i];
    return (int32_t)((uint32_t)sums + (uint32_t)products);  // unsigned, to wrap as vectors do
}

INLINE Weights load_weights(const int8_t *address) {
    Weights weights;
    KEEP_LOOP for (int i = 0; i < DEPTH; i++) weights.at[i] = address[i];
    return weights;
}

INLINE Inputs broadcast_inputs(const Input *address) {
    Inputs inputs;
    memcpy(&inputs, address, sizeof inputs);
    return inputs;
}

INLINE Ints dot_wide(Ints sums, Wide inputs, Wide weights) {
    uint32_t total = (uint32_t)sums;
    KEEP_LOOP for (int i = 0; i < DEPTH / 2; i++) total += (uint32_t)(inputs.at[i] * weights.at[i]);
    return (int32_t)total;
}

INLINE Wide broadcast_wide(const int16_t *address) {
    Wide values;
    memcpy(&values, address, sizeof values);
    return values;
}

INLINE void interleave_taps(Inputs inputs[4], const Input *const taps[DEPTH]) {
    for (int channel = 0; channel < 4; channel++)
        for (int i = 0; i < DEPTH; i++) inputs[channel].at[i] = taps[i][channel];
}

INLINE Floats to_floats(Ints value) { return (float)value; }
INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) { return fmaf(a, b, c); }
INLINE Floats min_floats(Floats a, Floats b) { return a < b ? a : b; }
INLINE Floats max_floats(Floats a, Floats b) { return a > b ? a : b; }

INLINE Bytes min_bytes(Bytes a, Bytes b) {
    for (int i = 0; i < 4; i++) a.at[i] = (uint8_t)min(a.at[i], b.at[i]);
    return a;
}

INLINE Bytes max_bytes(Bytes a, Bytes b) {
    for (int i = 0; i < 4; i++) a.at[i] = (uint8_t)max(a.at[i], b.at[i]);
    return a;
}

INLINE Bytes splat_bytes(int32_t value) {
    Bytes bytes;
    memset(&bytes, value, sizeof bytes);
    return bytes;
}

INLINE Bytes upper_half(Bytes values) { return (Bytes){{values.at[2], values.at[3]}}; }
INLINE Ints round_in_range(Floats value) { return (int32_t)rintf(value); }

INLINE Ints round_to_ints(Floats value) {
    return round_in_range(min_floats(max_floats(value, -ROUNDING_LIMIT), ROUNDING_LIMIT));
}

INLINE Ints widen(const uint8_t *address) { return *address; }

INLINE Bytes narrow(const Ints ints[4], int32_t zero_point) {
    Bytes bytes;
    for (int i = 0; i < 4; i++) bytes.at[i] = (uint8_t)min(max(ints[i] + zero_point, 0), 255);
    return bytes;
}

#include "kernels.h"
