// The dataclasses of operands.py and batch.py, field for field, as library.py lays them out: 8 bytes a field.
#pragma once
#include "simd.h"

#define PAGE_SIZE 16

typedef struct {
    const char *data;
    const float *bias;
    int64_t outputs, inputs, gated;
    const char *scales;
    int64_t bf16, stream_bytes;
} Matrix;

typedef struct { const float *weight; double eps; int64_t centered, groups; } Norm;
typedef struct { const Matrix *gate_up, *down; } MLP;
typedef struct { const Matrix *router; const MLP *stack; int64_t top_k; } Experts;
typedef struct { const float *frequencies; int64_t interleaved; } Rope;

typedef struct {
    int64_t heads, kv_heads, head_dim;
    double scale;
    int64_t window;
    const Rope *rope;
    const Norm *qk_norm;
} Attention;

typedef struct {
    int64_t heads, head_dim, groups, state_size;
    const float *conv_weight, *conv_bias, *dt_bias;
    double dt_min, dt_max;
    const float *a, *d;
} Mamba;

typedef struct {
    const float *temperature;
    const int32_t *top_k;
    const float *top_p;
    const uint32_t *seed_low, *seed_high, *positions;
} Sampling;

typedef struct {
    const int32_t *offsets, *slots, *starts, *folded, *fold_to, *token_rows, *page_table;
    int64_t decode_width;
    const uint32_t *lineage;
    const int32_t *window_table, *adapters;
} Batch;

typedef struct { float *keys, *values; } KVCache;
typedef struct { float *state, *x, *b, *dt, *conv; } MambaCache;

// Shared by the source files.

// Call task(context, i) for every i below count, on all threads. A task may not call it in turn.
typedef void (*Task)(const void *context, int64_t index);
void parallel_for(int64_t count, Task task, const void *context);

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
void plait_norm(const float *x, const Norm *norm, int64_t tokens, int64_t width, float *y);
