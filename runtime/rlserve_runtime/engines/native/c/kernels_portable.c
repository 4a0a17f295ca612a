#include <string.h>

#include "run.h"

#if defined(WIDEST_SHAPES) /* For tests: the AVX-512 kernels' shapes, on a processor that lacks the instructions. */
#define LANES 16
#define REGISTERS 32
#else
#define LANES 4
#define REGISTERS 16
#endif

#include "kernels.h"

const Kernels kernels_portable = {"portable", LANES, run_packed, run_loose};
