/* Twins of recorder.py, lanes.py and device.py: all that writes to the journal. */
#include "hot_path.h"

enum { REAL_STEP = 1, SERVING = 3, OPERATION_WORDS = 10, STEP_WORDS = 11 };
enum { SERIAL, KIND, TOKENS, REQUESTS, RECEIVED, OPENED, TARGET_PASSES, DRAFT_PASSES, EMPTY_STEPS, UNDRAFTED };

/* (digest * factor + term) mod (2**61 - 1) */
static u64 advance(u64 digest, u64 factor, unsigned __int128 term) {
  const u64 modulus = (1ULL << 61) - 1;
  unsigned __int128 value = (unsigned __int128)digest * factor + term;
  while (value > modulus) value = (value & modulus) + (value >> 61);
  return value == modulus ? 0 : value;
}

static int refuse(const char *reason) {
  PyErr_SetString(PyExc_ValueError, reason);
  return -1;
}

static int check(Recorder *self) { return is_attached((PyObject *)self) ? 0 : refuse("the recorder has no journal"); }

/* Python can set a group's fields to anything, and a write outside the journal would corrupt vLLM. */
static int check_lane(u64 word) { return word <= layout.WORDS_SIZE / 8 - 4 ? 0 : refuse("no such lane"); }

static int check_ring(Group *group) {
  u64 room = group->ring < layout.SIZE && group->ring % 8 == 0 ? (layout.SIZE - group->ring) / 8 / OPERATION_WORDS : 0;
  return group->capacity && group->capacity <= room ? check_lane(group->word) : refuse("no such ring");
}

static void write_record(u64 *slot, const u64 *record, int words, u64 salt) {
  for (int i = 0; i < words - 1; i++) {
    slot[i] = record[i];
    salt ^= record[i];
  }
  slot[words - 1] = salt;
}

static int append(Recorder *self, Group *group, u64 length, u64 flags, u64 size, u64 *wait) {
  if (check_ring(group)) return -1;
  if (group->step != self->step) {
    group->step = self->step;
    if (group->lockstep && self->marks_openings) {
      group->openings = advance(group->openings, layout.DIGEST_FACTOR, group->count + 1);
      flags |= layout.OPENS_STEP;
    }
  }
  u64 *words = self->words, number = group->count += length, records = ++group->records, time = now();
  store(words + layout.PROGRESS, time);
  store(words + layout.WAIT_SINCE, time);
  u64 record[] = {number, group->digest, group->openings, flags | self->draft_flags, size,
                  time,   self->step,    self->round,     self->sent};
  u64 *slot = words + group->ring / 8 + records % group->capacity * OPERATION_WORDS;
  write_record(slot, record, OPERATION_WORDS, group->salt);
  store(words + group->word + layout.LANE_RECORDS, records);
  store(words + group->word + layout.LANE_COUNT, number);
  *wait = group->wait + number;
  return 0;
}

/* Whether the frame at that depth runs that instruction of that code. */
static int is_at(PyObject *depth, PyObject *code, long index) {
  OWNED frame = PyObject_CallFunctionObjArgs(shared.getframe, depth, NULL);
  if (!frame) {
    if (!PyErr_ExceptionMatches(PyExc_ValueError)) return -1;
    PyErr_Clear(); /* the stack is shallower */
    return 0;
  }
  OWNED running = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
  if (running != code) return 0;
  OWNED instruction = PyObject_GetAttr(frame, names.f_lasti);
  return instruction ? PyLong_AsLong(instruction) == index : -1;
}

static int is_here(PyObject *candidate, PyObject *form) {
  if (!PyObject_TypeCheck(candidate, shared.place)) return 0;
  Place *place = (Place *)candidate;
  int fits = PyObject_RichCompareBool(form, place->form, Py_EQ);
  if (fits > 0) fits = is_at(place->caller_depth, place->caller_code, place->caller_index);
  return fits > 0 ? is_at(place->depth, place->code, place->index) : fits;
}

static PyObject *find_place(Recorder *self, Group *group, PyObject *form) {
  OWNED latest = Py_NewRef(group->latest);
  Place *last = PyObject_TypeCheck(latest, shared.place) ? (Place *)latest : NULL;
  for (int turn = 0; last && turn < 2; turn++) {
    OWNED candidate = Py_NewRef(turn ? last->alternative : last->following);
    int fits = is_here(candidate, form);
    if (fits) return fits > 0 ? Py_NewRef(candidate) : NULL;
  }
  OWNED found = PyObject_CallMethodObjArgs((PyObject *)self, names._locate, form, NULL);
  if (!found || (!PyObject_TypeCheck(found, shared.place) && refuse("that is no place"))) return NULL;
  if (last) {
    replace(&last->alternative, last->following);
    replace(&last->following, found);
  }
  return Py_NewRef(found);
}

int record_operation(Recorder *self, PyObject *owner, PyObject *form, u64 size, u64 *wait) {
  Group *group = (Group *)owner;
  OWNED found = find_place(self, group, form);
  if (!found) return -1;
  replace(&group->latest, found);
  Place *place = (Place *)found;
  if (self->captured != Py_None) {
    OWNED number = PyLong_FromUnsignedLongLong(size);
    OWNED is_captured =
        number ? PyObject_CallMethodObjArgs((PyObject *)self, names._capture, owner, found, number, NULL) : NULL;
    *wait = 0;
    if (is_captured != Py_False) return is_captured ? 0 : -1;
  }
  group->digest = advance(group->digest, layout.DIGEST_FACTOR, (unsigned __int128)place->signature + size);
  return append(self, group, 1, place->call, size, wait);
}

static PyObject *operation(Recorder *self, PyObject *args, PyObject *kwargs) {
  static char *keywords[] = {"group", "form", "size", NULL};
  PyObject *group, *form, *size;
  u64 elements, wait;
  if (check(self) || !PyArg_ParseTupleAndKeywords(args, kwargs, "OOO", keywords, &group, &form, &size)) return NULL;
  if (!PyObject_TypeCheck(group, shared.group))
    return PyObject_CallMethodObjArgs((PyObject *)self, names._reference_operation, group, form, size, NULL);
  if (as_number(size, &elements) || record_operation(self, group, form, elements, &wait)) return NULL;
  return PyLong_FromUnsignedLongLong(wait);
}

static int read_number(PyObject *owner, PyObject *name, u64 *number) {
  OWNED value = PyObject_GetAttr(owner, name);
  return as_number(value, number);
}

int record_replay(Recorder *self, PyObject *replay, int foreground) {
  OWNED owner = PyObject_GetAttr(replay, names.group);
  OWNED last = owner ? PyObject_GetAttr(replay, names.last) : NULL;
  if (!last) return -1;
  if (!foreground || last != Py_None || !PyObject_TypeCheck(owner, shared.group)) {
    PyObject *where = foreground ? Py_True : Py_False;
    OWNED result = PyObject_CallMethodObjArgs((PyObject *)self, names._reference_replay, replay, where, NULL);
    return result ? 0 : -1;
  }
  u64 factor, term, length, graph, wait;
  if (read_number(replay, names.factor, &factor) || read_number(replay, names.term, &term) ||
      read_number(replay, names.length, &length) || read_number(replay, names.graph, &graph))
    return -1;
  Group *group = (Group *)owner;
  group->digest = advance(group->digest, factor, term);
  return append(self, group, length, graph | layout.REPLAY, length, &wait);
}

static void write_step(Recorder *self) {
  u64 *slot = self->words + layout.STEPS_OFFSET / 8 + self->step % layout.STEP_CAPACITY * STEP_WORDS;
  write_record(slot, self->step_words, STEP_WORDS, layout.CHECK_SALT);
}

static PyObject *open_step(Recorder *self, PyObject *args, PyObject *kwargs) {
  static char *keywords[] = {"kind", "tokens", "requests", NULL};
  PyObject *given[3];
  u64 kind, tokens, requests;
  if (check(self) || !PyArg_ParseTupleAndKeywords(args, kwargs, "OOO", keywords, given, given + 1, given + 2) ||
      as_number(given[0], &kind) || as_number(given[1], &tokens) || as_number(given[2], &requests))
    return NULL;
  u64 *words = self->words, *step = self->step_words, time = now();
  if (kind != REAL_STEP && step[KIND] == REAL_STEP && !step[EMPTY_STEPS]) store(words + layout.LEFT_REAL_STEP, time);
  self->draft_flags = 0;
  store(words + layout.PROGRESS, time);
  u64 opened[STEP_WORDS - 1] = {++self->step, kind, tokens, requests, self->received, time};
  memcpy(step, opened, sizeof opened);
  write_step(self);
  store(words + layout.STEP_SERIAL, self->step);
  u64 *counter = words + (kind == REAL_STEP ? layout.REAL_STEPS : layout.DUMMY_STEPS);
  store(counter, *counter + 1);
  return Py_NewRef(Py_None);
}

void record_forward_pass(Recorder *self, int draft) {
  if (!self->step) return;
  self->step_words[draft ? DRAFT_PASSES : TARGET_PASSES]++;
  self->draft_flags = draft ? self->step_words[DRAFT_PASSES] << layout.DRAFT_PASS_SHIFT : 0;
  write_step(self);
}

static PyObject *touch(Recorder *self, PyObject *unused) {
  if (check(self)) return NULL;
  store(self->words + layout.PROGRESS, now());
  return Py_NewRef(Py_None);
}

static PyObject *end_task(Recorder *self, PyObject *unused) {
  if (check(self)) return NULL;
  if (self->words[layout.TASK_SINCE]) {
    store(self->words + layout.PROGRESS, now());
    store(self->words + layout.TASK_SINCE, 0);
  }
  return Py_NewRef(Py_None);
}

/* Takes the addresses of the journal and of the open step, and what keeps both from being freed. */
static PyObject *attach(Recorder *self, PyObject *const *args, Py_ssize_t count) {
  u64 words, step_words;
  if (takes(count, 3) || as_number(args[0], &words) || as_number(args[1], &step_words)) return NULL;
  self->words = (u64 *)words;
  self->step_words = (u64 *)step_words;
  replace(&self->buffers, args[2]);
  return Py_NewRef(Py_None);
}

static PyMemberDef recorder_members[] = {
    REFERENCE(Recorder, captured), NUMBER(Recorder, step),   NUMBER(Recorder, round),        NUMBER(Recorder, sent),
    NUMBER(Recorder, received),    NUMBER(Recorder, thread), FLAG(Recorder, marks_openings),
    {"_draft_flags", T_ULONGLONG, offsetof(Recorder, draft_flags), 0, NULL},                 {NULL}};
static PyMethodDef recorder_methods[] = {
    METHOD("operation", operation, METH_VARARGS | METH_KEYWORDS),
    METHOD("open_step", open_step, METH_VARARGS | METH_KEYWORDS),
    METHOD("touch", touch, METH_NOARGS),
    METHOD("end_task", end_task, METH_NOARGS),
    METHOD("_attach", attach, METH_FASTCALL),
    {NULL}};
DEFINE_TYPE(Recorder, recorder_members, recorder_methods);

static PyMethodDef no_methods[] = {{NULL}};

static PyMemberDef group_members[] = {
    REFERENCE(Group, latest), NUMBER(Group, ring),   NUMBER(Group, capacity), NUMBER(Group, salt),
    NUMBER(Group, word),      NUMBER(Group, wait),   NUMBER(Group, size),     NUMBER(Group, count),
    NUMBER(Group, records),   NUMBER(Group, digest), NUMBER(Group, openings), NUMBER(Group, step),
    FLAG(Group, lockstep),    {NULL}};
DEFINE_TYPE(Group, group_members, no_methods);

static PyMemberDef place_members[] = {
    REFERENCE(Place, form),         REFERENCE(Place, code),      REFERENCE(Place, caller_code), REFERENCE(Place, depth),
    REFERENCE(Place, caller_depth), REFERENCE(Place, following), REFERENCE(Place, alternative), NUMBER(Place, call),
    NUMBER(Place, signature),       {"index", T_LONG, offsetof(Place, index), 0, NULL},
    {"caller_index", T_LONG, offsetof(Place, caller_index), 0, NULL},                           {NULL}};
DEFINE_TYPE(Place, place_members, no_methods);

typedef struct {
  PyObject_HEAD
  PyObject *_recorder;
  char plain[0];
  u64 _word, promised, passed;
} Channel;

static u64 *lane_of(Channel *self) {
  if (check((Recorder *)self->_recorder) || check_lane(self->_word)) return NULL;
  return ((Recorder *)self->_recorder)->words + self->_word;
}

/* These two need no lock, since nothing in them lets go of the GIL. */
static PyObject *promise(Channel *self, PyObject *unused) {
  u64 *lane = lane_of(self);
  if (!lane) return NULL;
  self->promised++;
  store(lane + layout.LANE_COUNT, self->promised > self->passed ? self->promised : self->passed);
  return Py_NewRef(Py_None);
}

static PyObject *pass_one(Channel *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
  u64 *lane = takes(count + (keywords ? PyTuple_Size(keywords) : 0), 1) ? NULL : lane_of(self);
  if (!lane) return NULL;
  if (++self->passed > self->promised) {
    store(lane + layout.LANE_COUNT, self->passed);
    if (args[0] != Py_True) store(lane + layout.LANE_BACKGROUND, lane[layout.LANE_BACKGROUND] + 1);
  }
  store(lane + layout.LANE_RECORDS, self->passed);
  return PyLong_FromUnsignedLongLong(self->passed);
}

static PyMemberDef channel_members[] = {
    REFERENCE(Channel, _recorder), NUMBER(Channel, _word), NUMBER(Channel, promised), NUMBER(Channel, passed), {NULL}};
static PyMethodDef channel_methods[] = {
    METHOD("promise", promise, METH_NOARGS), METHOD("pass_one", pass_one, METH_FASTCALL | METH_KEYWORDS), {NULL}};
DEFINE_TYPE(Channel, channel_members, channel_methods);

typedef struct {
  PyObject_HEAD
  PyObject *recorder, *is_capturing, *current_stream, *device, *refusal;
  char plain[0];
  u64 write, target, stream;
} Marks;

static int queue_mark(Marks *self) {
  OWNED recorder = Py_NewRef(self->recorder);
  if (check((Recorder *)recorder)) return -1;
  u64 *words = ((Recorder *)recorder)->words, stream;
  if (words[layout.PHASE] != SERVING) return 0;
  OWNED is_capturing = PyObject_CallNoArgs(self->is_capturing);
  if (is_capturing != Py_False) return is_capturing ? 0 : -1;
  OWNED current = PyObject_CallFunctionObjArgs(self->current_stream, self->device, NULL);
  if (as_number(current, &stream)) return -1;
  u64 issued = words[layout.MARKS_ISSUED];
  if (stream != self->stream && __atomic_load_n(words + layout.MARKS_FINISHED, __ATOMIC_ACQUIRE) != issued) return 0;
  self->stream = stream;
  int (*write)(void *, u64, u64, unsigned) = (int (*)(void *, u64, u64, unsigned))self->write, code;
  if (!write) return refuse("there is no driver");
  Py_BEGIN_ALLOW_THREADS /* the driver blocks while its queue of launches is full */
  code = write((void *)stream, self->target, issued + 1, 0);
  Py_END_ALLOW_THREADS
  if (code) {
    PyErr_Format(self->refusal, "CUDA refused a GPU progress mark with code %d", code);
    return -1;
  }
  store(words + layout.MARKS_ISSUED, issued + 1);
  return 0;
}

static PyObject *queue(Marks *self, PyObject *unused) {
  return queue_mark(self) && fail(shared.device_switch) ? NULL : Py_NewRef(Py_None);
}

static PyMemberDef marks_members[] = {
    REFERENCE(Marks, recorder), REFERENCE(Marks, is_capturing), REFERENCE(Marks, current_stream), REFERENCE(Marks, device),
    REFERENCE(Marks, refusal),  NUMBER(Marks, write),           NUMBER(Marks, target),            {NULL}};
static PyMethodDef marks_methods[] = {METHOD("queue", queue, METH_NOARGS), {NULL}};
DEFINE_TYPE(Marks, marks_members, marks_methods);
