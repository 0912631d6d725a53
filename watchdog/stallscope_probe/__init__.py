"""The part of stallscope that runs inside vLLM. It uses the standard library alone."""

import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

__version__ = "0.3.0"

# A child of vLLM's logger, so that the probe's lines have vLLM's format and destination.
LOGGER = "vllm.stallscope"

_ON, _OFF = ("on", "true", "yes", "1"), ("off", "false", "no", "0")  # YAML makes `false` of an unquoted `off`


class _Choices(NamedTuple):
    default: str
    if_mistyped: str
    """The value that does least to vLLM while it keeps what the user may have wanted."""
    values: tuple[str, ...] = ("on", "off")


_SETTINGS = {
    "PROBE": _Choices("on", "observe", ("on", "off", "observe", "python")),
    "DEVICE_MARKS": _Choices("on", "off"),
    "AUTOSTART": _Choices("off", "off"),
}


def setting(name: str, variables: Mapping[str, str] = os.environ) -> str:
    """The value in effect for PROBE, PATCHES, DEVICE_MARKS or AUTOSTART. PATCHES gives `auto`, `off` or a list."""
    if name in ("PATCHES", "DEVICE_MARKS") and setting("PROBE", variables) in ("off", "observe"):
        return "off"
    value = _normalised(variables.get(f"STALLSCOPE_{name}"))
    if name == "PATCHES":
        return "auto" if value in ("", "on") else value
    choices = _SETTINGS[name]
    return value if value in choices.values else choices.if_mistyped if value else choices.default


def rescues() -> bool:
    """Whether the probe carries out a sidecar's orders."""
    return os.environ.get("STALLSCOPE_ON_HANG") == "rescue" and setting("PROBE") not in ("off", "observe")


def mistakes(variables: Mapping[str, str] = os.environ) -> Iterator[str]:
    """A sentence for each of the probe's settings whose value is not understood."""
    for name, choices in _SETTINGS.items():
        if _normalised(given := variables.get(f"STALLSCOPE_{name}")) not in ("", *choices.values):
            advice = f"Use one of: {', '.join(choices.values)}"
            yield (
                f"STALLSCOPE_{name} has the unknown value {given!r}, so it is treated as {choices.if_mistyped}. "
                f"{advice}."
            )


def _normalised(value: str | None) -> str:
    value = (value or "").strip().lower()
    return "on" if value in _ON else "off" if value in _OFF else value


def register() -> None:
    """The `vllm.general_plugins` entry point. vLLM may call it more than once in a process."""
    try:
        from stallscope_probe.hooks.vllm import frontend_choice

        frontend_choice.declare_neutral()  # also when the probe is off, since vLLM still sees its entry point
        if setting("PROBE") == "off":
            return
        from stallscope_probe.plugin import install

        install()
    except Exception:
        import logging

        logging.getLogger(LOGGER).exception("stallscope: the probe did not load; vLLM runs unwatched")
