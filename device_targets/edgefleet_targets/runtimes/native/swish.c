#include "swish.h"

enum { BLOCK = 128, SHORTEST_PERIOD = 256, LONGEST_PERIOD = 2048 };

size_t ef_swish_period(size_t channels) {
    size_t period = channels;
    while ((period % BLOCK || period < SHORTEST_PERIOD) &&
           period + channels <= LONGEST_PERIOD)
        period += channels;
    return period;
}

ef_swish_plan ef_swish_prepare(const ef_swish_scales *scales, float *room) {
    size_t channels = scales->channels, period = ef_swish_period(channels);
    uint8_t flip = scales->is_signed ? 0x80 : 0;
    float zero = (float)(scales->out_zero ^ flip) + 0.5f; /* The half makes truncation round. */
    ef_swish_plan plan = {period, room, room + period, room + 2 * period, zero, flip, 512};
    for (size_t i = 0; i < channels; i++) {
        plan.slopes[i] = scales->in_scales[i];
        plan.offsets[i] = -(float)(scales->in_zeros[i] ^ flip) * scales->in_scales[i];
        plan.gains[i] = 1 / scales->out_scales[scales->out_scale_count > 1 ? i : 0];
    }
    for (size_t i = channels; i < period; i++) {
        plan.slopes[i] = plan.slopes[i - channels];
        plan.offsets[i] = plan.offsets[i - channels];
        plan.gains[i] = plan.gains[i - channels];
    }
    return plan;
}

#define INLINE static inline __attribute__((always_inline))
#define EACH for (size_t i = 0; i < count; i++)

INLINE float least(float a, float b) { return a < b ? a : b; }
INLINE float most(float a, float b) { return a > b ? a : b; }

/* x * sigmoid(x) is max(x, 0) - t * sigmoid(-t), with t = |x|. The polynomial is the fourth root of
   that sigmoid, fitted so that the result is within 0.0004. It needs no exponential or division.

   The compiler makes vectors of each loop. As one loop, its steps would wait for each other. */
INLINE void block(const ef_swish_plan *plan, size_t at, const uint8_t *restrict from,
                  uint8_t *restrict to, size_t count) {
    const float *slopes = plan->slopes + at, *offsets = plan->offsets + at;
    const float *gains = plan->gains + at, zero = plan->zero;
    const uint8_t flip = plan->flip;
    float x[BLOCK], t[BLOCK], root[BLOCK];
    int32_t level[BLOCK];
    EACH x[i] = (float)(uint8_t)(from[i] ^ flip) * slopes[i] + offsets[i];
    EACH t[i] = least(__builtin_fabsf(x[i]), 10);
    EACH root[i] = (2.728675e-5f * t[i] - 7.552462e-4f) * t[i] + 7.339643e-3f;
    EACH root[i] = (root[i] * t[i] - 2.213142e-2f) * t[i] - 1.066219e-1f;
    EACH root[i] = root[i] * t[i] + 8.420424e-1f;
    EACH root[i] *= root[i];
    EACH x[i] = most(x[i], 0) - t[i] * root[i] * root[i];
    EACH level[i] = (int32_t)least(most(x[i] * gains[i] + zero, 0), 255);
    EACH to[i] = (uint8_t)level[i] ^ flip;
}

INLINE void run(const ef_swish_plan *plan, const uint8_t *from, uint8_t *to, size_t count) {
    for (size_t done = 0, at = 0; done < count;) {
        size_t left = count - done < plan->period - at ? count - done : plan->period - at;
        if (left >= BLOCK)
            block(plan, at, from + done, to + done, left = BLOCK);
        else
            block(plan, at, from + done, to + done, left);
        done += left;
        at = at + left < plan->period ? at + left : 0;
    }
}

#if defined(__x86_64__)
__attribute__((target("avx512f,avx512bw,avx512vl,prefer-vector-width=512"))) static void
run_avx512(const ef_swish_plan *plan, const uint8_t *from, uint8_t *to, size_t count) {
    run(plan, from, to, count);
}

__attribute__((target("avx2,fma"))) static void
run_avx2(const ef_swish_plan *plan, const uint8_t *from, uint8_t *to, size_t count) {
    run(plan, from, to, count);
}
#endif

void ef_swish(const ef_swish_plan *plan, const uint8_t *from, uint8_t *to, size_t count) {
#if defined(__x86_64__)
    if (plan->most_bits >= 512 && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl"))
        run_avx512(plan, from, to, count);
    else if (plan->most_bits >= 256 && __builtin_cpu_supports("avx2") &&
             __builtin_cpu_supports("fma"))
        run_avx2(plan, from, to, count);
    else
#endif
        run(plan, from, to, count);
}
