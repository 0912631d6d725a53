import contextlib

import pytest

from tests.peers import two_nodes
from tests.support.namespaces import NEEDS_ROOT
from tests.support.processes import has_evidence, ranks

pytestmark = [pytest.mark.slow, pytest.mark.needs("ip")]


@NEEDS_ROOT
def test_a_cut_link_gives_unknown_and_both_nodes_prove_a_skew_with_both_stacks(tmp_path):
    with contextlib.ExitStack() as stack:
        nodes, sidecars = two_nodes.start(stack, tmp_path, healthy_steps=400)
        for sidecar in sidecars:
            assert len(ranks(sidecar.status_becomes("healthy", 90))) == 2

        nodes[0].run("ip link set sidecars down")
        for sidecar in sidecars:
            diagnosis = sidecar.status_becomes("unknown")
            assert diagnosis["blind_spots"][0].startswith("The peer 10.0.2.")
            sidecar.until(lambda sidecar=sidecar: sidecar.metric("status", status="unknown") == [1])
            assert (sidecar.metric("source_up", source="peers"), sidecar.incidents()) == ([0], [])
        nodes[0].run("ip link set sidecars up")

        for sidecar in sidecars:
            diagnosis = sidecar.diagnosis_when(lambda each: has_evidence(each) and each["status"] == "hung", 90)
            finding = diagnosis["findings"][0]
            assert (finding["verdict"], finding["confidence"], finding["culprits"]) == (
                "step_skew",
                "proved",
                ["rank1"],
            )
            assert [each["stack_source"] for each in ranks(diagnosis)] == ["py-spy"] * 2
            assert len(sidecar.incidents()) == 1
