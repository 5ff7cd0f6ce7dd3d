import numpy as np
import pytest

from fedcomp.core.errors import ResultOverflowError
from fedcomp.core.types import TensorType
from fedcomp.local.totals import Total


def add_up(values, dtype):
    total = Total(TensorType(dtype))
    for value in values:
        total.add(np.array(value, dtype))
    return total.result()


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_integers_are_exact_or_overflow(dtype):
    rng, limits = np.random.default_rng(1), np.iinfo(dtype)
    edges = [limits.min, limits.min + 1, 0, 1, limits.max // 2, limits.max - 1, limits.max]
    for _ in range(200):
        values = [edges[index] for index in rng.integers(len(edges), size=rng.integers(5))]
        if limits.min <= sum(values) <= limits.max:
            result = add_up(values, dtype)
            assert (int(result), result.dtype) == (sum(values), dtype)
        else:
            with pytest.raises(ResultOverflowError):
                add_up(values, dtype)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_finite_floats_never_add_up_to_infinity(dtype):
    with pytest.raises(ResultOverflowError):
        add_up([np.finfo(dtype).max] * 2, dtype)
    assert add_up([np.inf, 1], dtype) == np.inf


def test_float32_is_added_in_float64():
    assert add_up([2**24, 1, 1], np.float32) == 2**24 + 2
