/* A plan: the steps that turn one row of inputs into one row of outputs. bytecode.py writes it.
 *
 * Steps read and write *slots*, each a float for every row of a tile. In a *column-major* tile of n lanes, slot i is
 * arena[i * n ...], and a vector holds one slot of several rows. In a *row-major* tile each row has its own slots,
 * and a vector holds several of them. Either way a run of slots is a run of floats, and both do the same
 * arithmetic in the same order.
 *
 * A plan with a convolution or a matrix product has only row-major tiles. One row at a time goes from each dense step
 * to the next, so the slots that are not needed across a dense step are *shared*: a tile has only one copy of them.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define UNARY_OPS(X) \
    X(relu) X(elu) X(tanh) X(sigmoid) X(softplus) X(exp) X(log) X(sqrt) X(erf) X(sin) X(cos) X(abs) X(round)
#define BINARY_OPS(X) X(add) X(sub) X(mul) X(div) X(min) X(max) X(pow) X(less) X(equal)
#define REDUCING_OPS(X) X(reduce_sum) X(reduce_prod) X(reduce_max)
#define OTHER_OPS(X) \
    X(input) X(output) X(constant) X(copy) X(broadcast) X(gather_static) X(lookup) X(dense) X(where) X(argmax) \
    X(gather) X(cumsum) X(check_finite) X(check_true) X(conv) X(depthwise) X(matmul)
#define ALL_OPS(X) X(none) UNARY_OPS(X) BINARY_OPS(X) REDUCING_OPS(X) OTHER_OPS(X)

#define AS_ENUM(name) OP_##name,
enum { ALL_OPS(AS_ENUM) };

/* `out`, `a`, `b` and `c` are each the first of `width` slots, except where this says otherwise:
 *
 *   input, output             b is a port
 *   constant                  b is one of the constants
 *   broadcast                 a is one slot
 *   gather_static             the table has the first slots of `count` runs of `width` slots, which are n apart
 *   lookup                    a is one slot, which chooses one of n runs in constant b
 *   dense                     a is n slots; constant b has panels of biases and weights; c is the bytes in a weight
 *   conv, depthwise           as in conv.h: the table has `count` parts and n taps, which start from a; constant b
 *                             has the biases and then panels of weights; c is a residual, or NO_SLOT
 *   matmul                    the same, with no bias; b is n runs of weights, which are c apart
 *   reductions, argmax        a is n runs, one after another
 *   gather                    a is n runs, and b chooses among them
 *   cumsum                    a and out are n runs
 *   check_finite, check_true  raise the flag n unless all of a is finite, or is not zero
 */
typedef struct {
    uint32_t op, width, out, a, b, c, n, activation, count, table; /* `table` is a place in `tables`. */
} Step;

enum {
    PANEL = 16, /* A panel is the biases of this many outputs, then their weights for each input in turn. */
    SLACK = 16, /* A step works in whole vectors, so it may touch this many floats after its last slot. */
};

#define NO_SLOT UINT32_MAX

enum { BAD_VALUE = 1, BAD_INDEX = 2, NO_MEMORY = 4 }; /* The error flags. */

/* The encoded plan is this header and then its arrays, in the order of their lengths here. */
typedef struct {
    uint32_t slots, shared, inputs, outputs, constants, steps, tables; /* The shared slots come first. */
} Header;

typedef struct {
    Header count;
    const uint32_t *input_widths, *output_widths, *constant_sizes, *tables;
    const Step *steps;
    const float **constants; /* Before the plan runs, its owner points each at `constant_sizes[i]` floats. */
    /* The estimated time of one row of a column-major and of a row-major tile, in multiply-adds. */
    double cost, row_major_cost;
    bool is_row_major;
} Plan;

/* The floats in a dense step's panel. */
static inline uint64_t panel_size(const Step *s) { return PANEL + (uint64_t)s->n * s->c * (PANEL / sizeof(float)); }

/* Returns a bounds-checked copy of the encoded plan, or NULL and sets `fault`. Release it with free(). */
Plan *plan_new(const void *encoded, size_t size, const char **fault);
