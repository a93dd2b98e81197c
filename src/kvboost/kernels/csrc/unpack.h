/* Reads packed quantized weights, as their `struct quant_format` describes them.
 *
 * Every format becomes the same thing: for each sub-block of each output, integer weights, a scale
 * and an offset. A weight's value is scale * (its integer, less the middle if narrow) + offset. */
#pragma once
#include "int8.h"

/* The ways to read integer weights. The compiler makes a loop for each. */
enum source { ONE_PLANE, TWO_PLANES, CODEBOOK, BYTES, UNPACKED_NARROW, UNPACKED_WIDE };

INLINE enum source source_of(const struct quant_format *f) {
    return f->has_codebook ? CODEBOOK : f->bits == 8 ? BYTES : f->bits > f->low_bits ? TWO_PLANES : ONE_PLANE;
}

INLINE int is_narrow(enum source source) { return source == ONE_PLANE || source == TWO_PLANES || source == UNPACKED_NARROW; }

struct scales {
    _Alignas(64) float scale[GROUP], offset[GROUP];
};

INLINE floats from_integers(const char *from, const int is_signed) {
#if defined(X86)
    __m128i some = {0};
    memcpy(&some, from, LANES);
    const ints wide = (ints)(is_signed ? X86(cvtepi8_epi32)(some) : X86(cvtepu8_epi32)(some));
#else
    quarters some;
    memcpy(&some, from, LANES);
    const ints wide = __builtin_convertvector(some, ints) & (is_signed ? -1 : 0xff);
#endif
    return __builtin_convertvector(wide, floats);
}

#define EACH_COLUMN UNROLL for (int c = 0; c < GROUP; c += LANES)

/* Reads a block's own scale, and its min or zero point as an offset. */
INLINE void read_block_scales(const struct quant_format *f, const char *block, struct scales *to) {
    const float middle = 1 << (f->bits - 1);
    switch (f->scale_type) {
    case SCALE_F16: EACH_COLUMN store(to->scale + c, from_f16(load_halves(block + 2 * c, LANES))); break;
    case SCALE_BF16: EACH_COLUMN store(to->scale + c, from_bf16(load_halves(block + 2 * c, LANES))); break;
    case SCALE_F32: EACH_COLUMN store(to->scale + c, load(block + 4 * c)); break;
    default: EACH_COLUMN store(to->scale + c, (floats)(__builtin_convertvector(from_integers(block + c, 0), ints) << 23) / 2);
    }
    if (f->zero) {
        EACH_COLUMN store(to->offset + c, load(to->scale + c) * (middle - from_integers(block + f->zero + c, 0)));
    } else if (f->min && f->sub_scales) {
        EACH_COLUMN store(to->offset + c, -from_f16(load_halves(block + f->min + 2 * c, LANES)));
    } else if (f->min) {
        EACH_COLUMN store(to->offset + c, load(to->scale + c) * middle - from_f16(load_halves(block + f->min + 2 * c, LANES)));
    }
}

/* Applies one sub-block's sub-scales and sub-mins to the scales of its block. */
INLINE void read_sub_scales(const struct quant_format *f, const char *block, count sub_block,
                            const struct scales *of_block, struct scales *to) {
    const char *sub_scales = block + f->sub_scales + sub_block * GROUP, *sub_mins = block + f->sub_mins + sub_block * GROUP;
    const floats middle = splat(1 << (f->bits - 1));
    if (!f->min) {
        EACH_COLUMN store(to->scale + c, load(of_block->scale + c) * from_integers(sub_scales + c, 1));
    } else if (f->sub_mins) {
        EACH_COLUMN {
            IN_ORDER(); /* or the loads that all branches share come first, and spill */
            const floats scale = load(of_block->scale + c) * from_integers(sub_scales + c, 1);
            store(to->scale + c, scale);
            store(to->offset + c, fused(scale, middle, load(of_block->offset + c) * from_integers(sub_mins + c, 1)));
        }
    } else {
        EACH_COLUMN {
            const ints both = __builtin_convertvector(from_integers(sub_scales + c, 0), ints);
            const floats scale = load(of_block->scale + c) * __builtin_convertvector(both & 15, floats);
            store(to->scale + c, scale);
            store(to->offset + c, fused(scale, middle, load(of_block->offset + c) * __builtin_convertvector(both >> 4, floats)));
        }
    }
}

/* Where four consecutive weights of each of a GROUP of outputs are, and how to take them out. */
struct reader {
    const char *low, *high;
    words low_shift, high_shift;
};

INLINE struct reader reader_of(const struct quant_format *f, const char *block, count word, const enum source source) {
    if (source >= UNPACKED_NARROW) return (struct reader){block + word * 4 * GROUP};
    const struct place *low = &f->low[word], *high = &f->high[word];
    return (struct reader){block + low->start, block + high->start, splat_word(&low->shift), splat_word(&high->shift)};
}

struct masks {
    words low, high, low_bits;
};

INLINE struct masks masks_of(const struct quant_format *f) {
    const uint32_t low = (1u << f->low_bits) - 1, high = (1u << (f->bits - f->low_bits)) - 1;
    return (struct masks){low * 0x01010101 + (words){0}, high * 0x01010101 + (words){0}, splat_word(&f->low_bits)};
}

/* Shifts by a count in each lane, which costs one instruction; one count for all lanes costs two. */
INLINE words shift_right(words x, words counts) {
#if defined(X86)
    return (words)X86(srlv_epi32)((x86_ints)x, (x86_ints)counts);
#else
    return x >> counts;
#endif
}

/* Returns four weights of each of LANES outputs, as `dot` takes them. */
INLINE words read_weights(const struct quant_format *f, struct reader r, struct masks masks, int column, const enum source source) {
    const words stored = (words)load(r.low + 4 * column);
    if (source >= UNPACKED_NARROW) return stored;
    if (source == BYTES) return wide_operand(stored);
    const words low = shift_right(stored, r.low_shift) & masks.low;
    if (source == CODEBOOK) return wide_operand(look_up(f->codebook, low));
    if (source == ONE_PLANE) return low;
    return low | (shift_right((words)load(r.high + 4 * column), r.high_shift) & masks.high) << masks.low_bits;
}

/* CHUNK inputs of a GROUP of outputs, with one byte for each weight. */
struct unpacked {
    _Alignas(64) char weights[CHUNK / 4][GROUP][4];
    struct scales scales[CHUNK / 16];
};

INLINE void unpack_as(const struct quant_format *f, const char *block, count depth, struct unpacked *to, const enum source source) {
    const struct masks masks = masks_of(f);
    const count sub_blocks = f->block / f->sub_block;
    struct scales *scales = to->scales;
    for (count k = 0; k < depth; k += f->block, block += f->block_bytes) {
        struct scales of_block;
        read_block_scales(f, block, &of_block);
        for (count sub_block = 0; sub_block < sub_blocks; sub_block++, scales++)
            if (f->sub_scales) read_sub_scales(f, block, sub_block, &of_block, scales);
            else *scales = of_block;
        for (count word = 0; word < f->block / 4; word++) {
            const struct reader reader = reader_of(f, block, word, source);
            EACH_COLUMN store(to->weights[k / 4 + word][c], (floats)read_weights(f, reader, masks, c, source));
        }
    }
}

static void unpack(const struct quant_format *f, const char *block, count depth, struct unpacked *to) {
    switch (source_of(f)) {
    case ONE_PLANE: unpack_as(f, block, depth, to, ONE_PLANE); break;
    case TWO_PLANES: unpack_as(f, block, depth, to, TWO_PLANES); break;
    case CODEBOOK: unpack_as(f, block, depth, to, CODEBOOK); break;
    default: unpack_as(f, block, depth, to, BYTES);
    }
}
