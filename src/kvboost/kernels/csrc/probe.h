/* The processor's own limits, for benchmarks to time: reading memory, and multiplying in registers. */
#pragma once
#include "vector.h"

enum { STREAMS = 4, AHEAD = 256 };

static int probe(const struct probe *job, int threads) {
    const count part = job->size / STREAMS;
    count operations = 0;
    float total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : operations, total)
    {
        floats sum[ACCUMULATORS], x = splat(job->size);
        UNROLL for (int i = 0; i < ACCUMULATORS; i++) sum[i] = splat(i);
#pragma omp for schedule(static) nowait
        for (count at = 0; at < part / LANES; at++)
            UNROLL for (int i = 0; i < STREAMS; i++) {
                __builtin_prefetch(job->data + i * part + at * LANES + AHEAD, 0, 2);
                sum[i] += load(job->data + i * part + at * LANES);
            }
        for (count round = 0; round < job->rounds; round++)
#if defined(__AVX512BF16__)
            UNROLL for (int i = 0; i < ACCUMULATORS; i++) sum[i] = _mm512_dpbf16_ps(sum[i], (__m512bh)x, (__m512bh)x);
#else
            UNROLL for (int i = 0; i < ACCUMULATORS; i++) sum[i] = fused(x, x, sum[i]);
#endif
        UNROLL for (int i = 0; i < ACCUMULATORS; i++) total += sum_of_lanes(sum[i])[0];
        operations += job->rounds * ACCUMULATORS * 2 * (sizeof(floats) / sizeof(operand));
    }
    job->out[0] = operations, job->out[1] = total;
    return 0;
}
