/* An NCCL that moves no data. It tells the stand-in device of each kernel that the real one would launch. */
#include <stddef.h>

static void (*launch)(long comm, const char *name, size_t count, int dtype, int op, int root);

void stand_in_on_kernel(typeof(launch) callback) { launch = callback; }

int ncclAllReduce(void *in, void *out, size_t count, int dtype, int op, long comm) {
  launch(comm, "all_reduce", count, dtype, op, -1);
  return 0;
}

int ncclReduceScatter(void *in, void *out, size_t count, int dtype, int op, long comm) {
  launch(comm, "reduce_scatter", count, dtype, op, -1);
  return 0;
}

int ncclAllGather(void *in, void *out, size_t count, int dtype, long comm) {
  launch(comm, "all_gather", count, dtype, -1, -1);
  return 0;
}

int ncclReduce(void *in, void *out, size_t count, int dtype, int op, int root, long comm) {
  launch(comm, "reduce", count, dtype, op, root);
  return 0;
}

int ncclBroadcast(void *in, void *out, size_t count, int dtype, int root, long comm) {
  launch(comm, "broadcast", count, dtype, -1, root);
  return 0;
}

/* Both ranks make their communicators in one order, so the numbers agree. */
int ncclCommInitRank(long *comm) {
  static long made;
  *comm = ++made;
  return 0;
}

int ncclGetVersion(int *version) {
  *version = 22809;
  return 0;
}

const char *ncclGetErrorString(void) { return "the stand-in NCCL lacks this call"; }

#define SUCCEEDS(name) int name(void) { return 0; }
SUCCEEDS(ncclGetUniqueId) SUCCEEDS(ncclGroupStart) SUCCEEDS(ncclGroupEnd) SUCCEEDS(ncclCommDestroy) SUCCEEDS(ncclCommAbort)

#define REFUSES(name) int name(void) { return 5; }
REFUSES(ncclSend) REFUSES(ncclRecv) REFUSES(ncclCommSuspend) REFUSES(ncclCommResume)
REFUSES(ncclCommWindowRegister) REFUSES(ncclCommWindowDeregister)
