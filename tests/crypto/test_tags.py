"""The tags by which sites check totals."""

import numpy as np
import pytest
import scipy.stats
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedcomp.core.errors import CryptoError
from fedcomp.crypto import tags

KEY, SITES = bytes(range(32)), ("A", "B", "C")


def total_of(*shares, length=64):
    pairs = zip(SITES, shares, strict=True)
    return sum(tags.tagged(KEY, site, np.array(words), length) for site, words in pairs)


def test_the_modulus_is_a_prime():
    rest = 4
    for _ in range(tags._PRIME_BITS - 2):  # The Lucas-Lehmer test.
        rest = (rest * rest - 2) % tags._PRIME
    assert rest == 0


def test_the_weighted_sum_is_exact_over_the_whole_range_and_across_chunks():
    words = np.random.default_rng(0).integers(-(2**63), 2**63, tags._CHUNK + 5)
    words[:1000], words[1000:2000] = -1, -(2**63)
    cipher = Cipher(algorithms.AES(tags.derive_key(KEY, "weights")), modes.CTR(bytes(16)))
    weights = np.frombuffer(cipher.encryptor().update(bytes(words.nbytes)), "<u8").tolist()
    exact = sum(weight * word for weight, word in zip(weights, words.tolist(), strict=False))
    assert tags._weighted_sum(KEY, words) == exact


def test_a_true_total_passes_and_a_change_to_any_word_fails():
    rng = np.random.default_rng(1)
    shares = rng.integers(-(2**52), 2**52, (3, 40), endpoint=True)
    total = total_of(*shares)
    np.testing.assert_array_equal(total[:48], [*shares.sum(0), *[0] * 8])
    tags.check_total(KEY, SITES, total)
    changed = [total ^ (np.arange(64) == at) << int(rng.integers(64)) for at in range(64)]
    swapped = total[[1, 0, *range(2, 64)]]
    for key, sites, found in [
        *((KEY, SITES, each) for each in [*changed, swapped, 2 * total, 0 * total]),
        (KEY, SITES[:2], total),
        (KEY[::-1], SITES, total),
    ]:
        with pytest.raises(CryptoError):
            tags.check_total(key, sites, found)


def test_a_tag_stays_within_the_bounds_of_a_share():
    for tag in (0, tags._PRIME - 1):
        assert max(np.abs(tags._to_limbs(tag)).max() for _ in range(200)) <= 2**52


def test_the_summed_limbs_do_not_show_how_a_total_is_shared_between_sites():
    """Whoever knows the key could otherwise test a guess of each site's value against them."""

    def lowest_limbs(*shares):
        return [total_of(*([share] for share in shares))[-15] for _ in range(150)]

    even, uneven = lowest_limbs(4, 4, 4), lowest_limbs(12, 0, 0)
    assert len(set(even)) == 150
    assert scipy.stats.ks_2samp(even, uneven).pvalue > 1e-9
