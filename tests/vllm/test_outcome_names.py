"""What the count of outcomes reads of vLLM, held against the source of each minor release that has a V1 engine."""

import ast

import pytest

from stallscope_probe.hooks.vllm import releases
from tests.vllm import sources

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module", params=sources.since("0.7.3"))
def source(request):
    return sources.Source(request.param)


def test_a_request_is_kept_under_the_id_with_which_it_is_added(source):
    add = source.find(releases.OUTPUT_PROCESSOR_MODULE, "OutputProcessor", "add_request")

    assert add.args.args[1].arg == "request"
    assert "request_id = request.request_id" in ast.unparse(add)
    assert "self.request_states[request_id] =" in ast.unparse(add)


def test_its_state_shows_its_tokens(source):
    state = ast.unparse(source.find(releases.OUTPUT_PROCESSOR_MODULE, "RequestState"))
    detokenizer = ast.unparse(source.find("vllm.v1.engine.detokenizer", "IncrementalDetokenizer"))

    assert all(f"self.{name} = " in state for name in ("is_prefilling", "detokenizer", "queue"))
    assert "self.token_ids" in detokenizer


def test_an_engine_marks_a_request_that_was_given_up(source):
    assert f"{releases.ABORTED} = " in ast.unparse(source.find("vllm.v1.request", "RequestStatus"))
