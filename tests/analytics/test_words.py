"""How counts and matrices are shortened for a sum, and how a column is put in bins."""

import math

import numpy as np
import pytest

from fedcomp.analytics.engine.summing import LARGEST_WORD
from fedcomp.analytics.queries import agreement, words


@pytest.mark.parametrize("most", [None, 0, 1, 255, 8191, 8192, 2**26 - 1, 2**26, 2**40])
@pytest.mark.parametrize("size", [0, 1, 7, 53])
def test_packed_counts_add_up_even_when_every_total_is_the_most(most, size):
    totals = np.full(size, 2**52 if most is None else most)
    totals[::3] //= 3
    first = np.random.default_rng(size).integers(0, totals + 1)
    shares = [words.from_counts(counts, most) for counts in (first, totals - first)]
    assert all(share.max(initial=0) <= LARGEST_WORD for share in shares)
    np.testing.assert_array_equal(words.to_counts(sum(shares), most, size), totals)


def test_small_counts_share_a_word_and_one_too_large_is_refused():
    assert len(words.from_counts(np.arange(300), 300)) == 75
    with pytest.raises(ValueError, match="larger than its total"):
        words.from_counts(np.array([301]), 300)


def test_the_number_of_words_does_not_tell_a_small_sets_size():
    lengths = {len(words.from_counts(np.zeros(1000, int), most)) for most in range(8192)}
    assert lengths == {250}


def test_each_value_falls_in_the_bin_of_its_sign_and_its_eighth_of_a_power_of_two():
    ends = [math.ldexp(1 + eighth / 8, power) for power in range(-18, 34) for eighth in range(8)]
    sizes = [0.0, 5e-324, 1e-300, 1e100, *ends, *np.nextafter(ends, 0)]
    values, wanted = np.array([*sizes, *(-size for size in sizes)]), np.zeros(769, int)
    for value in values:
        mantissa, exponent = math.frexp(abs(value))
        place = min(max(8 * (exponent + 15) + int(16 * mantissa) - 7, 1), 384)
        wanted[384 + int(np.sign(value)) * place] += 1
    np.testing.assert_array_equal(agreement._histogram(values), wanted)


@pytest.mark.parametrize("size", [0, 1, 2, 51])
def test_a_symmetric_matrix_is_sent_as_a_triangle(size):
    half = np.random.default_rng(size).normal(size=(size, size))
    triangle = words.from_symmetric(half + half.T)
    assert len(triangle) == size * (size + 1) // 2
    np.testing.assert_array_equal(words.to_symmetric(triangle), half + half.T)
