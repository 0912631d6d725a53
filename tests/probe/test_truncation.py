"""Truncating a journal would kill its rank with SIGBUS."""

import os
import subprocess

from stallscope_probe.journal import layout
from stallscope_probe.journal.writer import Journal


def test_not_even_its_owner_can_truncate_a_journal(tmp_path):
    journal = Journal(str(tmp_path))
    [file] = tmp_path.iterdir()
    as_an_ordinary_user = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)

    done = subprocess.run([*as_an_ordinary_user, "truncate", "--size=0", file], capture_output=True, check=False)

    assert b"truncate: cannot open" in done.stderr
    assert file.stat().st_size == layout.SIZE
    journal.unlock()
