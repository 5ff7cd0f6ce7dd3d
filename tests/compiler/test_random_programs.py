"""The compiler keeps the results of random programs."""

import numpy as np
import pytest

import fedcomp as fc
from tests.compiler.random_programs import BOUNDS, POLICIES, random_case


def check(computation, arguments, expected):
    for actual, wanted in zip(computation(*arguments), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize("seed", range(40))
def test_each_pass_keeps_the_type_and_the_result(seed):
    computation, arguments, expected = random_case(seed)
    check(computation, arguments, expected)
    signature = computation.type_signature
    for each in fc.fhe_pipeline(fc.Encryption(bounds=BOUNDS if seed % 2 else {})).passes:
        computation = each(computation)
        assert computation.type_signature == signature
        check(computation, arguments, expected)


@pytest.mark.parametrize("options", POLICIES, ids=str)
def test_place_keeps_the_result_under_every_policy(options):
    policy, marked = fc.Encryption(bounds=BOUNDS, **options), 0
    for seed in range(80):
        computation, arguments, expected = random_case(seed)
        try:
            placed = fc.ir.Place(policy)(fc.ir.Bound(policy)(computation))
        except fc.CompileError as error:
            assert "reads nothing of any client's" in str(error)
            continue
        check(placed, arguments, expected)
        marked += "under=" in str(placed)
    assert marked >= 10
