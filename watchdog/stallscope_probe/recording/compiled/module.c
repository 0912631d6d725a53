/* The module, and what its types share. */
#include "hot_path.h"

#include <time.h>

struct Layout layout;
struct Names names;
struct Shared shared;

#define EACH_REFERENCE(each, self, plain) \
  for (PyObject **each = (PyObject **)(self + 1); (char *)each < (char *)self + plain; each++)

PyObject *new_object(PyTypeObject *type, size_t plain) {
  PyObject *self = PyType_GenericAlloc(type, 0);
  if (self) EACH_REFERENCE(each, self, plain) *each = Py_NewRef(Py_None);
  return self;
}

int visit_references(PyObject *self, size_t plain, visitproc visit, void *arg) {
  Py_VISIT((PyObject *)Py_TYPE(self));
  EACH_REFERENCE(each, self, plain) Py_VISIT(*each);
  return 0;
}

/* To None, so that no field is ever NULL while the object can be reached. */
int clear_references(PyObject *self, size_t plain) {
  EACH_REFERENCE(each, self, plain) {
    OWNED old = *each;
    *each = Py_NewRef(Py_None);
  }
  return 0;
}

void free_object(PyObject *self, size_t plain) {
  OWNED type = (PyObject *)Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  EACH_REFERENCE(each, self, plain) Py_CLEAR(*each);
  PyObject_GC_Del(self);
}

u64 now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ULL + time.tv_nsec;
}

int as_number(PyObject *value, u64 *number) {
  OWNED integer = value ? PyNumber_Index(value) : NULL;
  if (!integer) return -1;
  *number = PyLong_AsUnsignedLongLong(integer);
  return *number == (u64)-1 && PyErr_Occurred() ? -1 : 0;
}

int is_true(PyObject *owner, PyObject *name) {
  OWNED value = PyObject_GetAttr(owner, name);
  return value ? PyObject_IsTrue(value) : -1;
}

int takes(Py_ssize_t given, Py_ssize_t wanted) {
  if (given == wanted) return 0;
  PyErr_Format(PyExc_TypeError, "it takes %zd positional arguments, not %zd", wanted, given);
  return -1;
}

/* `except Exception as error: hooks_switch.fail(error)`. Anything else, such as SystemExit, stays raised. */
int fail(PyObject *hooks_switch) {
  if (!PyErr_ExceptionMatches(PyExc_Exception)) return -1;
  OWNED type = NULL;
  OWNED error = NULL;
  OWNED traceback = NULL;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  if (traceback) PyException_SetTraceback(error, traceback);
  OWNED result = PyObject_CallMethodObjArgs(hooks_switch, names.fail, error, NULL);
  return result ? 0 : -1;
}

int is_attached(PyObject *recorder) {
  return PyObject_TypeCheck(recorder, shared.recorder) && ((Recorder *)recorder)->buffers != Py_None;
}

static int read_constant(PyObject *source, const char *name, u64 *number) {
  OWNED value = PyObject_GetAttrString(source, name);
  return as_number(value, number);
}

static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
  PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec); /* never released, as the module is never unloaded */
  return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

/* The types exist only once this has run, so none can be used before it. */
static PyObject *set_up(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  if (takes(count, 4)) return NULL;
  if (shared.recorder) return PyErr_Format(PyExc_RuntimeError, "it has been set up already");
#define X(name) \
  if (read_constant(args[0], #name, &layout.name)) return NULL;
  LAYOUT_NAMES(X)
#undef X
#define X(name) \
  if (!(names.name = PyUnicode_InternFromString(#name))) return NULL;
  ATTRIBUTE_NAMES(X)
#undef X
  shared.getframe = Py_NewRef(args[1]);
  shared.threads = Py_NewRef(args[2]);
  shared.device_switch = Py_NewRef(args[3]);
  int is_done = (shared.no_root = PyLong_FromLong(-1)) && (shared.group = add_type(module, &Group_spec)) &&
                (shared.place = add_type(module, &Place_spec)) && (shared.recorder = add_type(module, &Recorder_spec)) &&
                (shared.marked_pass = add_type(module, &MarkedPass_spec)) && add_type(module, &Channel_spec) &&
                (shared.thread = add_type(module, &Thread_spec)) &&
                add_type(module, &Marks_spec) && add_type(module, &Hook_spec);
  return is_done ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef functions[] = {METHOD("set_up", set_up, METH_FASTCALL), {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "hot_path", NULL, -1, functions};

__attribute__((visibility("default"))) PyObject *PyInit_hot_path(void) {
  PyObject *module = PyModule_Create(&definition);
  if (module && PyModule_AddIntConstant(module, "INTERFACE", INTERFACE)) Py_CLEAR(module);
  return module;
}
