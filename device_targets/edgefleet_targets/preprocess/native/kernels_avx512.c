/* AVX-512 for the one kernel in which most of the time goes. The rest of its set is AVX2's. */
#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define AVX512 __attribute__((target("avx512bw")))

/* As AVX2's, for up to 128 bytes. A byte that `masks` leaves out is neither read nor written. */
AVX512 __attribute__((always_inline)) static inline void
coarse_128(const uint8_t *src, ptrdiff_t stride, const int16_t *weights, int taps, uint8_t *dst,
           const __mmask64 masks[2], int vectors) {
    const __m512i middle = _mm512_set1_epi8(-128);
    __m512i low[2], high[2];
    for (int v = 0; v < vectors; v++) low[v] = high[v] = _mm512_set1_epi16(128);
    for (int t = 0; t < taps; t += 2) {
        const uint8_t *row = src + t * stride, *next = t + 1 < taps ? row + stride : row;
        __m512i pair = _mm512_set1_epi16(ef_coarse_pair(weights, t, taps));
        for (int v = 0; v < vectors; v++) {
            ef_prefetch(src, stride, taps + t / 2, 64 * v);
            __m512i a = _mm512_xor_si512(_mm512_maskz_loadu_epi8(masks[v], row + 64 * v), middle);
            __m512i b = _mm512_xor_si512(_mm512_maskz_loadu_epi8(masks[v], next + 64 * v), middle);
            __m512i lows = _mm512_unpacklo_epi8(a, b), highs = _mm512_unpackhi_epi8(a, b);
            low[v] = _mm512_add_epi16(low[v], _mm512_maddubs_epi16(pair, lows));
            high[v] = _mm512_add_epi16(high[v], _mm512_maddubs_epi16(pair, highs));
        }
    }
    for (int v = 0; v < vectors; v++) {
        __m512i lows = _mm512_srai_epi16(low[v], 8), highs = _mm512_srai_epi16(high[v], 8);
        __m512i bytes = _mm512_xor_si512(_mm512_packs_epi16(lows, highs), middle);
        _mm512_mask_storeu_epi8(dst + 64 * v, masks[v], bytes);
    }
}

AVX512 void ef_avx512_blend_coarse(const uint8_t *src, ptrdiff_t stride, const int16_t *weights,
                                   int taps, uint8_t *dst, size_t n) {
    const __mmask64 all = ~0ULL, last = all >> (-n % 64);
    size_t i = 0;
    for (; i + 128 < n; i += 128)
        coarse_128(src + i, stride, weights, taps, dst + i, (__mmask64[]){all, all}, 2);
    if (n - i > 64)
        coarse_128(src + i, stride, weights, taps, dst + i, (__mmask64[]){all, last}, 2);
    else if (n > i)
        coarse_128(src + i, stride, weights, taps, dst + i, (__mmask64[]){last, 0}, 1);
}
#endif
