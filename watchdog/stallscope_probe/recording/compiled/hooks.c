/* Twins of the wrappers in operation.py, waiting.py and stepping.py. Each is called with (args, kwargs). */
#include "hot_path.h"

typedef struct {
  PyObject_HEAD
  PyObject *original, *reference, *hooks_switch, *action, *on_error, *then, *unwaited, *attribute;
  /* With these, the commonest calls are read here, and `action` gets the rest. See `Shortcut`. */
  PyObject *members, *holder, *options, *kind, *transport, *reduce_op, *form;
  char plain[0];
  u64 may_return, max_unwaited, position, options_hash;
  char returns_work, may_decline, gathers, draft;
} Hook;

typedef struct {
  PyObject_HEAD
  char plain[0];
  char foreground, has_recorded, in_forward_pass, in_operation;
} Thread;

/* What every wrapper starts with. */
typedef struct {
  PyObject *args, *kwargs, *recorder;
  Thread *thread;
} Call;

static void end_call(Call *call) {
  Py_XDECREF(call->recorder);
  Py_XDECREF((PyObject *)call->thread);
}

static int begin_call(Call *call, Hook *self, PyObject *const *given, Py_ssize_t count) {
  if (takes(count, 2)) return -1;
  if (!PyTuple_Check(given[0]) || !PyDict_Check(given[1])) return PyErr_BadArgument() - 1;
  call->args = given[0], call->kwargs = given[1];
  if (!(call->recorder = PyObject_GetAttr(self->hooks_switch, names.recorder))) return -1;
  return (call->thread = (Thread *)PyObject_GetAttr(shared.threads, names.current)) ? 0 : -1;
}

static PyObject *run(PyObject *function, Call *call) {
  return PyObject_Call(function, call->args, PyDict_Size(call->kwargs) ? call->kwargs : NULL);
}

/* Without a compiled recorder, as when its family of hooks is off, the reference does the work. */
#define BEGIN(call)                                                                            \
  __attribute__((cleanup(end_call))) Call call = {NULL};                                       \
  if (begin_call(&call, self, given, count)) return NULL;                                      \
  if (!is_attached(call.recorder) || !PyObject_TypeCheck((PyObject *)call.thread, shared.thread)) \
  return run(self->reference, &call)

static PyObject *act(Hook *self, Call *call) {
  return PyObject_CallFunctionObjArgs(self->action, call->recorder, call->args, call->kwargs, NULL);
}

static u64 *words_of(Call *call) { return ((Recorder *)call->recorder)->words; }

/* An exception of vLLM's, put aside while we call Python. What goes wrong meanwhile is dropped. */
typedef struct {
  PyObject *type, *error, *traceback;
} Raised;

static Raised put_aside(void) {
  Raised raised;
  PyErr_Fetch(&raised.type, &raised.error, &raised.traceback);
  return raised;
}

static void raise_again(Raised raised) { PyErr_Restore(raised.type, raised.error, raised.traceback); }

static void break_wait(Call *call) {
  Raised raised = put_aside();
  Py_XDECREF(PyObject_CallMethodObjArgs(call->recorder, names.break_wait, NULL));
  raise_again(raised);
}

/* Each of the next three gives NULL, with or without an exception, for a call that is not the usual one. */
static PyObject *member_of(Hook *self, PyObject *owner) {
  if (self->holder != Py_None && is_true(owner, names.disabled)) return NULL;
  OWNED process_group = self->holder == Py_None ? Py_NewRef(owner) : PyObject_GetAttr(owner, self->holder);
  OWNED id = process_group ? PyLong_FromVoidPtr(process_group) : NULL;
  return id ? Py_XNewRef(PyDict_GetItemWithError(self->members, id)) : NULL;
}

static PyObject *tensor_of(Hook *self, PyObject *args) {
  PyObject *found = PyTuple_GetItem(args, self->position);
  if (!found || self->options == Py_None) return Py_XNewRef(found);
  PyObject *options = PyTuple_Size(args) == 3 ? PyTuple_GetItem(args, 2) : NULL;
  if (!options || (PyObject *)Py_TYPE(options) != self->options || !PyList_CheckExact(found) || PyList_Size(found) != 1)
    return NULL;
  OWNED op = PyObject_GetAttr(options, names.reduceOp);
  return op && (u64)PyObject_Hash(op) == self->options_hash ? PySequence_GetItem(found, 0) : NULL;
}

static PyObject *form_of(Hook *self, Call *call, PyObject *member, u64 *size) {
  OWNED tensor = tensor_of(self, call->args);
  OWNED dtype = tensor ? PyObject_GetAttr(tensor, names.dtype) : NULL;
  OWNED elements = dtype ? PyObject_CallMethodObjArgs(tensor, names.numel, NULL) : NULL;
  PyObject *transport = self->transport == Py_None && elements ? PyTuple_GetItem(member, 1) : self->transport;
  if (as_number(elements, size) || !transport) return NULL;
  /* The same tuple as last time is the quickest to compare. */
  if (self->form == Py_None || PyTuple_GetItem(self->form, 1) != transport || PyTuple_GetItem(self->form, 2) != dtype) {
    OWNED form = PyTuple_Pack(5, self->kind, transport, dtype, self->reduce_op, shared.no_root);
    if (!form) return NULL;
    replace(&self->form, form);
  }
  return Py_NewRef(self->form);
}

/* Gives 1 and the wait word if the call was recorded, and 0 if it is left to the layers beneath. */
static int record(Hook *self, Call *call, u64 *wait) {
  if (self->members != Py_None && PyTuple_Size(call->args) && call->thread->foreground) {
    u64 size;
    OWNED member = member_of(self, PyTuple_GetItem(call->args, 0));
    PyObject *group = member ? PyTuple_GetItem(member, 0) : NULL;
    OWNED form = group && PyObject_TypeCheck(group, shared.group) ? form_of(self, call, member, &size) : NULL;
    if (form) {
      size *= self->gathers ? ((Group *)group)->size : 1;
      return record_operation((Recorder *)call->recorder, group, form, size, wait) ? -1 : 1;
    }
  }
  if (PyErr_Occurred()) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return -1;
    PyErr_Clear(); /* `action` meets the same, and knows whether it is an error */
  }
  OWNED result = act(self, call);
  return result == Py_None ? 0 : as_number(result, wait) ? -1 : 1;
}

static int note_unwaited(Hook *self, PyObject *work, u64 wait) {
  if ((u64)PyDict_Size(self->unwaited) > self->max_unwaited) PyDict_Clear(self->unwaited);
  OWNED reference = PyWeakref_NewRef(work, NULL);
  OWNED id = reference ? PyLong_FromVoidPtr(work) : NULL;
  OWNED word = id ? PyLong_FromUnsignedLongLong(wait) : NULL;
  OWNED entry = word ? PyTuple_Pack(2, reference, word) : NULL;
  return entry ? PyDict_SetItem(self->unwaited, id, entry) : -1;
}

static PyObject *operation(Hook *self, PyObject *const *given, Py_ssize_t count) {
  BEGIN(call);
  u64 wait = 0, *words = words_of(&call);
  int is_recorded = call.thread->in_operation ? 0 : record(self, &call, &wait);
  if (is_recorded <= 0) return is_recorded && fail(self->hooks_switch) ? NULL : run(self->original, &call);
  call.thread->has_recorded = call.thread->in_operation = 1;
  if (wait) store(words + layout.WAIT, wait | self->may_return);
  OWNED result = run(self->original, &call);
  if (!result && wait) break_wait(&call);
  if (wait) store(words + layout.WAIT, 0);
  call.thread->in_operation = 0;
  int is_work = result && result != Py_None && wait && self->returns_work;
  return is_work && note_unwaited(self, result, wait) && fail(self->hooks_switch) ? NULL : Py_XNewRef(result);
}

static PyObject *unless_recorded(Hook *self, PyObject *const *given, Py_ssize_t count) {
  BEGIN(call);
  Thread *thread = call.thread;
  int earlier = thread->has_recorded;
  thread->has_recorded = 0;
  OWNED result = run(self->original, &call);
  if (!result) return NULL;
  int is_due = !thread->has_recorded && !thread->in_operation && !(self->may_decline && result == Py_None);
  thread->has_recorded |= earlier;
  if (!is_due) return Py_NewRef(result);
  OWNED recorder = PyObject_GetAttr(self->hooks_switch, names.recorder); /* a hook beneath may have failed */
  u64 wait;
  if (recorder == call.recorder) thread->has_recorded |= record(self, &call, &wait) > 0;
  return PyErr_Occurred() && fail(self->hooks_switch) ? NULL : Py_NewRef(result);
}

static int wait_of_work(Hook *self, Call *call, u64 *wait) {
  PyObject *work = PyTuple_GetItem(call->args, 0);
  OWNED id = work ? PyLong_FromVoidPtr(work) : NULL;
  OWNED entry = id ? Py_XNewRef(PyDict_GetItemWithError(self->unwaited, id)) : NULL;
  if (!entry) return PyErr_Occurred() ? -1 : 0;
  PyObject *reference = PyDict_DelItem(self->unwaited, id) ? NULL : PyTuple_GetItem(entry, 0);
  OWNED living = reference ? PyObject_CallNoArgs(reference) : NULL;
  return !living ? -1 : living == work ? as_number(PyTuple_GetItem(entry, 1), wait) : 0;
}

static int describe(Hook *self, Call *call, u64 *wait) {
  if (self->unwaited != Py_None) return wait_of_work(self, call, wait);
  OWNED result = act(self, call);
  return as_number(result, wait);
}

static PyObject *waiting(Hook *self, PyObject *const *given, Py_ssize_t count) {
  BEGIN(call);
  u64 wait = 0, *words = words_of(&call);
  if (call.thread->in_operation) return run(self->original, &call);
  if (describe(self, &call, &wait)) return fail(self->hooks_switch) ? NULL : run(self->original, &call);
  int is_waiting = wait && call.thread->foreground;
  if (is_waiting) {
    store(words + layout.WAIT_SINCE, now());
    store(words + layout.WAIT, wait);
  }
  OWNED result = run(self->original, &call);
  if (is_waiting) {
    if (!result) break_wait(&call);
    store(words + layout.WAIT, 0);
  }
  if (!result || self->then == Py_None) return Py_XNewRef(result);
  OWNED noted = PyObject_CallFunctionObjArgs(self->then, call.recorder, call.args, result, NULL);
  return !noted && fail(self->hooks_switch) ? NULL : Py_NewRef(result);
}

static int mark_device(void) {
  OWNED recorder = PyObject_GetAttr(shared.device_switch, names.recorder);
  if (recorder == Py_None) return 0;
  OWNED result = recorder ? PyObject_CallMethodObjArgs(recorder, names.mark_device, NULL) : NULL;
  return result ? 0 : -1;
}

static PyObject *working(Hook *self, PyObject *const *given, Py_ssize_t count) {
  BEGIN(call);
  u64 *words = words_of(&call);
  ((Recorder *)call.recorder)->thread = PyThread_get_thread_ident();
  call.thread->foreground = 1;
  if (self->action == Py_None) store(words + layout.PROGRESS, now());
  else Py_XDECREF(act(self, &call));
  if (PyErr_Occurred() && fail(self->hooks_switch)) return NULL;
  u64 outer = words[layout.BUSY];
  store(words + layout.BUSY, 1);
  OWNED result = run(self->original, &call);
  if (!result && PyErr_ExceptionMatches(PyExc_Exception)) {
    Raised raised = put_aside();
    PyErr_NormalizeException(&raised.type, &raised.error, &raised.traceback);
    if (raised.traceback) PyException_SetTraceback(raised.error, raised.traceback);
    Py_XDECREF(PyObject_CallFunctionObjArgs(self->on_error, raised.error, NULL));
    raise_again(raised);
  }
  store(words + layout.BUSY, outer);
  store(words + layout.PROGRESS, now());
  return result && !mark_device() ? Py_NewRef(result) : NULL;
}

static int record_replays(Hook *self, Call *call, int foreground) {
  PyObject *graph = PyTuple_GetItem(call->args, 0);
  OWNED replays = graph ? PyObject_GetAttr(graph, self->attribute) : NULL;
  if (!replays && PyErr_ExceptionMatches(PyExc_AttributeError)) { /* it was captured where no hook saw it */
    PyErr_Clear();
    return 0;
  }
  Py_ssize_t length = replays ? PyTuple_Size(replays) : -1;
  for (Py_ssize_t i = 0; i < length; i++)
    if (record_replay((Recorder *)call->recorder, PyTuple_GetItem(replays, i), foreground)) return -1;
  return length < 0 ? -1 : 0;
}

static PyObject *replaying(Hook *self, PyObject *const *given, Py_ssize_t count) {
  BEGIN(call);
  OWNED result = run(self->original, &call);
  Thread *thread = call.thread;
  if (!result) return NULL;
  if (!thread->in_operation && record_replays(self, &call, thread->foreground) && fail(self->hooks_switch)) return NULL;
  return thread->foreground && !thread->in_forward_pass && mark_device() ? NULL : Py_NewRef(result);
}

typedef struct {
  PyObject_HEAD
  PyObject *context;
  char plain[0];
} MarkedPass;

static PyObject *counting_passes(Hook *self, PyObject *const *given, Py_ssize_t count) {
  BEGIN(call);
  record_forward_pass((Recorder *)call.recorder, self->draft);
  OWNED context = run(self->original, &call);
  MarkedPass *pass = context ? (MarkedPass *)PyType_GenericAlloc(shared.marked_pass, 0) : NULL;
  if (pass) pass->context = Py_NewRef(context);
  return (PyObject *)pass;
}

static PyObject *enter_pass(MarkedPass *self, PyObject *unused) {
  OWNED entered = PyObject_CallMethodObjArgs(self->context, names.__enter__, NULL);
  OWNED thread = entered ? PyObject_GetAttr(shared.threads, names.current) : NULL;
  return thread && !PyObject_SetAttr(thread, names.in_forward_pass, Py_True) ? Py_NewRef(entered) : NULL;
}

static PyObject *exit_pass(MarkedPass *self, PyObject *const *error, Py_ssize_t count) {
  OWNED thread = takes(count, 3) ? NULL : PyObject_GetAttr(shared.threads, names.current);
  if (!thread || PyObject_SetAttr(thread, names.in_forward_pass, Py_False)) return NULL;
  if (error[0] == Py_None && is_true(thread, names.foreground) > 0) mark_device();
  if (PyErr_Occurred()) return NULL;
  return PyObject_CallMethodObjArgs(self->context, names.__exit__, error[0], error[1], error[2], NULL);
}

static PyMemberDef thread_members[] = {FLAG(Thread, foreground), FLAG(Thread, has_recorded),
                                       FLAG(Thread, in_forward_pass), FLAG(Thread, in_operation), {NULL}};
static PyMethodDef no_methods[] = {{NULL}};
DEFINE_TYPE(Thread, thread_members, no_methods);

static PyMemberDef pass_members[] = {{NULL}};
static PyMethodDef pass_methods[] = {
    METHOD("__enter__", enter_pass, METH_NOARGS), METHOD("__exit__", exit_pass, METH_FASTCALL), {NULL}};
DEFINE_TYPE(MarkedPass, pass_members, pass_methods);

static PyMemberDef hook_members[] = {
    REFERENCE(Hook, original),  REFERENCE(Hook, reference), REFERENCE(Hook, hooks_switch), REFERENCE(Hook, action),
    REFERENCE(Hook, on_error),  REFERENCE(Hook, unwaited),  REFERENCE(Hook, attribute),    REFERENCE(Hook, members),
    REFERENCE(Hook, holder),    REFERENCE(Hook, options),   REFERENCE(Hook, kind),         REFERENCE(Hook, transport),
    REFERENCE(Hook, reduce_op), NUMBER(Hook, may_return),   NUMBER(Hook, max_unwaited),    NUMBER(Hook, position),
    NUMBER(Hook, options_hash), FLAG(Hook, returns_work),   FLAG(Hook, may_decline),       FLAG(Hook, gathers),
    FLAG(Hook, draft),          REFERENCE(Hook, then),      {NULL}};
#define WRAPPER(name) METHOD(#name, name, METH_FASTCALL)
static PyMethodDef hook_methods[] = {WRAPPER(operation), WRAPPER(unless_recorded), WRAPPER(waiting), WRAPPER(working),
                                     WRAPPER(replaying), WRAPPER(counting_passes), {NULL}};
DEFINE_TYPE(Hook, hook_members, hook_methods);
