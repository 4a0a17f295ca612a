#include <string.h>

#include "run.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define USE_AVX512
#define LANES 16
#define REGISTERS 32

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f"))), apply_to = function)
#include "kernels.h"
#pragma clang attribute pop
#else
#pragma GCC target("avx512f")
#include "kernels.h"
#endif

const Kernels kernels_avx512 = {"avx512", LANES, run_packed, run_loose};
#endif
