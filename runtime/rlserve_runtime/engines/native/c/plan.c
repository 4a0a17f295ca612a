/* Decodes a plan and proves it in bounds. The kernels trust what passes, and check nothing again. */
#include "plan.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_CELLS = 1 << 22, CACHE_LINE = 64 };

#define AS_CASE(name) case OP_##name:

/* Counts are products of two 32-bit numbers, so this cannot overflow. */
static bool within(uint64_t first, uint64_t count, uint64_t size) { return count <= size && first <= size - count; }

static bool is_activation(uint32_t op) {
    switch (op) {
    case OP_none:
        UNARY_OPS(AS_CASE) return true;
    }
    return false;
}

static bool in_bounds(const Plan *plan, const Step *s) {
    const Header *count = &plan->count;
    uint64_t width = s->width, n = s->n, panels = (width + PANEL - 1) / PANEL;
    bool out = within(s->out, width, count->cells), a = within(s->a, width, count->cells);
    bool b = within(s->b, width, count->cells), c = within(s->c, width, count->cells);
    bool runs = n > 0 && within(s->a, n * width, count->cells);
    if (width == 0 || width > MOST_CELLS || n > INT32_MAX) return false;
    switch (s->op) {
        UNARY_OPS(AS_CASE)
    case OP_copy: return out && a;
        BINARY_OPS(AS_CASE) return out && a && b;
        FOLDING_OPS(AS_CASE)
    case OP_argmax: return out && runs;
    case OP_where: return out && a && b && c;
    case OP_pick: return out && runs && b && n <= 1 << 24;
    case OP_cumsum: return runs && within(s->out, n * width, count->cells);
    case OP_load: return out && s->b < count->inputs && plan->input_widths[s->b] == width;
    case OP_store: return a && s->b < count->outputs && plan->output_widths[s->b] == width;
    case OP_constant: return out && within(s->b, width, count->pool);
    case OP_spread: return out && s->a < count->cells;
    case OP_take: return out && within(s->b, width, count->table);
    case OP_lookup: return out && s->a < count->cells && n > 0 && n <= 1 << 24 && within(s->b, n * width, count->pool);
    case OP_dense:
        return out && n > 0 && within(s->a, n, count->cells) && within(s->b, panels * PANEL * (n + 1), count->pool) &&
               is_activation(s->then);
    case OP_finite:
    case OP_require: return a && (n == ALARM_CHECK || n == ALARM_INDEX);
    }
    return false;
}

/* A packed tile pays to transpose its ports. A loose one pays for each step, and for vectors that it cannot fill. */
static void add_costs(Plan *plan, const Step *s) {
    double width = s->width, whole = (s->width + PANEL - 1) / PANEL * PANEL, packed = 4 * width, loose = 4 * whole;
    switch (s->op) {
        UNARY_OPS(AS_CASE) packed *= 4, loose *= 4; break;
        FOLDING_OPS(AS_CASE)
    case OP_argmax:
    case OP_cumsum: packed *= s->n, loose *= s->n; break;
    case OP_dense: packed = width * (s->n + 16.0), loose = whole * (s->n + 16.0); break;
    case OP_load:
    case OP_store: packed *= 4; break;
    case OP_take: loose *= 4; break;
    }
    plan->cost += packed;
    plan->loose_cost += loose + 200;
}

static const char *first_fault(Plan *plan) {
    const Header *count = &plan->count;
    if (count->cells > MOST_CELLS) return "it has too many cells";
    for (size_t i = 0; i < count->table; i++)
        if (plan->table[i] >= count->cells) return "its table names a cell that does not exist";
    for (const Step *s = plan->steps; s < plan->steps + count->steps; s++) {
        if (!in_bounds(plan, s)) return "a step is unknown or out of bounds";
        add_costs(plan, s);
    }
    return NULL;
}

Plan *plan_new(const void *encoded, size_t size, const char **fault) {
    Header count;
    *fault = "its length is not what its header says";
    if (size < sizeof count) return NULL;
    memcpy(&count, encoded, sizeof count);
    uint64_t words = (uint64_t)count.inputs + count.outputs + count.table;
    uint64_t lists = 4 * words + (uint64_t)count.steps * sizeof(Step), pool = 4 * (uint64_t)count.pool;
    if (size != sizeof count + lists + pool) return NULL;

    *fault = "there is not enough memory for it";
    Plan *plan = calloc(1, sizeof *plan + lists);
    if (!plan) return NULL;
    void *floats = NULL;
    if (posix_memalign(&floats, CACHE_LINE, pool + SLACK * sizeof(float)) == 0) {
        const char *body = (const char *)encoded + sizeof count;
        plan->count = count;
        plan->input_widths = memcpy(plan + 1, body, lists);
        plan->output_widths = plan->input_widths + count.inputs;
        plan->steps = (const Step *)(plan->output_widths + count.outputs);
        plan->table = (const uint32_t *)(plan->steps + count.steps);
        plan->pool = memcpy(floats, body + lists, pool);
        memset(plan->pool + count.pool, 0, SLACK * sizeof(float));
        if (!(*fault = first_fault(plan))) return plan;
    }
    plan_free(plan);
    return NULL;
}

void plan_free(Plan *plan) {
    if (plan) free(plan->pool);
    free(plan);
}
