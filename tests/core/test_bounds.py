import numpy as np
import pytest

from fedcomp.core.bounds import Bounds
from fedcomp.core.errors import BoundsError, InvalidValueError, TypeMismatchError
from fedcomp.core.types import TensorType


def test_rounds_to_the_nearest_multiple_with_ties_to_even():
    values = np.array([0.2, 0.25, 0.75, 9.9], np.float32)
    assert Bounds(0, 10, step=0.5).apply(values).tolist() == [0, 0, 1, 10]


def test_floats_with_no_step_are_only_checked():
    assert Bounds(0, 1).apply(np.array(1e-30)) == 1e-30


def test_an_end_is_compared_in_the_values_own_dtype():
    assert Bounds(0, 0.1).apply(np.array(0.1, np.float32)) == np.float32(0.1)


@pytest.mark.parametrize("value", [-0.01, 10.01, np.nan, np.inf])
def test_outside_is_an_error_that_hides_the_value(value):
    with pytest.raises(BoundsError) as caught:
        Bounds(0, 10, step=0.5).apply(np.array([1, value]))
    assert ".01" not in str(caught.value)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_clipping_does_not_hide_what_is_not_a_number(value):
    with pytest.raises(BoundsError, match="NaN or infinite"):
        Bounds(0, 1, clip=True).apply(np.array(value))


def test_arrays_bound_each_element():
    bounds = Bounds([0, 10], [1, 20], step=[0.25, 5], clip=True)
    assert bounds.apply(np.array([[0.3, 3], [7, 17]])).tolist() == [[0.25, 10], [1, 15]]


def test_the_widest_integers_are_compared_exactly():
    bounds = Bounds(0, 2**63 - 2)
    assert bounds.apply(np.array(2**63 - 2)) == 2**63 - 2
    with pytest.raises(BoundsError):
        bounds.apply(np.array(2**63 - 1))


def test_results_lie_in_the_range_within_half_a_step_and_stay_put():
    rng = np.random.default_rng(0)
    for _ in range(300):
        dtype = np.dtype(rng.choice(["float32", "float64", "int16", "int64"]))
        low = rng.uniform(-100, 100)
        high = low + rng.uniform(2, 50)
        step = rng.uniform(0.01, 3) if dtype.kind == "f" else rng.integers(1, 7)
        bounds = Bounds(low, high, step=step)
        ends = [low, high] if dtype.kind == "f" else [np.ceil(low), np.floor(high)]
        values = np.array([*ends, *rng.uniform(*ends, 20)]).astype(dtype)
        rounded, limits = bounds.apply(values), bounds.range_for(dtype)
        assert rounded.dtype == dtype
        assert np.all((limits.low <= rounded) & (rounded <= limits.high))
        assert np.abs(rounded - values).max() <= step / 2 + 2e-5
        assert np.array_equal(bounds.apply(rounded), rounded)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Bounds(1, 0),
        lambda: Bounds(0, np.inf),
        lambda: Bounds(0, "1"),
        lambda: Bounds(0, 1, step=0),
        lambda: Bounds([0, 0], [1, 1, 1]),
        lambda: Bounds(0, 1, step=1e-20),
    ],
)
def test_unusable_bounds_are_refused(make):
    with pytest.raises(InvalidValueError):
        make()


@pytest.mark.parametrize(
    ("bounds", "spec"),
    [
        (Bounds(0, 1, step=0.5), TensorType(np.int32)),
        (Bounds(0.2, 0.8), TensorType(np.int32)),
        (Bounds([0, 0], 1), TensorType(np.float32, [3])),
        (Bounds(0, 1), TensorType(str)),
        (Bounds(0, 127, step=10), TensorType(np.int8)),
        (Bounds(0, 2**54, step=5), TensorType(np.int64)),
    ],
)
def test_bounds_that_do_not_fit_the_type_are_refused(bounds, spec):
    with pytest.raises(TypeMismatchError):
        bounds.check_type(spec)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_a_large_tensor_rounds_as_its_rows_do(dtype):
    values = np.random.default_rng(0).uniform(-900, 900, (7, 20_001)).astype(dtype)
    bounds = Bounds(-1000, 1000, step=3)
    rows = np.stack([bounds.apply(row) for row in values])
    np.testing.assert_array_equal(bounds.apply(values), rows, strict=True)
    np.testing.assert_array_equal(bounds.apply(values.T), rows.T, strict=True)


@pytest.mark.parametrize("exponent", [-140, -99, -21, 0, 7, 98, 120])
def test_float32_rounds_exactly_as_it_would_in_float64(exponent):
    step, random = 2.0**exponent, np.random.default_rng(0)
    most = min(step * 2**40, 2.0**126)
    counts = np.concatenate([np.arange(-9, 9) / 2, 2.0 ** random.uniform(-60, 40, 1000)])
    values = np.clip(counts * step, -most, most).astype(np.float32)
    expected = (np.rint(values.astype(np.float64) / step) * step + 0.0).astype(np.float32)
    assert Bounds(-most, most, step=step).apply(values).tobytes() == expected.tobytes()


def test_rounding_past_the_largest_float32_is_refused():
    most = np.finfo(np.float32).max
    with pytest.raises(TypeMismatchError, match="overflows"):
        Bounds(0, most, step=2.0**110).apply(np.float32([most]))
