"""Opens a front end's journal before vLLM has made its config, since a start can hang on that too.

Making the config downloads the model's own, and inspects the model in a child process.
"""

import argparse
import atexit
import os
import sys
from types import SimpleNamespace
from typing import Any

from stallscope_probe.hooks.vllm import identity, process, stops
from stallscope_probe.journal import folder
from stallscope_probe.recording.state import STOPS, Function
from stallscope_probe.wrapping import after, wrap

# With these, `vllm serve` prints a text or supervises other servers, and never makes a config itself.
_WITHOUT_A_CONFIG = ("-h", "--help", "--data-parallel-multi-port")


class _Journal:
    has_config = False


def open_for_vllm_serve() -> None:
    """Called when the plugin loads. `vllm serve` loads its plugins before it reads its arguments."""
    is_vllm_serve = os.path.basename(sys.argv[0]) == "vllm" and sys.argv[1:2] == ["serve"]
    arguments = [argument.replace("_", "-") if argument.startswith("--") else argument for argument in sys.argv[2:]]
    if is_vllm_serve and process.is_launcher() and not any(flag.startswith(_WITHOUT_A_CONFIG) for flag in arguments):
        parser = argparse.ArgumentParser("vllm", add_help=False, allow_abbrev=False)
        parser.add_argument("--served-model-name", nargs="?")
        parser.add_argument("--model", nargs="?", default=next((a for a in arguments[:1] if a[:1] != "-"), None))
        _open(parser.parse_known_args(arguments)[0])


def watch_config(module: Any) -> None:
    wrap(module.EngineArgs, "create_engine_config", _opening, purpose="early start")
    wrap(module.EngineArgs, "create_engine_config", after(STOPS, _keep), purpose="config")


def _opening(original: Function) -> Function:
    def hooked(engine_args: Any, *args: Any, **kwargs: Any) -> Any:
        with STOPS.guard():
            _open(engine_args)
        return original(engine_args, *args, **kwargs)

    return hooked


def _open(arguments: Any) -> None:
    """The name is the one that the config will give, unless the model is named in a file."""
    if process.current() is None and (recorder := process.join("frontend", can_log=False)):
        name = identity.deployment_name(SimpleNamespace(model_config=arguments))
        recorder.journal.add_fact("identity", deployment=name, port=identity.http_port())
        stops.watch_process(recorder)
        atexit.register(_remove_without_config)


def _keep(*args: Any, **kwargs: Any) -> None:
    _Journal.has_config = True


def _remove_without_config() -> None:
    """A mistyped command never was a deployment, and must not count as one that has stopped beside one that serves."""
    if not _Journal.has_config and (recorder := process.current()) and recorder.roles == ["frontend"]:
        folder.remove(recorder.journal.folder, recorder.journal.name)
