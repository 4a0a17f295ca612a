/* Convolutions, layers over many parts, and products of matrices, for the processor. All three are:
 *
 *     out[p * width + j] = bias[j] + the sum over k, in order, of x[parts[p] + taps[k]] * weight(k, j)
 *
 * The image is read where it lies, in any layout. A block keeps up to six parts by a few vectors of outputs in registers.
 */

typedef struct {
    float *out;
    const float *x;
    const uint32_t *parts, *taps;
    size_t count, n, width; /* Of parts, taps and outputs. */
    const float *bias;      /* Or NULL. */
    const void *weights;    /* weight(k, j) is at k * pitch + j / 16 * panel + j % 16. */
    size_t pitch, panel;
    int size;         /* Of a weight, in bytes. */
    int is_depthwise; /* Output j reads x[parts[p] + taps[k] + j] instead. */
} Conv;

enum { BLOCK_PARTS = 6, BLOCK_VECTORS = REGISTERS / 8 };

#define EACH_SUM \
    UNROLLED for (int p = 0; p < BLOCK_PARTS; p++) UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) \
        if (p < parts && v < vectors)

INLINE void conv_block(const Conv *c, size_t first, size_t column, int parts, int vectors) {
    Floats sums[BLOCK_PARTS][BLOCK_VECTORS];
    const float *windows[BLOCK_PARTS];
    float *const out = c->out + first * c->width + column;
    const size_t width = c->width, left = c->count - first;
    size_t at = column / 16 * c->panel + column % 16;
    UNROLLED for (int p = 0; p < BLOCK_PARTS; p++) {
        windows[p] = c->x + c->parts[first + ((size_t)p < left ? p : 0)] + (c->is_depthwise ? column : 0);
        UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++)
            sums[p][v] = c->bias && v < vectors ? load(c->bias + column + v * LANES) : all(0);
    }
    for (size_t k = 0; k < c->n; k++, at += c->pitch) {
        Floats w[BLOCK_VECTORS];
        UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) {
            const size_t place = at + v * LANES / 16 * c->panel + v * LANES % 16;
            w[v] = v < vectors ? load_weights(c->weights, place, c->size) : all(0);
        }
        EACH_SUM {
            const float *const from = windows[p] + c->taps[k];
            sums[p][v] = mad(c->is_depthwise ? load(from + v * LANES) : all(*from), w[v], sums[p][v]);
        }
    }
    EACH_SUM if ((size_t)p < left) store(out + p * width + v * LANES, sums[p][v]);
}

#undef EACH_SUM

/* From the last outputs to the first, because a part's last vector may run over into the next part. */
INLINE void conv_parts(const Conv *c, size_t first, int parts) {
    size_t left = (c->width + LANES - 1) / LANES;
    if (left % 2) conv_block(c, first, (left -= 1) * LANES, parts, 1);
    if (left % BLOCK_VECTORS) conv_block(c, first, (left -= 2) * LANES, parts, 2);
    while (left) conv_block(c, first, (left -= BLOCK_VECTORS) * LANES, parts, BLOCK_VECTORS);
}

/* Blocks of six parts and then of five, so that few are left empty. */
INLINE void conv(const Conv *c) {
    size_t first = 0, blocks = (c->count + BLOCK_PARTS - 1) / BLOCK_PARTS;
    for (; c->count - first > blocks * (BLOCK_PARTS - 1); first += BLOCK_PARTS, blocks--) conv_parts(c, first, BLOCK_PARTS);
    for (; first < c->count; first += BLOCK_PARTS - 1) conv_parts(c, first, BLOCK_PARTS - 1);
}
