/* Holds each width of the Swish kernel against the exact function, around its block sizes. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "swish.h"

static float between(float low, float high) { return low + (high - low) * rand() / (float)RAND_MAX; }

static int level(const ef_swish_scales *it, uint8_t byte) { return it->is_signed ? (int8_t)byte : byte; }

static size_t errors(size_t channels, size_t pixels, bool is_signed, size_t bits) {
    size_t count = channels * pixels, found = 0, afters = pixels % 2 ? channels : 1;
    float *before = malloc(4 * channels), *after = malloc(4 * afters);
    float *room = malloc(12 * ef_swish_period(channels));
    uint8_t *zeros = malloc(channels), *from = malloc(count), *to = malloc(count);
    for (size_t i = 0; i < channels; i++) before[i] = expf(between(-6, 0)), zeros[i] = rand();
    for (size_t i = 0; i < afters; i++) after[i] = expf(between(-5, 0));
    for (size_t i = 0; i < count; i++) from[i] = rand();
    ef_swish_scales scales = {channels, is_signed, before, zeros, after, afters, rand()};
    ef_swish_plan plan = ef_swish_prepare(&scales, room);
    plan.most_bits = bits;
    ef_swish(&plan, from, to, count);
    for (size_t i = 0; i < count; i++) {
        size_t c = i % channels;
        double x = (level(&scales, from[i]) - level(&scales, zeros[c])) * (double)before[c];
        double step = after[c % afters], low = is_signed ? -128 : 0;
        double exact = x / (1 + exp(-x)) / step + level(&scales, scales.out_zero);
        found += fabs(level(&scales, to[i]) - fmin(fmax(exact, low), low + 255)) > 0.5 + 4e-4 / step;
    }
    free(before), free(after), free(room), free(zeros), free(from), free(to);
    return found;
}

int main(void) {
    const size_t channels[] = {1, 3, 16, 24, 127, 128, 129, 1000, 2049}, pixels[] = {1, 2, 7, 40};
    size_t cases = 0, wrong = 0;
    for (size_t bits = 128; bits <= 512; bits *= 2)
        for (size_t c = 0; c < 9; c++)
            for (size_t p = 0; p < 8; p++, cases++)
                wrong += errors(channels[c], pixels[p / 2], p % 2, bits);
    printf("%zu cases, %zu wrong\n", cases, wrong);
}
