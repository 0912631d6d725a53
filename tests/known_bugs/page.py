"""`python -m tests.known_bugs.page` writes docs/known-bugs.md from the table that the code uses."""

from pathlib import Path

from stallscope_probe.bugs import BUGS

FILE = Path(__file__).parents[2] / "docs" / "known-bugs.md"
HEAD = """# Known bugs

<!-- Written by `python -m tests.known_bugs.page` from stallscope_probe/bugs/. -->

These are the hang bugs of vLLM that stallscope knows. [`stallscope check`](patches.md#before-a-launch) tells you which
of them a launch has, and [patches](patches.md#patches) explains when the probe patches one.

The table lists the releases that are known to have each bug. Each entry says how its claims are known: "ran" means that
we saw it on vLLM's own engine, on a CPU. No bug was reproduced on a GPU.

| bug | releases | patch |
|---|---|---|
"""


def patch_of(bug):
    return "-" if not bug.patch else "if you name it" if bug.patch.is_optional else "yes"


def entry(bug):
    unexamined = " and ".join(str(span) for span in bug.spans if not span.is_examined)
    lines = {
        "Releases": f"It affects {bug.releases}." + f" Nobody has examined {unexamined}." * bool(unexamined),
        "Config": f"It needs {bug.needs}.",
        "Signs": bug.signs + " stallscope does not name a finding after this bug." * (not bug.signatures),
        "Fix": bug.fix,
        "Workaround": bug.workaround,
        "Patch": bug.patch and f"The patch {bug.patch.does}.",
        "Source": f"[vLLM #{bug.issue}]({bug.link}) ({bug.how_known}).",
    }
    items = "".join(f"- **{name}:** {line}\n" for name, line in lines.items() if line)
    return f"\n## {bug.id}\n\n{bug.title}.\n\n{items}"


def text():
    rows = (f"| [`{bug.id}`](#{bug.id}) | {bug.releases} | {patch_of(bug)} |\n" for bug in BUGS)
    return HEAD + "".join(rows) + "".join(map(entry, BUGS))


if __name__ == "__main__":
    FILE.write_text(text())
