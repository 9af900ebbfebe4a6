// Paged causal attention: softmax(scale q K^T) V, with an online softmax over spans of keys.
//
// A page holds keys as [kv_head][head_dim][16], like a weight panel, and values as [kv_head][16][head_dim].
// Spans start at multiples of SPAN, so a query's result is the same in any batch.
#include "operands.h"

#define QUERIES 4  // (token, head) pairs that share one pass over a KV head
#define SPAN 128

typedef struct { int32_t row, kv_head, first_pair; } Tile;

typedef struct {
    const Attention *layer;
    const Batch *batch;
    const KVCache *cache;
    int64_t table_width, qk_width;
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

typedef struct { const float *q; float *out; int64_t first, last; } Query;  // it sees the keys first to last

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
    int64_t dim = layer->head_dim, qk_width = s->qk_width, position = position_of(s->batch, t);
    const int32_t *pages = s->batch->page_table + s->batch->slots[s->batch->token_rows[t]] * s->table_width;
    int64_t page = pages[position / PAGE_SIZE], place = position % PAGE_SIZE;
    const float *qkv = s->qkv + t * (qk_width + layer->kv_heads * dim);
    float *qk = s->qk + t * qk_width;
    if (layer->qk_norm) normalize(qkv, layer->qk_norm, qk_width, qk);
    else memcpy(qk, qkv, qk_width * sizeof(float));
    if (layer->rope) rotate(qk, layer->heads + layer->kv_heads, dim, layer->rope, position);
    for (int64_t h = 0; h < layer->kv_heads; h++) {
        int64_t at = (page * layer->kv_heads + h) * PAGE_SIZE * dim;
        for (int64_t i = 0; i < dim; i++) cache->keys[at + i * PAGE_SIZE + place] = qk[(layer->heads + h) * dim + i];
        memcpy(cache->values + at + place * dim, qkv + qk_width + h * dim, dim * sizeof(float));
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
        ivec seen = (key >= (int32_t)queries[j].first) & (key <= (int32_t)queries[j].last);
        store(&scores[j][position % SPAN + half * LANES], where(seen, sums[j][half] * scale, splat(-INFINITY)));
    }
}

// totals += weights V, for the keys from begin to end and `count` (at most 16) dimensions from `at`.
INLINE void add_values(const Head *head, int64_t begin, int64_t end, float weights[][SPAN], int64_t at, int64_t count,
                       vec *totals) {
    vec sums[QUERIES][2];
    memcpy(sums, totals, sizeof sums);
    for (int64_t key = begin; key < end;) {
        const float *v = head->values + head->pages[key / PAGE_SIZE] * head->page_floats + key % PAGE_SIZE * head->dim;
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

// The queries are in order of position.
static void attend(const Head *head, const Query *queries, float scale) {
    int64_t first = queries[0].first, end = queries[QUERIES - 1].last + 1, strips = CEIL_DIV(head->dim, 2 * LANES);
    vec totals[strips][QUERIES][2], mass[QUERIES] = {0};
    memset(totals, 0, sizeof totals);
    float peak[QUERIES], scores[QUERIES][SPAN];
    for (int j = 0; j < QUERIES; j++) peak[j] = -1e30f;
    for (int64_t span = first / SPAN * SPAN; span < end; span += SPAN) {
        int64_t begin = MAX(first, span), stop = MIN(end, span + SPAN), from = begin % SPAN / PAGE_SIZE * PAGE_SIZE;
        for (int64_t i = from; span + i < stop; i += PAGE_SIZE) score_page(head, queries, span + i, scale, scores);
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
            if (head->dim - at >= 2 * LANES) add_values(head, begin, stop, scores, at, 2 * LANES, totals[s][0]);
            else add_values(head, begin, stop, scores, at, head->dim - at, totals[s][0]);
        }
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
        int64_t last = position_of(s->batch, t), first = layer->window ? MAX(0, last - layer->window + 1) : 0;
        queries[j] = (Query){s->qk + t * s->qk_width + at, s->out + t * layer->heads * dim + at, first, last};
    }
    Head head = {s->cache->keys + skip, s->cache->values + skip, pages, layer->kv_heads * PAGE_SIZE * dim, dim};
    attend(&head, queries, layer->scale);
}

void plait_attention(const float *qkv, const Attention *layer, const Batch *batch, const KVCache *cache, int64_t rows,
                     int64_t table_width, float *out) {
    int64_t tokens = batch->offsets[rows], qk_width = (layer->heads + layer->kv_heads) * layer->head_dim, count = 0;
    float *qk = scratch(tokens * qk_width * sizeof(float));
    Tile *tiles = scratch(tokens * layer->heads * sizeof(Tile));
    for (int32_t h = 0; h < layer->kv_heads; h++)
        for (int32_t row = 0; row < rows; row++) {
            int64_t pairs = (batch->offsets[row + 1] - batch->offsets[row]) * (layer->heads / layer->kv_heads);
            for (int32_t pair = 0; pair < pairs; pair += QUERIES) tiles[count++] = (Tile){row, h, pair};
        }
    Step step = {layer, batch, cache, table_width, qk_width, qkv, qk, tiles, out};
    parallel_for(tokens, prepare, &step);
    parallel_for(count, attend_tile, &step);
    free(qk);
    free(tiles);
}
