"""One encrypted sum through the public API.

Arguments: CLIENTS VALUES BITS cold|ahead|stream SCHEME KEYHOLDERS, where 0 key holders means a
plain simulation.
"""

from __future__ import annotations

import json
import sys

import numpy as np

import fedcomp as fc
from benchmarks.cases.vectors import checked_error, make_inputs
from benchmarks.measure import Usage, measured, peak_megabytes
from fedcomp.crypto import hybrid
from fedcomp.protocols.registry import protocol_named


def main(
    clients: int, values: int, bits: int, mode: str, sums: str, keyholders: int
) -> dict[str, float]:
    if mode == "stream":  # Overlapping views, so that the inputs' own memory stays flat too.
        inputs = np.lib.stride_tricks.sliding_window_view(
            make_inputs(1, values + clients - 1)[0], values
        )
    else:
        inputs = make_inputs(clients, values)
    step = 2.0 ** (1 - bits)
    policy = fc.Encryption(sums=sums, bounds={"values": fc.Bounds(-1, 1, step=step)})

    @fc.federated_computation(fc.FederatedType(fc.TensorType(np.float32, [values]), fc.CLIENTS))
    def total(values):
        return fc.federated_sum(values)

    # Code is loaded before the timing, as the peers' is.
    protocol_named(sums)
    hybrid.generate()
    ahead = Usage()
    context = fc.local_context(fc.fhe_pipeline(policy), keyholders=keyholders or None)
    with context, fc.record() as transcript:
        if mode == "ahead":
            with measured() as ahead:
                context.prepare(total, clients)
        with measured() as usage:
            result = total(list(inputs))
        memory = peak_megabytes(children=False)

    exact = sum(np.rint(row.astype(np.float64) / step) for row in inputs) * step
    if not np.array_equal(result, exact.astype(np.float32)):
        sys.exit("The result is not the exact sum of the rounded inputs.")
    uploads = [m for m in transcript if m.sender.startswith("client")]
    if len({m.sender for m in uploads}) != clients or not all(m.encrypted for m in uploads):
        sys.exit("The transcript does not show an encrypted upload from each client.")
    return {
        "wall": usage.wall_seconds,
        "cpu": ahead.cpu_seconds + usage.cpu_seconds,
        "bytes": sum(m.nbytes for m in uploads) / inputs.size,
        "error": checked_error(result, inputs, clients * step),
        "megabytes": memory,
    }


if __name__ == "__main__":
    print(json.dumps(main(*map(int, sys.argv[1:4]), *sys.argv[4:6], int(sys.argv[6]))))
