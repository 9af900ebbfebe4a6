// What the projections of all weight formats share. linear.c describes a panel.
#pragma once
#include "operands.h"

#define PANEL 16
#define STREAMS 4

INLINE int64_t panel_count(const Matrix *m) { return CEIL_DIV(m->outputs, m->gated ? LANES : PANEL); }

INLINE void finish_half(const Matrix *m, const Rows *rows, int64_t row, int64_t column, vec y) {
    int64_t at = row * m->outputs + column, left = m->outputs - column;
    y *= rows->scale;
    if (rows->residual) y += load_some(rows->residual + at, left);
    store_some(rows->y + at, y, left);
}

// From one row's sums for a panel to its results.
INLINE void finish(const Matrix *m, const Rows *rows, int64_t row, int64_t panel, vec sums[2]) {
    if (m->bias) sums[0] += load(m->bias + panel * PANEL), sums[1] += load(m->bias + panel * PANEL + LANES);
    if (m->gated) {
        finish_half(m, rows, row, panel * LANES, silu(sums[0]) * sums[1]);
    } else {
        finish_half(m, rows, row, panel * PANEL, sums[0]);
        finish_half(m, rows, row, panel * PANEL + LANES, sums[1]);
    }
}

// In quantized.c, for every kind but FLOATS.
void project_quantized(const Matrix *m, Rows rows, const Block *blocks, int64_t count);
void read_quantized_row(const Matrix *m, int64_t output, float scale, float *row);
