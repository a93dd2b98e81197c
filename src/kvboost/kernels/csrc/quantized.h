/* Matrix multiplication with weights that stay quantized in memory.
 *
 * Each block of a row's activations is scaled to 16-bit integers. A block's sum is then exact, and
 * the blocks are added in order, so here too a row's bits never depend on the other rows. */
#pragma once
#include "vector.h"

enum { QUANTIZED_ROWS = REGISTERS / 4, QUANTIZED_AHEAD = 4096 };

struct scaled {
    float scale;
    int32_t sum;
};

/* The rows of one tile, against one GROUP of columns. */
struct quantized_product {
    const struct matrix *w;
    const char *group;
    const int16_t *a;             /* [rows][depth], the rows `a_stride` apart */
    const struct scaled *a_blocks; /* [rows][depth / block] */
    count a_stride;
    float *out; /* holds the bias */
};

INLINE int is_quantized(count format) { return format >= Q8; }
INLINE count quant_bits(count format) { return format == Q8 ? 8 : 4; }
INLINE count header_bytes(count format) { return GROUP * sizeof(uint16_t) * (format == Q4_ZEROS ? 2 : 1); }
INLINE count quantized_block_bytes(const struct matrix *w) {
    return header_bytes(w->format) + GROUP * w->block * quant_bits(w->format) / 8;
}

static struct scaled to_integers(const float *x, count n, int16_t *to) {
    const float to_integer = 0x1.8p23f; /* rounds, and leaves the result in the low bits */
    floats top = splat(0), poison = splat(0), sum = splat(0);
    for (count k = 0; k < n; k += LANES) {
        top = larger(top, (floats)((words)load(x + k) & 0x7fffffff));
        poison += load(x + k) * 0; /* NaN unless all are finite */
    }
    const float scale = MAX(largest_lane(top)[0], 1e-30f) / 32767 + sum_of_lanes(poison)[0];
    for (count k = 0; k < n; k += LANES) {
        const floats shifted = load(x + k) * (1 / scale) + to_integer;
        const halves low = __builtin_convertvector((words)shifted, halves);
        memcpy(to + k, &low, sizeof low);
        sum += shifted - to_integer;
    }
    return (struct scaled){scale, scale == scale ? (int32_t)sum_of_lanes(sum)[0] : 0};
}

INLINE void quantized_tile(const struct quantized_product *p, const enum format format, const int rows,
                           const int vectors, count block, const int column) {
    const count bits = quant_bits(format), pairs = 16 / bits, depth = p->w->block, blocks = p->w->depth / depth;
    const char *header = p->group + block * quantized_block_bytes(p->w), *quants = header + header_bytes(format);
    ints sum[QUANTIZED_ROWS][GROUP / LANES];
#define EACH_ROW UNROLL for (int r = 0; r < rows; r++)
#define EACH_VECTOR UNROLL for (int v = 0; v < vectors; v++)
#define COLUMN (column + v * LANES)
    EACH_ROW EACH_VECTOR sum[r][v] = (ints){0};
    const int16_t *a = p->a + block * depth;
#pragma GCC unroll 1
    for (const int16_t *end = a + depth; a < end; a += 2 * pairs, quants += 4 * GROUP) {
        EACH_VECTOR if (v * LANES % PANEL == 0) __builtin_prefetch(quants + 4 * COLUMN + QUANTIZED_AHEAD, 0, 2);
        UNROLL for (int pair = 0; pair < pairs; pair++) {
            shorts b[GROUP / LANES];
            EACH_VECTOR b[v] = (shorts)load(quants + 4 * COLUMN) >> (int)(pair * bits) & (uint16_t)((1 << bits) - 1);
            EACH_ROW {
                int32_t both;
                memcpy(&both, a + r * p->a_stride + 2 * pair, sizeof both);
                EACH_VECTOR {
                    sum[r][v] += pair_products((shorts)(both - (ints){0}), b[v]);
                    KEEP(sum[r][v]);
                }
            }
        }
    }
    EACH_VECTOR {
        const floats scale = from_f16(load_halves(header + 2 * COLUMN, LANES));
        const ints zero = format == Q4_ZEROS ? (ints)widen(load_halves(header + 2 * (GROUP + COLUMN), LANES))
                                             : (1 << (bits - 1)) - (ints){0};
        EACH_ROW {
            const struct scaled own = p->a_blocks[r * blocks + block];
            float *out = p->out + r * p->w->columns + COLUMN;
            const floats whole = __builtin_convertvector(sum[r][v] - zero * own.sum, floats);
            store(out, fused(whole, scale * own.scale, load(out)));
        }
    }
#undef EACH_ROW
#undef EACH_VECTOR
#undef COLUMN
}

INLINE void quantized_tiles(struct quantized_product p, const enum format format, const int rows) {
    const int fit = REGISTERS / 2 / rows, vectors = MIN(GROUP / LANES, fit >= 8 && rows == 1 ? 8 : fit >= 4 ? 4 : 2);
    for (count block = 0; block < p.w->depth / p.w->block; block++)
        for (int column = 0; column < GROUP; column += vectors * LANES)
            quantized_tile(&p, format, rows, vectors, block, column);
}

INLINE void multiply_quantized_as(struct quantized_product p, const enum format format, count rows) {
    while (rows) {
        const count n = rows >= QUANTIZED_ROWS ? QUANTIZED_ROWS : MIN(rows, 4);
        if (n == 1) quantized_tiles(p, format, 1);
        else if (n == 2) quantized_tiles(p, format, 2);
        else if (n == 3) quantized_tiles(p, format, 3);
        else if (n == 4) quantized_tiles(p, format, 4);
        else quantized_tiles(p, format, QUANTIZED_ROWS);
        p.a += n * p.a_stride, p.a_blocks += n * (p.w->depth / p.w->block), p.out += n * p.w->columns;
        rows -= n;
    }
}

static void multiply_quantized(const struct quantized_product *p, count rows) {
    if (p->w->format == Q8) multiply_quantized_as(*p, Q8, rows);
    else if (p->w->format == Q4) multiply_quantized_as(*p, Q4, rows);
    else multiply_quantized_as(*p, Q4_ZEROS, rows);
}
