/* The one matrix product, used by linear layers and by both halves of attention.
 *
 * Each output is one running float32 sum over the depth, in order. Rows and columns only choose
 * which sums run side by side, so a row's bits never depend on the other rows. */
#pragma once
#include "vector.h"

enum { TILE_ROWS = MIN(6, ACCUMULATORS / 2) };

/* out = start + a b, for up to TILE_ROWS rows and one GROUP of columns. */
struct product {
    const void *a;      /* rows of `operand` for BF16, of float otherwise */
    const char *b;      /* the group's first panel */
    const float *start; /* NULL for zeros; may be `out` */
    float *out;
    count a_stride, start_stride, out_stride; /* in elements */
    count panel_bytes, depth;
    const char *ahead; /* panels to prefetch meanwhile, `ahead_step` bytes further per step */
    count ahead_step;
};

/* One step of the depth reads this many bytes of a panel; for BF16 it covers two elements. */
INLINE count step_bytes(enum format format) { return format == F16 ? 2 * PANEL : 4 * PANEL; }
INLINE count steps(enum format format, count depth) { return format == BF16 ? (depth + 1) / 2 : depth; }

INLINE void tile(const struct product *p, const enum format format, const int rows, const int vectors,
                 const int column) {
    floats sum[TILE_ROWS][GROUP / LANES], b[GROUP / LANES];
#define EACH_ROW UNROLL for (int r = 0; r < rows; r++)
#define EACH_VECTOR UNROLL for (int v = 0; v < vectors; v++)
#define COLUMN (column + v * LANES)
#define B_AT (p->b + COLUMN / PANEL * p->panel_bytes + (k * PANEL + COLUMN % PANEL) * (step_bytes(format) / PANEL))
    EACH_ROW EACH_VECTOR sum[r][v] = p->start ? load(p->start + r * p->start_stride + COLUMN) : splat(0);

    for (count k = 0, end = steps(format, p->depth); k < end; k++) {
        if (p->ahead) EACH_VECTOR if (v * LANES % PANEL == 0)
            __builtin_prefetch(p->ahead + COLUMN / PANEL * p->panel_bytes + k * p->ahead_step, 0, 2);
        if (format != BF16) {
            EACH_VECTOR b[v] = format == F16 ? from_f16(load_halves(B_AT, LANES)) : load(B_AT);
            EACH_ROW {
                floats a = splat(((const float *)p->a)[r * p->a_stride + k]);
                EACH_VECTOR sum[r][v] = fused(a, b[v], sum[r][v]);
            }
            continue;
        }
        const operand *pairs = (const operand *)p->a + 2 * k;
#if defined(__AVX512BF16__)
        EACH_VECTOR b[v] = load(B_AT);
        EACH_ROW {
            int32_t pair;
            memcpy(&pair, pairs + r * p->a_stride, sizeof pair);
            __m512bh a = (__m512bh)_mm512_set1_epi32(pair);
            EACH_VECTOR sum[r][v] = _mm512_dpbf16_ps(sum[r][v], a, (__m512bh)b[v]);
        }
#else
        UNROLL for (int odd = 1; odd >= 0; odd--) { /* the order of the hardware's dot product */
            EACH_VECTOR b[v] = (floats)(odd ? (words)load(B_AT) & 0xffff0000 : (words)load(B_AT) << 16);
            EACH_ROW {
                floats a = splat(pairs[r * p->a_stride + odd]);
                EACH_VECTOR sum[r][v] = fused(a, b[v], sum[r][v]);
            }
            __asm__ volatile("" ::: "memory"); /* reloading b is cheaper than spilling a sum */
        }
#endif
    }
    EACH_ROW EACH_VECTOR store(p->out + r * p->out_stride + COLUMN, sum[r][v]);
#undef EACH_ROW
#undef EACH_VECTOR
#undef COLUMN
#undef B_AT
}

/* Fewer rows leave registers for wider tiles. */
INLINE void tiles(struct product p, const enum format format, const int rows) {
    const int fit = ACCUMULATORS / rows;
    const int vectors = MIN(GROUP / LANES, fit >= 16 ? 16 : fit >= 8 ? 8 : fit >= 4 ? 4 : 2);
    for (int column = 0; column < GROUP; column += vectors * LANES) tile(&p, format, rows, vectors, column);
}

INLINE void multiply_as(const struct product *p, const enum format format, count rows) {
    switch (rows) {
    case 1: tiles(*p, format, 1); break;
    case 2: tiles(*p, format, 2); break;
    case 3: tiles(*p, format, 3); break;
    case 4: tiles(*p, format, 4); break;
    case 5: tiles(*p, format, 5); break;
    default: tiles(*p, format, TILE_ROWS);
    }
}

static void multiply(const struct product *p, enum format format, count rows) {
    if (format == BF16) multiply_as(p, BF16, rows);
    else if (format == F16) multiply_as(p, F16, rows);
    else multiply_as(p, F32, rows);
}
