// Strided copies: changes of memory format, broadcasts, crops and concatenation.

enum { COPY_AXES = 10 };

// A strided copy of elements of any size. Strides count bytes. A task takes `chunk` indices of the last axis but one.
typedef struct {
    int64_t axes, size[COPY_AXES], input_strides[COPY_AXES], output_strides[COPY_AXES], element_bytes, chunk;
} Copy;

// Copies a matrix. Each pair of strides is for its rows and its columns.
INLINE void copy_matrix(uint8_t *restrict output, const int64_t *output_strides, const uint8_t *restrict input,
                        const int64_t *input_strides, int64_t rows, int64_t columns, int64_t element_bytes) {
    const int64_t output_row = output_strides[0], output_column = output_strides[1];
    const int64_t input_row = input_strides[0], input_column = input_strides[1];
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++)
            memcpy(output + row * output_row + column * output_column, input + row * input_row + column * input_column,
                   (size_t)element_bytes);
}

static void copy_kernel(Call *call, int64_t task) {
    const Copy *copy = call->parameters;
    const int64_t row_axis = copy->axes - 2, chunks = ceil_div(copy->size[row_axis], copy->chunk);
    const int64_t *from = copy->input_strides + row_axis, *to = copy->output_strides + row_axis;
    const Range range = task_range(&(Span){copy->size[row_axis], copy->chunk}, task % chunks);
    const int64_t rows = range.end - range.begin, columns = copy->size[row_axis + 1], bytes = copy->element_bytes;
    const uint8_t *input = (const uint8_t *)call->input + range.begin * from[0];
    uint8_t *output = (uint8_t *)call->output + range.begin * to[0];
    for (int64_t axis = row_axis - 1, outer = task / chunks; axis >= 0; outer /= copy->size[axis--]) {
        input += outer % copy->size[axis] * copy->input_strides[axis];
        output += outer % copy->size[axis] * copy->output_strides[axis];
    }
    // Constant sizes let the compiler specialize. The first case makes an RGB image channels last, with vectors.
    if (bytes == 1 && columns == 3 && from[0] == 1 && to[0] == 3 && to[1] == 1)
        copy_matrix(output, (int64_t[]){3, 1}, input, (int64_t[]){1, from[1]}, rows, 3, 1);
    else if (bytes == 1) copy_matrix(output, to, input, from, rows, columns, 1);
    else if (bytes == 4) copy_matrix(output, to, input, from, rows, columns, 4);
    else copy_matrix(output, to, input, from, rows, columns, bytes);
}

#define COPY_KERNELS KERNEL(copy, Copy)
