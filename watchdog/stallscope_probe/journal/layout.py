"""The journal's binary layout, shared by the writer and the reader. docs/contributing/stored-formats.md describes it.

A newer sidecar reads an older probe's journals: change an offset or a meaning only under a new VERSION.
"""

import enum
import struct
from typing import Final

MAGIC: Final = b"stallscp"
VERSION: Final = 1
# A journal takes this format when it first reuses a lane or rewrites its facts, which older sidecars would misread.
REUSING_VERSION: Final = 2
SUFFIX: Final = ".journal"
STOP_SUFFIX: Final = ".stop"
KILL_SUFFIX: Final = ".kill"
MESSAGES_SUFFIX: Final = ".messages"
SETTINGS_SUFFIX: Final = ".settings"
STEP_SUFFIX: Final = ".step"
ORDERS_SUFFIX: Final = ".orders"
SUFFIXES: Final = (SUFFIX, STOP_SUFFIX, KILL_SUFFIX, STEP_SUFFIX, MESSAGES_SUFFIX, SETTINGS_SUFFIX, ORDERS_SUFFIX)
DEFAULT_FOLDER: Final = "/dev/shm/stallscope"

# Also the group's id where torch does not give out its store. A deployment has only one such group.
ENGINE_GROUP: Final = "dp_engines"

# Groups whose members run the same steps. Pipeline stages do not: they post a step's receive in a later step.
LOCKSTEP_GROUPS: Final = frozenset({"tp", "dp", "ep", "dcp", "pcp", "etp"})

# An operation over any other transport is launched on a GPU's stream, and so can be captured in a graph.
HOST_TRANSPORTS: Final = frozenset({"cpu", "c10d", "queue", "shm", "cpu-pairs"})
C10D_DEVICE: Final = "device"

HEADER: Final = struct.Struct("<8sQ")

# Live words: unsigned 64-bit counters, by index from the start of the file. Times are CLOCK_MONOTONIC nanoseconds.
FORMAT: Final = 1
PHASE: Final = 2
BLIND: Final = 3
HEARTBEAT: Final = 4
FACT_BYTES: Final = 5
WAIT: Final = 6
WAIT_SINCE: Final = 7
BROKEN_WAIT: Final = 8
BROKEN_WAIT_SINCE: Final = 9
PROGRESS: Final = 10
BUSY: Final = 11
STEP_SERIAL: Final = 12
REAL_STEPS: Final = 13
DUMMY_STEPS: Final = 14
EMPTY_STEPS: Final = 15
SCHEDULES: Final = 16
STARVED_SINCE: Final = 17
REQUESTS: Final = 18
REMOTE_KV_REQUESTS: Final = 19
OLDEST_REQUEST_MS: Final = 20
MARKS_ISSUED: Final = 21
MARKS_FINISHED: Final = 22
NOTE_SERIAL: Final = 23
LEFT_REAL_STEP: Final = 24  # when an empty or a dummy step last followed a real one
WALL_OFFSET: Final = 25  # the wall clock less the monotonic one, at the last heartbeat
FACT_EDITION: Final = 26  # odd while the facts are being rewritten
RPC: Final = 27  # on a worker: the id of the last RPC that it read
STALLED_REQUESTS: Final = 28  # how many the note `requests` lists; only probes before 0.3.0 wrote it
NOTHING_TO_RUN_AT: Final = 29  # when the scheduler last ran with none but requests that it is known to leave aside
THRASHING_SINCE: Final = 30
TASK_SINCE: Final = 31  # on a worker: when the RPC began that it runs, if that is no part of a step

# One word for each HandOver: 0 if it is not watched, HAND_OVER_MOVES, or the time since which it has been held.
FIRST_HAND_OVER: Final = 32
HAND_OVER_MOVES: Final = 1

COMPUTED_AT: Final = 48  # when the process was last seen to use its CPU for something other than a wait
OUTSIDE_AT: Final = 49  # when a task last queued an operation on a communicator that is not one of vLLM's groups
PAUSED: Final = 50

# Outcomes: 0 where they are not counted. With SOME_UNANSWERED, the note `outcomes` lists the requests.
OUTCOMES: Final = 51
NONE_UNANSWERED: Final = 1
SOME_UNANSWERED: Final = 2
ANSWERED_ARRIVAL: Final = 52  # when the latest request arrived that has been answered
MOVING_ARRIVAL: Final = 53  # when the latest request arrived that is getting tokens now
QUEUE_MOVED_AT: Final = 54  # on an engine: when it last worked on a queue of requests, or was paused
ENGINE_HELD_AT: Final = 55  # on an engine: when a step, an RPC or a hand-over last kept it from scheduling
ENGINES: Final = 56  # on an API server: how many engines it sends requests to
CANARIES: Final = 57  # on an API server: how many canaries have reached it

# Each lane (a group, a queue, or one direction of a pair) has four more words, of which the last is spare.
FIRST_LANE_WORD: Final = 64
LANE_WORDS: Final = 4
LANE_COUNT: Final = 0
LANE_RECORDS: Final = 1
LANE_BACKGROUND: Final = 2
MAX_LANES: Final = 2032
WORDS_SIZE: Final = 8 * (FIRST_LANE_WORD + LANE_WORDS * MAX_LANES)

# A wait is one word, so that it is never seen half set: kind, lane, number.
WAIT_MAY_RETURN: Final = 1 << 63  # the call can end before what it waits for has begun
WAIT_KIND_SHIFT: Final = 60
WAIT_LANE_SHIFT: Final = 48
WAIT_NUMBER_MASK: Final = (1 << WAIT_LANE_SHIFT) - 1
WAIT_LANE_MASK: Final = (1 << (WAIT_KIND_SHIFT - WAIT_LANE_SHIFT)) - 1

# Facts and notes are JSON behind a length and a CRC-32. Facts are appended; a note is overwritten in its slot.
FRAME: Final = struct.Struct("<II")
FACTS_OFFSET: Final = WORDS_SIZE
FACTS_SIZE: Final = 1 << 20
FACTS_STEP: Final = 1 << 17

_NOTES_OFFSET: Final = FACTS_OFFSET + FACTS_SIZE
_MARK_SIZE: Final = 1 << 14
NOTES: Final = {
    "signal": (_NOTES_OFFSET, _MARK_SIZE),
    "teardown": (_NOTES_OFFSET + _MARK_SIZE, _MARK_SIZE),
    "exit": (_NOTES_OFFSET + 2 * _MARK_SIZE, _MARK_SIZE),
    "raise": (_NOTES_OFFSET + 3 * _MARK_SIZE, _MARK_SIZE),
    "stack": (_NOTES_OFFSET + 4 * _MARK_SIZE, 4 * _MARK_SIZE),
    "scheduler": (_NOTES_OFFSET + 8 * _MARK_SIZE, 15 * _MARK_SIZE),
    "requests": (_NOTES_OFFSET + 23 * _MARK_SIZE, _MARK_SIZE),
}

# A ring record's last word is CHECK_SALT xor all its other words, so that a torn or unwritten record is refused.
# An operation's is also xored with its ring's generation, so that one of the ring's earlier groups is refused too.
CHECK_SALT: Final = 0x5DEECE66D1CE4E5B

# serial, kind, tokens, requests, message received, time, target passes, draft passes, empty steps since,
# the longest request if the drafter was skipped, check
STEP: Final = struct.Struct("<11Q")
STEPS_OFFSET: Final = _NOTES_OFFSET + 24 * _MARK_SIZE
STEP_CAPACITY: Final = 2048

# number, digest, openings, call and flags, size, time, step serial, engine round, messages sent, check
OPERATION: Final = struct.Struct("<10Q")
CALL_MASK: Final = (1 << 32) - 1
OPENS_STEP: Final = 1 << 32
REPLAY: Final = 1 << 33
DRAFT_PASS_SHIFT: Final = 40
# Above its count of elements, the size of an uneven collective has a checksum of the ranks' shares.
SPLIT_SHIFT: Final = 40
SPLIT_MASK: Final = (1 << 22) - 1
# Probes before 0.3.0 began their rings here, and had no later notes. A ring's offset is in its group's fact.
STEPS_END: Final = STEPS_OFFSET + STEP_CAPACITY * STEP.size
NOTES["rescue"] = NOTES["scheduler"]  # only an API server writes it, which has no scheduler
NOTES["outcomes"] = (STEPS_END, 2 * _MARK_SIZE)
NOTES["threads"] = (STEPS_END + 2 * _MARK_SIZE, 3 * _MARK_SIZE)
NOTES["tasks"] = (STEPS_END + 5 * _MARK_SIZE, 3 * _MARK_SIZE)
RINGS_OFFSET: Final = STEPS_END + 8 * _MARK_SIZE
LARGE_RING: Final = 6144
SMALL_RING: Final = 256

SIZE: Final = 4 << 20
# The file is sparse. These parts get their pages when it is made; more facts and each ring, when they are needed.
FIRST_PARTS: Final = ((0, FACTS_OFFSET + FACTS_STEP), (_NOTES_OFFSET, RINGS_OFFSET - _NOTES_OFFSET))
MAX_ROLL_CALL: Final = 400

DIGEST_MODULUS: Final = (1 << 61) - 1
DIGEST_FACTOR: Final = 0x1B873593CC9E2D51


class Phase(enum.IntEnum):
    LOADING = 0
    COMPILING = 1
    CAPTURING = 2
    SERVING = 3
    SLEEPING = 4


class StepKind(enum.IntEnum):
    REAL = 1
    DUMMY = 2


class WaitKind(enum.IntEnum):
    COLLECTIVE = 1
    READ = 2
    WRITE = 3
    RENDEZVOUS = 4


class HandOver(enum.IntEnum):
    """The places on a request's way, other than its steps, at which it may be held."""

    ACCEPT = 0  # an API server's event loop
    RECEIVE = 1  # an engine's input thread
    ADMIT = 2  # an engine's loop, which passes requests to the scheduler
    SEND = 3  # an engine's output thread
    DELIVER = 4  # an API server's output handler
    COORDINATE = 5  # the DP coordinator, as its parent sees it


CANARY_QUERY: Final = "stallscope=canary"
"""Marks the sidecar's own request, whose answer must not pass for an answer to a client."""


class RequestKind(str, enum.Enum):
    """What a request needs besides the model. One that fits several kinds is of the first."""

    MEDIA = "media"
    LARGE = "large"
    TOOL = "tool"  # a tool that the server itself calls
    GRAMMAR = "grammar"
    REMOTE_KV = "remote_kv"
    ORDINARY = "ordinary"


class Stage(str, enum.Enum):
    """Where an unanswered request is."""

    PREPARING = "preparing"  # in the API server, before any engine has it
    IN_ENGINE = "in_engine"
    SET_ASIDE = "set_aside"  # the scheduler runs, and passes it over
    ANSWERING = "answering"  # back in the API server


class RescueAction(str, enum.Enum):
    """What an API server did to answers on the sidecar's order. The values are the names of the incident's events."""

    MOVED = "requests_moved"
    FAILED = "requests_failed"
    WRONG = "wrong_answers_stopped"


class Blind(enum.IntFlag):
    """What a process no longer records, because a hook failed or found nothing to hook."""

    OPERATIONS = 1
    QUEUES = 2
    STEPS = 4
    SCHEDULER = 8
    STOPS = 16
    NOTES = 32
    DEVICE = 64
    REQUESTS = 128
    RESCUE = 256


def is_lockstep(group: str) -> bool:
    return group.partition(":")[0] in LOCKSTEP_GROUPS


def lane_word(lane: int) -> int:
    return FIRST_LANE_WORD + LANE_WORDS * lane


def advance(digest: int, signature: int) -> int:
    """A group's digest after one more operation."""
    return (digest * DIGEST_FACTOR + signature) % DIGEST_MODULUS
