"""Puts a wrapper in the place of a function of vLLM's or torch's, once."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from stallscope_probe.state import Switch

Function = Callable[..., Any]
Decorator = Callable[[Function], Function]


class NothingToHook(Exception):
    """This release lacks something without which a family of hooks would record half the truth."""


def wrap(owner: Any, name: str, decorator: Decorator, *, purpose: str = "watch", required: bool = False) -> bool:
    """Returns whether there is such a function. One that is already wrapped for this purpose stays as it is."""
    original = getattr(owner, name, None)
    if original is None:
        if required:
            raise NothingToHook(f"{owner.__name__} has no {name}")
        return False
    purposes = getattr(original, "_stallscope", ())
    if purpose not in purposes:
        declared = inspect.getattr_static(owner, name, None) if isinstance(owner, type) else None
        kind = type(declared) if isinstance(declared, classmethod | staticmethod) else None
        original = declared.__func__ if declared and kind else original
        wrapper: Any = functools.wraps(original)(decorator(original))
        wrapper._stallscope = (*purposes, purpose)
        setattr(owner, name, kind(wrapper) if kind else wrapper)
    return True


def wrap_everywhere(module: Any, name: str, decorator: Decorator) -> None:
    """For a function that other modules of vLLM may have imported by name."""
    original = getattr(module, name, None)
    if wrap(module, name, decorator):
        for other_name, other in list(sys.modules.items()):
            if other_name.startswith("vllm.") and getattr(other, "__dict__", {}).get(name) is original:
                setattr(other, name, getattr(module, name))


def before(switch: Switch, action: Function) -> Decorator:
    """Calls `action(recorder, *arguments)` first."""

    def decorate(original: Function) -> Function:
        def hooked(*args: Any, **kwargs: Any) -> Any:
            if (recorder := switch.recorder) is not None:
                try:
                    action(recorder, *args, **kwargs)
                except Exception as error:
                    switch.fail(error)
            return original(*args, **kwargs)

        return hooked

    return decorate


def after(switch: Switch, action: Function) -> Decorator:
    """Calls `action(result, *arguments)` when the function has returned, with or without a journal."""

    def decorate(original: Function) -> Function:
        def hooked(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            try:
                action(result, *args, **kwargs)
            except Exception as error:
                switch.fail(error)
            return result

        return hooked

    return decorate


def on_assignment(switch: Switch, owner: type, actions: dict[str, Callable[[Any, Any], None]]) -> None:
    """Calls `action(instance, value)` when an attribute is set to something other than None.

    vLLM loads plugins in the middle of the calls that make its engine and its workers, too late to wrap those calls.
    """

    def decorate(original: Function) -> Function:
        def hooked(instance: Any, name: str, value: Any) -> None:
            original(instance, name, value)
            if name in actions and value is not None:
                with switch.guard():
                    actions[name](instance, value)

        return hooked

    wrap(owner, "__setattr__", decorate)
