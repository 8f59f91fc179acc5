// The primitives on 256-bit vectors that AVX2 and AVX-VNNI share: all but the inner product.

#define LANES 8
#define DEPTH 4
#define TILE_VECTORS 2
#define TILE_PATCHES 6
#define INPUT_OFFSET 0

typedef int32_t Ints __attribute__((vector_size(32)));
typedef float Floats __attribute__((vector_size(32)));
typedef __m256i Bytes, Inputs, Weights, Wide;
typedef uint8_t Input;

INLINE __m256i load_256(const void *address) { return _mm256_loadu_si256(address); }

INLINE Inputs broadcast_inputs(const void *address) {
    int32_t lane;
    memcpy(&lane, address, sizeof lane);
    return _mm256_set1_epi32(lane);
}

INLINE Wide broadcast_wide(const int16_t *address) { return broadcast_inputs(address); }

// Unpacking works within 128-bit segments, so the even groups of four bytes move to the first segment.
INLINE __m256i load_tap(const Input *address) {
    return _mm256_permutevar8x32_epi32(load_256(address), _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
}

INLINE Floats to_floats(Ints values) { return _mm256_cvtepi32_ps((__m256i)values); }
INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats min_floats(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats max_floats(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Bytes min_bytes(Bytes a, Bytes b) { return _mm256_min_epu8(a, b); }
INLINE Bytes max_bytes(Bytes a, Bytes b) { return _mm256_max_epu8(a, b); }
INLINE Bytes splat_bytes(int32_t value) { return _mm256_set1_epi8((char)value); }

INLINE Bytes upper_half(Bytes values) { return _mm256_castsi128_si256(_mm256_extracti128_si256(values, 1)); }
INLINE Ints round_in_range(Floats values) { return (Ints)_mm256_cvtps_epi32(values); }

// NaN passes through the minimum, and it and very negative values convert to INT32_MIN.
INLINE Ints round_to_ints(Floats values) { return round_in_range(min_floats(_mm256_set1_ps(ROUNDING_LIMIT), values)); }

INLINE Ints widen(const uint8_t *address) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)address)); }

INLINE Bytes narrow(const Ints ints[4], int32_t zero_point) {
    const __m256i shift = _mm256_set1_epi16((short)zero_point);
    const __m256i low = _mm256_adds_epi16(_mm256_packs_epi32((__m256i)ints[0], (__m256i)ints[1]), shift);
    const __m256i high = _mm256_adds_epi16(_mm256_packs_epi32((__m256i)ints[2], (__m256i)ints[3]), shift);
    // Packing works within 128-bit segments, so the groups of four bytes need reordering.
    return _mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}
