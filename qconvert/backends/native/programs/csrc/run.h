// Running a program on torch's threads.
#pragma once

#include "program.h"

// The type of torch_parallel_for, from torch's stable C interface.
typedef void (*ParallelBody)(int64_t begin, int64_t end, void *context);
typedef int32_t (*ParallelFor)(int64_t begin, int64_t end, int64_t grain_size, ParallelBody body, void *context);

// One call of a program.
typedef struct {
    const Program *program;
    const Isa *isa;
    const uintptr_t *externals;
    uint8_t *workspace;        // of workspace_bytes(program)
    ParallelFor parallel_for;  // may be NULL if the program has one thread
    double *seconds;           // NULL, or for each instruction a total to which its time is added
} Run;

int64_t workspace_bytes(const Program *program);

// Returns false if torch could not run its threads.
bool run_program(const Run *run);
