// Gumbel-max sampling, and the cutoff of top-k and top-p.
#include "noise.h"

typedef struct {
    const float *logits;  // [rows][count]
    const Sampling *sampling;
    int64_t count;
    float *cutoffs;
    int64_t first_token;
    float *scores;
    int32_t *tokens;
} Job;

static int64_t argmax(const float *logits, int64_t count) {
    vec most = splat(-INFINITY);
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) most = vmax(load(logits + i), most);
    float peak = max_lanes(most);
    for (; i < count; i++) peak = MAX(logits[i], peak);
    for (i = 0; i < count; i++)
        if (logits[i] == peak) return i;
    return 0;
}

void draw_token(const float *logits, int64_t count, const Sampling *sampling, int64_t row, int64_t first_token,
                float cutoff, float *score, int32_t *token) {
    NoiseKey key = noise_key(sampling, row);
    float best = -INFINITY;
    *token = first_token;
    for (int64_t at = 0; at < count; at += LANES) {
        vec uniform = uniform_of(key, (uvec)lane_numbers() + (uint32_t)(first_token + at));
        vec raw = load_some(logits + at, count - at), scaled = raw / sampling->temperature[row];
        ivec hopeless = cannot_beat(uniform, scaled, best);
        if (!any_lane(~hopeless)) continue;
        for (int i = 0; i < MIN(LANES, count - at); i++) {
            if (hopeless[i] || raw[i] < cutoff) continue;
            float noisy = scaled[i] - logf(-log1pf(-MIN(uniform[i], MAX_UNIFORM)));
            if (noisy > best) best = noisy, *token = first_token + at + i;
        }
    }
    *score = best;
}

static void sample_row(const void *context, int64_t row) {
    const Job *job = context;
    const float *logits = job->logits + row * job->count;
    float cutoff = job->cutoffs ? job->cutoffs[row] : -INFINITY;
    if (job->sampling && job->sampling->temperature[row] > 0) {
        draw_token(logits, job->count, job->sampling, row, job->first_token, cutoff, job->scores + row,
                   job->tokens + row);
    } else {
        int64_t best = argmax(logits, job->count);
        job->scores[row] = logits[best] < cutoff ? -INFINITY : logits[best];
        job->tokens[row] = job->first_token + (logits[best] < cutoff ? 0 : best);
    }
}

void plait_sample(const float *logits, const Sampling *sampling, float *cutoffs, int64_t first_token, int64_t rows,
                  int64_t count, float *scores, int32_t *tokens) {
    parallel_for(rows, sample_row, &(Job){logits, sampling, count, cutoffs, first_token, scores, tokens});
}

typedef union { float value; uint32_t bits; } Word;

// Integers in the order of the floats, and back.
INLINE uint32_t key_of(float x) {
    uint32_t bits = (Word){x + 0.0f}.bits;
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

INLINE float value_of(uint32_t key) { return (Word){.bits = key >> 31 ? key & ~(1u << 31) : ~key}.value; }

// The largest logit such that it and those above it weigh `target` or more: a radix selection, 11 bits a pass.
// Without weights, each logit weighs 1.
static float select_logit(const float *logits, const float *weights, int64_t count, double target) {
    uint32_t prefix = 0, known = 0;
    for (int shift = 21; known != ~0u; known |= 2047u << shift, shift = MAX(shift - 11, 0)) {
        double bins[2048] = {0};
        for (int64_t i = 0; i < count; i++) {
            uint32_t key = key_of(logits[i]);
            if ((key & known) == prefix) bins[key >> shift & 2047] += weights ? weights[i] : 1;
        }
        int lowest = 0, bin = 2047;
        while (lowest < 2047 && bins[lowest] == 0) lowest++;
        for (; bin > lowest && !(bins[bin] > 0 && bins[bin] >= target); bin--) target -= bins[bin];
        prefix |= (uint32_t)bin << shift;
    }
    return value_of(prefix);
}

static float find_cutoff(const float *logits, int64_t count, float temperature, int64_t top_k, float top_p) {
    float cutoff = top_k > 0 ? select_logit(logits, NULL, count, MIN(top_k, count)) : -INFINITY;
    if (top_p >= 1) return cutoff;
    float peak = logits[argmax(logits, count)], *weights = scratch(count * sizeof(float));
    double total = 0;
    for (int64_t i = 0; i < count; i += LANES) {
        vec raw = load_some(logits + i, count - i);
        ivec kept = (raw >= cutoff) & (lane_numbers() < (int32_t)(count - i));
        vec weight = where(kept, vexp((raw - peak) / temperature), splat(0));
        store_some(weights + i, weight, count - i);
        for (int lane = 0; lane < LANES; lane++) total += weight[lane];
    }
    cutoff = select_logit(logits, weights, count, top_p * total);
    free(weights);
    return cutoff;
}

static void cut_row(const void *context, int64_t row) {
    const Job *job = context;
    const Sampling *s = job->sampling;
    job->cutoffs[row] = s->temperature[row] == 0 ? -INFINITY
        : find_cutoff(job->logits + row * job->count, job->count, s->temperature[row], s->top_k[row], s->top_p[row]);
}

void plait_cutoff(const float *logits, const Sampling *sampling, int64_t rows, int64_t count, float *cutoffs) {
    parallel_for(rows, cut_row, &(Job){.logits = logits, .sampling = sampling, .count = count, .cutoffs = cutoffs});
}
