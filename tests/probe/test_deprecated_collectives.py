"""torch marks some collectives with @deprecated, whose wrapper is in another file in each recent Python."""

import pytest

from stallscope_probe.recording import call_sites


@pytest.mark.parametrize("file", ["typing_extensions.py", "warnings.py", "_py_warnings.py"])
def test_the_wrapper_is_not_the_call_site(file):
    wrapper = eval(compile("lambda collective: collective()", f"/usr/lib/python3/{file}", "eval"))

    site, *_ = wrapper(call_sites.locate)

    assert site.f_code.co_filename == __file__
