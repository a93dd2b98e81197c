/* A linear layer over packed weights, for any number of rows. */
#pragma once
#include "parallel.h"
#include "product.h"
#include "quantized.h"
#if defined(__AMX_TILE__)
#include "amx.h"
#define AMX 1
#else
#define AMX 0
#endif

/* A task is one GROUP of columns for one BAND of rows. One block of the group's depth stays in
 * the second-level cache while the band passes over it. */
enum { BAND = 132, DEPTH_BLOCK = 1024 };

/* Many rows share the cost of converting 16-bit weights to F32, unless the multiplier takes them. */
enum { WIDE_BAND = 264, WIDE_DEPTH_BLOCK = 512 };

INLINE int widens_weights(enum format format, count rows) {
    return rows >= 48 && (format == F16 || (format == BF16 && sizeof(operand) == sizeof(float)));
}

INLINE int sums_in_buffer(enum format format) { return format == QUANTIZED || (AMX && format == BF16); }

/* Buffered tasks compute whole tiles of rows. With AMX, 48 is a multiple of both tile heights. */
INLINE count row_unit(enum format format) { return !sums_in_buffer(format) ? 1 : !AMX ? INT8_ROWS : format == BF16 ? 16 : 48; }

INLINE count padded_rows(enum format format, count rows) {
    return format == QUANTIZED && rows <= DIRECT_ROWS ? rows : ROUND_UP(rows, row_unit(format));
}

struct linear_task {
    const struct matrix *w;
    const void *x; /* all rows, as `convert_row` leaves them */
    float *out;    /* the task's own first output */
    count x_stride, out_stride;
    count column, first, rows;
};

static void float_task(const struct linear_task *job) {
    const struct matrix *w = job->w;
    const count column = job->column, rows = job->rows;
    const count panel_bytes = steps(w->format, w->depth) * step_bytes(w->format);
    const count a_size = w->format == BF16 ? sizeof(operand) : sizeof(float);
    const count row_tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
    const char *group = (const char *)w->weight + column / PANEL * panel_bytes;
    const int widens = widens_weights(w->format, rows);
    const count depth_block = widens ? WIDE_DEPTH_BLOCK : DEPTH_BLOCK;
    _Alignas(64) float f32_weights[WIDE_DEPTH_BLOCK * GROUP];

    for (count k = 0; k < w->depth; k += depth_block) {
        const count depth = MIN(depth_block, w->depth - k);
        const count block_bytes = steps(w->format, depth) * step_bytes(w->format);
        const char *block = group + steps(w->format, k) * step_bytes(w->format);
        const char *next = k + depth < w->depth ? block + block_bytes : group + GROUP / PANEL * panel_bytes;
        const struct panels stored = {block, panel_bytes, depth, w->format};
        const struct panels b = widens ? widened(stored, GROUP, f32_weights) : stored;

        /* Each tile of rows prefetches its share of the next block, so memory never idles. */
        for (count t = 0; t < row_tiles; t++) {
            const count row = rows * t / row_tiles, end = rows * (t + 1) / row_tiles;
            const count sharers = MIN(row_tiles, widens ? 32 : 8);
            const char *ahead = t < sharers ? next + block_bytes * t / sharers : NULL;
            for (int panel = 0; widens && ahead && panel < GROUP / PANEL; panel++)
                prefetch_bytes(ahead + panel * panel_bytes, block_bytes / sharers);
            float *out = job->out + row * job->out_stride;
            struct product p = {
                .a = (const char *)job->x + ((job->first + row) * job->x_stride + k) * a_size, .a_stride = job->x_stride,
                .b = b,
                .start = k ? out : w->bias ? w->bias + column : NULL,
                .start_stride = k ? job->out_stride : 0,
                .out = out, .out_stride = job->out_stride,
                .ahead = widens ? NULL : ahead,
                .ahead_step = step_bytes(w->format) / sharers,
            };
            multiply(&p, end - row);
        }
    }
}

/* Sums in a buffer of its own, because the rows of `out` are often a power of two apart, and would
 * evict each other from the cache. */
static void buffered_task(const struct linear_task *t) {
    const struct matrix *w = t->w;
    const struct quant_format *f = w->quant_format;
    _Alignas(64) float sums[INT8_BAND][GROUP];
    for (count row = 0; row < padded_rows(w->format, t->rows); row++)
        EACH_COLUMN store(sums[row] + c, w->bias ? load(w->bias + t->column + c) : splat(0));
    if (w->format == QUANTIZED) {
        const struct int8_product p = {
            .format = f, .weights = (const char *)w->weight + t->column / GROUP * (w->depth / f->block) * f->block_bytes,
            .x = (const struct int8_row *)t->x + t->first, .x_stride = t->x_stride,
            .depth = w->depth, .rows = t->rows, .sums = sums,
        };
#if AMX
        if (t->rows >= AMX_ROWS) amx_multiply_quantized(&p);
        else multiply_quantized(&p);
    } else {
        const count stride = steps(BF16, w->depth) * step_bytes(BF16);
        const struct panels panels = from_column((struct panels){w->weight, stride, w->depth, BF16}, t->column);
        amx_multiply_bf16(panels, (const bf16 *)t->x + t->first * t->x_stride, t->x_stride, t->rows, sums);
#else
        multiply_quantized(&p);
#endif
    }
    for (count row = 0; row < t->rows; row++) memcpy(t->out + row * t->out_stride, sums[row], sizeof sums[row]);
}

/* Converts one row of the input to what the weights multiply. A row past the end is all zeros. */
INLINE void convert_row(const struct linear *job, count row, void *to, count stride) {
    const int is_padding = row >= job->rows;
    const float *x = job->x + (is_padding ? 0 : row) * job->x_stride;
    const count depth = job->parts->depth;
    if (job->parts->format == QUANTIZED) {
        for (count k = 0; k < depth; k += CHUNK) {
            struct int8_row *chunk = (struct int8_row *)to + k / CHUNK * stride + row;
            if (is_padding) memset(chunk, 0, sizeof *chunk);
            else round_to_int8(x + k, MIN(CHUNK, depth - k), chunk);
        }
    } else if (AMX) {
        memset((bf16 *)to + row * stride, 0, stride * sizeof(bf16));
        for (count k = 0; !is_padding && k < depth; k += LANES) store_bf16((bf16 *)to + row * stride + k, load_some(x + k, depth - k), LANES);
    } else {
        for (count k = 0; k < depth; k += LANES) store_operand((operand *)to + row * stride + k, load_some(x + k, depth - k));
    }
}

/* A thread's run of tasks. Taken in order, they read memory in order, which prefetching needs. */
struct share {
    _Alignas(64) _Atomic count next;
    count end;
};

/* Rows that pass over one GROUP of columns together. */
struct band {
    const struct matrix *w;
    count first, rows;
};

/* Cuts the rows into about equal bands, of whole tiles but for the last of each matrix. Returns
 * their number. */
static count cut_into_bands(const struct linear *job, struct band *bands) {
    const enum format format = job->parts->format;
    count made = 0;
    for (count group = 0, first = 0; group < MAX(1, job->group_count); group++) {
        const count rows = job->groups ? job->group_rows[group] : job->rows;
        const count most = sums_in_buffer(format) ? INT8_BAND : widens_weights(format, rows) ? WIDE_BAND : BAND;
        const count unit = row_unit(format), units = (rows + unit - 1) / unit, n = (rows + most - 1) / most;
        for (count i = 0; i < n; i++) {
            const count start = units * i / n * unit, end = MIN(rows, units * (i + 1) / n * unit);
            bands[made++] = (struct band){job->groups ? job->groups + group : job->parts, first + start, end - start};
        }
        first += rows;
    }
    return made;
}

/* What the threads of one product share. */
struct linear_team {
    const struct linear *job;
    const struct band *bands;
    struct share *shares;
    void *converted; /* the input, or NULL if the weights multiply it as it is */
    count share_count, padded, x_stride, columns;
};

static void linear_thread(void *context, struct thread thread) {
    const struct linear_team team = *(const struct linear_team *)context;
    const struct linear *job = team.job;
    const count groups = team.columns / GROUP;
    if (team.converted) {
        EACH_OWN(row, team.padded, thread) convert_row(job, row, team.converted, team.x_stride);
        barrier(thread);
    }
    /* Cores are seldom equally fast, so a thread that finishes its share takes tasks from the others. */
    for (int i = 0; i < team.share_count; i++) {
        struct share *share = &team.shares[(thread.index + i) % team.share_count];
        for (count task; share->next < share->end && (task = share->next++) < share->end;) {
            const struct band band = team.bands[task / groups];
            struct linear_task t = {band.w, team.converted ? team.converted : job->x, .x_stride = team.x_stride, .out_stride = team.columns};
            t.first = band.first, t.rows = band.rows;
            t.column = task % groups * GROUP;
            t.out = job->out + t.first * team.columns + t.column;
            while (t.column >= t.w->columns) t.column -= t.w++->columns;
            if (sums_in_buffer(job->parts->format)) buffered_task(&t);
            else float_task(&t);
        }
    }
}

static int linear(const struct linear *job, int threads) {
    const enum format format = job->parts->format;
    const count depth = job->parts->depth, rows = job->rows;
    count columns = 0;
    for (int i = 0; i < PARTS; i++) columns += job->parts[i].columns;
    struct band bands[rows / BAND + MIN(rows, job->group_count) + 1];
    const count groups = columns / GROUP, band_count = cut_into_bands(job, bands), tasks = groups * band_count;
    if (!tasks) return 0;
    struct share shares[threads];
    for (int i = 0; i < threads; i++) {
        shares[i].next = tasks * i / threads;
        shares[i].end = tasks * (i + 1) / threads;
    }

    /* A band's last tile reads past its rows: into those of the next band, or into padding. */
    count padded = 0;
    for (count i = 0; i < band_count; i++) padded = MAX(padded, bands[i].first + padded_rows(format, bands[i].rows));
    void *converted = NULL;
    count x_stride = job->x_stride;
    if (format == QUANTIZED) {
        x_stride = padded;
        if (!(converted = allocate(ROUND_UP(depth, CHUNK) / CHUNK * padded * sizeof(struct int8_row)))) return -1;
    } else if (format == BF16) {
        x_stride = ROUND_UP(depth, 64) + 32; /* the odd multiple of 32 keeps a tile's rows in different cache sets */
        if (!(converted = allocate(padded * x_stride * sizeof(operand)))) return -1;
    }

    parallel(linear_thread, &(struct linear_team){job, bands, shares, converted, threads, padded, x_stride, columns}, threads);
    free(converted);
    return 0;
}
