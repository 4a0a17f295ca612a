/* The loops and layers of one agent's step in C.
 *
 * Its values are in an array of slots. A vector may read and write past a value's end, so each is padded to allow that.
 */

#define FOR_EACH(size) for (int i = 0; i < (size); i++)
#define FOR_VECTORS(size) for (int i = 0; i < (size); i += LANES)

/* Whether any of the first `count` lanes is true. */
INLINE int any(Mask mask, int count) {
    static const float lanes[] = {0, 1, 2, 3, 4, 5, 6, 7};
    return merged(count < LANES ? mask & (load(lanes) < all((float)count)) : mask) != 0;
}

INLINE Mask not_finite(Floats x) { return (bits_of(x) & EXPONENT) == EXPONENT; }

/* Stores at most `count` lanes. */
INLINE void store_some(float *to, Floats x, int count) {
    if (count >= LANES) store(to, x);
    else FOR_EACH(LANES) if (i < count) to[i] = LANE(x, i);
}

/* The same for whole numbers. After a failed check they may be anything, which C could not convert. */
INLINE void store_ints(int32_t *to, Floats x, int count) {
    x = choose(v_abs(x) < 0x1p31f, x, all(0));
    FOR_EACH(LANES) if (i < count) to[i] = (int32_t)LANE(x, i);
}

INLINE void copy(float *to, const float *from, int count) {
    const int whole = count - count % LANES;
    FOR_VECTORS(whole) store(to + i, load(from + i));
    for (int i = whole; i < count; i++) to[i] = from[i];
}

/* The unused lanes of a vector must not hold what was left on the stack: denormals are slow. */
INLINE void clear_slots(float *slots, int count) {
    if (LANES > 1) FOR_VECTORS(count) store(slots + i, all(0));
}

#if defined(__arm__) || defined(__aarch64__) || defined(__riscv)
enum { SUMS = 16 }; /* As many as fit in registers. */
#else
enum { SUMS = 8 };
#endif

/* A layer with more than CACHED weights asks for each cache line of them, of LINE floats, AHEAD bytes early. */
enum { CACHED = 8192, LINE = 16, AHEAD = 1024 };

/* Computes `vectors` vectors of outputs. Input k is added to chain k % `chains`, and the chains are summed in pairs. */
INLINE void dense_block(float *out, const float *x, const float *weights, int n, int pitch, int vectors, int chains,
    int is_large) {
    Floats sums[SUMS];
    UNROLLED for (int s = 0; s < SUMS; s++) sums[s] = s < vectors ? load(weights + s * LANES) : all(0);
    const float *const whole = x + (n - n % chains);
    for (weights += pitch; x != whole; x += chains, weights += chains * pitch) {
        UNROLLED for (int s = 0; s < SUMS; s++) {
            const float *const from = weights + (s < vectors * chains ? s / vectors * pitch + s % vectors * LANES : 0);
            if (is_large && s * LANES % LINE == 0) PREFETCH((const void *)((uintptr_t)from + AHEAD));
            if (s < vectors * chains) sums[s] = mad(all(x[s / vectors]), load(from), sums[s]);
        }
    }
    UNROLLED for (int s = 0; s < SUMS; s++)
        if (s < vectors * (n % chains))
            sums[s] = mad(all(x[s / vectors]), load(weights + s / vectors * pitch + s % vectors * LANES), sums[s]);
    UNROLLED for (int s = 0; s < SUMS / 2; s++)
        if (chains == 4 && s < 2 * vectors) sums[s] += sums[s + 2 * vectors];
    UNROLLED for (int s = 0; s < SUMS; s++)
        if (s < vectors) store(out + s * LANES, chains > 1 ? sums[s] + sums[(s + vectors) % SUMS] : sums[s]);
}

/* A narrow panel has too few sums to hide the latency of an addition, so it has several chains for each.
 * Their number depends only on the width, so every processor adds in the same order. */
INLINE void dense_panel(float *out, const float *x, const float *weights, int n, int width, int is_large) {
    const int chains = width <= 16 ? 4 : width <= 32 ? 2 : 1;
    const int vectors = (width + LANES - 1) / LANES, together = SUMS / chains, whole = vectors - vectors % together;
    for (int v = 0; v < whole; v += together)
        dense_block(out + v * LANES, x, weights + v * LANES, n, width, together, chains, is_large);
    if (whole < vectors)
        dense_block(out + whole * LANES, x, weights + whole * LANES, n, width, vectors - whole, chains, is_large);
}

/* `weights` has each panel of PANEL outputs in turn: a row of biases, and then a row for each of the n inputs. */
INLINE void dense(float *out, const float *x, const float *weights, int n, int width) {
    const int whole = width - width % PANEL, is_large = n * width > CACHED;
    for (int left = 0; left < whole; left += PANEL)
        dense_panel(out + left, x, weights + left * (1 + n), n, PANEL, is_large);
    if (whole < width) dense_panel(out + whole, x, weights + whole * (1 + n), n, width - whole, is_large);
}
