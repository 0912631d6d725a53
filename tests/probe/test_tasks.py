"""How the probe tells a task, and work from a wait, on real threads."""

import ctypes
import threading
import time
import types

import pytest

from stallscope_probe.hooks.vllm import helper_thread, ray_actors, rpcs
from stallscope_probe.journal import layout
from stallscope_probe.recording.computing import ComputingCheck
from stallscope_probe.recording.state import STEPS

SECOND = 10**9


def spin_in_c(stop):
    lock, libc = ctypes.c_int(), ctypes.CDLL(None)
    libc.pthread_spin_init(ctypes.byref(lock), 0)
    libc.pthread_spin_lock(ctypes.byref(lock))
    threading.Thread(target=lambda: (stop.wait(), libc.pthread_spin_unlock(ctypes.byref(lock)))).start()
    libc.pthread_spin_lock(ctypes.byref(lock))


def compute(stop):
    while not stop.is_set():
        sorted(range(1000), key=lambda number: -number)


def compute_in_one_place(stop):
    """Python gives up the GIL only on entering `is_set`, so every look finds the same instruction."""
    sum(iter(stop.is_set, True))


@pytest.mark.parametrize(
    ("activity", "has_gpu", "is_work"),
    [
        (compute, True, True),
        (compute_in_one_place, True, True),
        (spin_in_c, False, True),
        (spin_in_c, True, False),
        (threading.Event.wait, False, False),
    ],
)
def test_cpu_time_is_work_unless_it_may_be_a_wait_for_a_gpu(activity, has_gpu, is_work):
    stop, check = threading.Event(), ComputingCheck(lambda: has_gpu)
    thread = threading.Thread(target=activity, args=(stop,))
    thread.start()
    try:
        looks = [time.sleep(0.02) or check.has_computed(thread.ident) for _ in range(30)]
    finally:
        stop.set()
        thread.join()

    assert any(looks[15:]) is is_work


@pytest.mark.parametrize(("method", "is_task"), [("update_weights", True), (len, True), ("execute_model", False)])
def test_a_direct_call_is_a_task_until_it_returns_or_raises(a_job, monkeypatch, method, is_task):
    recorder = a_job().ranks[0].recorder
    recorder.roles.append("worker")
    monkeypatch.setattr(STEPS, "recorder", recorder)
    module = types.ModuleType("utils")

    def run_method(worker, method, args, kwargs):
        raise LookupError(recorder.has_task)

    module.run_method = run_method
    rpcs.watch_direct_calls(module)

    with pytest.raises(LookupError, match=str(is_task)):
        module.run_method(types.SimpleNamespace(execute_model=None), method, (), {})
    assert not recorder.has_task


def test_time_in_a_long_rpc_is_not_starvation(a_job):
    engine = a_job().engines[0]
    scheduler = types.SimpleNamespace(get_num_unfinished_requests=lambda: 1)
    engine.recorder.scheduler, helper = lambda: scheduler, helper_thread._HelperThread(engine.recorder)
    began = time.monotonic_ns()

    def starved_seconds(after):
        helper._count_requests(now := began + after * SECOND)
        return (now - engine.words[layout.STARVED_SINCE]) // SECOND

    assert [starved_seconds(0), starved_seconds(2)] == [0, 2]
    engine.writes("rpc").awaits("reply0")
    assert starved_seconds(600) == 2
    engine.reads("reply0")
    assert starved_seconds(604) == 6


@pytest.mark.parametrize("is_actor", [True, False])
def test_an_actor_takes_the_drivers_settings_where_its_node_has_none(monkeypatch, is_actor):
    driver = {"STALLSCOPE_DIR": "/driver", "STALLSCOPE_PATCHES": "off", "STALLSCOPE_TOKEN": "secret"}
    monkeypatch.setattr(ray_actors, "os", types.SimpleNamespace(environ=driver))
    ray_actors.offer("tiny-8000")
    node = {"STALLSCOPE_FROM_DRIVER": driver["STALLSCOPE_FROM_DRIVER"], "STALLSCOPE_DIR": "/node"}
    node.update({"RAY_RAYLET_PID": "1"} if is_actor else {})
    ray_actors.os.environ = node

    ray_actors.accept()

    assert "secret" not in str(node)
    found = [node.get(f"STALLSCOPE_{name}") for name in ("DIR", "PATCHES", "DEPLOYMENT")]
    assert found == (["/node", "off", "tiny-8000"] if is_actor else ["/node", None, None])
