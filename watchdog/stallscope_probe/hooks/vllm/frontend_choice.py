"""Keeps the probe from changing which front end vLLM chooses.

From 0.36.0, VLLM_USE_RUST_FRONTEND=auto falls back to the Python front end if any plugin is installed, since the plugin
may change that front end. vLLM lists the plugins that do not, and the probe is such a one.
"""

import sys

_MODULE = "vllm.entrypoints.launchers.frontend_selection"
_NEUTRAL_PLUGINS = "_FRONTEND_NEUTRAL_GENERAL_PLUGINS"
_PROBE = ("stallscope", "stallscope")  # its distribution and its entry point


def declare_neutral() -> None:
    """`vllm serve` imports that module before it loads plugins, and chooses afterwards."""
    module = sys.modules.get(_MODULE)
    if isinstance(plugins := getattr(module, _NEUTRAL_PLUGINS, None), frozenset):
        setattr(module, _NEUTRAL_PLUGINS, plugins | {_PROBE})
