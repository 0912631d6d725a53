import json
from pathlib import Path

from typer.testing import CliRunner

from stallscope.cli.main import app

SAMPLES = Path(__file__).parents[1] / "samples"
CASES = sorted(each for each in (SAMPLES / "cases").iterdir() if each.is_dir())


def files_of(case):
    return sorted(each for each in case.iterdir() if each.suffix in (".log", ".txt"))


def run(*arguments, **options):
    return CliRunner().invoke(app, ["explain", *map(str, arguments)], catch_exceptions=False, **options)


def explain(*files):
    done = run("--json", *files)
    assert done.exit_code != 2, done.output
    return done.exit_code, json.loads(done.stdout)


def gist(*files):
    status, diagnosis = explain(*files)
    causes = [(f["verdict"], f["confidence"], f["culprits"], f["known_bug"]) for f in diagnosis["findings"][:1]]
    return causes[0] if causes else status
