/* The dense layer. Every output starts from its bias and adds its inputs' products in order, as on the CPU.
 *
 * The block takes a panel of the outputs at a time, and each thread keeps TM rows by TN outputs of it in registers.
 * Weights stream through shared memory in slabs of DEPTH inputs. While one slab is multiplied, the next is loaded
 * from global memory into registers. The two slabs alternate, so each costs one barrier.
 */

INLINE Floats v_none(Floats x) { return x; }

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

/* `weights` is a row of biases and then K rows, each padded to a multiple of four.
 * It begins with a barrier, so it may read and overwrite what the step before it used. */
template <int K, int N, int TM, int TN, int PANEL, int DEPTH, float (*ACTIVATION)(float)>
INLINE void dense(Tile &tile, int out, int in, const float *weights) {
    constexpr int PITCH = (N + 3) / 4 * 4, PANELS = (N + PANEL - 1) / PANEL;
    constexpr int ROW_GROUPS = ROWS / TM, COLUMN_GROUPS = PANEL / TN, RUN = TM == 1 ? 1 : 4, WIDTH = TN == 1 ? 1 : 4;
    constexpr int QUADS = PANEL / 4, FETCHES = (DEPTH * QUADS + THREADS - 1) / THREADS;
    static_assert(ROW_GROUPS * COLUMN_GROUPS <= THREADS && DEPTH * PANEL <= SLAB && PANEL % 4 == 0);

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

#pragma unroll 1
    for (int panel = blockIdx.y; panel < (IS_SPLIT ? (int)blockIdx.y + 1 : PANELS); panel++) {
        const int left = panel * PANEL;
        float4 next[FETCHES];
        const auto fetch = [&](int top) {
#pragma unroll
            for (int f = 0; f < FETCHES; f++) {
                const uint32_t quad = thread + f * THREADS;
                const int k = quad / QUADS, column = left + quad % QUADS * 4;
                const bool exists = (DEPTH * QUADS % THREADS == 0 || k < DEPTH) && (K % DEPTH == 0 || top + k < K) &&
                                    (PITCH % PANEL == 0 || column < PITCH);
                next[f] = exists ? __ldg((const float4 *)(weights + (1 + top + k) * PITCH + column)) : float4{};
            }
        };
        fetch(0);

        float sums[TM][TN];
#pragma unroll
        for (int n = 0; n < TN; n++) {
            const float bias = is_busy && left + column_of(n) < N ? __ldg(weights + left + column_of(n)) : 0.f;
#pragma unroll
            for (int m = 0; m < TM; m++) sums[m][n] = bias;
        }

#pragma unroll 1
        for (int top = 0; top < K; top += DEPTH) {
            float *slab = tile.slabs + (tile.side ^= 1) * SLAB;
#pragma unroll
            for (int f = 0; f < FETCHES; f++)
                if (DEPTH * QUADS % THREADS == 0 || thread + f * THREADS < DEPTH * QUADS)
                    ((float4 *)slab)[thread + f * THREADS] = next[f];
            __syncthreads();
            if (top + DEPTH < K) fetch(top + DEPTH);
            if (!is_busy) continue;
            const int depth = K % DEPTH == 0 || top + DEPTH <= K ? DEPTH : K % DEPTH;
#pragma unroll 8
            for (int k = 0; k < depth; k++) {
                float x[TM], w[TN];
                read_runs(x, &tile.at(in + top + k, row_group * RUN), ROW_GROUPS * 4);
                read_runs(w, slab + k * PANEL + column_group * WIDTH, COLUMN_GROUPS * 4);
#pragma unroll
                for (int m = 0; m < TM; m++)
#pragma unroll
                    for (int n = 0; n < TN; n++) sums[m][n] = fmaf(x[m], w[n], sums[m][n]);
            }
        }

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
