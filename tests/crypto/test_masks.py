"""The streams against AES itself, and the words that a sum under masks takes."""

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedcomp.core import memory
from fedcomp.core.bounds import Bounds
from fedcomp.core.errors import CryptoError, ResultOverflowError
from fedcomp.crypto import encoding
from fedcomp.crypto.encoding import Lane
from fedcomp.crypto.masks import streams, vectors
from fedcomp.crypto.masks.layout import choose_packing
from fedcomp.crypto.masks.vectors import Kind, Shape, Vector
from tests.crypto.encoding.support import DTYPES, assert_same, exact_sum, field, random_field


def reference(seed, position, lane, count):
    """One AES block at a time, in Python's integers."""
    cipher, words, block = Cipher(algorithms.AES(seed), modes.ECB()).encryptor(), [], 0
    width = lane.dtype.itemsize if lane.modulus in (2**8, 2**16, 2**32, 2**64) else 8
    while len(words) < count:
        data = cipher.update((position << 64 | block).to_bytes(16))
        drawn = (int.from_bytes(data[at : at + width], "little") for at in range(0, 16, width))
        cut = (word % 2 ** (lane.modulus - 1).bit_length() for word in drawn)
        words += [word for word in cut if word < lane.modulus]
        block += 1
    return words[:count]


@pytest.mark.parametrize("modulus", [2**8, 2**16, 2**32, 2**64, 201, 2**31 - 1, 2**60 - 1])
def test_masks_are_aes_in_counter_mode_whatever_the_blocks(modulus, monkeypatch):
    monkeypatch.setattr(streams, "_BLOCK_BYTES", 256)
    lanes, seeds = [Lane(modulus, 300)] * 2, [bytes([n]) * 32 for n in range(20)]
    rows = [np.full(300, modulus - 1, lane.dtype) for lane in lanes]
    streams.add_masks(lanes, rows, seeds)
    for position, row in enumerate(rows):
        each = zip(*(reference(seed, position, lanes[0], 300) for seed in seeds), strict=True)
        assert row.tolist() == [(sum(words) - 1) % modulus for words in each]


@pytest.mark.parametrize(("span", "width"), [(63, 1), (64, 2), (2**30 - 1, 4), (2**30, 8)])
def test_a_value_takes_the_narrowest_word_that_holds_the_total(span, width):
    [lane] = choose_packing([field("int64", (5,), Bounds(0, span))], 4).lanes
    assert (lane.dtype.itemsize, lane.slots) == (width, 5)


def masked_sum(shape, clients, released=None):
    seeds, total = [], Vector(shape, Kind.MASKED)
    for arrays in clients:
        upload = Vector(shape, Kind.MASKED)
        encoding.encode(shape.packing, arrays, out=upload.rows)
        seeds.append([streams.new_seed(), streams.new_seed()])
        upload.add_masks(seeds[-1])
        total.add(shape.read(Kind.MASKED, upload.finish(1))[1])
    releases = []
    for of_keyholder in zip(*seeds, strict=True):
        release = Vector(shape, Kind.RELEASE)
        release.add_masks(of_keyholder[:released])
        releases.append(release.finish(len(clients)))
    vectors.subtract_releases(shape, total.rows, len(clients), releases)
    return encoding.decode(shape.packing, total.rows, len(clients))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_masked_sum_is_exact_or_reports_overflow(dtype):
    rng, exact = np.random.default_rng(DTYPES.index(dtype)), 0
    for _ in range(40):
        clients = int(rng.integers(1, 5))
        spec, tensors = random_field(rng, dtype, clients)
        shape = Shape.of(choose_packing([spec], int(rng.choice([clients, 8, 2**20]))))
        if (expected := exact_sum(spec, tensors)) is None:
            with pytest.raises(ResultOverflowError):
                masked_sum(shape, [[each] for each in tensors])
        else:
            assert_same(masked_sum(shape, [[each] for each in tensors])[0], expected)
            exact += 1
    assert exact > 10


def test_masks_that_do_not_cancel_are_an_error_even_where_every_word_is_a_possible_total():
    shape = Shape.of(choose_packing([field("uint8", (8,), Bounds(0, 85))], 3))
    assert shape.lanes[0].modulus == 3 * 85 + 1
    with pytest.raises(CryptoError, match="do not cancel"):
        masked_sum(shape, [[np.ones(8, np.uint8)]] * 3, released=2)


def release_of(shape, word, clients=3):
    release = Vector(shape, Kind.RELEASE)
    assert not release.rows[0].any()
    release.rows[0][:] = word
    return release.finish(clients)


def test_releases_are_added_up_once_they_take_much_memory(monkeypatch):
    shape = Shape.of(choose_packing([field("uint8", (8,), Bounds(0, 1))], 3))
    releases = [release_of(shape, word) for word in (100, 150, 7)]
    monkeypatch.setattr(vectors, "_HELD_BYTES", 2 * shape.message_bytes)
    assert vectors.fold_releases(shape, releases[:2]) == releases[:2]
    assert vectors.fold_releases(shape, releases) == [release_of(shape, 1)]
    with pytest.raises(CryptoError, match="different cohorts"):
        vectors.fold_releases(shape, [*releases, release_of(shape, 0, clients=2)])


@pytest.mark.parametrize("references", [None, 2])
def test_a_message_in_use_is_never_overwritten_by_a_later_one(references, monkeypatch):
    if references:
        monkeypatch.setattr(memory.sys, "getrefcount", lambda _: references)
    shape = Shape.of(choose_packing([field("uint8", (2**17,), Bounds(0, 1))], 3))
    with memory.reusing_messages():
        held, [viewed] = release_of(shape, 1), shape.read(Kind.RELEASE, release_of(shape, 2))[1]
        for word in range(3, 12):
            assert {*shape.read(Kind.RELEASE, release_of(shape, word))[1][0][::999]} == {word}
        assert memory._finished
    assert held == release_of(shape, 1)
    assert (viewed == 2).all()
    assert not memory._finished
