/* The reference kernels, for any processor. */
#include "kernels.h"

static uint8_t to_byte(int32_t sum, int bits) {
    int32_t value = (sum + (1 << (bits - 1))) >> bits;
    return (uint8_t)(value < 0 ? 0 : value > 255 ? 255 : value);
}

static void blend(const uint8_t *src, ptrdiff_t stride, const int16_t *weights, int taps,
                  uint8_t *dst, size_t n) {
    for (size_t i = 0; i < n; i++) {
        int32_t sum = 0;
        for (int t = 0; t < taps; t++) sum += weights[t] * (src + t * stride)[i];
        dst[i] = to_byte(sum, EF_WEIGHT_BITS);
    }
}

static void transpose(const uint8_t *src, size_t src_stride, uint8_t *dst, size_t dst_stride) {
    for (size_t y = 0; y < EF_TILE; y++)
        for (size_t x = 0; x < EF_TILE; x++) dst[x * dst_stride + y] = src[y * src_stride + x];
}

static void mix(const uint8_t *a, const uint8_t *b, const uint8_t *c, const int32_t row[4],
                uint8_t *dst, size_t n) {
    for (size_t i = 0; i < n; i++)
        dst[i] = to_byte(row[0] * a[i] + row[1] * b[i] + row[2] * c[i] + row[3], EF_MIX_BITS);
}

static void normalise(const uint8_t *levels, float scale, float bias, float *dst, size_t n) {
    for (size_t i = 0; i < n; i++) {
        float scaled = levels[i] * scale;
        dst[i] = scaled + bias;
    }
}

const ef_kernels ef_scalar = {"scalar", blend, blend, transpose, mix, normalise};
