/* Dense layers and convolutions. Every output starts from its bias and adds its inputs' products in order.
 *
 * A layer has one or more parts, such as the pixels of an image. The block takes a few parts and a panel of their outputs
 * at a time, and each thread keeps TM rows by TN outputs of one part in registers.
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

/* The sizes of a layer, and how a block cuts it up. It has PARTS times N outputs, each of K inputs. */
template <int K, int N, int PARTS, bool IS_DEPTHWISE, int TM, int TN, int TOGETHER, int PANEL, int DEPTH> struct Layer {
    static constexpr int PANELS = (N + PANEL - 1) / PANEL, PIECES = (PARTS + TOGETHER - 1) / TOGETHER * PANELS;
    static constexpr int ROW_GROUPS = ROWS / TM, GROUPS = ROW_GROUPS * TOGETHER, COLUMN_GROUPS = PANEL / TN;
    static constexpr int PANEL_FLOATS = (1 + K) * PANEL, RUN = TM == 1 ? 1 : 4, WIDTH = TN == 1 ? 1 : 4;
    static_assert(GROUPS * COLUMN_GROUPS <= THREADS && (1 + DEPTH) * PANEL <= SLAB && PANEL % 4 == 0);

    /* `weights` has each panel in turn: a row of biases, and then K rows. */
    static INLINE Slab first_slab(const float *weights, int piece = IS_SPLIT ? blockIdx.y : 0) {
        return {weights + piece % PANELS * PANEL_FLOATS, (1 + DEPTH) * PANEL};
    }

    static INLINE int depth_at(int top) { return K % DEPTH == 0 || top + DEPTH <= K ? DEPTH : K % DEPTH; }

    /* `slot_of(part, k)` is where an input is. The caller has fetched the first slab, and this fetches `next` at its end.
     * It begins with a barrier, so it may read and overwrite what the step before it used. */
    template <float (*ACTIVATION)(float), int RESIDUAL = -1, class SlotOf>
    static INLINE void run(Tile &tile, int out, const float *weights, Slab next, SlotOf slot_of) {
        const uint32_t thread = threadIdx.x;
        uint32_t group = thread % GROUPS, column_group = thread / GROUPS;
        if (GROUPS % 4 == 0 && COLUMN_GROUPS % 8 == 0) {
            /* With four by eight groups in a warp, each of its reads from shared memory is at most one cache line. */
            constexpr int WARPS_DOWN = (GROUPS + 3) / 4;
            group = thread / 32 % WARPS_DOWN * 4 + thread % 4;
            column_group = thread / 32 / WARPS_DOWN * 8 + thread / 4 % 8;
        }
        const int row = group % ROW_GROUPS * RUN;
        const auto column_of = [&](int n) -> int { return (n / 4 * COLUMN_GROUPS + column_group) * WIDTH + n % 4; };

#pragma unroll 1
        for (int piece = IS_SPLIT ? blockIdx.y : 0, end = IS_SPLIT ? piece + 1 : PIECES; piece < end; piece++) {
            const int part = PARTS == 1 ? 0 : piece / PANELS * TOGETHER + group / ROW_GROUPS, left = piece % PANELS * PANEL;
            const bool is_busy = (GROUPS * COLUMN_GROUPS == THREADS || column_group < COLUMN_GROUPS) && part < PARTS;
            const auto exists = [&](int n) { return N % PANEL == 0 || left + column_of(n) < N; };
            const float *rows = first_slab(weights, piece).start + PANEL, *slab = fetched(tile);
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
                else fetch(tile, piece + 1 < end ? first_slab(weights, piece + 1) : next);
                if (is_busy) {
#pragma unroll 8
                    for (int k = 0; k < depth_at(top); k++) {
                        const int slot = slot_of(part, top + k);
                        float x[TM], w[TN];
                        read_runs(w, slab + (1 + k) * PANEL + column_group * WIDTH, COLUMN_GROUPS * 4);
#pragma unroll
                        for (int n = 0; n < TN; n++) {
                            const int channel = IS_DEPTHWISE && exists(n) ? left + column_of(n) : 0;
                            if (IS_DEPTHWISE || n == 0) read_runs(x, &tile.at(slot + channel, row), ROW_GROUPS * 4);
#pragma unroll
                            for (int m = 0; m < TM; m++) sums[m][n] = fmaf(x[m], w[n], sums[m][n]);
                        }
                    }
                }
                if (is_last) break;
            }

#pragma unroll
            for (int n = 0; n < TN; n++) {
                if (!is_busy || !exists(n)) continue;
                const int place = part * N + left + column_of(n);
                float y[TM], *to = &tile.at(out + place, row);
                if constexpr (RESIDUAL >= 0) read_runs(y, &tile.at(RESIDUAL + place, row), ROW_GROUPS * 4);
#pragma unroll
                for (int m = 0; m < TM; m++) y[m] = ACTIVATION(RESIDUAL >= 0 ? sums[m][n] + y[m] : sums[m][n]);
                if constexpr (TM == 1) {
                    *to = y[0];
                } else {
#pragma unroll
                    for (int m = 0; m < TM; m += 4) *(float4 *)(to + m * ROW_GROUPS) = {y[m], y[m + 1], y[m + 2], y[m + 3]};
                }
            }
        }
    }
};
