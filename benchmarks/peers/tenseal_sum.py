"""Sums the rows of one .npy file into an .npz file under CKKS, with NVIDIA FLARE's settings."""

import sys

import numpy as np
import tenseal as ts

from benchmarks.measure import measured


def main(source: str, target: str) -> None:
    inputs = np.load(source)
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
    np.savez(
        target, result=result, uploaded=uploaded, cpu=usage.cpu_seconds, wall=usage.wall_seconds
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
