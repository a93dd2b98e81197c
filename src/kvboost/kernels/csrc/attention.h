/* Causal attention straight from the pool, for dense and scattered rows alike.
 *
 * A task is some rows with all the query heads of one KV head. It gathers a BLOCK of slots into
 * panels and keeps a running softmax per query. Rows of sequences with a common prefix share a task,
 * and gather the blocks of that prefix once. Blocks are aligned to entries of the slot table, and a key
 * that a query cannot see adds exactly 0, so the result of a query does not depend on the other
 * queries of its task. */
#pragma once
#include <math.h>

#include "parallel.h"
#include "product.h"

enum { BLOCK = 128, TASK_QUERIES = 192 };

struct task {
    const struct attention *job;
    count row, queries, kv_head, first_head;
    count group, padded; /* query heads per row; head_dim in whole GROUPs */
    /* The last row's slot table, and how many entries it attends to. Those are all written. */
    const int32_t *table;
    count length;
    /* Scratch. */
    operand *q;         /* [queries][padded] */
    float *out;         /* [queries][padded] */
    floats *top, *sum;  /* [queries]: the largest score so far; lanes that add up to the divisor */
    char *gathered;     /* a block's keys, and then its values */
    float *wide;        /* the same in F32 */
};

INLINE count row_of(const struct task *t, count query) { return t->row + query / t->group; }
INLINE count head_of(const struct task *t, count query) { return t->first_head + query % t->group; }
INLINE count last_seen(const struct task *t, count query) { return t->job->index[row_of(t, query)]; }
INLINE count first_seen(const struct task *t, count query) {
    const count last = last_seen(t, query), window = t->job->window;
    return !window ? 0 : t->job->is_chunked ? last / window * window : MAX(0, last - window + 1);
}

/* Without a BF16 multiplier, many queries share the cost of converting a block to F32. */
INLINE int widens(const struct task *t) { return sizeof(operand) == sizeof(float) && t->queries >= 24; }

/* Entries past the end repeat the last written one: they are masked, but must be finite. */
INLINE const bf16 *stored(const struct task *t, const bf16 *layer, count entry) {
    return layer + (t->kv_head * t->job->slots + t->table[MIN(entry, t->length - 1)]) * t->job->head_dim;
}

INLINE const bf16 *fetch(const struct task *t, const bf16 *layer, count entry) {
    const bf16 *later = stored(t, layer, entry + BLOCK);
    for (count d = 0; d < t->job->head_dim; d += 32) __builtin_prefetch(later + d, 0, 2);
    return stored(t, layer, entry);
}

/* Keys become the columns of a matrix whose depth is head_dim. */
static struct panels gather_keys(const struct task *t, count block) {
    const struct panels keys = {t->gathered, t->padded / 2 * step_bytes(BF16), t->job->head_dim, BF16};
    const count pairs = t->job->head_dim / 2;
    for (count key = 0; key < BLOCK; key += LANES) {
        const bf16 *from[LANES];
        for (int i = 0; i < LANES; i++) from[i] = fetch(t, t->job->keys, block + key + i);
        char *to = t->gathered + key / PANEL * keys.stride + key % PANEL * 4;
        for (count pair = 0; pair < pairs; pair += LANES) {
            floats square[LANES];
            UNROLL for (int i = 0; i < LANES; i++) square[i] = load_some(from[i] + 2 * pair, pairs - pair);
            transpose(square);
            UNROLL for (int i = 0; i < LANES; i++) store(to + (pair + i) * PANEL * 4, square[i]);
        }
    }
    return widens(t) ? widened(keys, BLOCK, t->wide) : keys;
}

/* Values become the depth of a matrix whose columns are head_dim. */
static struct panels gather_values(const struct task *t, count block) {
    const count head_dim = t->job->head_dim, padded = t->padded;
    char *gathered = t->gathered + BLOCK * padded * sizeof(bf16);
    const struct panels values = {gathered, BLOCK / 2 * step_bytes(BF16), BLOCK, BF16};
    for (count key = 0; key < BLOCK; key += 2) {
        const bf16 *even = fetch(t, t->job->values, block + key), *odd = fetch(t, t->job->values, block + key + 1);
        char *to = gathered + key / 2 * PANEL * 4;
        for (count panel = 0; panel < padded; panel += PANEL, to += values.stride)
            UNROLL for (int column = 0; column < PANEL; column += LANES) {
                const count d = panel + column, at = d < head_dim ? d : 0;
                words both = widen(load_halves(even + at, head_dim - d)) |
                             widen(load_halves(odd + at, head_dim - d)) << 16;
                store(to + column * 4, (floats)both);
            }
    }
    return widens(t) ? widened(values, padded, t->wide + BLOCK * padded) : values;
}

/* The queries of one tile, as in decoding, read values from the pool: gathering would cost more
 * than their product. A BF16 multiplier needs them gathered, since it takes pairs of keys. */
INLINE int reads_values_in_place(const struct task *t) {
    return sizeof(operand) == sizeof(float) && t->queries <= TILE_ROWS && t->job->head_dim == t->padded;
}

/* Adds the weighted values of a block to the outputs of `n` queries, in the order of `multiply`. */
INLINE void add_values_as(const struct task *t, count block, const operand weights[][BLOCK], const int n) {
    const int fit = ACCUMULATORS / n, vectors = MIN(GROUP / LANES, fit >= 8 ? 8 : fit >= 4 ? 4 : fit >= 2 ? 2 : 1);
    for (count d = 0; d < t->padded; d += vectors * LANES) {
        floats sum[TILE_ROWS][GROUP / LANES];
#define EACH_SUM UNROLL for (int v = 0; v < vectors; v++) UNROLL for (int i = 0; i < n; i++)
        EACH_SUM sum[i][v] = load(t->out + i * t->padded + d + v * LANES);
        for (count key = 0; key < BLOCK; key++) {
            const bf16 *value = stored(t, t->job->values, block + key) + d;
            prefetch_bytes((const char *)(stored(t, t->job->values, block + BLOCK + key) + d), vectors * LANES * sizeof(bf16));
            EACH_SUM sum[i][v] = fused(splat(weights[i][key]), from_bf16(load_halves(value + v * LANES, LANES)), sum[i][v]);
        }
        EACH_SUM store(t->out + i * t->padded + d + v * LANES, sum[i][v]);
#undef EACH_SUM
    }
}

static __attribute__((noinline)) void add_values(const struct task *t, count block, const operand weights[][BLOCK]) {
    switch (t->queries) {
    case 1: add_values_as(t, block, weights, 1); break;
    case 2: add_values_as(t, block, weights, 2); break;
    case 3: add_values_as(t, block, weights, 3); break;
    case 4: add_values_as(t, block, weights, 4); break;
    case 5: add_values_as(t, block, weights, 5); break;
    default: add_values_as(t, block, weights, TILE_ROWS);
    }
}

/* Applies cap * tanh(score / cap) to scores that are not yet scaled. */
static void soft_cap(const struct attention *job, float *scores, count n) {
    const float limit = job->cap / job->scale;
    for (count i = 0; i < n; i += LANES) {
        const floats growth = power_of_two(-larger(splat(-100), load(scores + i) * (-2 * LOG2_E / limit)));
        store(scores + i, limit * (growth - 1) / (growth + 1));
    }
}

/* Computes unscaled scores of `n` queries against the gathered block. Returns 0 if all are masked. */
static int score(const struct task *t, struct panels keys, count block, count query, count n, float scores[][BLOCK]) {
    if (last_seen(t, query + n - 1) < block || first_seen(t, query) >= block + BLOCK) return 0;
    for (count key = 0; key < BLOCK; key += GROUP) {
        struct product p = {
            .a = t->q + query * t->padded, .a_stride = t->padded,
            .b = from_column(keys, key),
            .out = scores[0] + key, .out_stride = BLOCK,
        };
        multiply(&p, n);
    }
    if (t->job->cap) soft_cap(t->job, (float *)scores, n * BLOCK);
    if (last_seen(t, query) >= block + BLOCK - 1 && first_seen(t, query + n - 1) <= block) return 1;
    for (count i = 0; i < n; i++) {
        const count first = first_seen(t, query + i) - block, last = last_seen(t, query + i) - block;
        for (count key = 0; key < MIN(first, BLOCK); key++) scores[i][key] = -INFINITY;
        for (count key = MAX(last + 1, 0); key < BLOCK; key++) scores[i][key] = -INFINITY;
    }
    return 1;
}

static void add_block(const struct task *t, count block) {
    const int in_place = reads_values_in_place(t);
    const struct panels keys = gather_keys(t, block), values = in_place ? (struct panels){0} : gather_values(t, block);
    const floats scale = splat(t->job->scale * LOG2_E);
    _Alignas(64) float scores[TILE_ROWS][BLOCK];
    _Alignas(64) operand weights[TILE_ROWS][BLOCK];

    for (count query = 0; query < t->queries; query += TILE_ROWS) {
        const count n = MIN(TILE_ROWS, t->queries - query);
        if (!score(t, keys, block, query, n, scores)) continue;
        floats tops[TILE_ROWS];
        for (count i = 0; i < n; i++) {
            floats top = load(scores[i]);
            UNROLL for (int key = LANES; key < BLOCK; key += LANES) top = larger(top, load(scores[i] + key));
            tops[i] = larger(t->top[query + i], largest_lane(top) * scale);
        }
        for (count i = 0; i < n; i++) {
            const floats top = tops[i], fade = power_of_two(t->top[query + i] - top);
            floats sum = t->sum[query + i] * fade;
            UNROLL for (int key = 0; key < BLOCK; key += LANES) {
                floats weight = power_of_two(fused(load(scores[i] + key), scale, -top));
                store_operand(weights[i] + key, weight);
                sum += weight;
            }
            t->top[query + i] = top;
            t->sum[query + i] = sum;
            float *out = t->out + (query + i) * t->padded;
            for (count d = 0; d < t->padded; d += LANES) store(out + d, load(out + d) * fade);
        }
        if (in_place) add_values(t, block, weights);
        for (count d = 0; !in_place && d < t->padded; d += GROUP) {
            float *out = t->out + query * t->padded + d;
            struct product p = {
                .a = weights, .a_stride = BLOCK,
                .b = from_column(values, d),
                .start = out, .start_stride = t->padded, .out = out, .out_stride = t->padded,
            };
            multiply(&p, n);
        }
    }
}

/* A weight is known only once the softmax is complete, so scored queries take a second pass. */
static void add_scores(const struct task *t, count block) {
    const struct attention *job = t->job;
    const struct panels keys = gather_keys(t, block);
    _Alignas(64) float scores[TILE_ROWS][BLOCK];

    for (count query = 0; query < t->queries; query += TILE_ROWS) {
        const count n = MIN(TILE_ROWS, t->queries - query);
        if (!score(t, keys, block, query, n, scores)) continue;
        for (count i = 0; i < n; i++) {
            const count line = job->score_index[row_of(t, query + i)], seen = last_seen(t, query + i) + 1 - block;
            if (line < 0 || seen <= 0) continue;
            float *sums = job->attention_scores + (line * job->score_heads + t->kv_head) * job->scores_stride + block;
            const floats share = 1 / t->sum[query + i];
            for (count key = 0; key < MIN(BLOCK, seen); key += LANES) {
                floats weight = share * power_of_two(
                    fused(load(scores[i] + key), splat(job->scale * LOG2_E), -t->top[query + i]));
                store_some(sums + key, fused(weight, weight, load_some(sums + key, seen - key)), seen - key);
            }
        }
    }
}

/* Returns whether a row and the row before it can share one gathered copy of the block. */
static int follows(const struct attention *job, count row, count block) {
    const int32_t *base = job->base + row, *index = job->index + row;
    if (base[-1] == base[0]) return 1;
    return !job->window && MIN(index[-1], index[0]) >= block + BLOCK - 1 &&
           !memcmp(job->table + base[-1] + block, job->table + base[0] + block, BLOCK * sizeof(int32_t));
}

/* Calls `add` for each block, on each run of the task's rows that have it in common. */
INLINE void each_block(const struct task *t, void add(const struct task *, count)) {
    const struct attention *job = t->job;
    const count rows_end = row_of(t, t->queries);
    const count first = MAX(job->first, first_seen(t, 0) / BLOCK * BLOCK), last = job->state ? job->last : PTRDIFF_MAX;
    for (count block = first, more = 1; more && block < last; block += BLOCK) {
        more = 0;
        for (count row = t->row, end = row + 1; row < rows_end; row = end++) {
            while (end < rows_end && follows(job, end, block)) end++;
            const count skipped = (row - t->row) * t->group;
            struct task part = *t;
            part.row = row, part.queries = (end - row) * t->group;
            part.table = job->table + job->base[end - 1], part.length = job->index[end - 1] + 1;
            part.q += skipped * t->padded, part.out += skipped * t->padded;
            part.top += skipped, part.sum += skipped;
            if (block < part.length) add(&part, block), more = 1;
        }
    }
}

/* Parts merge as blocks do, by the running log-sum-exp, so where they are cut changes no bit. */
static void carry_state(const struct task *t, int resumes) {
    for (count query = 0; query < t->queries; query++) {
        float *state = t->job->state + (row_of(t, query) * t->job->heads + head_of(t, query)) * (STATE + t->padded);
        void *own[] = {t->top + query, t->sum + query, t->out + query * t->padded};
        for (int i = 0; i < 3; i++) {
            const size_t bytes = i < 2 ? sizeof(floats) : t->padded * sizeof(float);
            if (resumes) memcpy(own[i], state + i * STATE / 2, bytes);
            else memcpy(state + i * STATE / 2, own[i], bytes);
        }
    }
}

static void run_task(const struct task *t) {
    const struct attention *job = t->job;
    int scored = 0;

    memset(t->out, 0, t->queries * t->padded * sizeof(float));
    for (count query = 0; query < t->queries; query++) {
        const float *q = head_at(job->q, row_of(t, query), head_of(t, query));
        for (count d = 0; d < job->head_dim; d += LANES)
            store_operand(t->q + query * t->padded + d, load_some(q + d, job->head_dim - d));
        /* Finite, so that a wholly masked block gives no NaN. */
        t->top[query] = splat(job->sinks ? job->sinks[head_of(t, query)] * LOG2_E : -1e30f);
        t->sum[query] = splat(job->sinks ? 1.0f / LANES : 0);
        scored |= job->score_index[row_of(t, query)] >= 0;
    }
    if (job->first || job->scoring_pass) carry_state(t, 1);
    if (!job->scoring_pass) each_block(t, add_block);
    if (job->state) carry_state(t, 0);
    for (count query = 0; query < t->queries; query++) {
        float *out = job->out + (row_of(t, query) * job->heads + head_of(t, query)) * job->head_dim;
        t->sum[query] = sum_of_lanes(t->sum[query]);
        for (count d = 0; d < job->head_dim; d += LANES)
            store_some(out + d, load(t->out + query * t->padded + d) / t->sum[query], job->head_dim - d);
    }
    if (scored && (job->scoring_pass || !job->state)) each_block(t, add_scores);
}

static void write_row(const struct attention *job, count row) {
    const count slot = job->table[job->base[row] + job->index[row]];
    for (count head = 0; head < job->kv_heads; head++)
        for (count d = 0; d < job->head_dim; d += LANES) {
            const count at = (head * job->slots + slot) * job->head_dim + d, left = job->head_dim - d;
            store_bf16(job->keys + at, load_some(head_at(job->k, row, head) + d, left), left);
            store_bf16(job->values + at, load_some(head_at(job->v, row, head) + d, left), left);
        }
}

/* Returns how many query heads of a row one task takes. That is all those of a KV head, unless
 * threads would be idle, as when a model with one KV head decodes. Scores are summed by KV head, so
 * a scoring pass is never split. */
static count heads_per_task(const struct attention *job, int threads) {
    count group = job->heads / job->kv_heads;
    while (!job->scores_stride && group % 2 == 0 && 2 * job->rows * job->heads / group <= threads) group /= 2;
    return group;
}

/* What the threads of one call share. */
struct attention_team {
    const struct attention *job;
    const count *starts; /* [runs + 1]: the first row of each run of rows */
    count group, most_queries;
    _Alignas(64) _Atomic count tasks_left;
    _Atomic int failed;
};

static void attention_thread(void *context, struct thread thread) {
    struct attention_team *team = context;
    const struct attention *job = team->job;
    const count *starts = team->starts;
    const count group = team->group, groups = job->heads / group, queries = team->most_queries;
    const count padded = ROUND_UP(job->head_dim, GROUP), block_bytes = BLOCK * padded * sizeof(bf16);
    const count scratch_bytes =
        ROUND_UP(6 * block_bytes + queries * (2 * sizeof(floats) + padded * (sizeof(float) + sizeof(operand))), 64);
    struct task t = {.job = job, .group = group, .padded = padded, .gathered = allocate(scratch_bytes)};
    if (job->k.data) {
        EACH_OWN(row, job->rows, thread) write_row(job, row);
        barrier(thread);
    }
    if (!t.gathered) {
        team->failed = 1;
        return;
    }
    t.wide = (float *)(t.gathered + 2 * block_bytes);
    t.out = t.wide + 2 * BLOCK * padded;
    t.q = (operand *)(t.out + queries * padded);
    t.top = (floats *)(t.q + queries * padded);
    t.sum = t.top + queries;
    /* Later rows see more keys: starting with them evens out the threads. */
    for (count i; (i = --team->tasks_left) >= 0;) {
        const count run = i / groups;
        t.first_head = i % groups * group;
        t.kv_head = t.first_head / (job->heads / job->kv_heads);
        t.row = starts[run];
        t.queries = (starts[run + 1] - t.row) * group;
        run_task(&t);
    }
    free(t.gathered);
}

static int attend(const struct attention *job, int threads) {
    const count group = heads_per_task(job, threads);
    const count least_runs = (threads + job->kv_heads - 1) / job->kv_heads; /* so no thread is idle */
    const count task_rows = MAX(1, MIN((job->rows + least_runs - 1) / least_runs, TASK_QUERIES / group));
    count *starts = malloc((job->rows + 1) * sizeof(count)), runs = 0;
    if (!starts) return -1;
    for (count row = 0; row < job->rows; row++)
        if (!row || !follows(job, row, 0) || row - starts[runs - 1] == task_rows) starts[runs++] = row;
    starts[runs] = job->rows;

    struct attention_team team = {job, starts, group, task_rows * group, runs * (job->heads / group), 0};
    parallel(attention_thread, &team, threads);
    free(starts);
    return -team.failed;
}
