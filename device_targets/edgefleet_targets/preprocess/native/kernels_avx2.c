/* AVX2 kernels. Only these functions are compiled for AVX2, so the module loads on any x86-64. */
#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#include <string.h>

#define AVX2 __attribute__((target("avx2")))
#define INLINE AVX2 __attribute__((always_inline)) static inline
#define LOAD(p) _mm256_loadu_si256((const __m256i *)(p))
#define STORE(p, v) _mm256_storeu_si256((__m256i *)(p), v)

/* Running sums for 32 bytes, in the order that unpacking leaves and packing undoes. */
typedef struct {
    __m256i part[4];
} sums;

INLINE sums start(int32_t value) {
    __m256i v = _mm256_set1_epi32(value);
    return (sums){{v, v, v, v}};
}

/* Adds two rows at once. `pair` holds the weights of a and b in each 32-bit lane. */
INLINE sums add_pair(sums s, __m256i a, __m256i b, __m256i pair) {
    __m256i zero = _mm256_setzero_si256();
    __m256i low = _mm256_unpacklo_epi8(a, b), high = _mm256_unpackhi_epi8(a, b);
    __m256i wide[4] = {_mm256_unpacklo_epi8(low, zero), _mm256_unpackhi_epi8(low, zero),
                       _mm256_unpacklo_epi8(high, zero), _mm256_unpackhi_epi8(high, zero)};
    for (int k = 0; k < 4; k++)
        s.part[k] = _mm256_add_epi32(s.part[k], _mm256_madd_epi16(wide[k], pair));
    return s;
}

INLINE __m256i to_bytes(sums s, int bits) {
    for (int k = 0; k < 4; k++) s.part[k] = _mm256_srai_epi32(s.part[k], bits);
    return _mm256_packus_epi16(_mm256_packs_epi32(s.part[0], s.part[1]),
                               _mm256_packs_epi32(s.part[2], s.part[3]));
}

INLINE __m256i blend_32(const uint8_t *src, ptrdiff_t stride, const int16_t *weights, int taps) {
    sums s = start(1 << (EF_WEIGHT_BITS - 1));
    int t = 0;
    for (; t + 1 < taps; t += 2) {
        int32_t pair;
        memcpy(&pair, weights + t, sizeof pair);
        const uint8_t *row = src + t * stride;
        s = add_pair(s, LOAD(row), LOAD(row + stride), _mm256_set1_epi32(pair));
    }
    if (t < taps)
        s = add_pair(s, LOAD(src + t * stride), _mm256_setzero_si256(),
                     _mm256_set1_epi16(weights[t]));
    return to_bytes(s, EF_WEIGHT_BITS);
}

AVX2 static void blend(const uint8_t *src, ptrdiff_t stride, const int16_t *weights, int taps,
                       uint8_t *dst, size_t n) {
    if (n < 32) {
        ef_scalar.blend(src, stride, weights, taps, dst, n);
        return;
    }
    for (size_t i = 0; i + 32 < n; i += 32)
        STORE(dst + i, blend_32(src + i, stride, weights, taps));
    /* The last vector overlaps the one before it, rather than read past the row. */
    STORE(dst + n - 32, blend_32(src + n - 32, stride, weights, taps));
}

/* 96 bytes at a time, which is a band's run of RGB. Pixels are moved to -128..127, so that no
 * product can saturate. */
INLINE void coarse_96(const uint8_t *src, ptrdiff_t stride, const int16_t *weights, int taps,
                      uint8_t *dst, int vectors) {
    const __m256i middle = _mm256_set1_epi8(-128);
    __m256i low[3], high[3];
    for (int v = 0; v < vectors; v++) low[v] = high[v] = _mm256_set1_epi16(128);
    for (int t = 0; t < taps; t += 2) {
        const uint8_t *row = src + t * stride, *next = t + 1 < taps ? row + stride : row;
        __m256i pair = _mm256_set1_epi16(ef_coarse_pair(weights, t, taps));
        for (int v = 0; v < vectors; v++) {
            if (v != 1) ef_prefetch(src, stride, taps + t / 2, 32 * v);
            __m256i a = _mm256_xor_si256(LOAD(row + 32 * v), middle);
            __m256i b = _mm256_xor_si256(LOAD(next + 32 * v), middle);
            __m256i lows = _mm256_unpacklo_epi8(a, b), highs = _mm256_unpackhi_epi8(a, b);
            low[v] = _mm256_add_epi16(low[v], _mm256_maddubs_epi16(pair, lows));
            high[v] = _mm256_add_epi16(high[v], _mm256_maddubs_epi16(pair, highs));
        }
    }
    for (int v = 0; v < vectors; v++) {
        __m256i lows = _mm256_srai_epi16(low[v], 8), highs = _mm256_srai_epi16(high[v], 8);
        STORE(dst + 32 * v, _mm256_xor_si256(_mm256_packs_epi16(lows, highs), middle));
    }
}

AVX2 static void blend_coarse(const uint8_t *src, ptrdiff_t stride, const int16_t *weights,
                              int taps, uint8_t *dst, size_t n) {
    if (n < 32) {
        ef_scalar.blend(src, stride, weights, taps, dst, n);
        return;
    }
    size_t i = 0;
    for (; i + 96 <= n; i += 96) coarse_96(src + i, stride, weights, taps, dst + i, 3);
    for (; i + 32 <= n; i += 32) coarse_96(src + i, stride, weights, taps, dst + i, 1);
    if (i < n) coarse_96(src + n - 32, stride, weights, taps, dst + n - 32, 1);
}

AVX2 static void transpose(const uint8_t *src, size_t src_stride, uint8_t *dst,
                           size_t dst_stride) {
    for (size_t left = 0; left < EF_TILE; left += 16) {
        /* Rows y and y + 16 share a register, so each result is one whole output row. */
        __m256i rows[16], next[16];
        for (size_t y = 0; y < 16; y++)
            rows[y] = _mm256_loadu2_m128i((const __m128i *)(src + (y + 16) * src_stride + left),
                                          (const __m128i *)(src + y * src_stride + left));
        /* Four perfect shuffles transpose 16 by 16. */
        for (int round = 0; round < 4; round++) {
            for (int k = 0; k < 8; k++) {
                next[2 * k] = _mm256_unpacklo_epi8(rows[k], rows[k + 8]);
                next[2 * k + 1] = _mm256_unpackhi_epi8(rows[k], rows[k + 8]);
            }
            for (int k = 0; k < 16; k++) rows[k] = next[k];
        }
        for (size_t x = 0; x < 16; x++) STORE(dst + (left + x) * dst_stride, rows[x]);
    }
}

AVX2 static void mix(const uint8_t *a, const uint8_t *b, const uint8_t *c, const int32_t row[4],
                     uint8_t *dst, size_t n) {
    __m256i ab = _mm256_unpacklo_epi16(_mm256_set1_epi16((int16_t)row[0]),
                                       _mm256_set1_epi16((int16_t)row[1]));
    __m256i c_alone = _mm256_set1_epi16((int16_t)row[2]);
    sums constant = start(row[3] + (1 << (EF_MIX_BITS - 1)));
    for (size_t i = 0; i < n; i += 32) {
        sums s = add_pair(constant, LOAD(a + i), LOAD(b + i), ab);
        s = add_pair(s, LOAD(c + i), _mm256_setzero_si256(), c_alone);
        STORE(dst + i, to_bytes(s, EF_MIX_BITS));
    }
}

AVX2 static void normalise(const uint8_t *levels, float scale, float bias, float *dst, size_t n) {
    __m256 scales = _mm256_set1_ps(scale), biases = _mm256_set1_ps(bias);
    size_t i = 0;
    for (; i + 8 <= n; i += 8) {
        __m256i wide = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(levels + i)));
        __m256 scaled = _mm256_mul_ps(_mm256_cvtepi32_ps(wide), scales);
        _mm256_storeu_ps(dst + i, _mm256_add_ps(scaled, biases));
    }
    ef_scalar.normalise(levels + i, scale, bias, dst + i, n - i);
}

const ef_kernels ef_avx2 = {"avx2", blend, blend_coarse, transpose, mix, normalise};
const ef_kernels ef_avx512 = {"avx512", blend, ef_avx512_blend_coarse, transpose, mix, normalise};
#endif
