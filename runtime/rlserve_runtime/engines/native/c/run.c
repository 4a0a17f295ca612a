/* Chooses the kernels, cuts a batch into tiles, and shares the tiles among threads. */
#include "run.h"

#include <stdatomic.h>
#include <string.h>

#include "system.h"

/* In multiply-adds. A thread's work must be a few times the cost of starting it and clearing its arena. */
enum { MOST_THREADS = 64, COST_PER_THREAD = 6000000, COST_PER_FLOAT = 30 };
enum { MOST_TILE_FLOATS = 1 << 20 };

extern const Kernels kernels_avx512, kernels_avx2, kernels_neon, kernels_portable;

const Kernels *kernels_available(size_t index) {
#if defined(__x86_64__)
    if (HAS_AVX512 && index-- == 0) return &kernels_avx512;
    if (HAS_AVX2 && index-- == 0) return &kernels_avx2;
#elif defined(__aarch64__)
    if (index-- == 0) return &kernels_neon;
#endif
    return index == 0 ? &kernels_portable : NULL;
}

/* The most rows in a tile. */
static size_t tile_rows(const Plan *plan, const Kernels *kernels) {
    size_t most = TILE_VECTORS * kernels->lanes, fit = 1 + MOST_TILE_FLOATS / row_room(plan);
    return plan->is_row_major && fit < most ? fit : most;
}

static size_t arena_floats(const Plan *plan, const Kernels *kernels) {
    size_t rows = tile_rows(plan, kernels);
    return row_room(plan) * rows + plan->count.shared * (plan->is_row_major ? 1 : rows);
}

float *arena_new(const Plan *plan, const Kernels *kernels) {
    size_t size = sizeof(float) * arena_floats(plan, kernels);
    void *arena;
    return aligned_new(&arena, size) ? memset(arena, 0, size) : NULL;
}

void arena_free(float *arena) { aligned_free(arena); }

static unsigned run_rows(const Batch *batch, float *arena, size_t first, size_t end) {
    const Plan *plan = batch->plan;
    const Kernels *kernels = batch->kernels;
    size_t lanes = kernels->lanes, most = tile_rows(plan, kernels);
    unsigned flags = 0;
    for (Span span = {.first = first}; span.first < end; span.first += span.rows) {
        size_t left = end - span.first;
        if (plan->is_row_major) {
            size_t tiles = (left + most - 1) / most;
            span.rows = (left + tiles - 1) / tiles;
            flags |= kernels->run_loose(batch, arena, span);
            continue;
        }
        span.rows = left <= most ? left : left <= most + lanes ? 2 * lanes : most; /* A small last tile is slow. */
        span.lanes = (span.rows + lanes - 1) & -lanes;
        /* A tile of one vector is limited by loading the weights. */
        size_t paid_for = span.lanes == lanes ? lanes * 3 / 2 : span.lanes;
        bool is_row_major = span.rows == 1 || span.rows * plan->row_major_cost < paid_for * plan->cost;
        flags |= (is_row_major ? kernels->run_loose : kernels->run_packed)(batch, arena, span);
    }
    return flags;
}

typedef struct {
    const Batch *batch;
    size_t share;
    atomic_size_t next;
    atomic_uint flags;
} Work;

static void take_shares(Work *work, float *arena) {
    size_t rows = work->batch->rows, share = work->share;
    for (size_t first; (first = atomic_fetch_add(&work->next, share)) < rows;) {
        size_t end = first + share < rows ? first + share : rows;
        atomic_fetch_or(&work->flags, run_rows(work->batch, arena, first, end));
    }
}

static ThreadResult help(void *argument) {
    Work *work = argument;
    float *arena = arena_new(work->batch->plan, work->batch->kernels);
    if (arena) take_shares(work, arena);
    arena_free(arena);
    return 0;
}

/* Threads last for one call. So none is idle between calls, and a forked child needs none from its parent. */
unsigned batch_run(const Batch *batch, float *arena) {
    size_t threads = batch->threads < MOST_THREADS ? batch->threads : MOST_THREADS, lanes = batch->kernels->lanes;
    if (threads <= 1) return run_rows(batch, arena, 0, batch->rows);
    double start = COST_PER_THREAD + COST_PER_FLOAT * (double)arena_floats(batch->plan, batch->kernels);
    double worth = batch->plan->cost * batch->rows / start;
    while (threads > 1 && (batch->rows < threads * lanes || worth < threads)) threads--;
    if (threads <= 1) return run_rows(batch, arena, 0, batch->rows);

    size_t vectors = batch->rows / (threads * lanes), started = 0;
    Work work = {.batch = batch, .share = lanes * (vectors > 4 ? TILE_VECTORS : vectors)};
    Thread helpers[MOST_THREADS];
    while (started < threads - 1 && thread_start(&helpers[started], help, &work)) started++;
    take_shares(&work, arena); /* This also does the work of any helper that could not start. */
    while (started) thread_join(helpers[--started]);
    return work.flags;
}
