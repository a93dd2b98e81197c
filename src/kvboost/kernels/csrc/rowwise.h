/* Row-wise kernels. PyTorch's own are not batch-invariant: their rounding depends on a tensor's size. */
#pragma once
#include <math.h>

#include "parallel.h"
#include "vector.h"

/* Waking the other threads takes longer than a pass over a few elements. */
INLINE int threads_for(count elements, int threads) { return elements > 1 << 15 ? threads : 1; }

INLINE float sum_of_squares(const float *x, count width) {
    floats squares = splat(0);
    for (count d = 0; d < width; d += LANES) {
        floats some = load_some(x + d, width - d);
        squares = fused(some, some, squares);
    }
    return sum_of_lanes(squares)[0];
}

static void normalize_row(const float *x, struct norm norm, float *out, count width) {
    const float scale = 1 / sqrtf(sum_of_squares(x, width) / width + norm.epsilon);
    for (count d = 0; d < width; d += LANES) {
        const floats weight = norm.weight ? load_some(norm.weight + d, width - d) : splat(1);
        store_some(out + d, load_some(x + d, width - d) * scale * weight, width - d);
    }
}

static void rms_norm_row(const void *context, count row) {
    const struct normalization *job = context;
    normalize_row(job->x + row * job->width, job->norm, job->out + row * job->width, job->width);
}

static int rms_norm(const struct normalization *job, int threads) {
    parallel_for(rms_norm_row, job, job->rows, threads_for(job->rows * job->width, threads));
    return 0;
}

INLINE floats one_plus_exp_of_minus(floats x) { return 1 + power_of_two(-larger(splat(-127), x * LOG2_E)); }
INLINE floats sigmoid_of(floats x) { return 1 / one_plus_exp_of_minus(x); }
INLINE floats silu_of(floats x) { return x / one_plus_exp_of_minus(x); }
INLINE float softplus_of(float x) { return x > 20 ? x : log1pf(expf(x)); }

INLINE floats activated(floats x, enum activation_kind kind) {
    switch (kind) {
    case SILU: return silu_of(x);
    case SIGMOID: return sigmoid_of(x);
    case GELU_TANH: return x / one_plus_exp_of_minus(1.59576912f * (x + 0.044715f * x * x * x)); /* the factor is sqrt(8 / pi) */
    default:
        for (int i = 0; i < LANES; i++) x[i] = softplus_of(x[i]);
        return x;
    }
}

/* Sets `out` to the activation of `gate`, times `x`. */
static void gate_row(const float *gate, enum activation_kind kind, const float *x, float *out, count width) {
    for (count d = 0; d < width; d += LANES)
        store_some(out + d, activated(load_some(gate + d, width - d), kind) * load_some(x + d, width - d), width - d);
}

static void activate_share(void *context, struct thread thread) {
    const struct activation job = *(const struct activation *)context;
    EACH_OWN(vector, (job.size + LANES - 1) / LANES, thread) {
        const count i = vector * LANES;
        store_some(job.out + i, activated(load_some(job.x + i, job.size - i), job.kind), job.size - i);
    }
}

static int activate(const struct activation *job, int threads) {
    parallel(activate_share, (void *)job, threads_for(job->size, threads));
    return 0;
}
