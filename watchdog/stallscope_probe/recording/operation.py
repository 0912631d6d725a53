"""The wrapper that every collective, send and receive passes through."""

import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from stallscope_probe.journal import layout
from stallscope_probe.journal.layout import WAIT
from stallscope_probe.recording import call_sites, compiled
from stallscope_probe.recording.lanes import Group
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import OPERATIONS, Decorator, Function, threads

Record = Callable[[Recorder, tuple[Any, ...], dict[str, Any]], int | None]
"""Records a call and returns its wait word: 0 for nothing to wait for, None to leave it to the layers beneath."""

_MAX_UNWAITED = 512

# A Work takes no attributes, and a strong reference to it would keep its tensors alive.
unwaited: dict[int, tuple[Callable[[], Any], int]] = {}


class Shortcut(NamedTuple):
    """Tells the compiled part how to read a collective on one tensor. Any other call goes to the `Record`."""

    members: Mapping[int, tuple[Group | None, str]]
    """By the id of a process group: its group and transport."""
    kind: str
    reduce_op: str | None
    position: int
    holder: str | None = None
    """The attribute of the first argument that holds the process group, unless that argument is one."""
    transport: str | None = None
    gathers: bool = False
    options: type | None = None
    """If given, the tensor comes in a list of one, followed by such options, whose op has `options_hash`."""
    options_hash: int = 0


def operation(
    record: Record, *, returns_work: bool = False, blocks: bool = True, shortcut: Shortcut | None = None
) -> Decorator:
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
            thread.has_recorded = True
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
        fields = {"action": record, "may_return": may_return, "returns_work": returns_work}
        fields |= {"unwaited": unwaited, "max_unwaited": _MAX_UNWAITED, **(shortcut._asdict() if shortcut else {})}
        return compiled.fastest("operation", hooked, original, OPERATIONS, **fields)

    return decorate


def unless_recorded(record: Record, *, may_decline: bool = False) -> Decorator:
    """For a call that does not block. It is recorded once it has returned, if no operation beneath it was."""
    is_compiling = sys.modules["torch"].compiler.is_dynamo_compiling

    def decorate(original: Function) -> Function:
        def hooked(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            thread = threads.current
            earlier, thread.has_recorded = thread.has_recorded, False
            result = original(*args, **kwargs)
            is_due = not (thread.has_recorded or thread.in_operation or (may_decline and result is None))
            thread.has_recorded |= earlier  # for a hook of this kind around this one
            if is_due and (recorder := OPERATIONS.recorder) is not None:
                try:
                    thread.has_recorded |= record(recorder, args, kwargs) is not None
                except Exception as error:
                    OPERATIONS.fail(error)
            return result

        return compiled.fastest("unless_recorded", hooked, original, OPERATIONS, action=record, may_decline=may_decline)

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
        group.pairs[key] = recorder.new_channel(name, writes=sends, group=group, peer=peer)
    channel, foreground = group.pairs[key], threads.current.foreground
    number = channel.pass_one(foreground=foreground)
    recorder.touch()
    if not foreground:
        return 0
    recorder.begin_wait(0)
    return channel.wait + number
