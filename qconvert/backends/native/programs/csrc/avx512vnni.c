// AVX-512 with VNNI: one instruction sums four uint8 x int8 products into each of 16 lanes.
#include "isa.h"

#if BUILDS_X86
BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512vl,avx512vnni")

#define ISA isa_avx512vnni
#define ISA_NAME "avx512vnni"
#define LANES 16
#define DEPTH 4
#define TILE_ROWS 6
#define TILE_VECTORS 4
#define TILE_PATCHES 8
#define INPUT_OFFSET 0

typedef int32_t Ints __attribute__((vector_size(64)));
typedef float Floats __attribute__((vector_size(64)));
typedef __m512i Bytes, Inputs, Weights, Wide;
typedef uint8_t Input;

INLINE Ints dot(Ints sums, Inputs inputs, Weights weights) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, inputs, weights);
}

INLINE Weights load_weights(const int8_t *address) { return _mm512_loadu_si512(address); }

INLINE Inputs broadcast_inputs(const void *address) {
    int32_t four;
    memcpy(&four, address, sizeof four);
    return _mm512_set1_epi32(four);
}

INLINE Ints dot_wide(Ints sums, Wide inputs, Wide weights) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
    return sums;
}

INLINE Wide broadcast_wide(const int16_t *address) { return broadcast_inputs(address); }

// Packing and unpacking work within 128-bit segments. This reorders groups of four bytes to make up for that.
INLINE __m512i transpose_groups(__m512i bytes) {
    return _mm512_permutexvar_epi32(_mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), bytes);
}

INLINE void interleave_taps(Inputs inputs[4], const Input *const taps[DEPTH]) {
    const __m512i a = transpose_groups(_mm512_loadu_si512(taps[0])), b = transpose_groups(_mm512_loadu_si512(taps[1]));
    const __m512i c = transpose_groups(_mm512_loadu_si512(taps[2])), d = transpose_groups(_mm512_loadu_si512(taps[3]));
    const __m512i ab_low = _mm512_unpacklo_epi8(a, b), ab_high = _mm512_unpackhi_epi8(a, b);
    const __m512i cd_low = _mm512_unpacklo_epi8(c, d), cd_high = _mm512_unpackhi_epi8(c, d);
    inputs[0] = _mm512_unpacklo_epi16(ab_low, cd_low);
    inputs[1] = _mm512_unpackhi_epi16(ab_low, cd_low);
    inputs[2] = _mm512_unpacklo_epi16(ab_high, cd_high);
    inputs[3] = _mm512_unpackhi_epi16(ab_high, cd_high);
}

INLINE Floats to_floats(Ints values) { return _mm512_cvtepi32_ps((__m512i)values); }
INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats min_floats(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE Floats max_floats(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Bytes min_bytes(Bytes a, Bytes b) { return _mm512_min_epu8(a, b); }
INLINE Bytes max_bytes(Bytes a, Bytes b) { return _mm512_max_epu8(a, b); }
INLINE Bytes splat_bytes(int32_t value) { return _mm512_set1_epi8((char)value); }

INLINE Bytes upper_half(Bytes values) { return _mm512_castsi256_si512(_mm512_extracti64x4_epi64(values, 1)); }
INLINE Ints round_in_range(Floats values) { return (Ints)_mm512_cvtps_epi32(values); }

// NaN passes through the minimum, and it and very negative values convert to INT32_MIN.
INLINE Ints round_to_ints(Floats values) { return round_in_range(min_floats(_mm512_set1_ps(ROUNDING_LIMIT), values)); }

INLINE Ints widen(const uint8_t *address) { return (Ints)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)address)); }

INLINE Bytes narrow(const Ints ints[4], int32_t zero_point) {
    const __m512i shift = _mm512_set1_epi16((short)zero_point);
    const __m512i low = _mm512_adds_epi16(_mm512_packs_epi32((__m512i)ints[0], (__m512i)ints[1]), shift);
    const __m512i high = _mm512_adds_epi16(_mm512_packs_epi32((__m512i)ints[2], (__m512i)ints[3]), shift);
    return transpose_groups(_mm512_packus_epi16(low, high));
}

#ifndef __SANITIZE_ADDRESS__  // the sanitizer cannot check masked loads and stores
#define HAS_MASKED_ACCESS
INLINE __mmask64 first_lanes(int64_t count) { return ((uint64_t)1 << count) - 1; }

INLINE Bytes load_first_bytes(const void *address, int64_t count) {
    return _mm512_maskz_loadu_epi8(first_lanes(count), address);
}

INLINE void store_first_bytes(void *address, Bytes values, int64_t count) {
    _mm512_mask_storeu_epi8(address, first_lanes(count), values);
}
#endif

#include "kernels.h"

END_TARGET
#endif
