"""A sum by the quantising and masking functions of Flower's SecAgg+. Arguments: CLIENTS VALUES.

Every client neighbours every other, and none drops out. Agreeing on seeds, sharing them and
weighting are left out, in Flower's favour. Nothing here opens a socket.
"""

import itertools
import json
import os
import secrets
import sys

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"  # Read once, on import.

from flwr.common import bytes_to_ndarray, ndarray_to_bytes
from flwr.common.secure_aggregation.ndarrays_arithmetic import (
    parameters_addition,
    parameters_mod,
    parameters_subtraction,
)
from flwr.common.secure_aggregation.quantization import dequantize, quantize
from flwr.common.secure_aggregation.secaggplus_utils import pseudo_rand_gen

from benchmarks.cases.vectors import checked_error, make_inputs
from benchmarks.measure import measured

LEVELS, MODULUS = 2**22, 2**32  # Flower's defaults.
CLIP = 1.0


def main(count: int, size: int) -> dict[str, float]:
    inputs = make_inputs(count, size)
    own_seeds = [secrets.token_bytes(32) for _ in range(count)]
    pairs = {pair: secrets.token_bytes(32) for pair in itertools.combinations(range(count), 2)}

    def mask(seed: bytes) -> list:
        return pseudo_rand_gen(seed, MODULUS, [(size,)])

    def upload_of(client: int) -> bytes:
        masked = quantize([inputs[client]], CLIP, LEVELS)
        masked = parameters_addition(masked, mask(own_seeds[client]))
        for pair, seed in pairs.items():
            if client in pair:
                combine = parameters_addition if client == pair[1] else parameters_subtraction
                masked = combine(masked, mask(seed))
        return ndarray_to_bytes(parameters_mod(masked, MODULUS)[0])

    total, uploaded = None, 0
    with measured() as usage:
        for upload in map(upload_of, range(count)):
            uploaded += len(upload)
            received = [bytes_to_ndarray(upload)]
            total = received if total is None else parameters_addition(total, received)
        for seed in own_seeds:
            total = parameters_subtraction(total, mask(seed))
        # Each client shifted its values by CLIP, and `dequantize` undoes one shift.
        result = dequantize(parameters_mod(total, MODULUS), CLIP, LEVELS)[0] - (count - 1) * CLIP
    return {
        "wall": usage.wall_seconds,
        "cpu": usage.cpu_seconds,
        "bytes": uploaded / inputs.size,
        "error": checked_error(result, inputs, 1.25 * count * 2 * CLIP / LEVELS),
    }


if __name__ == "__main__":
    print(json.dumps(main(*map(int, sys.argv[1:]))))
