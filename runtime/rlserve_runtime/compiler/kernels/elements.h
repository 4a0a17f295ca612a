/* Functions of single floats, for every target. The platform defines INLINE, and RARE for what is long and seldom run. */

#define SIGN 0x80000000u
#define EXPONENT 0x7f800000u
#define POSITIVE_INFINITY to_float(EXPONENT)
#define QUIET_NAN to_float(0x7fc00000u)

typedef union {
    float number;
    uint32_t bits;
} Word;

INLINE uint32_t to_bits(float x) {
    Word word;
    word.number = x;
    return word.bits;
}

INLINE float to_float(uint32_t bits) {
    Word word;
    word.bits = bits;
    return word.number;
}

INLINE int is_finite(float x) { return (to_bits(x) & EXPONENT) != EXPONENT; }

/* NaN if either is. */
INLINE float larger(float a, float b) { return a != a || a > b ? a : b; }

/* A check raises a flag for an index out of range, but memory is safe whether or not it does. */
INLINE int index_below(int n, float index) { return index >= 0 && index < (float)n ? (int)index : 0; }

/* The fraction of a turn in an angle above 4096, in units of 2^-64. Only 64 bits of 1 / (2 pi) can affect it. */
INLINE uint64_t turn_of(float x) {
    const uint64_t a = 0x28be60db9391054au, b = 0x7f09d5f47d4d3770u, c = 0x36d8a5664f10e410u;
    const uint32_t bits = to_bits(x), skipped = (bits >> 23 & 0xff) - 86, shift = skipped % 64;
    const uint64_t high = skipped < 64 ? 0 : skipped < 128 ? a : b, low = skipped < 64 ? a : skipped < 128 ? b : c;
    const uint64_t turn = (high << shift | low >> 1 >> (63 - shift)) * ((bits & 0x7fffff) | 0x800000);
    return bits & SIGN ? 0 - turn : turn;
}

/* The nearest number of quarter turns in such an angle, modulo 4, and the radians that are left. */
RARE float quarters_in(float x) { return (float)(int32_t)(((turn_of(x) >> 61) + 1) >> 1 & 3); }
RARE float past_quarters(float x) { return (float)(int32_t)(uint32_t)(turn_of(x) >> 30) * 0x1.921fb6p-32f + (x - x); }

/* a to the power b, with the special cases of C's powf. Series in double leave only the last rounding. */
RARE float raised(float a, float b) {
    const float base = to_float(to_bits(a) & ~SIGN), size = to_float(to_bits(b) & ~SIGN);
    const int32_t whole = size < 0x1p24f ? (int32_t)size : 0;
    const int is_whole = size >= 0x1p24f || (float)whole == size;
    const float sign = to_bits(a) & SIGN && is_whole && whole % 2 ? -1.f : 1.f;
    if (a == 1 || b == 0) return 1;
    if (a != a || b != b || (a < 0 && is_finite(a) && !is_whole)) return QUIET_NAN;
    if (base == 1) return sign;
    if (base == 0 || !is_finite(base) || !is_finite(b)) return sign * ((base > 1) == (b > 0) ? POSITIVE_INFINITY : 0);

    const uint32_t bits = to_bits(base < 0x1p-126f ? base * 0x1p24f : base);
    const int32_t scale = (int32_t)(bits - 0x3f3504f3) >> 23;
    const double m = (double)to_float(bits - ((uint32_t)scale << 23)), s = (m - 1) / (m + 1), ln2 = 0.6931471805599453;
    double logarithm = 0, result = 1;
    for (int k = 17; k > 0; k -= 2) logarithm = logarithm * s * s + 2. / k;
    const double y = (double)b * (scale - (base < 0x1p-126f ? 24 : 0) + logarithm * s / ln2);
    if (y < -200 || y > 200) return sign * (y > 0 ? POSITIVE_INFINITY : 0);
    const int32_t n = (int32_t)y, half = n / 2;
    for (int k = 14; k > 0; k--) result = 1 + result * (y - n) * ln2 / k;
    result *= (double)to_float((uint32_t)(half + 127) << 23) * (double)to_float((uint32_t)(n - half + 127) << 23);
    return sign * (result < 0x1.ffffffp127 ? (float)result : POSITIVE_INFINITY);
}
