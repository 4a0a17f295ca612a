/* Runs a plan's steps on one tile. Each kernels_*.c defines LANES and REGISTERS, and then includes this. */
#include "maths.h"

#include "dense.h"

#define v_sum v_add
#define v_product v_mul
#define v_largest v_max

#define EACH_VECTOR(count) for (size_t i = 0; i < (count); i += LANES)
#define AS_CASE(name) case OP_##name:

#define BINARY_CASE(name) \
    case OP_##name: EACH_VECTOR(count) store(OUT + i, v_##name(load(A + i), load(B + i))); break;

#define FOLDING_CASE(name) \
    case OP_##name: \
        EACH_VECTOR(count) { \
            Floats result = load(A + i); \
            for (size_t k = 1; k < s.n; k++) result = v_##name(load(A + k * count + i), result); \
            store(OUT + i, result); \
        } \
        break;

/* The first of equals wins. */
INLINE Floats argmax(const float *runs, size_t n, size_t apart) {
    Floats best = load(runs), place = all(0), index = all(0);
    for (size_t k = 1; k < n; k++) {
        Floats x = load(runs + k * apart);
        index += 1;
        place = choose(x > best, index, place);
        best = at_least(x, best);
    }
    return place;
}

/* The plan raises an alarm for an index out of range, but memory is safe whether or not it does. */
INLINE size_t index_below(size_t n, float index) { return index >= 0 && index < n ? (size_t)(int32_t)index : 0; }

INLINE void lookup(float *out, const float *indices, const float *runs, size_t n, size_t width, size_t lanes) {
    for (size_t lane = 0; lane < lanes; lane++) {
        const float *run = runs + index_below(n, indices[lane]) * width;
        for (size_t j = 0; j < width; j++) out[j * lanes + lane] = run[j];
    }
}

INLINE void cumsum(float *out, const float *a, size_t n, size_t count) {
    EACH_VECTOR(count) store(out + i, load(a + i));
    Floats sum = load(a);
    for (size_t at = count; at < n * count; at += count)
        if (count <= LANES) store(out + at, sum += load(a + at));
        else EACH_VECTOR(count) store(out + at + i, load(out + at - count + i) + load(a + at + i));
}

INLINE Mask faults(uint32_t op, const float *a, size_t count) {
    Mask found = {0}, place;
    UNROLLED for (int lane = 0; lane < LANES; lane++) place[lane] = lane;
    EACH_VECTOR(count) {
        Floats x = load(a + i);
        found |= (op == OP_finite ? x - x != 0 : x == 0) & (place < (int32_t)(count - i));
    }
    return found;
}

/* Macros, because only an operand that the step really has is known to lie in the arena. */
#define OUT (arena + s.out * lanes)
#define A (arena + s.a * lanes)
#define B (arena + s.b * lanes)
#define C (arena + s.c * lanes)

/* Any step but a dense one, on a packed tile or on one row of a loose one. */
INLINE void run_step(const Batch *batch, const Step s, float *arena, Span span, Mask *alarms) {
    const Plan *plan = batch->plan;
    size_t lanes = span.lanes, count = s.width * lanes;
    switch (s.op) {
        BINARY_OPS(BINARY_CASE)
        FOLDING_OPS(FOLDING_CASE)
        UNARY_OPS(AS_CASE) unary(s.op, OUT, A, count); break;
    case OP_finite: *alarms |= faults(OP_finite, A, count) & (int32_t)s.n; break;
    case OP_require: *alarms |= faults(OP_require, A, count) & (int32_t)s.n; break;
    case OP_load: port_load(&batch->inputs[s.b], &span, OUT, s.width); break;
    case OP_store: port_store(&batch->outputs[s.b], &span, A, s.width); break;
    case OP_lookup: lookup(OUT, A, plan->pool + s.b, s.n, s.width, lanes); break;
    case OP_cumsum: cumsum(OUT, A, s.n, count); break;
    case OP_copy: EACH_VECTOR(count) store(OUT + i, load(A + i)); break;
    case OP_where: EACH_VECTOR(count) store(OUT + i, choose(load(A + i) != 0, load(B + i), load(C + i))); break;
    case OP_argmax: EACH_VECTOR(count) store(OUT + i, argmax(A + i, s.n, count)); break;
    case OP_pick:
        for (size_t i = 0; i < count; i++) OUT[i] = A[index_below(s.n, B[i]) * count + i];
        break;
    case OP_spread:
        if (lanes == 1) {
            Floats x = all(*A);
            EACH_VECTOR(count) store(OUT + i, x);
        } else {
            for (size_t j = 0; j < s.width; j++) EACH_VECTOR(lanes) store(OUT + j * lanes + i, load(A + i));
        }
        break;
    case OP_constant:
        if (lanes == 1) {
            EACH_VECTOR(count) store(OUT + i, load(plan->pool + s.b + i));
        } else {
            for (size_t j = 0; j < s.width; j++)
                EACH_VECTOR(lanes) store(OUT + j * lanes + i, all(plan->pool[s.b + j]));
        }
        break;
    case OP_take:
        for (size_t j = 0; j < s.width; j++) {
            const float *cell = arena + plan->table[s.b + j] * lanes;
            if (lanes == 1) OUT[j] = *cell;
            else EACH_VECTOR(lanes) store(OUT + j * lanes + i, load(cell + i));
        }
        break;
    }
}

#define EACH_STEP for (const Step *s = batch->plan->steps, *end = s + batch->plan->count.steps; s < end; s++)

static unsigned run_packed(const Batch *batch, float *arena, Span span) {
    size_t lanes = span.lanes;
    Mask alarms = {0};
    EACH_STEP {
        if (s->op != OP_dense) run_step(batch, *s, arena, span, &alarms);
        else dense_packed(s, arena + s->out * lanes, arena + s->a * lanes, batch->plan->pool + s->b, lanes);
    }
    return merged(alarms);
}

static unsigned run_loose(const Batch *batch, float *arena, Span span) {
    size_t apart = row_room(batch->plan);
    Mask alarms = {0};
    EACH_STEP {
        if (s->op == OP_dense) dense_loose(s, arena + s->out, arena + s->a, batch->plan->pool + s->b, span.rows, apart);
        else
            for (size_t row = 0; row < span.rows; row++)
                run_step(batch, *s, arena + row * apart, (Span){span.first + row, 1, 1}, &alarms);
    }
    return merged(alarms);
}
