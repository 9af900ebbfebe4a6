// softmax(scale q K^T) V for one KV head, with an online softmax over spans of keys.
//
// Spans start at multiples of SPAN, and every sum runs in the order of its terms. So a query's result is the same in
// any batch, and with any width of vector. Keys are summed by position, not by place, so it is also the same in a tree
// as in a chain.
//
// A span is read in runs of a few pages. A run is widened once, and stays in the L1 cache while every tile uses it.
#include "attend.h"

#define SPAN 128
#define RUN_PAGES 4
#define RUN (RUN_PAGES * PAGE_SIZE)
#define COLUMNS (WIDE_LANES / 4)  // vectors of sums for each query; with those of a tile, half of the registers
#define STRIP (COLUMNS * WIDE_LANES)
#define APART static __attribute__((noinline))  // in one function, the loops would run out of registers

typedef struct { int64_t begin, end; } Range;

typedef struct {
    _Alignas(64) float scores[QUERIES][SPAN];  // of the current span, and later its weights
    vec mass[QUERIES];
    float peak[QUERIES];
    float *totals;  // [QUERIES][padded head_dim]
    const Query *queries;
    Range keys;    // that any of its queries sees
    int64_t fork;  // the keys before it are the same for all its queries
} Tile;

typedef struct {
    int64_t begin;
    const float *sheets[RUN_PAGES];
    const char *later[RUN_PAGES];  // to be prefetched meanwhile, as no hardware can guess the next page
    int64_t entry_bytes;
} Run;

INLINE Range overlap(Range range, int64_t begin, int64_t count) {
    return (Range){MAX(range.begin, begin), MIN(range.end, begin + count)};
}

INLINE int is_empty(Range range) { return range.begin >= range.end; }
INLINE Range seen_by(const Query *query) { return (Range){query->first, query->path.last + 1}; }
INLINE int64_t padded(int64_t dim) { return CEIL_DIV(dim, WIDE_LANES) * WIDE_LANES; }

INLINE int64_t sheet_of(const Head *head, int64_t place) {
    return head->pages[place / PAGE_SIZE] * head->kv_heads + head->kv_head;
}

// The run from `begin`. Pages from `end` on may not exist, so the one before them stands in.
APART Run read_run(const Head *head, const Pool *pool, int64_t begin, int64_t end, float *room) {
    Run run = {begin};
    for (int64_t p = 0, place = begin; p < RUN_PAGES; p++, place += PAGE_SIZE) {
        if (place < end) run.sheets[p] = read_sheet(pool, sheet_of(head, place), room + p * PAGE_SIZE * head->dim);
        else run.sheets[p] = run.sheets[p - 1];
    }
    return run;
}

static void plan_prefetch(Run *run, const Head *head, const Pool *pool, int64_t begin, int64_t end) {
    run->entry_bytes = entry_bytes(pool->format);
    for (int p = 0; p < RUN_PAGES; p++) {
        int64_t sheet = sheet_of(head, MIN(begin + p * PAGE_SIZE, end - 1));
        run->later[p] = sheet_at(pool, sheet);
        if (pool->scales) __builtin_prefetch(pool->scales + sheet * PAGE_SIZE);
    }
}

// scores[j][at + key] = scale q_j . key, for the run's keys before `end` and perhaps some more.
INLINE void score_run(const Head *head, const Run *run, int64_t end, const Query *queries, float scores[][SPAN],
                      int64_t at, int prefetches) {
    for (int64_t key = 0; key < RUN && run->begin + key < end; key += STRIP) {
        const float *const *sheets = run->sheets + key / PAGE_SIZE;
        const char *const *later = run->later + key / PAGE_SIZE;
        wide sums[QUERIES][COLUMNS] = {0};
        for (int64_t i = 0; i < head->dim; i++) {
            if (prefetches)
                UNROLL for (int p = 0; p < STRIP / PAGE_SIZE; p++)
                    __builtin_prefetch(later[p] + i * PAGE_SIZE * run->entry_bytes);
            wide keys[COLUMNS];
            UNROLL for (int c = 0, lane = 0; c < COLUMNS; c++, lane += WIDE_LANES)
                keys[c] = in_register(load_wide(sheets[lane / PAGE_SIZE] + i * PAGE_SIZE + lane % PAGE_SIZE));
            UNROLL for (int j = 0; j < QUERIES; j++) UNROLL for (int c = 0; c < COLUMNS; c++)
                sums[j][c] += queries[j].q[i] * keys[c];
        }
        float scale = head->scale;
        UNROLL for (int j = 0; j < QUERIES; j++) UNROLL for (int c = 0; c < COLUMNS; c++)
            store_wide(&scores[j][at + key + c * WIDE_LANES], sums[j][c] * scale);
    }
}

// A tree is so small that one run holds the places of all positions from `begin` on, if that is past the fork.
static Run read_branches(const Head *head, const Pool *pool, const Tile *tile, int64_t begin, float *room) {
    int64_t farthest = 0;
    for (const Query *q = tile->queries; q < tile->queries + QUERIES; q++)
        farthest = MAX(farthest, place_on(q->path, q->path.last));
    return read_run(head, pool, begin / PAGE_SIZE * PAGE_SIZE, farthest + 1, room);
}

// Correct the scores on the queries' branches, where the key at a position's place is not theirs.
static void score_branches(const Head *head, Tile *tile, Range branches, float *room) {
    Run run = read_branches(head, &head->keys, tile, branches.begin, room);
    float by_place[QUERIES][SPAN];
    score_run(head, &run, INT64_MAX, tile->queries, by_place, 0, 0);
    for (int j = 0; j < QUERIES; j++) {
        Range own = overlap(seen_by(&tile->queries[j]), branches.begin, branches.end - branches.begin);
        for (int64_t p = own.begin; p < own.end; p++)
            tile->scores[j][p % SPAN] = by_place[j][place_on(tile->queries[j].path, p) - run.begin];
    }
}

// Mask the span's scores and turn them into weights. A higher peak fades what earlier spans have added.
APART void weigh(Tile *tile, int64_t span, int64_t dim) {
    for (int j = 0; j < QUERIES; j++) {
        float *scores = tile->scores[j];
        Range seen = overlap(seen_by(&tile->queries[j]), span, SPAN);
        for (int64_t i = 0; i < MIN(seen.begin - span, SPAN); i++) scores[i] = -INFINITY;
        for (int64_t i = MAX(seen.end - span, 0); i < SPAN; i++) scores[i] = -INFINITY;
        float peak = tile->peak[j];
        wide most = (wide){0} + peak;
        for (int i = 0; i < SPAN; i += WIDE_LANES) most = max_wide(load_wide(scores + i), most);
        if (!any_above(most, peak)) continue;
        for (int i = 0; i < WIDE_LANES; i++) peak = MAX(most[i], peak);
        float fade = expf(tile->peak[j] - peak), *totals = tile->totals + j * padded(dim);
        tile->peak[j] = peak;
        tile->mass[j] *= fade;
        for (int64_t i = 0; i < dim; i += WIDE_LANES) store_wide(totals + i, load_wide(totals + i) * fade);
    }
    for (int j = 0; j < QUERIES; j++) {
        float *scores = tile->scores[j], peak = tile->peak[j];
        for (int i = 0; i < SPAN; i += WIDE_LANES) store_wide(scores + i, exp_wide(load_wide(scores + i) - peak));
    }
    for (int i = 0; i < SPAN; i += LANES)
        UNROLL for (int j = 0; j < QUERIES; j++) tile->mass[j] += load(&tile->scores[j][i]);
}

// totals += weights V, for these keys of a run and `count` dimensions from `at`, which fit in `columns` vectors.
INLINE void add_strip(const Run *run, Range keys, Tile *tile, int64_t dim, int64_t at, int columns, int64_t count,
                      int prefetches) {
    wide sums[QUERIES][COLUMNS];
    UNROLL for (int j = 0; j < QUERIES; j++) UNROLL for (int c = 0; c < columns; c++)
        sums[j][c] = load_wide(tile->totals + j * padded(dim) + at + c * WIDE_LANES);
    for (uint64_t key = keys.begin; key < (uint64_t)keys.end;) {
        uint64_t p = key % RUN / PAGE_SIZE, stop = MIN((uint64_t)keys.end, (key / PAGE_SIZE + 1) * PAGE_SIZE);
        for (uint64_t i = key % SPAN, entry = key % PAGE_SIZE * dim + at; key < stop; key++, i++, entry += dim) {
            if (prefetches)
                UNROLL for (int c = 0; c < columns * WIDE_LANES; c += 16)
                    __builtin_prefetch(run->later[p] + (entry + c) * run->entry_bytes);
            wide values[COLUMNS];
            UNROLL for (int c = 0, lane = 0; c < columns; c++, lane += WIDE_LANES)
                values[c] = in_register(load_some_wide(run->sheets[p] + entry + lane, count - lane));
            UNROLL for (int j = 0; j < QUERIES; j++) UNROLL for (int c = 0; c < columns; c++)
                sums[j][c] += tile->scores[j][i] * values[c];
        }
    }
    UNROLL for (int j = 0; j < QUERIES; j++) UNROLL for (int c = 0; c < columns; c++)
        store_wide(tile->totals + j * padded(dim) + at + c * WIDE_LANES, sums[j][c]);
}

INLINE void add_run(const Run *run, Range keys, Tile *tile, int64_t dim, int prefetches) {
    int64_t at = 0;
    for (; at + STRIP <= dim; at += STRIP) add_strip(run, keys, tile, dim, at, COLUMNS, STRIP, prefetches);
    for (; at < dim; at += WIDE_LANES) add_strip(run, keys, tile, dim, at, 1, dim - at, prefetches);
}

// The same where each query has values of its own.
static void add_branches(const Head *head, Tile *tile, Range branches, float *room) {
    Run run = read_branches(head, &head->values, tile, branches.begin, room);
    for (int j = 0; j < QUERIES; j++) {
        Range own = overlap(seen_by(&tile->queries[j]), branches.begin, branches.end - branches.begin);
        float *totals = tile->totals + j * padded(head->dim);
        for (int64_t p = own.begin; p < own.end; p++) {
            int64_t key = place_on(tile->queries[j].path, p) - run.begin;
            const float *value = run.sheets[key / PAGE_SIZE] + key % PAGE_SIZE * head->dim;
            for (int64_t i = 0; i < head->dim; i += WIDE_LANES) {
                wide part = load_some_wide(value + i, head->dim - i);
                store_wide(totals + i, load_wide(totals + i) + tile->scores[j][p % SPAN] * part);
            }
        }
    }
}

INLINE Range branches_in(const Tile *tile, int64_t span) {
    return overlap((Range){MAX(tile->fork, tile->keys.begin), tile->keys.end}, span, SPAN);
}

// Meanwhile the first tile prefetches the span's values.
APART void score_span(const Head *head, Tile *tiles, int64_t count, Range all, int64_t span, float *room) {
    for (int64_t begin = span; begin < span + SPAN; begin += RUN) {
        if (is_empty(overlap(all, begin, RUN))) continue;
        Run run = read_run(head, &head->keys, begin, all.end, room);
        plan_prefetch(&run, head, &head->values, begin, all.end);
        score_run(head, &run, tiles->keys.end, tiles->queries, tiles->scores, begin - span, 1);
        for (Tile *tile = tiles + 1; tile < tiles + count; tile++)
            score_run(head, &run, tile->keys.end, tile->queries, tile->scores, begin - span, 0);
    }
    for (Tile *tile = tiles; tile < tiles + count; tile++)
        if (!is_empty(branches_in(tile, span))) score_branches(head, tile, branches_in(tile, span), room);
}

// Meanwhile the first tile prefetches the next span's keys.
APART void add_span(const Head *head, Tile *tiles, int64_t count, Range all, int64_t span, float *room) {
    for (int64_t begin = span; begin < span + SPAN; begin += RUN) {
        if (is_empty(overlap(all, begin, RUN))) continue;
        Run run = read_run(head, &head->values, begin, all.end, room);
        plan_prefetch(&run, head, &head->keys, begin + SPAN, all.end);
        for (Tile *tile = tiles; tile < tiles + count; tile++) {
            Range shared = overlap((Range){tile->keys.begin, MIN(tile->keys.end, tile->fork)}, begin, RUN);
            if (tile == tiles) add_run(&run, shared, tile, head->dim, 1);
            else add_run(&run, shared, tile, head->dim, 0);
        }
    }
    for (Tile *tile = tiles; tile < tiles + count; tile++)
        if (!is_empty(branches_in(tile, span))) add_branches(head, tile, branches_in(tile, span), room);
}

static void begin_tile(Tile *tile, const Query *queries, float *totals) {
    tile->queries = queries;
    tile->totals = totals;
    tile->keys = seen_by(queries);
    tile->fork = NO_FORK;
    for (int j = 0; j < QUERIES; j++) {
        tile->keys.begin = MIN(tile->keys.begin, queries[j].first);
        tile->keys.end = MAX(tile->keys.end, queries[j].path.last + 1);
        tile->fork = MIN(tile->fork, queries[j].path.fork);
        tile->mass[j] = splat(0);
        tile->peak[j] = -1e30f;
    }
}

void attend(const Head *head, const Query *queries, int64_t count) {
    int64_t dim = head->dim;
    _Alignas(64) float room[RUN * dim], totals[count * QUERIES][padded(dim)];
    memset(totals, 0, sizeof totals);
    Tile tiles[MOST_TILES];
    Range all = seen_by(queries);
    for (int64_t t = 0; t < count; t++) {
        begin_tile(&tiles[t], queries + t * QUERIES, totals[t * QUERIES]);
        all = (Range){MIN(all.begin, tiles[t].keys.begin), MAX(all.end, tiles[t].keys.end)};
    }
    for (int64_t span = all.begin / SPAN * SPAN; span < all.end; span += SPAN) {
        score_span(head, tiles, count, all, span, room);
        for (int64_t t = 0; t < count; t++) weigh(&tiles[t], span, dim);
        add_span(head, tiles, count, all, span, room);
    }
    for (int64_t q = 0; q < count * QUERIES; q++) {
        float mass = sum_lanes(tiles[q / QUERIES].mass[q % QUERIES]);
        for (int64_t i = 0; i < dim; i++) queries[q].out[i] = totals[q][i] / mass;
    }
}
