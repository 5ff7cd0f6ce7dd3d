"""Where the noises of bootstraps are not independent, which Concrete's simulation cannot show."""

import json
import os

import numpy as np

from fedcomp.crypto import tfhe
from fedcomp.crypto.tfhe.lowering.layout import WORD_BITS
from fedcomp.crypto.tfhe.lowering.noise import SHARED_VARIANCE
from fedcomp.crypto.tfhe.runtime import executable, mlir
from fedcomp.crypto.tfhe.runtime.worker import Resident
from tests.crypto.tfhe.support import check_without_noise, operand, spec_of


def test_no_two_bootstraps_read_the_same_ciphertext():
    """Their noises would be equal. With real keys, 64 equal cuts then gave a wrong score."""
    cuts = operand("hidden", np.int64, 0, 4095, shape=(8,))
    spec = spec_of(
        lambda x, cuts: (x > cuts).sum(),
        operand("client", np.int64, 0, 4095),
        cuts,
        after=lambda total, levels: (total >= levels).sum(),
        after_operands=[cuts],
    )
    circuit, same = tfhe.lower(spec, 3), np.full(8, 9)
    for arrays in (circuit.each_arguments([same]), circuit.after_arguments([same], 3)):
        assert arrays[:-2]
        for matrix in arrays[:-2:3]:
            assert np.unique(matrix, axis=1).shape[1] == matrix.shape[1] >= 8
    assert check_without_noise(circuit, [[10], [9], [4095]], [same], [same]) == [8]


BOOTSTRAPS, STEPS, REAL_STEPS = 96, 4, 740
WORDS, NARROW = (f"tensor<1x{BOOTSTRAPS}x!FHE.eint<{bits}>>" for bits in (WORD_BITS, 4))
ONE_TABLE = f"""
func.func @each(%x: {WORDS}, %table: tensor<16xi64>) -> {WORDS} {{
  %i = "FHELinalg.reinterpret_precision"(%x) : ({WORDS}) -> {NARROW}
  %y = "FHELinalg.apply_lookup_table"(%i, %table) : ({NARROW}, tensor<16xi64>) -> {WORDS}
  return %y : {WORDS}
}}"""


def bootstrap_noises(worker, table, steps):
    """Under a new key, with which entry each bootstrap read. Few steps make the index random."""
    options = {"text": ONE_TABLE, "parameters": [2, 10, steps, 3, 12, 1, 1], "simulated": False}
    program, seed = Resident(f"{steps} steps", "load_program", options), os.urandom(16)
    specs = json.dumps(worker.call("describe", program=program)[0]).encode()
    _, public = worker.call("generate_keys", [seed], program=program)
    keys = Resident(f"keys {seed.hex()}", "load_evaluation_keys", blobs=public)
    key = Resident(f"secret {seed.hex()}", "load_secret_key", blobs=(specs, seed))
    blobs = [*worker.call("encrypt", [bytes(8 * BOOTSTRAPS)], key=key)[1], table.tobytes()]
    _, result = worker.call(
        "run", blobs, program=program, function="each", shapes=[[16]], keys=keys
    )
    words = np.frombuffer(worker.call("decrypt", result, key=key, function="each")[1][0], np.int64)
    half = 1 << WORD_BITS
    misses = (words[:, None] - np.concatenate([table, -table]) + half) % (2 * half) - half
    entries = np.abs(misses).argmin(1)
    return misses[np.arange(BOOTSTRAPS), entries].astype(float), entries


def test_bootstraps_under_one_key_share_no_more_noise_than_is_allowed_for(secret_worker):
    """Only the first step's noise is shared, so a key of a few steps shows it in few trials."""
    ramp = np.arange(1, 17) << (WORD_BITS - 25)
    large_digits = ramp + int(0.24 * 2 ** (WORD_BITS + 1 - 12))
    step_variance = np.mean(bootstrap_noises(secret_worker, ramp, 25)[0] ** 2) / 24
    products = []
    for _ in range(16):
        noises, entries = bootstrap_noises(secret_worker, large_digits, STEPS)
        pairs = np.triu(entries[:, None] == entries, 1)
        products.extend(np.outer(noises, noises)[pairs])
    assert 0 < np.mean(products) < SHARED_VARIANCE * REAL_STEPS * step_variance


def count_of_rows(rows, capacity):
    reading = operand("client", np.int32, 0, 255, shape=(rows,))
    spec = spec_of(lambda x, limit: (x > limit).sum(), reading, operand("hidden", np.int32, 0, 255))
    return tfhe.lower(spec, capacity)


def test_the_keys_of_a_long_sum_bear_the_shared_noise(worker):
    # In this sum a flag is worth 2^-15, and so an eighth of its second digit of 12 bits.
    layout = (circuit := count_of_rows(12, 1023)).layout
    independent = layout.noises(WORD_BITS).outputs.bootstrapped
    assert layout.noises(12).outputs.bootstrapped > 7 * independent

    def digit_bits_for(noises):
        (keyset, _), _ = worker.call("optimise", model=mlir.noise_model(layout, noises))
        return keyset["lweBootstrapKeys"][0]["params"]["baseLog"]

    # Keys with finer digits have less noise.
    assert digit_bits_for(layout.noises(WORD_BITS)) == 12 > digit_bits_for(layout.noises(12))
    chosen = executable.parameters_for(worker, circuit).digit_bits
    assert digit_bits_for(layout.noises(chosen)) >= chosen == 9
    # One flag a client has no large digit, so it pays nothing.
    layout = count_of_rows(1, 1023).layout
    assert (
        layout.noises(15).outputs.bootstrapped <= layout.noises(WORD_BITS).outputs.bootstrapped + 1
    )
