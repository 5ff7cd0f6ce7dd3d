"""Oblivious inner products, with real ciphertexts."""

import math

import numpy as np
import pytest

from fedcomp.core.errors import CompileError, CryptoError
from fedcomp.crypto.bfv import products
from fedcomp.crypto.bfv.messages import ENVELOPE, Kind
from fedcomp.crypto.bfv.products import Asker, Products, answer
from fedcomp.crypto.bfv.tiling import DEGREE, Sizes

WIDEST = 2**36
# A question may take 512 MiB, which is so many ciphertexts.
LONGEST = 1616 * DEGREE


def residues(modulus, sizes, seed=0):
    """Values and weights, of which many are at the ends and the middle of the modulus."""
    generator, edges = np.random.default_rng(seed), [0, 1, modulus // 2, modulus - 1]
    for count in (sizes.rows, sizes.columns):
        shape = (sizes.stacks, count, sizes.terms)
        anywhere = generator.integers(0, modulus, shape)
        yield np.where(anywhere % 2, anywhere, generator.choice(edges, shape)).astype(np.uint64)


@pytest.mark.parametrize("modulus", [2**32, 2**32 - 1, WIDEST])
def test_products_of_every_shape_equal_those_of_python_integers(modulus):
    shapes = [(1, 1, 1, 1), (1, 1, 1, DEGREE + 1), (100, 1, 1, 1), (3, 4, 5, 700), (1, 130, 70, 2)]
    lane = Products(modulus, tuple(Sizes(*shape) for shape in shapes))
    values, weights = zip(*(residues(modulus, sizes) for sizes in lane.sizes), strict=True)
    asker = Asker(lane)
    question = asker.ask(weights)
    reply = answer(lane, question, values)
    assert (len(question), len(reply)) == (lane.question_bytes, lane.answer_bytes)
    for found, left, right in zip(asker.read(reply), values, weights, strict=True):
        expected = left.astype(object) @ right.astype(object).swapaxes(1, 2) % modulus
        np.testing.assert_array_equal(found, expected)


def noise_of(lane, asker, reply):
    """Of the one result, worked out from the secret key with Python's integers."""
    ring, t = lane.ring, lane.modulus
    primes = ring.settings["primes"][:3]
    q = math.prod(primes)
    probe = np.zeros((2, 3, DEGREE), np.uint64)
    probe[1, :, 0] = [q // t % prime for prime in primes]  # This decrypts to the key itself.
    key = ring.slots(asker.decryptor.decrypt(ring.from_coefficients(probe))).astype(object)
    key = np.where(key == t - 1, -1, key)
    [(_, _, powers, ciphertext)] = asker.ciphertexts_in(reply)
    words, power = ring.coefficients(ciphertext).astype(object), powers.item()
    first, second = sum(words[:, i] * (q // p * pow(q // p, -1, p)) for i, p in enumerate(primes))
    signs = np.where(np.arange(DEGREE) <= power, 1, -1)
    phase = first[power] + (second * signs * key[(power - np.arange(DEGREE)) % DEGREE]).sum()
    result = int(asker.read(reply)[0].item())
    return (phase - (q * result + t // 2) // t + q // 2) % q - q // 2


@pytest.mark.parametrize("terms", [2**20, pytest.param(LONGEST, marks=pytest.mark.slow)])
def test_the_flood_is_over_40_bits_larger_than_the_noise_that_it_hides(terms, monkeypatch):
    lane = Products(WIDEST, (Sizes(1, 1, 1, terms),))
    asker, values = Asker(lane), [np.full((1, 1, terms), WIDEST // 2 - 1, np.uint64)]
    question = asker.ask([np.ones((1, 1, terms), np.uint64)])
    flooded = abs(noise_of(lane, asker, answer(lane, question, values)))
    monkeypatch.setattr(products, "_flood", lambda bits, count: 0)
    bare = abs(noise_of(lane, asker, answer(lane, question, values)))
    print(f"noise 2**{math.log2(bare):.1f}, flooded 2**{math.log2(flooded):.1f}")
    assert 2**25 < bare <= lane.noise_bound(lane.tilings[0])
    # A uniform flood is under 2**-20 of its width once in a million runs.
    assert 2 ** (lane.flood_bits - 21) < flooded < 2**lane.flood_bits
    assert lane.flood_bits - math.log2(bare) > lane.margin_bits > 55


def test_products_that_cannot_be_flooded_are_refused():
    with pytest.raises(CompileError, match="flooded"):
        Products(2**53, (Sizes(1, 1, 1, 2**20),))


@pytest.fixture(scope="module")
def small():
    lane = Products(2**32, (Sizes(1, 1, 1, 4),))
    asker = Asker(lane)
    return lane, asker, asker.ask([np.array([[[1, 1, 0, 0]]], np.uint64)])


def test_an_answer_holds_the_result_alone_and_is_new_each_time(small):
    lane, asker, question = small
    replies = [answer(lane, question, [np.array([[x]], np.uint64)]) for x in [[1, 2, 3, 4]] * 2]
    first, second = (lane.ring.coefficients(next(asker.ciphertexts_in(x))[3]) for x in replies)
    assert np.count_nonzero(first[0]) == 3  # One coefficient, under each prime.
    assert np.mean(first[1] == second[1]) < 0.001
    assert [asker.read(reply)[0].item() for reply in replies] == [3, 3]


def test_values_of_zero_get_an_answer_like_any_other(small):
    lane, asker, question = small
    reply = answer(lane, question, [np.zeros((1, 1, 4), np.uint64)])
    assert asker.read(reply)[0].item() == 0
    assert abs(noise_of(lane, asker, reply)) > 2**90


def test_an_answer_to_another_question_is_refused(small):
    lane, _, question = small
    with pytest.raises(CryptoError, match="another question"):
        Asker(lane).read(answer(lane, question, [np.ones((1, 1, 4), np.uint64)]))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda body: body[:-8], "bytes, not"),
        (lambda body: body[:-331_776] + b"\xff" * 331_776, "not valid for its parameters"),
        (lambda body: body[:-331_776] + bytes(331_776), "not encrypted at all"),
        (lambda body: bytes(8) + body[8:], "other products"),
    ],
)
def test_a_malformed_question_gets_no_answer(small, change, reason):
    lane, _, question = small
    found = ENVELOPE.unwrap(Kind.QUESTION, question)
    malformed = ENVELOPE.wrap(Kind.QUESTION, found.header, [change(bytes(found.body))])
    with pytest.raises(CryptoError, match=reason):
        answer(lane, malformed, [np.ones((1, 1, 4), np.uint64)])
