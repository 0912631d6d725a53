"""How a program hands its result to the test."""

import json
import os
import time
from pathlib import Path


def hand_over(options, result):
    """Writes the result, and keeps the engine alive until the test has looked at it."""
    folder, rank = Path(options["results"]), os.environ.get("RANK", "0")
    (folder / f"draft{rank}").write_text(json.dumps(result))
    (folder / f"draft{rank}").rename(folder / f"result{rank}.json")
    while not (folder / "finish").exists():
        time.sleep(0.05)
