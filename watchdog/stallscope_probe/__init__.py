"""The part of stallscope that runs inside vLLM. It uses the standard library alone."""

import os

__version__ = "0.3.0"

# A child of vLLM's logger, so that the probe's lines have vLLM's format and destination.
LOGGER = "vllm.stallscope"


def is_turned_off(setting: str | None) -> bool:
    """For a value of STALLSCOPE_PROBE. YAML makes `false` of an unquoted `off`."""
    return (setting or "").strip().lower() in ("off", "false", "no", "0")


def register() -> None:
    """The `vllm.general_plugins` entry point. vLLM may call it more than once in a process."""
    if is_turned_off(os.environ.get("STALLSCOPE_PROBE")):
        return
    try:
        from stallscope_probe.plugin import install

        install()
    except Exception:
        import logging

        logging.getLogger(LOGGER).exception("stallscope: the probe did not load; vLLM runs unwatched")
