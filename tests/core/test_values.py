import numpy as np
import pytest

from fedcomp.core.errors import TypeMismatchError
from fedcomp.core.types import SequenceType, to_type
from fedcomp.core.values import check_leaves, from_leaves, to_leaves


def round_trip(value, spec):
    spec = to_type(spec)
    return from_leaves(spec, to_leaves(value, spec))


@pytest.mark.parametrize(
    ("value", "spec", "cause"),
    [
        (1.5, np.int32, "float64"),
        (2**31, np.int32, "outside the range"),
        (-1, np.uint8, "outside the range"),
        (2**64, np.uint64, "outside the range"),
        (1e39, np.float32, "outside the range"),
        (True, np.int32, "bool"),
        (1, np.bool_, "int64"),
        (1j, np.float64, "complex"),
        ("7", np.int32, "text"),
        (None, np.float32, "NoneType"),
        (7, str, "int"),
        ([1, 2], (np.int32, [3]), r"shape \[2\]"),
        ([[1], [2, 3]], (np.int32, [2, None]), "different lengths"),
        (np.ma.array([1.0, 2.0], mask=[0, 1]), (np.float64, [2]), "masked"),
        ({"a": 1, "c": 2}, {"a": np.int32, "b": np.int32}, "fields a, c"),
        ("abc", SequenceType(str), "a str"),
    ],
)
def test_a_value_that_would_lose_something_is_refused(value, spec, cause):
    with pytest.raises(TypeMismatchError, match=cause):
        round_trip(value, spec)


def test_the_largest_integers_stay_exact():
    assert round_trip([2**64 - 1, 1], (np.uint64, [2])).tolist() == [2**64 - 1, 1]
    assert round_trip([-(2**63), 2**63 - 1], (np.int64, [2])).tolist() == [-(2**63), 2**63 - 1]


def test_dicts_are_matched_by_key():
    assert round_trip({"b": 2, "a": 1}, {"a": np.int32, "b": np.int32}) == {"a": 1, "b": 2}


def test_an_error_does_not_show_the_value():
    with pytest.raises(TypeMismatchError) as caught:
        round_trip(987654321987, np.int32)
    assert "987654321987" not in str(caught.value)


def test_a_result_shares_no_memory_with_its_leaf():
    given = np.zeros(2, np.float32)
    assert not np.shares_memory(round_trip(given, (np.float32, [2])), given)


@pytest.mark.parametrize("leaf", [np.zeros(2, np.int64), np.zeros(3, np.int32), [], b""])
def test_received_leaves_are_never_converted(leaf):
    with pytest.raises(TypeMismatchError):
        check_leaves([to_type((np.int32, [2]))], [leaf], "A value")
