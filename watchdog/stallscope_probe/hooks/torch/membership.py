"""Which group a torch process group belongs to, and the id that all members of that group share."""

import os
import sys
import threading
import uuid
import weakref
from collections.abc import Callable
from typing import Any

from stallscope_probe.journal import layout
from stallscope_probe.journal.codes import Unrecorded
from stallscope_probe.journal.writer import JournalFull
from stallscope_probe.recording.lanes import Group
from stallscope_probe.recording.recorder import Recorder

Member = tuple[Group | None, str]
"""A process group's group (None for one that is not tracked) and its transport."""

# Change it whenever the same work gets another form. Ranks whose probes differ so then share no id, and no sidecar of
# any release compares them.
_STORE_PREFIX = "stallscope-2"

# By id, since a strong reference would keep a destroyed group's connections open.
members: dict[int, Member] = {}


class _Building(threading.local):
    """Set while a constructor runs that makes process groups, and uses them before it returns."""

    claim: Callable[[Recorder, Any], None] | None = None
    """Adds the given process group, if it is one of that constructor's."""


building = _Building()


def member_of(recorder: Recorder, process_group: Any) -> Member:
    if id(process_group) not in members:
        if building.claim:
            building.claim(recorder, process_group)
        add_alone(recorder, process_group)
    return members[id(process_group)]


def add_pair(recorder: Recorder, cpu: Any, device: Any, name: str) -> None:
    """Two process groups over the same ranks, which share one sequence."""
    if id(cpu) not in members:
        group = _new_group(recorder, cpu, name, required=True)
        _bind(device, (group, "device"))
        _bind(cpu, (group, "cpu"))


def add_alone(recorder: Recorder, process_group: Any, name: str | None = None) -> None:
    """Only a named one is known to be vLLM's own: a weight-sync group, say, has members that are not vLLM."""
    if id(process_group) not in members:
        default = process_group is sys.modules["torch.distributed"].group.WORLD
        label = name or ("default" if default else "other")
        _bind(process_group, (_new_group(recorder, process_group, label, required=name is not None), "c10d"))


def leave(_result: Any, process_group: Any, *args: Any, **kwargs: Any) -> None:
    """A program may keep a destroyed process group, which must not keep its room in the journal."""
    if member := members.get(id(process_group)):
        members[id(process_group)] = None, member[1]


def _bind(process_group: Any, member: Member) -> None:
    members[id(process_group)] = member
    weakref.finalize(process_group, members.pop, id(process_group), None).atexit = False


def _new_group(recorder: Recorder, process_group: Any, name: str, *, required: bool) -> Group | None:
    if process_group.size() < 2:
        return None
    try:
        group = recorder.new_group(name, process_group.size(), process_group.rank(), required=required)
    except JournalFull:
        if required:
            raise
        recorder.blind_spot(Unrecorded.JOURNAL_FULL, "has more process groups than its journal can hold")
        return None
    if (store := _store_of(process_group)) is not None:
        # A stopped store blocks past its timeout.
        threading.Thread(target=_agree_on_id, args=(recorder, group, store), name="stallscope-id", daemon=True).start()
    elif name == layout.ENGINE_GROUP:
        recorder.journal.add_fact("group_id", lane=group.lane, id=layout.ENGINE_GROUP)
    return group


def _store_of(process_group: Any) -> Any:
    if hasattr(process_group, "get_group_store"):
        return process_group.get_group_store()
    world = sys.modules["torch.distributed.distributed_c10d"]._world
    return world.pg_map[process_group][1] if process_group in world.pg_map else None


def _agree_on_id(recorder: Recorder, group: Group, store: Any) -> None:
    """Names will not do, as every TP group is `tp:0`. The store may outlive a restart, hence the generation."""
    try:
        prefix = f"{_STORE_PREFIX}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}"
        generation = store.add(f"{prefix}/joined/{group.index}", 1)
        nonce = store.compare_set(f"{prefix}/id/{generation}", "", uuid.uuid4().hex)
        recorder.journal.add_fact("group_id", lane=group.lane, id=bytes(nonce).decode())
    except Exception:
        return  # the sidecar reports a group without an id as one that it cannot compare
