/* NVML for the real pynvml: cards that look as an H100 does in a hung collective. NVML_STAND_IN=hang hangs it. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, NOT_SUPPORTED = 3, NOT_FOUND = 6, TIMEOUT = 10 };
typedef struct { uint32_t id, scope; int64_t time, latency; uint32_t type, result; uint64_t value; } Field;
typedef struct { void *device; uint64_t type, data; uint32_t gpu_instance, compute_instance; } Event;

int nvmlInitWithFlags(unsigned flags) { return OK; }

int nvmlDeviceGetHandleByUUID(const char *uuid, intptr_t *card) {
  if (strncmp(uuid, "GPU-stand-in-", 13)) return NOT_FOUND;
  *card = 1 + atoi(uuid + 13);
  return OK;
}

int nvmlDeviceGetUtilizationRates(intptr_t card, unsigned *use) {
  while (getenv("NVML_STAND_IN")) sleep(1);
  use[0] = 100, use[1] = 0;
  return OK;
}

int nvmlDeviceGetPowerUsage(intptr_t card, unsigned *milliwatts) { *milliwatts = 119000 + 1000 * card; return OK; }
int nvmlDeviceGetCurrentClocksThrottleReasons(intptr_t card, uint64_t *bits) { *bits = card == 2 ? 0x41 : 1; return OK; }

int nvmlDeviceGetTotalEccErrors(intptr_t card, int type, int counter, uint64_t *count) {
  *count = 2;
  return card == 2 ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetFieldValues(intptr_t card, int count, Field *fields) {
  for (int i = 0; i < count; i++) fields[i].result = card == 2 ? OK : NOT_SUPPORTED, fields[i].value = 1;
  return OK;
}

int nvmlEventSetCreate(int **pending) { *pending = calloc(1, sizeof(int)); return OK; }
int nvmlDeviceRegisterEvents(intptr_t card, uint64_t types, int *pending) { *pending = card == 2; return OK; }

int nvmlEventSetWait_v2(int *pending, Event *event, unsigned milliseconds) {
  event->data = 74;
  return *pending ? *pending = 0, OK : TIMEOUT;
}
