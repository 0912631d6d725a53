"""`stallscope.api`, on a real hang."""

import contextlib
import json
import subprocess
import sys

import pytest

from stallscope import api
from tests.probeless.explaining import SAMPLES, files_of
from tests.support import miniature
from tests.support.miniature import JOINS
from tests.support.processes import Sidecar, free_port, has_evidence

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hung(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        sidecar = stack.enter_context(Sidecar(tmp_path_factory.mktemp("hung"), token="secret"))
        miniature.start(stack, sidecar, "a name&with?signs")
        sidecar.diagnosis_when(lambda each: has_evidence(each) and each["status"] == "hung", 90)
        yield sidecar


def gist(diagnosis):
    assert isinstance(diagnosis, api.Diagnosis)
    return diagnosis.status, diagnosis.findings[0].verdict, diagnosis.findings[0].culprits


def test_the_journals_a_sidecar_an_incident_and_its_bundle_agree(hung, tmp_path):
    client = api.Client(hung.url, "secret")
    [incident] = client.incidents("a name&with?signs")
    (tmp_path / "bundle").write_bytes(client.bundle(incident.id))

    told = (
        api.diagnose(hung.folder / "journals"),
        client.diagnose("a name&with?signs", stacks=True),
        client.incident(incident.id),
        api.Client(f"{hung.url}/incidents/{incident.id}", "secret\n").diagnose(),
        api.explain(tmp_path / "bundle"),
    )

    assert set(map(gist, told)) == {(api.Status.HUNG, api.Verdict.COLLECTIVE_MISMATCH, ("rank1",))}
    assert client.diagnose("other").blind_spot_details[0].code == "no_such_deployment"


def test_explain_takes_several_files():
    [finding] = api.explain(files_of(SAMPLES / "cases" / "written-medusa-tp4")).findings

    assert finding.known_bug == "medusa-tp"


def test_errors_name_the_cause_and_print_nothing(hung, tmp_path, capsys):
    for error, words, call in (
        (api.InputError, "No such file", lambda: api.explain([tmp_path / "none"])),
        (api.InputError, "no file was given", lambda: api.explain([])),
        (api.InputError, "there is no process", lambda: api.diagnose(pid=-1)),
        (api.SidecarError, "needs a token", api.Client(hung.url, "wrong").diagnose),
        (api.SidecarError, "has no incident", lambda: api.Client(hung.url, "secret").bundle("../metrics")),
        (api.SidecarError, "cannot reach", api.Client(f"127.0.0.1:{free_port()}").incidents),
    ):
        with pytest.raises(error, match=words):
            call()

    assert capsys.readouterr() == ("", "")


def test_a_program_that_runs_vllm_itself_stays_alive_to_everyone(tmp_path):
    program = f"{JOINS}from stallscope import api\nimport json\n"
    program += "print(json.dumps([[each.alive for each in api.diagnose().processes] for _ in range(2)]))"

    printed = subprocess.check_output([sys.executable, "-c", program], env={"STALLSCOPE_DIR": str(tmp_path)})

    assert json.loads(printed.splitlines()[-1]) == [[True], [True]]
