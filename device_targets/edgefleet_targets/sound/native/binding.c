/* The Python side of the features: checks every buffer and index, then runs without the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "mel.h"

enum { SAMPLES, WINDOW, TWIDDLES, FIRST, COUNT, WEIGHTS, OUT, DCT, ARRAYS };

static bool require(bool condition, const char *message) {
    if (!condition) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

/* Every array has elements of four bytes. */
static bool hold(PyObject *array, int which, Py_buffer *view) {
    int ndim = which == TWIDDLES || which >= OUT ? 2 : 1;
    if (PyObject_GetBuffer(array, view, PyBUF_C_CONTIGUOUS | (which == OUT ? PyBUF_WRITABLE : 0)))
        return false;
    return require(view->ndim == ndim && view->itemsize == 4 && (uintptr_t)view->buf % 4 == 0 &&
                       (view->len > 0 || which == WEIGHTS),
                   "an array is empty, or has the wrong rank, type or alignment");
}

static bool bands_fit(const ef_mel_job *job, Py_ssize_t weights) {
    for (size_t b = 0; b < job->bands; b++) {
        int64_t first = job->first[b], count = job->count[b];
        if (first < 0 || count < 0 || first + count > (int64_t)job->n_fft / 2 + 1) return false;
        weights -= count;
    }
    return weights == 0;
}

static bool parse(const Py_buffer *v, Py_ssize_t hop, ef_mel_job *job) {
    job->samples = v[SAMPLES].buf, job->window = v[WINDOW].buf, job->twiddles = v[TWIDDLES].buf;
    job->first = v[FIRST].buf, job->count = v[COUNT].buf, job->weights = v[WEIGHTS].buf;
    job->out = v[OUT].buf, job->dct = v[DCT].buf, job->hop = (size_t)hop;
    job->window_length = (size_t)v[WINDOW].shape[0], job->n_fft = (size_t)v[TWIDDLES].shape[0];
    job->rows = (size_t)v[OUT].shape[0], job->frames = (size_t)v[OUT].shape[1];
    job->bands = (size_t)v[FIRST].shape[0];
    Py_ssize_t room = v[SAMPLES].shape[0] - v[WINDOW].shape[0], bands = v[FIRST].shape[0];
    return require(v[TWIDDLES].shape[1] == 2 && job->window_length <= job->n_fft,
                   "the window does not fit the FFT") &&
           require(hop > 0 && room >= 0 && v[OUT].shape[1] - 1 <= room / hop,
                   "a frame reaches outside the samples") &&
           require(v[COUNT].shape[0] == bands && bands_fit(job, v[WEIGHTS].shape[0]),
                   "a band reaches outside the bins or the weights") &&
           require(job->dct ? v[DCT].shape[0] == v[OUT].shape[0] && v[DCT].shape[1] == bands
                            : v[OUT].shape[0] == bands,
                   "the output has the wrong number of rows") &&
           require(job->least > 0, "the least value must be above zero");
}

static bool execute(const ef_mel_job *job, bool wide) {
    void *scratch = PyMem_RawMalloc(ef_mel_scratch_size(job));
    if (!scratch) return PyErr_NoMemory(), false;
    Py_BEGIN_ALLOW_THREADS
    ef_mel(job, wide, scratch);
    Py_END_ALLOW_THREADS
    PyMem_RawFree(scratch);
    return true;
}

static PyObject *mel(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *a[ARRAYS];
    Py_ssize_t hop;
    int squared, from_max, wide = 1;
    ef_mel_job job = {0};
    if (!PyArg_ParseTuple(args, "On(OOp)(OOO)(ffffp)OO|p", &a[SAMPLES], &hop, &a[WINDOW],
                          &a[TWIDDLES], &squared, &a[FIRST], &a[COUNT], &a[WEIGHTS], &job.scale,
                          &job.offset, &job.least, &job.range, &from_max, &a[DCT], &a[OUT], &wide))
        return NULL;
    job.squared = squared, job.from_max = from_max;
    Py_buffer views[ARRAYS] = {0};
    bool done = true;
    for (int i = 0; done && i < ARRAYS; i++)
        done = (i == DCT && a[i] == Py_None) || hold(a[i], i, &views[i]);
    done = done && parse(views, hop, &job) && execute(&job, wide);
    for (int i = 0; i < ARRAYS; i++) PyBuffer_Release(&views[i]);
    return done ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef methods[] = {
    {"mel", mel, METH_VARARGS, "Compute the features that mel.h describes."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native",
                                        .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
