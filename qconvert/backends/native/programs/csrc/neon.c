// NEON with the dot product extension. It multiplies int8 by int8, so activations are staged minus 128.
#include "isa.h"

#if BUILDS_NEON
#if defined(__clang__)
BEGIN_TARGET("dotprod")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif

#define ISA isa_neon
#define ISA_NAME "neon"
#define LANES 4
#define DEPTH 4
#define TILE_ROWS 6
#define TILE_VECTORS 4
#define TILE_PATCHES 8
#define INPUT_OFFSET 128

typedef int32x4_t Ints;
typedef float32x4_t Floats;
typedef uint8x16_t Bytes;
typedef int8x16_t Inputs, Weights;
typedef int16x8_t Wide;
typedef int8_t Input;

INLINE Ints dot(Ints sums, Inputs inputs, Weights weights) { return vdotq_s32(sums, inputs, weights); }
INLINE Weights load_weights(const int8_t *address) { return vld1q_s8(address); }

INLINE Inputs broadcast_inputs(const Input *address) {
    int32_t four;
    memcpy(&four, address, sizeof four);
    return vreinterpretq_s8_s32(vdupq_n_s32(four));
}

INLINE Ints dot_wide(Ints sums, Wide inputs, Wide weights) {
    const Ints low = vmull_s16(vget_low_s16(inputs), vget_low_s16(weights));
    const uint32x4_t products = (uint32x4_t)vpaddq_s32(low, vmull_high_s16(inputs, weights));
    return (Ints)vaddq_u32((uint32x4_t)sums, products);  // unsigned, since it may wrap
}

INLINE Wide broadcast_wide(const int16_t *address) {
    return vreinterpretq_s16_s8(broadcast_inputs((const Input *)address));
}

INLINE void interleave_taps(Inputs inputs[4], const Input *const taps[DEPTH]) {
    const int8x16x2_t ac = vzipq_s8(vld1q_s8(taps[0]), vld1q_s8(taps[2]));
    const int8x16x2_t bd = vzipq_s8(vld1q_s8(taps[1]), vld1q_s8(taps[3]));
    inputs[0] = vzip1q_s8(ac.val[0], bd.val[0]);
    inputs[1] = vzip2q_s8(ac.val[0], bd.val[0]);
    inputs[2] = vzip1q_s8(ac.val[1], bd.val[1]);
    inputs[3] = vzip2q_s8(ac.val[1], bd.val[1]);
}

INLINE Floats to_floats(Ints values) { return vcvtq_f32_s32(values); }
INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats min_floats(Floats a, Floats b) { return vminq_f32(a, b); }
INLINE Floats max_floats(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Bytes min_bytes(Bytes a, Bytes b) { return vminq_u8(a, b); }
INLINE Bytes max_bytes(Bytes a, Bytes b) { return vmaxq_u8(a, b); }
INLINE Bytes splat_bytes(int32_t value) { return vdupq_n_u8((uint8_t)value); }

INLINE Bytes upper_half(Bytes values) { return vextq_u8(values, values, 8); }
INLINE Ints round_in_range(Floats values) { return vcvtnq_s32_f32(values); }

// The maximum replaces NaN, and the conversion saturates.
INLINE Ints round_to_ints(Floats values) { return round_in_range(vmaxnmq_f32(values, vdupq_n_f32(-ROUNDING_LIMIT))); }

INLINE Ints widen(const uint8_t *address) {
    uint32_t four;
    memcpy(&four, address, sizeof four);
    return vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four)))));
}

INLINE Bytes narrow(const Ints ints[4], int32_t zero_point) {
    const int16x8_t shift = vdupq_n_s16((int16_t)zero_point);
    const int16x8_t low = vqaddq_s16(vqmovn_high_s32(vqmovn_s32(ints[0]), ints[1]), shift);
    const int16x8_t high = vqaddq_s16(vqmovn_high_s32(vqmovn_s32(ints[2]), ints[3]), shift);
    return vqmovun_high_s16(vqmovun_s16(low), high);
}

#include "kernels.h"

END_TARGET
#endif
