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

/* Computes `panels` panels of outputs for `rows` rows of a row-major tile. A weight has `size` bytes. */
INLINE void row_major_block(const Step *s, float *out, const float *x, size_t apart, const float *panel, int rows,
                            int panels, int size) {
    Floats sums[MOST_SUMS];
    const size_t n = s->n, next_panel = panel_size(s);
#define EACH_SUM \
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int p = 0; p < panels; p++) \
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
#define SUM sums[(r * panels + p) * PANEL_VECTORS + v]
    EACH_SUM SUM = load(panel + p * next_panel + v * LANES);
    for (size_t k = 0; k < n; k++) EACH_SUM {
        const Floats weights = load_weights(panel + p * next_panel + PANEL, k * PANEL + v * LANES, size);
        SUM = mad(all(x[r * apart + k]), weights, SUM);
    }
    EACH_SUM store(out + r * apart + p * PANEL + v * LANES, SUM);
#undef SUM
#undef EACH_SUM
}

/* Computes the panels from `first` up to `end`. */
INLINE void row_major_rows(const Step *s, float *out, const float *x, size_t apart, const float *weights, size_t first,
                           size_t end, int rows, int size) {
    const int fit = (rows == 1 ? 8 : MOST_SUMS) / (rows * PANEL_VECTORS), together = fit > 4 ? 4 : fit == 3 ? 2 : fit;
    if (rows > MOST_ROWS) return;
    for (; first + together <= end; first += together)
        row_major_block(s, out + first * PANEL, x, apart, weights + first * panel_size(s), rows, together, size);
    for (; first < end; first++)
        row_major_block(s, out + first * PANEL, x, apart, weights + first * panel_size(s), rows, 1, size);
}

INLINE void row_major_tile(const Step *s, float *out, const float *x, const float *weights, size_t rows, size_t apart,
                           int size) {
    size_t panels = (s->width + PANEL - 1) / PANEL, blocks = (rows + MOST_ROWS - 1) / MOST_ROWS;
    size_t stride = blocks == 1 ? panels : 4 / PANEL_VECTORS; /* Later blocks find these in the cache. */
    for (size_t first = 0; first < panels; first += stride) {
        size_t end = first + stride < panels ? first + stride : panels;
        for (size_t row = 0, left = blocks, count; left; row += count, left--) {
            count = left == 1 ? rows - row : (rows - row) / left;
#define ROWS(n_rows) \
    case n_rows: row_major_rows(s, out + row * apart, x + row * apart, apart, weights, first, end, n_rows, size); break;
            switch (count) { ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6) }
#undef ROWS
        }
    }
}

static void dense_loose(const Step *s, float *out, const float *x, const float *weights, size_t rows, size_t apart) {
    if (s->c == 4) row_major_tile(s, out, x, weights, rows, apart, 4);
    else if (s->c == 2) row_major_tile(s, out, x, weights, rows, apart, 2);
    else row_major_tile(s, out, x, weights, rows, apart, 1);
    for (size_t row = 0; row < rows; row++) unary(s->activation, out + row * apart, out + row * apart, s->width);
}

/* Some of a panel's inputs, with their weights as floats. */
typedef struct {
    const float *bias; /* NULL after the first pass. */
    const float *weights;
    size_t depth;
    uintptr_t ahead; /* The weights that come next. It is an integer, because the last panel has no next. */
} Pass;

/* Computes `outputs` adjacent outputs of a panel, from number `first`, for a column-major tile. */
INLINE void column_major_block(float *out, const float *x, Pass pass, size_t first, int outputs, int vectors) {
    Floats sums[MOST_SUMS];
#define EACH_SUM UNROLLED for (int j = 0; j < outputs; j++) UNROLLED for (int v = 0; v < vectors; v++)
#define SUM sums[j * vectors + v]
    out += first * vectors * LANES;
    if (pass.bias) {
        EACH_SUM SUM = all(pass.bias[first + j]);
    } else {
        EACH_SUM SUM = load(out + (j * vectors + v) * LANES);
    }
    _Pragma("GCC unroll 2") for (size_t k = 0; k < pass.depth; k++) {
        Floats inputs[TILE_VECTORS];
        __builtin_prefetch((const void *)(pass.ahead + sizeof(float) * PANEL * k), 0, 2);
        UNROLLED for (int v = 0; v < vectors; v++) inputs[v] = load(x + (k * vectors + v) * LANES);
        EACH_SUM SUM = mad(inputs[v], all(pass.weights[k * PANEL + first + j]), SUM);
    }
    EACH_SUM store(out + (j * vectors + v) * LANES, SUM);
#undef SUM
#undef EACH_SUM
}

RARE void widen_weights(float *to, const void *from, size_t count, int size) {
    if (size == 2) for (size_t i = 0; i < count; i += LANES) store(to + i, load_weights(from, i, 2));
    else for (size_t i = 0; i < count; i += LANES) store(to + i, load_weights(from, i, 1));
}

INLINE void column_major_rows(const Step *s, float *out, const float *x, const float *weights, int outputs,
                              int vectors) {
    float widened[DEPTH * PANEL] __attribute__((aligned(64)));
    size_t n = s->n, width = s->width, lanes = vectors * LANES;
    for (size_t from = 0; from < n; from += DEPTH) {
        const float *inputs = x + from * lanes;
        for (size_t first = 0; first < width; first += PANEL) {
            const float *panel = weights + first / PANEL * panel_size(s);
            const float *stored = panel + PANEL + from * s->c * (PANEL / sizeof(float));
            const Pass pass = {from ? NULL : panel, s->c == 4 ? stored : widened, n - from < DEPTH ? n - from : DEPTH,
                               (uintptr_t)stored + sizeof(float) * panel_size(s)};
            if (s->c != 4) widen_weights(widened, stored, pass.depth * PANEL, s->c);
            size_t count = width - first < PANEL ? width - first : PANEL, j = 0;
            float *slots = out + first * lanes;
            for (; j + outputs <= count; j += outputs) column_major_block(slots, inputs, pass, j, outputs, vectors);
            for (; j + 2 <= count; j += 2) column_major_block(slots, inputs, pass, j, 2, vectors);
            if (j < count) column_major_block(slots, inputs, pass, j, 1, vectors);
            if (from + DEPTH >= n) unary(s->activation, slots, slots, count * lanes);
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
