"""Records which of vLLM's functions run, and blocks any one of them until it is released.

tests/vllm/places.py loads this plugin and gives it orders, through files in $PLACES_FOLDER:

- While `record` exists, each process appends the functions that it enters to `seen-<pid>`.
- While `block` names a function and a process, every call of it there waits. The first one writes its time to `struck`.

A trace function sees the calls, so no function needs to be known, or even defined, beforehand.
"""

import asyncio
import functools
import gc
import inspect
import json
import multiprocessing
import os
import sys
import threading
import time
import types
from pathlib import Path

_POLL_SECONDS = 0.05


class _State:
    root = ""
    seen = None
    """The code objects entered so far, while recording."""
    order = None
    line = None
    """The first line of the function to block, which is the quickest thing to compare."""
    released = threading.Event()
    replaced = ()


def _on_call(frame, event, argument):
    code = frame.f_code
    if _State.seen is not None:
        _State.seen.add(code)
    if code.co_firstlineno == _State.line and _is_ordered(code):
        held_by_the_test(_State.released)


def _is_ordered(code):
    order = _State.order
    return bool(order) and (code.co_qualname, code.co_filename) == (order["function"], _State.root + order["file"])


def held_by_the_test(released):
    _note_strike()
    released.wait()


async def awaits_the_test(released):
    _note_strike()
    while not released.is_set():
        await asyncio.sleep(_POLL_SECONDS)


def _note_strike():
    if not (struck := _file("struck")).exists():
        struck.write_text(str(time.time()))


def _make_it_await(function, released):
    """Gives a coroutine function a body that awaits its release and then calls the old one. The event loop goes on."""
    code = function.__code__
    original = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    original.__kwdefaults__ = function.__kwdefaults__
    cells = ", ".join(f"cell{number}" for number in range(len(code.co_freevars)))
    is_generator = code.co_flags & inspect.CO_ASYNC_GENERATOR
    call = (
        "async for item in original(*args, **kwargs): yield item"
        if is_generator
        else "return await original(*args, **kwargs)"
    )
    source = f"""
def outer({cells}):
    async def body(*args, **kwargs):
        [{cells}]
        gate, original = "HOLE"
        await gate()
        {call}
    return body.__code__
"""
    exec(source, names := {})
    body = names["outer"](*code.co_freevars)
    filling = functools.partial(awaits_the_test, released), original
    function.__code__ = body.replace(
        co_consts=tuple(filling if constant == "HOLE" else constant for constant in body.co_consts),
        co_name=code.co_name,
        co_qualname=code.co_qualname,
        co_filename=code.co_filename,
        co_firstlineno=code.co_firstlineno,
    )
    return function, code


def _obey(order):
    _State.line = None
    for function, code in _State.replaced:
        function.__code__ = code
    _State.released.set()
    _State.order, _State.released, _State.replaced = order, threading.Event(), ()
    if order is None:
        return
    if order["awaits"]:
        functions = [found for found in _all_objects() if type(found) is types.FunctionType]
        ordered = (f for f in functions if f.__code__.co_firstlineno == order["line"] and _is_ordered(f.__code__))
        _State.replaced = [_make_it_await(function, _State.released) for function in ordered]
    if not _State.replaced:  # a nested coroutine function does not exist between requests, so it blocks its loop
        _State.line = order["line"]


def _all_objects():
    """vLLM freezes the heap once it has started, which hides it from `gc.get_objects`."""
    gc.unfreeze()
    objects = gc.get_objects()
    gc.freeze()
    return objects


def _file(name):
    return Path(os.environ["PLACES_FOLDER"], name)


def _follow_orders(written):
    process = multiprocessing.current_process().name
    try:
        order = json.loads(_file("block").read_text())
    except FileNotFoundError:
        order = None
    if (order := order if order and order["process"] == process else None) != _State.order:
        _obey(order)
    entered = set(_State.seen or ()) - written
    if not _file("record").exists():
        _State.seen = None
    elif _State.seen is None:
        _State.seen = set()
    written |= entered
    if own := [
        code for code in entered if code.co_filename.startswith(_State.root) and code.co_flags & inspect.CO_OPTIMIZED
    ]:
        with _file(f"seen-{os.getpid()}").open("a") as file:
            for code in own:
                is_async = bool(code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR))
                place = [process, code.co_filename.removeprefix(_State.root), code.co_qualname, code.co_firstlineno]
                file.write(json.dumps([*place, is_async]) + "\n")


def _start():
    def run():
        sys.settrace(None)
        while True:
            time.sleep(_POLL_SECONDS)
            _follow_orders(written)

    written, _State.seen, _State.order, _State.line = set(), None, None, None
    _follow_orders(written)
    threading.Thread(target=run, name="places", daemon=True).start()


@functools.cache
def install():
    if "PLACES_FOLDER" not in os.environ:
        return
    _State.root = os.path.dirname(sys.modules["vllm"].__file__) + "/"
    bootstrap = multiprocessing.process.BaseProcess._bootstrap

    def bootstrap_forked(process, *args, **kwargs):
        """A forked child has its name only from here on."""
        multiprocessing.process._current_process = process
        _start()
        return bootstrap(process, *args, **kwargs)

    multiprocessing.process.BaseProcess._bootstrap = bootstrap_forked
    _start()
    threading.settrace(_on_call)
    sys.settrace(_on_call)
