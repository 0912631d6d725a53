"""The wrapper that every collective, send and receive passes through."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from stallscope_probe.journal import layout
from stallscope_probe.journal.layout import WAIT, WaitKind
from stallscope_probe.recording import call_sites
from stallscope_probe.recording.lanes import Channel, Group, wait_word
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import OPERATIONS, Decorator, Function, threads

Record = Callable[[Recorder, tuple[Any, ...], dict[str, Any]], int | None]
"""Records a call and returns its wait word: 0 for nothing to wait for, None to leave it to the layers beneath."""

_MAX_UNWAITED = 512

# A Work takes no attributes, and a strong reference to it would keep its tensors alive.
unwaited: dict[int, tuple[Callable[[], Any], int]] = {}


def operation(record: Record, *, returns_work: bool = False, blocks: bool = True) -> Decorator:
    may_return = 0 if blocks and not returns_work else layout.WAIT_MAY_RETURN
    is_compiling = sys.modules["torch"].compiler.is_dynamo_compiling

    def decorate(original: Function) -> Function:
        def hooked(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            recorder, thread = OPERATIONS.recorder, threads.current
            if recorder is None or thread.in_operation:
                return original(*args, **kwargs)
            try:
                wait = record(recorder, args, kwargs)
            except Exception as error:
                OPERATIONS.fail(error)
                wait = None
            if wait is None:
                return original(*args, **kwargs)
            words = recorder.words
            try:
                thread.in_operation = True
                if wait:
                    words[WAIT] = wait | may_return
                result = original(*args, **kwargs)
            except BaseException:
                if wait:
                    recorder.break_wait()
                raise
            finally:
                thread.in_operation = False
                if wait:
                    words[WAIT] = 0
            if returns_work and wait and result is not None:
                try:
                    if len(unwaited) > _MAX_UNWAITED:
                        unwaited.clear()
                    unwaited[id(result)] = weakref.ref(result), wait
                except Exception as error:
                    OPERATIONS.fail(error)
            return result

        call_sites.note_wait_hook(hooked)
        return hooked

    return decorate


def in_background(recorder: Recorder, group: Group) -> int:
    """Another thread's operations have no fixed place in the group's sequence, so they are only counted."""
    recorder.words[group.word + layout.LANE_BACKGROUND] += 1
    recorder.touch()
    return 0


def transfer(recorder: Recorder, group: Group, transport: str, peer: int, tag: int, *, sends: bool) -> int:
    """Records a send or a receive. Each direction and tag of a pair is numbered by itself, as gloo matches them."""
    if recorder.captured is not None and transport == "device" and recorder.is_capturing():
        return 0
    source, target = (group.index, peer) if sends else (peer, group.index)
    key = (transport, source, target, tag)
    if key not in group.pairs:
        name = f"{transport}/{source}>{target}/{tag}"
        group.pairs[key] = Channel(recorder.journal, name, writes=sends, group=group, peer=peer)
    channel, foreground = group.pairs[key], threads.current.foreground
    number = channel.pass_one(foreground=foreground)
    recorder.touch()
    if not foreground:
        return 0
    recorder.begin_wait(0)
    return wait_word(WaitKind.WRITE if sends else WaitKind.READ, channel.lane) + number
