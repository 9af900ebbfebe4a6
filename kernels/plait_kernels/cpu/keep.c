// Moves each row's accepted path into place. Entries only move back, so in order none is overwritten before it is read.
#include "pages.h"
#include "paths.h"

INLINE Path kept_path(const uint32_t *kept, const Batch *batch, int64_t row) {
    return path_in_tree(batch->starts[row], batch->offsets[row] < batch->offsets[row + 1] ? kept[row] : 0);
}

typedef struct { int64_t sheet, token; } Entry;

// `bytes` is a constant, so that each copy is one instruction.
INLINE void move_entries(Pool pool, Entry from, Entry to, int64_t bytes) {
    const char *source = sheet_at(&pool, from.sheet);
    char *target = sheet_at(&pool, to.sheet);
    for (int64_t i = 0; i < pool.dim; i++)
        memcpy(target + index_in_sheet(&pool, to.token, i) * bytes,
               source + index_in_sheet(&pool, from.token, i) * bytes, bytes);
}

static void move_vector(Pool pool, Entry from, Entry to) {
    if (entry_bytes(pool.format) == 4) move_entries(pool, from, to, 4);
    else if (entry_bytes(pool.format) == 2) move_entries(pool, from, to, 2);
    else move_entries(pool, from, to, 1);
    if (pool.scales) pool.scales[to.sheet * PAGE_SIZE + to.token] = pool.scales[from.sheet * PAGE_SIZE + from.token];
}

void plait_keep_pages(const uint32_t *kept, const Batch *batch, const KVCache *cache, int64_t rows, int64_t table_width,
                      int64_t kv_heads, int64_t dim, PageFormat format) {
    for (int64_t row = 0; row < rows; row++) {
        Path path = kept_path(kept, batch, row);
        for (int64_t to = path.fork; to <= path.last; to++) {
            const int32_t *pages = batch->page_table + batch->slots[row] * table_width;
            int64_t from = place_on(path, to);
            for (int64_t h = 0; h < kv_heads; h++) {
                Entry source = {pages[from / PAGE_SIZE] * kv_heads + h, from % PAGE_SIZE};
                Entry target = {pages[to / PAGE_SIZE] * kv_heads + h, to % PAGE_SIZE};
                move_vector(keys_of(cache, format, dim), source, target);
                move_vector(values_of(cache, format, dim), source, target);
            }
        }
    }
}

static void keep_in_ring(Path path, float *rings, int64_t slot, int64_t length, int64_t width) {
    float *ring = rings + slot * length * width;
    for (int64_t to = path.fork; to <= path.last; to++)
        memcpy(ring + to % length * width, ring + place_on(path, to) % length * width, width * sizeof(float));
}

void plait_keep_rings(const uint32_t *kept, const Batch *batch, const MambaCache *cache, int64_t rows, int64_t ring,
                      int64_t heads, int64_t dim, int64_t conv_ring, int64_t channels) {
    for (int64_t row = 0; row < rows; row++) {
        Path path = kept_path(kept, batch, row);
        int64_t slot = batch->slots[row], width = heads * dim;
        keep_in_ring(path, cache->x, slot, ring, width);
        keep_in_ring(path, cache->b, slot, ring, (channels - width) / 2);
        keep_in_ring(path, cache->dt, slot, ring, heads);
        keep_in_ring(path, cache->conv, slot, conv_ring, channels);
    }
}
