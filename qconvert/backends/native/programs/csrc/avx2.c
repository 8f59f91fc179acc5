// AVX2. Its uint8 x int8 instruction adds each two neighboring products in 16 bits, and saturates. So each turn of a
// dense product's loop takes one of three routes: the fastest that is exact for that turn's inputs and weights.
#include "isa.h"

#if BUILDS_X86
BEGIN_TARGET("avx2,fma")

#define ISA isa_avx2
#define ISA_NAME "avx2"
#define TILE_ROWS 4
#define TURN_DEPTH 8
#define DEPTHWISE_DEPTH 2

#include "avx256.h"

// A tile needs all 16 registers. With intrinsics, compilers reorder the products and spill the sums.
INLINE Ints dot_wide(Ints sums, Wide inputs, Wide weights) {
    __m256i products;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(inputs), "x"(weights));
    return sums;
}

static const int16_t ONES[16] __attribute__((aligned(32))) = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};

// Three instructions for 32 products. No sum of two may overflow 16 bits.
INLINE Ints dot_by_pairs(Ints sums, Inputs inputs, Weights weights) {
    __m256i pairs;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
            : "+x"(sums), "=&x"(pairs)
            : "x"(inputs), "x"(weights), "m"(ONES));
    return sums;
}

// Five instructions for 64 products. No sum of four may overflow 16 bits.
INLINE Ints dot_by_fours(Ints sums, Inputs inputs, Weights weights, Inputs more_inputs, Weights more_weights) {
    __m256i pairs, more_pairs;
    __asm__("vpmaddubsw %4, %3, %1\n\tvpmaddubsw %6, %5, %2\n\tvpaddw %2, %1, %1\n\t"
            "vpmaddwd %7, %1, %1\n\tvpaddd %1, %0, %0"
            : "+x"(sums), "=&x"(pairs), "=&x"(more_pairs)
            : "x"(inputs), "x"(weights), "x"(more_inputs), "x"(more_weights), "m"(ONES));
    return sums;
}

// Compilers would move the loads that the routes share ahead of the choice, where they have no registers for them.
#define BEGIN_ROUTE __asm__ volatile("" ::: "memory")

INLINE void turn_by_fours(int rows, int vectors, Ints sums[][BLOCK_VECTORS], const Input *const *windows, int64_t at,
                          const int8_t *weights) {
    Weights panel[2 * TILE_VECTORS];
    EACH_VECTOR(v, 2 * vectors) panel[v] = load_256(weights + v * LANES * DEPTH);
    EACH_ROW(row, rows) {
        const Inputs first = broadcast_inputs(windows[row] + at), second = broadcast_inputs(windows[row] + at + DEPTH);
        EACH_VECTOR(v, vectors) sums[row][v] = dot_by_fours(sums[row][v], first, panel[v], second, panel[vectors + v]);
    }
}

INLINE void half_by_pairs(int rows, int vectors, Ints sums[][BLOCK_VECTORS], const Input *const *windows, int64_t at,
                          const int8_t *weights) {
    Weights panel[TILE_VECTORS];
    EACH_VECTOR(v, vectors) panel[v] = load_256(weights + v * LANES * DEPTH);
    EACH_ROW(row, rows) {
        const Inputs inputs = broadcast_inputs(windows[row] + at);
        EACH_VECTOR(v, vectors) sums[row][v] = dot_by_pairs(sums[row][v], inputs, panel[v]);
    }
}

// Exact for all values: the even and the odd bytes are widened apart.
INLINE void half_widened(int rows, int vectors, Ints sums[][BLOCK_VECTORS], const Input *const *windows, int64_t at,
                         const int8_t *weights) {
    Wide even[TILE_VECTORS], odd[TILE_VECTORS];
    EACH_VECTOR(v, vectors) {
        const Weights bytes = load_256(weights + v * LANES * DEPTH);
        even[v] = _mm256_srai_epi16(_mm256_slli_epi16(bytes, 8), 8), odd[v] = _mm256_srai_epi16(bytes, 8);
    }
    EACH_ROW(row, rows) {
        const Inputs bytes = broadcast_inputs(windows[row] + at);
        const Wide low = _mm256_and_si256(bytes, _mm256_set1_epi16(255));
        EACH_VECTOR(v, vectors) sums[row][v] = dot_wide(sums[row][v], low, even[v]);
        const Wide high = _mm256_srli_epi16(bytes, 8);
        EACH_VECTOR(v, vectors) sums[row][v] = dot_wide(sums[row][v], high, odd[v]);
    }
}

// With `reduce_range` nearly all inputs are below 128, and the sum of two of their products always fits 16 bits.
#define HAS_ROUTES
INLINE void multiply_turn(int rows, int vectors, Ints sums[][BLOCK_VECTORS], const Input *const *windows, int64_t at,
                          const int8_t *weights, Routes *routes) {
    uint64_t bits = 0, eight;
    EACH_ROW(row, rows) memcpy(&eight, windows[row] + at, sizeof eight), bits |= eight;
    // After a large input, assume more for four turns, since a mispredicted branch costs more than a slow route.
    routes->recent_large = (2 * routes->recent_large + ((bits & 0x8080808080808080) != 0)) & 15;
    const bool is_small = !routes->recent_large;
    const int overflows = routes->overflows[routes->turn++];
    if (__builtin_expect(is_small && !(overflows & FOURS_OVERFLOW), true)) {
        BEGIN_ROUTE;
        turn_by_fours(rows, vectors, sums, windows, at, weights);
    } else if (is_small || !(overflows & PAIRS_OVERFLOW)) {
        BEGIN_ROUTE;
        half_by_pairs(rows, vectors, sums, windows, at, weights);
        half_by_pairs(rows, vectors, sums, windows, at + DEPTH, weights + vectors * LANES * DEPTH);
    } else {
        BEGIN_ROUTE;
        half_widened(rows, vectors, sums, windows, at, weights);
        half_widened(rows, vectors, sums, windows, at + DEPTH, weights + vectors * LANES * DEPTH);
    }
}

// A depthwise layer widens both factors, and a lane sums two taps.
INLINE Ints dot(Ints sums, Inputs inputs, Weights weights) { return dot_wide(sums, inputs, weights); }

INLINE Weights load_weights(const int8_t *address) {
    return _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)address));
}

INLINE void interleave_taps(Inputs inputs[4], const Input *const taps[DEPTHWISE_DEPTH]) {
    const __m256i a = load_tap(taps[0]), b = load_tap(taps[1]), zeros = _mm256_setzero_si256();
    const __m256i low = _mm256_unpacklo_epi8(a, b), high = _mm256_unpackhi_epi8(a, b);
    inputs[0] = _mm256_unpacklo_epi8(low, zeros);
    inputs[1] = _mm256_unpackhi_epi8(low, zeros);
    inputs[2] = _mm256_unpacklo_epi8(high, zeros);
    inputs[3] = _mm256_unpackhi_epi8(high, zeros);
}

#include "kernels.h"

END_TARGET
#endif
