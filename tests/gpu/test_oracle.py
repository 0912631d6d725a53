"""stallscope proves a divergence exactly when the ranks' kernel logs disagree, and names the first one."""

import shutil
import time
from collections import Counter
from pathlib import Path

import pytest

from stallscope import rules
from stallscope.sources.folder import JournalFolder
from stallscope.watch.snapshot_reader import SnapshotReader
from tests.gpu.schedules import schedule
from tests.vllm.environments import CURRENT

pytestmark = pytest.mark.slow

_PATIENCE_SECONDS = 120


def case(release, layout, seeds, ray=False):
    marks = [pytest.mark.release(release), *[pytest.mark.thorough] * (len(seeds) > 40 or release != CURRENT)]
    name = f"{release}-{layout}{'-ray' * ray}-{len(seeds)}"
    return pytest.param(release, layout, seeds, ray, marks=marks, id=name)


def outcome(run, journals):
    """Reads the journals over and over while the ranks run. Gives the logs' first difference, and the first proof."""
    reader, proof = SnapshotReader(JournalFolder(journals), rules.Limits(stall_seconds=_PATIENCE_SECONDS)), None
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        is_done, judged = run.is_done(), [rules.assess(context) for context in reader.next()]
        proof = proof or next((each.findings[0] for each in judged if each.findings), None)
        if difference := run.first_difference():
            deadline = min(deadline, time.monotonic() + 10)
        if (difference and proof) or (
            is_done and not difference and (proof or [e.status for e in judged] == ["healthy"])
        ):
            return difference, proof
        time.sleep(0.01)
    assert difference, "the ranks neither finished, nor launched different kernels"
    return difference, proof


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("release", "layout", "seeds", "ray"),
    [
        case(CURRENT, "tp", range(40)),
        case(CURRENT, "ep", [*range(39), 147]),  # in 147 both hosts run on past the crossing
        case(CURRENT, "tp", range(40, 740)),
        case(CURRENT, "ep", range(40, 940)),
        case(CURRENT, "dp", range(400)),
        *(case("0.27.1+cpu", layout, range(60)) for layout in ("tp", "ep")),
        *(case("0.19.1+cpu", layout, range(60), ray) for layout in ("tp", "ep") for ray in (False, True)),
    ],
)
def test_a_proof_comes_exactly_when_the_kernel_logs_differ(pairs, journals, release, layout, seeds, ray):
    pair, tally = pairs(layout, release, ray), Counter()
    for seed in seeds:
        steps, backend = schedule(seed, layout, has_graphs=pair.has_graphs)
        folder = Path(journals, str(seed))
        run = pair.run(steps, folder, backend)

        difference, proof = outcome(run, folder)

        story = f"seed {seed}: {steps}\n{difference}\n{proof}"
        assert bool(difference) == bool(proof), story
        if difference:
            named = {(call.group, call.number) for call in difference}
            assert proof.confidence == "proved" and (proof.divergence.group, proof.divergence.number) in named, story
            if len(named) == 1:
                kinds = {name: side.kind for side in proof.divergence.sides for name in side.processes}
                assert all(kinds[f"rank{rank}"] in (call.kind, None) for rank, call in enumerate(difference)), story
        else:
            assert run.calls(0) == run.calls(1) != [], story
        tally[proof.verdict if proof else "equal"] += 1
        shutil.rmtree(folder)
    print(dict(tally))
    assert len(seeds) / 5 < tally["equal"] < len(seeds) * 4 / 5
