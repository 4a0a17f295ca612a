/* What the other headers need from a C compiler: exact float arithmetic, no library calls, and vectors if it has them.
 *
 * Define RLSERVE_NO_VECTORS to get plain loops on any compiler. The results are the same.
 */

#if defined(__FLT_EVAL_METHOD__) && __FLT_EVAL_METHOD__ == 2
#error "The x87 does not round to float. Compile with -msse2 -mfpmath=sse."
#endif

/* Whatever the flags: keep NaN, keep the order of operations, fuse nothing, and do not turn loops into memcpy. */
#if defined(__clang__)
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__x86_64__) || (defined(__aarch64__) && __clang_major__ > 16)
#pragma clang diagnostic push
#pragma clang diagnostic error "-Wignored-pragmas"
#pragma float_control(precise, on) /* If this clang lacks it, compile this file with -fno-fast-math. */
#if !FMA && (defined(__FMA__) || defined(__ARM_FEATURE_FMA))
#pragma clang fp exceptions(maytrap) /* Nothing else overrides -ffp-contract=fast. */
#endif
#pragma clang diagnostic pop
#endif
#pragma clang fp contract(off) reassociate(off)
#elif defined(__GNUC__)
#pragma GCC optimize("no-fast-math", "fp-contract=off", "no-tree-loop-distribute-patterns")
#elif defined(_MSC_VER)
#pragma float_control(precise, on)
#pragma fp_contract(off)
#else
#pragma STDC FP_CONTRACT OFF
#endif

#if defined(RLSERVE_NO_VECTORS) || !(defined(__clang__) || __GNUC__ >= 9)
#define LANES 1
#elif defined(__AVX2__) && (defined(__FMA__) || !FMA)
#include <immintrin.h>
#define USE_AVX2
#define LANES 8
#elif defined(__SSE2__)
#include <emmintrin.h>
#define USE_SSE2
#define LANES 4
#elif defined(__aarch64__) && defined(__ARM_NEON)
#include <arm_neon.h>
#define USE_NEON
#define LANES 4
#elif defined(__wasm_simd128__)
#include <wasm_simd128.h>
#define USE_WASM
#define LANES 4
#else
#define LANES 1
#endif

#if defined(__arm__) || defined(__aarch64__) || defined(__riscv)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#if LANES > 1 && !defined(USE_WASM)
#define PREFETCH __builtin_prefetch
#else
#define PREFETCH(address) (void)(address)
#endif

#if defined(__GNUC__) || defined(__clang__)
#define ALIGNED __attribute__((aligned(32)))
#else
#define ALIGNED
#endif

#if defined(__OPTIMIZE__)
#define RARE static __attribute__((noinline, unused))
#define INLINE static inline __attribute__((always_inline, unused))
#define UNROLLED _Pragma("GCC unroll 16")
#elif defined(__GNUC__) || defined(__clang__) /* Only an inline function is then left out if it is not used. */
#define RARE static inline __attribute__((unused))
#define INLINE RARE
#define UNROLLED
#else
#define RARE static
#ifdef _MSC_VER
#define INLINE static __forceinline
#else
#define INLINE static inline
#endif
#define UNROLLED
#endif

#if defined(__clang__)
#pragma clang attribute push(__attribute__((no_builtin)), apply_to = function)
#endif

#include "elements.h"

#if LANES > 1
#include "vector.h"
#else
#include "scalar.h"

#if FMA && defined(__GNUC__) && (defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA))
INLINE float mad(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
#else
INLINE float mad(float a, float b, float c) { return a * b + c; }
#endif

INLINE float square_root(float x) {
#if defined(__GNUC__) && defined(__arm__) && __ARM_FP & 4
    __asm__("vsqrt.f32 %0, %0" : "+t"(x));
    return x;
#else /* One bit at a time, rounded as the instruction rounds. */
    if (!(x > 0) || !is_finite(x)) return x < 0 ? QUIET_NAN : x;
    const uint32_t is_tiny = x < 0x1p-126f, bits = to_bits(is_tiny ? x * 0x1p24f : x), exponent = (bits >> 23) + 127;
    uint32_t rest = ((bits & 0x7fffff) | 0x800000) << (1 + exponent % 2), root = 0;
    for (uint32_t bit = 1u << 24; bit; bit >>= 1, rest <<= 1) {
        if (rest < 2 * root + bit) continue;
        rest -= 2 * root + bit;
        root += bit;
    }
    return to_float(((exponent / 2 - 1 - 12 * is_tiny) << 23) + (root + 1) / 2);
#endif
}
#endif
