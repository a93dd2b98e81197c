/* The calls that every instruction set implements. `native.py` checks all arguments first, and
 * passes a job's fields in the order that they have here. Each field takes eight bytes, so a float
 * must be followed by a pointer or a `count`, or end its struct. */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef uint16_t bf16;
typedef ptrdiff_t count;

/* A packed matrix is panels of PANEL output columns, padded with zeros to whole GROUPs.
 *   BF16:      [columns / PANEL][depth / 2][PANEL][2]
 *   F16, F32:  [columns / PANEL][depth][PANEL]
 * A quantized one is [columns / GROUP][depth / block] blocks. CHUNK is a multiple of every block. */
enum { PANEL = 16, GROUP = 64, STATE = 32, CHUNK = 256 };
enum format { BF16, F16, F32, QUANTIZED };
enum scale_type { SCALE_F16, SCALE_BF16, SCALE_F32, SCALE_EXPONENT };

/* Where a plane keeps four consecutive quants of a block: in the words from this byte, at this bit. */
struct place {
    int32_t start, shift;
};

/* A `QuantFormat` of `formats.py`. */
struct quant_format {
    int32_t block, sub_block, block_bytes, bits, low_bits, scale_type, has_codebook;
    int32_t min, zero, sub_scales, sub_mins; /* the bytes where these fields start, or 0 for none */
    int8_t codebook[16];
    struct place low[CHUNK / 4], high[CHUNK / 4];
};

struct matrix {
    const void *weight;
    const float *bias; /* [columns], or NULL */
    count depth, columns, format;
    const struct quant_format *quant_format;
};

/* Up to three matrices take the same input, and their outputs stand side by side. They have one
 * `format`, but may differ in their `quant_format`. Those that are not needed have no columns. */
enum { PARTS = 3 };

struct linear {
    const float *x; /* [rows][depth], the rows `x_stride` apart */
    float *out;     /* [rows][the columns of all parts] */
    count rows, x_stride;
    struct matrix parts[PARTS];
    /* A grouped product has a matrix for each run of rows, as experts do. They replace the first
     * part, and have its shape and its `format`. Otherwise these fields are zero. */
    const struct matrix *groups;
    const count *group_rows; /* how many rows each group takes, in order */
    count group_count;
};

/* An RMS norm. A layer lacks those whose epsilon is 0. */
struct norm {
    const float *weight; /* or NULL for ones */
    float epsilon;
};

struct normalization {
    const float *x; /* [rows][width] */
    float *out;
    count rows, width;
    struct norm norm;
};

enum activation_kind { SILU, GELU_TANH, SIGMOID, SOFTPLUS };

struct activation {
    const float *x;
    float *out;
    count size, kind;
};

struct experts {
    const float *x; /* [rows][hidden] */
    float *out;
    const int64_t *expert_ids; /* [rows][top_k] */
    const float *weights;      /* [rows][top_k] */
    float *scratch;            /* the columns of all projections, for each of up to MOST_CHOICES */
    count rows, top_k, activation;
    /* [projections][experts]: gate, up and down, or the first two as one. Those of one projection
     * have one shape and `format`. */
    const struct matrix *matrices;
    count expert_count, matrix_count;
};

/* [rows][heads][head_dim], with the first two strides given in elements. */
struct heads {
    const float *data;
    count row_stride, head_stride;
};

struct attention {
    struct heads q, k, v;       /* k has no data if the rows' KV is written already */
    float *out;                 /* [rows][heads][head_dim] */
    bf16 *keys, *values;        /* one layer of the pool: [kv_heads][slots][head_dim]; a latent is both */
    const int32_t *table;       /* the sequences' slots, end to end */
    const int32_t *base;        /* [rows]: where the row's sequence starts in `table` */
    const int32_t *index;       /* [rows]: the row's entry in its slot table, ascending within one */
    const int32_t *score_index; /* [rows]: the row's index in `attention_scores`, or -1 */
    float *attention_scores;    /* [scored queries][score_heads][scores_stride]: sums of squared weights */
    count rows, score_heads, scores_stride, heads, kv_heads, head_dim, slots, window;
    count is_chunked;           /* the window starts at each multiple of its length */
    float scale;
    const float *sinks;         /* [heads]: attention sinks, which take weight but have no value; or NULL */
    float cap;                  /* the soft cap on scores, or 0 for none */
    /* For KV that is written already and comes in parts, or else NULL and zeros. A call takes the
     * table entries from `first` up to `last`. After all parts, each is passed again with `scoring_pass`
     * set, to add to `attention_scores`. */
    float *state;               /* [rows][heads][STATE + head_dim in whole GROUPs] */
    count first, last, scoring_pass;
};

struct move {
    bf16 *pool;                     /* [layers][planes][kv_heads][slots][head_dim]; the first plane has the keys */
    const int32_t *source, *target; /* [tokens] */
    const float *cos, *sin;         /* [tokens][half] */
    count layers, planes, kv_heads, slots, head_dim, tokens, half;
};

struct grouped {
    bf16 *pool;                  /* [layers][planes][kv_heads][slots][head_dim] */
    const int32_t *slot, *group; /* [tokens] */
    const float *cos, *sin;      /* [tokens][half] */
    count layers, planes, kv_heads, slots, head_dim, tokens, half;
    float *vectors; /* [layers][planes][kv_heads][groups][head_dim] */
    count groups;
};

/* One sequence's rows of a pass, and the state that they start from, or -1 for zeros. */
struct sequence {
    int32_t first, end, source;
};

struct state_rows {
    float *states; /* one layer's part of the first state */
    count state_stride;
    const struct sequence *sequences;
    const int32_t *targets; /* [rows]: the state that is written after each row, or -1 */
    count sequence_count;
};

enum { MOST_TAPS = 8 };

/* A causal convolution of each channel by itself. Its state is its last inputs: [taps - 1][channels]. */
struct convolution {
    const float *x; /* [rows][channels], the rows `x_stride` apart */
    count x_stride;
    float *out;
    const float *weight, *bias; /* [taps][channels]; [channels] or NULL */
    count channels, taps, has_silu;
    struct state_rows state;
};

/* Linear attention, as `ReferenceKernels.recur` defines it. Its state is [heads][key_dim][value_dim]. */
struct recurrence {
    struct heads q, k, v;
    const float *log_decay, *beta; /* [rows][heads], the rows `gate_stride` apart */
    count gate_stride;
    float *out; /* [rows][heads][value_dim] */
    count heads, key_heads, key_dim, value_dim, delta_rule, normalizes;
    float scale;
    struct state_rows state;
};

struct attention_weights {
    struct matrix q, k, v, o; /* without k and v, the layer reads another layer's KV */
    struct norm q_norm, k_norm, v_norm;
    count is_gated; /* each head of q is followed by a gate for its output */
};

struct delta_weights {
    struct matrix qkv, z, beta, alpha, out;
    const float *decay_rate, *decay_bias; /* [heads]: a log decay is rate * softplus(alpha + bias) */
    struct norm norm;
    count is_tiled; /* `out` takes the first head of each key head, then the second, as in GGUF files */
};

struct mlp_weights {
    struct norm before, after;
    struct matrix gate, up, down; /* without up, the gate multiplies the layer's `layer_input` */
    count activation;
};

/* A low-rank update to the query projection, for some rows. */
struct query_correction {
    struct matrix first, second;
    const int64_t *rows;
    count row_count;
};

/* The parts that a layer lacks are all zeros. */
struct layer {
    float *x;                 /* [rows][hidden], replaced by the layer's output */
    const float *cos, *sin;   /* [rows][rotary_dim] */
    const float *layer_input; /* an embedding for this layer alone, as Gemma 4 has */
    float *narrow, *wide;     /* scratch */
    count rows, hidden, rotary_dim;
    count only_kv; /* stop once the KV is written */
    struct query_correction correction;
    float scale; /* of the output */
    struct norm before_mixer, after_mixer;
    struct attention_weights attention_weights;
    struct delta_weights delta_weights;
    struct mlp_weights mlp, layer_input_mlp;
    /* These lack the inputs and outputs, which are in the scratch. */
    struct attention attention;
    struct convolution convolution;
    struct recurrence recurrence;
};

struct probe {
    const float *data;
    count size, rounds;
    double *out; /* the operations done, and a sum that keeps the compiler from dropping them */
};

/* Each kernel, with the struct of its job. It returns 0, or -1 if it ran out of memory. */
#define EACH_KERNEL(DO)                                                                           \
    DO(linear, linear) DO(rms_norm, normalization) DO(activate, activation) DO(attend, attention) \
    DO(convolve, convolution) DO(recur, recurrence) DO(layer, layer) DO(move, move)               \
    DO(sum_groups, grouped) DO(shift_groups, grouped) DO(mix_experts, experts) DO(probe, probe)

#define KERNEL_POINTER(name, job) int (*name)(const struct job *, int threads);
struct kernels {
    EACH_KERNEL(KERNEL_POINTER)
};
