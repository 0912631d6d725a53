"""Gives orders to plugins/places.py, which records vLLM's functions and blocks one of them."""

import contextlib
import json
import time
from typing import NamedTuple

from tests.vllm import environments

# Several of the plugin's polls.
_NOTICE_SECONDS = 0.3


class Place(NamedTuple):
    process: str
    """As `multiprocessing` names it: MainProcess, EngineCore, VllmWorker-0."""
    file: str
    """Within the package `vllm`."""
    function: str
    line: int
    awaits: bool = False
    """A coroutine function. When it is blocked it awaits its release, and the event loop goes on."""

    def __str__(self):
        return f"{self.function} ({self.file}:{self.line}) in {self.process}" + ", awaiting" * self.awaits

    def is_frame(self, frame):
        """Whether a frame of a diagnosis is in this function."""
        names = (self.function, self.function.rpartition(".")[2])  # as py-spy and as the probe give it
        return frame["function"] in names and frame["file"].endswith(self.file)


class Places:
    """Start vLLM with `variables`. Orders may be given before it starts, and then apply to its start."""

    def __init__(self, folder):
        self._folder = folder / "places"
        info = self._folder / "places-0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: places\nVersion: 0\n")
        (info / "entry_points.txt").write_text("[vllm.general_plugins]\nplaces = places:install\n")
        self.variables = {
            "PLACES_FOLDER": self._folder,
            "PYTHONPATH": f"{environments.HERE / 'plugins'}:{self._folder}",
        }

    @contextlib.contextmanager
    def recording(self):
        (self._folder / "record").touch()
        time.sleep(_NOTICE_SECONDS)
        yield
        (self._folder / "record").unlink()
        time.sleep(_NOTICE_SECONDS)

    def recorded(self):
        lines = (line for file in self._folder.glob("seen-*") for line in file.read_text().splitlines())
        return sorted({Place(*json.loads(line)) for line in lines})

    def block(self, place):
        (self._folder / "struck").unlink(missing_ok=True)
        draft = self._folder / "draft"
        draft.write_text(json.dumps(place._asdict()))
        draft.rename(self._folder / "block")

    def struck(self):
        """When the first call was blocked, in seconds since the epoch; None until then."""
        file = self._folder / "struck"
        return float(text) if file.exists() and (text := file.read_text()) else None

    def release(self):
        (self._folder / "block").unlink(missing_ok=True)
