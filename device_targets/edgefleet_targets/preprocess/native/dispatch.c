#include "kernels.h"

const ef_kernels *const *ef_available_kernels(void) {
#if defined(__x86_64__)
    static const ef_kernels *const sets[] = {&ef_avx512, &ef_avx2, &ef_scalar, NULL};
    if (!__builtin_cpu_supports("avx2")) return sets + 2;
    return __builtin_cpu_supports("avx512bw") ? sets : sets + 1;
#elif defined(__aarch64__)
    static const ef_kernels *const sets[] = {&ef_neon, &ef_scalar, NULL}; /* NEON is mandatory. */
    return sets;
#else
    static const ef_kernels *const sets[] = {&ef_scalar, NULL};
    return sets;
#endif
}
