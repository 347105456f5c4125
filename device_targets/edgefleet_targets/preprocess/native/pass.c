#include "pass.h"

#include <string.h>

#define BAND EF_TILE
#define CACHE_LINE 64

/* The source samples that a plane's horizontal filter reads. */
typedef struct {
    size_t first, count;
} span;

typedef struct {
    uint8_t *rows;    /* BAND rows, blended vertically. */
    uint8_t *columns; /* Those, transposed. */
    uint8_t *blended; /* Those, blended again: for each output column, `step` runs of BAND. */
    uint8_t *channels[2 * EF_MAX_CHANNELS]; /* BAND rows each: as resampled, then as mixed. */
    uint8_t *padding;                       /* One output row of the padding level. */
    size_t pitch;                           /* Of a row in `channels`. */
    size_t size;
} buffers;

static size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

/* An odd number of cache lines, so that a column of a band spreads over the cache's sets. */
static size_t pitch_of(size_t bytes) { return round_up(bytes, CACHE_LINE) | CACHE_LINE; }

static span span_of(const ef_filter *filter, size_t outputs) {
    int32_t first = INT32_MAX, end = 0;
    for (size_t i = 0; i < outputs; i++) {
        if (filter->first[i] < first) first = filter->first[i];
        if (filter->first[i] + filter->count[i] > end) end = filter->first[i] + filter->count[i];
    }
    return (span){(size_t)first, (size_t)(end - first)};
}

static uint8_t *take(buffers *b, uint8_t *base, size_t bytes) {
    b->size += bytes;
    return base ? base + b->size - bytes : NULL;
}

/* Divides the scratch memory. Without any, it only measures. */
static buffers lay_out(const ef_job *job, uint8_t *base) {
    size_t widest = 0, step = 0;
    for (const ef_plane *p = job->planes; p < job->planes + job->plane_count; p++) {
        size_t bytes = span_of(&p->x, job->width).count * p->step;
        if (bytes > widest) widest = bytes;
        if (p->step > step) step = p->step;
    }
    buffers b = {.pitch = pitch_of(job->width)};
    b.rows = take(&b, base, BAND * pitch_of(widest));
    b.columns = take(&b, base, BAND * pitch_of(widest));
    b.blended = take(&b, base, BAND * b.pitch * step);
    for (int c = 0; c < 2 * EF_MAX_CHANNELS; c++) b.channels[c] = take(&b, base, BAND * b.pitch);
    b.padding = take(&b, base, job->out_width);
    return b;
}

size_t ef_scratch_size(const ef_job *job) { return lay_out(job, NULL).size + CACHE_LINE; }

bool ef_is_coarse(const ef_filter *filter, size_t outputs) {
    const int one = 1 << EF_WEIGHT_BITS, allowed = 255 << EF_COARSE_SHIFT;
    for (size_t i = 0; i < outputs; i++) {
        const int16_t *weights = filter->weights + i * filter->pitch;
        int64_t sum = 0;
        int bits = 0;
        for (int t = 0; t < filter->count[i]; t++) sum += weights[t], bits |= weights[t];
        if (sum != one || (filter->count[i] > 1 && bits & ~allowed)) return false;
    }
    return true;
}

static void blend(const ef_kernels *k, const ef_filter *filter, size_t i, const uint8_t *src,
                  ptrdiff_t stride, uint8_t *dst, size_t n) {
    const int16_t *weights = filter->weights + i * filter->pitch;
    if (filter->count[i] == 1 && weights[0] == 1 << EF_WEIGHT_BITS)
        memcpy(dst, src, n);
    else
        (filter->coarse ? k->blend_coarse : k->blend)(src, stride, weights, filter->count[i], dst, n);
}

/* Steps 1 to 3, for `rows` output rows from `top`. */
static void resample(const ef_job *job, const ef_kernels *k, const ef_plane *p, size_t top,
                     size_t rows, const buffers *b, uint8_t *const *channels) {
    span used = span_of(&p->x, job->width);
    size_t bytes = used.count * p->step, pitch = pitch_of(bytes), run = p->step * BAND;

    for (size_t y = 0; y < rows; y++) {
        const uint8_t *src = p->data + p->y.first[top + y] * p->stride + used.first * p->step;
        blend(k, &p->y, top + y, src, p->stride, b->rows + y * pitch, bytes);
    }
    for (size_t x = 0; x < bytes; x += EF_TILE)
        k->transpose(b->rows + x, pitch, b->columns + x * BAND, BAND);
    for (size_t x = 0; x < job->width; x++) {
        const uint8_t *src = b->columns + ((size_t)p->x.first[x] - used.first) * run;
        blend(k, &p->x, x, src, (ptrdiff_t)run, b->blended + x * run, run);
    }
    for (size_t c = 0; c < p->channels; c++)
        for (size_t x = 0; x < job->width; x += EF_TILE)
            k->transpose(b->blended + x * run + p->picks[c] * BAND, run, channels[c] + x, b->pitch);
}

#define LOOK_UP(type)                                                      \
    do {                                                                   \
        const type *restrict table = (const type *)job->table + c * 256;   \
        type *restrict dst = (type *)job->out + start;                     \
        _Pragma("GCC unroll 8") for (size_t i = 0; i < n; i++)             \
            dst[i * step] = table[levels[i]];                              \
    } while (0)

/* Step 4, for n levels of output channel c, from row y and column x. */
static void store(const ef_job *job, const ef_kernels *k, size_t c, size_t y, size_t x,
                  const uint8_t *restrict levels, size_t n) {
    size_t pixel = y * job->out_width + x, step = job->planar ? 1 : job->out_channels;
    size_t start = job->planar ? c * job->out_height * job->out_width + pixel : pixel * step + c;
    if (n == 0) return;
    if (job->floats && step == 1) {
        /* The usual case, and arithmetic is four times as fast as looking up. */
        const float *line = (const float *)job->table + c * 256;
        k->normalise(levels, (line[255] - line[0]) / 255, line[0], (float *)job->out + start, n);
    } else if (job->element_size == 4)
        LOOK_UP(uint32_t);
    else if (job->element_size == 2)
        LOOK_UP(uint16_t);
    else
        LOOK_UP(uint8_t);
}

static void store_padding(const ef_job *job, const ef_kernels *k, uint8_t *levels) {
    size_t right = job->left + job->width;
    memset(levels, job->pad, job->out_width);
    for (size_t c = 0; c < job->out_channels; c++)
        for (size_t y = 0; y < job->out_height; y++) {
            bool beside_picture = y >= job->top && y < job->top + job->height;
            store(job, k, c, y, 0, levels, beside_picture ? job->left : job->out_width);
            if (beside_picture) store(job, k, c, y, right, levels, job->out_width - right);
        }
}

void ef_run(const ef_job *job, const ef_kernels *k, uint8_t *scratch) {
    buffers b = lay_out(job, scratch + -(uintptr_t)scratch % CACHE_LINE);
    uint8_t *const *ready = b.channels + (job->matrix ? EF_MAX_CHANNELS : 0);

    store_padding(job, k, b.padding);
    for (size_t top = 0; top < job->height; top += BAND) {
        size_t rows = job->height - top < BAND ? job->height - top : BAND, channel = 0;
        for (const ef_plane *p = job->planes; p < job->planes + job->plane_count; p++) {
            resample(job, k, p, top, rows, &b, b.channels + channel);
            channel += p->channels;
        }
        for (size_t c = 0; c < job->matrix_rows; c++)
            k->mix(b.channels[0], b.channels[1], b.channels[2], job->matrix + 4 * c, ready[c],
                   rows * b.pitch);
        for (size_t c = 0; c < job->out_channels; c++)
            for (size_t y = 0; y < rows; y++)
                store(job, k, c, job->top + top + y, job->left, ready[job->picks[c]] + y * b.pitch,
                      job->width);
    }
}
