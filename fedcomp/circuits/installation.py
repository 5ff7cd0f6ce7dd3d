"""Installs Concrete, and tries it on a real circuit."""

from __future__ import annotations

from pathlib import Path

import numpy as np

import fedcomp as fc
from fedcomp.crypto.tfhe.runtime import environment


def set_up_concrete(python: str | None = None) -> Path:
    """Returns the environment's folder. One that works is kept, unless `python` is given."""
    if python is None and environment.installed_python():
        _try_a_circuit()
    else:
        environment.install(python, _try_a_circuit)
    return environment.folder()


def _try_a_circuit() -> None:
    weigh = fc.numpy_computation(lambda value, weight: value * weight)

    def weighed(values: object, weight: object) -> object:
        return fc.federated_sum(fc.federated_map(weigh, (values, fc.federated_broadcast(weight))))

    types = fc.FederatedType(np.int32, fc.CLIENTS), fc.FederatedType(np.int32, fc.SERVER)
    digit = fc.Bounds(0, 9)
    bounds = {"values": digit, "weight": digit}
    # This map is separable, and would otherwise run without Concrete.
    policy = fc.Encryption(hide_from_clients=["weight"], bounds=bounds, separate_maps=False)
    with fc.local_context(fc.fhe_pipeline(policy)):
        if fc.federated_computation(*types)(weighed)([1, 2, 3], 7) != 42:
            raise fc.ExecutionError("Concrete is installed, but gave a wrong result.")
