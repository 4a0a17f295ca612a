/* A complete `act` in one call: from the caller's arrays to a Decision. _core.pyi documents the interface.
 *
 * It handles only success. For an unusual argument or an error flag, it returns None and changes nothing.
 * Python then converts the arguments or builds the error.
 */
#include "binding.h"

enum { FIELDS = 7 };

/* What one port is bound to. The objects belong to the Act's `arguments`. */
typedef struct {
    enum { ARGUMENT = 'a', SETTING = 'k', STATE = 's', UNIFORMS = 'n', ARRAY = 'r', NUMBER = 'x' } role;
    int position;         /* The index of an ARGUMENT or SETTING among the call's arguments. */
    unsigned kinds;       /* The kinds that its array may have, with one bit for each. */
    PyObject *shape;      /* The shape of one row. */
    PyObject *maker;      /* An ARRAY's dtype, or what turns a NUMBER's Python int into a result. */
    Port now, next;       /* For a STATE. A step writes `next`, which is copied to `now` on success. */
} Binding;

typedef struct {
    PyObject_HEAD
    PyObject *arguments, *array_type, *empty, *int64, *decision_type, *fields, *origin, *arrange;
    Runner *runner;
    Py_ssize_t capacity, argument_count, result_count;
    Binding *inputs, *outputs;
    BufferViews states;
    bool is_noisy;
} Act;

/* The acting agents and the arguments of one call. */
typedef struct {
    Py_ssize_t rows; /* Or UNBATCHED. */
    const int64_t *places;
    const uint8_t *resets;
    uint64_t *noise_keys;
    PyObject *const *arguments;
    PyObject *seed, *id, *t;
} Call;

static PyObject *new_array(const Act *self, Py_ssize_t rows, PyObject *shape, PyObject *dtype) {
    if (rows == UNBATCHED) return PyObject_CallFunctionObjArgs(self->empty, shape, dtype, NULL);
    Py_ssize_t axes = shape ? PyTuple_Size(shape) : 0;
    PyObject *count = PyLong_FromSsize_t(rows), *whole = count && axes ? PyTuple_New(1 + axes) : Py_XNewRef(count);
    for (Py_ssize_t i = 0; whole && axes && i <= axes; i++)
        PyTuple_SetItem(whole, i, Py_NewRef(i ? PyTuple_GetItem(shape, i - 1) : count));
    PyObject *array = whole ? PyObject_CallFunctionObjArgs(self->empty, whole, dtype, NULL) : NULL;
    Py_XDECREF(count);
    Py_XDECREF(whole);
    return array;
}

static bool bind_input(const Act *self, const Call *call, size_t i, BufferViews *held, double *number, Port *port) {
    const Binding *binding = &self->inputs[i];
    size_t width = self->runner->plan->input_widths[i];
    if (binding->role == STATE) {
        *port = (Port){FLOAT32, binding->now.data, binding->now.stride, call->places, call->resets};
        return true;
    }
    if (binding->role == UNIFORMS) {
        *port = (Port){.kind = NOISE, .data = (char *)call->noise_keys, .stride = sizeof(uint64_t)};
        return true;
    }
    PyObject *value = call->arguments[binding->position];
    PyObject *type = (PyObject *)Py_TYPE(value);
    Py_ssize_t axes = PyTuple_Size(binding->shape);
    if (type != self->array_type) {
        bool is_integer = PyLong_CheckExact(value) || type == self->int64;
        bool whole = call->rows == UNBATCHED && binding->kinds >> INT64 & 1 && is_integer;
        if (axes || width != 1 || !(whole || (binding->role == SETTING && PyFloat_CheckExact(value)))) return false;
        *port = (Port){.kind = FLOAT64, .data = (char *)number}; /* Stride 0, so every row reads this number. */
        *number = whole ? (double)PyLong_AsLongLong(value) : PyFloat_AsDouble(value);
        return *number != -1 || !PyErr_Occurred() || (PyErr_Clear(), false);
    }
    const Py_buffer *view = acquire(held, value, false, call->rows, width, port);
    int first = call->rows != UNBATCHED;
    if (!view || !(binding->kinds >> port->kind & 1) || view->ndim != first + axes) return false;
    for (int axis = 0; axis < axes; axis++)
        if (view->shape[first + axis] != PyLong_AsSsize_t(PyTuple_GetItem(binding->shape, axis))) return false;
    return true;
}

static bool bind_output(const Act *self, const Call *call, size_t i, BufferViews *held, double *number, Port *port,
                        PyObject **result) {
    const Binding *binding = &self->outputs[i];
    size_t width = self->runner->plan->output_widths[i];
    if (binding->role == STATE) {
        *port = binding->next;
        return true;
    }
    if (binding->role == NUMBER) {
        *port = (Port){.kind = FLOAT64, .data = (char *)number};
        return width == 1;
    }
    *result = new_array(self, call->rows, binding->shape, binding->maker);
    return *result && acquire(held, *result, true, call->rows, width, port);
}

static PyObject *new_scalar(const Binding *binding, double number) {
    if (binding->maker == Py_None) return PyFloat_FromDouble(number);
    PyObject *whole = PyLong_FromDouble(number);
    PyObject *scalar = whole ? PyObject_CallFunctionObjArgs(binding->maker, whole, NULL) : NULL;
    Py_XDECREF(whole);
    return scalar;
}

/* `results` are those of the first outputs, in order. */
static PyObject *new_decision(const Act *self, const Call *call, PyObject **results) {
    PyObject *values[FIELDS] = {results[0], results[1], NULL, self->origin, call->seed, call->id, call->t};
    PyObject *made;
    if (self->arrange == Py_None) {
        made = values[2] = PyDict_New();
    } else {
        PyObject *all = PyTuple_New(self->result_count);
        for (Py_ssize_t i = 0; all && i < self->result_count; i++) PyTuple_SetItem(all, i, Py_NewRef(results[i]));
        made = all ? PyObject_CallObject(self->arrange, all) : NULL;
        Py_XDECREF(all);
        for (int i = 0; made && i < 3; i++)
            if (!(values[i] = PyTuple_GetItem(made, i))) Py_CLEAR(made);
    }
    /* Set the fields through the slot descriptors: __init__ would take a fifth of a small policy's decision time. */
    PyObject *decision = made ? PyType_GenericAlloc((PyTypeObject *)self->decision_type, 0) : NULL;
    for (int i = 0; decision && i < FIELDS; i++) {
        PyObject *field = PyTuple_GetItem(self->fields, i);
        descrsetfunc set = (descrsetfunc)PyType_GetSlot(Py_TYPE(field), Py_tp_descr_set);
        if (!set || set(field, decision, values[i]) < 0) Py_CLEAR(decision);
    }
    Py_XDECREF(made);
    return decision;
}

static void commit_state(const Act *self, const Call *call, size_t rows) {
    for (size_t i = self->result_count; i < self->runner->plan->count.outputs; i++) {
        const Port *now = &self->outputs[i].now, *next = &self->outputs[i].next;
        size_t size = self->runner->plan->output_widths[i] * sizeof(float);
        for (ptrdiff_t row = 0; row < (ptrdiff_t)rows; row++)
            memmove(now->data + now->stride * (call->places ? call->places[row] : row), next->data + next->stride * row,
                    size);
    }
}

/* Returns NULL on any failure, with an exception set only if it is Python's own. */
static PyObject *decide(const Act *self, const Call *call) {
    const Header *count = &self->runner->plan->count;
    size_t rows = call->rows == UNBATCHED ? 1 : call->rows, ports = count->inputs + count->outputs;
    Py_buffer views[ports];
    Port inputs[ports], *outputs = inputs + count->inputs;
    double numbers[ports], *scalars = numbers + count->inputs;
    PyObject *results[count->outputs];
    BufferViews held = {views, 0};
    bool good = true;
    for (size_t i = 0; i < count->outputs; i++) results[i] = NULL, scalars[i] = 0;
    for (size_t i = 0; good && i < count->inputs; i++) good = bind_input(self, call, i, &held, &numbers[i], &inputs[i]);
    for (size_t i = 0; good && i < count->outputs; i++)
        good = bind_output(self, call, i, &held, &scalars[i], &outputs[i], &results[i]);
    good = good && runner_run(self->runner, inputs, outputs, rows) == 0;
    release(&held);
    for (Py_ssize_t i = 0; good && i < self->result_count; i++)
        if (!results[i]) good = (results[i] = new_scalar(&self->outputs[i], scalars[i]));
    PyObject *decision = good ? new_decision(self, call, results) : NULL;
    /* A Ctrl-C during the run would otherwise be raised just after the return, with the step already made. */
    if (decision && PyErr_CheckSignals() < 0) Py_CLEAR(decision);
    if (decision) commit_state(self, call, rows);
    for (Py_ssize_t i = 0; i < self->result_count; i++) Py_XDECREF(results[i]);
    return decision;
}

static PyObject *or_none(PyObject *decision) { return decision || PyErr_Occurred() ? decision : Py_NewRef(Py_None); }

static PyObject *act_one(PyObject *object, PyObject *const *arguments, Py_ssize_t count) {
    const Act *self = (Act *)object;
    if (count < 4 + self->argument_count || self->capacity < 1) return PyErr_BadArgument(), NULL;
    uint64_t key = draw(PyLong_AsUnsignedLongLongMask(arguments[0]), PyLong_AsUnsignedLongLongMask(arguments[2]));
    uint64_t noise_key = draw(key, PyLong_AsUnsignedLongLongMask(arguments[3]));
    if (PyErr_Occurred()) return NULL;
    Call call = {UNBATCHED, NULL, NULL, &noise_key, arguments + 4, arguments[0], arguments[1], arguments[3]};
    return or_none(decide(self, &call));
}

typedef struct {
    char *data;
    ptrdiff_t stride;
} Column;

#define AT(column, index) (*(int64_t *)((column).data + (column).stride * (index)))

/* Sets `good` to false unless `array` is `rows` numbers of this kind. Does nothing if it is false already. */
static Column column(BufferViews *held, PyObject *array, bool writable, Py_ssize_t rows, Kind kind, bool *good) {
    Port port = {0};
    const Py_buffer *view = *good && array ? acquire(held, array, writable, rows, 1, &port) : NULL;
    *good = view && view->ndim == 1 && port.kind == kind;
    return (Column){port.data, port.stride};
}

static PyObject *act_many(PyObject *object, PyObject *const *arguments, Py_ssize_t count) {
    const Act *self = (Act *)object;
    if (count < 6 + self->argument_count) return PyErr_BadArgument(), NULL;
    PyObject *ids = arguments[3], *chosen = arguments[4], *reset = arguments[5], *decision = NULL;
    Py_ssize_t members = PyObject_Size(arguments[0]), rows = members < 0 ? -1 : PyObject_Size(ids);
    if (rows < 0) return NULL;
    if (members > self->capacity || rows > members) return PyErr_BadArgument(), NULL;

    /* The row indices and resets are copied, so that no other thread can change them while the GIL is released. */
    uint64_t *noise_keys = PyMem_Malloc(rows * (2 * sizeof(int64_t) + 1) + 1);
    if (!noise_keys) return PyErr_NoMemory();
    int64_t *places = chosen == Py_None ? NULL : (int64_t *)noise_keys + rows;
    uint8_t *resets = reset == Py_None ? NULL : (uint8_t *)(noise_keys + 2 * rows);
    Call call = {rows, places, resets, noise_keys, arguments + 6, new_array(self, rows, NULL, self->int64), ids, NULL};
    call.t = call.seed ? new_array(self, rows, NULL, self->int64) : NULL;

    Py_buffer views[7];
    BufferViews held = {views, 0};
    bool good = call.t && (!resets || (PyObject *)Py_TYPE(reset) == self->array_type);
    Column seeds = column(&held, arguments[0], false, members, INT64, &good);
    Column keys = column(&held, arguments[1], false, members, INT64, &good);
    Column counters = column(&held, arguments[2], true, members, INT64, &good);
    Column seeds_out = column(&held, call.seed, true, rows, INT64, &good);
    Column t_out = column(&held, call.t, true, rows, INT64, &good);
    if (places) {
        Column given = column(&held, chosen, false, rows, INT64, &good);
        for (Py_ssize_t row = 0; good && row < rows; row++)
            good = (uint64_t)(places[row] = AT(given, row)) < (size_t)members;
    }
    if (resets) {
        Column given = column(&held, reset, false, rows, BOOL, &good);
        for (Py_ssize_t row = 0; good && row < rows; row++) resets[row] = given.data[given.stride * row];
    }
    if (good) {
        const bool is_noisy = self->is_noisy;
        for (Py_ssize_t row = 0; row < rows; row++) {
            int64_t place = places ? places[row] : row, t = AT(counters, place);
            AT(seeds_out, row) = AT(seeds, place), AT(t_out, row) = t;
            if (is_noisy) noise_keys[row] = draw(AT(keys, place), t);
        }
        decision = decide(self, &call);
    }
    if (decision)
        for (Py_ssize_t row = 0; row < rows; row++) ++*(uint64_t *)&AT(counters, places ? places[row] : row);
    release(&held);
    PyMem_Free(noise_keys);
    Py_XDECREF(call.seed);
    Py_XDECREF(call.t);
    return or_none(decision);
}

static bool read_binding(Act *self, PyObject *description, size_t width, const char *roles, Binding *binding) {
    int role;
    PyObject *now, *next;
    if (!PyArg_ParseTuple(description, "CiIO!OOO", &role, &binding->position, &binding->kinds, &PyTuple_Type,
                          &binding->shape, &binding->maker, &now, &next) ||
        role < 'a' || role > 'z' || !strchr(roles, role))
        return false;
    binding->role = role;
    self->is_noisy |= role == UNIFORMS;
    if (role == ARGUMENT || role == SETTING) return binding->position >= 0 && binding->position < self->argument_count;
    return role != STATE || (acquire(&self->states, now, true, self->capacity, width, &binding->now) &&
                             acquire(&self->states, next, true, self->capacity, width, &binding->next) &&
                             binding->now.kind == FLOAT32 && binding->next.kind == FLOAT32);
}

static PyObject *act_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    Act *self = (Act *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->arguments = Py_NewRef(arguments);
    PyObject *inputs, *outputs, *toolkit;
    bool good = PyArg_ParseTuple(arguments, "O!nnnO!O!OOO!", runner_type, &self->runner, &self->capacity,
                                 &self->argument_count, &self->result_count, &PyTuple_Type, &inputs, &PyTuple_Type,
                                 &outputs, &self->origin, &self->arrange, &PyTuple_Type, &toolkit) &&
                PyArg_ParseTuple(toolkit, "OOOO!O!", &self->array_type, &self->empty, &self->int64, &PyType_Type,
                                 &self->decision_type, &PyTuple_Type, &self->fields);
    if (good) {
        const Plan *plan = self->runner->plan;
        Py_ssize_t in = plan->count.inputs, out = plan->count.outputs;
        self->inputs = PyMem_Calloc(in + out, sizeof(Binding));
        self->states.views = PyMem_Calloc(2 * (in + out), sizeof(Py_buffer));
        good = self->inputs && self->states.views && PyTuple_Size(inputs) == in && PyTuple_Size(outputs) == out &&
               PyTuple_Size(self->fields) == FIELDS && self->capacity >= 0 && self->argument_count >= 0 &&
               self->result_count >= 2 && self->result_count <= out;
        if (good) self->outputs = self->inputs + in;
        for (Py_ssize_t i = 0; good && i < in; i++)
            good = read_binding(self, PyTuple_GetItem(inputs, i), plan->input_widths[i], "aksn", &self->inputs[i]);
        for (Py_ssize_t i = 0; good && i < out; i++)
            good = read_binding(self, PyTuple_GetItem(outputs, i), plan->output_widths[i],
                                i < self->result_count ? "rx" : "s", &self->outputs[i]);
    }
    if (good) return (PyObject *)self;
    Py_DECREF((PyObject *)self);
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "the bindings do not fit the plan");
    return NULL;
}

static void act_free(PyObject *object) {
    Act *self = (Act *)object;
    release(&self->states);
    PyMem_Free(self->states.views);
    PyMem_Free(self->inputs);
    Py_XDECREF(self->arguments);
    free_instance(object);
}

static PyMethodDef act_methods[] = {{"one", (PyCFunction)(void (*)(void))act_one, METH_FASTCALL, NULL},
                                    {"many", (PyCFunction)(void (*)(void))act_many, METH_FASTCALL, NULL},
                                    {0}};
static PyType_Slot act_slots[] = {{Py_tp_new, act_new}, {Py_tp_dealloc, act_free}, {Py_tp_methods, act_methods}, {0}};
PyType_Spec act_spec = {"rlserve_runtime.engines.native._core.Act", sizeof(Act), 0, Py_TPFLAGS_DEFAULT, act_slots};
