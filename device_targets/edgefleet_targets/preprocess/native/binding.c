/* The Python side of the pass: checks every buffer and index, then runs it without the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "pass.h"

/* For each plane its samples and two filters of three arrays; then matrix, table and output. */
#define MAX_VIEWS (EF_MAX_CHANNELS * 7 + 3)

typedef struct {
    Py_buffer items[MAX_VIEWS];
    int count;
} views;

static bool require(bool condition, const char *message) {
    if (!condition) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

/* Holds an array's memory until the call ends. An item size of 0 accepts any. */
static Py_buffer *hold(views *held, PyObject *array, int flags, int ndim, Py_ssize_t item_size) {
    Py_buffer *view = &held->items[held->count];
    if (PyObject_GetBuffer(array, view, flags) < 0) return NULL;
    held->count++;
    bool fits = view->ndim == ndim && view->len > 0 && (!item_size || view->itemsize == item_size) &&
                (uintptr_t)view->buf % (size_t)view->itemsize == 0;
    return require(fits, "an array is empty, or has the wrong rank, type or alignment") ? view : NULL;
}

static bool all_below(const uint8_t *values, Py_ssize_t n, size_t limit) {
    for (Py_ssize_t i = 0; i < n; i++)
        if (values[i] >= limit) return false;
    return true;
}

/* `outputs` is set by the first plane, and must then agree. */
static bool parse_filter(views *held, PyObject *const arrays[3], Py_ssize_t samples,
                         size_t *outputs, ef_filter *filter) {
    Py_buffer *first, *count, *weights;
    if (!(first = hold(held, arrays[0], PyBUF_C_CONTIGUOUS, 1, 4)) ||
        !(count = hold(held, arrays[1], PyBUF_C_CONTIGUOUS, 1, 4)) ||
        !(weights = hold(held, arrays[2], PyBUF_C_CONTIGUOUS, 2, 2)))
        return false;
    Py_ssize_t n = first->shape[0], pitch = weights->shape[1];
    if (*outputs == 0) *outputs = (size_t)n;
    if (!require(*outputs == (size_t)n && count->shape[0] == n && weights->shape[0] == n,
                 "the filters differ in length"))
        return false;
    *filter = (ef_filter){first->buf, count->buf, weights->buf, (size_t)pitch, false};
    for (Py_ssize_t i = 0; i < n; i++) {
        Py_ssize_t from = filter->first[i], taps = filter->count[i];
        if (!require(from >= 0 && taps >= 1 && taps <= pitch && from + taps <= samples,
                     "a filter reaches outside the picture"))
            return false;
    }
    filter->coarse = ef_is_coarse(filter, (size_t)n);
    return true;
}

static bool parse_plane(views *held, PyObject *item, ef_job *job, ef_plane *plane) {
    PyObject *array, *y[3], *x[3];
    Py_ssize_t channels;
    Py_buffer *samples;
    if (!require(PyTuple_Check(item), "a plane is a tuple") ||
        !PyArg_ParseTuple(item, "Oy#(OOO)(OOO)", &array, &plane->picks, &channels, &y[0], &y[1],
                          &y[2], &x[0], &x[1], &x[2]) ||
        !(samples = hold(held, array, PyBUF_STRIDES, 3, 1)))
        return false;
    const Py_ssize_t *shape = samples->shape, *strides = samples->strides;
    plane->data = samples->buf;
    plane->stride = strides[0];
    plane->step = (size_t)shape[2];
    plane->channels = (size_t)channels;
    return require((shape[1] == 1 || strides[1] == shape[2]) && (shape[2] == 1 || strides[2] == 1),
                   "a plane has gaps inside its rows") &&
           require(all_below(plane->picks, channels, plane->step), "no such byte in a sample") &&
           parse_filter(held, y, shape[0], &job->height, &plane->y) &&
           parse_filter(held, x, shape[1], &job->width, &plane->x);
}

/* Returns how many channels are there to pick from afterwards, or 0 for an error. */
static size_t parse_input(views *held, PyObject *planes, PyObject *matrix, ef_job *job) {
    size_t channels = 0;
    job->plane_count = (size_t)PyTuple_GET_SIZE(planes);
    if (!require(job->plane_count <= EF_MAX_CHANNELS, "too many planes")) return 0;
    for (size_t i = 0; i < job->plane_count; i++) {
        if (!parse_plane(held, PyTuple_GET_ITEM(planes, i), job, &job->planes[i])) return 0;
        channels += job->planes[i].channels;
    }
    if (!require(channels >= 1 && channels <= EF_MAX_CHANNELS, "1 to 3 channels")) return 0;
    if (matrix == Py_None) return channels;

    Py_buffer *rows = hold(held, matrix, PyBUF_C_CONTIGUOUS, 2, 4);
    if (!rows || !require(channels == 3 && rows->shape[0] <= EF_MAX_CHANNELS && rows->shape[1] == 4,
                          "a matrix mixes 3 channels, with up to 3 rows of 4"))
        return 0;
    job->matrix = rows->buf;
    return job->matrix_rows = (size_t)rows->shape[0];
}

static bool parse_output(views *held, PyObject *table_array, PyObject *out_array, ef_job *job) {
    Py_buffer *table, *out;
    if (!(table = hold(held, table_array, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT, 2, 0)) ||
        !(out = hold(held, out_array, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE, 3, table->itemsize)))
        return false;
    size_t channels = (size_t)out->shape[job->planar ? 0 : 2], size = (size_t)out->itemsize;
    job->table = table->buf;
    job->floats = strcmp(table->format, "f") == 0;
    job->out = out->buf;
    job->out_height = (size_t)out->shape[job->planar ? 1 : 0];
    job->out_width = (size_t)out->shape[job->planar ? 2 : 1];
    job->element_size = size;
    return require(size == 1 || size == 2 || size == 4, "elements have 1, 2 or 4 bytes") &&
           require(channels == job->out_channels && (size_t)table->shape[0] == channels &&
                       table->shape[1] == 256,
                   "the picks, table and output differ in channels") &&
           require(job->top + job->height <= job->out_height &&
                       job->left + job->width <= job->out_width,
                   "the picture does not fit the output");
}

static const ef_kernels *find_kernels(const char *name) {
    for (const ef_kernels *const *set = ef_available_kernels(); *set; set++)
        if (strcmp((*set)->name, name) == 0) return *set;
    PyErr_SetString(PyExc_ValueError, "this processor has no such kernels");
    return NULL;
}

static bool execute(const ef_job *job, const ef_kernels *kernels) {
    /* Zeroed, because whole tiles are transposed even where the picture ends inside one. */
    uint8_t *scratch = PyMem_RawCalloc(ef_scratch_size(job), 1);
    if (!scratch) return PyErr_NoMemory(), false;
    Py_BEGIN_ALLOW_THREADS
    ef_run(job, kernels, scratch);
    Py_END_ALLOW_THREADS
    PyMem_RawFree(scratch);
    return true;
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name;
    PyObject *plane_list, *matrix, *table, *out;
    Py_ssize_t picked, top, left;
    int planar;
    ef_job job = {0};
    if (!PyArg_ParseTuple(args, "sOOy#Ob(nn)pO", &name, &plane_list, &matrix, &job.picks, &picked,
                          &table, &job.pad, &top, &left, &planar, &out) ||
        !require(top >= 0 && left >= 0, "the corner is outside the output"))
        return NULL;
    job.out_channels = (size_t)picked;
    job.top = (size_t)top;
    job.left = (size_t)left;
    job.planar = planar;

    const ef_kernels *kernels = find_kernels(name);
    PyObject *planes = kernels ? PySequence_Tuple(plane_list) : NULL;
    if (!planes) return NULL;
    views held = {.count = 0};
    size_t channels = parse_input(&held, planes, matrix, &job);
    bool done = channels && require(all_below(job.picks, picked, channels), "no such channel") &&
                parse_output(&held, table, out, &job) && execute(&job, kernels);
    while (held.count) PyBuffer_Release(&held.items[--held.count]);
    Py_DECREF(planes);
    return done ? Py_NewRef(Py_None) : NULL;
}

static PyObject *kernel_names(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    const ef_kernels *const *sets = ef_available_kernels();
    Py_ssize_t n = 0;
    while (sets[n]) n++;
    PyObject *names = PyTuple_New(n);
    for (Py_ssize_t i = 0; names && i < n; i++) {
        PyObject *name = PyUnicode_FromString(sets[i]->name);
        if (name)
            PyTuple_SET_ITEM(names, i, name);
        else
            Py_CLEAR(names);
    }
    return names;
}

static PyMethodDef methods[] = {
    {"run", run, METH_VARARGS, "Run the pass that pass.h describes."},
    {"kernels", kernel_names, METH_NOARGS, "The kernels that this processor can run, best first."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native",
                                        .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
