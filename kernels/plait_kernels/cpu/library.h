// What Python passes to the library, and the functions that it calls.
//
// The compiler and cffi both read this file, so it has no preprocessor lines; C sources include operands.h. A struct
// has the name of a dataclass in operands.py or batch.py, and each field is filled from the attribute of its name.
// The order of the fields is free. None becomes a null pointer, or 0, and a string the enum's constant of that name.

typedef enum { FLOATS, INT8, INT4, NVFP4, MXFP4 } Kind;
typedef enum { BF16, FP16, FP32, E4M3, E8M0 } ScaleType;

typedef struct {
    const char *data;
    const float *bias;
    int64_t outputs, inputs, gated;
    const char *scales;
    // The rest is of a PanelMatrix, in packing.py.
    const uint8_t *zeros;
    const float *row_scales;
    Kind kind;
    ScaleType scale_type;
    int64_t group, bf16, stream_bytes;
} Matrix;

typedef struct { const float *weight; double eps; int64_t centered, groups; } Norm;
typedef struct { const Matrix *exact, *rough; const float *errors; } Screen;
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
    double dt_limit[2];
    const float *a;
} Recurrence;

typedef struct {
    const float *temperature;
    const int32_t *top_k;
    const float *top_p;
    const uint32_t *seed_low, *seed_high, *positions;
} Sampling;

typedef struct {
    const int32_t *offsets, *slots, *starts, *folded, *fold_to, *token_rows, *page_table;
    const uint32_t *lineage;
} Batch;

typedef enum { PAGES_FLOAT32, PAGES_FLOAT16, PAGES_BFLOAT16, PAGES_E4M3, PAGES_E5M2, PAGES_INT8 } PageFormat;
typedef struct { char *keys, *values; float *key_scales, *value_scales; } KVCache;
typedef struct { float *state, *x, *b, *dt, *conv; } MambaCache;

void plait_start_threads(int64_t threads);
int64_t plait_band_panels(void);

void plait_embed(const int32_t *tokens, const Matrix *table, int64_t first_token, double scale, int64_t count,
                 float *y);
void plait_norm(const float *x, const Norm *norm, int64_t tokens, int64_t width, float *y);
void plait_linear(const float *x, const Matrix *matrix, const Norm *norm, const float *residual, double scale,
                  int64_t tokens, float *y);
void plait_feed_forward(const float *x, const MLP *mlp, const Experts *experts, const Norm *norm,
                        const float *residual, double scale, int64_t tokens, int64_t width, float *y);
void plait_run_experts(const float *x, const MLP *stack, const int32_t *chosen, const float *shares, int64_t experts,
                       int64_t top_k, const float *residual, int64_t tokens, float *y);

void plait_attention(const float *qkv, const Attention *layer, const Batch *batch, const KVCache *cache,
                     PageFormat format, int64_t rows, int64_t decode_rows, int64_t table_width, float *out);
void plait_mamba(const float *projected, const Recurrence *layer, const float *d, const Batch *batch,
                 const MambaCache *cache, int64_t rows, int64_t decode_rows, int64_t taps, int64_t ring,
                 int64_t conv_ring, float *out);
void plait_delta_net(const float *projected, const Recurrence *layer, const Norm *norm, const Batch *batch,
                     const MambaCache *cache, int64_t rows, int64_t decode_rows, int64_t taps, int64_t ring,
                     int64_t conv_ring, float *out);
void plait_keep_pages(const uint32_t *kept, const Batch *batch, const KVCache *cache, int64_t rows, int64_t table_width,
                      int64_t kv_heads, int64_t dim, PageFormat format);
void plait_keep_rings(const uint32_t *kept, const Batch *batch, const MambaCache *cache, int64_t rows, int64_t ring,
                      int64_t heads, int64_t dim, int64_t conv_ring, int64_t channels);

void plait_round_head(const Matrix *head, int8_t *values, uint16_t *scales, float *errors);
void plait_screened_logits(const float *x, const Screen *screen, const Sampling *sampling, int64_t first_token,
                           double scale, int64_t rows, float *logits);
void plait_cutoff(const float *logits, const Sampling *sampling, int64_t rows, int64_t count, float *cutoffs);
void plait_sample(const float *logits, const Sampling *sampling, float *cutoffs, int64_t first_token, int64_t rows,
                  int64_t count, float *scores, int32_t *tokens);
void plait_candidates(const float *logits, const int32_t *token_ids, const Sampling *sampling, int64_t rows,
                      int64_t columns, int64_t count, float *scores, int32_t *tokens, float *log_sums);
