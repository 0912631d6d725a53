import pytest

from tests.probeless.explaining import CASES, explain, files_of
from tests.support import golden


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_diagnosis_is_the_saved_one(case):
    golden.check("cases", case.name, golden.lines_of(explain(*files_of(case))[1]))
