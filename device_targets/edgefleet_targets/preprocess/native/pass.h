/* One pass from the planes of a frame to a model's input tensor.
 *
 * It works on a band of EF_TILE output rows at a time, which stays in the cache:
 *
 *   1. Blend source rows into the band. Only the columns inside the crop are read.
 *   2. Transpose the band. A source column is now a row, whatever the pixel format.
 *   3. Blend again, with the same kernel, and transpose each channel back.
 *   4. Mix colours if need be. Look each level up in a table, which normalises and quantises it,
 *      and store it in the model's layout.
 *
 * The caller checks that every index in a job is inside its buffer.
 */
#ifndef EF_PASS_H
#define EF_PASS_H

#include <stdbool.h>

#include "kernels.h"

#define EF_MAX_CHANNELS 3

/* Output i blends count[i] samples from first[i], with the weights from weights[i * pitch]. */
typedef struct {
    const int32_t *first, *count;
    const int16_t *weights;
    size_t pitch;
    bool coarse; /* Every output suits the blend_coarse kernel, or copies one sample. */
} ef_filter;

typedef struct {
    const uint8_t *data;
    ptrdiff_t stride;     /* Bytes from one row to the next. */
    size_t step;          /* Bytes from one sample to the next. */
    const uint8_t *picks; /* The bytes of a sample that are channels. */
    size_t channels;
    ef_filter y, x;
} ef_plane;

typedef struct {
    ef_plane planes[EF_MAX_CHANNELS];
    size_t plane_count;
    size_t height, width; /* Of the resampled picture. */

    const int32_t *matrix; /* Rows for the mix kernel, or NULL. */
    size_t matrix_rows;
    const uint8_t *picks; /* The channel, after any mixing, that each output channel takes. */
    const void *table;    /* 256 elements for each output channel. */
    bool floats;          /* The table holds float32, on a straight line for each channel. */

    void *out;
    size_t out_channels, out_height, out_width, element_size;
    bool planar;
    size_t top, left; /* Where the picture lies in the output. The rest is padding. */
    uint8_t pad;
} ef_job;

bool ef_is_coarse(const ef_filter *filter, size_t outputs);
size_t ef_scratch_size(const ef_job *job);
void ef_run(const ef_job *job, const ef_kernels *kernels, uint8_t *scratch);

#endif
