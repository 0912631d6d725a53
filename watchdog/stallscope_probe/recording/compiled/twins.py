"""Each class takes its hot methods and their fields from the compiled part, and all else from its reference."""

import array
import ctypes
import sys
from typing import Any

from stallscope_probe.journal.writer import Journal
from stallscope_probe.recording import call_sites
from stallscope_probe.recording.compiled import InPython
from stallscope_probe.recording.lanes import Channel, Group
from stallscope_probe.recording.recorder import Form, Place, Recorder, Replay
from stallscope_probe.recording.state import Function, ThreadState

native: Any = sys.modules[f"{__package__}.native.hot_path"]


class CompiledGroup(native.Group, Group):  # type: ignore[misc]
    pass


class CompiledPlace(native.Place, Place):  # type: ignore[misc]
    pass


class CompiledChannel(native.Channel, Channel):  # type: ignore[misc]
    pass


class CompiledThreadState(native.Thread, ThreadState):  # type: ignore[misc]
    pass


class CompiledRecorder(native.Recorder, Recorder):  # type: ignore[misc]
    group_type, place_type = CompiledGroup, CompiledPlace

    def __init__(self, journal: Journal) -> None:
        Recorder.__init__(self, journal)
        self._step: Any = array.array("Q", self._step)
        # While these views live, neither buffer can be closed or moved.
        views = ctypes.c_char.from_buffer(journal.memory), ctypes.c_char.from_buffer(self._step)
        self._attach(*map(ctypes.addressof, views), views)

    def new_channel(self, key: str, **details: Any) -> Channel:
        channel = CompiledChannel(self.journal, key, **details)
        channel._recorder = self
        return channel

    def _locate(self, form: Form) -> Place:
        site, caller, depth, caller_depth = call_sites.locate()
        place: Place = self._place(form, site, caller, depth - 1, caller_depth - 1)  # as seen from our own caller
        return place

    _reference_operation = Recorder.operation

    def _reference_replay(self, replay: Replay, foreground: bool) -> None:
        self.replay(replay, foreground=foreground)


class Marks(native.Marks):  # type: ignore[misc]
    def __init__(self, **fields: object) -> None:
        for name, value in fields.items():
            setattr(self, name, value)


class Hook(native.Hook):  # type: ignore[misc]
    __init__ = Marks.__init__

    def __reduce__(self) -> tuple[type, tuple[Function]]:
        """cloudpickle copies a hook when its class cannot be imported. The copy may go where nothing is compiled."""
        return InPython, (self.reference,)
