"""Rounding while encoding gives the very words that rounding first does."""

import numpy as np
import pytest

from fedcomp.core.bounds import Bounds
from fedcomp.core.errors import BoundsError, TypeMismatchError
from fedcomp.crypto.encoding import encode, in_steps
from fedcomp.crypto.masks.layout import choose_packing
from tests.crypto.encoding.support import FLOATS, field

FLOAT_BOUNDS = [
    Bounds(-1, 1, step=2**-21),
    Bounds(-1, 1, step=2**-40),
    Bounds(-0.3, 7.7, step=0.5, clip=True),
    Bounds(1000, 1010, step=2**-20, clip=True),
    Bounds(-100, 100, step=4),
    Bounds(-1, 1, step=0.1),
    Bounds(1, 2),
    Bounds(-1, [1, 2], step=[0.25, 0.5], clip=True),
]
WHOLE_BOUNDS = [Bounds(0, 1, clip=True), Bounds(-(2**52), 2**52), Bounds(-9, 100, step=4)]


@pytest.mark.parametrize(
    ("dtype", "bounds"),
    [(dtype, bounds) for dtype in FLOATS for bounds in FLOAT_BOUNDS]
    + [(dtype, bounds) for dtype in ("int8", "uint32", "int64") for bounds in WHOLE_BOUNDS],
)
def test_the_words_are_those_of_the_rounded_values(dtype, bounds):
    spec = field(dtype, (20_000, 2), bounds)
    low, high = (float(end) for end in (spec.range.low.min(), spec.range.high.max()))
    values = np.random.default_rng(0).uniform(low, high, spec.type.shape)
    values[:4000] = low + np.arange(4000)[:, None] * spec.range.step / 2  # Ties, and the ends.
    values = np.clip(values, low - bounds.clip, high + bounds.clip).astype(dtype)
    packing = choose_packing([spec], 8)
    fused, expected = (encode(packing, [f(values)]) for f in (bounds.limit, bounds.apply))
    for found, wanted in zip(fused, expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


def test_other_bounds_than_the_fields_do_not_stand_in_for_its_check():
    packing = choose_packing([field("float32", (2,), Bounds(-1, 1, step=0.5))], 4)
    with pytest.raises(BoundsError, match="outside its range"):
        encode(packing, [Bounds(-9, 9, step=0.5).limit(np.float32([0, 3]))])
    with pytest.raises(BoundsError, match="between the steps"):
        encode(packing, [Bounds(-1, 1, step=0.25).limit(np.float32([0, 0.25]))])
    with pytest.raises(TypeMismatchError):
        encode(packing, [Bounds(-1, 1, step=0.5).limit(np.float32([0]))])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("step", [2.0**-1074, 2.0**-149, 2.0**-99, 1.0, 2.0**70, 2.0**970])
@pytest.mark.parametrize("reach", [1, 2**22 - 1, 2**22, 2**23, 2**51 - 1, 2**51, 2**52])
def test_rounding_is_right_at_the_ends_of_a_range_and_the_edges_of_a_chunk(dtype, step, reach):
    limits = np.finfo(dtype)
    step = min(max(step, float(limits.smallest_subnormal)), float(limits.max + 0.0) / 2**53)
    step, size = 2.0 ** np.floor(np.log2(step)), 2**15 + 12
    end = (reach + 0.25 * (reach < 2**51)) * step  # Past the last multiple, where that can be.
    bounds = Bounds(-end, end, step=step, clip=True)
    counts = np.array([reach + 0.25, reach, reach - 0.5, reach - 1.5, 0.5, 1.5, 0.4, 0.0])
    values = np.resize(np.concatenate([counts, -counts, [1]]) * step, size).astype(dtype)
    packing = choose_packing([field(dtype, (size,), bounds)], 4)
    fused, expected = (encode(packing, [f(values)]) for f in (bounds.limit, bounds.apply))
    for found, wanted in zip(fused, expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("counting", [np.int32, np.int64])
@pytest.mark.parametrize(
    ("dtype", "bounds"),
    [
        ("float32", Bounds(-1, 1, step=2**-21)),
        ("float32", Bounds(-1, 1, step=2**-30)),
        ("float64", Bounds(-9, 9, step=0.5, clip=True)),
        ("int64", Bounds([-9, 0], 9)),
        ("float64", Bounds(-1, 1, step=0.1)),
        ("int8", Bounds(-100, 100)),
        ("uint64", Bounds(0, 100, step=4)),
    ],
)
def test_counts_for_a_noisy_sum_are_those_of_the_rounded_values(dtype, bounds, counting):
    spec = field(dtype, (2**14 + 1, 2), bounds)
    values = (
        np.random.default_rng(0).uniform(bounds.low, bounds.high, spec.type.shape).astype(dtype)
    )
    expected = spec.to_integers(bounds.apply(values))
    for summand in (bounds.limit(values), bounds.apply(values)):
        assert in_steps(spec, summand, counting).reshape(-1).tolist() == expected
    values[-1, -1] = 101
    with pytest.raises(BoundsError, match="outside its range"):
        in_steps(spec, values, counting)
