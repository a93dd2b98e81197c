/* Moved KV: copying it to other positions, and correcting it there. */
#pragma once
#include "parallel.h"
#include "vector.h"

static void move_plane(const void *context, count plane) {
    const struct move *job = context;
    const count head_dim = job->head_dim, half = job->half;
    const int holds_keys = plane / job->kv_heads % job->planes == 0;
    const count rotated = holds_keys ? 2 * half : 0;
    for (count token = 0; token < job->tokens; token++) {
        const bf16 *from = job->pool + (plane * job->slots + job->source[token]) * head_dim;
        bf16 *to = job->pool + (plane * job->slots + job->target[token]) * head_dim;
        for (count d = 0; holds_keys && d < half; d += LANES) {
            const count left = half - d;
            floats cos = load_some(job->cos + token * half + d, left);
            floats sin = load_some(job->sin + token * half + d, left);
            floats x = from_bf16(load_halves(from + d, left)), y = from_bf16(load_halves(from + half + d, left));
            store_bf16(to + d, x * cos - y * sin, left);
            store_bf16(to + half + d, y * cos + x * sin, left);
        }
        memcpy(to + rotated, from + rotated, (head_dim - rotated) * sizeof(bf16));
    }
}

static int move(const struct move *job, int threads) {
    parallel_for(move_plane, job, job->layers * job->planes * job->kv_heads, threads);
    return 0;
}

/* Sums KV into, or shifts it by, one float32 vector per group, whose keys have no RoPE rotation. */
INLINE void exchange(const struct grouped *job, count plane, const int into_pool) {
    const count head_dim = job->head_dim, half = job->half;
    const count rotated = plane / job->kv_heads % job->planes == 0 ? half : 0;
    for (count token = 0; token < job->tokens; token++) {
        bf16 *kv = job->pool + (plane * job->slots + job->slot[token]) * head_dim;
        float *own = job->vectors + (plane * job->groups + job->group[token]) * head_dim;
        for (count d = 0; d < rotated; d += LANES) {
            const count left = half - d;
            floats cos = load_some(job->cos + token * half + d, left);
            floats sin = load_some(job->sin + token * half + d, left);
            floats x = from_bf16(load_halves(kv + d, left)), y = from_bf16(load_halves(kv + half + d, left));
            floats a = load_some(own + d, left), b = load_some(own + half + d, left);
            if (into_pool) {
                store_bf16(kv + d, x + (a * cos - b * sin), left);
                store_bf16(kv + half + d, y + (b * cos + a * sin), left);
            } else {
                store_some(own + d, a + (x * cos + y * sin), left);
                store_some(own + half + d, b + (y * cos - x * sin), left);
            }
        }
        for (count d = 2 * rotated; d < head_dim; d += LANES) {
            floats sum = from_bf16(load_halves(kv + d, head_dim - d)) + load_some(own + d, head_dim - d);
            if (into_pool) store_bf16(kv + d, sum, head_dim - d);
            else store_some(own + d, sum, head_dim - d);
        }
    }
}

static void sum_plane(const void *job, count plane) { exchange(job, plane, 0); }
static void shift_plane(const void *job, count plane) { exchange(job, plane, 1); }

static int sum_groups(const struct grouped *job, int threads) {
    parallel_for(sum_plane, job, job->layers * job->planes * job->kv_heads, threads);
    return 0;
}

static int shift_groups(const struct grouped *job, int threads) {
    parallel_for(shift_plane, job, job->layers * job->planes * job->kv_heads, threads);
    return 0;
}
