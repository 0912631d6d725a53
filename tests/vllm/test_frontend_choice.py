"""VLLM_USE_RUST_FRONTEND=auto, which gives up the Rust front end for any plugin that vLLM does not know."""

import re

import pytest

from tests.support.processes import until
from tests.vllm.servers import START_SECONDS, TP, Server

pytestmark = [pytest.mark.release("0.36.0"), pytest.mark.thorough]


@pytest.mark.parametrize("probe", ["on", "off"])
def test_the_probe_is_no_reason_to_fall_back_to_python(tmp_path, probe):
    variables = {"VLLM_USE_RUST_FRONTEND": "auto", "STALLSCOPE_PROBE": probe}
    with Server(tmp_path, TP, release="0.36.0", variables=variables, waits=False) as server:
        choice = until(lambda: re.search(r"Frontend selection: .*\n", server.log), START_SECONDS, lambda: server.log)

    # The tests' own plugins are such a reason, so vLLM lists what it objects to.
    assert ("general-plugin: " in choice[0], "stallscope" in choice[0]) == (True, False), choice[0]
