"""Bytes into text, in pieces of a bounded size that end where a line does."""

import codecs
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from typing import IO

PIECE_BYTES = 1 << 21
MAX_LINE = 8 << 20
MAX_UNPACKED_BYTES = 8 << 30
_SNIFFED_BYTES = 1 << 14
_OTHER_PACKERS = {b"PK\x03\x04": "zip", b"\xfd7zXZ": "xz", b"BZh9": "bzip2", b"\x28\xb5\x2f\xfd": "zstd"}
_TEXT_BYTES = bytes([*b"\b\t\n\f\r\x1b\x07", *range(0x20, 0x100)])

Progress = Callable[[int], None]


class UnreadableInput(Exception):
    """The message follows the file's name, and says what to do."""


class _Counted(io.RawIOBase):
    def __init__(self, source: IO[bytes] | io.BufferedIOBase, on_read: Progress) -> None:
        self._source, self._on_read = source, on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "memoryview") -> int:  # type: ignore[override]
        data = self._source.read(len(buffer))
        buffer[: len(data)] = data
        self._on_read(len(data))
        return len(data)


def unpacked(source: IO[bytes], on_read: Progress) -> io.BufferedReader:
    stream: io.BufferedReader = io.BufferedReader(_Counted(source, on_read), _SNIFFED_BYTES)
    if not stream.peek(2).startswith(b"\x1f\x8b"):
        return stream
    total = 0

    def limit(size: int) -> None:
        nonlocal total
        if (total := total + size) > MAX_UNPACKED_BYTES:
            raise UnreadableInput(
                f"unpacks to more than {MAX_UNPACKED_BYTES >> 30} GB. Give its last part: `zcat | tail`"
            )

    return io.BufferedReader(_Counted(_Forgiving(fileobj=stream), limit), _SNIFFED_BYTES)


class _Forgiving(gzip.GzipFile):
    """A log that was packed while it was written, or cut short in a copy, is read as far as it goes."""

    def read(self, size: int | None = -1) -> bytes:
        parts, left = [], size or 0
        try:
            while left > 0 and (part := self.read1(left)):
                parts.append(part)
                left -= len(part)
        except (EOFError, gzip.BadGzipFile, zlib.error):
            if not self.tell():
                raise UnreadableInput("is a damaged gzip file. Pack it again, or give the log itself") from None
        return b"".join(parts)


def is_archive(stream: io.BufferedReader) -> bool:
    return stream.peek(512)[257:262] == b"ustar"


def pieces(stream: io.BufferedReader) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(_encoding(stream.peek(_SNIFFED_BYTES)))(errors="replace")
    rest, has_text = "", False
    while data := stream.read(PIECE_BYTES):
        text = rest + decoder.decode(data)
        if "\r" in text:  # progress bars end their lines with a bare CR
            text = text[:-1].replace("\r\n", "\n").replace("\r", "\n") + text[-1:]
        has_text = has_text or bool(text.strip())
        if len(data) < PIECE_BYTES:
            rest = text
            continue
        whole, newline, rest = text.rpartition("\n")
        if len(rest) > MAX_LINE:
            raise UnreadableInput(f"has a line of more than {MAX_LINE >> 20} MB. Give a log or a dump, in lines")
        if newline:
            yield whole + newline
    if not has_text:
        raise UnreadableInput("is empty. vLLM logs to both streams, so save it with `2>&1`")
    if rest:
        yield rest.rstrip("\r\n") + "\n"


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, zeros, others in (("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2])):
        if zeros.count(0) > 0.8 * len(zeros) > 0 and others.count(0) < 0.1 * len(others):
            return encoding
    if head[:1] == b"\x80" and head[1:2] in b"\x02\x03\x04\x05":
        raise UnreadableInput("is a pickle, and loading one can run code. Dump the Flight Recorder as JSON instead")
    if packer := next((name for magic, name in _OTHER_PACKERS.items() if head.startswith(magic)), None):
        raise UnreadableInput(f"is packed with {packer}. Unpack it first; gzip is the only packing that is read")
    # A log that was rotated by truncation begins with zeros.
    body = head.strip(b"\0")
    if (head and not body) or len(body.translate(None, _TEXT_BYTES)) > 0.05 * len(body) + 2:
        raise UnreadableInput("is binary. Give a log, a stack dump or an incident bundle")
    return "utf-8-sig"
