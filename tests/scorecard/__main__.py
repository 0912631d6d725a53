"""`scripts/scorecard [--trials N] [FAULT...]` and `scripts/scorecard --soak`. Exits with 1 if a target is missed."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.scorecard import faults, soak
from tests.vllm import environments

parser = argparse.ArgumentParser(prog="scripts/scorecard", description=__doc__)
parser.add_argument("faults", nargs="*", metavar="FAULT", help=", ".join(faults.FAULTS))
parser.add_argument("--trials", type=int, default=4)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--soak", action="store_true")
options = parser.parse_args()
if unknown := set(options.faults) - faults.FAULTS.keys():
    parser.error(f"there is no fault {unknown.pop()!r}; --help lists them")

environments.build(environments.CURRENT)
folder = Path(tempfile.mkdtemp(prefix="stallscope-scorecard-"))
print(f"Logs and incidents are in {folder}\n", file=sys.stderr)
passed = (
    soak.run(folder, options.seed) if options.soak else faults.run(folder, options.seed, options.trials, options.faults)
)
print("Every target is met." if passed else "A target is missed.")
sys.exit(not passed)
