#include <string.h>

#include "run.h"

#if defined(__aarch64__)
#include <arm_neon.h>

#define USE_NEON
#define LANES 4
#define REGISTERS 32

#include "kernels.h"

const Kernels kernels_neon = {"neon", LANES, run_packed, run_loose};
#endif
