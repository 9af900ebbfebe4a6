// Moves each row's accepted path into place. Entries only move back, so in order none is overwritten before it is read.
#include "paths.h"

INLINE Path kept_path(const uint32_t *kept, const Batch *batch, int64_t row) {
    return path_in_tree(batch->starts[row], batch->offsets[row] < batch->offsets[row + 1] ? kept[row] : 0);
}

// attention.c describes a page's layout.
void plait_keep_pages(const uint32_t *kept, const Batch *batch, const KVCache *cache, int64_t rows, int64_t table_width,
                      int64_t kv_heads, int64_t dim) {
    for (int64_t row = 0; row < rows; row++) {
        Path path = kept_path(kept, batch, row);
        for (int64_t to = path.fork; to <= path.last; to++) {
            const int32_t *pages = batch->page_table + batch->slots[row] * table_width;
            int64_t from = place_on(path, to);
            for (int64_t h = 0; h < kv_heads; h++) {
                int64_t source = (pages[from / PAGE_SIZE] * kv_heads + h) * PAGE_SIZE * dim;
                int64_t target = (pages[to / PAGE_SIZE] * kv_heads + h) * PAGE_SIZE * dim;
                for (int64_t i = 0; i < dim * PAGE_SIZE; i += PAGE_SIZE)
                    cache->keys[target + i + to % PAGE_SIZE] = cache->keys[source + i + from % PAGE_SIZE];
                memcpy(cache->values + target + to % PAGE_SIZE * dim, cache->values + source + from % PAGE_SIZE * dim,
                       dim * sizeof(float));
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
