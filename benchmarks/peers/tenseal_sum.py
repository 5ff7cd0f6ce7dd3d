"""A sum under CKKS, with NVIDIA FLARE's settings. Arguments: CLIENTS VALUES."""

import json
import sys

import numpy as np
import tenseal as ts

from benchmarks.cases.vectors import checked_error, make_inputs
from benchmarks.measure import measured


def main(count: int, size: int) -> dict[str, float]:
    inputs = make_inputs(count, size)
    uploaded = 0
    with measured() as usage:
        clients = ts.context(
            ts.SCHEME_TYPE.CKKS,
            poly_modulus_degree=8192,
            coeff_mod_bit_sizes=[60, 40, 40],
            encryption_type=ts.ENCRYPTION_TYPE.SYMMETRIC,
        )
        clients.global_scale = 2**40
        server = ts.context_from(clients.serialize(save_secret_key=False))
        total = None
        for values in inputs:
            upload = ts.ckks_vector(clients, values).serialize()
            uploaded += len(upload)
            received = ts.ckks_vector_from(server, upload)
            total = received if total is None else total.add_(received)
        assert total is not None
        result = np.array(ts.ckks_vector_from(clients, total.serialize()).decrypt())
    return {
        "wall": usage.wall_seconds,
        "cpu": usage.cpu_seconds,
        "bytes": uploaded / inputs.size,
        "error": checked_error(result, inputs, 1e-6),
    }


if __name__ == "__main__":
    print(json.dumps(main(*map(int, sys.argv[1:]))))
