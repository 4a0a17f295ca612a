#include <string.h>

#include "run.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define USE_AVX2
#define USE_F16C /* Every processor with AVX2 has it. */
#define LANES 8
#define REGISTERS 16

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#include "kernels.h"
#pragma clang attribute pop
#else
#pragma GCC target("avx2,fma,f16c")
#include "kernels.h"
#endif

const Kernels kernels_avx2 = {"avx2", LANES, run_packed, run_loose};
#endif
