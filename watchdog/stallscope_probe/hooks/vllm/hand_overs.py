"""The hand-overs on a request's way around the steps: from the API server to the scheduler, and back.

Nothing here runs for each request. The helper thread reads the counts that vLLM's queues keep anyway, and a hand-over
is held while something waits for it and its count stands still.
"""

import os
import socket
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Collection
from typing import Any

from stallscope_probe import sockets
from stallscope_probe.hooks.vllm import releases
from stallscope_probe.journal.layout import HandOver
from stallscope_probe.recording.gauges import Look, Watched
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import REQUESTS, STOPS
from stallscope_probe.wrapping import after, argument, before, on_assignment, wrap

_clients: weakref.WeakSet[Any] = weakref.WeakSet()
"""This process's asynchronous clients of engines."""


def watch_client(module: Any) -> None:
    if client := getattr(module, releases.ASYNC_CLIENT, None):
        on_assignment(REQUESTS, client, {"outputs_queue": lambda instance, _: _clients.add(instance)})


def client() -> Any:
    """This process's asynchronous client of engines, or None."""
    return next(iter(_clients), None)


def engine_count() -> int:
    """How many engines that client sends requests to; 0 if there is no such client."""
    return 0 if (found := client()) is None else max(1, len(getattr(found, "core_engines", ())))


def watch_http_server(module: Any) -> None:
    wrap(module.Server, "startup", before(REQUESTS, _serve), purpose="hand-overs")


def watch_coordinator(module: Any) -> None:
    """It loads no plugin, so the process that starts it watches it."""
    wrap(module.DPCoordinator, "__init__", after(REQUESTS, _coordinate))


def watch_engine(kind: type) -> None:
    wrap(kind, releases.BUSY_LOOP, before(REQUESTS, _run_engine), purpose="hand-overs")


def _serve(recorder: Recorder, server: Any, *args: Any, **kwargs: Any) -> None:
    """A server around a synchronous `LLM` blocks its loop as a matter of course, and a script may block its own."""
    _note_when_it_listens(recorder, server)
    if (client := next(iter(_clients), None)) is None:
        return
    loop, thread = _EventLoop(sys.modules["asyncio"].get_running_loop(), server), threading.get_ident()
    outputs = weakref.ref(client.outputs_queue)

    def look_at_outputs() -> Look | None:
        if (queue := outputs()) is None or not loop.serves:
            return None
        taken = getattr(queue, "_unfinished_tasks", 0) - queue.qsize()
        return Look(taken, taken > 0 and not queue.empty())  # the handler may start only with the first request

    recorder.hand_overs[HandOver.ACCEPT] = Watched(loop.look, thread)
    recorder.hand_overs[HandOver.DELIVER] = Watched(look_at_outputs, thread)


def _note_when_it_listens(recorder: Recorder, server: Any) -> None:
    """uvicorn runs the app's own start-up first, which can take long, or hang."""
    with REQUESTS.guard():
        if server.started:
            recorder.journal.add_fact("identity", has_listened=True)
        elif not server.should_exit:
            sys.modules["asyncio"].get_running_loop().call_later(0.05, _note_when_it_listens, recorder, server)


def watch_rust_front_end(module: Any) -> None:
    """It loads no probe, but its Python parent makes its socket."""
    wrap(getattr(module, "RustFrontendProcessManager", None), "__init__", before(STOPS, _note_when_rust_listens))


def _note_when_rust_listens(recorder: Recorder, *args: Any, **kwargs: Any) -> None:
    """The parent is about to close the socket, and a copy of ours would keep the port open. So its inode is kept."""

    def look(inode: int) -> None:
        with STOPS.guard():
            while all(inode != other for _, other in sockets.listening()):
                time.sleep(0.5)
            recorder.journal.add_fact("identity", has_listened=True)

    if isinstance(listener := argument(args, kwargs, 2, "sock"), socket.socket) and listener.family != socket.AF_UNIX:
        inode = os.fstat(listener.fileno()).st_ino
        threading.Thread(target=look, args=(inode,), name="stallscope-listening", daemon=True).start()


class _EventLoop:
    """A blocked loop accepts no request, so it is always given a callback to run."""

    def __init__(self, loop: Any, server: Any) -> None:
        self._loop, self._server = loop, weakref.ref(server)
        self._asked = self._answered = 0

    @property
    def serves(self) -> bool:
        server = self._server()
        return server is not None and not server.should_exit and self._loop.is_running()

    def look(self) -> Look | None:
        if not self.serves:
            return None
        look = Look(self._answered, self._answered < self._asked)
        if not look.is_awaited:
            try:
                self._loop.call_soon_threadsafe(self._answer)
            except RuntimeError:  # it has just been closed
                return None
            self._asked += 1
        return look

    def _answer(self) -> None:
        self._answered += 1


def _coordinate(_result: None, coordinator: Any, *args: Any, **kwargs: Any) -> None:
    if (recorder := REQUESTS.recorder) is None:
        return
    owner, pid, has_ended = weakref.ref(coordinator), coordinator.proc.pid, False

    def look() -> Look | None:
        nonlocal has_ended
        if owner() is None:
            return None
        state = os.CLD_EXITED if has_ended else _child_state(pid)
        if state not in (None, os.CLD_STOPPED) and not has_ended:
            has_ended = True
            recorder.journal.add_fact("identity", coordinator_pid=None)
        return Look(0, state is not None)

    recorder.hand_overs[HandOver.COORDINATE] = Watched(look)
    recorder.journal.add_fact("identity", coordinator_pid=pid)


def _child_state(pid: int) -> int | None:
    """None while it runs. Its exit status is left for vLLM to collect."""
    try:
        found = os.waitid(os.P_PID, pid, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return os.CLD_EXITED
    return found.si_code if found else None


def _run_engine(recorder: Recorder, engine: Any, *args: Any, **kwargs: Any) -> None:
    """vLLM never calls `task_done`, so a queue's `unfinished_tasks` counts all that was ever put into it."""
    inputs, outputs, main = engine.input_queue, engine.output_queue, threading.get_ident()

    def look_at_inputs() -> Look:
        waiting, functions = len(inputs.queue), _functions(main)
        is_awaited = waiting > 0 or releases.ADMISSION in functions
        is_awaited &= releases.RPC_CALL not in functions  # an RPC may take as long as it likes
        return Look(inputs.unfinished_tasks - waiting, is_awaited)

    recorder.hand_overs[HandOver.ADMIT] = Watched(look_at_inputs, main)
    if receiver := _socket_thread(releases.INPUT_THREADS, lambda: inputs.unfinished_tasks):
        recorder.hand_overs[HandOver.RECEIVE] = receiver
    if sender := _socket_thread(releases.OUTPUT_THREADS, lambda: outputs.unfinished_tasks - len(outputs.queue)):
        recorder.hand_overs[HandOver.SEND] = sender


def _socket_thread(loops: Collection[str], count: Callable[[], int]) -> Watched | None:
    """Watches an engine's socket thread. It counts as busy unless it waits for a message; a dead one is stuck."""
    running = ((thread, name) for thread in sys._current_frames() for name in _functions(thread) if name in loops)
    if (found := next(running, None)) is None:
        return None
    (thread, loop), has_waited = found, False

    def look() -> Look | None:
        nonlocal has_waited
        functions = _functions(thread)
        called = functions[: functions.index(loop)][-1:] if loop in functions else []
        waits = not releases.WAITS_FOR_NEXT.isdisjoint(called)
        has_waited |= waits  # a release that waits in some other way must not look stuck
        return Look(count(), not waits) if has_waited else None

    return Watched(look, thread)


def _functions(thread: int) -> list[str]:
    """Innermost first."""
    frame = sys._current_frames().get(thread)
    return [each.f_code.co_name for each, _ in traceback.walk_stack(frame)] if frame else []
