// Sums of an embedding table's rows, with fbgemm's bits: for each index in turn, sum = fma(scale, q, sum + offset).

enum { ROWS_AHEAD = 32 };  // a large table's rows come from main memory, so each is prefetched this far ahead

INLINE float half_to_float(uint16_t half) {
    const uint32_t exponent = half >> 10 & 31, fraction = half & 1023;
    const uint32_t bits = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
    float value;
    memcpy(&value, &bits, sizeof value);
    if (!exponent) value = (float)fraction * 0x1p-24f;
    return half >> 15 ? -value : value;
}

INLINE void read_scale_and_offset(const Table *table, int bits, int64_t row, float pair[2]) {
    const uint8_t *address = table->qparams + row * table->qparams_stride;
    if (bits == 8) {
        memcpy(pair, address, 2 * sizeof(float));
        return;
    }
    uint16_t halves[2];
    memcpy(halves, address, sizeof halves);
    for (int i = 0; i < 2; i++) pair[i] = half_to_float(halves[i]);
}

// Reads min(count, BLOCK) values of a row, from a column that starts a byte. The rest are zero.
INLINE void load_values(Ints block[BLOCK_VECTORS], int bits, const uint8_t *row, int64_t column, int64_t count) {
    if (bits == 8) {
        load_block(block, row + column, count);
        return;
    }
    const int per_byte = 8 / bits;
    const Bytes packed = load_bytes(row + column / per_byte, min(count, BLOCK) / per_byte);
    uint8_t bytes[BLOCK], values[BLOCK];
    memcpy(bytes, &packed, sizeof bytes);
    for (int i = 0; i < BLOCK / per_byte; i++)
        UNROLL for (int part = 0; part < per_byte; part++)
            values[i * per_byte + part] = bytes[i] >> part * bits & ((1 << bits) - 1);
    load_block(block, values, BLOCK);
}

INLINE void prefetch_row(const Table *table, int bits, int64_t row) {
    const uint8_t *values = table->values + row * table->values_stride;
    const int64_t bytes = table->columns * bits / 8;
    for (int64_t at = 0; at < bytes; at += CACHE_LINE) PREFETCH(values + at);
    PREFETCH(values + bytes - 1);
    PREFETCH(table->qparams + row * table->qparams_stride);
}

// The sums of one block of columns stay in registers while the bag's rows pass.
INLINE void sum_bag(const Bags *op, int bits, int64_t bag) {
    const Table *table = op->table;
    const int64_t begin = op->offsets[bag], end = bag_end(op, bag);
    for (int64_t column = 0; column < table->columns; column += BLOCK) {
        const int64_t count = table->columns - column;
        Floats sums[BLOCK_VECTORS];
        EACH_VECTOR(v, BLOCK_VECTORS) sums[v] = splat(0);
        for (int64_t i = begin; i < end; i++) {
            const int64_t ahead = !column && i + ROWS_AHEAD < op->index_count ? op->indices[i + ROWS_AHEAD] : -1;
            if (ahead >= 0) prefetch_row(table, bits, ahead);
            const int64_t row = op->indices[i];
            if (row < 0) continue;  // it was pruned
            float pair[2];
            read_scale_and_offset(table, bits, row, pair);
            if (op->weights) pair[0] *= op->weights[i], pair[1] *= op->weights[i];
            Ints values[BLOCK_VECTORS];
            load_values(values, bits, table->values + row * table->values_stride, column, count);
            EACH_VECTOR(v, BLOCK_VECTORS)
                sums[v] = fused_multiply_add(to_floats(values[v]), splat(pair[0]), sums[v] + pair[1]);
        }
        float *output = op->output + bag * table->columns + column;
        EACH_VECTOR(v, BLOCK_VECTORS)
            if (v * LANES < count) store_floats(output + v * LANES, sums[v], count - v * LANES);
    }
}

static void sum_bags(int64_t begin, int64_t end, void *bags) {
    const Bags *op = bags;
    const int64_t first = begin < end ? op->offsets[begin] : op->index_count;
    for (int64_t i = first; i < min(first + ROWS_AHEAD, op->index_count); i++)
        if (op->indices[i] >= 0) prefetch_row(op->table, (int)op->table->bits, op->indices[i]);
    for (int64_t bag = begin; bag < end; bag++) {
        switch (op->table->bits) {
            case 8: sum_bag(op, 8, bag); break;
            case 4: sum_bag(op, 4, bag); break;
            default: sum_bag(op, 2, bag);
        }
    }
}
