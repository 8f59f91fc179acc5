// While a batch has a slice for every thread, each thread runs whole slices, which stay in its cache.
// The threads share each remaining slice: they split every instruction's tasks, and wait for each other after it.
#define _POSIX_C_SOURCE 200809L  // for clock_gettime
#include "run.h"

#include <stdatomic.h>
#include <time.h>

#ifdef _WIN32
#include <windows.h>
#define sched_yield SwitchToThread
#else
#include <sched.h>
#endif

enum { SPINS_BEFORE_YIELDING = 2000 };

typedef struct {
    _Atomic int64_t value;
    char padding[2 * CACHE_LINE - sizeof(int64_t)];  // CPUs fetch lines in pairs
} Counter;

// The workspace holds a counter for each thread and one more, each thread's scratch memory, and the arenas.
static Counter *counter(const Run *run, int64_t index) { return (Counter *)run->workspace + index; }

static int64_t scratch_offset(const Program *program, int64_t thread) {
    return (program->threads + 1) * (int64_t)sizeof(Counter) + thread * program->scratch_bytes;
}

static int64_t arena_offset(const Program *program, int64_t arena) {
    return scratch_offset(program, program->threads) + arena * program->arena_bytes;
}

static int64_t whole_slices(const Program *program) { return program->slices / program->threads * program->threads; }

int64_t workspace_bytes(const Program *program) {
    return arena_offset(program, whole_slices(program) ? program->threads : 1);
}

static void *address_of(const Run *run, Operand operand, int64_t slice, int64_t arena) {
    if (operand.base == BASE_CONSTANT) return (void *)(uintptr_t)operand.offset;
    if (operand.base == BASE_ARENA) return run->workspace + arena_offset(run->program, arena) + operand.offset;
    const int64_t external = operand.base - BASE_FIRST_EXTERNAL;
    return (uint8_t *)run->externals[external] + slice * external_bytes(run->program)[external] + operand.offset;
}

static Call call_of(const Run *run, const Instruction *instruction, int64_t slice, int64_t arena, int64_t thread) {
    return (Call){
        .parameters = (const uint8_t *)run->program + instruction->parameters,
        .output = address_of(run, instruction->output, slice, arena),
        .input = address_of(run, instruction->input, slice, arena),
        .other = address_of(run, instruction->other, slice, arena),
        .qparams = address_of(run, instruction->qparams, slice, arena),
        .scratch = run->workspace + scratch_offset(run->program, thread),
        .staged_chunk = -1,
    };
}

// Only the first thread reads the clock. If threads take whole slices, only its own slices are timed.
static int64_t read_clock(const Run *run, int64_t thread) {
    struct timespec now;
    if (!run->seconds || thread) return 0;
#ifdef _WIN32
    timespec_get(&now, TIME_UTC);
#else
    clock_gettime(CLOCK_MONOTONIC, &now);
#endif
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void add_time(const Run *run, int64_t thread, int64_t instruction, int64_t start) {
    if (start) run->seconds[instruction] += (double)(read_clock(run, thread) - start) * 1e-9;
}

static void run_whole_slices(int64_t thread, int64_t end, void *context) {
    (void)end;  // a thread that is given several indices needs only the memory of the first
    const Run *run = context;
    Counter *next = counter(run, run->program->threads);
    for (int64_t slice; (slice = atomic_fetch_add(&next->value, 1)) < whole_slices(run->program);) {
        for (int64_t i = 0; i < run->program->length; i++) {
            const Instruction *instruction = &run->program->instructions[i];
            const int64_t start = read_clock(run, thread);
            Call call = call_of(run, instruction, slice, thread, thread);
            for (int64_t task = 0; task < instruction->tasks; task++)
                run->isa->kernels[instruction->opcode].run(&call, task);
            add_time(run, thread, i, start);
        }
    }
}

// Takes the first task in begin..end that no thread has taken, or returns -1.
static int64_t claim(Counter *next, int64_t begin, int64_t end) {
    int64_t seen = atomic_load(&next->value);
    while (max(seen, begin) < end)
        if (atomic_compare_exchange_weak(&next->value, &seen, max(seen, begin) + 1)) return max(seen, begin);
    return -1;
}

static void wait_for(Counter *finished, int64_t count) {
    for (int64_t spins = 0; atomic_load(&finished->value) < count; spins++) {
        if (spins > SPINS_BEFORE_YIELDING) sched_yield();
#if defined(__GNUC__) && defined(__x86_64__)
        __builtin_ia32_pause();
#endif
    }
}

// Tasks are numbered through the whole call. A thread does its own share of an instruction, and then what is left of
// the others' shares. So it only ever waits for tasks that have begun, however few threads torch really starts.
static void run_shared_slices(int64_t thread, int64_t end, void *context) {
    (void)end;
    const Run *run = context;
    const int64_t threads = run->program->threads;
    Counter *finished = counter(run, threads);
    int64_t first = 0;
    for (int64_t slice = whole_slices(run->program); slice < run->program->slices; slice++) {
        for (int64_t i = 0; i < run->program->length; i++) {
            const Instruction *instruction = &run->program->instructions[i];
            const int64_t start = read_clock(run, thread);
            Call call = call_of(run, instruction, slice, 0, thread);
            int64_t done = 0;
            for (int64_t turn = 0; turn < threads; turn++) {
                const int64_t owner = (thread + turn) % threads;
                const int64_t begin = first + ceil_div(instruction->tasks * owner, threads);
                const int64_t stop = first + ceil_div(instruction->tasks * (owner + 1), threads);
                for (int64_t task; (task = claim(counter(run, owner), begin, stop)) >= 0; done++)
                    run->isa->kernels[instruction->opcode].run(&call, task - first);
            }
            first += instruction->tasks;
            if (done) atomic_fetch_add(&finished->value, done);
            wait_for(finished, first);
            add_time(run, thread, i, start);
        }
    }
}

static bool on_every_thread(const Run *run, ParallelBody body) {
    const int64_t threads = run->program->threads;
    for (int64_t i = 0; i <= threads; i++) atomic_init(&counter(run, i)->value, 0);
    if (threads > 1) return run->parallel_for(0, threads, 1, body, (void *)run) == 0;
    body(0, 1, (void *)run);
    return true;
}

bool run_program(const Run *run) {
    if (whole_slices(run->program) && !on_every_thread(run, run_whole_slices)) return false;
    return whole_slices(run->program) == run->program->slices || on_every_thread(run, run_shared_slices);
}
