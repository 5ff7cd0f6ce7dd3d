"""The hidden-threshold count written directly in Concrete, as a carry chain over 3-bit digits.

Run by `benchmarks.hidden_threshold`, in a process of its own. All clients share one tensor and
one call, and nothing is serialised for them, which is the best case for Concrete.
"""

from __future__ import annotations

import json
import os
import sys
import time
import types
from typing import Any

import numpy as np


def import_concrete() -> Any:
    """Concrete imports these two, and needs neither here."""
    sys.modules["pkg_resources"] = types.SimpleNamespace(declare_namespace=lambda name: None)
    sys.modules["torch"] = types.SimpleNamespace(max_pool1d=None, max_pool2d=None, max_pool3d=None)
    from concrete import fhe

    return fhe


def count(bits: int, readings: np.ndarray, threshold: int) -> dict[str, float]:
    start = time.process_time()
    fhe = import_concrete()
    places = 3 * np.arange(-(-bits // 3))

    def digits(values: Any) -> np.ndarray:
        return (np.asarray(values)[..., np.newaxis] >> places) & 7

    def count_over(x: Any, complement: Any) -> Any:
        carry = 0
        for place in range(len(places)):
            carry = x[:, place] + complement[place] + carry > 7
        return np.sum(carry)

    # Concrete takes its bit widths from these samples, so they reach every extreme.
    shape = (len(readings), len(places))
    samples = [(np.full(shape, a), np.full(shape[1:], b)) for a in (0, 7) for b in (0, 7)]
    circuit = fhe.Compiler(count_over, {"x": "encrypted", "complement": "clear"}).compile(
        samples,
        p_error=2.0**-40,
        global_p_error=None,
        compress_evaluation_keys=True,
        compress_input_ciphertexts=True,
        dump_artifacts_on_unexpected_failures=False,
    )
    circuit.keygen()
    key_bytes = len(circuit.client.evaluation_keys.serialize())
    ends = []
    for _ in range(2):
        result = circuit.encrypt_run_decrypt(digits(readings), 7 - digits(threshold))
        ends.append(time.process_time())
    return {
        "count": int(result),
        "first": ends[0] - start,
        "again": ends[1] - ends[0],
        "key_bytes": key_bytes,
    }


if __name__ == "__main__":
    task = json.load(sys.stdin)
    print(
        json.dumps(count(task["bits"], np.array(task["readings"]), task["threshold"])), flush=True
    )
    os._exit(0)
