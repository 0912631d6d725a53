/* The three driver calls behind device marks, with the refusals that the real driver was seen to make. */
#include <linux/magic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/vfs.h>

static int refuses;
static void (*queue_write)(uint64_t address, uint64_t value);

void stand_in_on_write(void (*callback)(uint64_t, uint64_t)) { queue_write = callback; }

void stand_in_refuse_marks(int on) { refuses = on; }

int cuMemHostRegister_v2(void *address, size_t size, unsigned flags) {
  struct statfs folder;
  statfs(getenv("STALLSCOPE_DIR"), &folder);
  return folder.f_type != TMPFS_MAGIC || (uintptr_t)address % 4096 || !size || flags != 3;
}

int cuMemHostGetDevicePointer_v2(uint64_t *mapped, void *address, unsigned flags) {
  *mapped = (uint64_t)address;
  return flags != 0;
}

int cuStreamWriteValue64_v2(void *stream, uint64_t address, uint64_t value, unsigned flags) {
  if (refuses || flags || address % 8 || stream != (void *)0x7f0000000001) return 1;
  if (queue_write) queue_write(address, value);
  else *(uint64_t *)address = value;
  return 0;
}
