"""`python -m tests.known_bugs.page` writes docs/known-bugs.md from the table that the code uses."""

from pathlib import Path

from stallscope_probe.bugs import BUGS

FILE = Path(__file__).parents[2] / "docs" / "known-bugs.md"
HEAD = """# Known bugs

<!-- Written by `python -m tests.known_bugs.page` from stallscope_probe/bugs/. -->

[`stallscope check`](patches.md#before-a-launch) tells which of these a launch has. Each entry says how its claims are
known. *Ran* is on vLLM's own engine, on a CPU; no GPU bug was reproduced. Where releases begin with "to", 0.15.0 has
the bug already and earlier ones were not examined.

| bug | releases | patch |
|---|---|---|
"""


def patch_of(bug):
    return "-" if not bug.patch else "when asked" if bug.patch.is_optional else "yes"


def entry(bug):
    naming = "" if bug.signatures else " No finding is named after it."
    lines = {
        "Needs": f"{bug.needs}.",
        "Signs": bug.signs + naming,
        "Fix": bug.fix,
        "Workaround": bug.workaround,
        "Patch": bug.patch and f"The patch {bug.patch.does}.",
        "Known from": f"[#{bug.link.rpartition('/')[2]}]({bug.link}) ({bug.how_known}).",
    }
    return f"\n## {bug.id}\n\n{bug.title}.\n\n" + "".join(
        f"- **{name}:** {line}\n" for name, line in lines.items() if line
    )


def text():
    rows = (f"| [`{bug.id}`](#{bug.id}) | {bug.releases} | {patch_of(bug)} |\n" for bug in BUGS)
    return HEAD + "".join(rows) + "".join(map(entry, BUGS))


if __name__ == "__main__":
    FILE.write_text(text())
