"""Imports vLLM's GPU modules under the probe, and prints the parameters of each function in the probe's table."""

import importlib
import inspect
import json

import torch

from stallscope_probe import register
from stallscope_probe.hooks.vllm import releases
from stallscope_probe.recording import state


def describe(owner, name):
    function = getattr(owner, name, None)
    return function and {"hooked": hasattr(function, "_stallscope"), "takes": [*inspect.signature(function).parameters]}


register()
owners = {"CUDAGraph": (torch.cuda.CUDAGraph, ("capture_begin", "capture_end", "replay"))}
sources = {}
tables = {**releases.COMMUNICATORS, releases.MOE_MODULE: {releases.MOE_KERNEL: ("is_dp_ep", releases.MOE_CALLS)}}
for module, classes in tables.items():
    for name, (attribute, calls) in classes.items():
        if importlib.util.find_spec(module) and (owner := getattr(importlib.import_module(module), name, None)):
            owners[name] = owner, calls
            sources[name] = any(f"self.{attribute} =" in inspect.getsource(each) for each in owner.__mro__[:-1])
found = {f"{name}.{method}": describe(owner, method) for name, (owner, calls) in owners.items() for method in calls}
print(json.dumps({"functions": found, "has_attribute": sources, "failure": state.OPERATIONS.failure}))
