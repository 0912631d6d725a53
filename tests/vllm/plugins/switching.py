"""Takes the probe's hooks out of an idle vLLM and puts them back, for the benchmark of the token rate.

Each process listens on a socket in $SWITCH_FOLDER.
"""

import contextlib
import ctypes
import functools
import gc
import inspect
import os
import socket
import sys
import threading
import types
from pathlib import Path

_as_method = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("PyInstanceMethod_New", ctypes.pythonapi))


def turn(folder, on):
    for path in folder.glob("*.switch"):
        with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(ConnectionRefusedError):
            connection.connect(str(path))  # refused by a helper process that has ended
            connection.sendall(bytes([on]))
            assert connection.recv(1)


def _without_hooks(function):
    while type(function) is types.FunctionType and "/stallscope_probe/" in function.__code__.co_filename:
        if not hasattr(function, "__wrapped__"):
            break
        function = function.__wrapped__
    return function


@functools.cache
def _hooks(packages):
    modules = [each for name, each in list(sys.modules.items()) if name.startswith(packages)]
    classes = {value for module in modules for value in list(vars(module).values()) if issubclass(type(value), type)}
    found = []
    for owner in (*modules, *classes):
        for name, hooked in list(vars(owner).items()):
            if (bare := _without_hooks(hooked)) is not hooked:
                is_native_method = type(bare) is types.BuiltinFunctionType and owner in classes
                found.append((owner, name, (_as_method(bare) if is_native_method else bare, hooked)))
    return found


def set_hooks(on, packages):
    for owner, name, functions in _hooks(packages):
        setattr(owner, name, functions[on])


@functools.cache
def _asgi_wrappers():
    """Each uvicorn config, with its app without and with the probe's wrapper. A new connection takes the one set."""
    configs = (found for found in gc.get_objects() if type(found).__module__ == "uvicorn.config")
    wrapped = (config for config in configs if inspect.isfunction(getattr(config, "loaded_app", None)))
    return [
        (config, (inspect.getclosurevars(config.loaded_app).nonlocals["app"], config.loaded_app)) for config in wrapped
    ]


def _obey(listener):
    while True:
        with listener.accept()[0] as connection:
            [on] = connection.recv(1)
            set_hooks(on, ("vllm", "torch"))
            for config, apps in _asgi_wrappers():
                config.loaded_app = apps[on]
            connection.sendall(b".")


@functools.cache
def install():
    if folder := os.environ.get("SWITCH_FOLDER"):
        listener = socket.create_server(str(Path(folder, f"{os.getpid()}.switch")), family=socket.AF_UNIX)
        threading.Thread(target=_obey, args=(listener,), daemon=True).start()
