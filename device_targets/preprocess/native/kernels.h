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
#define EF_MIX_BITS 13
#define EF_TILE 32

typedef struct {
    const char *name;

    /* dst[i] = sum over t of weights[t] * src[t * stride + i], rounded and clamped to a byte. */
    void (*blend)(const uint8_t *src, ptrdiff_t stride, const int16_t *weights, int taps,
                  uint8_t *dst, size_t n);

    /* Transposes one square of EF_TILE by EF_TILE bytes. */
    void (*transpose)(const uint8_t *src, size_t src_stride, uint8_t *dst, size_t dst_stride);

    /* dst[i] = row[0] * a[i] + row[1] * b[i] + row[2] * c[i] + row[3], rounded and clamped.
     * The three weights fit 16 bits, and n is a multiple of EF_TILE. */
    void (*mix)(const uint8_t *a, const uint8_t *b, const uint8_t *c, const int32_t row[4],
                uint8_t *dst, size_t n);

    /* dst[i] = levels[i] * scale + bias, with each step rounded: no fused multiply-add. */
    void (*normalise)(const uint8_t *levels, float scale, float bias, float *dst, size_t n);
} ef_kernels;

extern const ef_kernels ef_scalar, ef_avx2, ef_neon;

/* The sets that this processor can run, fastest first, then NULL. */
const ef_kernels *const *ef_available_kernels(void);

#endif
