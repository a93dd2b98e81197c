/* The x86 intrinsics that the kernels use, in plain C, after the operations in Intel's manual.
 * With this header the AVX-512, VNNI and AMX variants run on any processor. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define KEEP(x)
#if defined(__AVX512F__)
#define SIZE 64
#define NAME(name) _mm512_##name
#else
#define SIZE 32
#define NAME(name) _mm256_##name
#endif
#define VECTOR(name, type, size) typedef type name __attribute__((vector_size(size)))
VECTOR(__m128i, long long, 16);
VECTOR(__m256i, long long, 32);
VECTOR(__m512bh, short, 64);
VECTOR(reg, long long, SIZE);
VECTOR(half_reg, long long, SIZE / 2);
VECTOR(f32, float, SIZE);
VECTOR(i32, int32_t, SIZE);
VECTOR(u32, uint32_t, SIZE);
VECTOR(i16, int16_t, SIZE);
VECTOR(i8, int8_t, SIZE);
VECTOR(u8, uint8_t, SIZE);
VECTOR(half_u16, uint16_t, SIZE / 2);
VECTOR(small_i8, int8_t, 16);

/* Defines a function whose result has `element` in each lane i of the type `lanes`. */
#define LANEWISE(result, name, parameters, lanes, element)                          \
    static __attribute__((noinline, unused)) result name parameters {               \
        lanes out;                                                                  \
        for (int i = 0; i < (int)(sizeof out / sizeof out[0]); i++) out[i] = element; \
        return (result)out;                                                         \
    }

static inline int clamped(int x, int low, int high) { return x < low ? low : x > high ? high : x; }
static inline float of_bits(uint32_t bits) { return (union { uint32_t u; float f; }){bits}.f; }
static inline float of_bf16(uint16_t x) { return x & 0x7f80 ? of_bits((uint32_t)x << 16) : 0; }
static inline float of_f16(uint16_t x) {
    const int exponent = x >> 10 & 31, fraction = x & 1023;
    const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                      : ldexpf(exponent ? 1024 + fraction : 2 * fraction, exponent - 25);
    return x >> 15 ? -size : size;
}
static inline int dot_of_four(reg a, reg b, int at) {
    int sum = 0;
    for (int i = at; i < at + 4; i++) sum += ((u8)a)[i] * ((i8)b)[i];
    return sum;
}

LANEWISE(f32, NAME(fmadd_ps), (f32 a, f32 b, f32 c), f32, fmaf(a[i], b[i], c[i]))
LANEWISE(f32, NAME(max_ps), (f32 a, f32 b), f32, a[i] > b[i] ? a[i] : b[i])
LANEWISE(f32, NAME(cvtph_ps), (half_reg a), f32, of_f16(((half_u16)a)[i]))
LANEWISE(reg, NAME(cvtepu16_epi32), (half_reg a), i32, ((half_u16)a)[i])
LANEWISE(reg, NAME(cvtepi8_epi32), (__m128i a), i32, ((small_i8)a)[i])
LANEWISE(reg, NAME(cvtepu8_epi32), (__m128i a), i32, (uint8_t)((small_i8)a)[i])
LANEWISE(reg, NAME(max_epi32), (reg a, reg b), i32, ((i32)a)[i] > ((i32)b)[i] ? ((i32)a)[i] : ((i32)b)[i])
LANEWISE(reg, NAME(srlv_epi32), (reg a, reg n), u32, ((u32)n)[i] < 32 ? ((u32)a)[i] >> ((u32)n)[i] : 0)
LANEWISE(reg, NAME(shuffle_epi8), (reg a, reg n), i8, ((i8)n)[i] < 0 ? 0 : ((i8)a)[i / 16 * 16 + (((i8)n)[i] & 15)])
LANEWISE(reg, NAME(abs_epi8), (reg a), u8, abs(((i8)a)[i]))
LANEWISE(reg, NAME(set1_epi16), (short x), i16, x)
LANEWISE(reg, NAME(madd_epi16), (reg a, reg b), i32, ((i16)a)[2 * i] * ((i16)b)[2 * i] + ((i16)a)[2 * i + 1] * ((i16)b)[2 * i + 1])
LANEWISE(reg, NAME(maddubs_epi16), (reg a, reg b), i16,
         clamped(((u8)a)[2 * i] * ((i8)b)[2 * i] + ((u8)a)[2 * i + 1] * ((i8)b)[2 * i + 1], -32768, 32767))
LANEWISE(reg, NAME(dpbusd_epi32), (reg sum, reg a, reg b), i32, ((i32)sum)[i] + dot_of_four(a, b, 4 * i))
LANEWISE(reg, repeat_128, (__m128i a), reg, a[i % 2])
LANEWISE(__m128i, _mm_loadu_si128, (const void *from), small_i8, ((const int8_t *)from)[i])

#if SIZE == 32
#define _mm256_dpbusd_avx_epi32 _mm256_dpbusd_epi32
#define _mm256_broadcastsi128_si256 repeat_128
#define _mm256_setr_epi32(...) ((reg)(i32){__VA_ARGS__})
LANEWISE(reg, _mm256_permutevar8x32_epi32, (reg a, reg n), i32, ((i32)a)[((i32)n)[i] & 7])
LANEWISE(reg, _mm256_packus_epi32, (reg a, reg b), i16, clamped(((i32)(i & 4 ? b : a))[i / 8 * 4 + i % 4], 0, 65535))
LANEWISE(reg, _mm256_packus_epi16, (reg a, reg b), u8, clamped(((i16)(i & 8 ? b : a))[i / 16 * 8 + i % 8], 0, 255))
#else
#define _mm512_broadcast_i32x4 repeat_128
#define _mm512_setzero_si512() ((reg){0})
LANEWISE(reg, _mm512_set1_epi32, (int x), i32, x)
LANEWISE(reg, _mm512_mask_sub_epi8, (reg rest, uint64_t mask, reg a, reg b), i8,
         mask >> i & 1 ? ((i8)a)[i] - ((i8)b)[i] : ((i8)rest)[i])
LANEWISE(half_reg, _mm512_cvtneps_pbh, (f32 a), half_u16, (((u32)a)[i] + 0x7fff + (((u32)a)[i] >> 16 & 1)) >> 16)
LANEWISE(f32, _mm512_dpbf16_ps, (f32 sum, __m512bh a, __m512bh b), f32,
         fmaf(of_bf16(a[2 * i]), of_bf16(b[2 * i]), fmaf(of_bf16(a[2 * i + 1]), of_bf16(b[2 * i + 1]), sum[i])))

static inline uint64_t _mm512_movepi8_mask(reg a) {
    uint64_t mask = 0;
    for (int i = 0; i < 64; i++) mask |= (uint64_t)(((i8)a)[i] < 0) << i;
    return mask;
}

/* AMX. Where a processor would raise an exception, these abort. */
static _Thread_local struct tile {
    int rows, bytes;
    union { int8_t i8[16][64]; uint8_t u8[16][64]; uint16_t u16[16][32]; int32_t i32[16][16]; float f32[16][16]; };
} tile_registers[8];

static inline void _tile_release(void) { memset(tile_registers, 0, sizeof tile_registers); }

static inline void _tile_loadconfig(const void *from) {
    const uint8_t *config = from;
    _tile_release();
    for (int i = 0; i < 64; i++)
        if (!(i >= 16 && i < 32) && !(i >= 48 && i < 56) && config[i] != (i == 0)) abort();
    for (int t = 0; t < 8; t++) {
        tile_registers[t].bytes = config[16 + 2 * t] | config[17 + 2 * t] << 8, tile_registers[t].rows = config[48 + t];
        if (tile_registers[t].bytes > 64 || tile_registers[t].rows > 16) abort();
    }
}

static inline struct tile *configured(int t) { return tile_registers[t].rows && tile_registers[t].bytes % 4 == 0 ? &tile_registers[t] : (abort(), tile_registers); }
static inline void _tile_zero(int t) { memset(configured(t)->i8, 0, sizeof tile_registers->i8); }

static inline void _tile_loadd(int t, const void *from, long stride) {
    _tile_zero(t);
    for (int r = 0; r < tile_registers[t].rows; r++) memcpy(tile_registers[t].i8[r], (const char *)from + r * stride, tile_registers[t].bytes);
}

static inline void _tile_stored(int t, void *to, long stride) {
    for (int r = 0; r < configured(t)->rows; r++) memcpy((char *)to + r * stride, tile_registers[t].i8[r], tile_registers[t].bytes);
}

#define TILE_PRODUCT(name, body)                                                        \
    static __attribute__((noinline, unused)) void name(int sums, int left, int right) { \
        struct tile *c = configured(sums), *a = configured(left), *b = configured(right); \
        if (c == a || a == b || b == c || a->rows != c->rows || a->bytes != 4 * b->rows || b->bytes != c->bytes) abort(); \
        for (int m = 0; m < c->rows; m++)                                               \
            for (int n = 0; n < c->bytes / 4; n++) body                                 \
    }

TILE_PRODUCT(_tile_dpbsud, for (int k = 0; k < a->bytes; k++) c->i32[m][n] += a->i8[m][k] * b->u8[k / 4][4 * n + k % 4];)
TILE_PRODUCT(_tile_dpbf16ps, {
    float sum[2] = {0};
    for (int k = 0; k < a->bytes / 2; k++) sum[k % 2] = fmaf(of_bf16(a->u16[m][k]), of_bf16(b->u16[k / 2][2 * n + k % 2]), sum[k % 2]);
    c->f32[m][n] += sum[0] + sum[1];
})
#endif
#undef SIZE
#undef NAME
