// A token's position in its sequence, and its place in the caches. The two differ only on a tree's side branches.
#pragma once
#include "operands.h"

#define NO_FORK INT32_MAX

// A token and all that it descends from. The positions before `fork` are in place. Of the rest, each takes the next
// set bit of `branch`, whose bit i stands for the place fork + i.
typedef struct { int64_t last, fork; uint32_t branch; } Path;

INLINE Path path_in_tree(int64_t start, uint32_t lineage) {
    int straight = __builtin_ctz(~lineage);
    uint32_t branch = lineage >> straight;
    return (Path){start + __builtin_popcount(lineage) - 1, branch ? start + straight : NO_FORK, branch};
}

INLINE int64_t place_on(Path path, int64_t position) {
    if (position < path.fork) return position;
    for (int64_t p = path.fork; p < position; p++) path.branch &= path.branch - 1;
    return path.fork + __builtin_ctz(path.branch);
}

INLINE int64_t place_of(const Batch *batch, int64_t t) {
    return batch->starts[batch->token_rows[t]] + t - batch->offsets[batch->token_rows[t]];
}

INLINE Path path_of(const Batch *batch, int64_t decode_rows, int64_t t) {
    int64_t row = batch->token_rows[t];
    if (batch->lineage && row < decode_rows) return path_in_tree(batch->starts[row], batch->lineage[t]);
    return (Path){place_of(batch, t), NO_FORK, 0};
}
