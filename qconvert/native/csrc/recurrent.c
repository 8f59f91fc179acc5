// Sums and products round alike everywhere, but sigmoid and tanh do not. So those two are torch's own kernels. They
// get the shapes and strides that they get in torch's LSTM, since their vector loop and their scalar loop differ too.
#include "recurrent.h"

#include <stdlib.h>

#include "sizes.h"

enum { TEMPORARIES = 4 };

// What the steps share. The product's sizes are derived again only when the number of rows changes.
typedef struct {
    const Recurrent *op;
    int64_t rows, *words;
    uint8_t *workspace;
    int64_t workspace_bytes;
    float *gates, *temporaries[TEMPORARIES];
} Steps;

// output = aten::NAME(input), whose rows lie `step` apart.
static bool activate(const Steps *steps, const char *name, float *input, int64_t step, float *output) {
    const Torch *torch = steps->op->torch;
    const int64_t shape[] = {steps->rows, steps->op->hidden_size}, strides[][2] = {{step, 1}, {shape[1], 1}};
    void *from, *to;
    if (torch->tensor_from_blob(input, 2, shape, strides[0], 0, torch->float32, torch->cpu, 0, &from)) return false;
    if (torch->tensor_from_blob(output, 2, shape, strides[1], 0, torch->float32, torch->cpu, 0, &to)) {
        torch->delete_tensor(from);
        return false;
    }
    uint64_t stack[] = {(uintptr_t)from, (uintptr_t)to};  // the call owns these, and leaves a new handle for its result
    return !torch->call_dispatcher(name, "out", stack) && !torch->delete_tensor((void *)(uintptr_t)stack[0]);
}

static bool lstm_step(const Steps *steps, const float *from_input) {
    const int64_t size = steps->op->hidden_size, count = steps->rows * size;
    float *gates = steps->gates, *const *gate = steps->temporaries;
    float *cell = steps->op->cell, *hidden = steps->op->hidden;
    enum { INPUT, FORGET, CANDIDATE, OUTPUT };
    for (int64_t i = 0; i < 4 * count; i++) gates[i] += from_input[i];
    for (int which = INPUT; which <= OUTPUT; which++) {
        const char *name = which == CANDIDATE ? "aten::tanh" : "aten::sigmoid";
        if (!activate(steps, name, gates + which * size, 4 * size, gate[which])) return false;
    }
    for (int64_t i = 0; i < count; i++) cell[i] = gate[FORGET][i] * cell[i] + gate[INPUT][i] * gate[CANDIDATE][i];
    if (!activate(steps, "aten::tanh", cell, size, hidden)) return false;
    for (int64_t i = 0; i < count; i++) hidden[i] *= gate[OUTPUT][i];
    return true;
}

static bool gru_step(const Steps *steps, const float *from_input) {
    const int64_t size = steps->op->hidden_size, count = steps->rows * size;
    float *const *gate = steps->temporaries, *hidden = steps->op->hidden;
    enum { RESET, UPDATE, CANDIDATE, SUM };
    for (int which = RESET; which <= CANDIDATE; which++) {
        for (int64_t row = 0; row < steps->rows; row++) {
            const float *a = from_input + (3 * row + which) * size, *b = steps->gates + (3 * row + which) * size;
            float *sum = gate[SUM] + row * size;
            for (int64_t i = 0; i < size; i++)
                sum[i] = a[i] + (which == CANDIDATE ? b[i] * gate[RESET][row * size + i] : b[i]);
        }
        if (!activate(steps, which == CANDIDATE ? "aten::tanh" : "aten::sigmoid", gate[SUM], size, gate[which]))
            return false;
    }
    for (int64_t i = 0; i < count; i++)
        hidden[i] = (hidden[i] - gate[CANDIDATE][i]) * gate[UPDATE][i] + gate[CANDIDATE][i];
    return true;
}

static int64_t gate_count(const Recurrent *op) { return op->cell ? 4 : 3; }

static bool set_rows(Steps *steps, int64_t rows) {
    const Recurrent *op = steps->op;
    const Template *product = op->product;
    const int64_t inputs[] = {op->threads, rows, op->hidden_size, op->hidden_size, 1};  // a shape and its strides
    memcpy(steps->words, product->words, (size_t)product->word_count * sizeof(int64_t));
    memcpy(steps->words + product->first_input, inputs, sizeof inputs);
    if (!derive_sizes(product, steps->words)) return false;
    const Program *program = (const Program *)steps->words;
    const int64_t state_bytes = rows * op->hidden_size * (int64_t)sizeof(float), *needed = external_bytes(program);
    if (program->externals != 2 || program->slices != 1) return false;
    if (needed[0] > state_bytes || needed[1] != gate_count(op) * state_bytes) return false;
    if (workspace_bytes(program) > steps->workspace_bytes) {
        free(steps->workspace);
        steps->workspace_bytes = workspace_bytes(program);
        steps->workspace = malloc((size_t)steps->workspace_bytes + CACHE_LINE);
    }
    steps->rows = rows;
    return steps->workspace != NULL;
}

static bool run_steps(Steps *steps) {
    const Recurrent *op = steps->op;
    const uintptr_t externals[] = {(uintptr_t)op->hidden, (uintptr_t)steps->gates};
    int64_t done = 0;  // rows
    for (int64_t turn = 0; turn < op->steps; turn++) {
        const int64_t rows = op->batch_sizes[op->is_reversed ? op->steps - 1 - turn : turn];
        if (rows < 1 || rows > op->batch || rows > op->rows - done) return false;
        if (rows != steps->rows && !set_rows(steps, rows)) return false;
        const int64_t first = op->is_reversed ? op->rows - done - rows : done;
        uint8_t *workspace = steps->workspace + -(uintptr_t)steps->workspace % CACHE_LINE;
        const Run run = {(const Program *)steps->words, op->isa, externals, workspace, op->torch->parallel_for, NULL};
        const float *from_input = op->from_input + first * gate_count(op) * op->hidden_size;
        if (!run_program(&run) || !(op->cell ? lstm_step : gru_step)(steps, from_input)) return false;
        memcpy(op->output + first * op->hidden_size, op->hidden, (size_t)(rows * op->hidden_size) * sizeof(float));
        done += rows;
    }
    return done == op->rows;
}

bool run_recurrent(const Recurrent *op) {
    const size_t state = (size_t)(op->batch * op->hidden_size);
    Steps steps = {
        .op = op,
        .words = malloc((size_t)op->product->word_count * sizeof(int64_t)),
        .gates = malloc((size_t)(gate_count(op) + TEMPORARIES) * state * sizeof(float)),
    };
    for (int i = 0; steps.gates && i < TEMPORARIES; i++)
        steps.temporaries[i] = steps.gates + (gate_count(op) + i) * state;
    const bool succeeded = steps.words && steps.gates && run_steps(&steps);
    free(steps.words);
    free(steps.gates);
    free(steps.workspace);
    return succeeded;
}
