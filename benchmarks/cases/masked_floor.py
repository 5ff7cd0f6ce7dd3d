"""A masked sum in bare calls of NumPy and `cryptography`. Arguments: CLIENTS VALUES KEYHOLDERS.

It rounds, masks, seals and signs as fedcomp does. It has no plan, messages, checks or checksums.
"""

from __future__ import annotations

import json
import secrets
import sys

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from benchmarks.cases.vectors import checked_error, make_inputs
from benchmarks.measure import measured
from fedcomp.crypto import hybrid

STEP, BLOCK = np.float32(2**-21), 2**15
ZEROS, BUFFER = memoryview(bytes(4 * BLOCK)), bytearray(4 * BLOCK + 16)


def add_streams(words: np.ndarray, seeds: list[bytes]) -> None:
    streams = [Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor() for seed in seeds]
    for start in range(0, words.size, BLOCK):
        block = words[start : start + BLOCK]
        for stream in streams:
            stream.update_into(ZEROS[: block.nbytes], BUFFER)
            block += np.frombuffer(BUFFER, np.int32, block.size)


def main(clients: int, size: int, keyholders: int) -> dict[str, float]:
    inputs = make_inputs(clients, size)
    hybrid.generate()  # It loads the rest of the library.
    with measured() as usage:
        keys = [hybrid.generate() for _ in range(keyholders)]
        public_keys = [hybrid.public_key(public) for _, public in keys]
        total, upload, inboxes = np.zeros(size, np.int32), np.empty(size, np.int32), []
        scaled = np.empty(size, np.float32)
        signer = Ed25519PrivateKey.generate()
        for values in inputs:
            seeds = [secrets.token_bytes(32) for _ in keys]
            np.rint(np.divide(values, STEP, out=scaled), out=upload, casting="unsafe")
            add_streams(upload, seeds)
            total += upload
            sealed = map(hybrid.SUITE.encrypt, seeds, public_keys)
            inboxes.append([(signer.sign(each), each) for each in sealed])
        for (key, _), inbox in zip(keys, zip(*inboxes, strict=True), strict=True):
            for signature, each in inbox:
                signer.public_key().verify(signature, each)
            upload[:] = 0
            add_streams(upload, [hybrid.SUITE.decrypt(each, key) for _, each in inbox])
            total -= upload
        result = total * float(STEP)
    error = checked_error(result, inputs, clients * float(STEP))
    return {"wall": usage.wall_seconds, "cpu": usage.cpu_seconds, "bytes": 4, "error": error}


if __name__ == "__main__":
    print(json.dumps(main(*map(int, sys.argv[1:]))))
