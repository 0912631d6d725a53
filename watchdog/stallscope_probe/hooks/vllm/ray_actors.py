"""Takes the driver's settings to its Ray actors, which inherit their environment from the cluster."""

import json
import os
from typing import Any

from stallscope_probe.hooks.vllm import releases
from stallscope_probe.recording.state import STOPS
from stallscope_probe.wrapping import after, wrap_everywhere

# vLLM would overwrite a node's own settings with those that it copies, so they travel together under another name.
_CARRIER = "STALLSCOPE_FROM_DRIVER"
_CARRIED = tuple(f"STALLSCOPE_{name}" for name in ("LAUNCH", "SUPERVISOR", "DIR", "PATCHES", "DEVICE_MARKS", "PROBE"))
_DEPLOYMENT = "STALLSCOPE_DEPLOYMENT"
_NODE_MANAGER = "RAY_RAYLET_PID"


def offer(deployment: str) -> None:
    """An actor cannot work the name out, since it has not the server's command line."""
    settings = {name: os.environ[name] for name in _CARRIED if name in os.environ}
    os.environ[_CARRIER] = json.dumps({**settings, _DEPLOYMENT: deployment})


def watch_copied_variables(module: Any) -> None:
    wrap_everywhere(module, releases.RAY_VARIABLES, after(STOPS, lambda names, *args, **kwargs: names.add(_CARRIER)))


def is_actor() -> bool:
    return os.environ.get(_NODE_MANAGER) == str(os.getppid())


def accept() -> None:
    """In a Ray actor, takes what its node has not set. Any other program has merely inherited the variable."""
    if _NODE_MANAGER in os.environ:
        offered = json.loads(os.environ.get(_CARRIER, "{}"))
        for name in offered.keys() & {*_CARRIED, _DEPLOYMENT}:
            os.environ.setdefault(name, offered[name])
