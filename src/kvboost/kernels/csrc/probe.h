/* The processor's own limits, for benchmarks to time: reading memory, and multiplying in registers. */
#pragma once
#include "parallel.h"
#include "vector.h"

enum { STREAMS = 4, AHEAD = 256 };

struct probe_team {
    const struct probe *job;
    float *totals; /* [threads] */
    int size;
};

static void probe_thread(void *context, struct thread thread) {
    struct probe_team *team = context;
    const struct probe job = *team->job;
    const count part = job.size / STREAMS;
    floats sum[ACCUMULATORS], x = splat(job.size);
    UNROLL for (int i = 0; i < ACCUMULATORS; i++) sum[i] = splat(i);
    EACH_OWN(at, part / LANES, thread)
        UNROLL for (int i = 0; i < STREAMS; i++) {
            __builtin_prefetch(job.data + i * part + at * LANES + AHEAD, 0, 2);
            sum[i] += load(job.data + i * part + at * LANES);
        }
    for (count round = 0; round < job.rounds; round++)
#if defined(__AVX512BF16__)
        UNROLL for (int i = 0; i < ACCUMULATORS; i++) sum[i] = _mm512_dpbf16_ps(sum[i], (__m512bh)x, (__m512bh)x);
#else
        UNROLL for (int i = 0; i < ACCUMULATORS; i++) sum[i] = fused(x, x, sum[i]);
#endif
    float total = 0;
    UNROLL for (int i = 0; i < ACCUMULATORS; i++) total += sum_of_lanes(sum[i])[0];
    team->totals[thread.index] = total;
    if (!thread.index) team->size = thread.team_size;
}

static int probe(const struct probe *job, int threads) {
    float totals[threads];
    struct probe_team team = {job, totals};
    parallel(probe_thread, &team, threads);
    job->out[0] = team.size * job->rounds * ACCUMULATORS * 2 * (sizeof(floats) / sizeof(operand));
    job->out[1] = 0;
    for (int i = 0; i < team.size; i++) job->out[1] += totals[i];
    return 0;
}
