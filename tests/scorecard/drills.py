"""Measures `stallscope drill`: on known bugs, on healthy servers, and on faults that depend on a step's properties."""

import functools
import json
import sysconfig
import time

from tests.support.processes import ROOT
from tests.vllm import environments
from tests.vllm.drills import AT_ONCE, StepFaults, bundle_of, drill, lengths
from tests.vllm.known_bugs import SERVE_SMALL, SMALL, eagle
from tests.vllm.plugins import step_faults
from tests.vllm.servers import DP, EAGER, TP_ASYNC, Program, Server

_RECENT = [*EAGER, "--dtype", "float32", "--max-model-len", "1024", "--max-num-batched-tokens", "1024"]
_RECENT_VARIABLES = {"VLLM_CPU_KVCACHE_SPACE": "1", "TORCHDYNAMO_DISABLE": "1"}
_SHARE_TO_FIND = 0.9
# The drill also finds crashes that no patch covers. docs/contributing/testing.md gives their causes.
_OTHER_CRASHES = {
    "medusa-tp": ["parallel-sampling"],
    "dp-dynamic-draft-count": ["top-k-top-p"],
    "external-launcher-empty-step": ["penalties"],
}


def _skipped(bug, patches):
    return [] if patches == "off" else _OTHER_CRASHES.get(bug, [])


def _medusa(folder, release, patches):
    heads = ["--speculative-model", environments.models() / "medusa", "--num-speculative-tokens", "2"]
    flags = ["-tp", "2", "--disable-custom-all-reduce", *SERVE_SMALL, *heads]
    return Server(folder, flags, release=release, patches=patches)


def _eagle(folder, release, patches):
    """No prompt is cut into chunks here. That crashes this release's drafter, with or without the patches."""
    flags = ["-dp", "2", *SERVE_SMALL, "--max-num-batched-tokens", "512", "--speculative-config", json.dumps(eagle(3))]
    return Server(folder, flags, release=release, patches=patches)


def _eagle_near_the_limit(folder, release, patches):
    """This release has eagle-dp-dummy-run too, which any request would hit first."""
    return _eagle(folder, release, "eagle-dp-dummy-run" if patches == "off" else patches)


def _dynamic_drafts(folder, release, patches):
    drafter = eagle(3, num_speculative_tokens_per_batch_size=[[1, 1, 3], [2, 8, 1]])
    flags = ["-dp", "2", "--api-server-count", "1", "--load-format", "dummy", *_RECENT]
    flags += ["--speculative-config", json.dumps(drafter)]
    return Server(folder, flags, "moe", release, _RECENT_VARIABLES, patches=patches)


def _tight_cache(folder, release, patches):
    flags = [*_RECENT, "--num-gpu-blocks-override", "8", "--block-size", "128"]
    return Server(folder, flags, release=release, variables=_RECENT_VARIABLES, patches=patches)


def _external_launcher(folder, release, patches):
    llm = {**SMALL, "data_parallel_size": 2, "distributed_executor_backend": "external_launcher", "max_model_len": 32}
    skip = _skipped("external-launcher-empty-step", patches)
    return drilled_script(folder, release, {**llm, "async_scheduling": True}, skip, ranks=2, patches=patches)


def drilled_script(folder, release, llm, skip=(), **options):
    paths = [str(ROOT / "watchdog"), str(ROOT / "exporters"), sysconfig.get_path("purelib")]
    return Program(folder, "drilled.py", {"llm": llm, "skip": skip, "sidecar_paths": paths}, release, **options)


BUGS = {
    "medusa-tp": ("0.6.3.post1", _medusa),
    "eagle-dp-dummy-run": ("0.11.0", _eagle),
    "drafter-skipped-near-max-len": ("0.11.0", _eagle_near_the_limit),
    "dp-dynamic-draft-count": ("0.25.1+cpu", _dynamic_drafts),
    "kv-null-block": ("0.27.1+cpu", _tight_cache),
    "external-launcher-empty-step": ("0.11.0", _external_launcher),
}
_LAYOUTS = {"tp2": (TP_ASYNC, "llama"), "dp2": (DP, "moe")}


def _outcome(result):
    found = [f"{found['known_bug'] or found['verdict']} in {found['shape']}" for found in result["found"]]
    outcome = found[0] if found else result["cannot_tell"] or f"nothing in {len(result['ran'])} shapes"
    return outcome + (f" after {result['seconds']:.0f} s" if "seconds" in result else "")


def _is_clean(result):
    return not result["found"] and not result["cannot_tell"]


def known_bug(folder, first_seed, count, *, bug, patches):
    (release, start), skipped = BUGS[bug], _skipped(bug, patches)
    environments.build(release)
    with start(folder, release, patches) as job:
        result = job.result() if isinstance(job, Program) else drill(job, *(f"--skip={shape}" for shape in skipped))
    print(f"{bug} on {release}, {', without '.join([f'patches {patches}', *skipped])}: {_outcome(result)}", flush=True)
    return [found["known_bug"] for found in result["found"]] == [bug] if patches == "off" else _is_clean(result)


def healthy(folder, first_seed, count, *, release, layout):
    """Each of the two layouts gets half of the seeds."""
    environments.build(release)
    flags, model = _LAYOUTS[layout]
    with Server(folder, flags, model, release) as server:
        for seed in range(first_seed, first_seed + count)[list(_LAYOUTS).index(layout) :: len(_LAYOUTS)]:
            result = drill(server, "--seed", seed, *AT_ONCE)
            print(f"{release} with {layout}, seed {seed}: {_outcome(result)}", flush=True)
            if not _is_clean(result) or server.incidents():
                return False
    return True


def injected_faults(folder, first_seed, count):
    """Each fault holds a rank until it is released, so that one server lasts through all of them."""
    faults, found_count, reproduced_count, wrong_lists = StepFaults(folder), 0, 0, []

    def drill_while_armed(seed, *flags):
        faults.arm(seed)
        result = drill(server, *flags, *AT_ONCE)
        is_found = bool(result["found"] and faults.struck())
        bundle = is_found and bundle_of(server, result["found"][0])
        if is_found and lengths(result["found"][0]) != faults.struck():
            wrong_lists.append(seed)
        faults.release()
        server.diagnosis_when(lambda now: not now["findings"] and not any(p["requests"] for p in now["processes"]))
        time.sleep(0.3)
        return result, bundle

    with Server(folder, TP_ASYNC, variables=faults.variables, stall_seconds=2, hang_seconds=2) as server:
        for seed in range(first_seed, first_seed + count):
            result, bundle = drill_while_armed(seed)
            told = f"seed {seed}, a step that {step_faults.chosen(seed)[0]}: {_outcome(result)}"
            if bundle:
                again, has_struck = drill_while_armed(seed, "--like", bundle)
                is_reproduced = bool(has_struck and again["same_cause"])
                found_count, reproduced_count = found_count + 1, reproduced_count + is_reproduced
                told += f"; --like {'reproduced' if is_reproduced else 'MISSED'} it in {again['seconds']:.0f} s"
            print(told, flush=True)
    print(f"Of {count} faults, the drill found {found_count}, and --like reproduced {reproduced_count}.", flush=True)
    print(f"Findings that did not list the requests of the step that was struck: {wrong_lists or 'none'}.", flush=True)
    return not wrong_lists and reproduced_count == found_count >= _SHARE_TO_FIND * count


PARTS = {
    **{
        f"{bug}:{patches}": functools.partial(known_bug, bug=bug, patches=patches)
        for bug in BUGS
        for patches in ("off", "auto")
    },
    **{
        f"{release}:{layout}": functools.partial(healthy, release=release, layout=layout)
        for release in (environments.CURRENT, "0.36.0")
        for layout in _LAYOUTS
    },
    "faults": injected_faults,
}


def run(folder, parts, first_seed, count):
    passed = [PARTS[part](folder / part.replace(":", "-"), first_seed, count) for part in parts or PARTS]
    return all(passed)
