/* A linear layer over packed weights, for any number of rows. */
#pragma once
#include <omp.h>

#include "quantized.h"
#include "product.h"

/* A task is one GROUP of columns for one BAND of rows. One block of the group's depth stays in
 * the second-level cache while the band passes over it. */
enum { BAND = 132, DEPTH_BLOCK = 1024 };

/* `job->x` holds operands if the weights are BF16. */
static void linear_task(const struct linear *job, count column, count first, count rows) {
    const struct matrix *w = &job->matrix;
    const count panel_bytes = steps(w->format, w->depth) * step_bytes(w->format);
    const count a_size = w->format == BF16 ? sizeof(operand) : sizeof(float);
    const count row_tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
    const char *group = (const char *)w->weight + column / PANEL * panel_bytes;

    for (count k = 0; k < w->depth; k += DEPTH_BLOCK) {
        const count depth = MIN(DEPTH_BLOCK, w->depth - k);
        const count block_bytes = steps(w->format, depth) * step_bytes(w->format);
        const char *block = group + steps(w->format, k) * step_bytes(w->format);
        const char *next = k + depth < w->depth ? block + block_bytes : group + GROUP / PANEL * panel_bytes;

        /* Each tile of rows prefetches its share of the next block, so memory never idles. */
        for (count t = 0; t < row_tiles; t++) {
            const count row = first + rows * t / row_tiles, end = first + rows * (t + 1) / row_tiles;
            const count sharers = MIN(row_tiles, 8);
            float *out = job->out + row * w->columns + column;
            struct product p = {
                .a = (const char *)job->x + (row * job->x_stride + k) * a_size, .a_stride = job->x_stride,
                .b = {block, panel_bytes, depth, w->format},
                .start = k ? out : w->bias ? w->bias + column : NULL,
                .start_stride = k ? w->columns : 0,
                .out = out, .out_stride = w->columns,
                .ahead = t < sharers ? next + block_bytes * t / sharers : NULL,
                .ahead_step = step_bytes(w->format) / sharers,
            };
            multiply(&p, end - row);
        }
    }
}

/* `job->x` holds 16-bit integers. */
static void quantized_task(const struct linear *job, const struct scaled *scales, count column, count first,
                           count rows) {
    const struct matrix *w = &job->matrix;
    const count blocks = w->depth / w->block;
    const struct quantized_product p = {
        .w = w, .group = (const char *)w->weight + column / GROUP * blocks * quantized_block_bytes(w),
        .a = (const int16_t *)job->x + first * job->x_stride, .a_stride = job->x_stride,
        .a_blocks = scales + first * blocks,
        .out = job->out + first * w->columns + column,
    };
    for (count row = 0; row < rows; row++)
        for (count d = 0; d < GROUP; d += LANES)
            store(p.out + row * w->columns + d, w->bias ? load(w->bias + column + d) : splat(0));
    multiply_quantized(&p, rows);
}

/* A thread's run of tasks. Taken in order, they read memory in order, which prefetching needs. */
struct share {
    _Alignas(64) _Atomic count next;
    count end;
};

static int linear(const struct linear *job, int threads) {
    const struct matrix *w = &job->matrix;
    const count groups = w->columns / GROUP, bands = (job->rows + BAND - 1) / BAND;
    struct share shares[threads];
    for (int i = 0; i < threads; i++) {
        shares[i].next = groups * bands * i / threads;
        shares[i].end = groups * bands * (i + 1) / threads;
    }
    struct linear own = *job;
    const count blocks = is_quantized(w->format) ? w->depth / w->block : 0;
    void *operands = NULL;
    struct scaled *scales = NULL;
    if (w->format == BF16 || blocks) {
        /* The odd multiple of 32 keeps a tile's rows out of each other's cache sets. */
        own.x_stride = ROUND_UP(w->depth, 64) + 32;
        const count bytes = job->rows * own.x_stride * (blocks ? sizeof(int16_t) : sizeof(operand));
        if (!(own.x = operands = allocate(bytes + job->rows * blocks * sizeof *scales))) return -1;
        scales = (struct scaled *)((char *)operands + bytes);
    }

#pragma omp parallel num_threads(threads)
    {
        if (operands) {
#pragma omp for schedule(static)
            for (count row = 0; row < job->rows; row++) {
                const float *x = job->x + row * job->x_stride;
                const count at = row * own.x_stride;
                for (count k = 0; !blocks && k < w->depth; k += LANES)
                    store_operand((operand *)operands + at + k, load_some(x + k, w->depth - k));
                for (count b = 0; b < blocks; b++)
                    scales[row * blocks + b] = to_integers(x + b * w->block, w->block, (int16_t *)operands + at + b * w->block);
            }
        }
        /* Cores are seldom equally fast, so a thread that finishes its share takes tasks from the others. */
        for (int i = 0; i < threads; i++) {
            struct share *share = &shares[(omp_get_thread_num() + i) % threads];
            for (count task; share->next < share->end && (task = share->next++) < share->end;) {
                const count band = task / groups, first = job->rows * band / bands;
                const count column = task % groups * GROUP, rows = job->rows * (band + 1) / bands - first;
                if (blocks) quantized_task(&own, scales, column, first, rows);
                else linear_task(&own, column, first, rows);
            }
        }
    }
    free(operands);
    return 0;
}
