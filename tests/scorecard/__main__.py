"""Measures stallscope on real vLLM: known faults, --places, --starts, --drill or --soak. Exits with 1 on a miss."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.scorecard import drills, faults, random_places, random_starts, soak
from tests.vllm import environments

parser = argparse.ArgumentParser(prog="scripts/scorecard", description=__doc__)
parser.add_argument("faults", nargs="*", metavar="FAULT", help=", ".join(faults.FAULTS))
parser.add_argument("--trials", type=int, default=4, help="how often to inject each fault")
parser.add_argument("--seed", type=int, default=0, help="with --places, --starts or --drill, the first of the seeds")
parser.add_argument("--places", type=int, metavar="COUNT", help="block this many random functions, one at a time")
parser.add_argument("--starts", type=int, metavar="COUNT", help="block this many random functions of a start")
parser.add_argument("--layout", choices=random_places.LAYOUTS, default="tp2", help="the server for --places")
parser.add_argument("--results", type=Path, metavar="FILE", help="keep the trials of --places here, and resume from it")
parser.add_argument("--stall-seconds", type=float, default=random_places.DEFAULT_STALL_SECONDS, help="for --places")
parser.add_argument("--soak", nargs="*", choices=soak.LAYOUTS, help="soak these layouts, or all of them")
parser.add_argument("--seconds", type=int, default=soak.SECONDS, help="the least time to soak each layout")
parser.add_argument("--drill", nargs="*", choices=drills.PARTS, help="run these parts of the drill's trial, or all")
parser.add_argument("--drills", type=int, default=20, metavar="COUNT", help="the seeds and the faults for --drill")
options = parser.parse_args()
if unknown := set(options.faults) - faults.FAULTS.keys():
    parser.error(f"there is no fault {unknown.pop()!r}; --help lists them")

environments.build(environments.CURRENT)
folder = Path(tempfile.mkdtemp(prefix="stallscope-scorecard-"))
print(f"Logs and incidents are in {folder}\n", file=sys.stderr)
if options.soak is not None:
    passed = soak.run(folder, options.seed, options.soak or list(soak.LAYOUTS), options.seconds)
elif options.drill is not None:
    passed = drills.run(folder, options.drill, options.seed, options.drills)
elif options.starts is not None:
    passed = random_starts.run(folder, options.seed, options.starts)
elif options.places is not None:
    seeds = range(options.seed, options.seed + options.places)
    results = options.results or folder / "trials.jsonl"
    passed = random_places.run(folder, options.layout, seeds, results, options.stall_seconds)
else:
    passed = faults.run(folder, options.seed, options.trials, options.faults)
print("Every target is met." if passed else "A target is missed.")
sys.exit(not passed)
