/* Layers that carry state from row to row: short convolutions, the gated delta rule and Mamba-2.
 *
 * Both kernels take a sequence's rows one at a time, in prefill as in decoding. The chunked form of
 * the delta rule would save little on a CPU, and its bits would depend on where a prompt is cut. */
#pragma once
#include "rowwise.h"

INLINE float *state_at(const struct state_rows *s, count state) { return s->states + state * s->state_stride; }

enum { CONVOLVED_CHANNELS = 256 }; /* of one task */

static void convolve_channels(const struct convolution *job, struct sequence sequence, count first) {
    const count n = MIN(CONVOLVED_CHANNELS, job->channels - first), past = job->taps - 1;
    float before[MOST_TAPS][CONVOLVED_CHANNELS];
    const float *inputs[MOST_TAPS]; /* the oldest first */
    for (count tap = 0; tap < past; tap++) {
        if (sequence.source < 0) memset(before[tap], 0, sizeof before[tap]);
        else memcpy(before[tap], state_at(&job->state, sequence.source) + tap * job->channels + first, n * sizeof(float));
        inputs[tap] = before[tap];
    }
    for (count row = sequence.first; row < sequence.end; row++) {
        inputs[past] = job->x + row * job->x_stride + first;
        if (row + 4 < sequence.end) prefetch_bytes((const char *)(inputs[past] + 4 * job->x_stride), n * sizeof(float));
        for (count c = 0; c < n; c += LANES) {
            floats sum = job->bias ? load_some(job->bias + first + c, n - c) : splat(0);
            for (count tap = 0; tap <= past; tap++)
                sum = fused(load_some(job->weight + tap * job->channels + first + c, n - c), load_some(inputs[tap] + c, n - c), sum);
            store_some(job->out + row * job->channels + first + c, job->has_silu ? silu_of(sum) : sum, n - c);
        }
        for (count tap = 0; tap < past; tap++) inputs[tap] = inputs[tap + 1];
        for (count tap = 0, target = job->state.targets[row]; target >= 0 && tap < past; tap++)
            memcpy(state_at(&job->state, target) + tap * job->channels + first, inputs[tap], n * sizeof(float));
    }
}

static void convolution_task(const void *context, count task) {
    const struct convolution *job = context;
    const count sequences = job->state.sequence_count;
    convolve_channels(job, job->state.sequences[task % sequences], task / sequences * CONVOLVED_CHANNELS);
}

static int convolve(const struct convolution *job, int threads) {
    const count blocks = (job->channels + CONVOLVED_CHANNELS - 1) / CONVOLVED_CHANNELS;
    parallel_for(convolution_task, job, blocks * job->state.sequence_count, threads);
    return 0;
}

/* The columns of a head's state do not interact. So a STRIP of them stays in the first-level cache
 * while up to STEPS rows pass over it. */
enum { STRIP_VECTORS = LANES == 16 ? 2 : 4, STRIP = STRIP_VECTORS * LANES, STEPS = 64 };
typedef floats strip_row[STRIP_VECTORS];

/* One row of one head. The scales normalize its query and key. */
struct step {
    const float *q, *k, *v;
    float *out;
    float q_scale, k_scale, decay, beta;
};

static struct step step_of(const struct recurrence *job, count row, count head) {
    const count key_head = head / (job->heads / job->key_heads), gate = row * job->gate_stride + head;
    struct step s = {
        head_at(job->q, row, key_head), head_at(job->k, row, key_head), head_at(job->v, row, head),
        job->out + (row * job->heads + head) * job->value_dim,
        job->scale, 1, expf(job->log_decay[gate]), job->beta[gate],
    };
    if (job->normalizes) {
        s.q_scale /= sqrtf(sum_of_squares(s.q, job->key_dim) + 1e-6f);
        s.k_scale /= sqrtf(sum_of_squares(s.k, job->key_dim) + 1e-6f);
    }
    return s;
}

#define EACH_VECTOR UNROLL for (int v = 0; v < STRIP_VECTORS; v++)

/* Runs `n` steps on the strip that starts at `column`. One pass over the state updates it, reads
 * the output, and recalls what it holds for the next key. */
INLINE void advance_strip(const struct recurrence *job, strip_row *state, count column, const struct step *steps, count n,
                          const int delta_rule) {
    const count key_dim = job->key_dim, left = job->value_dim - column;
    floats recalled[STRIP_VECTORS] = {0}, update[STRIP_VECTORS], out[STRIP_VECTORS];
    for (count i = 0; delta_rule && i < key_dim; i++) EACH_VECTOR recalled[v] = fused(splat(steps->k[i]), state[i][v], recalled[v]);
    for (count t = 0; t < n; t++) {
        const struct step s = steps[t];
        const float *next_k = steps[MIN(t + 1, n - 1)].k;
        EACH_VECTOR {
            const floats value = load_some(s.v + column + v * LANES, left - v * LANES);
            update[v] = (value - recalled[v] * (s.decay * s.k_scale)) * (s.beta * s.k_scale);
            recalled[v] = out[v] = splat(0);
        }
        for (count i = 0; i < key_dim; i++) {
            const floats k = splat(s.k[i]), q = splat(s.q[i]), next = splat(next_k[i]);
            EACH_VECTOR {
                const floats x = state[i][v] = fused(k, update[v], state[i][v] * s.decay);
                out[v] = fused(q, x, out[v]);
                if (delta_rule) recalled[v] = fused(next, x, recalled[v]);
            }
        }
        EACH_VECTOR store_some(s.out + column + v * LANES, out[v] * s.q_scale, left - v * LANES);
    }
}

/* Copies a head's state between the pool, [key_dim][value_dim], and strips. */
INLINE void copy_state(const struct recurrence *job, strip_row *strips, count state, count head, const int to_pool) {
    const count key_dim = job->key_dim, value_dim = job->value_dim;
    float *stored = state_at(&job->state, state) + head * key_dim * value_dim;
    for (count i = 0; i < key_dim; i++, stored += value_dim)
        for (count column = 0; column < value_dim; column += STRIP) EACH_VECTOR {
            floats *own = &strips[column / STRIP * key_dim + i][v];
            const count at = column + v * LANES;
            if (to_pool) store_some(stored + at, *own, value_dim - at);
            else *own = load_some(stored + at, value_dim - at);
        }
}

#undef EACH_VECTOR

static void recur_head(const struct recurrence *job, struct sequence sequence, count head, strip_row *strips, size_t bytes) {
    if (sequence.source < 0) memset(strips, 0, bytes);
    else copy_state(job, strips, sequence.source, head, 0);
    for (count row = sequence.first; row < sequence.end;) {
        struct step steps[STEPS];
        count n = 0, target = -1;
        for (; n < STEPS && row < sequence.end && target < 0; target = job->state.targets[row++]) steps[n++] = step_of(job, row, head);
        for (count column = 0; column < job->value_dim; column += STRIP) {
            strip_row *strip = strips + column / STRIP * job->key_dim;
            if (job->delta_rule) advance_strip(job, strip, column, steps, n, 1);
            else advance_strip(job, strip, column, steps, n, 0);
        }
        if (target >= 0) copy_state(job, strips, target, head, 1);
    }
}

struct recurrence_team {
    const struct recurrence *job;
    _Atomic count next_task;
    _Atomic int failed;
};

static void recurrence_thread(void *context, struct thread thread) {
    struct recurrence_team *team = context;
    const struct recurrence *job = team->job;
    const size_t bytes = job->key_dim * ROUND_UP(job->value_dim, STRIP) * sizeof(float);
    strip_row *strips = allocate(bytes);
    if (!strips) team->failed = 1;
    for (count task; strips && (task = team->next_task++) < job->state.sequence_count * job->heads;)
        recur_head(job, job->state.sequences[task / job->heads], task % job->heads, strips, bytes);
    free(strips);
}

static int recur(const struct recurrence *job, int threads) {
    struct recurrence_team team = {job, 0, 0};
    parallel(recurrence_thread, &team, threads);
    return -team.failed;
}
