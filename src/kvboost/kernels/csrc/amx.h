/* Matrix multiplication on Intel's AMX tiles. A tile has up to 16 rows of 64 bytes. */
#pragma once
#include "product.h"
#include "quantized.h"

enum { AMX_ROWS = 16, AMX_DEPTH = 32 /* bfloat16 inputs of one product */ };

/* Tiles 0 to 3 hold sums. Tiles 4 and 5 hold `bytes` of each row's activations, and 6 and 7 the
 * weights that multiply them. The compiler does not see which memory tile instructions touch. */
INLINE void configure_tiles(int bytes) {
    _Alignas(64) struct {
        uint8_t palette, start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {.palette = 1};
    for (int tile = 0; tile < 8; tile++) {
        config.row_bytes[tile] = tile / 2 == 2 ? bytes : 64;
        config.rows[tile] = tile / 2 == 3 ? bytes / 4 : AMX_ROWS;
    }
    __asm__ volatile("" : : "r"(&config) : "memory");
    _tile_loadconfig(&config);
    IN_ORDER();
}

/* Adds x times a GROUP of BF16 columns to `sums`. `x` and `sums` are padded to whole tiles.
 *
 * A tile sums in another order than the vector kernels do, so even a single row comes here. */
static void amx_multiply_bf16(struct panels w, const bf16 *x, count x_stride, count rows, float (*sums)[GROUP]) {
    const count whole = w.depth / AMX_DEPTH * AMX_DEPTH, panel_step = step_bytes(BF16), x_step = x_stride * sizeof *x;
    _Alignas(64) char tail[GROUP / PANEL][AMX_DEPTH / 2 * 4 * PANEL];
    if (whole < w.depth) {
        memset(tail, 0, sizeof tail);
        for (int panel = 0; panel < GROUP / PANEL; panel++)
            memcpy(tail[panel], w.data + panel * w.stride + whole / 2 * panel_step, steps(BF16, w.depth - whole) * panel_step);
    }
    configure_tiles(2 * AMX_DEPTH);
    for (count row = 0; row < rows; row += 2 * AMX_ROWS)
        for (int panel = 0; panel < GROUP / PANEL; panel += 2) {
            const int two = row + AMX_ROWS < rows;
            float *upper = sums[row] + panel * PANEL, *lower = upper + (two ? AMX_ROWS * GROUP : 0);
            _tile_loadd(0, upper, sizeof *sums);
            _tile_loadd(1, upper + PANEL, sizeof *sums);
            _tile_loadd(2, lower, sizeof *sums);
            _tile_loadd(3, lower + PANEL, sizeof *sums);
            for (count k = 0; k < w.depth; k += AMX_DEPTH) {
                const char *left = k < whole ? w.data + panel * w.stride + k / 2 * panel_step : tail[panel];
                const char *right = k < whole ? left + w.stride : tail[panel + 1];
                if (!row) prefetch_bytes(left + 2 * sizeof *tail, sizeof *tail), prefetch_bytes(right + 2 * sizeof *tail, sizeof *tail);
                _tile_loadd(4, x + row * x_stride + k, x_step);
                _tile_loadd(6, left, panel_step);
                _tile_loadd(7, right, panel_step);
                _tile_dpbf16ps(0, 4, 6);
                _tile_dpbf16ps(1, 4, 7);
                if (!two) continue;
                _tile_loadd(5, x + (row + AMX_ROWS) * x_stride + k, x_step);
                _tile_dpbf16ps(2, 5, 6);
                _tile_dpbf16ps(3, 5, 7);
            }
            _tile_stored(0, upper, sizeof *sums);
            _tile_stored(1, upper + PANEL, sizeof *sums);
            if (!two) continue;
            _tile_stored(2, lower, sizeof *sums);
            _tile_stored(3, lower + PANEL, sizeof *sums);
        }
    IN_ORDER();
    _tile_release();
}

/* A `chunk_product` for AMX_ROWS rows. Its integer sums, and so its bits, are those of VNNI. */
static void amx_multiply_chunk(const struct quant_format *f, const struct unpacked *w, count depth, const struct int8_row *x, float *sums) {
    const int narrow = is_narrow(source_of(f)), has_offset = f->min || f->zero;
    const struct scales *scales = w->scales;
    _Alignas(64) int32_t products[AMX_ROWS][GROUP];
    for (size_t k = 0; k < (size_t)depth; k += f->sub_block, scales++) {
        const struct sub_block b = {.k = k, .size = f->sub_block, .scale = scales->scale, .offset = scales->offset};
        IN_ORDER();
        _tile_loadd(4, x->quants + k, sizeof *x);
#define PRODUCT(sum, weights_tile)                                                  \
        _tile_zero(sum);                                                            \
        _tile_loadd(weights_tile, w->weights[k / 4][sum * PANEL], sizeof *w->weights); \
        _tile_dpbsud(sum, 4, weights_tile);                                         \
        _tile_stored(sum, *products + sum * PANEL, sizeof *products);
        PRODUCT(0, 6) PRODUCT(1, 7) PRODUCT(2, 6) PRODUCT(3, 7)
#undef PRODUCT
        IN_ORDER();
        for (int row = 0; row < AMX_ROWS; row++) {
            const ints start = dot_start(total_at(x + row, b), narrow, f->bits);
            EACH_COLUMN add_scaled(start + (ints)load(products[row] + c), x + row, b, c, has_offset, sums + row * GROUP);
        }
    }
}

static void amx_multiply_quantized(const struct int8_product *p) {
    configure_tiles(p->format->sub_block);
    multiply_unpacked(p, amx_multiply_chunk, AMX_ROWS);
    _tile_release();
}
