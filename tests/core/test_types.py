import collections

import numpy as np
import pytest

from fedcomp.core.errors import PlacementError, TypeMismatchError
from fedcomp.core.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    TensorType,
    leaf_paths,
    leaf_types,
    to_type,
)


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        (np.float32, "float32"),
        (str, "str"),
        ((np.int64, [None, 2]), "int64[?,2]"),
        (TensorType(np.bool_, None), "bool(shape=None)"),
        ({"a": np.int32, "b": (np.int8, np.float64)}, "<a=int32,b=<int8,float64>>"),
        ([("a", np.int32), np.int8], "<a=int32,int8>"),
        ((), "<>"),
        (SequenceType(np.int32), "int32*"),
        (FederatedType(np.int32, CLIENTS), "{int32}@CLIENTS"),
        (FederatedType(np.int32, CLIENTS, all_equal=True), "int32@CLIENTS"),
        (FederatedType(np.int32, SERVER), "int32@SERVER"),
        (FunctionType(None, np.int32), "( -> int32)"),
        (FunctionType((), ()), "(<> -> <>)"),
    ],
)
def test_notation(spec, text):
    assert str(to_type(spec)) == text


@pytest.mark.parametrize("spec", [None, 3, "no such dtype", list, np.datetime64, np.longdouble])
def test_what_is_not_a_type_is_refused(spec):
    with pytest.raises(TypeMismatchError, match="not a type"):
        to_type(spec)


def test_malformed_types_are_refused():
    with pytest.raises(TypeMismatchError, match="negative"):
        TensorType(np.int32, [-1])
    with pytest.raises(TypeMismatchError, match="distinct"):
        StructType([("a", np.int32), ("a", np.int32)])
    with pytest.raises(PlacementError):
        FederatedType(FederatedType(np.int32, SERVER), CLIENTS)


def test_the_container_takes_no_part_in_equality():
    Point = collections.namedtuple("Point", "x y")
    assert to_type(Point(np.int32, np.int32)) == to_type({"x": np.int32, "y": np.int32})


@pytest.mark.parametrize(
    ("general", "specific"),
    [
        ((np.int32, [None]), (np.int32, [3])),
        (TensorType(np.int32, None), (np.int32, [None])),
        ({"a": np.int32}, [np.int32]),
        (FederatedType(np.int32, CLIENTS), FederatedType(np.int32, CLIENTS, all_equal=True)),
        (FunctionType((np.int32, [3]), np.int32), FunctionType((np.int32, [None]), np.int32)),
    ],
)
def test_assignability_goes_one_way(general, specific):
    assert to_type(general).is_assignable_from(to_type(specific))
    assert not to_type(specific).is_assignable_from(to_type(general))


def test_a_placed_struct_has_placed_leaves():
    spec = to_type({"model": FederatedType({"w": np.float32, "rest": [np.int8]}, SERVER)})
    assert list(map(str, leaf_types(spec))) == ["float32@SERVER", "int8@SERVER"]
    assert leaf_paths(spec) == [("model", "w"), ("model", "rest", 0)]
