"""Random maps, as inner products and as NumPy runs them. Nothing here is encrypted."""

import os

import numpy as np
import pytest

from fedcomp.core.errors import ResultOverflowError
from fedcomp.core.ranges import Range
from fedcomp.core.types import TensorType
from fedcomp.crypto import separable
from fedcomp.local.tensor import trace
from tests.random_maps import RandomMap

COUNT = int(os.environ.get("RANDOM_MAPS", "120"))


def by_inner_products(found, clients, hidden):
    moduli = separable.choose_moduli(found.form, len(clients))
    weights = found.at_server.program.run(found.at_server.pick([*clients[0], *hidden]))
    factors = [found.at_client.program.run(found.at_client.pick(own)) for own in clients]
    totals = []
    for result in found.form.results:
        rows = sum(separable.clients_residues(result, each, moduli) for each in factors)
        columns = separable.hidden_residues(result, weights, moduli)
        residues = [
            separable.inner_products(left % np.uint64(modulus), right, modulus)
            for left, right, modulus in zip(rows, columns, moduli, strict=True)
        ]
        totals.append(separable.to_result(result, residues, moduli, len(clients), "It"))
    return totals


def separated(function, own, hidden):
    """Each operand is its type and range."""
    types, ranges = zip(*own, *hidden, strict=True)
    program = trace(lambda x: [function(*x)], types, "random")[0]
    roles = ("client",) * len(own) + ("hidden",) * len(hidden)
    return program, separable.separate(program, roles, ranges, (program.output_types[0].dtype,))


@pytest.mark.parametrize("start", range(4))
def test_random_maps_equal_numpy_at_the_edges_of_their_bounds(start):
    refused, seeds = 0, range(start, COUNT, 4)
    for seed in seeds:
        case = RandomMap(seed)
        own, hidden = (
            [(each.type, each.bounds.range_for(each.type.dtype)) for each in side]
            for side in (case.own, case.hidden)
        )
        try:
            program, found = separated(case.function, own, hidden)
        except separable.NotSeparableError:
            refused += 1
            continue
        for clients, values in case.inputs():
            [total] = by_inner_products(found, clients, values)
            expected = case.expected(clients, values)
            np.testing.assert_array_equal(total, expected, f"{seed}\n{program.pretty()}")
            assert total.dtype == expected.dtype
    assert refused < 0.3 * len(seeds)


def integers(low, high, dtype=np.int64, shape=()):
    return TensorType(dtype, shape), Range(dtype(low), dtype(high), 1)


@pytest.mark.parametrize(
    ("high", "moduli"),
    [
        (2**32 - 1, (2**32,)),
        (2**32, (2**36,)),
        (2**36 - 1, (2**36,)),
        (2**36, (2**32, 2**32 - 1)),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_sum_that_just_fills_its_moduli_comes_back(high, moduli, sign):
    ends = sorted([0, sign * high])
    _, found = separated(np.multiply, [integers(*ends)], [integers(0, 1)])
    assert separable.choose_moduli(found.form, 1) == moduli
    for value in (0, sign, sign * (high - 1), sign * high):
        assert by_inner_products(found, [[np.array(value)]], [np.array(1)]) == [value]


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_integers_of_any_size_are_exact_or_overflow(dtype):
    limits = np.iinfo(dtype)
    anything = integers(limits.min, limits.max, dtype)
    _, found = separated(np.multiply, [anything], [anything])
    for x, w in [(limits.min, 1), (limits.max, 1), (1, limits.max), (3, limits.max // 3)]:
        assert by_inner_products(found, [[dtype(x)]], [dtype(w)])[0].item() == x * w
    with pytest.raises(ResultOverflowError, match=f"does not fit {dtype.__name__}"):
        by_inner_products(found, [[dtype(2**32)]], [dtype(2**32)])


def test_a_perfect_fit_has_no_error_however_large_the_values():
    """Multiplied out in floats, the squares would cancel to their rounding errors."""
    rows = TensorType(np.float32, [None]), None
    _, found = separated(
        lambda x, y, w: np.sum((x * w - y) ** 2), [rows, rows], [(TensorType(np.float32), None)]
    )
    x = np.float32([1e30, -3.7e-20, 12345.678, 0])
    assert by_inner_products(found, [[x, x * 4]], [np.float32(4)]) == [0]
    assert by_inner_products(found, [[x, x * 4 + np.float32([0, 0, 0, 3])]], [np.float32(4)]) == [9]


def test_a_form_is_the_same_after_its_parts():
    _, found = separated(
        lambda x, y, t: np.sum((x > t) * y),
        [integers(0, 9, shape=[None]), integers(0, 9999, shape=[None])],
        [integers(0, 9)],
    )
    assert separable.Form.from_parts(found.form.to_parts()) == found.form
    assert found.form.results[0].sizes == (1, 1, 1, 10)
