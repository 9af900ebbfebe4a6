// The operands of library.h, and what else the source files share.
#pragma once
#include "simd.h"

#include "library.h"

#define PAGE_SIZE 16

// Call task(context, i) for every i below count, on all threads. A task may call it only for one task.
typedef void (*Task)(const void *context, int64_t index);
void parallel_for(int64_t count, Task task, const void *context);
// Threads without a task bring this memory into the cache. It is only a hint, so any address will do.
void fetch_when_idle(const char *from, int64_t bytes);
int64_t thread_count(void);

// A run of a projection's rows that use the same matrix of a stack.
typedef struct { int32_t matrix, first, count; } Block;

// y[i] = residual[i] + scale * gate(weight x[gather[i]] + bias) for the rows i of every block.
typedef struct {
    const float *x;
    const int32_t *gather;  // may be null
    const float *residual;  // may be null
    float scale;
    float *y;
} Rows;

void project(const Matrix *matrix, Rows rows, const Block *runs, int64_t run_count);
void normalize(const float *x, const Norm *norm, int64_t width, float *y);
