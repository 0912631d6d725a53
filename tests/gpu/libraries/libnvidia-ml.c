/* NVML for the real pynvml. NVML_STAND_IN=hang hangs it.
 *
 * The file $NVML_STAND_IN_FOLDER/gpuN says what card N does: `idle`, `works`, `lost` (it has fallen off the bus),
 * `unknown` (every query fails) or `spins`. Without the file it spins, and so looks as an H100 does in a hung collective.
 * Card 0 has no NVLink. Card 1 counts its links' errors as Hopper does, card 2 as Blackwell and card 3 as Ampere.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, NOT_SUPPORTED = 3, NOT_FOUND = 6, TIMEOUT = 10, GPU_IS_LOST = 15, UNKNOWN = 999 };
enum { PLAIN = 1, HOPPER, BLACKWELL, AMPERE };
enum { REPLAY_TOTAL = 52, LINK_COUNT = 91, DL_REPLAY = 161, RCV_ERRORS = 208, LINKS = 4 };
typedef struct { uint32_t id, scope; int64_t time, latency; uint32_t type, result; uint64_t value; } Field;
typedef struct { void *device; uint64_t type, data; uint32_t gpu_instance, compute_instance; } Event;
typedef struct { intptr_t card; int has_link_error, has_told_of_loss; } Events;

static int does(intptr_t card, const char *what) {
  char path[4096], found[16] = "spins";
  snprintf(path, sizeof path, "%s/gpu%d", getenv("NVML_STAND_IN_FOLDER") ?: "", (int)card - 1);
  FILE *file = fopen(path, "r");
  if (file) {
    fscanf(file, "%15s", found);
    fclose(file);
  }
  return !strcmp(found, what);
}

static int answer(intptr_t card) { return does(card, "lost") ? GPU_IS_LOST : does(card, "unknown") ? UNKNOWN : OK; }

int nvmlInitWithFlags(unsigned flags) { return OK; }

int nvmlDeviceGetHandleByUUID(const char *uuid, intptr_t *card) {
  if (strncmp(uuid, "GPU-stand-in-", 13)) return NOT_FOUND;
  *card = 1 + atoi(uuid + 13);
  return answer(*card);
}

int nvmlDeviceGetUtilizationRates(intptr_t card, unsigned *use) {
  while (getenv("NVML_STAND_IN")) sleep(1);
  use[0] = does(card, "idle") ? 0 : 100, use[1] = does(card, "works") ? 35 : 0;
  return answer(card);
}

int nvmlDeviceGetPowerUsage(intptr_t card, unsigned *milliwatts) {
  *milliwatts = 119000 + 1000 * card;
  return answer(card);
}

int nvmlDeviceGetCurrentClocksEventReasons(intptr_t card, uint64_t *bits) {
  *bits = card == HOPPER ? 0x41 : 1;
  return answer(card);
}

int nvmlDeviceGetTotalEccErrors(intptr_t card, int type, int counter, uint64_t *count) {
  *count = 2;
  return card == HOPPER ? answer(card) : NOT_SUPPORTED;
}

/* Each link has had one error. Hopper answers for the old totals with zero, and Ampere counts in both ways. */
int nvmlDeviceGetFieldValues(intptr_t card, int count, Field *fields) {
  for (Field *field = fields; field < fields + count; field++) {
    int is_total = field->id < LINK_COUNT, is_blackwells = field->id > 200;
    int has_it = field->id == LINK_COUNT || (is_blackwells == (card == BLACKWELL) && field->scope < LINKS);
    field->result = card != PLAIN && has_it ? OK : NOT_SUPPORTED;
    field->value = field->id == DL_REPLAY || field->id == RCV_ERRORS;
    if (field->id == LINK_COUNT || (is_total && card == AMPERE && field->id == REPLAY_TOTAL)) field->value = LINKS;
  }
  return answer(card);
}

int nvmlEventSetCreate(Events **events) { *events = calloc(1, sizeof(Events)); return OK; }

int nvmlDeviceRegisterEvents(intptr_t card, uint64_t types, Events *events) {
  events->card = card, events->has_link_error = card == HOPPER;
  return OK;
}

int nvmlEventSetWait_v2(Events *events, Event *event, unsigned milliseconds) {
  if (events->has_link_error) return events->has_link_error = 0, event->data = 74, OK;
  if (!does(events->card, "lost")) return TIMEOUT;
  return events->has_told_of_loss++ ? GPU_IS_LOST : (event->data = 79, OK);
}
