// Builds a generated kernel, unchanged, for the CPU. SOURCE is its file, and KERNELS applies a macro to each name.
#include "thread.h"

extern "C" {
__attribute__((visibility("default"))) Thread shim_thread;
}

struct alignas(16) float4 {
    float x, y, z, w;
};

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define threadIdx shim_thread.index
#define blockIdx shim_thread.block
#define __syncthreads() shim_thread.barrier(__LINE__)
#define __ldg(address) (*(address))
#define atomicOr(address, bits) __atomic_fetch_or(address, bits, __ATOMIC_RELAXED)
#define fmaf __builtin_fmaf
#define sqrtf __builtin_sqrtf

// The source's `extern __shared__ float4 shared_memory[]` then declares this pointer, to a block of the exact size.
#define __shared__
#define shared_memory (*shim_shared)
namespace rlserve {
__attribute__((visibility("default"))) float4 (*shim_shared)[] asm("shim_shared");
}

#include SOURCE

#define ENTRY(name) \
    extern "C" __attribute__((visibility("default"))) void shim_##name(const void *call) { \
        rlserve::name(*(const rlserve::Call *)call); \
    }
KERNELS(ENTRY)

extern "C" __attribute__((visibility("default"))) const unsigned long shim_call_bytes = sizeof(rlserve::Call);
