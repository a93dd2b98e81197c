/* A linear layer over packed weights, for any number of rows. */
#pragma once
#include <omp.h>

#include "product.h"

/* A task is one GROUP of columns for one BAND of rows. So much of the group's depth stays in the
 * second-level cache while the band passes over it. */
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
    operand *operands = NULL;
    if (w->format == BF16) {
        /* The odd multiple of 32 keeps a tile's rows out of each other's cache sets. */
        own.x_stride = ROUND_UP(w->depth, 64) + 32;
        own.x = (const void *)(operands = allocate(job->rows * own.x_stride * sizeof(operand)));
        if (!operands) return -1;
    }

#pragma omp parallel num_threads(threads)
    {
        if (operands) {
#pragma omp for schedule(static)
            for (count row = 0; row < job->rows; row++)
                for (count k = 0; k < w->depth; k += LANES)
                    store_operand(operands + row * own.x_stride + k,
                                  load_some(job->x + row * job->x_stride + k, w->depth - k));
        }
        /* Cores are seldom equally fast, so a thread that ends its own share helps with the others. */
        for (int i = 0; i < threads; i++) {
            struct share *share = &shares[(omp_get_thread_num() + i) % threads];
            for (count task; share->next < share->end && (task = share->next++) < share->end;) {
                const count band = task / groups, first = job->rows * band / bands;
                linear_task(&own, task % groups * GROUP, first, job->rows * (band + 1) / bands - first);
            }
        }
    }
    free(operands);
    return 0;
}
