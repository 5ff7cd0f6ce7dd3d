"""A hidden map gives NumPy's result for a client's -0, or is refused."""

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.core.ranges import Range
from fedcomp.core.types import TensorType
from fedcomp.crypto import separable
from tests.crypto.separable.test_random_maps import by_inner_products, separated

F32 = np.float32
QUARTERS = TensorType(F32, [2]), Range(F32(-1), F32(1), 0.25)
WHOLE = TensorType(F32, [2]), Range(F32(-2), F32(2), 1)
VALUES = [-0.0, 0.0, -0.25, 0.25, -1.0]
MAPS = {
    "divide": lambda x, t: t / np.round(x) > 0,
    "divide by the input": lambda x, t: t / x > 0,
    "divide by a product": lambda x, t: 1 / (np.trunc(x) * t) > 0,
    "divide by a choice": lambda x, t: 1 / np.where(t > 0, np.ceil(x), -x) > 0,
    "divide by a sum": lambda x, t: 1 / np.sum(x * t) > 0,
    "divide by an inner product": lambda x, t: 1 / (x @ t) > 0,
    "floor_divide": lambda x, t: t // np.round(x) > 0,
    "power": lambda x, t: np.round(x) ** np.minimum(t, -1) > 0,
    "copysign": lambda x, t: np.copysign(t, np.round(x)) > 0,
    "arctan2 of y": lambda x, t: np.arctan2(np.round(x), t) > 1,
    "arctan2 of x": lambda x, t: np.arctan2(t * 0, np.round(x)) > 1,
    "arctan2 at the client": lambda x, t: np.arctan2(x[0], x[1]) > t,
}


def count_of(flags_of):
    return lambda x, t: flags_of(x, t).astype(np.int32)


@pytest.mark.parametrize("name", MAPS)
def test_a_table_keeps_the_sign_of_a_zero(name):
    function = count_of(MAPS[name])
    _, found = separated(function, [QUARTERS], [WHOLE])
    for x in (F32([a, b]) for a in VALUES for b in (-0.0, -1.0)):
        for t in (F32([1, 2]), F32([-1, -0.0])):
            with np.errstate(all="ignore"):
                expected = function(x, t)
            np.testing.assert_array_equal(by_inner_products(found, [[x]], [t])[0], expected)


@pytest.mark.parametrize(
    "flags_of",
    [
        lambda x, t: x > t,
        lambda x, t: t / (x + 2) > 0,
        lambda x, t: t / np.abs(x) > 1,
        lambda x, t: (x * t) ** 2 > 1,
        lambda x, t: 1 / (1 + np.exp(-x * t)) > 0.6,
    ],
)
def test_a_table_is_no_longer_where_the_sign_cannot_matter(flags_of):
    _, found = separated(count_of(flags_of), [QUARTERS], [WHOLE])
    assert found.form.results[0].sizes[-1] <= 9


def test_a_negative_zero_that_a_scatter_would_lose_is_refused():
    def function(x, t):
        cells = -np.abs(t)
        np.add.at(cells, (x > 0).astype(np.int64), x * t)
        return (1 / cells > 0).astype(np.int32)

    with pytest.raises(separable.NotSeparableError, match="sign of a zero"):
        separated(function, [QUARTERS], [WHOLE])


def run_hidden(function, readings, t, low=-4, **policy):
    local = fc.numpy_computation(F32, F32)(function)

    @fc.federated_computation(fc.FederatedType(F32, fc.CLIENTS), fc.FederatedType(F32, fc.SERVER))
    def total(x, t):
        return fc.federated_sum(fc.federated_map(local, (x, fc.federated_broadcast(t))))

    bounds = {"x": fc.Bounds(low, 4, step=0.25), "t": fc.Bounds(1, 4, step=1)}
    encryption = fc.Encryption(bounds=bounds, hide_from_clients=["t"], **policy)
    with fc.local_context(fc.fhe_pipeline(encryption)):
        return total(readings, t)


def test_under_encryption_a_value_that_rounds_to_negative_zero_counts_as_in_numpy():
    assert run_hidden(count_of(MAPS["divide"]), [-0.25, -0.5, 0.25, 3.0, -2.0], 2.0) == 2


def test_a_value_that_its_bounds_have_rounded_is_never_negative_zero():
    """For -0 this function is infinite, which the server would find and report."""
    assert run_hidden(lambda x, t: np.exp(-t / x), [0.0, -0.0, 2.0], 2.0, low=0) == np.exp(F32(-1))


@pytest.mark.parametrize("name", ["divide", "floor_divide", "power", "copysign", "arctan2 of y"])
def test_a_circuit_refuses_what_could_show_the_sign_of_an_encrypted_zero(name):
    with pytest.raises(fc.CompileError, match="cannot run under FHE"):
        run_hidden(count_of(MAPS[name]), [-0.25, 0.25, 1.0], 2.0, separate_maps=False)
