/* NEON kernels for any 64-bit ARM processor. */
#include "kernels.h"

#if defined(__aarch64__)
#include <arm_neon.h>

/* Running sums for 16 bytes. */
typedef struct {
    int32x4_t part[4];
} sums;

static inline sums start(int32_t value) {
    int32x4_t v = vdupq_n_s32(value);
    return (sums){{v, v, v, v}};
}

static inline sums add_row(sums s, const uint8_t *row, int16_t weight) {
    uint8x16_t bytes = vld1q_u8(row);
    int16x8_t low = vreinterpretq_s16_u16(vmovl_u8(vget_low_u8(bytes)));
    int16x8_t high = vreinterpretq_s16_u16(vmovl_high_u8(bytes));
    s.part[0] = vmlal_n_s16(s.part[0], vget_low_s16(low), weight);
    s.part[1] = vmlal_high_n_s16(s.part[1], low, weight);
    s.part[2] = vmlal_n_s16(s.part[2], vget_low_s16(high), weight);
    s.part[3] = vmlal_high_n_s16(s.part[3], high, weight);
    return s;
}

/* A macro, because the shift must be a constant. It rounds, then saturates. */
#define NARROW(a, b, bits) vqrshrun_high_n_s32(vqrshrun_n_s32(a, bits), b, bits)
#define TO_BYTES(s, bits)                                           \
    vqmovn_high_u16(vqmovn_u16(NARROW(s.part[0], s.part[1], bits)), \
                    NARROW(s.part[2], s.part[3], bits))

/* 32 bytes at a time: eight independent sums keep the multipliers busy. */
__attribute__((always_inline)) static inline void
blend_32(const uint8_t *src, ptrdiff_t stride, const int16_t *weights, int taps, uint8_t *dst) {
    sums left = start(0), right = start(0);
    for (int t = 0; t < taps; t++) {
        left = add_row(left, src + t * stride, weights[t]);
        right = add_row(right, src + t * stride + 16, weights[t]);
    }
    vst1q_u8(dst, TO_BYTES(left, EF_WEIGHT_BITS));
    vst1q_u8(dst + 16, TO_BYTES(right, EF_WEIGHT_BITS));
}

static void blend(const uint8_t *src, ptrdiff_t stride, const int16_t *weights, int taps,
                  uint8_t *dst, size_t n) {
    if (n < 32) {
        ef_scalar.blend(src, stride, weights, taps, dst, n);
        return;
    }
    for (size_t i = 0; i + 32 < n; i += 32) blend_32(src + i, stride, weights, taps, dst + i);
    /* The last vector overlaps the one before it, rather than read past the row. */
    blend_32(src + n - 32, stride, weights, taps, dst + n - 32);
}

/* 96 bytes at a time, which is a band's run of RGB. */
__attribute__((always_inline)) static inline void
coarse_96(const uint8_t *src, ptrdiff_t stride, const int16_t *weights, int taps, uint8_t *dst,
          int vectors) {
    uint16x8_t low[6], high[6];
    for (int v = 0; v < vectors; v++) low[v] = high[v] = vdupq_n_u16(0);
    for (int t = 0; t < taps; t++) {
        uint8x16_t weight = vdupq_n_u8((uint8_t)(weights[t] >> EF_COARSE_SHIFT));
        ef_prefetch(src, stride, taps + t / 2, 64 * (t % 2));
        for (int v = 0; v < vectors; v++) {
            uint8x16_t bytes = vld1q_u8(src + t * stride + 16 * v);
            low[v] = vmlal_u8(low[v], vget_low_u8(bytes), vget_low_u8(weight));
            high[v] = vmlal_high_u8(high[v], bytes, weight);
        }
    }
    for (int v = 0; v < vectors; v++)
        vst1q_u8(dst + 16 * v, vrshrn_high_n_u16(vrshrn_n_u16(low[v], 8), high[v], 8));
}

static void blend_coarse(const uint8_t *src, ptrdiff_t stride, const int16_t *weights, int taps,
                         uint8_t *dst, size_t n) {
    if (n < 32) {
        ef_scalar.blend(src, stride, weights, taps, dst, n);
        return;
    }
    size_t i = 0;
    for (; i + 96 <= n; i += 96) coarse_96(src + i, stride, weights, taps, dst + i, 6);
    for (; i + 32 <= n; i += 32) coarse_96(src + i, stride, weights, taps, dst + i, 2);
    if (i < n) coarse_96(src + n - 32, stride, weights, taps, dst + n - 32, 2);
}

static inline void transpose_16(const uint8_t *src, size_t src_stride, uint8_t *dst,
                                size_t dst_stride) {
    uint8x16_t rows[16], next[16];
    for (size_t y = 0; y < 16; y++) rows[y] = vld1q_u8(src + y * src_stride);
    /* Four perfect shuffles transpose 16 by 16. */
    for (int round = 0; round < 4; round++) {
        for (int k = 0; k < 8; k++) {
            next[2 * k] = vzip1q_u8(rows[k], rows[k + 8]);
            next[2 * k + 1] = vzip2q_u8(rows[k], rows[k + 8]);
        }
        for (int k = 0; k < 16; k++) rows[k] = next[k];
    }
    for (size_t x = 0; x < 16; x++) vst1q_u8(dst + x * dst_stride, rows[x]);
}

static void transpose(const uint8_t *src, size_t src_stride, uint8_t *dst, size_t dst_stride) {
    for (size_t y = 0; y < EF_TILE; y += 16)
        for (size_t x = 0; x < EF_TILE; x += 16)
            transpose_16(src + y * src_stride + x, src_stride, dst + x * dst_stride + y,
                         dst_stride);
}

static void mix(const uint8_t *a, const uint8_t *b, const uint8_t *c, const int32_t row[4],
                uint8_t *dst, size_t n) {
    const int16_t weights[3] = {(int16_t)row[0], (int16_t)row[1], (int16_t)row[2]};
    const sums constant = start(row[3]);
    for (size_t i = 0; i < n; i += 16) {
        sums s = add_row(constant, a + i, weights[0]);
        s = add_row(add_row(s, b + i, weights[1]), c + i, weights[2]);
        vst1q_u8(dst + i, TO_BYTES(s, EF_MIX_BITS));
    }
}

static void normalise(const uint8_t *levels, float scale, float bias, float *dst, size_t n) {
    float32x4_t biases = vdupq_n_f32(bias);
    size_t i = 0;
    for (; i + 8 <= n; i += 8) {
        uint16x8_t wide = vmovl_u8(vld1_u8(levels + i));
        float32x4_t low = vcvtq_f32_u32(vmovl_u16(vget_low_u16(wide)));
        float32x4_t high = vcvtq_f32_u32(vmovl_high_u16(wide));
        vst1q_f32(dst + i, vaddq_f32(vmulq_n_f32(low, scale), biases));
        vst1q_f32(dst + i + 4, vaddq_f32(vmulq_n_f32(high, scale), biases));
    }
    ef_scalar.normalise(levels + i, scale, bias, dst + i, n - i);
}

const ef_kernels ef_neon = {"neon", blend, blend_coarse, transpose, mix, normalise};
#endif
