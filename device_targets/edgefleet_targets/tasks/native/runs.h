/* From a model's grid of scores to runs of classes. Nothing here allocates or knows Python. */
#ifndef EF_RUNS_H
#define EF_RUNS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EF_NO_CLASS (-1)
#define EF_MOST_CHARACTERS 13 /* Of one number in COCO's run lengths. */

/* Pixels along one axis. The centre of pixel n lies at the cell n * scale + shift. */
typedef struct {
    int64_t start, stop;
    double scale, shift;
} ef_span;

typedef struct {
    const uint16_t *best; /* The class of each cell, row by row. */
    size_t rows, columns;
    /* A class's score in a cell is scores[cell * cell_step + class * class_step]. With a class_step
     * of 0, that is class 1's, and class 0 scores 0. With no scores, a cell's own class scores 1. */
    const float *scores;
    size_t cell_step, class_step;
    size_t step; /* Only cells this far apart are read, from the middle of the first such block. */
    ef_span y, x; /* In those cells. */
    int64_t height; /* Of the picture, whose pixels are numbered down each column in turn. */
} ef_grid;

typedef struct {
    int64_t start, number;
} ef_run;

/* Where `ef_column` goes on from. Begin with a count of 1, a run of EF_NO_CLASS from 0, and
 * `west` as SIZE_MAX. `changes` has room for a number for each row of the grid. */
typedef struct {
    ef_run *runs;
    size_t count;
    size_t west, *changes, change_count;
} ef_progress;

/* Writes the best class of each cell, whose scores lie together. False if one is not finite. */
bool ef_best_classes(const float *scores, size_t cells, size_t classes, uint16_t *best);

/* Adds the runs of one column of pixels: at most one more than the grid has rows. */
void ef_column(const ef_grid *grid, int64_t x, ef_progress *progress);

/* Writes COCO's text for a mask's edges, and returns its length. There are count + 1 numbers. */
size_t ef_encode(const int64_t *edges, size_t count, int64_t pixels, char *text);

#endif
