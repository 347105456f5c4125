#include "mel.h"

#include <string.h>

typedef float lanes __attribute__((vector_size(4 * EF_LANES), may_alias));
typedef int32_t int_lanes __attribute__((vector_size(4 * EF_LANES)));
typedef struct {
    lanes re, im;
} pair;

/* Everything is inlined, so that it is compiled once for each set of instructions. */
#define INLINE static inline __attribute__((always_inline))

/* One stage of Stockham's FFT takes `radix` values `gap` apart, and puts them `run` apart. */
typedef struct {
    const float *twiddles;
    size_t unit; /* From one root of the whole FFT to the next, in floats. */
    size_t radix, run, gap;
} stage;

INLINE void put(pair *to, const lanes *re, const lanes *im, const float *twiddle) {
    *to = (pair){*re * twiddle[0] - *im * twiddle[1], *re * twiddle[1] + *im * twiddle[0]};
}
#define PUT(k, re, im) put(y + (k) * s->run, (lanes[]){re}, (lanes[]){im}, s->twiddles + (k) * turn)

INLINE void radix2(const stage *s, const pair *x, pair *y, size_t turn) {
    pair a = x[0], b = x[s->gap];
    y[0] = (pair){a.re + b.re, a.im + b.im};
    PUT(1, a.re - b.re, a.im - b.im);
}

INLINE void radix4(const stage *s, const pair *x, pair *y, size_t turn) {
    const pair *a = x, *b = a + s->gap, *c = b + s->gap, *d = c + s->gap;
    pair even = {a->re + c->re, a->im + c->im}, odd = {b->re + d->re, b->im + d->im};
    pair ac = {a->re - c->re, a->im - c->im}, bd = {b->re - d->re, b->im - d->im};
    y[0] = (pair){even.re + odd.re, even.im + odd.im};
    PUT(1, ac.re + bd.im, ac.im - bd.re);
    PUT(2, even.re - odd.re, even.im - odd.im);
    PUT(3, ac.re - bd.im, ac.im + bd.re);
}

/* Any odd radix. Outputs k and radix - k share their products. */
INLINE void odd_radix(const stage *s, size_t radix, const pair *x, pair *y, size_t turn) {
    y[0] = x[0];
    for (size_t j = 1; j < radix; j++)
        y[0] = (pair){y[0].re + x[j * s->gap].re, y[0].im + x[j * s->gap].im};
    for (size_t k = 1; 2 * k < radix; k++) {
        pair cosines = x[0], sines = {{0}, {0}};
        for (size_t j = 1; 2 * j < radix; j++) {
            const pair *a = x + j * s->gap, *b = x + (radix - j) * s->gap;
            const float *root = s->twiddles + j * k % radix * s->gap * s->unit;
            cosines.re += (a->re + b->re) * root[0];
            cosines.im += (a->im + b->im) * root[0];
            sines.re += (a->re - b->re) * root[1];
            sines.im += (a->im - b->im) * root[1];
        }
        PUT(k, cosines.re - sines.im, cosines.im + sines.re);
        PUT(radix - k, cosines.re + sines.im, cosines.im - sines.re);
    }
}

/* Returns whichever of the two buffers holds the result. */
INLINE pair *fft(const ef_mel_job *job, size_t size, pair *x, pair *y) {
    for (size_t left = size, run = 1; left > 1;) {
        size_t radix = left % 4 ? 2 : 4;
        while (left % radix) radix++;
        left /= radix;
        stage s = {job->twiddles, 2 * job->n_fft / size, radix, run, size / radix};
        for (size_t p = 0; p < left; p++)
            for (size_t q = 0, turn = p * run * s.unit; q < run; q++) {
                const pair *from = x + p * run + q;
                pair *to = y + p * run * radix + q;
                if (radix == 4)
                    radix4(&s, from, to, turn);
                else if (radix == 2)
                    radix2(&s, from, to, turn);
                else if (radix == 5) /* Known here, so that its loops unroll. */
                    odd_radix(&s, 5, from, to, turn);
                else
                    odd_radix(&s, radix, from, to, turn);
            }
        pair *spent = x;
        x = y, y = spent, run *= radix;
    }
    return x;
}

/* Spare lanes repeat the last frame. With an even size, two samples make one complex number. */
INLINE void load_frames(const ef_mel_job *job, size_t frame, size_t size, pair *x) {
    const float *f[EF_LANES];
    for (size_t i = 0; i < EF_LANES; i++)
        f[i] = job->samples + (frame + i < job->frames ? frame + i : job->frames - 1) * job->hop;
    size_t step = size == job->n_fft ? 2 : 1, filled = step == 1 ? job->window_length : 0;
    memset((lanes *)x + filled, 0, (2 * size - filled) * sizeof(lanes));
    for (size_t n = 0; n < job->window_length; n++) {
        lanes column = {f[0][n], f[1][n], f[2][n], f[3][n], f[4][n], f[5][n], f[6][n], f[7][n]};
        ((lanes *)x)[n * step] = column * job->window[n];
    }
}

INLINE void spectrum(const ef_mel_job *job, size_t size, const pair *z, lanes *bins) {
    for (size_t k = 0; k <= job->n_fft / 2; k++) {
        pair bin = z[k == size ? 0 : k];
        if (size < job->n_fft) { /* Tell the even samples' spectrum from the odd ones'. */
            const pair *other = z + (k ? size - k : 0);
            pair even = {bin.re + other->re, bin.im - other->im};
            pair odd = {bin.im + other->im, other->re - bin.re};
            put(&odd, &odd.re, &odd.im, job->twiddles + 2 * k);
            bin = (pair){(even.re + odd.re) * 0.5f, (even.im + odd.im) * 0.5f};
        }
        bins[k] = bin.re * bin.re + bin.im * bin.im;
    }
    if (job->squared) return;
    for (size_t n = 0; n < (job->n_fft / 2 + 1) * EF_LANES; n++)
        ((float *)bins)[n] = __builtin_sqrtf(((float *)bins)[n]);
}

INLINE void raise_to(lanes *x, const lanes *least) {
    int_lanes under = *x < *least;
    *x = (lanes)(((int_lanes)*least & under) | ((int_lanes)*x & ~under));
}

/* x is m * 2^e, with m near 1. ln(m) is a series in (m - 1) / (m + 1). */
INLINE void logarithm(lanes *x) {
    int_lanes e = ((int_lanes)*x - 0x3f3504f3) >> 23; /* Those bits are the root of a half. */
    lanes m = (lanes)((int_lanes)*x - e * (1 << 23)), z = (m - 1) / (m + 1), zz = z * z;
    lanes series = 2 + zz * (2.f / 3 + zz * (2.f / 5 + zz * (2.f / 7 + zz * (2.f / 9))));
    *x = __builtin_convertvector(e, lanes) * 0.69314718f + z * series;
}

INLINE void mel_bands(const ef_mel_job *job, const lanes *bins, lanes *mel, lanes *largest) {
    const float *weight = job->weights;
    lanes least = (lanes){0} + job->least;
    for (size_t b = 0; b < job->bands; b++) {
        lanes sum = {0};
        for (int32_t n = 0; n < job->count[b]; n++) sum += bins[job->first[b] + n] * *weight++;
        if (job->scale != 0) {
            sum += job->offset;
            raise_to(&sum, &least);
            logarithm(&sum);
            sum *= job->scale;
        }
        raise_to(largest, &sum);
        mel[b] = sum;
    }
}

INLINE void store_frames(const ef_mel_job *job, size_t frame, lanes *mel, float largest) {
    lanes least = (lanes){0} + (largest - job->range);
    for (size_t b = 0; b < job->bands; b++) {
        if (job->range != 0) raise_to(mel + b, &least);
        if (job->from_max) mel[b] -= largest;
    }
    for (size_t row = 0; row < job->rows; row++) {
        lanes value = job->dct ? (lanes){0} : mel[row];
        for (size_t b = 0; job->dct && b < job->bands; b++)
            value += mel[b] * job->dct[row * job->bands + b];
        float *to = job->out + row * job->frames + frame;
        if (frame + EF_LANES <= job->frames)
            memcpy(to, &value, sizeof value);
        else
            memcpy(to, &value, (job->frames - frame) * sizeof *to);
    }
}

static size_t fft_size(const ef_mel_job *job) {
    return job->n_fft % 2 ? job->n_fft : job->n_fft / 2;
}

size_t ef_mel_scratch_size(const ef_mel_job *job) {
    size_t groups = (job->frames + EF_LANES - 1) / EF_LANES;
    return 2 * fft_size(job) * sizeof(pair) + (groups * job->bands + 1) * sizeof(lanes);
}

INLINE void run(const ef_mel_job *job, void *scratch) {
    size_t size = fft_size(job);
    pair *x = (pair *)((char *)scratch + -(uintptr_t)scratch % sizeof(lanes)), *y = x + size;
    lanes *mel = (lanes *)(y + size), largest = (lanes){0} - __builtin_inff();
    for (size_t frame = 0; frame < job->frames; frame += EF_LANES) {
        load_frames(job, frame, size, x);
        pair *z = fft(job, size, x, y);
        lanes *bins = (lanes *)(z == x ? y : x);
        spectrum(job, size, z, bins);
        mel_bands(job, bins, mel + frame / EF_LANES * job->bands, &largest);
    }
    float top = largest[0];
    for (size_t i = 1; i < EF_LANES; i++) top = largest[i] > top ? largest[i] : top;
    for (size_t frame = 0; frame < job->frames; frame += EF_LANES)
        store_frames(job, frame, mel + frame / EF_LANES * job->bands, top);
}

#if defined(__x86_64__)
__attribute__((target("avx2"))) static void run_avx2(const ef_mel_job *job, void *scratch) {
    run(job, scratch);
}
#endif

void ef_mel(const ef_mel_job *job, bool wide, void *scratch) {
#if defined(__x86_64__)
    if (wide && __builtin_cpu_supports("avx2")) {
        run_avx2(job, scratch);
        return;
    }
#endif
    (void)wide;
    run(job, scratch);
}
