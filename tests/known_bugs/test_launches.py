"""`stallscope check` on launches as people paste them. It exits with 0 only if it has read every word."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from stallscope.cli.main import app
from stallscope.vllm.launches import arguments
from stallscope_probe.bugs.entry import NEWEST_EXAMINED, release_of
from tests.known_bugs import flag_table
from tests.vllm import environments, sources
from tests.vllm.known_bugs import on

# On 0.34.0 without patches, this launch is exposed to one bug. That needs the model, the flag and the variable.
MODE, ARGUMENTS = "VLLM_SERVER_DEV_MODE=1", "org/moe -dp 2"
SERVE, IMAGE = f"vllm serve {ARGUMENTS}", "vllm/vllm-openai:v0.34.0"
COMPOSE = f"""\
services:
  prometheus:
    image: prom/prometheus
    command: --config.file=/etc/prometheus.yml
  vllm:
    image: {IMAGE}
    healthcheck: {{test: [CMD, curl, localhost]}}
"""
POD = f"""\
kind: Service
---
kind: Deployment
metadata: {{creationTimestamp: 2025-01-31}}
spec:
  containers:
    - name: vllm
      image: {IMAGE}
      livenessProbe: {{exec: {{command: [cat, /tmp/alive]}}}}
      env:
        - {{name: VLLM_SERVER_DEV_MODE, value: "1"}}
        - {{name: REPLICAS, value: "2"}}
        - {{name: HF_TOKEN, valueFrom: {{secretKeyRef: {{name: hf, key: token}}}}}}
"""
ON_THIS_HOST = [
    f"{MODE} {SERVE}",
    f"sudo {MODE} {SERVE}",
    f"sudo -u vllm env {MODE} {SERVE}",
    f"export {MODE}; sudo -E {SERVE}",
    f"nohup env {MODE} {SERVE} > vllm.log 2>&1 &",
    f"export A=1 {MODE} && cd /srv && {SERVE} 2>&1 | tee vllm.log",
    f"{MODE} timeout 1h numactl -N 0 taskset -c 0-7 nice -n 5 {SERVE}",
    f"{MODE} uv run --no-project {SERVE}",
    f"{MODE} conda run -n serving --no-capture-output {SERVE}",
    f"srun --gres gpu:8 --export=ALL,{MODE} {SERVE}",
    f"{MODE} stallscope run --port 9 -- {SERVE}",
    f"bash -c '{MODE} {SERVE}'",
    f"{MODE} /bin/sh -lc 'exec {SERVE}'",
    f"ssh -p 22 gpu1 '{MODE} {SERVE}'",
    f"kubectl exec -it pod/vllm -c main -- env {MODE} {SERVE}",
    f"{MODE} python3.12 -u -m vllm.entrypoints.openai.api_server --model {ARGUMENTS}",
    f"{MODE} python3 -m dynamo.vllm --model {ARGUMENTS} --is-prefill-worker --connector none",
    f"{MODE} vllm serve --headless {ARGUMENTS}",
    f"{MODE} vllm serve --grpc {ARGUMENTS}",
    f"apptainer run --nv --env {MODE} vllm.sif --model {ARGUMENTS}",
    f"$ {MODE} {SERVE}",
]
IN_AN_IMAGE = [
    f"docker run --rm -it --gpus all -p 8000:8000 --ipc=host -e {MODE} {IMAGE} {ARGUMENTS}",
    f"sudo docker run -d --env={MODE} -e HF_TOKEN=$HF_TOKEN -v $DATA:/data {IMAGE}-cu130 --model {ARGUMENTS}",
    f"{MODE} podman run -e VLLM_SERVER_DEV_MODE docker.io/{IMAGE} {ARGUMENTS}",
    f"docker run --env-file vllm.env --entrypoint vllm {IMAGE} serve {ARGUMENTS}",
    f"docker run --entrypoint /bin/bash {IMAGE} -c 'export {MODE} && {SERVE}'",
    f"docker run -e {MODE} rocm/vllm:rocm7.0.0_vllm_0.34.0_20260101 {SERVE}",
    f"docker run -e {MODE} -v ./models:/models:ro {IMAGE} /models/moe --config /models/launch.yaml",
    f"docker container run -e {MODE} {IMAGE} {ARGUMENTS}",
    f"{MODE} uvx vllm@0.34.0 serve {ARGUMENTS}",
]
AS_TEXT = [
    f"{MODE} vllm serve \\\n  org/moe \\ \n  -dp 2 \\  # two replicas\n  --port 8000\n",
    f"(venv) me@gpu1:~/work$ {MODE} vllm serve \\\n> {ARGUMENTS}",
    f"# {MODE} {SERVE}",
    f"```bash\n# Start it\nexport {MODE}\n{SERVE}\n```",
    f'#!/bin/bash\nset -eu\nDP=${{DP:-2}}\nARGS="-dp $DP"\nARGS+=" --port 1"\n'
    f"export {MODE}\nexec vllm serve org/moe $ARGS",
    f"source vllm.env\nsource .venv/bin/activate\n{SERVE}",
    f'[Service]\nEnvironment="{MODE}"\nExecStart=/opt/bin/vllm serve \\\n {ARGUMENTS}',
    f"vllm serve org/moe --port 1 &\n{MODE} {SERVE} &\nwait",
    f"{COMPOSE}    environment: [{MODE}]\n    command: >\n      --model org/moe\n      -dp ${{DP:-2}}\n",
    f"{COMPOSE}    environment: {{VLLM_SERVER_DEV_MODE: 1}}\n    command: [org/moe, -dp, 2]\n",
    f"{COMPOSE}    env_file: vllm.env\n    entrypoint: [sh, -c]\n    command: ['{SERVE}']\n",
    f"{POD}      args: [--model, org/moe, -dp, $(REPLICAS)]\n",
    f"{POD}      command: [/bin/sh, -c]\n      args:\n        - |\n"
    "          vllm serve org/moe \\\n            -dp $REPLICAS\n",
    '  args:\n    - "--model"\n    - org/moe\n    - --data-parallel-size=2\n    - --enable-sleep-mode\n',
    '["vllm", "serve", "org/moe", "-dp", "2", "--enable-sleep-mode"]',
    "--model org/moe -dp 2 --enable-sleep-mode",
]


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("STALLSCOPE_PATCHES", "off")
    for folder in ("models/moe", "hf/hub/models--org--moe/snapshots/5e1f"):
        Path(folder).mkdir(parents=True)
        Path(folder, "config.json").write_text('{"num_experts": 8}')
    Path("vllm.env").write_text(f"# for training\n{MODE}\n")
    Path("models/launch.yaml").write_text("data-parallel-size: 2\nserved-model-name: 2025-01-31\n")


def run(*words, release="0.34.0", **options):
    words = ["check", "--json", *(["--vllm", release] if release else []), "--", *words]
    return CliRunner().invoke(app, words, catch_exceptions=False, **options)


def assert_is_read_whole(done):
    assert done.exit_code == 1, done.output
    answer = json.loads(done.stdout)
    assert answer["doubts"] == []
    assert answer["vllm"] == "0.34.0"
    assert {bug["id"]: bug["exposure"] for bug in answer["bugs"]} == {"dp-duplicate-resume": "exposed"}


@pytest.mark.parametrize("as_words", [False, True])
@pytest.mark.parametrize("launch", ON_THIS_HOST + IN_AN_IMAGE)
def test_wrappers_keep_their_variables_and_give_the_release(launch, as_words):
    words = shlex.split(launch) if as_words else [launch]

    assert_is_read_whole(run(*words, release=None if launch in IN_AN_IMAGE else "0.34.0"))


@pytest.mark.parametrize("text", AS_TEXT)
def test_a_paste_reads_the_same_however_it_is_saved(text):
    Path("saved").write_text(text, "utf-16", newline="\r\n")

    assert_is_read_whole(run(text))
    assert_is_read_whole(run("saved"))
    assert_is_read_whole(run("-", input=text.replace("\n", "\r\n").encode("utf-8-sig")))


@pytest.mark.parametrize(
    "launch",
    [
        f"export {MODE}; sudo {SERVE}",
        f"{MODE} env -i {SERVE}",
        f"export {MODE}; unset VLLM_SERVER_DEV_MODE; {SERVE}",
        f"{MODE} docker run {IMAGE} {ARGUMENTS}",
        f"{MODE} true; {SERVE}",
    ],
)
def test_a_variable_that_does_not_reach_vllm_does_not_count(launch):
    assert [bug["exposure"] for bug in json.loads(run(launch).stdout)["bugs"]] == ["possible"]


CLEAN = "vllm serve org/moe -tp 2"


@pytest.mark.parametrize(
    "launch",
    [
        CLEAN,
        "vllm serve -tp 2",
        "vllm serve meta-llama/Llama-3.1-70B-Instruct -tp 4 -pp 2 --max_model_len 32k --served-model-name a b -O3",
        f"""{CLEAN} -cc '{{"pass_config": {{"fuse_allreduce_rms": false}}}}' --no-enable-prefix-caching --seed -1""",
        f"{CLEAN} -sc.method ngram -sc.num_speculative_tokens=3 --limit-mm-per-prompt.image 1 --hf-token --port 1",
    ],
)
def test_a_launch_without_a_bug_passes(launch):
    assert run(launch).exit_code == 0


@pytest.mark.parametrize(
    ("launch", "word"),
    [
        (f"{CLEAN} $EXTRA_ARGS", "$EXTRA_ARGS"),
        (f'{CLEAN} "${{ARGS[@]}}"', "${ARGS[@]}"),
        (f'{CLEAN} "$@"', "$@"),
        (f"{CLEAN} --served-model-name a $(cat more)", "$(cat more)"),
        (f"{CLEAN} --enforce-eager `cat more`", "`cat more`"),
        (f"{CLEAN} {{{{ .Values.extra }}}}", ".Values.extra"),
        (f"{CLEAN} ...", "..."),
        ("vllm serve <your model>", "<your model>"),
        (f"{CLEAN} --data-paralel-size 2", "--data-paralel-size"),
        (f"{CLEAN} --tensor-par 2", "--tensor-par"),
        (f"{CLEAN} --dp 2", "--dp"),
        (f"{CLEAN} -data-parallel-size 2", "-data-parallel-size"),
        (f"{CLEAN} -dp2", "-dp2"),
        (f"{CLEAN} \u2013dp 2", "\u2013dp"),
        (f"{CLEAN} --served-model-name a \u2014data-parallel-size 2", "\u2014data-parallel-size"),
        (f"{CLEAN} --port 1\u00a0-dp\u00a02", "-dp"),
        (f"{CLEAN} '--data-parallel-size 2'", "--data-parallel-size 2"),
        (f"{CLEAN} --host '0.0.0.0 -dp 2'", "-dp 2"),
        (f"{CLEAN} --enforce-eager false", "false"),
        (f"{CLEAN} --enforce-eager=false", "false"),
        (f"{CLEAN} --max-model-len long", "long"),
        (f"{CLEAN} --speculative-config", "--speculative-config"),
        (f"{CLEAN} --speculative-config eagle", "eagle"),
        (f"{CLEAN} -sc.method eagel", "eagel"),
        (f"{CLEAN} -sc.metod eagle", "metod"),
        (f"{CLEAN} --distributed-executor-backend rey", "rey"),
        (f"{CLEAN} --swap-space 4", "--swap-space"),
        (f"{CLEAN} --served-model-name a -- port 1", "'--'"),
        (f"{CLEAN}\n  $EXTRA_ARGS", "$EXTRA_ARGS"),
        (f"{CLEAN} another-model", "another-model"),
        (f"{CLEAN}\n  --port 1", "--port"),
        (f"{CLEAN} \\\n # --seed 1 \\\n --port 1", "--port"),
        (f"{CLEAN} --config=models/launch.yaml -dp 1", "launch.yaml"),
        (f"{CLEAN} --host 'localhost", "'localhost"),
        (f"VLLM_DP_SIZE=$N {CLEAN}", "$N"),
        (f"VLLM_DP_SIZE=2; {CLEAN}", "VLLM_DP_SIZE"),
        (f"STALLSCOPE_PROBE=of {CLEAN}", "STALLSCOPE_PROBE"),
        (f"source absent.sh && {CLEAN}", "absent.sh"),
        (f"if true; then export A=1; fi; {CLEAN}", "'if'"),
        (f"./wrap.sh {CLEAN}", "./wrap.sh"),
        (f"tmux new -d '{CLEAN}'", "tmux"),
        (f"docker run --env-file absent.env {IMAGE} org/moe", "absent.env"),
        (f"docker run $DOCKER_ARGS {IMAGE} org/moe", "$DOCKER_ARGS"),
        (f"docker run $DOCKER_ARGS --rm {IMAGE} org/moe", "$DOCKER_ARGS"),
        ("docker run ours/server:1 --model org/moe", "ours/server:1"),
        (f"{POD}      args: [org/moe]\n      envFrom: [{{configMapRef: {{name: a}}}}]\n", "envFrom"),
        (f"{POD}      args: [org/moe, --tensor-parallel-size 2]\n", "--tensor-parallel-size 2"),
        (f"{POD}      command: [sh, -c]\n      args: [vllm serve org/moe, -tp, '2']\n", "-tp"),
        (f"{POD}      command: [/start.sh]\n      args: [--model, org/moe]\n", "/start.sh"),
        (f"{POD}      args: [org/moe]\n    - {{name: b, image: {IMAGE}, command: [bash, b.sh]}}\n", "b.sh"),
    ],
)
def test_a_word_that_was_not_read_is_named(launch, word):
    done = run(launch)

    assert done.exit_code in (2, 3)
    assert word in (done.stderr or " ".join(json.loads(done.stdout)["doubts"]))


@pytest.mark.parametrize(
    ("content", "word"),
    [
        ("parallel:\n  data-parallel-size: 2\n", "parallel"),
        ("max-model-len:\n  value: 2\n", "max-model-len"),
        ("speculative-config:\n  drafter: {method: eagle}\n", "drafter"),
        ("speculative-config:\n  2025-01-31: eagle\n", "2025-01-31"),
        ("revision: 2025-13-45\n", "not valid YAML"),
        ("- port\n", "single YAML mapping"),
        pytest.param("[" * 1000, "not valid YAML", id="deep"),
    ],
)
def test_a_config_file_that_was_not_read_is_named(content, word):
    Path("launch.yaml").write_text(content)

    done = run(f"{CLEAN} --config launch.yaml")

    assert done.exit_code in (2, 3)
    assert word in done.output


@pytest.mark.parametrize("release", ["0.36.1", "0.99.0", "1.0.0", "0.1.dev20000", "0.35.1rc1.dev5+gabc"])
def test_a_release_that_is_not_known_never_passes(release):
    done = run(CLEAN, release=release)

    assert done.exit_code == 3
    assert release in json.loads(done.stdout)["doubts"][0]


@pytest.mark.parametrize(
    "image",
    ["vllm/vllm-openai:latest", "lmcache/vllm-openai:v0.5.1", "nvcr.io/nvidia/ai-dynamo/vllm-runtime:0.9.1", "vllm"],
)
def test_a_tag_that_is_not_a_release_of_vllm_is_not_taken_for_one(image):
    done = run(f"docker run {image} org/moe", release=None)

    assert done.exit_code == 3
    assert json.loads(done.stdout)["vllm"] is None


@pytest.mark.parametrize(("release", "is_understood"), [("0.33.0", True), ("0.32.0", False)])
def test_disable_negates_enable_on_recent_releases(release, is_understood):
    answer = json.loads(run(f"{SERVE} --enable-sleep-mode --disable-sleep-mode", release=release).stdout)

    assert (answer["doubts"] == []) == is_understood
    assert [bug["exposure"] for bug in answer["bugs"] if bug["id"] == "dp-duplicate-resume"] == [
        "possible" if is_understood else "exposed"
    ]


@pytest.mark.parametrize("wrapper", ["uv run", "conda run -n other", "conda activate other &&", "ssh gpu1"])
def test_the_vllm_on_the_path_says_nothing_of_another_environment(wrapper):
    Path("env/lib/python3.12/site-packages/vllm-0.34.0.dist-info").mkdir(parents=True)
    Path("env/bin").mkdir()
    Path("env/bin/vllm").touch(0o755)

    def release(launch):
        return json.loads(run(launch, release=None, env={"PATH": "env/bin"}).stdout)["vllm"]

    assert release(CLEAN) == "0.34.0"
    assert release(f"{wrapper} {CLEAN}") is None


@pytest.mark.parametrize(
    "text",
    ["A=aaaaaaaa;" + "A=$A$A;" * 60 + CLEAN, "env " * 100 + CLEAN, "x" * (2 << 20), f"{CLEAN};" * 200],
    ids=["expansion", "depth", "size", "launches"],
)
def test_input_past_a_limit_is_refused(text):
    assert run(text).exit_code == 2


PIECES = [*" ".join(ON_THIS_HOST + IN_AN_IMAGE + AS_TEXT).split(" "), *"'\"\\\n#=-{}[]$;\0", "-sc", "--config", "-O"]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(PIECES), max_size=8), st.sampled_from(["", CLEAN, f"docker run {IMAGE}", POD]))
def test_no_paste_gives_a_traceback(pieces, start):
    assert run(" ".join([start, *pieces])).exit_code in (0, 1, 2, 3)


@pytest.mark.thorough
def test_the_table_of_flags_is_that_of_the_releases_source():
    assert sources.version(sources.MINORS[-1]) == NEWEST_EXAMINED
    assert flag_table.FILE.read_text() == flag_table.text(), "run: python -m tests.known_bugs.flag_table"


PRINT_FLAGS = """
import argparse, json
from vllm.entrypoints.cli.serve import FlexibleArgumentParser, make_arg_parser

actions = make_arg_parser(FlexibleArgumentParser())._actions
print(json.dumps({name: action.nargs for action in actions for name in action.option_strings}))
"""


@on(environments.CURRENT, "0.11.0")
@pytest.mark.thorough
def test_the_table_of_flags_agrees_with_vllms_own_parser(release):
    command = [environments.folder(release) / "bin/python", "-c", PRINT_FLAGS]
    done = subprocess.run(command, env=environments.variables(release), capture_output=True, text=True, check=True)
    table, counts = arguments.table(flag_table.FILE.read_text()), json.loads(done.stdout.splitlines()[-1])

    for name in counts.keys() - {"-h", "--help", "--config"}:
        reader = arguments.Reader(table, release_of(release))
        value = "true" if name in table and table[name].takes == "optional" else "1"
        reader.read(["model", name, *[value] * {0: 0, "?": 0, None: 1}.get(counts[name], 2)], None)
        assert [doubt for doubt in reader.doubts if "=1'" not in doubt] == [], name
