/* The few parts of ONNX Runtime's C interface that an operator needs.
   Its wheels hold no header. Its table of functions only grows, so each keeps its place. */
#ifndef EF_ORT_INTERFACE_H
#define EF_ORT_INTERFACE_H

#include <stddef.h>
#include <stdint.h>

typedef void (*ort_function)(void);
typedef const ort_function *ort_table;
typedef void *ort_status; /* NULL is success. */

typedef struct {
    ort_table (*table)(uint32_t minor_version);
    const char *(*version)(void);
} ort_base;

enum { ORT_FLOAT = 1, ORT_UINT8 = 2, ORT_INT8 = 3 };
enum { ORT_FAILED = 1, ORT_BAD_ARGUMENT = 2 };
enum { ORT_OLDEST = 16, ORT_WITH_THREADS = 17 };

#define ORT_AT(table, place, result, ...) ((result(*)(__VA_ARGS__))(table)[place])
#define ort_new_status(t) ORT_AT(t, 0, ort_status, int, const char *)
#define ort_new_domain(t) ORT_AT(t, 26, ort_status, const char *, void **)
#define ort_add_operator(t) ORT_AT(t, 27, ort_status, void *, const void *)
#define ort_add_domain(t) ORT_AT(t, 28, ort_status, void *, void *)
#define ort_data(t) ORT_AT(t, 51, ort_status, void *, void **)
#define ort_rank(t) ORT_AT(t, 61, ort_status, void *, size_t *)
#define ort_dimensions(t) ORT_AT(t, 62, ort_status, void *, int64_t *, size_t)
#define ort_count(t) ORT_AT(t, 64, ort_status, void *, size_t *)
#define ort_shape(t) ORT_AT(t, 65, ort_status, void *, void **)
#define ort_input(t) ORT_AT(t, 90, ort_status, void *, size_t, void **)
#define ort_output(t) ORT_AT(t, 91, ort_status, void *, size_t, const int64_t *, size_t, void **)
#define ort_free_shape(t) ORT_AT(t, 99, void, void *)
#define ort_in_parallel(t) \
    ORT_AT(t, 274, ort_status, void *, void (*)(void *, size_t), size_t, size_t, void *)

/* An operator, as version 16 has it. */
typedef struct ort_operator ort_operator;
struct ort_operator {
    uint32_t version;
    ort_function old_create;
    const char *(*name)(const ort_operator *);
    const char *(*provider)(const ort_operator *);
    int (*input_type)(const ort_operator *, size_t);
    size_t (*input_count)(const ort_operator *);
    int (*output_type)(const ort_operator *, size_t);
    size_t (*output_count)(const ort_operator *);
    ort_function old_compute;
    void (*destroy)(void *kernel);
    int (*input_is_optional)(const ort_operator *, size_t);
    int (*output_is_optional)(const ort_operator *, size_t);
    int (*input_memory)(const ort_operator *, size_t);
    ort_function variadic[4];
    ort_status (*create)(const ort_operator *, ort_table, const void *info, void **kernel);
    ort_status (*compute)(void *kernel, void *context);
};

#endif
