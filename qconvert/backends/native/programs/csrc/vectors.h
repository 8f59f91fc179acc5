// Loads and stores. Those with a `count` touch no memory beyond it, so no buffer needs spare bytes at its end.

// C's operators work on these as on Ints. Unsigned arithmetic wraps.
#if LANES > 1
#define AS_VECTOR __attribute__((vector_size(4 * LANES)))
#else
#define AS_VECTOR
#endif
typedef uint32_t UnsignedInts AS_VECTOR;
typedef int16_t Shorts AS_VECTOR;
typedef uint16_t UnsignedShorts AS_VECTOR;

INLINE Floats splat(float value) { return value - (Floats){0}; }

INLINE Ints load_ints(const int32_t *address) {
    Ints values;
    memcpy(&values, address, sizeof values);
    return values;
}

INLINE void store_ints(int32_t *address, Ints values) { memcpy(address, &values, sizeof values); }

#ifndef HAS_MASKED_ACCESS
// Copies fewer than BLOCK bytes without a call to the C library.
INLINE void copy_short(uint8_t *to, const uint8_t *from, int64_t count) {
    UNROLL for (int power = 5; power >= 0; power--) {
        const int piece = 1 << power;
        if (piece < BLOCK && (count & piece)) {
            memcpy(to, from, piece);
            to += piece;
            from += piece;
        }
    }
}

INLINE Bytes load_first_bytes(const void *address, int64_t count) {
    Bytes values = {0};
    copy_short((uint8_t *)&values, address, count);
    return values;
}

INLINE void store_first_bytes(void *address, Bytes values, int64_t count) {
    copy_short(address, (const uint8_t *)&values, count);
}
#endif

// Reads min(count, BLOCK) bytes. The rest are zero.
INLINE Bytes load_bytes(const void *address, int64_t count) {
    if (count < BLOCK) return load_first_bytes(address, count);
    Bytes values;
    memcpy(&values, address, sizeof values);
    return values;
}

INLINE void store_bytes(void *address, Bytes values, int64_t count) {
    if (count < BLOCK) store_first_bytes(address, values, count);
    else memcpy(address, &values, sizeof values);
}

// Like store_bytes, but faster for a `count` that usually equals the constant `most`.
INLINE void store_part(void *address, Bytes values, int most, int64_t count) {
    if (count < most) store_first_bytes(address, values, count);
    else memcpy(address, &values, (size_t)most);
}

// Reads min(count, BLOCK) bytes as integers. The rest are zero.
INLINE void load_block(Ints block[BLOCK_VECTORS], const uint8_t *address, int64_t count) {
    Bytes padded;
    if (count < BLOCK) {
        padded = load_first_bytes(address, count);
        address = (const uint8_t *)&padded;
    }
    EACH_VECTOR(v, BLOCK_VECTORS) block[v] = widen(address + v * LANES);
}

// Reads min(count, LANES) floats. The rest are zero.
INLINE Floats load_floats(const float *address, int64_t count) {
    Bytes bytes = load_bytes(address, count * (int64_t)sizeof(float));
    Floats values;
    memcpy(&values, &bytes, sizeof values);
    return values;
}

INLINE void store_floats(float *address, Floats values, int64_t count) {
    Bytes bytes;
    memcpy(&bytes, &values, sizeof bytes);
    store_bytes(address, bytes, count * (int64_t)sizeof(float));
}

// Reads min(count, sizeof(Shorts)) bytes. The rest are zero.
INLINE UnsignedShorts load_shorts(const void *address, int64_t count) {
    const Bytes bytes = load_bytes(address, min(count, sizeof(Shorts)));
    UnsignedShorts values;
    memcpy(&values, &bytes, sizeof values);
    return values;
}

INLINE void store_shorts(int16_t *address, Shorts values) { memcpy(address, &values, sizeof values); }

INLINE Wide load_wide(const int16_t *address) {
    Wide values;
    memcpy(&values, address, sizeof values);
    return values;
}

INLINE Bytes clamp_bytes(Bytes values, Saturation to) {
    return min_bytes(max_bytes(values, splat_bytes(to.low)), splat_bytes(to.high));
}

INLINE Bytes saturate(const Ints block[BLOCK_VECTORS], Saturation to) {
    return clamp_bytes(narrow(block, to.zero_point), to);
}

// The elements of a span that belong to one task.
typedef struct {
    int64_t begin, end;
} Range;

INLINE Range task_range(const Span *span, int64_t task) {
    return (Range){task * span->chunk, min((task + 1) * span->chunk, span->count)};
}
