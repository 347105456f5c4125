/* The inner loops of preprocessing, once for each instruction set.
 *
 * Kernels know nothing of Python, never allocate, and touch no byte outside the ranges given.
 * Their arithmetic is the same, so every set gives the same bytes. Inputs and outputs never overlap.
 */
#ifndef EF_KERNELS_H
#define EF_KERNELS_H

#include <stddef.h>
#include <stdint.h>

#define EF_WEIGHT_BITS 14
#define EF_COARSE_SHIFT (EF_WEIGHT_BITS - 8)
#define EF_MIX_BITS 13
#define EF_TILE 32

/* dst[i] = sum over t of weights[t] * src[t * stride + i], rounded and clamped to a byte. */
typedef void ef_blend(const uint8_t *src, ptrdiff_t stride, const int16_t *weights, int taps,
                      uint8_t *dst, size_t n);

typedef struct {
    const char *name;

    ef_blend *blend;

    /* The same, for weights that are whole 256ths, from 0 to 255 of them, and add up to one.
     * Their sums fit 16 bits, which halves the work. */
    ef_blend *blend_coarse;

    /* Transposes one square of EF_TILE by EF_TILE bytes. */
    void (*transpose)(const uint8_t *src, size_t src_stride, uint8_t *dst, size_t dst_stride);

    /* dst[i] = row[0] * a[i] + row[1] * b[i] + row[2] * c[i] + row[3], rounded and clamped.
     * The three weights fit 16 bits, and n is a multiple of EF_TILE. */
    void (*mix)(const uint8_t *a, const uint8_t *b, const uint8_t *c, const int32_t row[4],
                uint8_t *dst, size_t n);

    /* dst[i] = levels[i] * scale + bias, with each step rounded: no fused multiply-add. */
    void (*normalise)(const uint8_t *levels, float scale, float bias, float *dst, size_t n);
} ef_kernels;

extern const ef_kernels ef_scalar, ef_avx2, ef_avx512, ef_neon;
ef_blend ef_avx512_blend_coarse;

/* Coarse weights t and t + 1, as two bytes. Past the last tap the weight is zero. */
static inline int16_t ef_coarse_pair(const int16_t *weights, int t, int taps) {
    int upper = t + 1 < taps ? weights[t + 1] << (8 - EF_COARSE_SHIFT) : 0;
    return (int16_t)(weights[t] >> EF_COARSE_SHIFT | upper);
}

/* Fetches a row that the next call will read. The address may lie anywhere: this cannot fault. */
static inline void ef_prefetch(const uint8_t *src, ptrdiff_t stride, int row, int column) {
    __builtin_prefetch((const void *)((uintptr_t)src + (uintptr_t)(row * stride + column)));
}

/* The sets that this processor can run, fastest first, then NULL. */
const ef_kernels *const *ef_available_kernels(void);

#endif
