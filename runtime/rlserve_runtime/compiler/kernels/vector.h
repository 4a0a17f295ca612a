/* The primitives of maths.h, as vectors of LANES floats. Intrinsics are used only where C has no operator. */
#include <math.h>
#include <stdint.h>

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef Ints Mask; /* The result of a comparison. */
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define INLINE static inline __attribute__((always_inline))
#if defined(SANITIZED) /* A check on every unrolled access takes many minutes to compile. */
#define UNROLLED
#elif defined(__clang__)
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

INLINE Floats load(const float *from) { return *(const Unaligned *)from; }
INLINE void store(float *to, Floats x) { *(Unaligned *)to = x; }
INLINE Floats all(float x) { return x - (Floats){0}; }
INLINE Bits bits_of(Floats x) { return (Bits)x; }
INLINE Floats from_bits(Bits bits) { return (Floats)bits; }
INLINE Floats from_ints(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats choose(Mask mask, Floats yes, Floats no) { return (Floats)((mask & (Mask)yes) | (~mask & (Mask)no)); }

INLINE int32_t merged(Mask mask) {
    int32_t bits = 0;
    for (int lane = 0; lane < LANES; lane++) bits |= mask[lane];
    return bits;
}

INLINE Floats each(float (*function)(float), Floats x) {
    for (int lane = 0; lane < LANES; lane++) x[lane] = function(x[lane]);
    return x;
}

INLINE Floats library_sine(Floats x, uint32_t quarters) { return each(quarters ? cosf : sinf, x); }

INLINE Floats library_pow(Floats a, Floats b) {
    for (int lane = 0; lane < LANES; lane++) a[lane] = powf(a[lane], b[lane]);
    return a;
}

/* mad(a, b, c) is a * b + c. at_least(low, x) and at_most(high, x) keep a NaN in x. */
#if defined(USE_AVX512)
#define mad _mm512_fmadd_ps
#define at_least _mm512_max_ps
#define at_most _mm512_min_ps
#define square_root _mm512_sqrt_ps
#elif defined(USE_AVX2)
#define mad _mm256_fmadd_ps
#define at_least _mm256_max_ps
#define at_most _mm256_min_ps
#define square_root _mm256_sqrt_ps
#elif defined(USE_NEON)
#define mad(a, b, c) vfmaq_f32(c, a, b)
#define at_least vmaxq_f32
#define at_most vminq_f32
#define square_root vsqrtq_f32
#else
INLINE Floats mad(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats at_least(Floats low, Floats x) { return choose(x < low, low, x); }
INLINE Floats at_most(Floats high, Floats x) { return choose(x > high, high, x); }
INLINE Floats square_root(Floats x) { return each(sqrtf, x); }
#endif
