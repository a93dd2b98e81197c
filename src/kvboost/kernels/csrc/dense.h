/* A whole decoder layer of the common dense kind, so that no Python runs between its kernels.
 * It gives the same bits as the model's own modules do on those kernels, which is checked at load. */
#pragma once
#include "attention.h"
#include "linear.h"
#include "rowwise.h"

static void rotate_heads(float *heads, count n, count head_dim, const float *cos, const float *sin) {
    const count half = head_dim / 2;
    for (float *x = heads; x < heads + n * head_dim; x += head_dim)
        for (count d = 0; d < half; d += LANES) {
            const count left = half - d;
            floats c = load_some(cos + d, left), s = load_some(sin + d, left);
            floats low = load_some(x + d, left), high = load_some(x + half + d, left);
            store_some(x + d, low * c - high * s, left);
            store_some(x + half + d, high * c + low * s, left);
        }
}

static void add_rows(float *x, const float *update, count update_stride, count rows, count width, int threads) {
#pragma omp parallel for num_threads(threads) if (rows * width > WORTH_THREADS)
    for (count row = 0; row < rows; row++)
        for (count d = 0; d < width; d++) x[row * width + d] += update[row * update_stride + d];
}

static int attention_half(const struct dense *job, int threads) {
    struct attention attention = job->attention;
    const count rows = attention.rows, head_dim = attention.head_dim;
    const count hidden = job->q.depth, stride = job->q.columns + job->k.columns + job->v.columns;
    float *q = job->wide, *k = q + job->q.columns, *v = k + job->k.columns;

    rms_norm(&(struct rowwise){job->x, job->first_norm, job->narrow, rows, hidden, job->epsilon}, threads);
    if (linear(&(struct linear){job->narrow, job->wide, rows, hidden, {job->q, job->k, job->v}}, threads)) return -1;
#pragma omp parallel for num_threads(threads) if (rows * stride > WORTH_THREADS)
    for (count row = 0; row < rows; row++) {
        const float *cos = job->cos + row * head_dim, *sin = job->sin + row * head_dim;
        rotate_heads(q + row * stride, attention.heads, head_dim, cos, sin);
        rotate_heads(k + row * stride, attention.kv_heads, head_dim, cos, sin);
    }
    attention.q = (struct heads){q, stride, head_dim};
    attention.k = (struct heads){k, stride, head_dim};
    attention.v = (struct heads){v, stride, head_dim};
    attention.out = job->narrow;
    if (job->only_kv) {
        for (count row = 0; row < rows; row++) write_row(&attention, row);
        return 0;
    }
    if (attend(&attention, threads)) return -1;
    if (linear(&(struct linear){job->narrow, job->wide, rows, job->o.depth, {job->o}}, threads)) return -1;
    add_rows(job->x, job->wide, job->o.columns, rows, hidden, threads);
    return 0;
}

static int feed_forward_half(const struct dense *job, int threads) {
    const count rows = job->attention.rows, hidden = job->q.depth, stride = 2 * job->gate.columns;

    rms_norm(&(struct rowwise){job->x, job->second_norm, job->narrow, rows, hidden, job->epsilon}, threads);
    if (linear(&(struct linear){job->narrow, job->wide, rows, hidden, {job->gate, job->up}}, threads)) return -1;
#pragma omp parallel for num_threads(threads) if (rows * stride > WORTH_THREADS)
    for (count row = 0; row < rows; row++) {
        float *gate = job->wide + row * stride, *up = gate + stride / 2;
        for (count d = 0; d < stride / 2; d += LANES) store(gate + d, silu_of(load(gate + d)) * load(up + d));
    }
    if (linear(&(struct linear){job->wide, job->narrow, rows, stride, {job->down}}, threads)) return -1;
    add_rows(job->x, job->narrow, job->down.columns, rows, hidden, threads);
    return 0;
}

static int dense(const struct dense *job, int threads) {
    return attention_half(job, threads) || (!job->only_kv && feed_forward_half(job, threads)) ? -1 : 0;
}
