"""`stallscope check`, and the table that it shares with the sidecar and the docs."""

import json
import logging
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from stallscope.cli.main import app
from stallscope_probe.bugs import BUGS
from tests.known_bugs import page
from tests.support.sidecars import SteppedSidecar

MODELS = {
    "dense": {"model_type": "llama"},
    "moe": {"model_type": "qwen3_moe", "num_experts": 128},
    "swa": {"text_config": {"layer_types": ["sliding_attention", "full_attention"]}},
    "windowed": {"model_type": "mistral", "sliding_window": 512},
    "video": {"vision_config": {"depth": 2}, "video_token_id": 7, "text_config": {"linear_num_value_heads": 32}},
    "hybrid": {"vision_config": {"depth": 2}, "text_config": {"linear_num_value_heads": 32}},
}
EAGLE = """-sc '{"method": "eagle", "num_speculative_tokens": 3}'"""
DYNAMIC_DRAFTS = "dense -dp 2 -sc.method mtp -sc.num_speculative_tokens_per_batch_size [[1,8,3]]"
NIXL = """--kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'"""
ONE_MTP_TOKEN = "-sc.method mtp -sc.num_speculative_tokens 1"
EXTERNAL_V2 = "VLLM_USE_V2_MODEL_RUNNER=1 moe -dp 2 --distributed-executor-backend external_launcher"
TIGHT = "--block-size 128 --max-model-len 1K --num-gpu-blocks-override"

# By bug: a release that has it and one that does not; a launch that has it, its exposure, and one that does not.
LAUNCHES = {
    "medusa-tp": (
        "0.6.3",
        "0.10.0",
        "dense -tp 2 --speculative-model x-medusa",
        "exposed",
        "dense --speculative-model x-medusa",
    ),
    "eagle-dp-dummy-run": ("0.11.0", "0.12.0", f"dense -dp 2 {EAGLE}", "exposed", f"dense {EAGLE}"),
    "drafter-skipped-near-max-len": (
        "0.14.0",
        "0.25.0",
        f"dense -dp 2 {EAGLE}",
        "exposed",
        "dense -dp 2 -sc.method ngram",
    ),
    "external-launcher-empty-step": (
        "0.11.0",
        "0.11.1",
        "dense -dp 2 --distributed-executor-backend external_launcher",
        "exposed",
        "dense -dp 2",
    ),
    "shm-lost-wakeup": ("0.26.0", "0.27.0", "dense -tp 2", "exposed", "dense"),
    "worker-error-unreported": ("0.35.0", "0.6.3", "dense -pp 2", "note", "dense -dp 2"),
    "dp-pause-race": (
        "0.20.2",
        "0.21.0",
        "moe -dp 2 --enable-sleep-mode",
        "exposed",
        "dense -dp 2 --enable-sleep-mode",
    ),
    "dp-duplicate-resume": ("0.34.0", "0.35.0", "moe -dp 2 --enable-sleep-mode", "exposed", "moe -tp 2"),
    "dp-drain-latch": ("0.28.0", "0.29.0", "moe -dp 2", "possible", "dense -dp 2"),
    "dp-dynamic-draft-count": ("0.25.1", "0.26.0", DYNAMIC_DRAFTS, "exposed", f"dense -dp 2 {EAGLE}"),
    "kv-null-block": ("0.28.0", "0.29.0", f"dense {TIGHT} 8", "exposed", f"dense {TIGHT} 9"),
    "swa-admission-stall": (
        "0.19.1",
        "0.20.0",
        f"swa {TIGHT} 7",
        "exposed",
        f"swa {TIGHT} 7 --no-scheduler-reserve-full-isl",
    ),
    "kv-prefill-thrash": ("0.18.1", "0.19.0", "dense", "possible", "dense --no-enable-chunked-prefill"),
    "mamba-align-livelock": (
        "0.27.1",
        "0.28.0",
        "hybrid --enable-prefix-caching",
        "exposed",
        "hybrid --no-enable-prefix-caching",
    ),
    "kv-load-overcommit": ("0.22.1", "0.23.0", f"dense {NIXL}", "possible", "dense"),
    "kv-load-draft-blocks": ("0.30.0", "0.31.0", f"dense {NIXL} {EAGLE}", "possible", f"dense {NIXL}"),
    "kv-load-stranded": ("0.30.0", "0.31.0", "dense --kv-offloading-size 8", "possible", "dense"),
    "deferred-free-preemption": (
        "0.29.0",
        "0.30.0",
        f"dense {NIXL}",
        "possible",
        f"dense {NIXL} --no-async-scheduling",
    ),
    "flashinfer-topk-barrier": ("0.25.1", "0.26.0", "dense", "possible", "VLLM_USE_FLASHINFER_SAMPLER=0 dense"),
    "allreduce-fusion-world": (
        "0.23.0",
        "0.24.0",
        "dense -tp 2 -dp 2",
        "possible",
        "dense -tp 2 -dp 2 -cc.pass_config.fuse_allreduce_rms=false",
    ),
    "flashinfer-autotune-cache": (
        "0.31.0",
        "0.32.0",
        "moe -tp 2",
        "possible",
        "moe -tp 2 --no-enable-flashinfer-autotune",
    ),
    "flashinfer-gdn-prefill": ("0.25.0", "0.16.0", "hybrid", "possible", "hybrid --gdn-prefill-backend triton"),
    "async-eplb-nccl": (
        "0.23.0",
        "0.24.0",
        "moe --enable-eplb --eplb-config.communicator pynccl",
        "exposed",
        "moe --enable-eplb",
    ),
    "ray-compiled-graph": (
        "0.20.2",
        "0.21.0",
        "dense --distributed-executor-backend ray",
        "exposed",
        "VLLM_USE_RAY_V2_EXECUTOR_BACKEND=1 dense --distributed-executor-backend ray",
    ),
}


@pytest.fixture(autouse=True)
def _models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    for name, config in MODELS.items():
        Path(name).mkdir()
        Path(name, "config.json").write_text(json.dumps(config))


def run(*words, **variables):
    return CliRunner().invoke(app, ["check", *words], env=variables, catch_exceptions=False)


def check(version, launch, patches="off"):
    words = shlex.split(launch)
    variables = [word for word in words if word.startswith("VLLM_")]
    command = [*variables, "vllm", "serve", *words[len(variables) :]]
    done = run("--vllm", version, "--json", "--", *command, STALLSCOPE_PATCHES=patches)
    assert done.exit_code != 2, done.stderr
    return done.exit_code, {each["id"]: each["exposure"] for each in json.loads(done.stdout)["bugs"]}


@pytest.mark.parametrize("bug", [bug.id for bug in BUGS])
def test_a_launch_that_has_the_bug_and_two_that_do_not(bug):
    release, other_release, launch, exposure, other_launch = LAUNCHES[bug]

    found = [check(*each)[1].get(bug) for each in ((release, launch), (other_release, launch), (release, other_launch))]

    assert found == [exposure, None, None]


@pytest.mark.parametrize(
    "launch",
    [
        "moe --data-parallel-size=2 --enable_sleep_mode",
        "--model moe --data_parallel_size 2 --enable-sleep",
        "--enable-sleep-mode moe -dp=2 -dpl 1",
        "-dp 2 moe --enable-sleep-mode --served-model-name a b",
        "VLLM_SERVER_DEV_MODE=1 moe -dp 1 -dp 2",
        "--config launch.yaml -dp 2",
        "org/cached -dp 2 --weight-transfer-config.backend nccl",
    ],
)
def test_it_reads_a_line_as_vllm_does(launch):
    Path("launch.yaml").write_text("model: moe\r\ndata-parallel-size: 1\r\nenable_sleep_mode: true\r\n", "utf-8-sig")
    Path("hf/hub/models--org--cached/snapshots").mkdir(parents=True)
    Path("hf/hub/models--org--cached/snapshots/5e1f").symlink_to(Path("moe").absolute())

    assert check("0.34.0", launch) == (1, {"dp-duplicate-resume": "exposed"})


@pytest.mark.parametrize(
    ("launch", "patches", "expected"),
    [
        ("dense", "", (0, {})),
        ("moe -dp 2", "", (0, {"dp-duplicate-resume": "patched"})),
        ("moe -dp 2 --enable-elastic-ep", "", (3, {"dp-duplicate-resume": "possible"})),
        ("VLLM_PLUGINS=other moe -dp 2", "", (3, {"dp-duplicate-resume": "possible"})),
        (
            "absent -dp 2 --enable-sleep-mode --gdn-prefill-backend triton",
            "off",
            (3, {"dp-duplicate-resume": "possible"}),
        ),
        ("dense -tp 2", "", (0, {"worker-error-unreported": "note"})),
        ("dense -tp 2", "auto, worker-error-unreported", (0, {"worker-error-unreported": "patched"})),
    ],
)
def test_the_exit_status(launch, patches, expected):
    assert check("0.34.0", launch, patches) == expected


@pytest.mark.parametrize(
    ("bug", "version", "launch", "exposure"),
    [
        ("kv-null-block", "0.28.0", f"dense {TIGHT} 8", "patched"),
        ("kv-null-block", "0.28.0", f"swa {TIGHT} 8", "exposed"),
        ("kv-null-block", "0.28.0", f"absent {TIGHT} 8", "possible"),
        ("kv-null-block", "0.28.0", "absent", "possible"),
        ("kv-null-block", "0.28.0", f"windowed {TIGHT} 8", "exposed"),
        ("kv-null-block", "0.28.0", f"hybrid {TIGHT} 9", "possible"),
        ("eagle-dp-dummy-run", "0.9.2", f"VLLM_USE_V1=1 dense -dp 2 {EAGLE}", "patched"),
        ("eagle-dp-dummy-run", "0.8.5", f"VLLM_USE_V1=1 dense -dp 2 {EAGLE}", "exposed"),
        ("eagle-dp-dummy-run", "0.11.2", f"moe -dp 2 {ONE_MTP_TOKEN}", "patched"),
        ("drafter-skipped-near-max-len", "0.20.2", f"moe -dp 2 {EAGLE}", "patched"),
        ("drafter-skipped-near-max-len", "0.20.2", f"moe -dp 2 -pp 2 {EAGLE}", "exposed"),
        ("external-launcher-empty-step", "0.15.1", EXTERNAL_V2, "patched"),
        ("external-launcher-empty-step", "0.14.1", EXTERNAL_V2, "exposed"),
        ("dp-dynamic-draft-count", "0.25.1", DYNAMIC_DRAFTS, "possible"),
        ("kv-load-draft-blocks", "0.27.1", f"dense {NIXL.replace('Nixl', 'Multi')} {EAGLE}", "patched"),
        ("kv-load-draft-blocks", "0.23.0", f"dense {NIXL} {EAGLE}", "patched"),
        ("kv-load-draft-blocks", "0.22.1", f"dense {NIXL} {EAGLE}", "possible"),
        ("flashinfer-autotune-cache", "0.31.0", "moe -tp 2", "possible"),
        ("dp-dynamic-draft-count", "0.25.1", f"VLLM_USE_V2_MODEL_RUNNER=0 {DYNAMIC_DRAFTS}", "patched"),
        ("dp-dynamic-draft-count", "0.25.1", f"VLLM_USE_V2_MODEL_RUNNER=1 {DYNAMIC_DRAFTS}", "exposed"),
    ],
)
def test_a_patch_counts_only_where_the_probe_would_put_it_on(bug, version, launch, exposure):
    assert check(version, launch, "auto")[1][bug] == exposure


VIDEO = "video --enable-prefix-caching"


@pytest.mark.parametrize(
    ("bug", "version", "launch", "exposure"),
    [
        ("shm-lost-wakeup", "0.26.0", "dense -pcp 2", "exposed"),
        ("shm-lost-wakeup", "0.26.0", "dense -dp 2", "exposed"),
        ("dp-drain-latch", "0.28.0", "VLLM_DP_SIZE=2 moe", "possible"),
        ("mamba-align-livelock", "0.27.1", "video", None),
        ("mamba-align-livelock", "0.27.1", f"{VIDEO} --language-model-only", None),
        ("mamba-align-livelock", "0.27.1", f"""{VIDEO} --limit-mm-per-prompt '{{"image": 1, "video": 0}}'""", None),
        ("mamba-align-livelock", "0.27.1", f"{VIDEO} --limit-mm-per-prompt.image 1", "exposed"),
        ("mamba-align-livelock", "0.27.1", "hybrid --enable-prefix-caching --limit-mm-per-prompt.image 1", None),
        ("mamba-align-livelock", "0.27.1", "absent --enable-prefix-caching --language-model-only", None),
        ("eagle-dp-dummy-run", "0.11.2", f"moe -dp 2 {ONE_MTP_TOKEN}", "exposed"),
        ("eagle-dp-dummy-run", "0.11.2", f"moe -dp 2 {ONE_MTP_TOKEN} -sc.enforce_eager true", None),
        ("eagle-dp-dummy-run", "0.11.0", f"moe -dp 2 {ONE_MTP_TOKEN}", None),
        ("flashinfer-gdn-prefill", "0.35.0", "meta-llama/Llama-3.1-8B-Instruct", None),
        ("flashinfer-gdn-prefill", "0.35.0", "someone/Qwen3.5-9B-Llama-Distill", "possible"),
        ("flashinfer-gdn-prefill", "0.35.0", "/models/ours", "possible"),
        ("shm-lost-wakeup", "0.17.2rc1.dev900+gabc", "dense -tp 2", "possible"),
        ("shm-lost-wakeup", "0.26.1rc1.dev900+gabc", "dense -tp 2", "possible"),
        ("shm-lost-wakeup", "0.1.dev20000+gabc", "dense -tp 2", "possible"),
        ("shm-lost-wakeup", "0.28.1rc1.dev900+gabc", "dense -tp 2", None),
    ],
)
def test_what_decides_a_bug(bug, version, launch, exposure):
    assert check(version, launch)[1].get(bug) == exposure


@pytest.mark.parametrize(
    ("ignore", "status"),
    [
        ("", 1),
        ("--ignore dp-duplicate-resume", 3),
        ("--ignore dp-duplicate-resume flashinfer-gdn-prefill", 0),
        ("--ignore dp-duplicate-resume,flashinfer-gdn-prefill", 0),
        ("--ignore dp-duplicate-resume --ignore flashinfer-gdn-prefill", 0),
    ],
)
def test_an_ignored_bug_is_listed_but_does_not_count(ignore, status):
    Path("moe/config.json").write_text(json.dumps(MODELS["moe"] | MODELS["hybrid"]))
    launch = "STALLSCOPE_PATCHES=off vllm serve moe -dp 2 --enable-sleep-mode"

    done = run(*ignore.split(), "--vllm", "0.34.0", "--", *launch.split())

    assert done.exit_code == status
    assert "exposed: dp-duplicate-resume" + " (ignored)" * bool(ignore) + "\n" in done.stdout


def test_the_release_is_that_of_the_commands_environment_and_no_vllm_is_imported(tmp_path):
    (tmp_path / "env/lib/python3.12/site-packages/vllm-0.26.0.dist-info").mkdir(parents=True)
    (tmp_path / "env/bin").mkdir()
    (tmp_path / "env/bin/vllm").touch(0o755)
    command = [sys.executable, "-X", "importtime", "-m", "stallscope", "check", "env/bin/vllm serve dense \\\n -tp 2"]

    done = subprocess.run(command, capture_output=True, text=True, check=False)

    assert (done.returncode, "patched: shm-lost-wakeup" in done.stdout, "vLLM 0.26.0" in done.stdout) == (0, True, True)
    assert {"vllm", "torch", "fastapi"}.isdisjoint(line.split()[-1] for line in done.stderr.splitlines())
    unknown = run("--", "absent/vllm", "serve", "dense")
    assert (unknown.exit_code, "Give its release with --vllm" in unknown.stdout) == (3, True)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--vllm 0.27 -- vllm serve dense", "all three numbers"),
        ("-- python train.py", "no `vllm serve` command"),
        ("--ignore kv-nul-block -- vllm serve dense", "--ignore has 'kv-nul-block'"),
        ("-- STALLSCOPE_PATCHES=auto,kv-nul-block vllm serve dense", "has ['kv-nul-block']"),
        ("-- vllm serve dense -tp $TP", "must be expanded"),
        ("-- vllm serve dense -tp 9999", "reads up to 4096"),
        ("-- vllm serve dense -sc {method:eagle}", "is not valid JSON"),
        ("-- vllm serve dense --config absent.yaml", "No such file"),
        ("-- vllm serve dense --config /dev/zero", "too large for a config"),
    ],
)
def test_bad_usage_says_what_to_do(line, words):
    done = run(*line.split())

    assert (done.exit_code, words in done.stderr) == (2, True)


@pytest.mark.parametrize("terminates", [False, True])
def test_a_sidecar_that_terminates_warns_once_of_a_restart_that_may_hang(a_job, caplog, terminates):
    caplog.set_level(logging.WARNING)
    job = a_job(tp=2, version="0.31.0", moe=True, device="cuda", autotunes=True)
    sidecar = SteppedSidecar(job, on_hang="terminate" if terminates else "report")

    bugs = {each["id"]: each["exposure"] for each in sidecar.step()["deployments"][0]["known_bugs"]}

    assert bugs["flashinfer-autotune-cache"] == "possible"
    assert caplog.text.count("the restart may hang on the known bug flashinfer-autotune-cache") == terminates


def test_the_docs_list_the_bugs_of_the_table():
    assert page.FILE.read_text() == page.text(), "run: python -m tests.known_bugs.page"


@pytest.mark.parametrize(
    ("probe", "exposure"),
    [("on", "patched"), ("python", "patched"), *((off, "exposed") for off in ("off", "false", "No", "0", "observe"))],
)
def test_a_probe_that_is_turned_off_patches_nothing(probe, exposure):
    launch = [f"STALLSCOPE_PROBE={probe}", "STALLSCOPE_PATCHES=auto", "vllm", "serve", "dense", "-tp", "2"]

    result = CliRunner().invoke(app, ["check", "--json", "--vllm", "0.25.1", "--", *launch])

    assert {each["id"]: each["exposure"] for each in json.loads(result.stdout)["bugs"]}["shm-lost-wakeup"] == exposure
