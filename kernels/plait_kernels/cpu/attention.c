// Paged causal attention: softmax(scale q K^T) V, with an online softmax over spans of keys.
//
// A page holds keys as [kv_head][head_dim][16], like a weight panel, and values as [kv_head][16][head_dim].
// Spans start at multiples of SPAN, so a query's result is the same in any batch. Keys are summed by position, not
// by place, so it is also the same in a tree as in a chain.
#include "paths.h"

#define QUERIES 4  // (token, head) pairs that share one pass over a KV head
#define SPAN 128

typedef struct { int32_t row, kv_head, first_pair; } Tile;

typedef struct {
    const Attention *layer;
    const Batch *batch;
    const KVCache *cache;
    int64_t decode_rows, table_width, qk_width;
    const float *qkv;
    float *qk;  // [tokens][qk_width] queries and keys, normalised and rotated
    const Tile *tiles;
    float *out;
} Step;

typedef struct {
    const float *keys, *values;  // offset to the KV head
    const int32_t *pages;
    int64_t page_floats, dim;
} Head;

typedef struct { const float *q; float *out; int64_t first; Path path; } Query;  // it sees its path from `first` on

static void rotate(float *heads, int64_t count, int64_t dim, const Rope *rope, int64_t position) {
    int64_t half = dim / 2;
    float cosines[half], sines[half];
    for (int64_t i = 0; i < half; i++) {
        float angle = (float)position * rope->frequencies[i];
        cosines[i] = cosf(angle), sines[i] = sinf(angle);
    }
    for (float *x = heads; x < heads + count * dim; x += dim)
        for (int64_t i = 0; i < half; i++) {
            float *a = rope->interleaved ? x + 2 * i : x + i, *b = rope->interleaved ? a + 1 : a + half;
            float turned = *a * cosines[i] - *b * sines[i];
            *b = *b * cosines[i] + *a * sines[i];
            *a = turned;
        }
}

// Finish a token's queries and keys, and store its keys and values.
static void prepare(const void *context, int64_t t) {
    const Step *s = context;
    const Attention *layer = s->layer;
    const KVCache *cache = s->cache;
    int64_t dim = layer->head_dim, qk_width = s->qk_width, place = place_of(s->batch, t);
    const int32_t *pages = s->batch->page_table + s->batch->slots[s->batch->token_rows[t]] * s->table_width;
    int64_t page = pages[place / PAGE_SIZE], entry = place % PAGE_SIZE;
    const float *qkv = s->qkv + t * (qk_width + layer->kv_heads * dim);
    float *qk = s->qk + t * qk_width;
    if (layer->qk_norm) normalize(qkv, layer->qk_norm, qk_width, qk);
    else memcpy(qk, qkv, qk_width * sizeof(float));
    int64_t position = path_of(s->batch, s->decode_rows, t).last;
    if (layer->rope) rotate(qk, layer->heads + layer->kv_heads, dim, layer->rope, position);
    for (int64_t h = 0; h < layer->kv_heads; h++) {
        int64_t at = (page * layer->kv_heads + h) * PAGE_SIZE * dim;
        for (int64_t i = 0; i < dim; i++) cache->keys[at + i * PAGE_SIZE + entry] = qk[(layer->heads + h) * dim + i];
        memcpy(cache->values + at + entry * dim, qkv + qk_width + h * dim, dim * sizeof(float));
    }
}

// The scores of the page that starts at `position`, and -inf for keys that a query does not see.
INLINE void score_page(const Head *head, const Query *queries, int64_t position, float scale, float scores[][SPAN]) {
    int64_t page = head->pages[position / PAGE_SIZE] * head->page_floats;
    const float *keys = head->keys + page;
    vec sums[QUERIES][2] = {0};
    for (int64_t i = 0; i < head->dim; i++, keys += PAGE_SIZE) {
        __builtin_prefetch(head->values + page + i * PAGE_SIZE);
        UNROLL for (int j = 0; j < QUERIES; j++) {
            sums[j][0] += queries[j].q[i] * load(keys);
            sums[j][1] += queries[j].q[i] * load(keys + LANES);
        }
    }
    UNROLL for (int j = 0; j < QUERIES; j++) UNROLL for (int half = 0; half < 2; half++) {
        ivec key = lane_numbers() + (int32_t)(position + half * LANES);
        ivec seen = (key >= (int32_t)queries[j].first) & (key <= (int32_t)queries[j].path.last);
        store(&scores[j][position % SPAN + half * LANES], where(seen, sums[j][half] * scale, splat(-INFINITY)));
    }
}

// Correct a span's scores on the queries' branches, where the key at a position's place is not theirs.
static void score_branches(const Head *head, const Query *queries, int64_t begin, int64_t end, float scale,
                           float scores[][SPAN]) {
    Query unmasked[QUERIES];
    int64_t farthest = 0;
    for (int j = 0; j < QUERIES; j++) {
        unmasked[j] = (Query){.q = queries[j].q, .path.last = INT32_MAX};
        farthest = MAX(farthest, place_on(queries[j].path, queries[j].path.last));
    }
    float by_place[QUERIES][SPAN];
    for (int64_t page = begin / PAGE_SIZE * PAGE_SIZE; page <= farthest; page += PAGE_SIZE)
        score_page(head, unmasked, page, scale, by_place);
    for (int j = 0; j < QUERIES; j++)
        for (int64_t p = MAX(begin, queries[j].first); p < MIN(end, queries[j].path.last + 1); p++)
            scores[j][p % SPAN] = by_place[j][place_on(queries[j].path, p) % SPAN];
}

INLINE const float *value_at(const Head *head, int64_t place) {
    return head->values + head->pages[place / PAGE_SIZE] * head->page_floats + place % PAGE_SIZE * head->dim;
}

// totals += weights V, for the keys from begin to end and `count` (at most 16) dimensions from `at`.
INLINE void add_values(const Head *head, int64_t begin, int64_t end, float weights[][SPAN], int64_t at, int64_t count,
                       vec *totals) {
    vec sums[QUERIES][2];
    memcpy(sums, totals, sizeof sums);
    for (int64_t key = begin; key < end;) {
        const float *v = value_at(head, key);
        int64_t stop = MIN(end, (key / PAGE_SIZE + 1) * PAGE_SIZE);
        for (int64_t i = key % SPAN; key < stop; key++, i++, v += head->dim) {
            vec low = load_some(v + at, count), high = load_some(v + at + LANES, count - LANES);
            UNROLL for (int j = 0; j < QUERIES; j++) {
                sums[j][0] += weights[j][i] * low;
                sums[j][1] += weights[j][i] * high;
            }
        }
    }
    memcpy(totals, sums, sizeof sums);
}

// The same for all dimensions, where each query has values of its own.
static void add_branches(const Head *head, const Query *queries, int64_t begin, int64_t end, float weights[][SPAN],
                         vec totals[][QUERIES][2]) {
    for (int j = 0; j < QUERIES; j++)
        for (int64_t p = MAX(begin, queries[j].first); p < MIN(end, queries[j].path.last + 1); p++) {
            const float *v = value_at(head, place_on(queries[j].path, p));
            for (int64_t i = 0; i * LANES < head->dim; i++)
                totals[i / 2][j][i % 2] += weights[j][p % SPAN] * load_some(v + i * LANES, head->dim - i * LANES);
        }
}

static void attend(const Head *head, const Query *queries, float scale) {
    int64_t first = queries[0].first, end = 0, fork = NO_FORK, strips = CEIL_DIV(head->dim, 2 * LANES);
    for (const Query *q = queries; q < queries + QUERIES; q++)
        first = MIN(first, q->first), end = MAX(end, q->path.last + 1), fork = MIN(fork, q->path.fork);
    vec totals[strips][QUERIES][2], mass[QUERIES] = {0};
    memset(totals, 0, sizeof totals);
    float peak[QUERIES], scores[QUERIES][SPAN];
    for (int j = 0; j < QUERIES; j++) peak[j] = -1e30f;
    for (int64_t span = first / SPAN * SPAN; span < end; span += SPAN) {
        int64_t begin = MAX(first, span), stop = MIN(end, span + SPAN), from = begin % SPAN / PAGE_SIZE * PAGE_SIZE;
        for (int64_t i = from; span + i < stop; i += PAGE_SIZE) score_page(head, queries, span + i, scale, scores);
        int64_t shared = MIN(MAX(fork, begin), stop);  // the keys before it are the same for all queries
        if (shared < stop) score_branches(head, queries, shared, stop, scale, scores);
        for (int j = 0; j < QUERIES; j++) {
            vec most = splat(peak[j]);
            for (int64_t i = from; span + i < stop; i += LANES) most = vmax(load(&scores[j][i]), most);
            float next_peak = max_lanes(most), fade = expf(peak[j] - next_peak);
            peak[j] = next_peak;
            mass[j] *= fade;
            for (int64_t s = 0; s < strips; s++) totals[s][j][0] *= fade, totals[s][j][1] *= fade;
            for (int64_t i = from; span + i < stop; i += LANES) {
                vec weight = vexp(load(&scores[j][i]) - next_peak);
                store(&scores[j][i], weight);
                mass[j] += weight;
            }
        }
        for (int64_t s = 0, at = 0; s < strips; s++, at += 2 * LANES) {
            if (head->dim - at >= 2 * LANES) add_values(head, begin, shared, scores, at, 2 * LANES, totals[s][0]);
            else add_values(head, begin, shared, scores, at, head->dim - at, totals[s][0]);
        }
        if (shared < stop) add_branches(head, queries, shared, stop, scores, totals);
    }
    for (int j = 0; j < QUERIES; j++)
        for (int64_t i = 0; i * LANES < head->dim; i++)
            store_some(queries[j].out + i * LANES, totals[i / 2][j][i % 2] / sum_lanes(mass[j]), head->dim - i * LANES);
}

static void attend_tile(const void *context, int64_t index) {
    const Step *s = context;
    const Attention *layer = s->layer;
    Tile tile = s->tiles[index];
    int64_t dim = layer->head_dim, group = layer->heads / layer->kv_heads, offset = s->batch->offsets[tile.row];
    int64_t pairs = (s->batch->offsets[tile.row + 1] - offset) * group, skip = tile.kv_head * PAGE_SIZE * dim;
    const int32_t *pages = s->batch->page_table + s->batch->slots[tile.row] * s->table_width;
    Query queries[QUERIES];
    for (int j = 0; j < QUERIES; j++) {
        int64_t pair = MIN(tile.first_pair + j, pairs - 1);  // a short tile repeats its last query
        int64_t t = offset + pair / group, at = (tile.kv_head * group + pair % group) * dim;
        Path path = path_of(s->batch, s->decode_rows, t);
        int64_t first = layer->window ? MAX(0, path.last - layer->window + 1) : 0;
        queries[j] = (Query){s->qk + t * s->qk_width + at, s->out + t * layer->heads * dim + at, first, path};
    }
    Head head = {s->cache->keys + skip, s->cache->values + skip, pages, layer->kv_heads * PAGE_SIZE * dim, dim};
    attend(&head, queries, layer->scale);
}

void plait_attention(const float *qkv, const Attention *layer, const Batch *batch, const KVCache *cache, int64_t rows,
                     int64_t decode_rows, int64_t table_width, float *out) {
    int64_t tokens = batch->offsets[rows], qk_width = (layer->heads + layer->kv_heads) * layer->head_dim, count = 0;
    float *qk = scratch(tokens * qk_width * sizeof(float));
    Tile *tiles = scratch(tokens * layer->heads * sizeof(Tile));
    for (int32_t h = 0; h < layer->kv_heads; h++)
        for (int32_t row = 0; row < rows; row++) {
            int64_t pairs = (batch->offsets[row + 1] - batch->offsets[row]) * (layer->heads / layer->kv_heads);
            for (int32_t pair = 0; pair < pairs; pair += QUERIES) tiles[count++] = (Tile){row, h, pair};
        }
    Step step = {layer, batch, cache, decode_rows, table_width, qk_width, qkv, qk, tiles, out};
    parallel_for(tokens, prepare, &step);
    parallel_for(count, attend_tile, &step);
    free(qk);
    free(tiles);
}
