/* The dense layer. Every output starts from its bias and adds its inputs' products in order, whatever the tile.
 *
 * Each block keeps as many sums in registers as fit: it takes eight to hide the latency of a multiply-add.
 */

enum {
    MOST_SUMS = REGISTERS * 3 / 4,
    PANEL_VECTORS = PANEL / LANES,
    /* The most rows in a block of a row-major tile. */
    MOST_ROWS = MOST_SUMS / PANEL_VECTORS < 6 ? MOST_SUMS / PANEL_VECTORS : 6,
    /* The outputs in a block of a column-major tile. */
    OUTPUTS = MOST_SUMS / TILE_VECTORS,
    DEPTH = 1024 / LANES, /* Inputs per pass: few enough to stay in the L1 cache together with a panel. */
};

/* Computes `panels` panels of outputs for `rows` rows of a row-major tile. */
INLINE void row_major_block(float *out, const float *x, size_t apart, const float *panel, size_t n, int rows,
                            int panels) {
    Floats sums[MOST_SUMS];
    size_t next_panel = PANEL * (n + 1);
#define EACH_SUM \
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int p = 0; p < panels; p++) \
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
#define SUM sums[(r * panels + p) * PANEL_VECTORS + v]
    EACH_SUM SUM = load(panel + p * next_panel + v * LANES);
    for (size_t k = 0; k < n; k++) {
        panel += PANEL;
        EACH_SUM SUM = mad(all(x[r * apart + k]), load(panel + p * next_panel + v * LANES), SUM);
    }
    EACH_SUM store(out + r * apart + p * PANEL + v * LANES, SUM);
#undef SUM
#undef EACH_SUM
}

/* Computes the panels from `first` up to `end`. */
INLINE void row_major_rows(float *out, const float *x, size_t apart, const float *weights, size_t n, size_t first,
                       size_t end, int rows) {
    const int fit = (rows == 1 ? 8 : MOST_SUMS) / (rows * PANEL_VECTORS), together = fit > 4 ? 4 : fit == 3 ? 2 : fit;
    if (rows > MOST_ROWS) return;
    for (; first + together <= end; first += together)
        row_major_block(out + first * PANEL, x, apart, weights + first * PANEL * (n + 1), n, rows, together);
    for (; first < end; first++)
        row_major_block(out + first * PANEL, x, apart, weights + first * PANEL * (n + 1), n, rows, 1);
}

static void dense_loose(const Step *s, float *out, const float *x, const float *weights, size_t rows, size_t apart) {
    size_t panels = (s->width + PANEL - 1) / PANEL, blocks = (rows + MOST_ROWS - 1) / MOST_ROWS;
    size_t stride = blocks == 1 ? panels : 4 / PANEL_VECTORS; /* Later blocks find these in the cache. */
    for (size_t first = 0; first < panels; first += stride) {
        size_t end = first + stride < panels ? first + stride : panels;
        for (size_t row = 0, left = blocks, count; left; row += count, left--) {
            count = left == 1 ? rows - row : (rows - row) / left;
#define ROWS(n_rows) \
    case n_rows: row_major_rows(out + row * apart, x + row * apart, apart, weights, s->n, first, end, n_rows); break;
            switch (count) { ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6) }
#undef ROWS
        }
    }
    for (size_t row = 0; row < rows; row++) unary(s->activation, out + row * apart, out + row * apart, s->width);
}

/* Computes `outputs` adjacent outputs of a panel for a column-major tile, over inputs `from` to `to`. */
INLINE void column_major_block(float *out, const float *x, const float *panel, size_t n, size_t from, size_t to,
                               int outputs, int vectors) {
    Floats sums[MOST_SUMS];
#define EACH_SUM UNROLLED for (int j = 0; j < outputs; j++) UNROLLED for (int v = 0; v < vectors; v++)
#define SUM sums[j * vectors + v]
    if (from == 0) {
        EACH_SUM SUM = all(panel[j]);
    } else {
        EACH_SUM SUM = load(out + (j * vectors + v) * LANES);
    }
    _Pragma("GCC unroll 2") for (size_t k = from; k < to; k++) {
        Floats inputs[TILE_VECTORS];
        const float *row = panel + (k + 1) * PANEL;
        /* Prefetch from the next panel. The address is computed as an integer, because the last panel has no next. */
        __builtin_prefetch((const void *)((uintptr_t)row + sizeof(float) * PANEL * (n + 1)), 0, 2);
        UNROLLED for (int v = 0; v < vectors; v++) inputs[v] = load(x + (k * vectors + v) * LANES);
        EACH_SUM SUM = mad(inputs[v], all(row[j]), SUM);
    }
    EACH_SUM store(out + (j * vectors + v) * LANES, SUM);
#undef SUM
#undef EACH_SUM
}

INLINE void column_major_rows(const Step *s, float *out, const float *x, const float *weights, int outputs,
                              int vectors) {
    size_t n = s->n, width = s->width, lanes = vectors * LANES;
    for (size_t from = 0, to; from < n; from = to) {
        to = from + DEPTH < n ? from + DEPTH : n;
        for (size_t first = 0; first < width; first += PANEL) {
            const float *panel = weights + first * (n + 1);
            size_t count = width - first < PANEL ? width - first : PANEL, j = 0;
            float *slots = out + first * lanes;
            for (; j + outputs <= count; j += outputs)
                column_major_block(slots + j * lanes, x, panel + j, n, from, to, outputs, vectors);
            for (; j + 2 <= count; j += 2) column_major_block(slots + j * lanes, x, panel + j, n, from, to, 2, vectors);
            if (j < count) column_major_block(slots + j * lanes, x, panel + j, n, from, to, 1, vectors);
            if (to == n) unary(s->activation, slots, slots, count * lanes);
        }
    }
}

static void dense_packed(const Step *s, float *out, const float *x, const float *weights, size_t lanes) {
    switch (lanes / LANES) {
    case 1: column_major_rows(s, out, x, weights, 8, 1); break;
    case 2: column_major_rows(s, out, x, weights, OUTPUTS, 2); break;
    case 3: column_major_rows(s, out, x, weights, OUTPUTS, 3); break;
    }
}
