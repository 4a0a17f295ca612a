/* Runs a plan on a batch, a tile of rows at a time. Nothing here depends on Python. */
#pragma once

#include "plan.h"

#define INLINE static inline __attribute__((always_inline))
#include "noise.h"

typedef enum { FLOAT32, FLOAT64, BOOL, UINT8, INT8, INT32, INT64, NOISE } Kind;

/* The location of the rows of one input or output. Each row is contiguous, and as wide as the plan says. */
typedef struct {
    Kind kind;
    char *data;             /* For NOISE, a uint64 key for each row, which determines the row's uniforms. */
    ptrdiff_t stride;       /* In bytes. */
    const int64_t *places;  /* If not NULL, row i of an input is at index places[i]. */
    const uint8_t *cleared; /* If not NULL, the rows of an input that are flagged here read as zeros. */
} Port;

/* The rows of a tile. Any lanes beyond them repeat the last, so they raise no flag of their own. */
typedef struct {
    size_t first, rows, lanes;
} Span;

typedef struct Kernels Kernels;

typedef struct {
    const Plan *plan;
    const Kernels *kernels;
    const Port *inputs, *outputs;
    size_t rows, threads;
} Batch;

/* Compiled for one instruction set. Each runs a tile of up to TILE_VECTORS * lanes rows, and returns its flags. */
struct Kernels {
    const char *name;
    size_t lanes;
    unsigned (*run_packed)(const Batch *batch, float *arena, Span span);
    unsigned (*run_loose)(const Batch *batch, float *arena, Span span);
};

enum { TILE_VECTORS = 3, MOST_LANES = 16 * TILE_VECTORS };

/* Returns the kernels that this processor can run, by index: the fastest first, and NULL after the last. */
const Kernels *kernels_available(size_t index);

/* The floats between rows of a row-major tile: an odd number of cache lines, so rows share no cache set. */
static inline size_t row_room(const Plan *plan) {
    return ((plan->count.slots - plan->count.shared + SLACK + 15) / 16 | 1) * 16;
}

/* Allocates memory for any tile of this plan. Release it with arena_free(). */
float *arena_new(const Plan *plan, const Kernels *kernels);
void arena_free(float *arena);

/* Returns the flags that any row raised. */
unsigned batch_run(const Batch *batch, float *arena);

void port_load(const Port *port, const Span *span, float *slots, size_t width);
void port_store(const Port *port, const Span *span, const float *slots, size_t width);
