/* The calls that every instruction set implements. `native.py` checks all arguments first,
 * and passes a job's fields in the order that they have here. */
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
};

struct rowwise {
    const float *x;      /* [rows][width] */
    const float *weight; /* [width]; unused by silu */
    float *out;          /* [rows][width] */
    count rows, width;
    float epsilon;
};

/* [rows][heads][head_dim], with the first two strides given in elements. */
struct heads {
    const float *data;
    count row_stride, head_stride;
};

struct attention {
    struct heads q, k, v;
    float *out;                 /* [rows][heads][head_dim] */
    bf16 *keys, *values;        /* one layer of the pool: [kv_heads][slots][head_dim] */
    const int32_t *table;       /* the sequences' slots, end to end */
    const int32_t *base;        /* [rows]: where the row's sequence starts in `table` */
    const int32_t *index;       /* [rows]: the row's entry in its slot table, ascending within one */
    const int32_t *score_index; /* [rows]: the row's index in `attention_scores`, or -1 */
    float *attention_scores;    /* [scored queries][kv_heads][scores_stride]: sums of squared weights */
    count rows, heads, kv_heads, head_dim, slots, scores_stride, window;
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
    bf16 *pool;                     /* [layers][2][kv_heads][slots][head_dim] */
    const int32_t *source, *target; /* [tokens] */
    const float *cos, *sin;         /* [tokens][half] */
    count layers, kv_heads, slots, head_dim, tokens, half;
};

struct grouped {
    bf16 *pool;                  /* [layers][2][kv_heads][slots][head_dim] */
    const int32_t *slot, *group; /* [tokens] */
    const float *cos, *sin;      /* [tokens][half] */
    count layers, kv_heads, slots, head_dim, tokens, half;
    float *vectors; /* [layers][2][kv_heads][groups][head_dim] */
    count groups;
};

struct dense {
    float *x;               /* [rows][hidden], replaced by the layer's output */
    const float *cos, *sin; /* [rows][head_dim] */
    float *narrow, *wide;   /* scratch */
    count only_kv;          /* stop once the KV is written */
    const float *first_norm, *second_norm;
    float epsilon;
    struct matrix q, k, v, o, gate, up, down;
    struct attention attention; /* without q, k, v and out */
};

struct probe {
    const float *data;
    count size, rounds;
    double *out; /* the operations done, and a sum that keeps the compiler from dropping them */
};

/* Each returns 0, or -1 if it ran out of memory. */
struct kernels {
    int (*linear)(const struct linear *, int threads);
    int (*rms_norm)(const struct rowwise *, int threads);
    int (*silu)(const struct rowwise *, int threads);
    int (*attend)(const struct attention *, int threads);
    int (*dense)(const struct dense *, int threads);
    int (*move)(const struct move *, int threads);
    int (*sum_groups)(const struct grouped *, int threads);
    int (*shift_groups)(const struct grouped *, int threads);
    int (*probe)(const struct probe *, int threads);
};
