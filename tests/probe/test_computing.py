"""What the probe takes for work on a process's main thread, where vLLM runs its RPCs and its start."""

import sys

import pytest

from tests.support.processes import output

LOOKS = """
import ctypes, hashlib, itertools, os, threading, time
from stallscope_probe.recording.computing import ComputingCheck

def look():
    check, main = ComputingCheck(lambda: True), threading.main_thread().ident
    looks = (time.sleep(0.03) or check.{question} for _ in range(100))  # one call is slow on a loaded machine
    print(any(itertools.islice(looks, 15, None)), flush=True)
    os._exit(0)

threading.Thread(target=look).start()
{program}
"""
SPIN_IN_C = """
lock, libc = ctypes.c_int(), ctypes.CDLL(None)
libc.pthread_spin_init(ctypes.byref(lock), 0)
libc.pthread_spin_lock(ctypes.byref(lock))
libc.pthread_spin_lock(ctypes.byref(lock))
"""


@pytest.mark.parametrize(
    ("program", "is_work"),
    [
        ("while True: hashlib.pbkdf2_hmac('sha256', b'', b'', 100_000)", True),
        ("while True: sum(range(2_000_000))", True),
        (SPIN_IN_C, False),
    ],
    ids=["loop-around-a-call-without-the-gil", "loop-around-a-call-with-the-gil", "spinning-wait"],
)
def test_beside_a_gpu_a_loop_around_one_call_into_c_is_work_and_a_spinning_wait_is_not(program, is_work):
    source = LOOKS.format(question="has_computed(main)", program=program)

    assert output(sys.executable, "-c", source).strip() == str(is_work)


@pytest.mark.parametrize(("size", "is_work"), [(32 << 10, True), (100, False)], ids=["slow-download", "log-lines"])
def test_in_a_start_a_trickle_of_data_is_work(size, is_work):
    program = f"null = os.open(os.devnull, os.O_WRONLY)\nwhile True: os.write(null, bytes({size})); time.sleep(0.1)"

    assert output(sys.executable, "-c", LOOKS.format(question="has_moved_data()", program=program)).strip() == str(
        is_work
    )
