/* A plan: the steps that turn one row of inputs into one row of outputs. plan.py writes it.
 *
 * Steps read and write *cells*, each a float for every row of a tile. In a *packed* tile of n lanes, cell i is
 * arena[i * n ...], and a vector holds one cell of several rows. In a *loose* tile each row has its own cells,
 * and a vector holds several of them. Either way a run of cells is a run of floats, and both do the same
 * arithmetic in the same order.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define UNARY_OPS(X) \
    X(relu) X(elu) X(tanh) X(sigmoid) X(softplus) X(exp) X(log) X(sqrt) X(erf) X(sin) X(cos) X(abs) X(round)
#define BINARY_OPS(X) X(add) X(sub) X(mul) X(div) X(min) X(max) X(pow) X(less) X(equal)
#define FOLDING_OPS(X) X(sum) X(product) X(largest)
#define OTHER_OPS(X) \
    X(load) X(store) X(constant) X(copy) X(spread) X(take) X(lookup) X(dense) X(where) X(argmax) X(pick) \
    X(cumsum) X(finite) X(require)
#define ALL_OPS(X) X(none) UNARY_OPS(X) BINARY_OPS(X) FOLDING_OPS(X) OTHER_OPS(X)

#define AS_ENUM(name) OP_##name,
enum { ALL_OPS(AS_ENUM) };

/* `out`, `a`, `b` and `c` are each the first of `width` cells, except where this says otherwise:
 *
 *   load, store      b is an input or output port
 *   constant         b is a place in the pool
 *   spread           a is one cell
 *   take             b is a place in the table, which lists the cells to copy
 *   lookup           a is one cell, which chooses one of n runs from place b in the pool
 *   dense            a is n cells; b is a place in the pool, with panels of biases and weights; `then` is unary
 *   folds, argmax    a is n runs, one after another
 *   pick             a is n runs, and b chooses among them
 *   cumsum           a and out are n runs
 *   finite, require  raise the alarm n unless all of a is finite, or is not zero
 */
typedef struct {
    uint32_t op, width, out, a, b, c, n, then;
} Step;

enum {
    PANEL = 16, /* A panel is the biases of this many outputs, then their weights for each input in turn. */
    SLACK = 16, /* A step works in whole vectors, so it may touch this many floats after its last cell. */
};

enum { ALARM_CHECK = 1, ALARM_INDEX = 2, ALARM_MEMORY = 4 };

/* The encoded plan is this header and then its arrays, in the order of their lengths here. */
typedef struct {
    uint32_t cells, inputs, outputs, steps, table, pool;
} Header;

typedef struct {
    Header count;
    const uint32_t *input_widths, *output_widths, *table;
    const Step *steps;
    float *pool;
    double cost, loose_cost; /* A guess at the time of one row of a packed and of a loose tile, in multiply-adds. */
} Plan;

/* A copy of the encoded plan that cannot touch memory outside its own, or NULL and the reason. */
Plan *plan_new(const void *encoded, size_t size, const char **fault);
void plan_free(Plan *plan);
