import statistics

import numpy as np
import pytest

import fedcomp as fc


def test_a_file_calls_an_undecorated_function_only_if_it_is_allowed(tmp_path):
    median = fc.python_computation(statistics.median, (np.float64, [3]), result=np.float64)
    fc.save(median, tmp_path / "median")
    with pytest.raises(fc.ExecutionError, match="allow_python"):
        fc.load(tmp_path / "median")([1, 9, 2])
    assert fc.load(tmp_path / "median", allow_python=["statistics:median"])([1, 9, 2]) == 2
