"""vLLM's message queues, which carry an engine's RPCs to its workers and their replies back."""

import functools
import weakref
from typing import Any

from stallscope_probe.hooks.vllm import releases, rpcs, stops
from stallscope_probe.hooks.vllm.identity import first_of
from stallscope_probe.journal.layout import WAIT_MAY_RETURN
from stallscope_probe.recording.lanes import Channel
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import QUEUES, threads
from stallscope_probe.recording.waiting import waiting
from stallscope_probe.wrapping import NothingToHook, before, wrap

# A reader that gives up sooner than this has other things to do, so it is not blocked.
_POLL_SECONDS = 10

channels: weakref.WeakKeyDictionary[Any, Channel] = weakref.WeakKeyDictionary()


def watch_queue(module: Any) -> None:
    queue = module.MessageQueue
    wrap(queue, "enqueue", waiting(QUEUES, _begin_write), required=True)
    wrap(queue, "dequeue", waiting(QUEUES, _begin_read, then=_end_read), required=True)


def watch_replies(module: Any) -> None:
    """Under async scheduling a worker hands its reply to another thread and goes back to its queue."""
    worker = module.WorkerProc
    wrap(worker, "handle_output", before(QUEUES, _promise), required=hasattr(worker, "async_output_busy_loop"))


@functools.lru_cache(64)
def _watch_output(kind: type) -> None:
    """A CUDA error often shows first where an asynchronous output waits for its copy. vLLM hands it to the engine."""
    if any(each.__name__ == releases.ASYNC_OUTPUT for each in kind.__mro__):
        wrap(kind, "get_output", stops.failures)


def _channel(recorder: Recorder, queue: Any, *, writes: bool) -> Channel:
    channel = channels.get(queue)
    if channel is None:
        key = first_of(queue.handle, releases.QUEUE_KEYS)
        if key is None:
            raise NothingToHook("a message queue's handle has no address")
        channel = channels[queue] = recorder.new_channel(str(key), writes=writes)
    return channel


def _begin_write(recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    channel = _channel(recorder, args[0], writes=True)
    recorder.sent = number = channel.pass_one(foreground=threads.current.foreground)
    recorder.touch()
    return channel.wait + number


def _begin_read(recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    channel = _channel(recorder, args[0], writes=False)
    if threads.current.foreground:
        recorder.end_task()
    timeout = args[1] if len(args) > 1 else kwargs.get("timeout")
    polls = WAIT_MAY_RETURN if timeout is not None and timeout < _POLL_SECONDS else 0
    return polls + channel.wait + channel.passed + 1


def _end_read(recorder: Recorder, args: tuple[Any, ...], message: Any) -> None:
    recorder.received = _channel(recorder, args[0], writes=False).pass_one(foreground=threads.current.foreground)
    recorder.touch()
    if type(message) is tuple and len(message) >= -releases.RPC_METHOD:
        rpcs.begin(recorder, message[releases.RPC_METHOD])


def _promise(recorder: Recorder, worker: Any, output: Any = None, *args: Any, **kwargs: Any) -> None:
    recorder.end_task()
    kind: type = type(output)
    _watch_output(kind)
    if worker.worker_response_mq is not None:
        _channel(recorder, worker.worker_response_mq, writes=True).promise()
