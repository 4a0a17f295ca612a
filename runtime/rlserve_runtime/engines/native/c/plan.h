/* A plan: the steps that turn one row of inputs into one row of outputs. bytecode.py writes it.
 *
 * Steps read and write *slots*, each a float for every row of a tile. In a *column-major* tile of n lanes, slot i is
 * arena[i * n ...], and a vector holds one slot of several rows. In a *row-major* tile each row has its own slots,
 * and a vector holds several of them. Either way a run of slots is a run of floats, and both do the same
 * arithmetic in the same order.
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
    X(gather) X(cumsum) X(check_finite) X(check_true)
#define ALL_OPS(X) X(none) UNARY_OPS(X) BINARY_OPS(X) REDUCING_OPS(X) OTHER_OPS(X)

#define AS_ENUM(name) OP_##name,
enum { ALL_OPS(AS_ENUM) };

/* `out`, `a`, `b` and `c` are each the first of `width` slots, except where this says otherwise:
 *
 *   input, output             b is a port
 *   constant                  b is one of the constants
 *   broadcast                 a is one slot
 *   gather_static             b is a place in `gathered`, which lists the slots to copy
 *   lookup                    a is one slot, which chooses one of n runs in constant b
 *   dense                     a is n slots; constant b has panels of biases and weights
 *   reductions, argmax        a is n runs, one after another
 *   gather                    a is n runs, and b chooses among them
 *   cumsum                    a and out are n runs
 *   check_finite, check_true  raise the flag n unless all of a is finite, or is not zero
 */
typedef struct {
    uint32_t op, width, out, a, b, c, n, activation;
} Step;

enum {
    PANEL = 16, /* A panel is the biases of this many outputs, then their weights for each input in turn. */
    SLACK = 16, /* A step works in whole vectors, so it may touch this many floats after its last slot. */
};

enum { BAD_VALUE = 1, BAD_INDEX = 2, NO_MEMORY = 4 }; /* The error flags. */

/* The encoded plan is this header and then its arrays, in the order of their lengths here. */
typedef struct {
    uint32_t slots, inputs, outputs, constants, steps, gathered;
} Header;

typedef struct {
    Header count;
    const uint32_t *input_widths, *output_widths, *constant_sizes, *gathered;
    const Step *steps;
    const float **constants; /* Before the plan runs, its owner points each at `constant_sizes[i]` floats. */
    /* The estimated time of one row of a column-major and of a row-major tile, in multiply-adds. */
    double cost, row_major_cost;
} Plan;

/* Returns a bounds-checked copy of the encoded plan, or NULL and sets `fault`. Release it with free(). */
Plan *plan_new(const void *encoded, size_t size, const char **fault);
