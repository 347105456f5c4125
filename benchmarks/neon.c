/* One pass from RGB to a 224 crop, with the kernels that the argument names, or with none. */
#include <stdlib.h>
#include <string.h>

#include "pass.h"

enum { SIDE = 224, SOURCE = 945, STRIDE = 1920 * 3, TAPS = 9 };

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    static const int shares[TAPS] = {4, 18, 32, 46, 56, 46, 32, 18, 4}; /* In 256ths. */
    static int32_t first[SIDE], count[SIDE];
    static int16_t weights[SIDE * TAPS];
    static uint8_t frame[SOURCE * STRIDE];
    static float table[3 * 256], out[3 * SIDE * SIDE];
    static const uint8_t picks[] = {0, 1, 2};
    for (int i = 0; i < SIDE; i++) {
        first[i] = i * (SOURCE - TAPS) / (SIDE - 1), count[i] = TAPS;
        for (int t = 0; t < TAPS; t++) weights[i * TAPS + t] = shares[t] << EF_COARSE_SHIFT;
    }
    ef_filter filter = {first, count, weights, TAPS, true};
    ef_job job = {
        .planes = {{frame, STRIDE, 3, picks, 3, filter, filter}}, .plane_count = 1,
        .height = SIDE, .width = SIDE, .picks = picks, .table = table, .floats = true, .out = out,
        .out_channels = 3, .out_height = SIDE, .out_width = SIDE, .element_size = 4, .planar = true,
    };
    for (const ef_kernels *const *set = ef_available_kernels(); *set; set++)
        if (strcmp((*set)->name, argv[1]) == 0) ef_run(&job, *set, calloc(ef_scratch_size(&job), 1));
    return 0;
}
