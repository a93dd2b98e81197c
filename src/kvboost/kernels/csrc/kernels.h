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
 * A quantized one is [columns / GROUP][depth / block] blocks, which `quantized.py` describes. */
enum { PANEL = 16, GROUP = 64, STATE = 32 };
enum format { BF16, F16, F32, Q8, Q4, Q4_ZEROS };

struct matrix {
    const void *weight;
    const float *bias; /* [columns], or NULL */
    count depth, columns, format, block;
};

struct linear {
    const float *x; /* [rows][depth], the rows `x_stride` apart */
    float *out;     /* [rows][columns] */
    count rows, x_stride;
    struct matrix matrix;
};

struct rowwise {
    const float *x;      /* [rows][width] */
    const float *weight; /* [width]; unused by silu */
    float *out;          /* [rows][width] */
    count rows, width;
    float epsilon;
};

/* [rows][heads][width], with the first two strides given in elements. */
struct heads {
    const float *data;
    count row_stride, head_stride;
};

struct attention {
    struct heads q, k, v;
    float *out;           /* [rows][heads][width] */
    bf16 *keys, *values;  /* one layer of the pool: [kv_heads][slots][width] */
    const int32_t *table; /* the sequences' slots, end to end */
    const int32_t *base;  /* [rows]: where the row's sequence starts in `table` */
    const int32_t *index; /* [rows]: the row's place in its sequence, ascending within one */
    const int32_t *watch; /* [rows]: the row's line in `mass`, or -1 */
    float *mass;          /* [watched rows][kv_heads][mass_width]: squared weights are added */
    count rows, heads, kv_heads, width, slots, mass_width, window;
    float scale;
    const float *sinks; /* [heads]: a score that takes weight and has no value; or NULL */
    float cap;          /* scores approach it smoothly, unless it is 0 */
    /* For KV that is written already and comes in parts, or else NULL and zeros. A call takes the
     * places from `first` up to `last`. After all parts, each comes again with `weighs`, for `mass`. */
    float *state; /* [rows][heads][STATE + the width in whole GROUPs] */
    count first, last, weighs;
};

struct move {
    bf16 *pool;                     /* [layers][2][kv_heads][slots][width] */
    const int32_t *source, *target; /* [tokens] */
    const float *cos, *sin;         /* [tokens][half] */
    count layers, kv_heads, slots, width, tokens, half;
};

struct grouped {
    bf16 *pool;                  /* [layers][2][kv_heads][slots][width] */
    const int32_t *slot, *group; /* [tokens] */
    const float *cos, *sin;      /* [tokens][half] */
    count layers, kv_heads, slots, width, tokens, half;
    float *vectors; /* [layers][2][kv_heads][groups][width] */
    count groups;
};

struct dense {
    float *x;               /* [rows][hidden], replaced by the layer's output */
    const float *cos, *sin; /* [rows][width] */
    float *narrow, *wide;   /* scratch */
    count only_kv;          /* stop once the KV is written */
    const float *first_norm, *second_norm;
    float epsilon;
    struct matrix qkv, o, gate_up, down; /* a joined matrix keeps each part's padding */
    struct attention attention;          /* without q, k, v and out */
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
