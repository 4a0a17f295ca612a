/* Decodes a plan and checks that it stays in bounds. The kernels trust a checked plan, and do not check again. */
#include "plan.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_SLOTS = 1 << 22 };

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

/* The largest of `count` entries of the tables, or more than any slot if they do not exist. */
static uint64_t largest(const Plan *plan, uint64_t first, uint64_t count) {
    if (!count || !within(first, count, plan->count.tables)) return UINT32_MAX;
    uint32_t most = 0;
    for (const uint32_t *entry = plan->tables + first; count; count--, entry++) most = *entry > most ? *entry : most;
    return most;
}

static bool conv_in_bounds(const Plan *plan, const Step *s, uint64_t floats) {
    const uint64_t slots = plan->count.slots, width = s->width, n = s->n, size = s->count * width;
    const uint64_t last = s->a + largest(plan, s->table, s->count) + largest(plan, (uint64_t)s->table + s->count, n);
    if (!within(s->out, size, slots) || !within(last, s->op == OP_depthwise ? width : 1, slots)) return false;
    if (s->op == OP_matmul) return within(s->b, (n - 1) * s->c + width, slots);
    return (width + PANEL - 1) / PANEL * PANEL * (n + 1) <= floats && is_activation(s->activation) &&
           (s->c == NO_SLOT || within(s->c, size, slots));
}

static bool in_bounds(const Plan *plan, const Step *s) {
    const Header *count = &plan->count;
    uint64_t width = s->width, n = s->n, panels = (width + PANEL - 1) / PANEL;
    bool out = within(s->out, width, count->slots), a = within(s->a, width, count->slots);
    bool b = within(s->b, width, count->slots), c = within(s->c, width, count->slots);
    bool runs = n > 0 && within(s->a, n * width, count->slots);
    uint64_t floats = s->b < count->constants ? plan->constant_sizes[s->b] : 0;
    if (width == 0 || width > MOST_SLOTS || n > INT32_MAX) return false;
    switch (s->op) {
        UNARY_OPS(AS_CASE)
    case OP_copy: return out && a;
        BINARY_OPS(AS_CASE) return out && a && b;
        REDUCING_OPS(AS_CASE)
    case OP_argmax: return out && runs;
    case OP_where: return out && a && b && c;
    case OP_gather: return out && runs && b && n <= 1 << 24;
    case OP_cumsum: return runs && within(s->out, n * width, count->slots);
    case OP_input: return out && s->b < count->inputs && plan->input_widths[s->b] == width;
    case OP_output: return a && s->b < count->outputs && plan->output_widths[s->b] == width;
    case OP_constant: return out && panels * PANEL <= floats;
    case OP_broadcast: return out && s->a < count->slots;
    case OP_gather_static:
        return within(s->out, s->count * width, count->slots) &&
               within(largest(plan, s->table, s->count), (width - 1) * n + 1, count->slots);
    case OP_lookup: return out && s->a < count->slots && n > 0 && n <= 1 << 24 && n * width <= floats;
    case OP_dense:
        return out && n > 0 && within(s->a, n, count->slots) && (s->c == 1 || s->c == 2 || s->c == 4) &&
               panels * panel_size(s) <= floats && is_activation(s->activation);
    case OP_conv:
    case OP_depthwise:
    case OP_matmul: return conv_in_bounds(plan, s, floats);
    case OP_check_finite:
    case OP_check_true: return a && (n == BAD_VALUE || n == BAD_INDEX);
    }
    return false;
}

/* Adds a step's estimated cost. A column-major tile must transpose its ports. A row-major tile has an overhead for each
 * step, and for vectors that it cannot fill. */
static void add_costs(Plan *plan, const Step *s) {
    double width = s->width, whole = (s->width + PANEL - 1) / PANEL * PANEL;
    double column_major = 4 * width, row_major = 4 * whole;
    switch (s->op) {
        UNARY_OPS(AS_CASE) column_major *= 4, row_major *= 4; break;
        REDUCING_OPS(AS_CASE)
    case OP_argmax:
    case OP_cumsum: column_major *= s->n, row_major *= s->n; break;
    case OP_dense: /* A column-major tile must first widen smaller weights. */
        column_major = width * (s->n + 16.0) * (s->c == 4 ? 1 : 1.12), row_major = whole * (s->n + 16.0);
        break;
    case OP_input:
    case OP_output: column_major *= 4; break;
    case OP_gather_static: column_major *= s->count, row_major = 16 * width * s->count; break;
    case OP_conv:
    case OP_depthwise:
    case OP_matmul: column_major = row_major = whole * s->count * s->n, plan->is_row_major = true; break;
    }
    plan->cost += column_major;
    plan->row_major_cost += row_major + 200;
}

static const char *first_fault(Plan *plan) {
    const Header *count = &plan->count;
    if (count->slots > MOST_SLOTS || count->shared > count->slots) return "it has too many slots";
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
    uint64_t words = (uint64_t)count.inputs + count.outputs + count.constants + count.tables;
    uint64_t lists = 4 * words + (uint64_t)count.steps * sizeof(Step);
    if (size != sizeof count + lists) return NULL;

    *fault = "there is not enough memory for it";
    Plan *plan = calloc(1, sizeof *plan + count.constants * sizeof *plan->constants + lists);
    if (!plan) return NULL;
    plan->count = count;
    plan->constants = (const float **)(plan + 1);
    plan->input_widths = memcpy(plan->constants + count.constants, (const char *)encoded + sizeof count, lists);
    plan->output_widths = plan->input_widths + count.inputs;
    plan->constant_sizes = plan->output_widths + count.outputs;
    plan->steps = (const Step *)(plan->constant_sizes + count.constants);
    plan->tables = (const uint32_t *)(plan->steps + count.steps);
    if (!(*fault = first_fault(plan))) return plan;
    free(plan);
    return NULL;
}
