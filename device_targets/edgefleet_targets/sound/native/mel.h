/* From the samples of a window to its mel spectrogram, its logarithm, or its MFCCs.
 *
 * EF_LANES frames are worked on at once, one in each lane of a vector. So the FFT is the plain one
 * with no shuffles, takes any size, and gives the same bits on every processor.
 *
 * The caller checks that every index in a job is inside its buffer.
 */
#ifndef EF_MEL_H
#define EF_MEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EF_LANES 8

typedef struct {
    const float *samples; /* Frame i begins at i * hop. */
    size_t frames, hop;
    const float *window;
    size_t window_length; /* Zeros fill the rest of the FFT. */

    size_t n_fft;
    const float *twiddles; /* The real and imaginary parts of exp(-2 pi i k / n_fft), for each k. */
    bool squared;          /* Power, or else magnitude. */

    /* Band b sums count[b] bins from first[b], with the next count[b] of the weights. */
    const int32_t *first, *count;
    const float *weights;
    size_t bands;

    /* Each becomes scale * ln(max(x + offset, least)), unless scale is 0. `least` is above 0. */
    float scale, offset, least;
    float range;   /* Then none stays more than this under the largest, unless it is 0. */
    bool from_max; /* Then the largest is subtracted. */

    const float *dct; /* `rows` rows of `bands`, or NULL if `rows` is `bands`. */
    size_t rows;
    float *out; /* `rows` rows of `frames`. */
} ef_mel_job;

size_t ef_mel_scratch_size(const ef_mel_job *job);
/* Without `wide`, it uses only the instructions that every processor of its kind has. */
void ef_mel(const ef_mel_job *job, bool wide, void *scratch);

#endif
