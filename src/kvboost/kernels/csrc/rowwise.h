/* Row-wise kernels. PyTorch's own are not batch-invariant: their rounding depends on a tensor's size. */
#pragma once
#include <math.h>

#include "vector.h"

enum { WORTH_THREADS = 1 << 15 }; /* elements */

static int rms_norm(const struct rowwise *job, int threads) {
    const count width = job->width;
#pragma omp parallel for num_threads(threads) if (job->rows * width > WORTH_THREADS)
    for (count row = 0; row < job->rows; row++) {
        const float *x = job->x + row * width;
        floats squares = splat(0);
        for (count d = 0; d < width; d += LANES) {
            floats some = load_some(x + d, width - d);
            squares = fused(some, some, squares);
        }
        const float scale = 1 / sqrtf(sum_of_lanes(squares)[0] / width + job->epsilon);
        for (count d = 0; d < width; d += LANES)
            store_some(job->out + row * width + d,
                       load_some(x + d, width - d) * scale * load_some(job->weight + d, width - d), width - d);
    }
    return 0;
}

INLINE floats silu_of(floats x) { return x / (1 + power_of_two(-larger(splat(-127), x * LOG2_E))); }

static int silu(const struct rowwise *job, int threads) {
    const count size = job->rows * job->width;
#pragma omp parallel for num_threads(threads) if (size > WORTH_THREADS)
    for (count i = 0; i < size; i += LANES)
        store_some(job->out + i, silu_of(load_some(job->x + i, size - i)), size - i);
    return 0;
}
