/* Runs a plan's steps on one tile. Each kernels_*.c defines LANES and REGISTERS, and then includes this. */
#define FMA 1
#define RARE static __attribute__((noinline))
#if defined(SANITIZED) /* A check on every unrolled access takes many minutes to compile. */
#define UNROLLED
#elif defined(__clang__)
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

#include "elements.h"
#include "vector.h"

#include "maths.h"
#include "weights.h"

#include "conv.h"

#define UNARY_CASE(name) \
    case OP_##name: \
        for (; i + 4 * LANES <= count; i += 4 * LANES) { \
            Floats x[4]; \
            UNROLLED for (int j = 0; j < 4; j++) x[j] = v_##name(load(a + i + j * LANES)); \
            UNROLLED for (int j = 0; j < 4; j++) store(out + i + j * LANES, x[j]); \
        } \
        for (; i < count; i += LANES) store(out + i, v_##name(load(a + i))); \
        break;

static void unary(uint32_t op, float *out, const float *a, size_t count) {
    size_t i = 0;
    switch (op) { UNARY_OPS(UNARY_CASE) }
}

#include "dense.h"

#define v_reduce_sum v_add
#define v_reduce_prod v_mul
#define v_reduce_max v_max

#define EACH_VECTOR(count) for (size_t i = 0; i < (count); i += LANES)
#define AS_CASE(name) case OP_##name:

#define BINARY_CASE(name) \
    case OP_##name: EACH_VECTOR(count) store(out + i, v_##name(load(a + i), load(b + i))); break;

INLINE void binary(uint32_t op, float *out, const float *a, const float *b, size_t count) {
    switch (op) { BINARY_OPS(BINARY_CASE) }
}

#define REDUCING_CASE(name) \
    case OP_##name: \
        EACH_VECTOR(count) { \
            Floats result = load(A + i); \
            for (size_t k = 1; k < s.n; k++) result = v_##name(load(A + k * count + i), result); \
            store(OUT + i, result); \
        } \
        break;

/* A tie gives the first index. */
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
        found |= (op == OP_check_finite ? x - x != 0 : x == 0) & (place < (int32_t)(count - i));
    }
    return found;
}

/* These are macros, because only the operands that a step uses are known to be inside the arena. */
#define SLOT(slot) (arena + (slot) * lanes + ((slot) < shared ? 0 : own))
#define OUT SLOT(s.out)
#define A SLOT(s.a)
#define B SLOT(s.b)
#define C SLOT(s.c)

RARE void run_conv(const Plan *plan, const Step s, float *arena, size_t own) {
    const size_t lanes = 1, shared = plan->count.shared;
    const size_t count = (size_t)s.count * s.width, padded = (s.width + PANEL - 1) / PANEL * PANEL;
    const uint32_t *const parts = plan->tables + s.table, *const taps = parts + s.count;
    float *const out = OUT;
#define CONV(...) conv(&(Conv){out, A, parts, taps, s.count, s.n, s.width, __VA_ARGS__})
    if (s.op == OP_matmul) {
        CONV(NULL, B, s.c, PANEL, sizeof(float), false);
        return;
    }
    const float *const bias = plan->constants[s.b];
    if (s.op == OP_depthwise) CONV(bias, bias + padded, PANEL, PANEL * (size_t)s.n, sizeof(float), true);
    else CONV(bias, bias + padded, PANEL, PANEL * (size_t)s.n, sizeof(float), false);
#undef CONV
    if (s.c != NO_SLOT) binary(OP_add, out, out, C, count);
    unary(s.activation, out, out, count);
}

RARE void gather_runs(const Plan *plan, const Step s, float *arena, size_t own, size_t lanes) {
    const size_t shared = plan->count.shared, count = s.width * lanes;
    float *out = OUT;
#define EACH_RUN(statement) \
    for (const uint32_t *run = plan->tables + s.table, *end = run + s.count; run < end; run++, out += count) { \
        const float *const from = SLOT(*run); \
        statement; \
    }
    if (count == 1) EACH_RUN(*out = *from)
    else if (s.n == 1 && count <= LANES) EACH_RUN(store(out, load(from)))
    else if (s.n == 1) EACH_RUN(EACH_VECTOR(count) store(out + i, load(from + i)))
    else if (lanes > 1) EACH_RUN(for (size_t j = 0; j < s.width; j++) EACH_VECTOR(lanes)
                                     store(out + j * lanes + i, load(from + j * s.n * lanes + i)))
    else if (s.n == 0) EACH_RUN(const Floats x = all(*from); EACH_VECTOR(count) store(out + i, x))
    else EACH_RUN(_Pragma("GCC unroll 4") for (size_t i = 0; i < count; i++) out[i] = from[i * s.n])
#undef EACH_RUN
}

/* Runs any step except a dense one, on a column-major tile or on one row of a row-major tile.
 * That row's own slots are `own` floats after the first row's. */
INLINE void run_step(const Batch *batch, const Step s, float *arena, size_t own, Span span, Mask *flags) {
    const Plan *plan = batch->plan;
    const size_t lanes = span.lanes, count = s.width * lanes, shared = plan->count.shared;
    switch (s.op) {
        BINARY_OPS(AS_CASE) binary(s.op, OUT, A, B, count); break;
        REDUCING_OPS(REDUCING_CASE)
        UNARY_OPS(AS_CASE) unary(s.op, OUT, A, count); break;
    case OP_check_finite: *flags |= faults(OP_check_finite, A, count) & (int32_t)s.n; break;
    case OP_check_true: *flags |= faults(OP_check_true, A, count) & (int32_t)s.n; break;
    case OP_input: port_load(&batch->inputs[s.b], &span, OUT, s.width); break;
    case OP_output: port_store(&batch->outputs[s.b], &span, A, s.width); break;
    case OP_lookup: lookup(OUT, A, plan->constants[s.b], s.n, s.width, lanes); break;
    case OP_cumsum: cumsum(OUT, A, s.n, count); break;
    case OP_copy: EACH_VECTOR(count) store(OUT + i, load(A + i)); break;
    case OP_where: EACH_VECTOR(count) store(OUT + i, choose(load(A + i) != 0, load(B + i), load(C + i))); break;
    case OP_argmax: EACH_VECTOR(count) store(OUT + i, argmax(A + i, s.n, count)); break;
    case OP_gather:
        for (size_t i = 0; i < count; i++) OUT[i] = A[index_below(s.n, B[i]) * count + i];
        break;
    case OP_broadcast:
        if (lanes == 1) {
            Floats x = all(*A);
            EACH_VECTOR(count) store(OUT + i, x);
        } else {
            for (size_t j = 0; j < s.width; j++) EACH_VECTOR(lanes) store(OUT + j * lanes + i, load(A + i));
        }
        break;
    case OP_constant:
        if (lanes == 1) {
            EACH_VECTOR(count) store(OUT + i, load(plan->constants[s.b] + i));
        } else {
            for (size_t j = 0; j < s.width; j++)
                EACH_VECTOR(lanes) store(OUT + j * lanes + i, all(plan->constants[s.b][j]));
        }
        break;
    case OP_gather_static: gather_runs(plan, s, arena, own, lanes); break;
    case OP_conv:
    case OP_depthwise:
    case OP_matmul: run_conv(plan, s, arena, own); break;
    }
}

INLINE unsigned in_any_lane(Mask flags) {
    unsigned bits = 0;
    for (int lane = 0; lane < LANES; lane++) bits |= flags[lane];
    return bits;
}

static unsigned run_packed(const Batch *batch, float *arena, Span span) {
    const Plan *plan = batch->plan;
    size_t lanes = span.lanes;
    Mask flags = {0};
    for (const Step *s = plan->steps, *end = s + plan->count.steps; s < end; s++) {
        if (s->op != OP_dense) run_step(batch, *s, arena, 0, span, &flags);
        else dense_packed(s, arena + s->out * lanes, arena + s->a * lanes, plan->constants[s->b], lanes);
    }
    return in_any_lane(flags);
}

static unsigned run_loose(const Batch *batch, float *arena, Span span) {
    const Plan *plan = batch->plan;
    size_t apart = row_room(plan);
    Mask flags = {0};
    for (const Step *first = plan->steps, *end = first + plan->count.steps, *s = first; first < end; first = s + 1) {
        for (size_t row = 0; row < span.rows; row++)
            for (s = first; s < end && s->op != OP_dense; s++)
                run_step(batch, *s, arena, row * apart, (Span){span.first + row, 1, 1}, &flags);
        if (s == end) break;
        dense_loose(s, arena + s->out, arena + s->a, plan->constants[s->b], span.rows, apart);
    }
    return in_any_lane(flags);
}
