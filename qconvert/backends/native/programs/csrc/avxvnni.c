// AVX-VNNI: one instruction sums four uint8 x int8 products into each of 8 lanes.
#include "isa.h"

#if BUILDS_AVXVNNI
BEGIN_TARGET("avx2,fma,avxvnni")

#define ISA isa_avxvnni
#define ISA_NAME "avxvnni"
#define TILE_ROWS 6

#include "avx256.h"

INLINE Ints dot(Ints sums, Inputs inputs, Weights weights) {
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, inputs, weights);
}

INLINE Ints dot_wide(Ints sums, Wide inputs, Wide weights) {
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(inputs), "x"(weights));
    return sums;
}

INLINE Weights load_weights(const int8_t *address) { return load_256(address); }

INLINE void interleave_taps(Inputs inputs[4], const Input *const taps[DEPTH]) {
    const __m256i a = load_tap(taps[0]), b = load_tap(taps[1]), c = load_tap(taps[2]), d = load_tap(taps[3]);
    const __m256i ab_low = _mm256_unpacklo_epi8(a, b), ab_high = _mm256_unpackhi_epi8(a, b);
    const __m256i cd_low = _mm256_unpacklo_epi8(c, d), cd_high = _mm256_unpackhi_epi8(c, d);
    inputs[0] = _mm256_unpacklo_epi16(ab_low, cd_low);
    inputs[1] = _mm256_unpackhi_epi16(ab_low, cd_low);
    inputs[2] = _mm256_unpacklo_epi16(ab_high, cd_high);
    inputs[3] = _mm256_unpackhi_epi16(ab_high, cd_high);
}

#include "kernels.h"

END_TARGET
#endif
