"""Each hangs and is named without its patch, and serves with it."""

import json
import time

import pytest

from tests.support.processes import stallscope
from tests.vllm.environments import COMPILING, CURRENT
from tests.vllm.known_bugs import assert_no_incident, diagnosis_of_hang, eagle, on, patch_states
from tests.vllm.servers import DEV_MODE, EAGER, TP_ASYNC, Program, Server

SMALL = [*EAGER, "--dtype", "float32", "--max-model-len", "1024", "--max-num-batched-tokens", "1024"]
VARIABLES = {"VLLM_CPU_KVCACHE_SPACE": "1", "TORCHDYNAMO_DISABLE": "1"}
EITHER_WAY = pytest.mark.parametrize("patches", ["off", "auto"])


def assert_is_named(server, bug):
    diagnosis = server.diagnosis_when(lambda each: each["findings"] and each["findings"][0]["known_bug"])
    assert (diagnosis["findings"][0]["known_bug"], patch_states(diagnosis)[bug]) == (bug, "off")
    assert listed(diagnosis)[bug] == "exposed"
    server.until(lambda: server.get("/ready").status_code == 503)
    return diagnosis


def assert_is_patched(server, bug):
    assert server.complete()
    diagnosis = assert_no_incident(server)
    assert (patch_states(diagnosis)[bug], listed(diagnosis)[bug]) == ("applied", "patched")


def listed(diagnosis):
    return {each["id"]: each["exposure"] for each in diagnosis["deployments"][0]["known_bugs"]}


@on("0.19.1+cpu")
@EITHER_WAY
def test_a_lost_wakeup(tmp_path, release, patches):
    flags = ["-tp", "2", "--no-async-scheduling", *SMALL]
    with Server(tmp_path, flags, release=release, variables=VARIABLES, faults=True, patches=patches) as server:
        server.complete()
        time.sleep(2)  # until the workers sleep
        server.order("lose_wakeup", 0)
        request = server.complete_in_background(tokens=8)
        server.struck()

        if patches == "off":
            diagnosis = assert_is_named(server, "shm-lost-wakeup")
            assert diagnosis["findings"][0]["culprits"] == ["rank0"]  # the engine awaits its reply
        else:
            assert request.text()
            assert_is_patched(server, "shm-lost-wakeup")


@on("0.27.1+cpu", "0.19.1+cpu")
@EITHER_WAY
def test_a_request_that_needs_the_reserved_block(tmp_path, release, patches):
    flags = [*SMALL, "--num-gpu-blocks-override", "8", "--block-size", "128"]
    flags += ["--no-async-scheduling"] * (release == "0.19.1+cpu")  # there, it needs CUDA
    with Server(tmp_path, flags, release=release, variables=VARIABLES, patches=patches) as server:
        assert server.complete()
        long, short = server.complete_in_background("w9 " * 1000, 8), server.complete_in_background(tokens=8)

        if patches == "auto":
            assert short.text()
            for refused in (long, server.complete_in_background("w9 " * 1000, 8, stream=True)):
                response = refused.connection.getresponse()
                assert response.status == 400
                assert "The prompt has 1000 tokens, but the KV cache has room for 896" in response.read().decode()
            for least in (0, 100):
                growing = server.complete_in_background("w9 " * 880, 100, min_tokens=least).answer()
                assert growing["choices"][0]["finish_reason"] == "length"
                assert growing["usage"]["total_tokens"] == 897
            assert_is_patched(server, "kv-null-block")
            return
        diagnosis = assert_is_named(server, "kv-null-block")
        checked = stallscope(
            "check", "--json", "--", *server.process.args[server.process.args.index("--") + 1 :], env=server.env
        )
        assert (
            listed(diagnosis).keys() >= {each["id"] for each in json.loads(checked.stdout)["bugs"]} >= {"kv-null-block"}
        )
        explained = json.loads(stallscope("explain", "--json", tmp_path / "log").stdout)
        assert listed(explained)["kv-null-block"] == "exposed"


@on("0.27.1+cpu")
@pytest.mark.thorough
@pytest.mark.parametrize("has_engine_process", ["0", "1"])
def test_a_script_goes_on_after_a_prompt_that_needs_the_reserved_block(tmp_path, release, has_engine_process):
    llm = {"enforce_eager": True, "dtype": "float32", "max_model_len": 1024, "max_num_batched_tokens": 1024}
    llm |= {"num_gpu_blocks_override": 8, "block_size": 128}
    short, at_least_100 = {"max_tokens": 8}, {"max_tokens": 100, "min_tokens": 100}
    requests = [([1000], short), ([5], short), ([5, 897], short), ([896], short), ([880], at_least_100)]
    variables = VARIABLES | {"VLLM_ENABLE_V1_MULTIPROCESSING": has_engine_process}
    with Program(tmp_path, "long_prompts.py", {"llm": llm, "requests": requests}, release, None, variables) as script:
        alone, after_it, in_a_batch, longest, capped = script.result()["outcomes"]

        assert alone.startswith("The prompt has 1000 tokens, but the KV cache has room for 896.")
        assert in_a_batch.startswith("The prompt has 897 tokens")
        assert [after_it, longest, capped] == [[8], [1], [17]]
        assert_no_incident(script)


def resume_late(server):
    server.complete(replica=0)
    server.await_idle()
    server.order("delay_resume", 1)
    resume = server.post("/resume")
    server.struck()
    return resume, server.complete_in_background(tokens=8, replica=1)


DP = ["-dp", "2", "--api-server-count", "1", "--load-format", "dummy", *SMALL]


@on(COMPILING)
@EITHER_WAY
def test_a_second_resume(tmp_path, release, patches):
    with Server(tmp_path, DP, "moe", release, VARIABLES | DEV_MODE, faults=True, patches=patches) as server:
        resume, request = resume_late(server)

        if patches == "off":
            assert_is_named(server, "dp-duplicate-resume")
            return
        assert (bool(request.text()), bool(resume.answer())) == (True, True)
        server.post("/pause?mode=keep").answer()
        held = server.complete_in_background(tokens=8)
        server.post("/resume").answer()
        assert held.text()
        assert_is_patched(server, "dp-duplicate-resume")


@on("0.25.1+cpu")
@EITHER_WAY
def test_draft_counts_by_batch_size(tmp_path, release, patches):
    drafter = eagle(3, num_speculative_tokens_per_batch_size=[[1, 1, 3], [2, 8, 1]])
    flags = [*DP, "--speculative-config", json.dumps(drafter)]
    with Server(tmp_path, flags, "moe", release, VARIABLES, patches=patches) as server:
        alone = server.complete(tokens=40, replica=0)
        requests = [server.complete_in_background(tokens=40, replica=replica) for replica in (0, 1, 1, 1)]

        if patches == "off":
            finding = diagnosis_of_hang(server)["findings"][0]
            assert (finding["confidence"], finding["known_bug"]) == ("proved", "dp-dynamic-draft-count")
            assert finding["culprits"] == ["rank1"]
        else:
            assert [request.text() for request in requests] == [alone] * 4
            assert_is_patched(server, "dp-dynamic-draft-count")


@on("0.27.1+cpu")
@EITHER_WAY
def test_loads_that_leave_no_block_for_their_drafts(tmp_path, release, patches):
    loads = {"kv_connector": "SlowOffloading", "kv_connector_module_path": "slow_loads", "kv_role": "kv_consumer"}
    flags = [*SMALL, "--max-model-len", "512", "--num-gpu-blocks-override", "5", "--block-size", "128"]
    flags += ["--kv-transfer-config", json.dumps(loads), "--speculative-config", json.dumps(eagle(3))]
    with Server(tmp_path, flags, release=release, variables=VARIABLES, patches=patches) as server:
        assert server.complete("w7 " * 500, 4)  # alone, one may take every block
        requests = [server.complete_in_background(word * 256, 8) for word in ("w8 ", "w9 ")]

        if patches == "off":
            server.until(lambda: server.get("/ready").status_code == 503)
            finding = (diagnosis := server.diagnose())["findings"][0]
            # kv-load-stranded looks the same, so it is listed and not named.
            assert (finding["verdict"], finding["known_bug"]) == ("engine_stalled", None)
            assert listed(diagnosis)["kv-load-draft-blocks"] == "possible"
        else:
            assert all(request.text() for request in requests)
            assert_is_patched(server, "kv-load-draft-blocks")


@on("0.27.1+cpu")
def test_a_restart_on_rank_0s_tuning(tmp_path, release):
    bug = "flashinfer-autotune-cache"
    flags = ["-tp", "2", "--load-format", "dummy", "--worker-cls", "tuner.Worker", *SMALL]
    variables = VARIABLES | {"VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR": tmp_path / "tuning"}

    def start(name, **settings):
        return Server(tmp_path / name, flags, "moe", release, variables, **settings)

    with start("first") as server:
        assert server.complete()
    with start("restart", waits=False) as server:
        assert server.status_becomes("hung", 120)["findings"][0]["known_bug"] == bug
    for name in ("patched", "patched-again"):
        with start(name, patches=f"auto,{bug}", on_hang="terminate") as server:
            assert_is_patched(server, bug)
            assert "the restart may hang" not in server.log


@on(CURRENT)
@pytest.mark.thorough
def test_when_asked_an_unreported_error_becomes_a_crash(tmp_path, release):
    with Server(tmp_path, TP_ASYNC, faults=True, patches="auto,worker-error-unreported") as server:
        assert_is_patched(server, "worker-error-unreported")
        server.order("raise", 1, after=7)
        request = server.complete_in_background()

        assert request.connection.getresponse().status == 500
        server.wait()
        [incident] = server.stored_incidents()
        assert incident["diagnosis"]["findings"][0]["culprits"] == ["rank1"]
        assert "ArithmeticError" in incident["summary"]
