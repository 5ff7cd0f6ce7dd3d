"""Lanes of machine words beside lanes of residues, in any order."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fedcomp.core.bounds import Bounds
from fedcomp.core.errors import (
    CohortError,
    CryptoError,
    InvalidValueError,
    ResultOverflowError,
    TypeMismatchError,
)
from fedcomp.crypto.encoding import Digits, Lane, Packing, Residues, decode, encode
from tests.crypto.encoding.support import (
    DTYPES,
    assert_same,
    encoded_sum,
    exact_sum,
    field,
    random_field,
)

pytestmark = pytest.mark.filterwarnings("error")

WORD_MODULI = [2**8, 2**16, 2**32, 2**64]
WIDE_MODULI = []
for candidate in range(2**60 - 1, 2**60 - 400, -2):
    if math.gcd(candidate, math.prod(WIDE_MODULI)) == 1:
        WIDE_MODULI.append(candidate)


def word_packing(fields, capacity):
    """Each field in the narrowest word that holds its sum, or else in the lanes after those."""
    moduli, places = WORD_MODULI + WIDE_MODULI, []
    used = [0] * len(moduli)
    for spec in fields:
        radix, size = spec.grid.least_radix(capacity), spec.type.size
        if radix is not None and radix <= 2**64:
            lanes = [next(lane for lane, modulus in enumerate(moduli) if radix <= modulus)]
            places.append(Digits(lanes[0], used[lanes[0]], size, moduli[lanes[0]], 1))
        else:
            lanes = []
            while math.prod(moduli[lane] for lane in lanes) < spec.grid.least_product(capacity):
                lanes.append(len(moduli) - 1 - len(lanes))
            places.append(Residues(tuple(lanes), tuple(used[lane] for lane in lanes)))
        for lane in lanes:
            used[lane] += size
    return Packing(tuple(fields), capacity, tuple(map(Lane, moduli, used)), tuple(places))


@pytest.mark.parametrize("seed", range(4))
def test_sums_in_machine_words_are_exact_or_report_overflow(seed):
    rng, filled = np.random.default_rng(seed), set()
    for _ in range(25):
        clients, times = int(rng.integers(1, 5)), int(rng.choice([1, 1, 3, 2**18]))
        cases = [random_field(rng, dtype, clients) for dtype in rng.choice(DTYPES, 6)]
        fitting = []
        for spec, tensors in cases:
            if exact_sum(spec, tensors, times) is not None:
                fitting.append((spec, tensors))
                continue
            with pytest.raises(ResultOverflowError):
                encoded_sum(word_packing([spec], clients * times), [[t] for t in tensors], times)
        packing = word_packing([spec for spec, _ in fitting], clients * times)
        uploads = [[tensors[client] for _, tensors in fitting] for client in range(clients)]
        for found, case in zip(encoded_sum(packing, uploads, times), fitting, strict=True):
            assert_same(found, exact_sum(*case, times))
        filled |= {lane.modulus for lane in packing.lanes if lane.slots}
    assert filled > set(WORD_MODULI)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint32", "int64", "uint64"])
def test_a_digit_can_fill_its_word(dtype):
    limits, word = np.iinfo(dtype), np.dtype(dtype.removeprefix("u").replace("int", "uint"))
    values, modulus = np.array([limits.min, limits.max, 1], dtype), 2**limits.bits
    packing = Packing((field(dtype, (3,)),), 1, (Lane(modulus, 3),), (Digits(0, 0, 3, modulus, 1),))
    (words,) = encode(packing, [values])
    assert_same(words, np.array([0, modulus - 1, 1 - limits.min], word))
    assert_same(decode(packing, [words], 1)[0], values)


SMALL, WIDE = field("int8", (3,), Bounds(0, 3)), field("int64", (2,))
LANES = (Lane(WIDE_MODULI[0], 2), Lane(2**8, 2), Lane(WIDE_MODULI[1], 2))
DIGITS, RESIDUES = Digits(1, 0, 2, 7, 2), Residues((0, 2), (0, 0))
PACKING = Packing((SMALL, WIDE), 2, LANES, (DIGITS, RESIDUES))
ARRAYS = [np.int8([3, 0, 2]), np.int64([-(2**63), 5])]


def test_words_may_be_wider_and_padded_with_zeros():
    padded = [np.pad(words.astype(np.uint64), (0, 3)) for words in encode(PACKING, ARRAYS)]
    for found, expected in zip(decode(PACKING, padded, 1), ARRAYS, strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize(
    ("lane", "slot", "word"),
    [(0, 2, 1), (1, 2, 1), (1, 0, 4), (1, 0, 49), (1, 1, 7), (2, 1, 2**60 + 5), (2, 1, 6)],
)
def test_words_that_no_sum_gives_are_refused(lane, slot, word):
    lanes = [np.pad(words, (0, 1)) for words in encode(PACKING, ARRAYS)]
    lanes[lane][slot] = word
    with pytest.raises(CryptoError, match="not a sum"):
        decode(PACKING, lanes, 1)


def test_misshapen_lanes_and_impossible_counts_are_refused():
    first, *rest = encode(PACKING, ARRAYS)
    for wrong in ([], [first[:1]], [first[None]], [first.astype("u4")], [first.astype("i8")]):
        with pytest.raises(TypeMismatchError):
            decode(PACKING, [*wrong, *rest], 1)
    for contributors in (0, 3):
        with pytest.raises(CohortError):
            decode(PACKING, [first, *rest], contributors)


@pytest.mark.parametrize(
    ("lanes", "places", "words"),
    [
        (LANES, (DIGITS,), "one place for each"),
        (LANES, (Digits(3, 0, 2, 7, 2), RESIDUES), "outside the lanes"),
        (LANES, (Digits(1, 1, 2, 7, 2), RESIDUES), "outside the lanes"),
        (LANES, (Digits(1, 0, 2, 6, 2), RESIDUES), "cannot hold"),
        (LANES, (Digits(1, 0, 1, 7, 3), RESIDUES), "cannot hold"),
        (LANES, (Digits(1, 0, 1, 7, 2), RESIDUES), "cannot hold"),
        (LANES, (DIGITS, Residues((0,), (0,))), "cannot hold"),
        (LANES, (DIGITS, Residues((0, 2), (0,))), "one start for each"),
        ((*LANES[:2], LANES[0]), (DIGITS, RESIDUES), "cannot hold"),
        ((*LANES[:2], Lane(2**64, 2)), (DIGITS, RESIDUES), "cannot hold"),
        (LANES, (Digits(0, 0, 2, 7, 2), RESIDUES), "share a word"),
    ],
)
def test_a_packing_that_could_give_a_wrong_sum_cannot_be_built(lanes, places, words):
    with pytest.raises(InvalidValueError, match=words):
        Packing((SMALL, WIDE), 2, lanes, places)


def test_a_fields_digest_is_as_released():
    assert SMALL.digest.hex() == "7ee9c636c2e27add486147e00e9b605e8b649a621037afea6093ea254ab1551f"


def test_the_encoding_imports_no_scheme():
    code = "import sys, fedcomp.crypto.encoding; print(*sys.modules)"
    found = subprocess.check_output(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[3], text=True
    )
    assert not {"seal", "fedcomp.crypto.bfv", "fedcomp.crypto.tfhe"} & set(found.split())


@pytest.mark.parametrize("total", [2**63 - 1, -(2**63), 2**63, -(2**63) - 1, 2**64 - 2, -(2**64)])
def test_a_wide_total_just_past_int64_overflows_even_in_the_last_chunk(total):
    spec = field("int64", (2**14 + 1,))
    halves = np.zeros((2, spec.type.size), np.int64)
    halves[:, -1] = total // 2, total - total // 2
    packing, uploads = word_packing([spec], 2), [[half] for half in halves]
    assert isinstance(packing.places[0], Residues)
    if -(2**63) <= total < 2**63:
        assert_same(encoded_sum(packing, uploads, 1)[0], halves.sum(axis=0))
    else:
        with pytest.raises(ResultOverflowError):
            encoded_sum(packing, uploads, 1)


@pytest.mark.parametrize("reach", [2**30 - 1, 2**30, 2**30 + 1])
def test_totals_on_either_side_of_32_bits_are_exact(reach):
    spec = field("float64", (3,), Bounds(-reach, reach, step=1))
    values = np.float64([-reach, reach, -1])
    assert_same(encoded_sum(word_packing([spec], 2), [[values]] * 2, 1)[0], 2 * values)
