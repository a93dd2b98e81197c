/* A linear layer over packed weights, for any number of rows. */
#pragma once
#include "product.h"

/* This much of a group's depth stays in the second-level cache while all rows pass over it. */
enum { DEPTH_BLOCK = 1024 };

static void linear_group(const struct linear *job, const void *a, count a_stride, count column) {
    const struct matrix *w = &job->matrix;
    const count panel_bytes = steps(w->format, w->depth) * step_bytes(w->format);
    const count a_size = w->format == BF16 ? sizeof(operand) : sizeof(float);
    const count row_tiles = (job->rows + TILE_ROWS - 1) / TILE_ROWS;
    const char *group = (const char *)w->weight + column / PANEL * panel_bytes;

    for (count k = 0; k < w->depth; k += DEPTH_BLOCK) {
        const count depth = MIN(DEPTH_BLOCK, w->depth - k);
        const count block_bytes = steps(w->format, depth) * step_bytes(w->format);
        const char *block = group + steps(w->format, k) * step_bytes(w->format);
        const char *next = k + depth < w->depth ? block + block_bytes : group + GROUP / PANEL * panel_bytes;

        /* Each tile of rows prefetches its share of the next block, so memory never idles. */
        for (count t = 0; t < row_tiles; t++) {
            const count row = job->rows * t / row_tiles, end = job->rows * (t + 1) / row_tiles;
            const count sharers = MIN(row_tiles, 8);
            float *out = job->out + row * w->columns + column;
            struct product p = {
                .a = (const char *)a + (row * a_stride + k) * a_size, .a_stride = a_stride,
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

static int linear(const struct linear *job, int threads) {
    const struct matrix *w = &job->matrix;
    const int copies = w->format == BF16;
    /* The odd multiple of 32 keeps a tile's rows out of each other's cache sets. */
    const count stride = copies ? ROUND_UP(w->depth, 64) + 32 : job->x_stride;
    operand *operands = copies ? allocate(job->rows * stride * sizeof(operand)) : NULL;
    if (copies && !operands) return -1;

#pragma omp parallel num_threads(threads)
    {
        if (copies) {
#pragma omp for schedule(static)
            for (count row = 0; row < job->rows; row++)
                for (count k = 0; k < w->depth; k += LANES)
                    store_operand(operands + row * stride + k,
                                  load_some(job->x + row * job->x_stride + k, w->depth - k));
        }
#pragma omp for schedule(static) nowait
        for (count column = 0; column < w->columns; column += GROUP)
            linear_group(job, copies ? (const void *)operands : job->x, stride, column);
    }
    free(operands);
    return 0;
}
