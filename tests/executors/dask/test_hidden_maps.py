"""Separable maps on a cluster, whose workers add up the masked uploads."""

import numpy as np
import pytest

from tests.executors.dask.cluster import on_dask
from tests.hidden_maps import COMMON


@pytest.mark.parametrize("name", COMMON)
def test_a_hidden_map_equals_numpy(client, name):
    case = COMMON[name]
    data = case.data(rows=(40, 0, 13, 5, 9))
    with on_dask(client, case.policy(), clients_per_task=2, keyholders=3):
        np.testing.assert_array_equal(case.computation()(*data), case.expected(*data))
