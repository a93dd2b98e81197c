/* Matrix multiplication with weights that stay quantized in memory.
 *
 * Activations are rounded to int8. A sub-block's integer sum is exact, and the sub-blocks are scaled
 * and added in order, so here too a row's bits never depend on the other rows.
 *
 * A few rows read the packed weights directly. Many rows share the cost of unpacking them. */
#pragma once
#include "unpack.h"

enum {
    INT8_ROWS = REGISTERS == 32 ? 6 : 4, /* of a tile over unpacked weights */
    DIRECT_ROWS = 4,                     /* the most that read packed weights at once */
    INT8_BAND = 240,                     /* rows of a task; whole tiles of every kind */
    INT8_AHEAD = 4096,                   /* bytes */
};

/* One GROUP of columns, for one band of rows. */
struct int8_product {
    const struct quant_format *format;
    const char *weights;
    const struct int8_row *x; /* [chunks][x_stride], padded with rows of zeros to whole tiles */
    count depth, rows, x_stride;
    float (*sums)[GROUP]; /* holds the bias */
};

/* One sub-block of a GROUP of columns. */
struct sub_block {
    const struct quant_format *format;
    const char *block;
    count word;  /* its first in the block */
    count k;     /* its first input in the chunk */
    count size;  /* in inputs */
    const struct scales *scales;
    int has_offset;
};

INLINE const struct total *total_at(const struct int8_row *x, struct sub_block b) {
    return b.size == 32 ? &x->of_32[(size_t)b.k / 32] : &x->of_16[(size_t)b.k / 16];
}

/* Scales a sub-block's integer sums for one row and LANES columns, and adds them to `to`. */
INLINE void add_scaled(ints sum, const struct int8_row *x, struct sub_block b, int column, const int has_offset, float *to) {
    const floats scale = load(b.scales->scale + column) * x->scale[(size_t)b.k / 32];
    floats total = fused(__builtin_convertvector(sum, floats), scale, load(to + column));
    if (has_offset) total = fused(load(b.scales->offset + column), splat(total_at(x, b)->scaled), total);
    store(to + column, total);
}

INLINE void int8_tile(struct sub_block b, const struct int8_row *restrict x, float (*restrict sums)[GROUP],
                      const enum source source, const int rows, const int vectors, const int column) {
    const int narrow = is_narrow(source);
    const struct masks masks = masks_of(b.format);
    ints sum[INT8_ROWS][GROUP / LANES];
#define EACH_ROW UNROLL for (int r = 0; r < rows; r++)
#define EACH_VECTOR UNROLL for (int v = 0; v < vectors; v++)
#define COLUMN (column + v * LANES)
#define STEP {                                                                             \
        const struct reader reader = reader_of(b.format, b.block, b.word + word, source);  \
        words w[GROUP / LANES];                                                            \
        if (rows > 1) EACH_VECTOR w[v] = read_weights(b.format, reader, masks, COLUMN, source); \
        EACH_ROW {                                                                         \
            const words a = splat_word(x[r].quants + b.k + 4 * word);                      \
            EACH_VECTOR {                                                                  \
                if (rows == 1) w[v] = read_weights(b.format, reader, masks, COLUMN, source); \
                sum[r][v] = dot(sum[r][v], w[v], a, narrow);                               \
                KEEP(sum[r][v]);                                                           \
            }                                                                              \
        }                                                                                  \
    }
    EACH_ROW EACH_VECTOR sum[r][v] = dot_start(total_at(x + r, b), narrow, b.format->bits);
    if (source >= UNPACKED_NARROW) {
        UNROLL for (count word = 0; word < b.size / 4; word++) STEP
    } else {
        _Pragma("GCC unroll 1") for (count word = 0; word < b.size / 4; word++) STEP
    }
    if (b.has_offset) {
        EACH_ROW EACH_VECTOR add_scaled(dot_end(sum[r][v], narrow), x + r, b, COLUMN, 1, sums[r]);
    } else {
        EACH_ROW EACH_VECTOR add_scaled(dot_end(sum[r][v], narrow), x + r, b, COLUMN, 0, sums[r]);
    }
#undef EACH_ROW
#undef EACH_VECTOR
#undef COLUMN
#undef STEP
}

INLINE void prefetch_bytes(const char *from, count size) {
    for (count at = 0; at < size; at += 64) __builtin_prefetch(from + at, 0, 2);
}

INLINE void multiply_packed_as(const struct int8_product *p, count row, const enum source source, const int rows) {
    const struct quant_format *f = p->format;
    const int fit = REGISTERS / 2 / rows, vectors = MIN(GROUP / LANES, fit >= 8 ? 8 : fit >= 4 ? 4 : 2);
    const count sub_blocks = f->block / f->sub_block, share = f->block_bytes / sub_blocks;
    struct scales of_block, of_sub_block;
    struct sub_block b = {f, p->weights, .size = f->sub_block, .has_offset = f->min || f->zero};
    b.scales = f->sub_scales ? &of_sub_block : &of_block;
    for (size_t k = 0; k < (size_t)p->depth; b.block += f->block_bytes) {
        read_block_scales(f, b.block, &of_block);
        for (count sub_block = 0; sub_block < sub_blocks; sub_block++, k += b.size) {
            const struct int8_row *x = p->x + k / CHUNK * p->x_stride + row;
            prefetch_bytes(b.block + MAX(INT8_AHEAD, f->block_bytes) + sub_block * share, share);
            if (f->sub_scales) read_sub_scales(f, b.block, sub_block, &of_block, &of_sub_block);
            b.word = sub_block * b.size / 4, b.k = k % CHUNK;
            _Pragma("GCC unroll 1") for (int column = 0; column < GROUP; column += vectors * LANES)
                int8_tile(b, x, p->sums + row, source, rows, vectors, column);
        }
    }
}

INLINE void multiply_packed_rows(const struct int8_product *p, const enum source source) {
    for (count row = 0; row < p->rows; row += DIRECT_ROWS)
        switch (p->rows - row) {
        case 1: multiply_packed_as(p, row, source, 1); break;
        case 2: multiply_packed_as(p, row, source, 2); break;
        case 3: multiply_packed_as(p, row, source, 3); break;
        default: multiply_packed_as(p, row, source, DIRECT_ROWS);
        }
}

static void multiply_packed(const struct int8_product *p) {
    switch (source_of(p->format)) {
    case ONE_PLANE: multiply_packed_rows(p, ONE_PLANE); break;
    case TWO_PLANES: multiply_packed_rows(p, TWO_PLANES); break;
    case CODEBOOK: multiply_packed_rows(p, CODEBOOK); break;
    default: multiply_packed_rows(p, BYTES);
    }
}

/* Multiplies INT8_ROWS rows by `depth` unpacked inputs, and prefetches `ahead` meanwhile. */
INLINE void multiply_chunk_as(const struct quant_format *f, const struct unpacked *w, count depth, const struct int8_row *x,
                              float (*sums)[GROUP], const char *ahead, count ahead_step, const enum source source, const count size) {
    const int vectors = REGISTERS == 32 ? 4 : 2;
    struct sub_block b = {f, w->weights[0][0], .size = size, .scales = w->scales, .has_offset = f->min || f->zero};
    for (; b.k < depth; b.k += size, b.word += size / 4, b.scales++, ahead += ahead_step) {
        prefetch_bytes(ahead, ahead_step);
        _Pragma("GCC unroll 1") for (int column = 0; column < GROUP; column += vectors * LANES)
            int8_tile(b, x, sums, source, INT8_ROWS, vectors, column);
    }
}

static void multiply_chunk(const struct quant_format *f, const struct unpacked *w, count depth, const struct int8_row *x,
                           float (*sums)[GROUP], const char *ahead, count ahead_step) {
    if (is_narrow(source_of(f))) {
        if (f->sub_block == 32) multiply_chunk_as(f, w, depth, x, sums, ahead, ahead_step, UNPACKED_NARROW, 32);
        else multiply_chunk_as(f, w, depth, x, sums, ahead, ahead_step, UNPACKED_NARROW, 16);
    } else {
        if (f->sub_block == 32) multiply_chunk_as(f, w, depth, x, sums, ahead, ahead_step, UNPACKED_WIDE, 32);
        else multiply_chunk_as(f, w, depth, x, sums, ahead, ahead_step, UNPACKED_WIDE, 16);
    }
}

static void multiply_unpacked(const struct int8_product *p) {
    const struct quant_format *f = p->format;
    const count chunk_bytes = CHUNK / f->block * f->block_bytes, tiles = (p->rows + INT8_ROWS - 1) / INT8_ROWS;
    /* The first tiles share the prefetching of the next chunk, so that memory never idles. */
    const count steps = CHUNK / f->sub_block, ahead_step = ROUND_UP(chunk_bytes / (tiles * steps) + 1, 64);
    struct unpacked w;
    for (count k = 0; k < p->depth; k += CHUNK) {
        const char *chunk = p->weights + k / CHUNK * chunk_bytes;
        const struct int8_row *x = p->x + k / CHUNK * p->x_stride;
        const count depth = MIN(CHUNK, p->depth - k);
        unpack(f, chunk, depth, &w);
        for (count row = 0, fetched = 0; row < p->rows; row += INT8_ROWS, fetched += steps * ahead_step)
            multiply_chunk(f, &w, depth, x + row, p->sums + row, chunk + depth / f->block * f->block_bytes + fetched,
                           fetched < chunk_bytes ? ahead_step : 0);
    }
}

static void multiply_quantized(const struct int8_product *p) {
    if (p->rows <= DIRECT_ROWS) multiply_packed(p);
    else multiply_unpacked(p);
}
