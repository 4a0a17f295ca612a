/* A libFuzzer harness: whatever plan the validator accepts must run in bounds. `.ci/native` builds and runs it. */
#include <stdlib.h>
#include <string.h>

#include "run.h"

enum { MOST_PORTS = 8, MOST_WIDTH = 4096, MOST_SLOTS = 8192, MOST_FLOATS = 1 << 20, MOST_COST = 300000 };

static const size_t SIZES[] = {
    [FLOAT32] = 4, [FLOAT64] = 8, [BOOL] = 1, [UINT8] = 1, [INT8] = 1, [INT32] = 4, [INT64] = 8,
};

/* Of exactly the size that the plan asks for, so that the sanitizer sees any byte beyond it. */
static Port new_port(size_t width, size_t rows, uint64_t *seed) {
    Kind kind = draw(*seed, 0) % 2 ? FLOAT32 : draw(*seed, 1) % (NOISE + 1);
    size_t stride = kind == NOISE ? sizeof(uint64_t) : width * SIZES[kind];
    char *data = malloc(rows * stride);
    *seed = draw(*seed, 2);
    for (size_t i = 0; i < rows * stride; i++) data[i] = (char)draw(*seed, i);
    return (Port){.kind = kind, .data = data, .stride = stride};
}

static bool is_quick(const Plan *plan) {
    const Header *count = &plan->count;
    if (count->inputs > MOST_PORTS || count->outputs > MOST_PORTS) return false;
    for (size_t i = 0; i < count->inputs + count->outputs; i++)
        if (plan->input_widths[i] > MOST_WIDTH) return false;
    uint64_t floats = 0;
    for (size_t i = 0; i < count->constants; i++) floats += plan->constant_sizes[i];
    return floats <= MOST_FLOATS && count->slots <= MOST_SLOTS && plan->cost <= MOST_COST;
}

static void run(const Plan *plan, const Kernels *kernels, size_t rows, uint64_t seed) {
    Port ports[2 * MOST_PORTS];
    size_t count = plan->count.inputs + plan->count.outputs;
    for (size_t i = 0; i < count; i++) ports[i] = new_port(plan->input_widths[i], rows, &seed);
    float *arena = arena_new(plan, kernels);
    batch_run(&(Batch){plan, kernels, ports, ports + plan->count.inputs, rows, 1}, arena);
    arena_free(arena);
    while (count) free(ports[--count].data);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *fault;
    Plan *plan = plan_new(data, size, &fault);
    if (plan && is_quick(plan)) {
        uint64_t seed = 0;
        for (size_t i = 0; i < size; i++) seed = seed * 31 + data[i];
        for (size_t i = 0; i < plan->count.constants; i++) {
            float *values = malloc(plan->constant_sizes[i] * sizeof(float));
            for (size_t j = 0; j < plan->constant_sizes[i]; j++) values[j] = 8 * uniform(seed + i, j) - 2;
            plan->constants[i] = values;
        }
        const Kernels *kernels;
        /* The widest tile, which ends where the arena does, and then any other. */
        for (size_t i = 0; (kernels = kernels_available(i)); i++) {
            run(plan, kernels, TILE_VECTORS * kernels->lanes, seed);
            run(plan, kernels, 1 + draw(seed, i) % (2 * kernels->lanes), seed);
        }
        for (size_t i = 0; i < plan->count.constants; i++) free((void *)plan->constants[i]);
    }
    free(plan);
    return 0;
}
