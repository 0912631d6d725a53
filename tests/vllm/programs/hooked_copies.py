"""Does to all that the probe has hooked what Ray and multiprocessing do, and prints what fails only for the hook."""

import contextlib
import importlib
import inspect
import json
import pickle
import sys
from unittest import mock

import cloudpickle
import torch  # noqa: F401  # vLLM has always imported it before it loads a plugin

from stallscope_probe import plugin, register


def forwarder(method):
    def forward(*args):
        return method(*args)

    return forward


def as_ray_makes_an_actor(owner):
    """A subclass that travels by value, with a copy of each method."""
    forwarders = {name: forwarder(each) for name, each in inspect.getmembers(owner, inspect.isfunction)}
    pickle.loads(cloudpickle.dumps(type(owner)("Actor", (owner,), {**forwarders, "__module__": "__main__"})))


def works(action, subject):
    try:
        action(subject)
    except Exception:
        return False
    return True


def is_itself_after(dumps):
    def check(subject):
        assert pickle.loads(dumps(subject)) == subject

    return check


with mock.patch.object(plugin, "when_imported", wraps=plugin.when_imported) as watched:
    register()
owners = set()
for name in {call.args[0] for call in watched.call_args_list}:
    with contextlib.suppress(ImportError, NameError):  # without Ray, one of vLLM's modules raises the latter
        module = importlib.import_module(name)
        owners |= {module, *(each for each in vars(module).values() if inspect.isclass(each))}

checks = {"pickle": is_itself_after(pickle.dumps), "cloudpickle": is_itself_after(cloudpickle.dumps)}
checked, failed = [], []
for owner in owners:
    ours = {name: each for name, each in vars(owner).items() if type(each).__module__.startswith("stallscope")}
    hooks = [name for name, each in vars(owner).items() if inspect.isroutine(each) and hasattr(each, "_stallscope")]
    for name in hooks:
        hook, label = getattr(owner, name), f"{owner.__name__}.{name}"
        checked.append(label)
        failed += [f"{label}: {what}" for what, check in checks.items() if not works(check, hook)]
        if works(inspect.signature, original := inspect.unwrap(hook)) and not inspect.ismethod(hook):
            failed += [f"{label}: signature"] * (inspect.signature(hook) != inspect.signature(original))
    if inspect.isclass(owner) and (hooks or ours):
        checked.append(owner.__name__)
        failed += [f"{owner.__name__}: actor"] * (not works(as_ray_makes_an_actor, owner))
json.dump({"checked": checked, "failed": failed}, sys.stdout)
