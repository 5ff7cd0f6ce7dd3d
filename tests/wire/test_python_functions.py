import numpy as np
import pytest

import fedcomp as fc
from tests.processes import output_of

SAVE = """
import statistics, numpy as np, fedcomp as fc
fc.save(fc.python_computation(statistics.median, (np.float64, [3]), result=np.float64), "median")
"""


def test_a_file_calls_an_undecorated_function_only_if_it_is_allowed(tmp_path):
    output_of("-c", SAVE, cwd=tmp_path)
    with pytest.raises(fc.ExecutionError, match="allow_python"):
        fc.load(tmp_path / "median")(np.array([1, 9, 2]))
    assert fc.load(tmp_path / "median", allow_python=["statistics:median"])([1, 9, 2]) == 2
