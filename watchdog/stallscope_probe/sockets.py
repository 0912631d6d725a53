"""The kernel's list of listening TCP sockets, which the probe and the sidecar both read."""

import contextlib
import itertools
from collections.abc import Iterator


def listening() -> Iterator[tuple[int, int]]:
    """The port and inode of each. They come first in the list, so this stays cheap with many connections."""
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError), open(table) as lines:
            rows = (line.split() for line in itertools.islice(lines, 1, None))
            yield from (
                (int(row[1][-4:], 16), int(row[9])) for row in itertools.takewhile(lambda r: r[3] == "0A", rows)
            )
