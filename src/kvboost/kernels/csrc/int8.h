/* int8 arithmetic: rounding activations, and each instruction set's dot product.
 *
 * A dot product adds, in each 32-bit lane, four weights of one output times four activations. Its
 * sums are exact, so every instruction set gives the same integers.
 *
 * Weights are `narrow` or wide. Narrow ones are unsigned and have at most 6 bits; the dot product
 * subtracts the middle of their range. Wide ones are signed bytes. */
#pragma once
#include "vector.h"

typedef int8_t bytes __attribute__((vector_size(4 * LANES)));
typedef int8_t quarters __attribute__((vector_size(LANES)));

#if defined(X86)
typedef long long x86_ints __attribute__((vector_size(4 * LANES)));
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define VNNI 1
#elif defined(X86)
/* Without VNNI, products come in pairs of 16 bits, and narrow ones are summed at that width. The
 * sum may wrap, but ends in range: half a sub-block times the middle times 127 is below 2^15. */
#define SUMS_PAIRS 1
#endif

/* KEEP holds a sum in its register, where the compiler would reorder the additions and spill. */
#if defined(KEEP)
#elif defined(X86)
#define KEEP(x) __asm__("" : "+v"(x))
#elif defined(__aarch64__)
#define KEEP(x) __asm__("" : "+w"(x))
#else
#define KEEP(x)
#endif

/* What a sub-block of activations adds up to. */
struct total {
    float scaled;
    int32_t negated; /* of the integers; with SUMS_PAIRS, apart for the two halves of a lane */
};

/* CHUNK inputs of one row, rounded to int8 with a scale for every 32. */
struct int8_row {
    _Alignas(64) int8_t quants[CHUNK];
    float scale[CHUNK / 32];
    struct total of_32[CHUNK / 32], of_16[CHUNK / 16];
};

INLINE ints larger_ints(ints a, ints b) {
#if defined(X86)
    return (ints)X86(max_epi32)((x86_ints)a, (x86_ints)b);
#else
    return (ints)blend((words)(a > b), (floats)a, (floats)b);
#endif
}

/* Sums 16 quants: the first two of every four, and apart from them the last two. */
INLINE void sum_pairs(const int8_t *quants, int sums[2]) {
    typedef int16_t eight __attribute__((vector_size(16)));
    typedef uint16_t unsigned_eight __attribute__((vector_size(16)));
    typedef int16_t four __attribute__((vector_size(8)));
    union { eight whole; four half[2]; } x;
    memcpy(&x, quants, sizeof x);
    x.whole = ((eight)((unsigned_eight)x.whole << 8) >> 8) + (x.whole >> 8);
    const four folded = x.half[0] + x.half[1];
    sums[0] = folded[0] + folded[2], sums[1] = folded[1] + folded[3];
}

INLINE struct total total_of(int first, int second, float scale) {
#if defined(SUMS_PAIRS)
    return (struct total){scale * (first + second), (int32_t)((uint16_t)-first | (uint32_t)-second << 16)};
#else
    return (struct total){scale * (first + second), -(first + second)};
#endif
}

INLINE void store_low_bytes(int8_t *to, const words x[32 / LANES]) {
#if defined(X86) && LANES == 8 /* the compiler's own narrowing goes lane by lane */
    __m256i masked[4];
    UNROLL for (int v = 0; v < 4; v++) masked[v] = (__m256i)(x[v] & 0xff);
    const __m256i mixed = _mm256_packus_epi16(_mm256_packus_epi32(masked[0], masked[1]),
                                              _mm256_packus_epi32(masked[2], masked[3]));
    store(to, (floats)_mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
#else
    UNROLL for (int v = 0; v < 32 / LANES; v++) {
        const quarters low = __builtin_convertvector(x[v], quarters);
        memcpy(to + v * LANES, &low, sizeof low);
    }
#endif
}

/* Rounds `n` activations. One that is not finite makes its scale, and so the outputs, not finite. */
static void round_to_int8(const float *x, count n, struct int8_row *to) {
    for (count b = 0; b < n / 32; b++) {
        ints top = (ints)splat(1e-30f); /* compared as integers, so that a NaN wins */
        UNROLL for (int k = 0; k < 32; k += LANES) top = larger_ints(top, (ints)load(x + 32 * b + k) & 0x7fffffff);
        UNROLL for (int lanes = LANES; lanes > 1; lanes /= 2)
            top = larger_ints((ints)zip_low((floats)top, (floats)top), (ints)zip_high((floats)top, (floats)top));
        to->scale[b] = ((floats)top)[0] / 127;
    }
    for (count b = 0; b < n / 32; b++) {
        const float inverse = 1 / to->scale[b], to_integer = 0x1.8p23f; /* rounds into the low bits */
        words rounded[32 / LANES];
        UNROLL for (int v = 0; v < 32 / LANES; v++) rounded[v] = (words)(load(x + 32 * b + v * LANES) * inverse + to_integer);
        store_low_bytes(to->quants + 32 * b, rounded);
    }
    for (count b = 0; b < n / 32; b++) {
        int sums[2][2];
        for (int half = 0; half < 2; half++) {
            sum_pairs(to->quants + 32 * b + 16 * half, sums[half]);
            to->of_16[2 * b + half] = total_of(sums[half][0], sums[half][1], to->scale[b]);
        }
        to->of_32[b] = total_of(sums[0][0] + sums[1][0], sums[0][1] + sums[1][1], to->scale[b]);
    }
}

INLINE words splat_word(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word + (words){0};
}

INLINE words look_up(const int8_t table[16], words index) {
#if defined(X86) && LANES == 16
    return (words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table)), (x86_ints)index);
#elif defined(X86)
    return (words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table)), (x86_ints)index);
#elif defined(__aarch64__)
    return (words)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)index);
#else
    bytes values;
    for (int i = 0; i < 4 * LANES; i++) values[i] = table[((bytes)index)[i]];
    return (words)values;
#endif
}

/* Returns wide weights as `dot` takes them. VNNI needs them unsigned, like narrow ones. */
INLINE words wide_operand(words weights) {
#if defined(VNNI)
    return weights ^ 0x80808080;
#else
    return weights;
#endif
}

/* Returns the value with which a sum starts, which subtracts the middle from every weight. */
INLINE ints dot_start(const struct total *x, const int narrow, int bits) {
#if defined(VNNI)
    return (ints)(splat_word(&x->negated) << (narrow ? bits - 1 : 7));
#elif defined(SUMS_PAIRS)
    return narrow ? (ints)((shorts)splat_word(&x->negated) << (bits - 1)) : (ints){0};
#else
    return narrow ? (ints)(splat_word(&x->negated) << (bits - 1)) : (ints){0};
#endif
}

#if defined(SUMS_PAIRS)
INLINE ints add_halves(x86_ints pairs) { return (ints)X86(madd_epi16)(pairs, X86(set1_epi16)(1)); }
#endif

INLINE ints dot(ints sum, words weights, words x, const int narrow) {
#if defined(__AVX512VNNI__)
    return (ints)_mm512_dpbusd_epi32((x86_ints)sum, (x86_ints)weights, (x86_ints)x);
#elif defined(VNNI)
    return (ints)_mm256_dpbusd_avx_epi32((x86_ints)sum, (x86_ints)weights, (x86_ints)x);
#elif defined(SUMS_PAIRS)
    const x86_ints w = (x86_ints)weights, a = (x86_ints)x;
    if (narrow) return (ints)((shorts)sum + (shorts)X86(maddubs_epi16)(w, a));
    /* One factor must be unsigned, so the sign of each weight moves to its activation. */
#if LANES == 16
    const x86_ints signed_a = _mm512_mask_sub_epi8(a, _mm512_movepi8_mask(w), _mm512_setzero_si512(), a);
#else
    const x86_ints signed_a = _mm256_sign_epi8(a, w);
#endif
    return sum + add_halves(X86(maddubs_epi16)(X86(abs_epi8)(w), signed_a));
#elif defined(__ARM_FEATURE_DOTPROD)
    return (ints)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)x);
#elif defined(__aarch64__)
    const int8x16_t w = (int8x16_t)weights, a = (int8x16_t)x;
    return (ints)vpadalq_s16((int32x4_t)sum, vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(a)), vmull_high_s8(w, a)));
#else
    typedef int16_t pairs __attribute__((vector_size(4 * LANES)));
    const pairs even = ((pairs)((shorts)weights << 8) >> 8) * ((pairs)((shorts)x << 8) >> 8);
    const ints both = (ints)(even + ((pairs)weights >> 8) * ((pairs)x >> 8));
    return sum + ((ints)((words)both << 16) >> 16) + (both >> 16);
#endif
}

INLINE ints dot_end(ints sum, const int narrow) {
#if defined(SUMS_PAIRS)
    if (narrow) return add_halves((x86_ints)sum);
#endif
    return sum;
}
