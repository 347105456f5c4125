#include "runs.h"

#include <float.h>
#include <math.h>

/* Most cells have the class of the one before. Checking that has no branch, so it is vectorised. */
bool ef_best_classes(const float *scores, size_t cells, size_t classes, uint16_t *best) {
    size_t winner = 0;
    for (size_t cell = 0; cell < cells; cell++, scores += classes) {
        float top = scores[winner];
        uint32_t lower = 0;
        for (size_t c = 0; c < classes; c++) lower += (scores[c] < top) & (scores[c] >= -FLT_MAX);
        if (lower + 1 != classes || !isfinite(top)) {
            winner = 0;
            for (size_t c = 0; c < classes; c++) {
                if (!isfinite(scores[c])) return false;
                if (scores[c] > scores[winner]) winner = c;
            }
        }
        best[cell] = (uint16_t)winner;
    }
    return true;
}

static double score(const ef_grid *grid, size_t cell, size_t number) {
    if (!grid->scores) return grid->best[cell] == number;
    if (!grid->class_step && !number) return 0;
    return grid->scores[cell * grid->cell_step + number * grid->class_step];
}

/* How far class `a` scores above `b`, at `share` of the way from one cell to another. */
static double lead(const ef_grid *grid, size_t west, size_t east, double share, size_t a, size_t b) {
    double near = score(grid, west, a) - score(grid, west, b);
    return near + (score(grid, east, a) - score(grid, east, b) - near) * share;
}

/* An empty run is dropped, and one that repeats the class before it is not begun. */
static void begin(ef_progress *progress, int64_t start, int64_t number) {
    if (progress->runs[progress->count - 1].start >= start)
        start = progress->runs[--progress->count].start;
    if (!progress->count || progress->runs[progress->count - 1].number != number)
        progress->runs[progress->count++] = (ef_run){start, number};
}

/* NaN becomes `low`. */
static double clamp(double value, double low, double high) {
    return value > low ? (value < high ? value : high) : low;
}

void ef_column(const ef_grid *grid, int64_t x, ef_progress *progress) {
    size_t step = grid->step, pitch = step * grid->columns;
    size_t top = (step < grid->rows ? step : grid->rows) / 2;
    size_t left = (step < grid->columns ? step : grid->columns) / 2;
    size_t rows = (grid->rows - top - 1) / step + 1, last = (grid->columns - left - 1) / step;
    double at = clamp((double)x * grid->x.scale + grid->x.shift, 0, (double)last);
    size_t column = (size_t)at, west = top * grid->columns + left + column * step;
    size_t east = column < last ? west + step : west;
    double share = at - (double)column;
    const uint16_t *best = grid->best;

    /* The rows in which the class may change serve all the pixels between two columns of cells. */
    if (progress->west != west) {
        size_t count = 0, before = SIZE_MAX;
        for (size_t row = 0; row < rows; row++) {
            size_t a = best[west + row * pitch], b = best[east + row * pitch];
            if (a != b || a != before) progress->changes[count++] = row;
            before = a == b ? a : SIZE_MAX;
        }
        progress->west = west;
        progress->change_count = count;
    }

    size_t above = 0;
    int64_t first = x * grid->height;
    for (size_t i = 0; i < progress->change_count; i++) {
        size_t row = progress->changes[i], w = west + row * pitch, e = east + row * pitch;
        size_t now = best[w];
        if (now != best[e] && lead(grid, w, e, share, now, best[e]) < 0) now = best[e];
        if (row == 0) {
            begin(progress, first + grid->y.start, (int64_t)now);
        } else if (now != above) {
            double up = clamp(lead(grid, w - pitch, e - pitch, share, above, now), 1e-12, 1e300);
            double down = clamp(lead(grid, w, e, share, now, above), 1e-12, 1e300);
            double y = ceil(((double)row - down / (up + down) - grid->y.shift) / grid->y.scale);
            y = clamp(y, (double)grid->y.start, (double)grid->y.stop);
            begin(progress, first + (int64_t)y, (int64_t)now);
        }
        above = now;
    }
    begin(progress, first + grid->y.stop, EF_NO_CLASS);
}

/* From the fourth on, a length is written as its difference from the last but one. */
size_t ef_encode(const int64_t *edges, size_t count, int64_t pixels, char *text) {
    size_t length = 0;
    int64_t earlier[2] = {0, 0};
    for (size_t i = 0; i <= count; i++) {
        int64_t run = (i < count ? edges[i] : pixels) - (i ? edges[i - 1] : 0);
        if (i == count && count && !run) break;
        int64_t number = run - (i > 2 ? earlier[i % 2] : 0);
        earlier[i % 2] = run;
        for (bool more = true; more;) {
            int64_t bits = number & 0x1F;
            number = (number - bits) / 32;
            more = number != (bits & 0x10 ? -1 : 0);
            text[length++] = (char)(48 + bits + (more ? 0x20 : 0));
        }
    }
    return length;
}
