"""The Python source of official vLLM wheels, for tests that read a release without running it.

`python -m tests.vllm.sources [RELEASE...]` fills the cache, by default with every release that is listed here.
`scripts/test --release` runs it before the tests, which have no network.
A wheel is a zip file of up to 500 MB, so only its Python files are fetched.
"""

import ast
import functools
import io
import os
import re
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from tests.vllm import environments

# One release of each minor version, oldest first.
MINORS = """
0.5.5 0.6.3.post1 0.7.3 0.8.5 0.9.2 0.10.2 0.11.0 0.12.0 0.13.0 0.14.1 0.15.1 0.16.0 0.17.1 0.18.1 0.19.1 0.20.2 0.21.0
0.22.1 0.23.0 0.24.0 0.25.1 0.26.0 0.27.1 0.28.0 0.29.0 0.30.0 0.31.0 0.32.0 0.33.0 0.34.0 0.35.0 0.36.0
""".split()  # noqa: SIM905
# Further releases, in which code that a patch depends on changed.
PATCH_RELEASES = ["0.6.6", "0.11.1", "0.11.2"]
FOLDER = environments.CACHE / "sources"
INDEX = os.environ.get("PIP_INDEX_URL", "https://pypi.org/simple").rstrip("/")


def version(release):
    """Turns "0.6.3.post1" into (0, 6, 3)."""
    return tuple(int(part) for part in release.split(".")[:3])


def since(release):
    return [minor for minor in MINORS if version(minor) >= version(release)]


class Source:
    """One release's source. `folder` holds the package `vllm`."""

    def __init__(self, release):
        self.release, self.version, self.folder = release, version(release), FOLDER / release
        if not self.folder.exists():
            raise FileNotFoundError(f"vLLM {release} is not in the cache. Run: python -m tests.vllm.sources {release}")

    def text(self, module):
        """The text of a module such as "vllm.v1.request", or None if this release lacks it."""
        path = self.folder.joinpath(*module.split("."))
        files = (path.with_suffix(".py"), path / "__init__.py")
        return next((file.read_text() for file in files if file.exists()), None)

    def find(self, module, *names):
        """The syntax tree of a module, or of a class or function in it, or None if this release lacks it."""
        node = _parse(text) if (text := self.text(module)) is not None else None
        for name in names:
            node = node and next((child for child in node.body if getattr(child, "name", None) == name), None)
        return node


_parse = functools.lru_cache(maxsize=64)(ast.parse)


class _RemoteFile(io.RawIOBase):
    """A file that is read with HTTP range requests."""

    def __init__(self, client, url):
        self._client, self._url, self._position = client, url, 0
        self._size = int(self._get(0, 0).headers["Content-Range"].rpartition("/")[2])

    def _get(self, first, last):
        response = self._client.get(self._url, headers={"Range": f"bytes={first}-{last}"}).raise_for_status()
        if response.status_code != httpx.codes.PARTIAL_CONTENT:
            raise OSError(f"{self._url.host} does not answer range requests. Set PIP_INDEX_URL to an index that does.")
        return response

    def readable(self):
        return True

    def seekable(self):
        return True

    def seek(self, offset, whence=os.SEEK_SET):
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer):
        if self._position >= self._size:
            return 0
        content = self._get(self._position, min(self._position + len(buffer), self._size) - 1).content
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def download(releases):
    if not (missing := [release for release in releases if not (FOLDER / release).exists()]):
        return
    FOLDER.mkdir(parents=True, exist_ok=True)
    with httpx.Client(follow_redirects=True, timeout=180) as client, ThreadPoolExecutor(4) as pool:
        index = client.get(f"{INDEX}/vllm/", headers={"Accept": "text/html"}).raise_for_status()
        list(pool.map(functools.partial(_extract, client, index), missing))


def _extract(client, index, release):
    links = re.findall(rf'href="([^"#]*vllm-{re.escape(release)}-[^"#]*x86_64\.whl)', index.text)
    if not links:
        raise LookupError(f"{index.url.host} has no wheel of vLLM {release}.")
    remote = io.BufferedReader(_RemoteFile(client, index.url.join(links[-1])), 1 << 20)
    with zipfile.ZipFile(remote) as wheel, tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        wheel.extractall(f"{scratch}/source", [name for name in wheel.namelist() if name.endswith(".py")])
        Path(scratch, "source").rename(FOLDER / release)
    print(f"Downloaded the source of vLLM {release}", flush=True)


if __name__ == "__main__":
    download(sys.argv[1:] or [*MINORS, *PATCH_RELEASES])
