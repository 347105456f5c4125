/* Swish from 8 bits to 8 bits, with a scale for each channel. The channels come last. */
#ifndef EF_SWISH_H
#define EF_SWISH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    size_t channels;
    bool is_signed; /* Of the values and of both zero points. */
    const float *in_scales;
    const uint8_t *in_zeros;
    const float *out_scales;
    size_t out_scale_count; /* 1, or as many as the channels. */
    uint8_t out_zero;
} ef_swish_scales;

/* The scales, repeated so that whole vectors can use them whatever the number of channels. */
typedef struct {
    size_t period;
    float *slopes, *offsets, *gains; /* Each has `period` items. */
    float zero;
    uint8_t flip; /* Turns a signed value into an unsigned one, and back. */
    size_t most_bits; /* Of the vectors. Tests lower it. */
} ef_swish_plan;

size_t ef_swish_period(size_t channels);

/* `room` holds three floats for each item of the period. */
ef_swish_plan ef_swish_prepare(const ef_swish_scales *scales, float *room);

/* `from` starts at the first channel. */
void ef_swish(const ef_swish_plan *plan, const uint8_t *from, uint8_t *to, size_t count);

#endif
