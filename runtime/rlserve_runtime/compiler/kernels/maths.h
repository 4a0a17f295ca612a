/* The elementary functions, for every target. Each gives NaN for NaN, and the right limit for an infinity.
 *
 * They are written over `Floats`, which is a vector after vector.h, and one float after scalar.h.
 */

#define ROUNDER 0x1.8p23f /* Adding it rounds to an integer, which is then in the sum's low bits. */
#define LN2_HIGH 0x1.62e4p-1f /* Short enough that its multiples are exact. */
#define LN2_LOW 0x1.7f7d1cp-20f

/* Polynomials, whose coefficients start with the highest power's. */
INLINE Floats cubic(Floats x, float a, float b, float c, float d) {
    return mad(mad(mad(all(a), x, all(b)), x, all(c)), x, all(d));
}
INLINE Floats quartic(Floats x, float a, float b, float c, float d, float e) {
    return mad(cubic(x, a, b, c, d), x, all(e));
}

INLINE Floats clamp(Floats x, float low, float high) { return at_most(all(high), at_least(all(low), x)); }
INLINE Floats with_sign(Floats size, Floats sign) { return from_bits(bits_of(size) | (bits_of(sign) & SIGN)); }
INLINE Floats one_if(Mask mask) { return choose(mask, all(1), all(0)); }
INLINE Floats two_to_the(Bits power) { return from_bits((power + 127) << 23); }

INLINE Floats v_add(Floats a, Floats b) { return a + b; }
INLINE Floats v_sub(Floats a, Floats b) { return a - b; }
INLINE Floats v_mul(Floats a, Floats b) { return a * b; }
INLINE Floats v_div(Floats a, Floats b) { return a / b; }
INLINE Floats v_min(Floats a, Floats b) { return choose(a != a, a, at_most(a, b)); }
INLINE Floats v_max(Floats a, Floats b) { return choose(a != a, a, at_least(a, b)); }
INLINE Floats v_less(Floats a, Floats b) { return one_if(a < b); }
INLINE Floats v_equal(Floats a, Floats b) { return one_if(a == b); }
INLINE Floats v_abs(Floats x) { return from_bits(bits_of(x) & ~SIGN); }
INLINE Floats v_relu(Floats x) { return at_least(all(0), x); }
INLINE Floats v_sqrt(Floats x) { return square_root(x); }

INLINE Floats v_pow(Floats a, Floats b) {
    for (int lane = 0; lane < LANES; lane++) LANE(a, lane) = raised(LANE(a, lane), LANE(b, lane));
    return a;
}

INLINE Floats v_round(Floats x) {
    return choose(v_abs(x) < 0x1p23f, with_sign(v_abs(x) + 0x1p23f - 0x1p23f, x), x);
}

/* Splits e^x into 2^n * (1 + the result). n is in the low bits of `power`. */
INLINE Floats exp_parts(Floats x, Bits *power) {
    Floats rounded = mad(x, all(0x1.715476p0f), all(ROUNDER)), n = rounded - ROUNDER;
    Floats r = mad(n, all(-LN2_LOW), mad(n, all(-LN2_HIGH), x));
    *power = bits_of(rounded);
    return mad(r * r, cubic(r, 0.00833807528f, 0.0418727177f, 0.166668312f, 0.499994018f), r);
}

/* e^x - 1, for x from -87 to 88. */
INLINE Floats exp_less_one(Floats x) {
    Bits power;
    Floats rest = exp_parts(x, &power), scale = two_to_the(power);
    return mad(rest, scale, scale - 1);
}

INLINE Floats v_exp(Floats x) {
    Bits power;
    Floats rest = exp_parts(clamp(x, -110, 90), &power);
    /* In two halves, so that the result can underflow or overflow as it should. */
    return (rest + 1) * two_to_the(power >> 1) * two_to_the(power - (power >> 1));
}

INLINE Floats v_elu(Floats x) { return v_relu(x) + exp_less_one(clamp(x, -20, 0)); }

/* A minimax fit up to 8. Beyond 8 the formula is linear, and the clamp limits it to 1. */
INLINE Floats v_tanh(Floats x) {
    Floats square = at_most(all(64), x * x);
    Floats above = x * mad(mad(square + 257.586123f, square, all(11268.2929f)), square, all(87146.1214f));
    Floats below = quartic(square, 0.0215528856f, 20.8552172f, 2077.19196f, 40316.9311f, 87146.1214f);
    return clamp(above / below, -1, 1);
}

INLINE Floats v_sigmoid(Floats x) {
    Bits power;
    Floats rest = exp_parts(clamp(-x, -20, 89), &power); /* The scale of e^89 is infinite, which gives 0. */
    return 1 / mad(rest + 1, two_to_the(power), all(1));
}

/* log((1 + s) / (1 - s)), for |s| up to 0.18. */
INLINE Floats log_ratio(Floats s) { return s * quartic(s * s, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2); }

INLINE Floats v_log(Floats x) {
    Mask tiny = x < 0x1p-126f;
    Bits bits = bits_of(choose(tiny, x * 0x1p24f, x));
    Ints power = (Ints)(bits - 0x3f3504f3) >> 23; /* So that m lies between the square roots of 1/2 and 2. */
    Floats m = from_bits(bits - ((Bits)power << 23)), n = from_ints(power) - choose(tiny, all(24), all(0));
    Floats result = mad(n, all(LN2_HIGH), mad(n, all(LN2_LOW), log_ratio((m - 1) / (m + 1))));
    Floats undefined = choose(x == 0, all(-POSITIVE_INFINITY), all(QUIET_NAN));
    return choose(x > 0, choose(x < POSITIVE_INFINITY, result, x), undefined);
}

INLINE Floats v_softplus(Floats x) {
    Floats e = v_exp(-v_abs(x)); /* Then log(1 + e), without rounding 1 + e. */
    Mask large = e > 0.41f;
    Floats s = choose(large, e - 1, e) / (e + choose(large, all(3), all(2)));
    return v_relu(x) + mad(one_if(large), all(LN2_HIGH + LN2_LOW), log_ratio(s));
}

/* Near 0 the Taylor series, and beyond it formula 7.1.26 of Abramowitz and Stegun. */
INLINE Floats v_erf(Floats x) {
    Floats t = 1 / mad(v_abs(x), all(0.3275911f), all(1)), square = x * x;
    Floats tail = t * quartic(t, 1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f);
    Floats series = mad(quartic(square, -1.f / 1320, 1.f / 216, -1.f / 42, 1.f / 10, -1.f / 3), square, all(1));
    return choose(square < 0.25f, series * (x * 1.12837917f), with_sign(1 - tail * v_exp(-square), x));
}

/* sin(x + quarters * pi / 2). Far from 0, floats would lose the angle's last digits, so integers reduce it. */
INLINE Floats sine(Floats x, uint32_t quarters) {
    Floats rounded = mad(x, all(0x1.45f306p-1f), all(ROUNDER)), n = rounded - ROUNDER;
    Floats r = mad(n, all(-0x1.4442d2p-24f), mad(n, all(-0x1.fb4p-12f), mad(n, all(-0x1.92p0f), x)));
    const Mask is_far = v_abs(x) > 4096;
    if (merged(is_far)) {
        for (int lane = 0; lane < LANES; lane++) {
            if (!LANE(is_far, lane)) continue;
            LANE(r, lane) = past_quarters(LANE(x, lane));
            LANE(rounded, lane) = quarters_in(LANE(x, lane)) + ROUNDER;
        }
    }
    Floats square = r * r;
    Floats odd = mad(r * square, cubic(square, 1.f / 362880, -1.f / 5040, 1.f / 120, -1.f / 6), r);
    Floats even = quartic(square, 1.f / 40320, -1.f / 720, 1.f / 24, -1.f / 2, 1);
    Bits quadrant = bits_of(rounded) + quarters;
    return from_bits(bits_of(choose((quadrant & 1) == 0, odd, even)) ^ ((quadrant & 2) << 30));
}

INLINE Floats v_sin(Floats x) { return sine(x, 0); }
INLINE Floats v_cos(Floats x) { return sine(x, 1); }
