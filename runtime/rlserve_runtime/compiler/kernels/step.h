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

/* The weights have each panel of PANEL outputs in turn, with a row for each of the n inputs. Each has `size` bytes. */
typedef struct {
    const float *bias;
    const void *weights;
    int n, width, size;
} Dense;

enum { SUMS = REGISTERS / 2 };

/* A layer with more than CACHED bytes asks for each of their cache lines AHEAD bytes early. */
enum { CACHED = 32768, LINE = 64, AHEAD = 1024 };

/* Computes `vectors` vectors of outputs, from a `column` of the panel of `pitch` outputs that starts at `left`.
 * Input k is added to chain k % `chains`, and the chains are summed in pairs. */
INLINE void dense_block(const Dense *d, float *out, const float *x, int left, int pitch, int column, int vectors,
    int chains) {
    const int first = left + column;
    Floats sums[SUMS];
    const char *row = (const char *)d->weights + (left * d->n + column) * d->size;
#define WEIGHT(s) (size_t)((s) / vectors * pitch + (s) % vectors * LANES)
#define ADD(s) sums[s] = mad(all(x[(s) / vectors]), load_weights(row, WEIGHT(s), d->size), sums[s])
    UNROLLED for (int s = 0; s < SUMS; s++) sums[s] = s < vectors ? load(d->bias + first + s * LANES) : all(0);
    for (const float *const whole = x + (d->n - d->n % chains); x != whole; x += chains, row += chains * pitch * d->size) {
        UNROLLED for (int s = 0; s < SUMS; s++) {
            if (d->n * d->width * d->size > CACHED && s < vectors * chains && s * LANES * d->size % LINE == 0)
                PREFETCH((const void *)((uintptr_t)row + WEIGHT(s) * (size_t)d->size + AHEAD));
            if (s < vectors * chains) ADD(s);
        }
    }
    UNROLLED for (int s = 0; s < SUMS; s++) if (s < vectors * (d->n % chains)) ADD(s);
#undef ADD
#undef WEIGHT
    UNROLLED for (int s = 0; s < SUMS / 2; s++)
        if (chains == 4 && s < 2 * vectors) sums[s] += sums[s + 2 * vectors];
    UNROLLED for (int s = 0; s < SUMS; s++)
        if (s < vectors) store(out + first + s * LANES, chains > 1 ? sums[s] + sums[(s + vectors) % SUMS] : sums[s]);
}

/* A narrow panel has too few sums to hide the latency of an addition, so it has several chains for each.
 * Their number depends only on the width, so every processor adds in the same order. */
INLINE void dense_panel(const Dense *d, float *out, const float *x, int left, int width) {
    const int chains = width <= 16 ? 4 : width <= 32 ? 2 : 1;
    const int vectors = (width + LANES - 1) / LANES, together = SUMS / chains, whole = vectors - vectors % together;
    for (int v = 0; v < whole; v += together) dense_block(d, out, x, left, width, v * LANES, together, chains);
    if (whole < vectors) dense_block(d, out, x, left, width, whole * LANES, vectors - whole, chains);
}

INLINE void dense(const Dense *d, float *out, const float *x) {
    const int whole = d->width - d->width % PANEL;
    for (int left = 0; left < whole; left += PANEL) dense_panel(d, out, x, left, PANEL);
    if (whole < d->width) dense_panel(d, out, x, whole, d->width - whole);
}
