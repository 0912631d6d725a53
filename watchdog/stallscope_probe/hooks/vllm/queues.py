"""vLLM's message queues, which carry an engine's RPCs to its workers and their replies back."""

import weakref
from typing import Any

from stallscope_probe.hooks.vllm import releases, rpcs
from stallscope_probe.hooks.vllm.identity import first_of
from stallscope_probe.journal.layout import WAIT_MAY_RETURN, WaitKind
from stallscope_probe.recording.lanes import Channel, wait_word
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import QUEUES, threads
from stallscope_probe.recording.waiting import waiting
from stallscope_probe.wrapping import NothingToHook, after, argument, before, wrap

# A reader that gives up sooner than this has other things to do, so it is not blocked.
_POLL_SECONDS = 10

channels: weakref.WeakKeyDictionary[Any, Channel] = weakref.WeakKeyDictionary()


def watch_queue(module: Any) -> None:
    queue = module.MessageQueue
    wrap(queue, "enqueue", waiting(QUEUES, _begin_write), required=True)
    wrap(queue, "dequeue", waiting(QUEUES, _begin_read), required=True)
    wrap(queue, "dequeue", after(QUEUES, _end_read), purpose="count")


def watch_replies(module: Any) -> None:
    """Under async scheduling a worker hands its reply to another thread and goes back to its queue."""
    worker = module.WorkerProc
    wrap(worker, "handle_output", before(QUEUES, _promise), required=hasattr(worker, "async_output_busy_loop"))


def _channel(recorder: Recorder, queue: Any, *, writes: bool) -> Channel:
    channel = channels.get(queue)
    if channel is None:
        key = first_of(queue.handle, releases.QUEUE_KEYS)
        if key is None:
            raise NothingToHook("a message queue's handle has no address")
        channel = channels[queue] = Channel(recorder.journal, str(key), writes=writes)
    return channel


def _begin_write(recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    channel = _channel(recorder, args[0], writes=True)
    recorder.sent = number = channel.pass_one(foreground=threads.current.foreground)
    recorder.touch()
    return wait_word(WaitKind.WRITE, channel.lane) + number


def _begin_read(recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    channel = _channel(recorder, args[0], writes=False)
    if threads.current.foreground:
        recorder.end_task()
    timeout = argument(args, kwargs, 1, "timeout")
    polls = WAIT_MAY_RETURN if timeout is not None and timeout < _POLL_SECONDS else 0
    return polls + wait_word(WaitKind.READ, channel.lane) + channel.passed + 1


def _end_read(message: Any, queue: Any, *args: Any, **kwargs: Any) -> None:
    recorder, thread = QUEUES.recorder, threads.current
    if recorder is not None and not thread.in_operation:
        recorder.received = _channel(recorder, queue, writes=False).pass_one(foreground=thread.foreground)
        recorder.touch()
        if type(message) is tuple and len(message) >= -releases.RPC_METHOD:
            rpcs.begin(recorder, message[releases.RPC_METHOD])


def _promise(recorder: Recorder, worker: Any, *args: Any, **kwargs: Any) -> None:
    recorder.end_task()
    if worker.worker_response_mq is not None:
        _channel(recorder, worker.worker_response_mq, writes=True).promise()
