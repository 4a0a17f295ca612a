/* What the two Python types share. Only Python's stable ABI is used, and numpy through the buffer protocol. */
#pragma once

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "run.h"

enum { MOST_PORTS = 256 }; /* For inputs and for outputs, so that a call can keep them on its stack. */

/* The buffers that have been acquired, to release together. */
typedef struct {
    Py_buffer *views;
    size_t count;
} BufferViews;

typedef struct {
    PyObject_HEAD
    Plan *plan;
    const Kernels *kernels;
    size_t threads;
    BufferViews constants;
    float *spare_arena; /* A call takes it while holding the GIL, so two calls never share it. */
} Runner;

/* Acquires an array of `rows` rows, or with UNBATCHED of one row that has no axis, and points `port` at it.
 * Returns NULL, with no exception set, unless each row is `width` aligned, contiguous numbers of a known kind. */
const Py_buffer *acquire(BufferViews *held, PyObject *array, bool writable, Py_ssize_t rows, size_t width, Port *port);
void release(BufferViews *held);
enum { UNBATCHED = -1 };

/* Returns the flags. With NO_MEMORY, an exception is set. */
unsigned runner_run(Runner *runner, const Port *inputs, const Port *outputs, size_t rows);

void free_instance(PyObject *self);

extern PyObject *runner_type;
extern PyType_Spec act_spec;
