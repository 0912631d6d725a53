"""The compiled hot path writes what the Python one does, harms nothing, and is optional."""

import contextlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import hatch_build
from stallscope.cli import probe_folder
from tests.gpu import libraries
from tests.support.processes import Job, stallscope, until

pytestmark = [pytest.mark.slow, pytest.mark.needs("cc")]

HERE = Path(__file__).parent
INSIDE = "stallscope_probe/recording/compiled"
COLLECTIVES = ["pynccl", "pynccl", "gather", "uneven", "send", "custom", "may_decline", "chooser", "c10d", "c10d"]
OTHERS = ["step", "sample", "dummy", "forward", "capture", "replay", "write", "read", "value", "caught", "thread"]
NAMES = st.sampled_from((COLLECTIVES + OTHERS) * 4 + ["error"] * 4 + ["no_tensor", "refuse_marks"])
SCRIPTS = st.recursive(
    st.just([]),
    lambda inner: st.lists(st.tuples(NAMES, st.integers(0, 44), inner), min_size=1, max_size=6),
    max_leaves=25,
)


def probe_built(folder, *flags):
    probe_folder.write(folder)
    return hatch_build.build("cc", folder / INSIDE, *flags)


@pytest.fixture(scope="module", params=["as shipped", pytest.param("sanitized", marks=pytest.mark.thorough)])
def environment(request, tmp_path_factory):
    folder, variables = tmp_path_factory.mktemp("probe"), {}
    if request.param == "sanitized":
        probe_built(folder, "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g")
        runtimes = [
            subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip()
            for name in ("libasan.so", "libstdc++.so")
        ]
        variables = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    else:
        probe_built(folder, "-Werror")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as journals:
        variables |= {"PYTHONPATH": str(folder), "STALLSCOPE_DIR": journals, "GLOO_SOCKET_IFNAME": "lo"}
        yield {**os.environ, **libraries.build(folder), **variables, "STALLSCOPE_PROBE": "on"}


@pytest.fixture(scope="module")
def players(environment):
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        yield [
            stack.enter_context(subprocess.Popen([sys.executable, HERE / "play.py", path], env=env, **pipes))
            for path, env in (("python", {**environment, "STALLSCOPE_PROBE": "python"}), ("compiled", environment))
        ]


def journals_of(players, script):
    for player in players:
        print(json.dumps(script), file=player.stdin, flush=True)
    return [json.loads(player.stdout.readline()) for player in players]


@pytest.mark.swallows("no longer recording operations", "no longer recording device")  # some scripts cause these
@settings(max_examples=250, suppress_health_check=list(HealthCheck))
@given(script=SCRIPTS, repeats=st.integers(1, 3))
def test_both_paths_write_the_same_journal(players, script, repeats):
    in_python, compiled = journals_of(players, script * repeats)

    assert compiled == in_python


def test_that_comparison_sees_operations_sites_graphs_and_steps(players):
    layers = [["pynccl", 1, []], ["pynccl", 2, []], ["c10d", 3, []]]
    script = [["capture", 0, layers[:2]], *[["step", 1, [["forward", 0, [*layers, ["replay", 0, []]]]]]] * 3]

    in_python, compiled = journals_of(players, script)

    assert (compiled, [len(ring) for ring in compiled["rings"]]) == (in_python, [3 * 4, 3])
    assert {tuple(fact["site"][0]) for fact in compiled["facts"] if fact["fact"] == "call"} == {
        ("b", "/model/layers.py", 4),
        ("a", "/model/layers.py", 1),
        ("b", "/model/layers.py", 3),
    }


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("references", marks=pytest.mark.thorough),
        *("collected", "forks", "many_threads", "exceptions", "dynamo", "pickles"),
        pytest.param("bad_fields", marks=pytest.mark.swallows("no longer recording operations")),
    ],
)
def test_it_survives(environment, name):
    fewer = ["60000"] * (name == "references" and "LD_PRELOAD" in environment)

    done = subprocess.run(
        [sys.executable, HERE / "abuse.py", name, *fewer], env=environment, capture_output=True, text=True, check=False
    )

    assert done.returncode == 0, done.stderr[-5000:]


def _with_a_wrong_digest(file):
    with tempfile.TemporaryDirectory() as sources:
        shutil.copytree(hatch_build.SOURCES, sources, dirs_exist_ok=True)
        changed = Path(sources, "recorder.c")
        changed.write_text(changed.read_text().replace("place->signature + size", "place->signature"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(hatch_build, "SOURCES", Path(sources))
            hatch_build.build("cc", file.parent)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("damage", "setting", "told"),
    [
        (Path.exists, "on", "compiled in frontend0."),
        (Path.exists, " Python ", "python in frontend0, since STALLSCOPE_PROBE is python."),
        (Path.unlink, "on", f"python in frontend0, since there is no compiled part for {platform.machine()}"),
        (
            lambda file: file.write_text("not a library"),
            "on",
            "python in frontend0, since the compiled part does not load",
        ),
        (_with_a_wrong_digest, "on", "python in frontend0, since the compiled part failed its check"),
    ],
)
def test_doctor_and_the_diagnosis_say_which_path_runs(tmp_path, damage, setting, told):
    damage(probe_built(tmp_path / "probe"))
    env = {**os.environ, "STALLSCOPE_DIR": str(tmp_path / "journals")}
    program = "from stallscope_probe.hooks.vllm import roles; roles.adopt_front_end(None); print('on'); input()"
    variables = {**env, "PYTHONPATH": str(tmp_path / "probe"), "STALLSCOPE_PROBE": setting}

    with Job([sys.executable, "-uc", program], tmp_path / "log", variables, stdin=subprocess.PIPE) as job:
        until(lambda: job.log)

        assert (job.log, told in stallscope("doctor", env=env).stdout) == ("on\n", True)
        [process] = json.loads(stallscope("diagnose", "--json", env=env).stdout)["processes"]
        assert process["hot_path"] == told.split()[0]


@pytest.mark.parametrize(
    "compiler", ["cc", pytest.param(cross := "aarch64-linux-gnu-gcc", marks=pytest.mark.needs(cross))]
)
def test_it_needs_only_an_old_libc_and_the_stable_abi(tmp_path, compiler):
    file = hatch_build.build(compiler, tmp_path, "-Werror", "-Werror=implicit-function-declaration")

    described = subprocess.check_output(["readelf", "--wide", "--dynamic", "--dyn-syms", file], text=True)

    assert file.name == f"hot_path.{'aarch64' if compiler != 'cc' else platform.machine()}.abi3.so"
    assert re.findall(r"Shared library: \[(.*)\]", described) == ["libc.so.6"]
    assert max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", described)) <= 17
    assert set(re.findall(r"UND (_Py\w+)", described)) <= {
        "_Py_Dealloc",
        "_Py_NoneStruct",
        "_Py_TrueStruct",
        "_Py_FalseStruct",
    }


def test_a_folder_that_is_written_again_keeps_no_compiled_part_of_an_earlier_release(tmp_path):
    probe_folder.write(tmp_path)
    (stale := tmp_path / INSIDE / "hot_path.other.abi3.so").touch()

    probe_folder.write(tmp_path)

    assert (stale.exists(), len(list(stale.parent.glob("*.so")))) == (False, 1)
