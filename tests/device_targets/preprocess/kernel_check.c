/* Compares every vector kernel with the scalar one, alone and in whole passes.
 *
 * It needs no Python, so it runs under an emulator. Each buffer lies against an unreadable page,
 * first at its end and then at its start, so a stray access crashes even without a sanitizer.
 */
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "pass.h"

static bool guard_after;
static int cases;

static void *guarded(size_t n) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), room = (n + page - 1) / page * page;
    uint8_t *base = mmap(NULL, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED || mprotect(base + page, room, PROT_READ | PROT_WRITE)) abort();
    uint8_t *bytes = base + page + (guard_after ? room - n : 0);
    for (size_t i = 0; i < n; i++) bytes[i] = (uint8_t)rand();
    return bytes;
}

static int between(int low, int high) { return low + rand() % (high - low + 1); }

static void expect_same(const ef_kernels *k, const char *what, void *a, void *b, size_t n) {
    cases++;
    if (memcmp(a, b, n) == 0) return;
    printf("%s: %s differs from scalar over %zu bytes\n", k->name, what, n);
    exit(1);
}

static void check_blend(const ef_kernels *k, size_t n, int taps, bool upwards) {
    size_t gap = n + 3;
    uint8_t *src = guarded((size_t)(taps - 1) * gap + n), *want = guarded(n), *got = guarded(n);
    int16_t *weights = guarded((size_t)taps * sizeof *weights);
    /* Wide enough to overshoot both ends of a byte. */
    for (int t = 0; t < taps; t++) weights[t] = (int16_t)(between(-14000, 32000) / (taps / 2 + 1));
    ptrdiff_t stride = upwards ? -(ptrdiff_t)gap : (ptrdiff_t)gap;
    if (upwards) src += (size_t)(taps - 1) * gap;
    ef_scalar.blend(src, stride, weights, taps, want, n);
    k->blend(src, stride, weights, taps, got, n);
    expect_same(k, "blend", want, got, n);
}

/* `level` fills the source, to reach the ends of the 16-bit sums. Below zero leaves it random. */
static void check_coarse(const ef_kernels *k, size_t n, int taps, int level) {
    size_t size = (size_t)taps * n;
    uint8_t *src = guarded(size), *want = guarded(n), *got = guarded(n);
    int16_t *weights = guarded((size_t)taps * sizeof *weights);
    if (level >= 0) memset(src, level, size);
    for (int t = 0, left = 256; t < taps; t++) {
        int share = t == taps - 1 ? left : between(t == 0, t ? left : 255);
        weights[t] = (int16_t)(share << EF_COARSE_SHIFT);
        left -= share;
    }
    if (!ef_is_coarse(&(ef_filter){NULL, &taps, weights, (size_t)taps, false}, 1)) abort();
    ef_scalar.blend(src, (ptrdiff_t)n, weights, taps, want, n);
    k->blend_coarse(src, (ptrdiff_t)n, weights, taps, got, n);
    expect_same(k, "blend_coarse", want, got, n);
}

static void check_mix(const ef_kernels *k, size_t n) {
    uint8_t *a = guarded(n), *b = guarded(n), *c = guarded(n), *want = guarded(n), *got = guarded(n);
    int32_t row[4] = {between(0, 10000), between(-18000, 18000), between(-18000, 18000),
                      between(-2400000, 1200000)};
    ef_scalar.mix(a, b, c, row, want, n);
    k->mix(a, b, c, row, got, n);
    expect_same(k, "mix", want, got, n);
}

static void check_normalise(const ef_kernels *k, size_t n) {
    uint8_t *levels = guarded(n);
    float *want = guarded(n * sizeof *want), *got = guarded(n * sizeof *got);
    ef_scalar.normalise(levels, 0.017125f, -2.1179f, want, n);
    k->normalise(levels, 0.017125f, -2.1179f, got, n);
    expect_same(k, "normalise", want, got, n * sizeof *got);
}

static ef_filter random_filter(size_t samples, size_t outputs) {
    size_t pitch = samples < 5 ? samples : 5;
    int32_t *first = guarded(outputs * 4), *count = guarded(outputs * 4);
    int16_t *weights = guarded(outputs * pitch * 2);
    for (size_t i = 0; i < outputs; i++) {
        count[i] = between(1, (int)pitch);
        first[i] = between(0, (int)samples - count[i]);
        for (size_t t = 0; t < pitch; t++) weights[i * pitch + t] = (int16_t)between(-1000, 9000);
    }
    return (ef_filter){first, count, weights, pitch, false};
}

static void check_pass(const ef_kernels *k) {
    static const uint8_t picks[] = {2, 1, 0};
    static const int32_t luma[4] = {2449, 4809, 934, 0};
    size_t rows = (size_t)between(1, 70), columns = (size_t)between(1, 70);
    size_t step = (size_t)between(3, 4), element = (size_t)1 << between(0, 2);
    bool grey = rand() % 2;
    ef_job job = {
        .plane_count = 1, .height = (size_t)between(1, 70), .width = (size_t)between(1, 70),
        .matrix = grey ? luma : NULL, .matrix_rows = grey, .picks = picks + 2 * grey,
        .table = guarded(3 * 256 * element), .out_channels = grey ? 1 : 3,
        .element_size = element, .planar = rand() % 2, .top = 1, .left = 2, .pad = 114,
    };
    job.planes[0] = (ef_plane){guarded(rows * columns * step), (ptrdiff_t)(columns * step), step,
                               picks, 3, random_filter(rows, job.height),
                               random_filter(columns, job.width)};
    job.out_height = job.height + (size_t)between(1, 2);
    job.out_width = job.width + (size_t)between(2, 3);
    size_t size = job.out_channels * job.out_height * job.out_width * element;
    void *want = job.out = guarded(size);
    ef_run(&job, &ef_scalar, guarded(ef_scratch_size(&job)));
    job.out = guarded(size);
    ef_run(&job, k, guarded(ef_scratch_size(&job)));
    expect_same(k, "a pass", want, job.out, size);
}

int main(void) {
    srand(1);
    for (const ef_kernels *const *set = ef_available_kernels(); *set; set++) {
        cases = 0;
        for (int side = 0; side < 2; side++) {
            guard_after = side;
            for (size_t n = 1; n <= 100; n++)
                for (int taps = 1; taps <= 4; taps++) check_blend(*set, n, taps, n % 2);
            for (size_t n = 1; n <= 230; n++)
                check_coarse(*set, n, between(2, 9), (int[]){-1, -1, 0, 255}[n % 4]);
            check_blend(*set, 97, 41, false);
            for (size_t tiles = 1; tiles <= 20; tiles++) check_mix(*set, tiles * EF_TILE);
            for (size_t n = 1; n <= 33; n++) check_normalise(*set, n);
            for (int i = 0; i < 60; i++) check_pass(*set);
        }
        printf("%s: %d cases agree\n", (*set)->name, cases);
    }
    return 0;
}
