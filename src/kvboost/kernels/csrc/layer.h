/* A whole decoder layer, so that no Python runs between its kernels. It gives the same bits as the
 * model's own modules do on those kernels, which is checked at load.
 *
 * A layer is a token mixer (attention or Gated DeltaNet) and up to two gated MLPs. Each of them
 * normalizes `x` into `narrow`, and adds its result to `x`. */
#pragma once
#include "attention.h"
#include "linear.h"
#include "recurrent.h"
#include "rowwise.h"

INLINE int is_present(struct norm norm) { return norm.epsilon != 0; }

/* Returns the input of a mixer or an MLP. */
static const float *normalized(const struct layer *job, struct norm norm, int threads) {
    if (!is_present(norm)) return job->x;
    rms_norm(&(struct normalization){job->x, job->narrow, job->rows, job->hidden, norm}, threads);
    return job->narrow;
}

struct residual {
    const struct layer *job;
    float *updates;
    count stride;
    struct norm norm;
};

static void add_residual_row(const void *context, count row) {
    const struct residual *r = context;
    const count hidden = r->job->hidden;
    float *x = r->job->x + row * hidden, *update = r->updates + row * r->stride;
    if (is_present(r->norm)) normalize_row(update, r->norm, update, hidden);
    for (count d = 0; d < hidden; d++) x[d] += update[d];
}

/* Projects `x` into `scratch`, and adds that to the layer's hidden states. */
static int add_projection(const struct layer *job, const float *x, count x_stride, struct matrix w, struct norm after,
                          float *scratch, int threads) {
    if (linear(&(struct linear){x, scratch, job->rows, x_stride, {w}}, threads)) return -1;
    parallel_for(add_residual_row, &(struct residual){job, scratch, w.columns, after}, job->rows, threads_for(job->rows * job->hidden, threads));
    return 0;
}

/* Applies the norm to each of a row's heads, and then RoPE to its first `rotary_dim` channels. */
static void prepare_heads(const struct layer *job, count row, float *heads, count n, count head_stride, struct norm norm,
                          count rotary_dim) {
    const float *cos = job->cos + row * rotary_dim, *sin = job->sin + row * rotary_dim;
    const count half = rotary_dim / 2;
    for (float *x = heads; x < heads + n * head_stride; x += head_stride) {
        if (is_present(norm)) normalize_row(x, norm, x, job->attention.head_dim);
        for (count d = 0; d < half; d += LANES) {
            const count left = half - d;
            floats c = load_some(cos + d, left), s = load_some(sin + d, left);
            floats low = load_some(x + d, left), high = load_some(x + half + d, left);
            store_some(x + d, low * c - high * s, left);
            store_some(x + half + d, high * c + low * s, left);
        }
    }
}

static int correct_queries(const struct layer *job, const float *input, float *q, count stride, int threads) {
    const struct query_correction *c = &job->correction;
    const count n = c->row_count, hidden = job->hidden, width = c->second.columns;
    if (!n) return 0;
    float *x = malloc(n * (hidden + c->first.columns + width) * sizeof(float));
    if (!x) return -1;
    float *low_rank = x + n * hidden, *update = low_rank + n * c->first.columns;
    for (count i = 0; i < n; i++) memcpy(x + i * hidden, input + c->rows[i] * hidden, hidden * sizeof(float));
    const int failed = linear(&(struct linear){x, low_rank, n, hidden, {c->first}}, threads) ||
                       linear(&(struct linear){low_rank, update, n, c->first.columns, {c->second}}, threads);
    for (count i = 0; i < n && !failed; i++)
        for (count d = 0; d < width; d++) q[c->rows[i] * stride + d] += update[i * width + d];
    free(x);
    return -failed;
}

/* A layer's attention, with its inputs and outputs filled in. */
struct projected {
    const struct layer *job;
    const struct attention *attention;
};

static void prepare_row(const void *context, count row) {
    const struct layer *job = ((const struct projected *)context)->job;
    const struct attention *a = ((const struct projected *)context)->attention;
    const struct attention_weights *w = &job->attention_weights;
    float *q = job->wide + row * a->q.row_stride, *k = q + w->q.columns, *v = k + w->k.columns;
    prepare_heads(job, row, q, a->heads, a->q.head_stride, w->q_norm, job->rotary_dim);
    if (!a->k.data) return;
    prepare_heads(job, row, k, a->kv_heads, a->head_dim, w->k_norm, job->rotary_dim);
    prepare_heads(job, row, v, a->kv_heads, a->head_dim, w->v_norm, 0);
}

static void gate_attention_row(const void *context, count row) {
    const struct attention *a = context;
    for (count head = 0; head < a->heads; head++) {
        float *out = a->out + (row * a->heads + head) * a->head_dim;
        gate_row(head_at(a->q, row, head) + a->head_dim, SIGMOID, out, out, a->head_dim);
    }
}

static int mix_by_attention(const struct layer *job, int threads) {
    const struct attention_weights *w = &job->attention_weights;
    struct attention attention = job->attention;
    const count rows = job->rows, head_dim = attention.head_dim, query_dim = w->is_gated ? 2 * head_dim : head_dim;
    const count stride = w->q.columns + w->k.columns + w->v.columns, kv_heads = w->k.columns ? attention.kv_heads : 0;
    float *q = job->wide, *k = q + w->q.columns, *v = k + w->k.columns;

    const float *input = normalized(job, job->before_mixer, threads);
    if (linear(&(struct linear){input, job->wide, rows, job->hidden, {w->q, w->k, w->v}}, threads)) return -1;
    if (correct_queries(job, input, q, stride, threads)) return -1;
    attention.q = (struct heads){q, stride, query_dim};
    attention.k = (struct heads){kv_heads ? k : NULL, stride, head_dim};
    attention.v = (struct heads){v, stride, head_dim};
    attention.out = job->narrow;
    parallel_for(prepare_row, &(struct projected){job, &attention}, rows, threads_for(rows * stride, threads));
    if (job->only_kv) {
        for (count row = 0; kv_heads && row < rows; row++) write_row(&attention, row);
        return 0;
    }
    if (attend(&attention, threads)) return -1;
    if (w->is_gated) parallel_for(gate_attention_row, &attention, rows, threads_for(rows * stride, threads));
    return add_projection(job, job->narrow, w->o.depth, w->o, job->after_mixer, job->wide, threads);
}

/* Normalizes each head of the recurrence's output, and gates it by `z`. */
static void gate_delta_row(const void *context, count row) {
    const struct layer *job = context;
    const struct delta_weights *w = &job->delta_weights;
    const count heads = job->recurrence.heads, key_heads = job->recurrence.key_heads, value_dim = job->recurrence.value_dim;
    float *out = job->narrow + row * heads * value_dim;
    float *normed = job->wide + row * (w->qkv.columns + w->z.columns); /* qkv is free by now */
    for (count at = 0; at < heads * value_dim; at += value_dim) normalize_row(out + at, w->norm, normed + at, value_dim);
    for (count head = 0, group = heads / key_heads; head < heads; head++) {
        const count at = head * value_dim, place = w->is_tiled ? head % group * key_heads + head / group : head;
        gate_row(normed + w->qkv.columns + at, SILU, normed + at, out + place * value_dim, value_dim);
    }
}

static int mix_by_delta_rule(const struct layer *job, int threads) {
    const struct delta_weights *w = &job->delta_weights;
    struct convolution convolution = job->convolution;
    struct recurrence recurrence = job->recurrence;
    const count rows = job->rows, heads = recurrence.heads, value_dim = recurrence.value_dim, channels = convolution.channels;
    const count stride = w->qkv.columns + w->z.columns, gate_stride = w->beta.columns + w->alpha.columns;
    float *betas = job->wide + rows * stride, *decays = betas + w->beta.columns, *convolved = betas + rows * gate_stride;

    const float *input = normalized(job, job->before_mixer, threads);
    if (linear(&(struct linear){input, job->wide, rows, job->hidden, {w->qkv, w->z}}, threads)) return -1;
    if (linear(&(struct linear){input, betas, rows, job->hidden, {w->beta, w->alpha}}, threads)) return -1;
    for (count at = 0; at < rows * gate_stride; at += gate_stride) {
        for (count head = 0; head < heads; head += LANES) store(betas + at + head, sigmoid_of(load(betas + at + head)));
        for (count head = 0; head < heads; head++)
            decays[at + head] = w->decay_rate[head] * softplus_of(decays[at + head] + w->decay_bias[head]);
    }
    convolution.x = job->wide, convolution.x_stride = stride, convolution.out = convolved;
    convolve(&convolution, threads);

    const count keys = recurrence.key_heads * recurrence.key_dim;
    recurrence.q = (struct heads){convolved, channels, recurrence.key_dim};
    recurrence.k = (struct heads){convolved + keys, channels, recurrence.key_dim};
    recurrence.v = (struct heads){convolved + 2 * keys, channels, value_dim};
    recurrence.log_decay = decays, recurrence.beta = betas, recurrence.gate_stride = gate_stride, recurrence.out = job->narrow;
    if (recur(&recurrence, threads)) return -1;
    parallel_for(gate_delta_row, job, rows, threads_for(rows * stride, threads));
    return add_projection(job, job->narrow, w->out.depth, w->out, job->after_mixer, job->wide, threads);
}

struct mlp {
    const struct layer *job;
    const struct mlp_weights *w;
};

static void gate_mlp_row(const void *context, count row) {
    const struct layer *job = ((const struct mlp *)context)->job;
    const struct mlp_weights *w = ((const struct mlp *)context)->w;
    const count inner = w->down.depth;
    float *gate = job->wide + row * (w->gate.columns + w->up.columns);
    gate_row(gate, w->activation, w->up.columns ? gate + w->gate.columns : job->layer_input + row * inner, gate, inner);
}

static int feed_forward(const struct layer *job, const struct mlp_weights *w, int threads) {
    if (!w->gate.columns) return 0;
    const count rows = job->rows, stride = w->gate.columns + w->up.columns;
    const float *input = normalized(job, w->before, threads);
    if (linear(&(struct linear){input, job->wide, rows, job->hidden, {w->gate, w->up}}, threads)) return -1;
    parallel_for(gate_mlp_row, &(struct mlp){job, w}, rows, threads_for(rows * stride, threads));
    return add_projection(job, job->wide, stride, w->down, w->after, job->narrow, threads);
}

static int layer(const struct layer *job, int threads) {
    if (job->delta_weights.qkv.columns ? mix_by_delta_rule(job, threads) : mix_by_attention(job, threads)) return -1;
    if (job->only_kv) return 0;
    if (feed_forward(job, &job->mlp, threads) || feed_forward(job, &job->layer_input_mlp, threads)) return -1;
    for (count i = 0; job->scale != 1 && i < job->rows * job->hidden; i++) job->x[i] *= job->scale;
    return 0;
}
