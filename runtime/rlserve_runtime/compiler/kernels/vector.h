/* The primitives of maths.h, as vectors of LANES floats. Intrinsics are used only where C has no operator. */

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef Ints Mask; /* The result of a comparison. */
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define LANE(x, lane) (x)[lane]

INLINE Floats load(const float *from) { return *(const Unaligned *)from; }
INLINE void store(float *to, Floats x) { *(Unaligned *)to = x; }
INLINE Bits bits_of(Floats x) { return (Bits)x; }
INLINE Floats from_bits(Bits bits) { return (Floats)bits; }
INLINE Floats from_ints(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats choose(Mask mask, Floats yes, Floats no) { return (Floats)((mask & (Mask)yes) | (~mask & (Mask)no)); }

INLINE Floats all(float x) {
    const Bits zeros = {0};
    return from_bits(zeros | to_bits(x));
}

/* at_least(low, x) and at_most(high, x) keep a NaN in x. merged(mask) is not 0 if any lane is true. */
#if defined(USE_AVX512)
#define fused_mad _mm512_fmadd_ps
#define at_least _mm512_max_ps
#define at_most _mm512_min_ps
#define square_root _mm512_sqrt_ps
#define merged(mask) _mm512_test_epi32_mask((__m512i)(mask), (__m512i)(mask))
#elif defined(USE_AVX2)
#define fused_mad _mm256_fmadd_ps
#define at_least _mm256_max_ps
#define at_most _mm256_min_ps
#define square_root _mm256_sqrt_ps
#define merged(mask) _mm256_movemask_ps((Floats)(mask))
#elif defined(USE_SSE2)
#define at_least _mm_max_ps
#define at_most _mm_min_ps
#define square_root _mm_sqrt_ps
#define merged(mask) _mm_movemask_ps((Floats)(mask))
#elif defined(USE_WASM)
#define at_least(low, x) (Floats) wasm_f32x4_pmax((v128_t)(x), (v128_t)(low))
#define at_most(high, x) (Floats) wasm_f32x4_pmin((v128_t)(x), (v128_t)(high))
#define square_root(x) (Floats) wasm_f32x4_sqrt((v128_t)(x))
#define merged(mask) wasm_v128_any_true((v128_t)(mask))
#elif defined(USE_NEON)
#define fused_mad(a, b, c) vfmaq_f32(c, a, b)
#define square_root vsqrtq_f32
#define merged(mask) vmaxvq_u32((uint32x4_t)(mask))
#if FMA /* These order 0 and -0, which the other processors do not. */
#define at_least vmaxq_f32
#define at_most vminq_f32
#endif
#else
INLINE Floats square_root(Floats x) {
    for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
    return x;
}

INLINE int32_t merged(Mask mask) {
    int32_t bits = 0;
    for (int lane = 0; lane < LANES; lane++) bits |= mask[lane];
    return bits;
}
#endif

#ifndef at_least
INLINE Floats at_least(Floats low, Floats x) { return choose(x < low, low, x); }
INLINE Floats at_most(Floats high, Floats x) { return choose(x > high, high, x); }
#endif

#if FMA && defined(fused_mad)
#define mad fused_mad
#else
INLINE Floats mad(Floats a, Floats b, Floats c) { return a * b + c; }
#endif
