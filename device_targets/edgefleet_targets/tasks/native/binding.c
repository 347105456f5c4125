/* The Python side of runs.h: checks every buffer and index before the kernels get them. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "runs.h"

#define MOST_SIDE ((int64_t)1 << 24)

static bool require(bool condition, const char *message) {
    if (!condition) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

/* `view` starts zeroed, and may be released whether or not this succeeds. */
static bool hold(Py_buffer *view, PyObject *array, int flags, int ndim, Py_ssize_t item_size) {
    return PyObject_GetBuffer(array, view, PyBUF_C_CONTIGUOUS | flags) == 0 &&
           require(view->ndim == ndim && view->itemsize == item_size &&
                       (uintptr_t)view->buf % (size_t)item_size == 0,
                   "an array has the wrong rank, type or alignment");
}

static PyObject *best_classes(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *given, *out, *result = NULL;
    Py_buffer scores = {0}, best = {0};
    if (PyArg_ParseTuple(args, "OO", &given, &out) && hold(&scores, given, 0, 3, 4) &&
        hold(&best, out, PyBUF_WRITABLE, 2, 2) &&
        require(scores.shape[0] == best.shape[0] && scores.shape[1] == best.shape[1] &&
                    scores.shape[2] >= 1 && scores.shape[2] <= UINT16_MAX,
                "the scores do not fit the classes"))
        result = PyBool_FromLong(
            ef_best_classes(scores.buf, (size_t)best.len / 2, (size_t)scores.shape[2], best.buf));
    PyBuffer_Release(&scores);
    PyBuffer_Release(&best);
    return result;
}

static bool scores_cover(const ef_grid *grid, size_t count) {
    size_t cells = grid->rows * grid->columns;
    uint16_t highest = 0;
    for (size_t i = 0; i < cells; i++) highest = grid->best[i] > highest ? grid->best[i] : highest;
    double last = (double)(cells - 1) * (double)grid->cell_step + highest * (double)grid->class_step;
    return require(last < (double)count, "a class has no score");
}

static bool is_inside(const ef_span *span, int64_t side) {
    return require(0 <= span->start && span->start < span->stop && span->stop <= side &&
                       side <= MOST_SIDE,
                   "a span is empty, or outside the picture");
}

/* The last run begins after the last pixel. */
static PyObject *runs_of(const ef_grid *grid, int64_t pixels) {
    size_t room = 0;
    ef_progress progress = {.count = 1, .west = SIZE_MAX};
    bool fits = (progress.changes = PyMem_Malloc(grid->rows * sizeof(size_t))) != NULL;
    for (int64_t x = grid->x.start; fits && x < grid->x.stop; x++) {
        if (progress.count + grid->rows + 2 > room) {
            ef_run *more = PyMem_Realloc(progress.runs, 2 * (room + grid->rows + 2) * sizeof(ef_run));
            if (!(fits = more != NULL)) break;
            if (!room) more[0] = (ef_run){0, EF_NO_CLASS};
            progress.runs = more;
            room = 2 * (room + grid->rows + 2);
        }
        ef_column(grid, x, &progress);
    }
    if (fits && progress.runs[progress.count - 1].start < pixels)
        progress.runs[progress.count++] = (ef_run){pixels, EF_NO_CLASS};
    Py_ssize_t size = (Py_ssize_t)(progress.count * sizeof(ef_run));
    PyObject *result = fits ? PyBytes_FromStringAndSize((char *)progress.runs, size) : PyErr_NoMemory();
    PyMem_Free(progress.runs);
    PyMem_Free(progress.changes);
    return result;
}

static PyObject *upscale(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *classes, *given, *result = NULL;
    Py_buffer best = {0}, scores = {0};
    Py_ssize_t cell_step, class_step, step;
    long long y[2], x[2], height, width;
    ef_grid grid = {0};
    if (PyArg_ParseTuple(args, "OO(nn)n(LLdd)(LLdd)(LL)", &classes, &given, &cell_step, &class_step,
                         &step, &y[0], &y[1], &grid.y.scale, &grid.y.shift, &x[0], &x[1],
                         &grid.x.scale, &grid.x.shift, &height, &width) &&
        hold(&best, classes, 0, 2, 2) && (given == Py_None || hold(&scores, given, 0, 1, 4)) &&
        require(best.len > 0 && cell_step >= 0 && class_step >= 0 && step >= 1 && step <= MOST_SIDE,
                "the grid is empty, or a step is out of range")) {
        grid.best = best.buf, grid.rows = (size_t)best.shape[0], grid.columns = (size_t)best.shape[1];
        grid.scores = scores.buf, grid.step = (size_t)step, grid.height = height;
        grid.cell_step = (size_t)cell_step, grid.class_step = (size_t)class_step;
        grid.y.start = y[0], grid.y.stop = y[1], grid.x.start = x[0], grid.x.stop = x[1];
        if (is_inside(&grid.y, height) && is_inside(&grid.x, width) &&
            (given == Py_None || scores_cover(&grid, (size_t)scores.len / 4)))
            result = runs_of(&grid, height * width);
    }
    PyBuffer_Release(&best);
    PyBuffer_Release(&scores);
    return result;
}

static bool ascend(const int64_t *edges, size_t count, int64_t pixels) {
    int64_t last = 0;
    size_t i = 0;
    while (i < count && edges[i] >= last) last = edges[i++];
    return require(i == count && last <= pixels && pixels <= MOST_SIDE * MOST_SIDE,
                   "a mask's edges do not ascend within its pixels");
}

static PyObject *encode(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *given, *result = NULL;
    Py_buffer edges = {0};
    long long pixels;
    if (PyArg_ParseTuple(args, "OL", &given, &pixels) && hold(&edges, given, 0, 1, 8) &&
        ascend(edges.buf, (size_t)edges.len / 8, pixels)) {
        size_t count = (size_t)edges.len / 8;
        char *text = PyMem_Malloc((count + 1) * EF_MOST_CHARACTERS);
        result = text ? PyUnicode_FromStringAndSize(
                            text, (Py_ssize_t)ef_encode(edges.buf, count, pixels, text))
                      : PyErr_NoMemory();
        PyMem_Free(text);
    }
    PyBuffer_Release(&edges);
    return result;
}

static PyMethodDef methods[] = {
    {"best_classes", best_classes, METH_VARARGS, "Find each cell's best class."},
    {"upscale", upscale, METH_VARARGS, "The start and the class of each run, as 64-bit integers."},
    {"encode", encode, METH_VARARGS, "COCO's text for a mask's edges."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native",
                                        .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
