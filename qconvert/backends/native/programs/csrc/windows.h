// Where a convolution's windows lie in its padded input, and the staging of that input in scratch memory.

// Walks over the output pixels in order.
typedef struct {
    int64_t index[CONV_AXES];
    int64_t offset;  // of the pixel's window
} Cursor;

INLINE Cursor cursor_at(const Conv *conv, int64_t pixel) {
    Cursor cursor = {{0}, 0};
    for (int axis = CONV_AXES - 1; pixel; axis--) {
        cursor.index[axis] = pixel % conv->output_size[axis];
        cursor.offset += cursor.index[axis] * conv->window_pitch[axis];
        pixel /= conv->output_size[axis];
    }
    return cursor;
}

// Lists the windows of the next `count` pixels.
INLINE void list_windows(const Conv *conv, Cursor *cursor, const Input *input, const Input **windows, int64_t count) {
    enum { WIDTH = CONV_AXES - 1 };
    const int64_t pitch = conv->window_pitch[WIDTH];
    while (count) {
        const int64_t in_row = min(count, conv->output_size[WIDTH] - cursor->index[WIDTH]);
        for (int64_t i = 0; i < in_row; i++, cursor->offset += pitch) *windows++ = input + cursor->offset;
        count -= in_row;
        cursor->index[WIDTH] += in_row;
        for (int axis = WIDTH; axis > 0 && cursor->index[axis] == conv->output_size[axis]; axis--) {
            cursor->offset += conv->window_pitch[axis - 1] - cursor->index[axis] * conv->window_pitch[axis];
            cursor->index[axis] = 0;
            cursor->index[axis - 1]++;
        }
    }
}

// The input row that a row of the padded input holds, or -1 if it is all padding.
INLINE int64_t source_row(const Conv *conv, int64_t padded_row) {
    int64_t row = 0, pitch = 1;
    for (int axis = CONV_AXES - 2; axis >= 0; axis--) {
        const int64_t index = padded_row % conv->padded_size[axis] - conv->padding[axis];
        if (index < 0 || index >= conv->input_size[axis]) return -1;
        row += index * pitch;
        pitch *= conv->input_size[axis];
        padded_row /= conv->padded_size[axis];
    }
    return row;
}

INLINE Input *stage_padding(Input *staged, int32_t zero_point, int64_t count) {
    for (int64_t i = 0; i < count; i++) staged[i] = (Input)(zero_point - INPUT_OFFSET);
    return staged + count;
}

INLINE Input *stage_values(Input *restrict staged, const uint8_t *restrict values, int64_t count) {
    for (int64_t i = 0; i < count; i++) staged[i] = (Input)(values[i] - INPUT_OFFSET);
    return staged + count;
}

// Writes the pixels begin..end of the padded input to scratch memory.
OUT_OF_LINE void stage(const Call *call, int64_t begin, int64_t end) {
    const Conv *conv = call->parameters;
    const int64_t width = conv->input_size[CONV_AXES - 1], padded_width = conv->padded_size[CONV_AXES - 1];
    const int64_t padding = conv->padding[CONV_AXES - 1], channels = conv->in_channels;
    const int32_t zero_point = call->qparams->zero_point;
    const uint8_t *input = call->input;
    Input *staged = call->scratch;
    for (int64_t row = begin / padded_width; row * padded_width < end; row++) {
        // Columns left..right of this row are wanted, and first..last of them are not padding.
        const int64_t left = max(begin - row * padded_width, 0), right = min(end - row * padded_width, padded_width);
        const int64_t source = source_row(conv, row), first = max(left, padding), last = min(right, padding + width);
        if (source < 0 || first >= last) {
            staged = stage_padding(staged, zero_point, (right - left) * channels);
            continue;
        }
        staged = stage_padding(staged, zero_point, (first - left) * channels);
        staged = stage_values(staged, input + (source * width + first - padding) * channels, (last - first) * channels);
        staged = stage_padding(staged, zero_point, (right - last) * channels);
    }
}

// Returns the window of the first pixel in `pixels`, whose offset is `offset`. The other windows follow it.
INLINE const Input *chunk_input(Call *call, int64_t chunk, Range pixels, int64_t offset) {
    const Conv *conv = call->parameters;
    if (!conv->is_staged) return (const Input *)call->input + offset;
    if (call->staged_chunk != chunk) {
        const int64_t last_offset = cursor_at(conv, pixels.end - 1).offset;
        stage(call, offset / conv->in_channels, last_offset / conv->in_channels + conv->window_pixels);
        call->staged_chunk = chunk;
    }
    return call->scratch;
}
