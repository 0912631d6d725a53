"""Blocks several of vLLM's functions during one start, each at its first call and until it is released.

$START_BLOCKS_FOLDER/places lists them as [process, file, function, line]. When place N is reached, its process writes
the file `struck-N`, and waits for the test to write `released-N`.
"""

import functools
import json
import multiprocessing
import os
import sys
import threading
import time
from pathlib import Path


def held_by_the_test(folder, number):
    strike = {"pid": os.getpid(), "is_main_thread": threading.current_thread() is threading.main_thread()}
    (folder / f"draft-{number}").write_text(json.dumps(strike))
    (folder / f"draft-{number}").rename(folder / f"struck-{number}")
    released = str(folder / f"released-{number}")
    while not os.access(released, os.F_OK):
        time.sleep(0.05)


@functools.cache
def install():
    if "START_BLOCKS_FOLDER" not in os.environ:
        return
    folder, root = Path(os.environ["START_BLOCKS_FOLDER"]), os.path.dirname(sys.modules["vllm"].__file__) + "/"
    places = json.loads((folder / "places").read_text())
    numbers = {(process, root + file, function, line): n for n, (process, file, function, line) in enumerate(places)}
    functions = {function for _, _, function, _ in places}

    def on_call(frame, event, argument):
        if (code := frame.f_code).co_qualname in functions:
            for line in (code.co_firstlineno, 0):  # 0 stands for any line
                key = multiprocessing.current_process().name, code.co_filename, code.co_qualname, line
                if (number := numbers.pop(key, None)) is not None:
                    held_by_the_test(folder, number)

    threading.settrace(on_call)
    sys.settrace(on_call)
