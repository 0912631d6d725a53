"""Holds the manual against the repository and the code. The tests that import tests.support.manual run its commands."""

import re
import subprocess

import pytest
import typer.main
import yaml

from stallscope.cli.main import app
from stallscope.settings import Settings
from tests.support.manual import blocks
from tests.support.processes import ROOT, output

MANUAL = sorted(ROOT.glob("docs/*.md"))
FOR_CONTRIBUTORS = sorted(ROOT.glob("docs/contributing/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL, *FOR_CONTRIBUTORS]
COMMANDS = typer.main.get_command(app).commands


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)$", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(link, page):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_within_the_repository_resolves(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))

    assert [link for link in links if not resolves(link, page)] == []


def test_every_page_that_a_program_or_a_comment_names_exists():
    folders = ["watchdog", "exporters", "dashboards", "docker", "scripts"]
    search = ["grep", "-rIohE", r"docs/[a-z/-]+\.md(#[a-z_-]+)?", *folders]
    links = set(subprocess.run(search, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split())

    assert [link for link in links if not resolves(link, ROOT / "README.md")] == []


@pytest.mark.parametrize(("index", "pages"), [("README.md", MANUAL), ("CONTRIBUTING.md", FOR_CONTRIBUTORS)])
def test_an_index_leads_to_every_page(index, pages):
    text = (ROOT / index).read_text()

    assert [page.name for page in pages if f"({page.relative_to(ROOT)})" not in text] == []


def test_the_reference_has_every_command_setting_and_metric():
    reference = (ROOT / "docs/reference.md").read_text()
    metrics = re.findall(r'_family\(\s*"(\w+)"', (ROOT / "exporters/stallscope_exporters/prometheus.py").read_text())
    names = [*COMMANDS, *(f"STALLSCOPE_{name.upper()}" for name in Settings.model_fields), *metrics]

    assert "outage" in metrics
    assert [name for name in names if not re.search(rf"`{name}[ `]", reference)] == []


@pytest.mark.parametrize("page", [ROOT / "README.md", *MANUAL], ids=lambda page: page.name)
def test_every_command_that_a_page_shows_exists_with_its_flags(page):
    shown = re.findall(r"(?m)(?:^|`|\$ |\| )stallscope ([a-z-]+)([^`#|\n]*)", "\n".join(code_of(page)))
    for name, arguments in shown:
        flags = {flag for parameter in COMMANDS[name].params for flag in parameter.opts}
        assert set(re.findall(r"--[a-z-]+", arguments.partition(" -- ")[0])) <= flags, name + arguments


def code_of(page):
    return [*blocks(page), *re.findall(r"`[^`\n]+`", prose(page))]


@pytest.mark.needs("helm")
def test_the_chart_takes_the_production_pages_values(tmp_path):
    [values] = blocks("docs/production.md", "On Kubernetes", "yaml")
    (tmp_path / "values.yaml").write_text(values)
    kinds = ["admissionregistration.k8s.io/v1/MutatingAdmissionPolicy", "monitoring.coreos.com/v1/PrometheusRule"]
    flags = [f"--values={tmp_path}/values.yaml", *(f"--api-versions={kind}" for kind in kinds)]

    rendered = output("helm", "template", "stallscope", ROOT / "docker/helm/stallscope", *flags)

    [rule] = (found for found in yaml.safe_load_all(rendered) if found and found["kind"] == "PrometheusRule")
    assert rule["metadata"]["labels"]["release"] == "kube-prometheus-stack"
    expected = [
        'PROBE", value: "observe"',
        "s3://incidents/prod",
        "https://git.example/",
        "registry.example/stallscope:",
    ]
    assert [text for text in expected if text not in rendered] == []
