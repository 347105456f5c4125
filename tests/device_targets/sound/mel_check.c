/* Compares the mel kernel with a plain Fourier transform in doubles, for every small size of FFT.
 *
 * It needs no Python, so it runs under an emulator. Each buffer has just the size that it needs,
 * so a sanitizer sees a stray access. The last line is a digest of all the results.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "mel.h"

static const double TURN = 6.283185307179586;
static uint32_t seed = 1, digest;

static uint32_t below(size_t n) { return ((seed = seed * 1664525 + 1013904223) >> 8) % n; }

static float *noise(size_t n, float low) {
    float *values = malloc(n * sizeof *values + !n);
    for (size_t i = 0; i < n; i++) values[i] = low + (float)below(1024) / 1024;
    return values;
}

static double band_of(const ef_mel_job *job, size_t frame, size_t band, const float *weights) {
    double sum = 0;
    for (int32_t n = 0; n < job->count[band]; n++) {
        double re = 0, im = 0;
        for (size_t t = 0; t < job->window_length; t++) {
            double x = job->samples[frame * job->hop + t] * job->window[t];
            const float *root = job->twiddles + 2 * (t * (job->first[band] + n) % job->n_fft);
            re += x * root[0], im += x * root[1];
        }
        sum += weights[n] * (job->squared ? re * re + im * im : sqrt(re * re + im * im));
    }
    return job->scale != 0 ? job->scale * log(fmax(sum + job->offset, job->least)) : sum;
}

static bool is_right(const ef_mel_job *job) {
    double values[20][5], top = -INFINITY;
    for (size_t f = 0; f < job->frames; f++)
        for (size_t b = 0, used = 0; b < job->bands; used += job->count[b++])
            top = fmax(top, values[f][b] = band_of(job, f, b, job->weights + used));
    for (size_t f = 0; f < job->frames; f++)
        for (size_t row = 0; row < job->rows; row++) {
            double want = 0;
            for (size_t b = 0; b < job->bands; b++) {
                double it = job->range != 0 ? fmax(values[f][b], top - job->range) : values[f][b];
                want += (it - top * job->from_max) * (job->dct ? job->dct[row * job->bands + b] : b == row);
            }
            if (!(fabs(want - job->out[row * job->frames + f]) < 1e-4 * (1 + fabs(top)))) return false;
        }
    return true;
}

static void check(size_t n_fft) {
    size_t bands = 1 + below(5), bins = n_fft / 2 + 1, used = 0;
    int32_t *first = malloc(4 * bands), *count = malloc(4 * bands);
    for (size_t b = 0; b < bands; b++) {
        first[b] = b == 1 ? 0 : below(bins);
        used += count[b] = b < 2 ? bins - first[b] : below(bins - first[b]);
    }
    float *twiddles = malloc(8 * n_fft);
    for (size_t k = 0; k < n_fft; k++) { /* Rounded, so that every library of C gives the same. */
        twiddles[2 * k] = (float)(round(0x1p22 * cos(TURN * k / n_fft)) / 0x1p22);
        twiddles[2 * k + 1] = (float)(round(0x1p22 * -sin(TURN * k / n_fft)) / 0x1p22);
    }
    ef_mel_job job = {.n_fft = n_fft, .twiddles = twiddles, .first = first, .count = count,
                      .bands = bands, .offset = 0.5f, .least = 0.6f};
    job.frames = 1 + below(19), job.hop = 1 + below(9), job.squared = below(2);
    job.window_length = below(2) ? n_fft : 1 + below(n_fft);
    job.samples = noise((job.frames - 1) * job.hop + job.window_length, -0.5f);
    job.window = noise(job.window_length, 0), job.weights = noise(used, 0);
    job.scale = below(3), job.range = below(2), job.from_max = below(2);
    job.rows = below(2) ? bands : 1 + below(bands);
    job.dct = job.rows < bands ? noise(job.rows * bands, -0.5f) : NULL;
    size_t size = 4 * job.rows * job.frames;
    float *outs[2] = {malloc(size), malloc(size)};
    for (int wide = 0; wide < 2; wide++) {
        char *scratch = malloc(ef_mel_scratch_size(&job) + 1);
        job.out = outs[wide];
        ef_mel(&job, wide, scratch + 1);
        free(scratch);
    }
    if (memcmp(outs[0], outs[1], size) || !is_right(&job)) exit(printf("%zu is wrong\n", n_fft));
    for (size_t i = 0; i < size; i++) digest = digest * 31 + ((uint8_t *)job.out)[i];
    const void *all[] = {first, count, twiddles, job.samples, job.window, job.weights, job.dct, outs[0], outs[1]};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) free((void *)all[i]);
}

int main(void) {
    for (size_t n_fft = 1; n_fft <= 100; n_fft++) check(n_fft), check(n_fft);
    check(400), check(512), check(551);
    printf("agrees: %08x\n", digest);
    return 0;
}
