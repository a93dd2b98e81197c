/* Copy KV to other slots, turning the keys to their new positions on the way. */
#pragma once
#include "vector.h"

static int move(const struct move *job, int threads) {
    const count width = job->width, half = job->half;
#pragma omp parallel for num_threads(threads)
    for (count plane = 0; plane < job->layers * 2 * job->kv_heads; plane++) {
        const int holds_keys = plane / job->kv_heads % 2 == 0;
        const count turned = holds_keys ? 2 * half : 0;
        for (count token = 0; token < job->tokens; token++) {
            const bf16 *from = job->pool + (plane * job->slots + job->source[token]) * width;
            bf16 *to = job->pool + (plane * job->slots + job->target[token]) * width;
            for (count d = 0; holds_keys && d < half; d += LANES) {
                const count left = half - d;
                floats cos = load_some(job->cos + token * half + d, left);
                floats sin = load_some(job->sin + token * half + d, left);
                floats x = from_bf16(load_halves(from + d, left)), y = from_bf16(load_halves(from + half + d, left));
                store_bf16(to + d, x * cos - y * sin, left);
                store_bf16(to + half + d, y * cos + x * sin, left);
            }
            memcpy(to + turned, from + turned, (width - turned) * sizeof(bf16));
        }
    }
    return 0;
}
