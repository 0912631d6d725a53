"""Turns a file into text, in pieces of a bounded size that end where a line does."""

import contextlib
import io
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import webencodings
from xopen import xopen

PIECE_SIZE = 1 << 21
MAX_LINE = 8 << 20
MAX_JSON = 32 << 20
MAX_UNPACKED_BYTES = 8 << 30

Progress = Callable[[int], None]


class UnreadableInput(Exception):
    """Its message follows the file's name, and says what to do."""


class _Counted(io.RawIOBase):
    def __init__(self, source: IO[bytes], on_read: Progress) -> None:
        self._source, self._on_read = source, on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "memoryview") -> int:  # type: ignore[override]
        data = self._source.read(len(buffer))
        buffer[: len(data)] = data
        self._on_read(len(data))
        return len(data)


def unpacked(source: IO[bytes], on_read: Progress = lambda _: None) -> Iterator[bytes]:
    """The bytes of a file that may be compressed."""
    stream: Any = xopen(io.BufferedReader(_Counted(source, on_read)), "rb", threads=0)
    total = 0
    try:
        while total <= MAX_UNPACKED_BYTES and (chunk := stream.read1(min(PIECE_SIZE, 1 << 16))):
            total += len(chunk)
            yield chunk
    except EOFError:  # xopen drops the chunk in which a file breaks off, so that one is read again byte by byte
        if not source.seekable():
            raise UnreadableInput("is compressed and breaks off. Save it to a file, and give that") from None
        rest = bytearray()
        with contextlib.suppress(EOFError, OSError):
            source.seek(0)
            (stream := xopen(source, "rb", threads=0)).seek(total)
            while byte := stream.read1(1):
                rest += byte
        yield bytes(rest)
    except Exception as error:  # each codec has error types of its own
        raise UnreadableInput(f"is damaged ({error}). Fetch it again, or give the log itself") from None
    if total > MAX_UNPACKED_BYTES:
        raise UnreadableInput(f"holds more than {MAX_UNPACKED_BYTES >> 30} GB. Give its last part, from `tail`")


def pieces(chunks: Iterable[bytes]) -> Iterator[str]:
    parts, _ = webencodings.iter_decode(chunks, "utf-8")
    newlines, held, size = io.IncrementalNewlineDecoder(None, translate=True), [], 0
    for part in parts:
        held.append(newlines.decode(part.replace("\0", "")))  # a log that was rotated by truncation begins with NULs
        if (size := size + len(held[-1])) >= PIECE_SIZE:
            whole, newline, rest = "".join(held).rpartition("\n")
            if len(rest) > (limit := MAX_JSON if rest.startswith(("{", "[")) else MAX_LINE):
                raise UnreadableInput(f"has a line of more than {limit >> 20} MB. Give a log or a dump, in lines")
            held, size = [rest], 0
            if newline:
                yield whole + newline
    if rest := "".join(held).rstrip("\n"):
        yield rest + "\n"
