/* The primitives of maths.h, for one float at a time. The platform defines `mad` and `square_root`. */

typedef float Floats;
typedef int32_t Ints;
typedef uint32_t Bits;
typedef int Mask;

#define LANE(x, lane) (x)

INLINE Floats load(const float *from) { return *from; }
INLINE void store(float *to, Floats x) { *to = x; }
INLINE Floats all(float x) { return x; }
INLINE Bits bits_of(Floats x) { return to_bits(x); }
INLINE Floats from_bits(Bits bits) { return to_float(bits); }
INLINE Floats from_ints(Ints x) { return (float)x; }
INLINE Floats choose(Mask mask, Floats yes, Floats no) { return mask ? yes : no; }
INLINE int merged(Mask mask) { return mask; }

/* Not fmaxf and fminf, which would drop a NaN in x. */
INLINE Floats at_least(Floats low, Floats x) { return x < low ? low : x; }
INLINE Floats at_most(Floats high, Floats x) { return x > high ? high : x; }
