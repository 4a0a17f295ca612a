/* The dense layer. Every output starts from its bias and adds its inputs' products in order, as on the CPU.
 *
 * The block takes a panel of the outputs at a time, and each thread keeps TM rows by TN outputs of it in registers.
 * Weights stream through shared memory in slabs of DEPTH inputs. While one slab is multiplied, the next is copied
 * in, even if it belongs to the next layer. The two slabs alternate, so each costs one barrier.
 */

INLINE Floats v_none(Floats x) { return x; }

/* A range of the weights in global memory. */
struct Slab {
    const float *start;
    int floats;
};

/* Starts to copy a slab into the buffer that is not being read, `offset` floats from its start. */
INLINE void fetch(const Tile &tile, Slab slab, int offset = 0) {
    float4 *to = (float4 *)(tile.slabs + (tile.side ^ 1) * SLAB + offset) + threadIdx.x;
    const float4 *from = (const float4 *)slab.start + threadIdx.x;
#pragma unroll
    for (int first = 0; first < SLAB / 4; first += THREADS)
        if (4 * (first + THREADS) <= slab.floats || 4 * (first + (int)threadIdx.x) < slab.floats)
            start_copy(to + first, from + first);
}

/* Waits for the slab that was fetched last, and returns it. The other buffer is then free. */
INLINE const float *fetched(Tile &tile) {
    finish_copies();
    __syncthreads();
    return tile.slabs + (tile.side ^= 1) * SLAB;
}

/* Reads COUNT floats in groups of four, `apart` floats from each other, so that a warp reads full cache lines. */
template <int COUNT> INLINE void read_runs(float (&to)[COUNT], const float *from, int apart) {
    if constexpr (COUNT == 1) {
        to[0] = *from;
    } else {
#pragma unroll
        for (int i = 0; i < COUNT; i += 4) {
            const float4 run = *(const float4 *)(from + i / 4 * apart);
            to[i] = run.x, to[i + 1] = run.y, to[i + 2] = run.z, to[i + 3] = run.w;
        }
    }
}

/* `weights` has each panel in turn: a row of biases, and then K rows. The caller has fetched the first slab, which
 * includes the biases. This fetches `next` at its end.
 * It begins with a barrier, so it may read and overwrite what the step before it used. */
template <int K, int N, int TM, int TN, int PANEL, int DEPTH, float (*ACTIVATION)(float)>
INLINE void dense(Tile &tile, int out, int in, const float *weights, Slab next) {
    constexpr int PANELS = (N + PANEL - 1) / PANEL, PANEL_FLOATS = (1 + K) * PANEL;
    constexpr int ROW_GROUPS = ROWS / TM, COLUMN_GROUPS = PANEL / TN, RUN = TM == 1 ? 1 : 4, WIDTH = TN == 1 ? 1 : 4;
    static_assert(ROW_GROUPS * COLUMN_GROUPS <= THREADS && (1 + DEPTH) * PANEL <= SLAB && PANEL % 4 == 0);

    const uint32_t thread = threadIdx.x;
    uint32_t row_group = thread % ROW_GROUPS, column_group = thread / ROW_GROUPS;
    if constexpr (ROW_GROUPS % 4 == 0 && COLUMN_GROUPS % 8 == 0) {
        /* A warp takes 4 by 8 groups, in the order in which shared memory serves a pair of lanes at once. */
        const uint32_t lane = thread % 32, warp = thread / 32;
        row_group = warp % (ROW_GROUPS / 4) * 4 + lane / 16 * 2 + lane % 2;
        column_group = warp / (ROW_GROUPS / 4) * 8 + lane / 2 % 8;
    }
    const bool is_busy = ROW_GROUPS * COLUMN_GROUPS == THREADS || column_group < COLUMN_GROUPS;
    const auto column_of = [&](int n) -> int { return (n / 4 * COLUMN_GROUPS + column_group) * WIDTH + n % 4; };
    const auto depth_at = [](int top) { return K % DEPTH == 0 || top + DEPTH <= K ? DEPTH : K % DEPTH; };

#pragma unroll 1
    for (int panel = IS_SPLIT ? blockIdx.y : 0, end = IS_SPLIT ? panel + 1 : PANELS; panel < end; panel++) {
        const float *rows = weights + panel * PANEL_FLOATS + PANEL, *slab = fetched(tile);
        float sums[TM][TN], biases[TN] = {};
        if (is_busy) read_runs(biases, slab + column_group * WIDTH, COLUMN_GROUPS * 4);
#pragma unroll
        for (int m = 0; m < TM; m++)
#pragma unroll
            for (int n = 0; n < TN; n++) sums[m][n] = biases[n];

#pragma unroll 1
        for (int top = 0;; top += DEPTH, slab = fetched(tile)) {
            const bool is_last = top + DEPTH >= K;
            if (!is_last) fetch(tile, {rows + (top + DEPTH) * PANEL, depth_at(top + DEPTH) * PANEL}, PANEL);
            else if (panel + 1 < end) fetch(tile, {rows + K * PANEL, (1 + DEPTH) * PANEL});
            else fetch(tile, next);
            if (is_busy) {
#pragma unroll 8
                for (int k = 0; k < depth_at(top); k++) {
                    float x[TM], w[TN];
                    read_runs(x, &tile.at(in + top + k, row_group * RUN), ROW_GROUPS * 4);
                    read_runs(w, slab + (1 + k) * PANEL + column_group * WIDTH, COLUMN_GROUPS * 4);
#pragma unroll
                    for (int m = 0; m < TM; m++)
#pragma unroll
                        for (int n = 0; n < TN; n++) sums[m][n] = fmaf(x[m], w[n], sums[m][n]);
                }
            }
            if (is_last) break;
        }

        const int left = panel * PANEL;
#pragma unroll
        for (int n = 0; n < TN; n++) {
            if (!is_busy || (N % PANEL != 0 && left + column_of(n) >= N)) continue;
            float *to = &tile.at(out + left + column_of(n), row_group * RUN);
            if constexpr (TM == 1) {
                *to = ACTIVATION(sums[0][n]);
            } else {
#pragma unroll
                for (int m = 0; m < TM; m += 4)
                    *(float4 *)(to + m * ROW_GROUPS) = {ACTIVATION(sums[m][n]), ACTIVATION(sums[m + 1][n]),
                                                        ACTIVATION(sums[m + 2][n]), ACTIVATION(sums[m + 3][n])};
            }
        }
    }
}
