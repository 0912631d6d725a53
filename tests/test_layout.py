"""Each kind of knowledge has one home. import-linter holds the layers."""

import ast
import re
from pathlib import Path

import pytest

from stallscope.model.blind_spots import Unseen
from stallscope.model.finding import ADVICE, Verdict
from stallscope_probe.journal.codes import PatchReason, Unrecorded

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "watchdog"
OF_VLLM = re.compile(
    r"vllm[./]\w|vllm/|VLLM::|EngineCore|WorkerProc|VllmWorker|\b_dummy_run|execute_model|busy_loop|spec_decode/"
    r"|GroupCoordinator|MessageQueue|(model|parallel|speculative|vllm)_config|has_unfinished|SchedulerOutput|Avg prompt"
)


def strings(tree):
    """Apart from docstrings."""
    docs = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant) and id(node) not in docs)
    return [node.value for node in constants if isinstance(node.value, str)]


def homes(has):
    files = [file for file in SOURCE.rglob("*.py") if has(file.read_text())]
    return {str(file.relative_to(SOURCE)) for file in files}


def test_vllms_names_are_spelt_out_only_where_a_new_release_would_be_added():
    allowed = (
        "stallscope/vllm/",
        "stallscope/demo/",
        "stallscope/selftest/",
        "stallscope_probe/hooks/vllm/",
        "stallscope_probe/patches/",
        "stallscope_probe/bugs/",
    )
    others = {
        "stallscope_probe/__init__.py",  # the logger's name
        "stallscope/cli/probe_folder.py",  # the entry point's group
    }

    found = homes(lambda text: any(OF_VLLM.search(each) for each in strings(ast.parse(text))))

    assert "stallscope/vllm/frames.py" in found
    assert {file for file in found if not file.startswith(allowed)} <= others


def test_the_journals_words_are_indexed_in_one_place_on_each_side():
    found = homes(lambda text: re.search(r"words\[|\[layout\.[A-Z_]+\]", text))

    own = ("stallscope_probe/recording/", "stallscope_probe/journal/")
    assert {file for file in found if not file.startswith(own)} == {"stallscope/sources/journal.py"}


def test_a_findings_effect_decides_and_not_its_verdict():
    found = homes(lambda text: re.search(r"\bVerdict\.[A-Z]", text))

    deciding = (
        "stallscope/rules/status.py",
        "stallscope/rules/__init__.py",
        "stallscope/watch/",
        "stallscope/incidents/",
    )
    assert "stallscope/rules/verdicts/deadlock.py" in found
    assert [file for file in found if file.startswith(deciding)] == []


def test_the_rules_ask_one_file_what_a_process_does_and_never_where_their_input_came_from():
    def in_rules(pattern):
        return {file for file in homes(lambda text: re.search(pattern, text)) if file.startswith("stallscope/rules/")}

    assert in_rules(r"\.(busy|runs_step)\b") == {"stallscope/rules/activity.py"}
    assert in_rules(r"\.(period|observed)\b") == set()


@pytest.mark.parametrize("codes", [Unseen, Unrecorded, PatchReason])
def test_every_code_is_in_the_reference(codes):
    reference = (ROOT / "docs" / "reference.md").read_text()

    assert [str(code) for code in codes if f"`{code}`" not in reference] == []


def test_every_verdict_has_advice_and_a_runbook_entry():
    assert (
        set(Verdict) == ADVICE.keys() <= set(re.findall(r"(?m)^### (\w+)$", (ROOT / "docs" / "runbook.md").read_text()))
    )


def test_no_test_file_imports_another():
    imports_a_test = re.compile(r"^\s*(from|import) tests\b.*\btest_\w+", re.MULTILINE)

    assert [file for file in (ROOT / "tests").rglob("*.py") if imports_a_test.search(file.read_text())] == []
