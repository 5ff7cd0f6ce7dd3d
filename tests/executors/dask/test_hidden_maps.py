"""Separable maps and encrypted selections on a cluster."""

import numpy as np
import pytest

import fedcomp as fc
from tests.executors.dask.cluster import on_dask
from tests.hidden_maps import COMMON
from tests.programs import sum_of_selected


@pytest.mark.parametrize("name", COMMON)
def test_a_hidden_map_equals_numpy(client, name):
    case = COMMON[name]
    data = case.data(rows=(40, 0, 13, 5, 9))
    with on_dask(client, case.policy(), clients_per_task=2, keyholders=3):
        np.testing.assert_array_equal(case.computation()(*data), case.expected(*data))


def test_clients_select_under_encryption(client):
    with on_dask(client, fc.Encryption(), clients_per_task=2):
        assert sum_of_selected([[0, 1], [2], [2, 2], [], [1]], 2, [1, 20, 300]) == 941
