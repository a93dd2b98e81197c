/* The vector primitives: all that differs between instruction sets. */
#pragma once
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline))
#if defined(UNROLL) /* the tests build faster without it */
#elif defined(__clang__)
/* Given a count, clang 14 unrolls by it before inlining makes the bounds constant, and the sums
 * stay in memory. */
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 24")
#endif
/* Stops the compiler from moving loads and stores across this point. */
#define IN_ORDER() __asm__ volatile("" ::: "memory")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ROUND_UP(n, unit) (((n) + (unit)-1) / (unit) * (unit))

#if defined(__AVX512F__)
#include <immintrin.h>
#define X86(name) _mm512_##name
#define LANES 16
#define REGISTERS 32
#define ACCUMULATORS 24
#define ZIP(i) i, i + 16, i + 1, i + 17, i + 2, i + 18, i + 3, i + 19, \
               i + 4, i + 20, i + 5, i + 21, i + 6, i + 22, i + 7, i + 23
typedef __m256i x86_halves;
#elif defined(__AVX2__)
#include <immintrin.h>
#define X86(name) _mm256_##name
#define LANES 8
#define REGISTERS 16
#define ACCUMULATORS 12
#define ZIP(i) i, i + 8, i + 1, i + 9, i + 2, i + 10, i + 3, i + 11
typedef __m128i x86_halves;
#else
#define LANES 4
#define ZIP(i) i, i + 4, i + 1, i + 5
#if defined(__aarch64__)
#include <arm_neon.h>
#define REGISTERS 32
#define ACCUMULATORS 24
#else
#define REGISTERS 16
#define ACCUMULATORS 10
#endif
#endif

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint16_t shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (words){__VA_ARGS__})
#endif

INLINE floats zip_low(floats a, floats b) { return SHUFFLE(a, b, ZIP(0)); }
INLINE floats zip_high(floats a, floats b) { return SHUFFLE(a, b, ZIP(LANES / 2)); }
INLINE floats splat(float x) { return x - (floats){0}; }

/* Memory. `n` is how many elements are left: a ragged end reads as zeros and is not written,
 * so it takes the same arithmetic as every other element. */

#define COPY_SOME(to, from, n, size)                 \
    if (__builtin_expect((n) >= LANES, 1))           \
        memcpy(to, from, LANES * (size));            \
    else if ((n) > 0)                                \
        memcpy(to, from, (size_t)(n) * (size))

INLINE floats load(const void *from) {
    floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(void *to, floats x) { memcpy(to, &x, sizeof x); }

INLINE floats load_some(const void *from, count n) {
    if (__builtin_expect(n >= LANES, 1)) return load(from);
    floats x = {0};
    COPY_SOME(&x, from, n, 4);
    return x;
}

INLINE void store_some(float *to, floats x, count n) { COPY_SOME(to, &x, n, 4); }

INLINE halves load_halves(const void *from, count n) {
    if (__builtin_expect(n >= LANES, 1)) {
        halves whole; /* apart from `some`, which the compiler keeps in memory */
        memcpy(&whole, from, sizeof whole);
        return whole;
    }
    halves some = {0};
    COPY_SOME(&some, from, n, 2);
    return some;
}

INLINE const float *head_at(struct heads x, count row, count head) {
    return x.data + row * x.row_stride + head * x.head_stride;
}

INLINE void prefetch_bytes(const char *from, count size) {
    for (count at = 0; at < size; at += 64) __builtin_prefetch(from + at, 0, 2);
}

INLINE void *allocate(size_t bytes) { return aligned_alloc(64, ROUND_UP(bytes + 1, 64)); }

/* Arithmetic. The build forbids contraction, so a product is fused only where it says `fused`. */

INLINE floats blend(words mask, floats yes, floats no) {
    return (floats)((mask & (words)yes) | (~mask & (words)no));
}

#if defined(X86)
INLINE floats fused(floats a, floats b, floats c) { return X86(fmadd_ps)(a, b, c); }
INLINE floats larger(floats a, floats b) { return X86(max_ps)(a, b); }
INLINE words widen(halves x) { return (words)X86(cvtepu16_epi32)((x86_halves)x); }
INLINE floats from_f16(halves x) { return X86(cvtph_ps)((x86_halves)x); }
#else
INLINE floats larger(floats a, floats b) { return blend((words)(a > b), a, b); }
INLINE words widen(halves x) { return __builtin_convertvector(x, words); }
#if defined(__aarch64__)
INLINE floats fused(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
INLINE floats from_f16(halves x) { return vcvt_f32_f16((float16x4_t)x); }
#else
INLINE floats fused(floats a, floats b, floats c) { return a * b + c; }
INLINE floats from_f16(halves x) {
    words bits = widen(x);
    return (floats)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}
#endif
#endif

INLINE floats from_bf16(halves x) { return (floats)(widen(x) << 16); }

/* An `operand` is an activation as it meets bfloat16: rounded only if the multiplier needs that. */
#if defined(__AVX512BF16__)
typedef bf16 operand;
INLINE halves to_bf16(floats x) { return (halves)_mm512_cvtneps_pbh(x); }
INLINE void store_operand(operand *to, floats x) {
    halves rounded = to_bf16(x);
    memcpy(to, &rounded, sizeof rounded);
}
#else
typedef float operand;
INLINE halves to_bf16(floats x) { /* to the nearest, and ties to even */
    return __builtin_convertvector(((words)x + 0x7fff + ((words)x >> 16 & 1)) >> 16, halves);
}
INLINE void store_operand(operand *to, floats x) { store(to, x); }
#endif

INLINE void store_bf16(bf16 *to, floats x, count n) {
    halves rounded = to_bf16(x);
    COPY_SOME(to, &rounded, n, 2);
}

/* Every lane of the result holds the answer. */
INLINE floats sum_of_lanes(floats x) {
    UNROLL for (int n = LANES; n > 1; n /= 2) x = zip_low(x, x) + zip_high(x, x);
    return x;
}

INLINE floats largest_lane(floats x) {
    UNROLL for (int n = LANES; n > 1; n /= 2) x = larger(zip_low(x, x), zip_high(x, x));
    return x;
}

INLINE void transpose(floats x[LANES]) {
#if LANES == 8 /* a zip would cross the halves of a register, which takes several instructions */
    floats pairs[8], fours[8];
    UNROLL for (int i = 0; i < 8; i += 2) {
        pairs[i] = SHUFFLE(x[i], x[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        pairs[i + 1] = SHUFFLE(x[i], x[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    UNROLL for (int i = 0; i < 8; i += 2) {
        const int at = i / 4 * 4 + i / 2 % 2;
        fours[i] = SHUFFLE(pairs[at], pairs[at + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        fours[i + 1] = SHUFFLE(pairs[at], pairs[at + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        x[i] = SHUFFLE(fours[i], fours[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        x[i + 4] = SHUFFLE(fours[i], fours[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
#else
    UNROLL for (int n = LANES; n > 1; n /= 2) {
        floats zipped[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = zip_low(x[i], x[i + LANES / 2]);
            zipped[2 * i + 1] = zip_high(x[i], x[i + LANES / 2]);
        }
        UNROLL for (int i = 0; i < LANES; i++) x[i] = zipped[i];
    }
#endif
}

#define LOG2_E 1.44269504f

/* 2^x for x <= 127. It is exactly 1 at 0 and exactly 0 from -127 down, which masking relies on. */
INLINE floats power_of_two(floats x) {
    const float to_integer = 0x1.8p23f + 127; /* leaves the biased exponent in the low bits */
    x = larger(splat(-127), x);
    floats whole = x + to_integer, f = x - (whole - to_integer);
    floats series = splat(1.3333558e-3f); /* ln(2)^n / n! */
    series = fused(series, f, splat(9.6181291e-3f));
    series = fused(series, f, splat(5.5504109e-2f));
    series = fused(series, f, splat(2.4022651e-1f));
    series = fused(series, f, splat(6.9314718e-1f));
    return fused(series, f, splat(1)) * (floats)((words)whole << 23);
}
