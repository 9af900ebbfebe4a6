// A draft's best few tokens under the sampler's noise, and the logsumexp of all scores, in one pass over a row.
#include <float.h>

#include "noise.h"

typedef struct {
    const float *logits;  // [rows][columns]
    const int32_t *token_ids;
    const Sampling *sampling;
    int64_t columns, count;
    float *scores;    // [rows][count]
    int32_t *tokens;  // [rows][count]
    float *log_sums;
} Job;

INLINE vec gumbel_noise(NoiseKey key, ivec tokens) {
    vec uniform = uniform_of(key, (uvec)tokens);
    uniform = where(uniform < MAX_UNIFORM, uniform, splat(MAX_UNIFORM));
    vec rest = 1 - uniform;  // the quotient below undoes its rounding
    return -vlog(where(rest == 1, uniform, vlog(rest) * uniform / (rest - 1)));
}

// Put a candidate at its rank, if it has one.
static void insert(float score, int32_t token, float *scores, int32_t *tokens, int64_t count) {
    for (int64_t i = count - 1; i >= 0 && (score > scores[i] || (score == scores[i] && token < tokens[i])); i--) {
        if (i + 1 < count) scores[i + 1] = scores[i], tokens[i + 1] = tokens[i];
        scores[i] = score, tokens[i] = token;
    }
}

static void rank_row(const void *context, int64_t row) {
    const Job *job = context;
    const float *logits = job->logits + row * job->columns, temperature = job->sampling->temperature[row];
    int64_t count = job->count;
    float *scores = job->scores + row * count, peak = -FLT_MAX, least = -FLT_MAX;  // finite, so -inf never ranks
    int32_t *tokens = job->tokens + row * count;
    for (int64_t i = 0; i < count; i++) scores[i] = -INFINITY, tokens[i] = job->token_ids[0];
    NoiseKey key = noise_key(job->sampling, row);
    vec mass = {0};
    for (int64_t at = 0, left = job->columns; left > 0; at += LANES, left -= LANES) {
        vec score = load_some(logits + at, left);
        if (temperature > 0) score += temperature * gumbel_noise(key, load_some_ints(job->token_ids + at, left));
        score = where((score == score) & (lane_numbers() < (int32_t)left), score, splat(-INFINITY));
        if (any_lane(score >= least)) {
            for (int i = 0; i < LANES; i++)
                if (score[i] >= least) insert(score[i], job->token_ids[at + i], scores, tokens, count);
            mass *= expf(peak - scores[0]);
            peak = scores[0], least = MAX(scores[count - 1], least);
        }
        mass += vexp(score - peak);
    }
    job->log_sums[row] = peak == INFINITY ? peak : peak + logf(sum_lanes(mass));
}

void plait_candidates(const float *logits, const int32_t *token_ids, const Sampling *sampling, int64_t rows,
                      int64_t columns, int64_t count, float *scores, int32_t *tokens, float *log_sums) {
    parallel_for(rows, rank_row, &(Job){logits, token_ids, sampling, columns, count, scores, tokens, log_sums});
}
