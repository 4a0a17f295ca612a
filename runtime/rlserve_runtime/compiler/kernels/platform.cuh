/* What the other headers need from CUDA. NVRTC has no standard headers. */
typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;

#define LANES 1
#define INLINE __device__ __forceinline__
#define RARE __device__ __noinline__

INLINE float mad(float a, float b, float c) { return fmaf(a, b, c); }
INLINE float square_root(float x) { return sqrtf(x); }

/* A copy from global to shared memory. From sm_80 on, it runs in the background until `finish_copies`. */
#if __CUDA_ARCH__ >= 800
INLINE void start_copy(float4 *to, const float4 *from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((uint32_t)__cvta_generic_to_shared(to)), "l"(from));
}
INLINE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#else
INLINE void start_copy(float4 *to, const float4 *from) { *to = __ldg(from); }
INLINE void finish_copies() {}
#endif
