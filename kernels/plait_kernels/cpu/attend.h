// What attention.c hands to attend.c: some queries that share a KV head of one sequence.
#pragma once
#include "pages.h"
#include "paths.h"

#define QUERIES 4     // in a tile, whose sums stay in registers
#define MOST_TILES 8  // that share one pass over a KV head

typedef struct {
    Pool keys, values;
    const int32_t *pages;
    int64_t kv_heads, kv_head, dim;
    float scale;
} Head;

typedef struct { const float *q; float *out; int64_t first; Path path; } Query;  // it sees its path from `first` on

void attend(const Head *head, const Query *queries, int64_t tiles);
