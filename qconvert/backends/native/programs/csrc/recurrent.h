// The time steps of one direction of an LSTM or GRU layer.
#pragma once

#include "run.h"

// Functions of torch's stable C interface. Each returns 0 on success, and a tensor is an opaque handle.
typedef struct {
    ParallelFor parallel_for;
    int32_t (*tensor_from_blob)(void *data, int64_t axes, const int64_t *shape, const int64_t *strides, int64_t offset,
                                int32_t dtype, int32_t device_type, int32_t device_index, void **tensor);
    int32_t (*call_dispatcher)(const char *name, const char *overload, uint64_t *stack);
    int32_t (*delete_tensor)(void *tensor);
    int32_t float32, cpu;
} Torch;

// The tensors are contiguous. The rows of a time step follow those of the step before, as in a packed sequence.
typedef struct {
    const Torch *torch;
    const Isa *isa;
    const Template *product;  // the hidden layer, for an input of (rows, hidden_size)
    const int64_t *batch_sizes;
    const float *from_input;  // (rows, gates * hidden_size)
    float *output;            // (rows, hidden_size)
    float *hidden, *cell;     // (batch, hidden_size), from the first state to the last. A GRU has no cell.
    int64_t time_steps, rows, batch, hidden_size, threads, is_reversed;
} Recurrent;

// Returns false if there is no memory, or if torch or the product refuses a call.
bool run_recurrent(const Recurrent *op);
