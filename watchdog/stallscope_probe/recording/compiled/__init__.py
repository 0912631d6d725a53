"""The optional compiled twin of the hot path. It is used only if it loads here and passes a check of itself."""

import functools
import importlib.machinery
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Callable
from typing import Any, NamedTuple

from stallscope_probe import setting
from stallscope_probe.journal import layout
from stallscope_probe.journal.writer import Journal
from stallscope_probe.recording import call_sites
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import DEVICE, Function, Switch, threads

_INTERFACE = 1


class HotPath(NamedTuple):
    twins: Any
    """The module `twins`, or None where the Python path runs."""
    reason: str = ""
    """Why it does."""


@functools.cache
def hot_path() -> HotPath:
    machine = os.uname().machine
    file = os.path.join(os.path.dirname(__file__), f"hot_path.{machine}.abi3.so")
    if setting("PROBE") == "python":
        return HotPath(None, "STALLSCOPE_PROBE is python")
    if not os.path.exists(file):
        return HotPath(None, f"there is no compiled part for {machine}; install stallscope with a C compiler at hand")
    if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return HotPath(None, "this Python has no stable ABI")
    try:
        twins = _load(file)
    except Exception as error:
        return HotPath(None, f"the compiled part does not load ({type(error).__name__}: {str(error)[-120:]})")
    try:
        from stallscope_probe.recording.compiled import self_check

        if self_check.passes(twins.CompiledRecorder):
            type(threads).state_type = twins.CompiledThreadState
            was_foreground, threads.current = threads.current.foreground, twins.CompiledThreadState()
            threads.current.foreground = was_foreground
            return HotPath(twins)
    except Exception as error:
        return HotPath(None, f"the compiled part failed its check with {type(error).__name__}; please report this")
    return HotPath(None, "the compiled part failed its check; please report this")


def _load(file: str) -> Any:
    name = f"{__name__}.native.hot_path"
    loader = importlib.machinery.ExtensionFileLoader(name, file)
    native = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader, origin=file))
    if native.INTERFACE != _INTERFACE:
        raise ImportError("it was built for another release of the probe")
    native.set_up(layout, sys._getframe, threads, DEVICE)
    sys.modules[name] = native
    return importlib.import_module(f"{__name__}.twins")


class InPython:
    """Stands in for a compiled hook that has been pickled."""

    def __init__(self, reference: Function) -> None:
        for name in ("operation", "unless_recorded", "waiting", "working", "replaying", "counting_passes"):
            setattr(self, name, lambda args, kwargs: reference(*args, **kwargs))


def new_recorder(journal: Journal) -> Recorder:
    twins = hot_path().twins
    kind: Callable[[Journal], Recorder] = twins.CompiledRecorder if twins else Recorder
    return kind(journal)


def fastest(name: str, reference: Function, original: Function, switch: Switch, **fields: object) -> Function:
    """The compiled twin of a wrapper, if there is one. `reference` is that wrapper around `original`, in Python.

    The twin stays behind a Python function, which Dynamo can trace, Ray can copy, and pickle can find.
    """
    if (twins := hot_path().twins) is None or "torch" not in sys.modules:
        return reference
    twin = getattr(twins.Hook(reference=reference, original=original, hooks_switch=switch, **fields), name)
    is_compiling = sys.modules["torch"].compiler.is_dynamo_compiling

    if call_sites.is_wait_hook(reference):  # an exception is known to come from a wait by this one's code

        def hooked(*args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs) if is_compiling() else twin(args, kwargs)

        call_sites.note_wait_hook(hooked)
    else:

        def hooked(*args: Any, **kwargs: Any) -> Any:
            return reference(*args, **kwargs) if is_compiling() else twin(args, kwargs)

    return hooked
