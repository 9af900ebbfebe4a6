// Logits for a sampler that wants only its winner: an int8 copy of the head finds the few panels that can hold it.
//
// A rough logit is within its token's error, times the row's reach, of the exact one. screen_rounding.c proves it.
// So a token is out once its upper bound loses to the lower bounds of others. Rounding never reverses the order of
// two numbers, so the bounds, and the scores made from them, need no slack for their own rounding.
#include <stdatomic.h>

#include "noise.h"
#include "panels.h"

typedef struct {
    const float *x;  // [rows][inputs]
    const Screen *screen;
    const Sampling *sampling;
    int64_t first_token;
    float scale;
    float *logits;  // [rows][outputs]
    atomic_bool *needs_all;
} Job;

typedef struct { const float *rough, *errors; float reach; int64_t count; } Bounds;

INLINE vec margin(const Bounds *b, int64_t at) { return b->reach * load_some(b->errors + at, b->count - at); }
INLINE vec lower(const Bounds *b, int64_t at) { return load_some(b->rough + at, b->count - at) - margin(b, at); }
INLINE vec upper(const Bounds *b, int64_t at) { return load_some(b->rough + at, b->count - at) + margin(b, at); }

// Within this range, nothing overflows, and the errors cover what underflows. NaN is outside it.
INLINE int is_moderate(float size) { return size > 0x1p-30f && size < 0x1p30f; }

// With more of them in a row, the full product is the cheaper way.
INLINE int64_t most_panels(const Matrix *m) { return MAX(panel_count(m) / 16, 8); }

// A logit that at least `k` tokens reach.
static float kth_lower_bound(const Bounds *b, int64_t k) {
    float best[k];  // in falling order
    for (int64_t i = 0; i < k; i++) best[i] = -INFINITY;
    for (int64_t at = 0; at < b->count; at += LANES) {
        vec bound = lower(b, at);
        if (!any_lane(bound > best[k - 1])) continue;
        for (int lane = 0; lane < MIN(LANES, b->count - at); lane++)
            for (int64_t i = k - 1; i >= 0 && bound[lane] > best[i]; i--) {
                if (i + 1 < k) best[i + 1] = best[i];
                best[i] = bound[lane];
            }
    }
    return best[k - 1];
}

// A noisy score that some token reaches: that of the rough logits' winner, at its lower bound.
static float least_winning_score(const Job *job, const Bounds *b, int64_t row) {
    float score;
    int32_t token;
    draw_token(b->rough, b->count, job->sampling, row, job->first_token, -INFINITY, &score, &token);
    float bound = lower(b, token - job->first_token)[0];
    draw_token(&bound, 1, job->sampling, row, token, -INFINITY, &score, &token);
    return score;
}

// Lists the panels with a token that may win, or may be in the top k. It stops when there are more than `most`.
static int64_t find_panels(const Job *job, const Bounds *b, int64_t row, int64_t *panels, int64_t most) {
    float temperature = job->sampling->temperature[row];
    int64_t top_k = temperature > 0 ? job->sampling->top_k[row] : 1, found = 0;
    float bar = top_k ? kth_lower_bound(b, top_k) : least_winning_score(job, b, row);
    NoiseKey key = noise_key(job->sampling, row);
    for (int64_t at = 0; at < b->count && found <= most; at += LANES) {
        uvec tokens = (uvec)lane_numbers() + (uint32_t)(job->first_token + at);
        ivec out = top_k ? upper(b, at) < bar : cannot_beat(uniform_of(key, tokens), upper(b, at) / temperature, bar);
        int is_listed = found > 0 && panels[found - 1] == at / PANEL;
        if (any_lane(~out) && !is_listed) panels[found++] = at / PANEL;
    }
    return found;
}

// The full product's own code gives the same bits. One row times one panel is a single task, so a task may do it.
static void score_panel(const Matrix *m, int64_t panel, const float *x, float scale, float *logits) {
    Matrix part = *m;
    part.data += panel * CEIL_DIV(m->inputs, STREAMS) * PANEL * (m->bf16 ? 2 : 4);  // in each stream
    part.outputs = MIN(PANEL, m->outputs - panel * PANEL);
    plait_linear(x, &part, NULL, NULL, scale, 1, logits + panel * PANEL);
}

static void screen_row(const void *context, int64_t row) {
    const Job *job = context;
    const Matrix *exact = job->screen->exact;
    const float *x = job->x + row * exact->inputs, length = sqrtf(dot(x, x, exact->inputs));
    float *logits = job->logits + row * exact->outputs;
    Bounds bounds = {logits, job->screen->errors, length * fabsf(job->scale), exact->outputs};
    int64_t most = most_panels(exact), panels[most + 1];
    int64_t found = is_moderate(length) ? find_panels(job, &bounds, row, panels, most) : most + 1;
    if (found > most) *job->needs_all = 1;
    else for (int64_t i = 0; i < found; i++) score_panel(exact, panels[i], x, job->scale, logits);
}

// Top-p weighs every token that top-k has left. About 2k tokens may be in the top k.
static int needs_many_logits(const Sampling *s, int64_t row, const Matrix *m) {
    if (s->temperature[row] == 0) return 0;
    return s->top_k[row] ? s->top_k[row] > most_panels(m) / 3 : s->top_p[row] < 1;
}

void plait_screened_logits(const float *x, const Screen *screen, const Sampling *sampling, int64_t first_token,
                           double scale, int64_t rows, float *logits) {
    atomic_bool needs_all = !is_moderate(fabs(scale));
    for (int64_t row = 0; row < rows; row++)
        if (needs_many_logits(sampling, row, screen->exact)) needs_all = 1;
    if (!needs_all) {
        plait_linear(x, screen->rough, NULL, NULL, scale, rows, logits);
        parallel_for(rows, screen_row, &(Job){x, screen, sampling, first_token, scale, logits, &needs_all});
    }
    if (needs_all) plait_linear(x, screen->exact, NULL, NULL, scale, rows, logits);
}
