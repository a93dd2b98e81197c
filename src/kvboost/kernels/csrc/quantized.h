/* Matrix multiplication with weights that stay quantized in memory.
 *
 * Activations are rounded to int8. A sub-block's integer sum is exact, and the sub-blocks are scaled
 * and added in order, so here too a row's bits never depend on the other rows.
 *
 * A few rows read the packed weights directly. Many rows share the cost of unpacking them. */
#pragma once
#include "unpack.h"

enum {
#if defined(VNNI) || REGISTERS == 32
    INT8_ROWS = 6, /* of a tile over unpacked weights */
#else
    INT8_ROWS = 4,
#endif
    DIRECT_ROWS = 8,   /* the most that read packed weights, in tiles of up to 4 */
    INT8_BAND = 240,   /* rows of a task; a multiple of each kernel's tile height */
    INT8_AHEAD = 8192, /* bytes */
};

/* One GROUP of columns, for one band of rows. */
struct int8_product {
    const struct quant_format *format;
    const char *weights;
    const struct int8_row *x; /* [chunks][x_stride], padded with rows of zeros to whole tiles */
    count depth, rows, x_stride;
    float (*sums)[GROUP]; /* holds the bias */
};

/* One sub-block of some columns. */
struct sub_block {
    const char *block;
    count word; /* its first in the block */
    size_t k;   /* its first input in the chunk */
    count size; /* in inputs */
    const float *scale, *offset;
    const char *ahead; /* what to prefetch meanwhile, `ahead_step` bytes for each word */
    count ahead_step;
};

INLINE const struct total *total_at(const struct int8_row *x, struct sub_block b) {
    return b.size == 32 ? &x->of_32[b.k / 32] : &x->of_16[b.k / 16];
}

/* Scales the integer sums of one row and LANES columns, and adds them to `to`. */
INLINE void add_scaled(ints sum, const struct int8_row *x, struct sub_block b, int column, const int has_offset, float *to) {
    const floats scale = load(b.scale + column) * x->scale[b.k / 32];
    floats total = fused(__builtin_convertvector(sum, floats), scale, load(to + column));
    if (has_offset) total = fused(load(b.offset + column), splat(total_at(x, b)->scaled), total);
    store(to + column, total);
}

#define EACH_ROW UNROLL for (int r = 0; r < rows; r++)
#define EACH_VECTOR UNROLL for (int v = 0; v < vectors; v++)

INLINE void add_words(const struct quant_format *f, struct sub_block b, struct masks masks, count word, const struct int8_row *x,
                      ints sum[][GROUP / LANES], const enum source source, const int rows, const int vectors) {
    const struct reader reader = reader_of(f, b.block, b.word + word, source);
    words w[GROUP / LANES];
    if (rows > 1) EACH_VECTOR w[v] = read_weights(f, reader, masks, v * LANES, source);
    EACH_ROW {
        const words a = splat_word(x[r].quants + b.k + 4 * word);
        EACH_VECTOR {
            if (rows == 1) w[v] = read_weights(f, reader, masks, v * LANES, source);
            sum[r][v] = dot(sum[r][v], w[v], a, is_narrow(source));
            KEEP(sum[r][v]);
        }
    }
}

/* Adds one sub-block's products to `sums`, for `rows` rows and `vectors` times LANES columns. */
INLINE void int8_tile(const struct quant_format *f, struct sub_block b, struct masks masks, const struct int8_row *x, float *sums,
                      const enum source source, const int has_offset, const int rows, const int vectors) {
    const int narrow = is_narrow(source);
    ints sum[INT8_ROWS][GROUP / LANES];
    EACH_ROW EACH_VECTOR sum[r][v] = dot_start(total_at(x + r, b), narrow, f->bits);
    if (source >= UNPACKED_NARROW) {
        UNROLL for (count word = 0; word < b.size / 4; word++) add_words(f, b, masks, word, x, sum, source, rows, vectors);
    } else {
        /* Prefetches in a burst would stall the arithmetic, so each step has its share. */
        const int most_ahead = vectors * LANES * (source == BYTES ? 5 : source == TWO_PLANES ? 4 : 3);
#pragma GCC unroll 1
        for (count word = 0; word < b.size / 4; word++, b.ahead += b.ahead_step) {
            UNROLL for (int at = 0; at < most_ahead; at += 64) __builtin_prefetch(b.ahead + at, 0, 2);
            add_words(f, b, masks, word, x, sum, source, rows, vectors);
        }
    }
    IN_ORDER(); /* there are no registers for operands that are loaded early */
    if (has_offset) {
        EACH_ROW EACH_VECTOR add_scaled(dot_end(sum[r][v], narrow), x + r, b, v * LANES, 1, sums + r * GROUP);
    } else {
        EACH_ROW EACH_VECTOR add_scaled(dot_end(sum[r][v], narrow), x + r, b, v * LANES, 0, sums + r * GROUP);
    }
    IN_ORDER();
}

#undef EACH_ROW
#undef EACH_VECTOR

INLINE void packed_tiles(const struct quant_format *f, struct sub_block b, const struct int8_row *x, float *sums,
                         const enum source source, const int rows) {
    const int fit = REGISTERS / 2 / rows, vectors = MIN(GROUP / LANES, fit >= 8 ? 8 : fit >= 4 ? 4 : 2), width = vectors * LANES;
    const struct masks masks = masks_of(f);
    b.ahead_step /= GROUP / width;
#pragma GCC unroll 1
    for (int column = 0; column < GROUP; column += width) {
        int8_tile(f, b, masks, x, sums + column, source, f->min || f->zero, rows, vectors);
        b.block += 4 * width, b.scale += width, b.offset += width, b.ahead += b.ahead_step * (b.size / 4);
    }
}

INLINE void packed_rows(const struct quant_format *f, struct sub_block b, const struct int8_row *x, float *sums,
                        const enum source source, count rows) {
    switch (rows) {
    case 1: packed_tiles(f, b, x, sums, source, 1); break;
    case 2: packed_tiles(f, b, x, sums, source, 2); break;
    case 3: packed_tiles(f, b, x, sums, source, 3); break;
    default: packed_tiles(f, b, x, sums, source, 4);
    }
}

static void multiply_packed(const struct int8_product *p) {
    const struct quant_format *f = p->format;
    const enum source source = source_of(f);
    const count sub_blocks = f->block / f->sub_block, share = f->block_bytes / sub_blocks;
    struct scales of_block, of_sub_block;
    const struct scales *scales = f->sub_scales ? &of_sub_block : &of_block;
    struct sub_block b = {p->weights, .size = f->sub_block, .scale = scales->scale, .offset = scales->offset};
    b.ahead_step = f->block_bytes / (f->block / 4);
    for (size_t k = 0; k < (size_t)p->depth; b.block += f->block_bytes) {
        read_block_scales(f, b.block, &of_block);
        for (count sub_block = 0; sub_block < sub_blocks; sub_block++, k += b.size) {
            const struct int8_row *x = p->x + k / CHUNK * p->x_stride;
            b.ahead = b.block + INT8_AHEAD + sub_block * share;
            if (f->sub_scales) read_sub_scales(f, b.block, sub_block, &of_block, &of_sub_block);
            b.word = sub_block * b.size / 4, b.k = k % CHUNK;
            for (count row = 0; row < p->rows; row += 4)
                switch (source) {
                case ONE_PLANE: packed_rows(f, b, x + row, p->sums[row], ONE_PLANE, p->rows - row); break;
                case TWO_PLANES: packed_rows(f, b, x + row, p->sums[row], TWO_PLANES, p->rows - row); break;
                case CODEBOOK: packed_rows(f, b, x + row, p->sums[row], CODEBOOK, p->rows - row); break;
                default: packed_rows(f, b, x + row, p->sums[row], BYTES, p->rows - row);
                }
        }
    }
}

INLINE void unpacked_tiles(const struct quant_format *f, const struct unpacked *w, count depth, const struct int8_row *x, float *sums,
                           const enum source source, const count size, const int has_offset) {
    const int vectors = REGISTERS == 32 ? 4 : 2;
#pragma GCC unroll 1
    for (int column = 0; column < GROUP; column += vectors * LANES) {
        const struct scales *scales = w->scales;
        for (size_t k = 0; k < (size_t)depth; k += size, scales++) {
            const struct sub_block b = {w->weights[k / 4][column], 0, k, size, scales->scale + column, scales->offset + column};
            int8_tile(f, b, (struct masks){0}, x, sums + column, source, has_offset, INT8_ROWS, vectors);
        }
    }
}

INLINE void multiply_chunk_as(const struct quant_format *f, const struct unpacked *w, count depth, const struct int8_row *x,
                              float *sums, const enum source source) {
    if (f->min || f->zero) {
        if (f->sub_block == 32) unpacked_tiles(f, w, depth, x, sums, source, 32, 1);
        else unpacked_tiles(f, w, depth, x, sums, source, 16, 1);
    } else {
        if (f->sub_block == 32) unpacked_tiles(f, w, depth, x, sums, source, 32, 0);
        else unpacked_tiles(f, w, depth, x, sums, source, 16, 0);
    }
}

/* Multiplies one tile of rows by `depth` unpacked inputs. */
typedef void chunk_product(const struct quant_format *, const struct unpacked *, count depth, const struct int8_row *, float *sums);

/* A `chunk_product` for INT8_ROWS rows. */
static __attribute__((noinline)) void multiply_chunk(const struct quant_format *f, const struct unpacked *w, count depth,
                                                     const struct int8_row *x, float *sums) {
    if (is_narrow(source_of(f))) multiply_chunk_as(f, w, depth, x, sums, UNPACKED_NARROW);
    else multiply_chunk_as(f, w, depth, x, sums, UNPACKED_WIDE);
}

static void multiply_unpacked(const struct int8_product *p, chunk_product *multiply_tile, count tile_rows) {
    const struct quant_format *f = p->format;
    const count tiles = (p->rows + tile_rows - 1) / tile_rows, share = CHUNK / f->block * f->block_bytes / tiles;
    const char *chunk = p->weights;
    struct unpacked w;
    for (count k = 0; k < p->depth; k += CHUNK) {
        const struct int8_row *x = p->x + k / CHUNK * p->x_stride;
        const count depth = MIN(CHUNK, p->depth - k);
        unpack(f, chunk, depth, &w);
        chunk += depth / f->block * f->block_bytes;
        for (count tile = 0; tile < tiles; tile++) {
            prefetch_bytes(chunk + tile * share, share); /* its share of the next chunk */
            multiply_tile(f, &w, depth, x + tile * tile_rows, p->sums[tile * tile_rows]);
        }
    }
}

static void multiply_quantized(const struct int8_product *p) {
    if (p->rows <= DIRECT_ROWS) multiply_packed(p);
    else multiply_unpacked(p, multiply_chunk, INT8_ROWS);
}
