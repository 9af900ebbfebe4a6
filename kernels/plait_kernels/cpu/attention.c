// Paged causal attention: it stores a step's keys and values, and divides the queries among the threads.
#include "attend.h"

// Some of a row's (token, head) pairs that share a KV head.
typedef struct { int32_t row, kv_head, first_pair, pairs; } Share;

typedef struct {
    const Attention *layer;
    const Batch *batch;
    Pool keys, values;
    int64_t decode_rows, table_width, qk_width;
    const float *qkv;
    float *qk;  // [tokens][qk_width] queries and keys, normalised and rotated
    const Share *shares;
    float *out;
} Step;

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
        store_vector(&s->keys, page * layer->kv_heads + h, entry, qk + (layer->heads + h) * dim);
        store_vector(&s->values, page * layer->kv_heads + h, entry, qkv + qk_width + h * dim);
    }
}

static void attend_share(const void *context, int64_t index) {
    const Step *s = context;
    const Attention *layer = s->layer;
    Share share = s->shares[index];
    int64_t dim = layer->head_dim, group = layer->heads / layer->kv_heads, tiles = CEIL_DIV(share.pairs, QUERIES);
    Query queries[MOST_TILES * QUERIES];
    for (int j = 0; j < tiles * QUERIES; j++) {
        int64_t pair = share.first_pair + MIN(j, share.pairs - 1);  // a short tile repeats its last query
        int64_t t = s->batch->offsets[share.row] + pair / group, at = (share.kv_head * group + pair % group) * dim;
        Path path = path_of(s->batch, s->decode_rows, t);
        int64_t first = layer->window ? MAX(0, path.last - layer->window + 1) : 0;
        queries[j] = (Query){s->qk + t * s->qk_width + at, s->out + t * layer->heads * dim + at, first, path};
    }
    const int32_t *pages = s->batch->page_table + s->batch->slots[share.row] * s->table_width;
    Head head = {s->keys, s->values, pages, layer->kv_heads, share.kv_head, dim, layer->scale};
    attend(&head, queries, tiles);
}

// Large shares read the pages less often, but each thread should get two.
static int64_t pairs_in_share(int64_t all_pairs) {
    int64_t tiles = all_pairs / QUERIES / (2 * thread_count());
    return MAX(1, MIN(tiles, MOST_TILES)) * QUERIES;
}

void plait_attention(const float *qkv, const Attention *layer, const Batch *batch, const KVCache *cache,
                     PageFormat format, int64_t rows, int64_t decode_rows, int64_t table_width, float *out) {
    int64_t tokens = batch->offsets[rows], qk_width = (layer->heads + layer->kv_heads) * layer->head_dim, count = 0;
    int64_t most = pairs_in_share(tokens * layer->heads);
    float *qk = scratch(tokens * qk_width * sizeof(float));
    Share *shares = scratch(tokens * layer->heads * sizeof(Share));
    for (int32_t h = 0; h < layer->kv_heads; h++)
        for (int32_t row = 0; row < rows; row++) {
            int64_t pairs = (batch->offsets[row + 1] - batch->offsets[row]) * (layer->heads / layer->kv_heads);
            for (int32_t pair = 0; pair < pairs; pair += most)
                shares[count++] = (Share){row, h, pair, MIN(most, pairs - pair)};
        }
    Pool keys = keys_of(cache, format, layer->head_dim), values = values_of(cache, format, layer->head_dim);
    Step step = {layer, batch, keys, values, decode_rows, table_width, qk_width, qkv, qk, shares, out};
    parallel_for(tokens, prepare, &step);
    parallel_for(count, attend_share, &step);
    free(qk);
    free(shares);
}
