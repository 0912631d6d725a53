"""The JSON of `py-spy dump --json`, whether we took it or a user did. The Flight Recorder's frames look the same."""

from pydantic import BaseModel, TypeAdapter

from stallscope.model.snapshot import Frame, Stack


class DumpedFrame(BaseModel):
    name: str
    filename: str
    line: int


class DumpedThread(BaseModel):
    pid: int
    thread_name: str | None = None
    frames: list[DumpedFrame]

    @property
    def is_main(self) -> bool:
        return self.thread_name == "MainThread"


THREADS = TypeAdapter(list[DumpedThread])
"""Newest first."""


def stack_of(frames: list[DumpedFrame]) -> Stack:
    return tuple(Frame(frame.name, frame.filename, frame.line) for frame in frames)
