"""`scripts/benchmark [NAME...]` prints a table. Run it on a quiet machine."""

import sys
import tempfile
import traceback
from pathlib import Path

from tests.benchmarks import of_history, of_probe, of_recovery, of_requests, of_rescue, of_sidecar, of_speed
from tests.vllm import environments

BENCHMARKS = {
    "collective": of_probe.collective,
    "graph": of_probe.graph,
    "step": of_probe.step,
    "request": of_requests.request,
    "tokens": of_probe.tokens,
    "sidecar": of_sidecar.sidecar,
    "peers": of_sidecar.peers,
    "rules": of_sidecar.the_rules,
    "hang": of_speed.hang,
    "bugs": of_speed.bugs,
    "nodes": of_speed.nodes,
    "pid": of_speed.by_pid,
    "explain": of_speed.explain,
    "recovery": of_recovery.recovery,
    "rescue-skew": of_rescue.skew,
    "rescue-death": of_rescue.death,
    "rescue-stall": of_rescue.stall,
    "rescue-replicas": of_rescue.replicas,
    "history": of_history.history,
}

names = sys.argv[1:] or list(BENCHMARKS)
if not BENCHMARKS.keys() >= set(names):
    sys.exit(f"Choose among: {' '.join(BENCHMARKS)}")
if {"tokens", "hang", "pid", "recovery"} & set(names) or any(name.startswith("rescue") for name in names):
    environments.build(environments.CURRENT)
print("| figure | measured | target | met |\n|---|---|---|---|")
broken = []
for name in names:
    try:
        with tempfile.TemporaryDirectory() as folder:
            for row in BENCHMARKS[name](Path(folder)):
                print(row, flush=True)
    except Exception:
        traceback.print_exc()
        broken.append(name)
sys.exit(f"These did not finish: {' '.join(broken)}" if broken else 0)
