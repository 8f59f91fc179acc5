// Which instruction sets this compiler can build. Each has one .c file, which defines the vector primitives that
// kernels.h lists and then includes it.
#pragma once

#include "program.h"

#if defined(__GNUC__) && defined(__x86_64__)
#define BUILDS_X86 1
#include <immintrin.h>
#if __has_include(<avxvnniintrin.h>)
#define BUILDS_AVXVNNI 1
#endif
#endif

#if defined(__GNUC__) && defined(__aarch64__) && defined(__AARCH64EL__)
#if defined(__ARM_FEATURE_DOTPROD) || (defined(__linux__) && (!defined(__clang__) || __clang_major__ >= 16))
#define BUILDS_NEON 1
#include <arm_neon.h>
#endif
#endif

// The functions between BEGIN_TARGET and END_TARGET may use instructions that the rest of the build may not.
#define PRAGMA(...) _Pragma(#__VA_ARGS__)
#if defined(__clang__)
#define BEGIN_TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

// An INLINE function is specialized for its constant arguments, and UNROLL then keeps its arrays in registers.
// A sanitized build uses neither, since it would be slow to compile.
#if defined(__GNUC__) && !defined(__SANITIZE_ADDRESS__)
#define INLINE static inline __attribute__((always_inline))
#define OUT_OF_LINE static __attribute__((noinline))
#define PREFETCH(address) __builtin_prefetch((const void *)(address), 0, 2)
#else
#define INLINE static inline
#define OUT_OF_LINE static
#define PREFETCH(address) (void)(address)
#endif
#if defined(__clang__)
#define UNROLL PRAGMA(clang loop unroll(full))
#elif defined(__GNUC__) && !defined(__SANITIZE_ADDRESS__)
#define UNROLL PRAGMA(GCC unroll 16)
#else
#define UNROLL
#endif

#define EACH_VECTOR(v, count) UNROLL for (int v = 0; v < (count); v++)
#define EACH_ROW(row, count) UNROLL for (int row = 0; row < (count); row++)

enum { BLOCK_VECTORS = 4 };  // this many vectors of int32 narrow to one vector of bytes

// What a dense product knows when it chooses the route of a turn.
typedef struct {
    const uint8_t *overflows;
    uint64_t turn;          // its index in them
    unsigned recent_large;  // a bit for each of the latest turns: whether an input was 128 or more
} Routes;

// Rounding limits its argument to this first. It is beyond any uint8 result, and safe to convert to an integer.
#define ROUNDING_LIMIT 1024.0f

extern const Isa isa_plain, isa_avx2, isa_avxvnni, isa_avx512vnni, isa_neon;

// Writes the instruction sets that this CPU runs, slowest first, and returns their number.
enum { MOST_ISAS = 4 };
int find_isas(const Isa *found[MOST_ISAS]);
