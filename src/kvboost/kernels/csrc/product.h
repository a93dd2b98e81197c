/* The one matrix product, used by linear layers and by both halves of attention.
 *
 * Each output is one running float32 sum over the depth, in order. Rows and columns only choose
 * which sums run side by side, so a row's bits never depend on the other rows. */
#pragma once
#include "vector.h"

enum { TILE_ROWS = MIN(6, ACCUMULATORS / 2) };

struct panels {
    const char *data;
    count stride; /* in bytes */
    count depth;
    enum format format;
};

INLINE struct panels from_column(struct panels b, count column) {
    b.data += column / PANEL * b.stride;
    return b;
}

/* out = start + a b, for up to TILE_ROWS rows and one GROUP of columns. */
struct product {
    const void *a; /* rows of `operand` for BF16, of float otherwise */
    struct panels b;
    const float *start; /* NULL for zeros; may be `out` */
    float *out;
    count a_stride, start_stride, out_stride; /* in elements */
    const char *ahead; /* panels to prefetch meanwhile, `ahead_step` bytes further per step */
    count ahead_step;
};

/* One step of the depth reads this many bytes of a panel; for BF16 it covers two elements. */
INLINE count step_bytes(enum format format) { return format == F16 ? 2 * PANEL : 4 * PANEL; }
INLINE count steps(enum format format, count depth) { return format == BF16 ? (depth + 1) / 2 : depth; }

INLINE floats half_of_pairs(floats pairs, int odd) {
    return (floats)(odd ? (words)pairs & 0xffff0000 : (words)pairs << 16);
}

/* Converts BF16 or F16 panels to F32, in `to`. A product with them has the same bits. */
INLINE struct panels widened(struct panels b, count columns, float *to) {
    const count depth = ROUND_UP(b.depth, 2);
    for (count panel = 0; panel < columns / PANEL; panel++)
        for (count step = 0; step < steps(b.format, b.depth); step++)
            UNROLL for (int column = 0; column < PANEL; column += LANES) {
                const char *from = b.data + panel * b.stride + step * step_bytes(b.format);
                float *own = to + panel * depth * PANEL + column;
                if (b.format == F16) {
                    store(own + step * PANEL, from_f16(load_halves(from + 2 * column, LANES)));
                } else {
                    const floats pairs = load(from + 4 * column);
                    for (int odd = 0; odd < 2; odd++) store(own + (2 * step + odd) * PANEL, half_of_pairs(pairs, odd));
                }
            }
    return (struct panels){(const char *)to, depth * step_bytes(F32), b.depth, F32};
}

INLINE void tile(const struct product *p, const enum format format, const int rows, const int vectors,
                 const int column) {
    floats sum[TILE_ROWS][GROUP / LANES], b[GROUP / LANES];
#define EACH_ROW UNROLL for (int r = 0; r < rows; r++)
#define EACH_VECTOR UNROLL for (int v = 0; v < vectors; v++)
#define COLUMN (column + v * LANES)
#define B_AT (p->b.data + COLUMN / PANEL * p->b.stride + (k * PANEL + COLUMN % PANEL) * (step_bytes(format) / PANEL))
    EACH_ROW EACH_VECTOR sum[r][v] = p->start ? load(p->start + r * p->start_stride + COLUMN) : splat(0);

    const count end = steps(format, p->b.depth);
#pragma GCC unroll 2
    for (count k = 0; k < end; k++) {
        if (p->ahead) EACH_VECTOR if (v * LANES % PANEL == 0)
            __builtin_prefetch(p->ahead + COLUMN / PANEL * p->b.stride + k * p->ahead_step, 0, 2);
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
        UNROLL for (int odd = 0; odd < 2; odd++) {
            EACH_VECTOR b[v] = half_of_pairs(load(B_AT), odd);
            EACH_ROW {
                floats a = splat(pairs[r * p->a_stride + odd]);
                EACH_VECTOR sum[r][v] = fused(a, b[v], sum[r][v]);
            }
            IN_ORDER(); /* reloading b is cheaper than spilling a sum */
        }
#endif
    }
    EACH_ROW EACH_VECTOR store(p->out + r * p->out_stride + COLUMN, sum[r][v]);
#undef EACH_ROW
#undef EACH_VECTOR
#undef COLUMN
#undef B_AT
}

/* Fewer rows leave registers for wider tiles. Beside the sums of several rows stand a row of b,
 * an element of a and a mask; a sum that spills to memory stalls every step. */
INLINE void tiles(struct product p, const enum format format, const int rows) {
    const int fit = rows == 1 ? ACCUMULATORS : (REGISTERS - 2) / (rows + 1);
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

static void multiply(const struct product *p, count rows) {
    if (p->b.format == BF16) multiply_as(p, BF16, rows);
    else if (p->b.format == F16) multiply_as(p, F16, rows);
    else multiply_as(p, F32, rows);
}
