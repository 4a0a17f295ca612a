/* The primitives of maths.h and noise.h, with one float per CUDA thread. NVRTC has no standard headers. */
typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;

typedef float Floats;
typedef int32_t Ints;
typedef uint32_t Bits;
typedef bool Mask;

#define INLINE __device__ __forceinline__
#define SCALAR INLINE
#ifndef INFINITY
#define INFINITY from_bits(0x7f800000u)
#define NAN from_bits(0x7fc00000u)
#endif

INLINE Floats all(float x) { return x; }
INLINE Bits bits_of(Floats x) { return __float_as_uint(x); }
INLINE Floats from_bits(Bits bits) { return __uint_as_float(bits); }
INLINE Floats from_ints(Ints x) { return (float)x; }
INLINE Floats choose(Mask mask, Floats yes, Floats no) { return mask ? yes : no; }
INLINE bool merged(Mask mask) { return mask; }
INLINE Floats mad(Floats a, Floats b, Floats c) { return fmaf(a, b, c); }
INLINE Floats square_root(Floats x) { return sqrtf(x); }

/* Not fmaxf and fminf, which would drop a NaN in x. */
INLINE Floats at_least(Floats low, Floats x) { return x < low ? low : x; }
INLINE Floats at_most(Floats high, Floats x) { return x > high ? high : x; }

/* These functions are long and rarely run, so they are not inlined. */
__device__ __noinline__ Floats library_sine(Floats x, uint32_t quarters) { return quarters ? cosf(x) : sinf(x); }
__device__ __noinline__ Floats library_pow(Floats a, Floats b) { return powf(a, b); }
