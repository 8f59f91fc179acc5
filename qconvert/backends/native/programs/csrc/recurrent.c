// Sums and products round alike everywhere, but sigmoid and tanh do not. So those two are torch's own kernels. They
// get the shapes and strides that they get in torch's LSTM, since their vector loop and their scalar loop differ too.
#include "recurrent.h"

#include <stdlib.h>

#include "sizes.h"

enum { TEMPORARIES = 4 };

// What the time steps share. The product's sizes are derived again only when the number of rows changes.
typedef struct {
    const Recurrent *op;
    int64_t rows, *words;
    uint8_t *workspace;
    int64_t workspace_bytes;
    float *gates, *temporaries[TEMPORARIES];
} Loop;

// output = aten::NAME(input), whose rows lie `pitch` apart.
static bool activate(const Loop *loop, const char *name, float *input, int64_t pitch, float *output) {
    const Torch *torch = loop->op->torch;
    const int64_t shape[] = {loop->rows, loop->op->hidden_size}, strides[][2] = {{pitch, 1}, {shape[1], 1}};
    void *from, *to;
    if (torch->tensor_from_blob(input, 2, shape, strides[0], 0, torch->float32, torch->cpu, 0, &from)) return false;
    if (torch->tensor_from_blob(output, 2, shape, strides[1], 0, torch->float32, torch->cpu, 0, &to)) {
        torch->delete_tensor(from);
        return false;
    }
    uint64_t stack[] = {(uintptr_t)from, (uintptr_t)to};  // the call owns these, and leaves a new handle for its result
    return !torch->call_dispatcher(name, "out", stack) && !torch->delete_tensor((void *)(uintptr_t)stack[0]);
}

static bool lstm_gates(const Loop *loop, const float *from_input) {
    const int64_t size = loop->op->hidden_size, count = loop->rows * size;
    float *gates = loop->gates, *const *gate = loop->temporaries;
    float *cell = loop->op->cell, *hidden = loop->op->hidden;
    enum { INPUT, FORGET, CANDIDATE, OUTPUT };
    for (int64_t i = 0; i < 4 * count; i++) gates[i] += from_input[i];
    for (int which = INPUT; which <= OUTPUT; which++) {
        const char *name = which == CANDIDATE ? "aten::tanh" : "aten::sigmoid";
        if (!activate(loop, name, gates + which * size, 4 * size, gate[which])) return false;
    }
    for (int64_t i = 0; i < count; i++) cell[i] = gate[FORGET][i] * cell[i] + gate[INPUT][i] * gate[CANDIDATE][i];
    if (!activate(loop, "aten::tanh", cell, size, hidden)) return false;
    for (int64_t i = 0; i < count; i++) hidden[i] *= gate[OUTPUT][i];
    return true;
}

static bool gru_gates(const Loop *loop, const float *from_input) {
    const int64_t size = loop->op->hidden_size, count = loop->rows * size;
    float *const *gate = loop->temporaries, *hidden = loop->op->hidden;
    enum { RESET, UPDATE, CANDIDATE, SUM };
    for (int which = RESET; which <= CANDIDATE; which++) {
        for (int64_t row = 0; row < loop->rows; row++) {
            const float *a = from_input + (3 * row + which) * size, *b = loop->gates + (3 * row + which) * size;
            float *sum = gate[SUM] + row * size;
            for (int64_t i = 0; i < size; i++)
                sum[i] = a[i] + (which == CANDIDATE ? b[i] * gate[RESET][row * size + i] : b[i]);
        }
        if (!activate(loop, which == CANDIDATE ? "aten::tanh" : "aten::sigmoid", gate[SUM], size, gate[which]))
            return false;
    }
    for (int64_t i = 0; i < count; i++)
        hidden[i] = (hidden[i] - gate[CANDIDATE][i]) * gate[UPDATE][i] + gate[CANDIDATE][i];
    return true;
}

static int64_t gate_count(const Recurrent *op) { return op->cell ? 4 : 3; }

static bool set_rows(Loop *loop, int64_t rows) {
    const Recurrent *op = loop->op;
    const Template *product = op->product;
    const int64_t inputs[] = {op->threads, rows, op->hidden_size, op->hidden_size, 1};  // a shape and its strides
    memcpy(loop->words, product->words, (size_t)product->word_count * sizeof(int64_t));
    memcpy(loop->words + product->first_input, inputs, sizeof inputs);
    if (!derive_sizes(product, loop->words)) return false;
    const Program *program = (const Program *)loop->words;
    const int64_t state_bytes = rows * op->hidden_size * (int64_t)sizeof(float), *needed = external_bytes(program);
    if (program->externals != 2 || program->slices != 1) return false;
    if (needed[0] > state_bytes || needed[1] != gate_count(op) * state_bytes) return false;
    if (workspace_bytes(program) > loop->workspace_bytes) {
        free(loop->workspace);
        loop->workspace_bytes = workspace_bytes(program);
        loop->workspace = malloc((size_t)loop->workspace_bytes + CACHE_LINE);
    }
    loop->rows = rows;
    return loop->workspace != NULL;
}

static bool run_time_steps(Loop *loop) {
    const Recurrent *op = loop->op;
    const uintptr_t externals[] = {(uintptr_t)op->hidden, (uintptr_t)loop->gates};
    int64_t done = 0;  // rows
    for (int64_t turn = 0; turn < op->time_steps; turn++) {
        const int64_t rows = op->batch_sizes[op->is_reversed ? op->time_steps - 1 - turn : turn];
        if (rows < 1 || rows > op->batch || rows > op->rows - done) return false;
        if (rows != loop->rows && !set_rows(loop, rows)) return false;
        const int64_t first = op->is_reversed ? op->rows - done - rows : done;
        uint8_t *workspace = loop->workspace + -(uintptr_t)loop->workspace % CACHE_LINE;
        const Run run = {(const Program *)loop->words, op->isa, externals, workspace, op->torch->parallel_for, NULL};
        const float *from_input = op->from_input + first * gate_count(op) * op->hidden_size;
        if (!run_program(&run) || !(op->cell ? lstm_gates : gru_gates)(loop, from_input)) return false;
        memcpy(op->output + first * op->hidden_size, op->hidden, (size_t)(rows * op->hidden_size) * sizeof(float));
        done += rows;
    }
    return done == op->rows;
}

bool run_recurrent(const Recurrent *op) {
    const size_t state = (size_t)(op->batch * op->hidden_size);
    Loop loop = {
        .op = op,
        .words = malloc((size_t)op->product->word_count * sizeof(int64_t)),
        .gates = malloc((size_t)(gate_count(op) + TEMPORARIES) * state * sizeof(float)),
    };
    for (int i = 0; loop.gates && i < TEMPORARIES; i++)
        loop.temporaries[i] = loop.gates + (gate_count(op) + i) * state;
    const bool succeeded = loop.words && loop.gates && run_time_steps(&loop);
    free(loop.words);
    free(loop.gates);
    free(loop.workspace);
    return succeeded;
}
