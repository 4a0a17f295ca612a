/* Runs a plan without Python, for processors that only an emulator has: driver KERNELS PLAN_BYTES ROWS.
 * It reads the plan, each constant and each input from stdin, and writes each output to stdout, all as float32. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "run.h"

static void *read_bytes(size_t size) {
    void *bytes = malloc(size);
    if (fread(bytes, 1, size, stdin) != size) exit(2);
    return bytes;
}

int main(int count, char **arguments) {
    if (count != 4) return 2;
    size_t size = atol(arguments[2]), rows = atol(arguments[3]);
    const char *fault;
    Plan *plan = plan_new(read_bytes(size), size, &fault);
    const Kernels *kernels;
    for (size_t i = 0; (kernels = kernels_available(i)) && strcmp(kernels->name, arguments[1]) != 0;) i++;
    if (!plan || !kernels) return 2;
    for (size_t i = 0; i < plan->count.constants; i++)
        plan->constants[i] = read_bytes(sizeof(float) * plan->constant_sizes[i]);

    size_t inputs = plan->count.inputs, all = inputs + plan->count.outputs;
    Port ports[all];
    for (size_t i = 0; i < all; i++) {
        size_t stride = sizeof(float) * plan->input_widths[i]; /* The outputs' widths follow the inputs'. */
        char *data = i < inputs ? read_bytes(rows * stride) : malloc(rows * stride);
        ports[i] = (Port){.kind = FLOAT32, .data = data, .stride = stride};
    }
    unsigned flags = batch_run(&(Batch){plan, kernels, ports, ports + inputs, rows, 1}, arena_new(plan, kernels));
    for (size_t i = inputs; i < all; i++) fwrite(ports[i].data, ports[i].stride, rows, stdout);
    return flags & BAD_INDEX;
}
