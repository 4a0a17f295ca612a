/* Reads a vector of weights that are stored as float32, float16 or int8. A float16 is never denormal or infinite. */

#if LANES == 1
INLINE Ints from_int8(const void *from) { return *(const int8_t *)from; }
INLINE Ints from_int16(const void *from) { return *(const int16_t *)from; }
#elif defined(USE_AVX512)
INLINE Ints from_int8(const void *from) { return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from)); }
#define from_float16(from) _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(from)))
#elif defined(USE_AVX2)
INLINE Ints from_int8(const void *from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from)); }
INLINE Ints from_int16(const void *from) { return (Ints)_mm256_cvtepi16_epi32(_mm_loadu_si128((const __m128i *)from)); }
#if defined(__F16C__) || defined(USE_F16C)
#define from_float16(from) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(from)))
#endif
#else
typedef int8_t Bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
typedef int16_t Shorts __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
INLINE Ints from_int8(const void *from) { return __builtin_convertvector(*(const Bytes *)from, Ints); }
INLINE Ints from_int16(const void *from) { return __builtin_convertvector(*(const Shorts *)from, Ints); }
#if defined(USE_NEON)
#define from_float16(from) vcvt_f32_f16(vreinterpret_f16_s16(vld1_s16((const int16_t *)(from))))
#endif
#endif

#ifndef from_float16
#define from_float16(from) (from_bits((Bits)from_int16(from) << 13 & 0x8fffe000u) * 0x1p112f)
#endif

/* `size` is the bytes in one weight, and a constant wherever this is inlined. */
INLINE Floats load_weights(const void *weights, size_t index, int size) {
    const void *const from = (const char *)weights + index * (size_t)size;
    if (size == 2) return from_float16(from);
    return size == 1 ? from_ints(from_int8(from)) : load((const float *)from);
}
