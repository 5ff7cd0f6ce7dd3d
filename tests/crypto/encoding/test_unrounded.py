"""Rounding while encoding gives the very words that rounding first does."""

import numpy as np
import pytest

from fedcomp.core.bounds import Bounds
from fedcomp.core.errors import BoundsError, TypeMismatchError
from fedcomp.crypto.encoding import encode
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
