/* The probe's hot path on CPython's stable ABI. Each function has a Python twin of the same name, which is the
 * reference: change both together, and raise INTERFACE when the Python side would no longer fit an older build.
 *
 * Everything here runs under the GIL. Python fills in the objects' fields, so they have no constructors. */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <stdint.h>
#include <structmember.h>

#define INTERFACE 1

typedef unsigned long long u64;

/* Read from journal/layout.py when the module is set up. */
#define LAYOUT_NAMES(X) \
  X(SIZE) X(WORDS_SIZE) X(PHASE) X(WAIT) X(WAIT_SINCE) X(PROGRESS) X(BUSY) X(STEP_SERIAL) X(REAL_STEPS) \
  X(DUMMY_STEPS) X(LEFT_REAL_STEP) X(TASK_SINCE) X(MARKS_ISSUED) X(MARKS_FINISHED) X(LANE_COUNT) X(LANE_RECORDS) \
  X(LANE_BACKGROUND) X(STEPS_OFFSET) X(STEP_CAPACITY) X(CHECK_SALT) X(OPENS_STEP) X(REPLAY) X(DRAFT_PASS_SHIFT) \
  X(DIGEST_FACTOR)
#define X(name) u64 name;
extern struct Layout { LAYOUT_NAMES(X) } layout;
#undef X

/* Interned, so that a lookup neither hashes nor compares text. */
#define ATTRIBUTE_NAMES(X) \
  X(__enter__) X(__exit__) X(_capture) X(_locate) X(_reference_operation) X(_reference_replay) X(break_wait) \
  X(current) X(disabled) X(dtype) X(f_lasti) X(factor) X(fail) X(foreground) X(graph) X(group) X(in_forward_pass) \
  X(last) X(length) X(mark_device) X(numel) X(recorder) X(reduceOp) X(term)
#define X(name) PyObject *name;
extern struct Names { ATTRIBUTE_NAMES(X) } names;
#undef X

extern struct Shared {
  PyObject *getframe, *threads, *device_switch, *no_root;
  PyTypeObject *recorder, *group, *place, *thread, *marked_pass;
} shared;

/* In each struct the references come first, ahead of `plain`, so that one set of functions can manage them. */
typedef struct {
  PyObject_HEAD
  PyObject *captured, *buffers;
  char plain[0];
  u64 *words, *step_words;
  u64 step, round, sent, received, draft_flags, thread;
  char marks_openings;
} Recorder;

typedef struct {
  PyObject_HEAD
  PyObject *latest;
  char plain[0];
  u64 ring, capacity, salt, word, wait, size, count, records, digest, openings, step;
  char lockstep;
} Group;

typedef struct {
  PyObject_HEAD
  PyObject *form, *code, *caller_code, *depth, *caller_depth, *following, *alternative;
  char plain[0];
  long index, caller_index;
  u64 call, signature;
} Place;

#define REFERENCE(type, name) {#name, T_OBJECT_EX, offsetof(type, name), 0, NULL}
#define NUMBER(type, name) {#name, T_ULONGLONG, offsetof(type, name), 0, NULL}
#define FLAG(type, name) {#name, T_BOOL, offsetof(type, name), 0, NULL}
#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}

PyObject *new_object(PyTypeObject *type, size_t plain);
int visit_references(PyObject *self, size_t plain, visitproc visit, void *arg);
int clear_references(PyObject *self, size_t plain);
void free_object(PyObject *self, size_t plain);

/* Defines `<type>_spec`, for a type whose references start as None and take part in garbage collection. */
#define DEFINE_TYPE(type, members, methods)                                                                    \
  static PyObject *type##_new(PyTypeObject *t, PyObject *a, PyObject *k) {                                     \
    return new_object(t, offsetof(type, plain));                                                               \
  }                                                                                                            \
  static int type##_visit(PyObject *o, visitproc v, void *a) {                                                 \
    return visit_references(o, offsetof(type, plain), v, a);                                                   \
  }                                                                                                            \
  static int type##_clear(PyObject *o) { return clear_references(o, offsetof(type, plain)); }                  \
  static void type##_free(PyObject *o) { free_object(o, offsetof(type, plain)); }                              \
  static PyType_Slot type##_slots[] = {                                                                        \
      {Py_tp_new, type##_new},      {Py_tp_traverse, type##_visit}, {Py_tp_clear, type##_clear},               \
      {Py_tp_dealloc, type##_free}, {Py_tp_members, members},       {Py_tp_methods, methods},   {0, NULL}};    \
  PyType_Spec type##_spec = {"hot_path." #type, sizeof(type), 0,                                               \
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, type##_slots}

extern PyType_Spec Recorder_spec, Group_spec, Place_spec, Channel_spec, Marks_spec, Hook_spec, Thread_spec,
    MarkedPass_spec;

/* A reference that is given up when its variable goes out of scope. */
static inline void release(PyObject **reference) { Py_XDECREF(*reference); }
#define OWNED __attribute__((cleanup(release))) PyObject *

static inline void replace(PyObject **field, PyObject *value) {
  OWNED old = *field;
  *field = Py_NewRef(value);
}

/* Another process reads the words as they are written, and must never see a later one before an earlier. */
static inline void store(u64 *word, u64 value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }

/* Those that return an int give -1 with an exception set. */
u64 now(void);
int as_number(PyObject *value, u64 *number);
int is_true(PyObject *owner, PyObject *name);
int takes(Py_ssize_t given, Py_ssize_t wanted);
int fail(PyObject *hooks_switch);
int is_attached(PyObject *recorder);

int record_operation(Recorder *self, PyObject *group, PyObject *form, u64 size, u64 *wait);
int record_replay(Recorder *self, PyObject *replay, int foreground);
void record_forward_pass(Recorder *self, int draft);
