/* Gives ONNX Runtime the operators edgefleet.SwishU8 and edgefleet.SwishS8.
   Their inputs are x, in_scales, in_zeros, out_scales and out_zero. */
#include <Python.h>

#include <stdlib.h>

#include "ort_interface.h"
#include "swish.h"

enum { VALUES, IN_SCALES, IN_ZEROS, OUT_SCALES, OUT_ZERO, INPUTS };
enum { MOST_AXES = 8, LEAST_FOR_A_THREAD = 32768 };

#define TRY(call)                         \
    do {                                  \
        ort_status failure = (call);      \
        if (failure) return failure;      \
    } while (0)

typedef struct {
    ort_operator base;
    const char *name;
    int type;
} swish_operator;

typedef struct {
    void *data;
    size_t count, rank;
    int64_t dimensions[MOST_AXES];
} tensor;

typedef struct {
    ef_swish_plan plan;
    const uint8_t *from;
    uint8_t *to;
    size_t count, share;
} work;

static ort_table ort;
static bool has_threads;

static ort_status read_input(void *context, size_t index, tensor *found) {
    void *value, *shape;
    TRY(ort_input(ort)(context, index, &value));
    TRY(ort_data(ort)(value, &found->data));
    TRY(ort_shape(ort)(value, &shape));
    ort_status status = ort_count(ort)(shape, &found->count);
    if (!status) status = ort_rank(ort)(shape, &found->rank);
    if (!status) status = ort_dimensions(ort)(shape, found->dimensions, MOST_AXES);
    ort_free_shape(ort)(shape);
    return status;
}

static bool fit(const tensor *in) {
    size_t rank = in[VALUES].rank, channels = in[IN_SCALES].count;
    return rank > 0 && rank <= MOST_AXES && channels > 0 &&
           (size_t)in[VALUES].dimensions[rank - 1] == channels && in[IN_ZEROS].count == channels &&
           (in[OUT_SCALES].count == 1 || in[OUT_SCALES].count == channels) &&
           in[OUT_ZERO].count == 1;
}

static void do_share(void *given, size_t index) {
    const work *job = given;
    size_t start = index * job->share, left = job->count - start;
    ef_swish(&job->plan, job->from + start, job->to + start, left < job->share ? left : job->share);
}

static ort_status compute(void *kernel, void *context) {
    tensor in[INPUTS];
    for (size_t i = 0; i < INPUTS; i++) TRY(read_input(context, i, &in[i]));
    if (!fit(in))
        return ort_new_status(ort)(ORT_BAD_ARGUMENT, "Swish needs a scale for each channel.");
    void *output, *to;
    TRY(ort_output(ort)(context, 0, in[VALUES].dimensions, in[VALUES].rank, &output));
    TRY(ort_data(ort)(output, &to));
    ef_swish_scales scales = {
        .channels = in[IN_SCALES].count,
        .is_signed = ((const swish_operator *)kernel)->type == ORT_INT8,
        .in_scales = in[IN_SCALES].data,
        .in_zeros = in[IN_ZEROS].data,
        .out_scales = in[OUT_SCALES].data,
        .out_scale_count = in[OUT_SCALES].count,
        .out_zero = *(const uint8_t *)in[OUT_ZERO].data,
    };
    size_t period = ef_swish_period(scales.channels);
    float *room = malloc(3 * period * sizeof(float));
    if (!room) return ort_new_status(ort)(ORT_FAILED, "Swish failed: std::bad_alloc");
    work job = {ef_swish_prepare(&scales, room), in[VALUES].data, to, in[VALUES].count,
                (LEAST_FOR_A_THREAD / period + 1) * period};
    size_t shares = (job.count + job.share - 1) / job.share;
    ort_status status = NULL;
    if (has_threads && shares > 1)
        status = ort_in_parallel(ort)(context, do_share, shares, 0, &job);
    else
        ef_swish(&job.plan, job.from, job.to, job.count);
    free(room);
    return status;
}

static ort_status create(const ort_operator *op, ort_table Py_UNUSED(table),
                         const void *Py_UNUSED(info), void **kernel) {
    *kernel = (void *)op; /* A kernel keeps nothing of its own. */
    return NULL;
}

static void destroy(void *Py_UNUSED(kernel)) {}
static const char *name(const ort_operator *op) { return ((const swish_operator *)op)->name; }
static const char *on_cpu(const ort_operator *Py_UNUSED(op)) { return NULL; }
static size_t input_count(const ort_operator *Py_UNUSED(op)) { return INPUTS; }
static size_t output_count(const ort_operator *Py_UNUSED(op)) { return 1; }
static int as_usual(const ort_operator *Py_UNUSED(op), size_t Py_UNUSED(index)) { return 0; }

static int type_at(const ort_operator *op, size_t index) {
    bool is_scale = index == IN_SCALES || index == OUT_SCALES;
    return is_scale ? ORT_FLOAT : ((const swish_operator *)op)->type;
}

#define SWISH                                                                                   \
    {.version = ORT_OLDEST, .name = name, .provider = on_cpu, .input_type = type_at,            \
     .input_count = input_count, .output_type = type_at, .output_count = output_count,          \
     .destroy = destroy, .input_is_optional = as_usual, .output_is_optional = as_usual,         \
     .input_memory = as_usual, .create = create, .compute = compute}

static const swish_operator operators[] = {{SWISH, "SwishU8", ORT_UINT8},
                                           {SWISH, "SwishS8", ORT_INT8}};

/* ONNX Runtime calls this for each session, with Python's lock held. */
__attribute__((visibility("default"))) ort_status RegisterCustomOps(void *options,
                                                                    const ort_base *base) {
    static void *domain; /* It must outlive every session. */
    if (!domain) {
        int major = 0, minor = 0;
        sscanf(base->version(), "%d.%d", &major, &minor);
        has_threads = major > 1 || minor >= ORT_WITH_THREADS;
        /* An older one lacks this interface, and runs the function that the model holds. */
        if (!has_threads && minor < ORT_OLDEST) return NULL;
        ort = base->table(has_threads ? ORT_WITH_THREADS : ORT_OLDEST);
        TRY(ort_new_domain(ort)("edgefleet", &domain));
        for (size_t i = 0; i < 2; i++) TRY(ort_add_operator(ort)(domain, &operators[i]));
    }
    return ort_add_domain(ort)(options, domain);
}

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native"};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
