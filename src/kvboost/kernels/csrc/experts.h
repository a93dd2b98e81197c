/* The experts of a mixture, after routing: each row's gated MLPs, weighted and summed. */
#pragma once
#include "linear.h"
#include "rowwise.h"

/* A choice is one row with one of its experts. Taking this many at once bounds the scratch. */
enum { MOST_CHOICES = 1024 };

static int project_choices(const struct experts *job, count projection, const count *rows_of_expert, const float *x,
                           count x_stride, float *out, count rows, int threads) {
    const struct matrix *w = job->matrices + projection * job->expert_count;
    return linear(&(struct linear){x, out, rows, x_stride, {*w}, w, rows_of_expert, job->expert_count}, threads);
}

struct gating {
    float *gates; /* replaced by the result */
    const float *ups;
    count stride, width, activation;
};

static void gate_choice(const void *context, count i) {
    const struct gating *g = context;
    gate_row(g->gates + i * g->stride, g->activation, g->ups + i * g->stride, g->gates + i * g->stride, g->width);
}

/* Adds `n` choices, sorted by expert, to the output. So each row sums its experts in their order. */
static int add_choices(const struct experts *job, const count *choices, count n, float *scratch, int threads) {
    const count last = job->matrix_count / job->expert_count - 1;
    const struct matrix *down = job->matrices + last * job->expert_count;
    const count hidden = job->matrices->depth, inner = down->depth, stride = job->matrices->columns;
    const int up_is_apart = last == 2;
    float *gates = scratch + n * down->columns, *ups = gates + (up_is_apart ? n * stride : inner);
    count rows_of_expert[job->expert_count];
    memset(rows_of_expert, 0, sizeof rows_of_expert);
    for (count i = 0; i < n; i++) {
        rows_of_expert[job->expert_ids[choices[i]]]++;
        memcpy(scratch + i * hidden, job->x + choices[i] / job->top_k * hidden, hidden * sizeof(float));
    }
    for (count projection = 0; projection < last; projection++)
        if (project_choices(job, projection, rows_of_expert, scratch, hidden, projection ? ups : gates, n, threads)) return -1;
    parallel_for(gate_choice, &(struct gating){gates, ups, stride, inner, job->activation}, n, threads_for(n * stride, threads));
    if (project_choices(job, last, rows_of_expert, gates, stride, scratch, n, threads)) return -1;
    for (count i = 0; i < n; i++) {
        float *restrict out = job->out + choices[i] / job->top_k * hidden;
        const float *y = scratch + i * down->columns, weight = job->weights[choices[i]];
        for (count d = 0; d < hidden; d++) out[d] += y[d] * weight;
    }
    return 0;
}

static int mix_experts(const struct experts *job, int threads) {
    const count total = job->rows * job->top_k;
    if (!job->rows) return 0;
    count *choices = malloc((total + 1) * sizeof(count)), starts[job->expert_count + 1];
    if (!choices) return -1;
    memset(starts, 0, sizeof starts);
    for (count i = 0; i < total; i++) starts[job->expert_ids[i] + 1]++;
    for (count expert = 0; expert < job->expert_count; expert++) starts[expert + 1] += starts[expert];
    for (count i = 0; i < total; i++) choices[starts[job->expert_ids[i]]++] = i;

    memset(job->out, 0, job->rows * job->matrices->depth * sizeof(float));
    int status = 0;
    for (count first = 0; first < total && !status; first += MOST_CHOICES)
        status = add_choices(job, choices + first, MIN(MOST_CHOICES, total - first), job->scratch, threads);
    free(choices);
    return status;
}
