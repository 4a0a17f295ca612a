/* The extension module, and its Runner: a plan on one instruction set. _core.pyi documents the interface. */
#include "binding.h"

enum { LONG_CALL = 1000000 }; /* In multiply-adds: about 25 µs. A shorter call does not release the GIL. */

PyObject *runner_type;

static bool kind_of(const Py_buffer *view, Kind *kind) {
    if (!view->format || !view->format[0] || view->format[1]) return false; /* A prefix: byte-swapped or unaligned. */
    switch (view->format[0]) {
    case 'f': *kind = FLOAT32; return view->itemsize == 4;
    case 'd': *kind = FLOAT64; return view->itemsize == 8;
    case '?': *kind = BOOL; return view->itemsize == 1;
    case 'B': *kind = UINT8; return view->itemsize == 1;
    case 'b': *kind = INT8; return view->itemsize == 1;
    case 'i':
    case 'l':
    case 'q': *kind = view->itemsize == 4 ? INT32 : INT64; return view->itemsize == 4 || view->itemsize == 8;
    }
    return false;
}

const Py_buffer *acquire(BufferViews *held, PyObject *array, bool writable, Py_ssize_t rows, size_t width, Port *port) {
    Py_buffer *view = &held->views[held->count];
    if (PyObject_GetBuffer(array, view, writable ? PyBUF_RECORDS : PyBUF_RECORDS_RO) < 0) {
        PyErr_Clear();
        return NULL;
    }
    held->count++;
    int first = rows != UNBATCHED;
    *port = (Port){.data = view->buf};
    if (!kind_of(view, &port->kind) || (first && (view->ndim == 0 || view->shape[0] != rows))) return NULL;
    Py_ssize_t size = view->itemsize;
    for (int axis = view->ndim - 1; axis >= first; size *= view->shape[axis--])
        if (view->shape[axis] != 1 && view->strides[axis] != size) return NULL;
    if (rows > 1) port->stride = view->strides[0];
    bool aligned = (((uintptr_t)port->data | (uintptr_t)port->stride) & (view->itemsize - 1)) == 0;
    return aligned && (size_t)size == width * view->itemsize ? view : NULL;
}

void release(BufferViews *held) {
    while (held->count) PyBuffer_Release(&held->views[--held->count]);
}

unsigned runner_run(Runner *self, const Port *inputs, const Port *outputs, size_t rows) {
    float *arena = self->spare_arena ? self->spare_arena : arena_new(self->plan, self->kernels);
    if (!arena) return PyErr_NoMemory(), NO_MEMORY;
    self->spare_arena = NULL;
    Batch batch = {self->plan, self->kernels, inputs, outputs, rows, self->threads};
    PyThreadState *python = self->plan->cost * rows >= LONG_CALL ? PyEval_SaveThread() : NULL;
    unsigned flags = batch_run(&batch, arena);
    if (python) PyEval_RestoreThread(python);
    if (self->spare_arena) arena_free(arena);
    else self->spare_arena = arena;
    return flags;
}

static bool acquire_all(BufferViews *held, PyObject *arrays, bool writable, Py_ssize_t rows, const uint32_t *widths,
                        uint32_t count, Port *ports) {
    bool good = PyTuple_Size(arrays) == (Py_ssize_t)count;
    for (uint32_t i = 0; good && i < count; i++)
        good = acquire(held, PyTuple_GetItem(arrays, i), writable, rows, widths[i], &ports[i]);
    return good;
}

static PyObject *run_method(PyObject *object, PyObject *arguments) {
    Runner *self = (Runner *)object;
    PyObject *input_arrays, *output_arrays, *result = NULL;
    Py_ssize_t rows;
    if (!PyArg_ParseTuple(arguments, "O!O!n", &PyTuple_Type, &input_arrays, &PyTuple_Type, &output_arrays, &rows))
        return NULL;
    const Plan *plan = self->plan;
    Py_buffer views[plan->count.inputs + plan->count.outputs + 1];
    Port inputs[plan->count.inputs + 1], outputs[plan->count.outputs + 1];
    BufferViews held = {views, 0};
    if (rows >= 0 && acquire_all(&held, input_arrays, false, rows, plan->input_widths, plan->count.inputs, inputs) &&
        acquire_all(&held, output_arrays, true, rows, plan->output_widths, plan->count.outputs, outputs)) {
        unsigned flags = runner_run(self, inputs, outputs, rows);
        if (!(flags & NO_MEMORY)) result = PyLong_FromLong(flags);
    } else {
        PyErr_SetString(PyExc_ValueError, "the arrays do not fit the plan");
    }
    release(&held);
    return result;
}

static bool bind_constants(Runner *self, PyObject *arrays) {
    Plan *plan = self->plan;
    self->constants.views = PyMem_Calloc(plan->count.constants + 1, sizeof(Py_buffer));
    bool good = self->constants.views && PyTuple_Size(arrays) == (Py_ssize_t)plan->count.constants;
    for (uint32_t i = 0; good && i < plan->count.constants; i++) {
        Port port = {0};
        PyObject *array = PyTuple_GetItem(arrays, i);
        good = acquire(&self->constants, array, false, UNBATCHED, plan->constant_sizes[i], &port) &&
               port.kind == FLOAT32;
        plan->constants[i] = (const float *)port.data;
    }
    return good;
}

static PyObject *runner_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    Py_buffer encoded;
    const char *name, *fault;
    Py_ssize_t threads;
    PyObject *constants;
    if (!PyArg_ParseTuple(arguments, "y*O!sn", &encoded, &PyTuple_Type, &constants, &name, &threads)) return NULL;
    Runner *self = (Runner *)PyType_GenericAlloc(type, 0);
    Plan *plan = self ? self->plan = plan_new(encoded.buf, encoded.len, &fault) : NULL;
    PyBuffer_Release(&encoded);
    if (!self) return NULL;
    self->threads = threads > 0 ? threads : 1;
    for (size_t i = 0; (self->kernels = kernels_available(i)) && strcmp(self->kernels->name, name) != 0;) i++;
    if (!self->kernels) fault = "this processor lacks its instruction set";
    if (plan && (plan->count.inputs > MOST_PORTS || plan->count.outputs > MOST_PORTS))
        fault = "it has too many tensors";
    if (!fault && !bind_constants(self, constants)) fault = "its constants are not of the sizes that it states";
    if (!fault) return (PyObject *)self;
    Py_DECREF((PyObject *)self);
    return PyErr_Format(PyExc_ValueError, "the plan is refused: %s", fault);
}

void free_instance(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF((PyObject *)type);
}

static void runner_free(PyObject *object) {
    Runner *self = (Runner *)object;
    release(&self->constants);
    PyMem_Free(self->constants.views);
    free(self->plan);
    arena_free(self->spare_arena);
    free_instance(object);
}

static PyMethodDef runner_methods[] = {{"run", run_method, METH_VARARGS, NULL}, {0}};
static PyType_Slot runner_slots[] = {
    {Py_tp_new, runner_new}, {Py_tp_dealloc, runner_free}, {Py_tp_methods, runner_methods}, {0}};
static PyType_Spec runner_spec = {"rlserve_runtime.engines.native._core.Runner", sizeof(Runner), 0, Py_TPFLAGS_DEFAULT,
                                  runner_slots};

static PyObject *instruction_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    size_t count = 0;
    while (kernels_available(count)) count++;
    PyObject *names = PyTuple_New(count);
    for (size_t i = 0; names && i < count; i++) {
        PyObject *name = PyUnicode_FromString(kernels_available(i)->name);
        if (!name || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
    }
    return names;
}

#define AS_WORD(name) #name " "

PyMODINIT_FUNC PyInit__core(void) {
    static PyMethodDef functions[] = {{"instruction_sets", instruction_sets, METH_NOARGS, NULL}, {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_core", .m_size = -1, .m_methods = functions};
    PyObject *module = PyModule_Create(&definition), *act_type = NULL;
    if (module && !((runner_type = PyType_FromSpec(&runner_spec)) && (act_type = PyType_FromSpec(&act_spec)) &&
                    PyModule_AddObjectRef(module, "Runner", runner_type) == 0 &&
                    PyModule_AddObjectRef(module, "Act", act_type) == 0 &&
                    PyModule_AddStringConstant(module, "OPS", ALL_OPS(AS_WORD)) == 0))
        Py_CLEAR(module);
    Py_XDECREF(act_type);
    return module;
}
