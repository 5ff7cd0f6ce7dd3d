"""Loads the cases, and holds a run of one to its required outcome.

`recorded.json` is what TensorFlow Federated 0.87 did. An outcome there is a type signature and a
result, or the stage ("definition" or "call") and the built-in class of an error.
"""

import builtins
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.core.containers import fields_of
from fedcomp.core.errors import FedcompError
from tests.conformance import cases
from tests.conformance.defects import DEFECTS, refuses

CASES = {
    name.removeprefix("case_"): case
    for name, case in vars(cases).items()
    if name.startswith("case_")
}
RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text(encoding="utf-8"))
EXPECTED = RECORDED | {name: outcome for name, (_, outcome) in DEFECTS.items()}
EXPECTED_ENCRYPTED = EXPECTED | {
    name: refuses("call", "ValueError") for name in ("sum_no_clients", "sum_non_finite")
}

NO_ENCRYPTED_FORM = ("federated_aggregate",)


def encrypting_context():
    policy = fc.Encryption(allow_clear=NO_ENCRYPTED_FORM, min_clients=1)
    return fc.local_context(fc.fhe_pipeline(policy))


def check(name, expected, transform=lambda computation: computation):
    """Defines and calls a case in the current context. `transform` comes between the two."""
    stage = expected.get("error")
    if stage == "definition":
        _check_refusal(expected, CASES[name], fc)
        return
    computation, args = CASES[name](fc)
    computation = transform(computation)
    if stage == "call":
        _check_refusal(expected, computation, *args)
        return
    result = computation(*args)
    assert_same(to_json(result), expected["result"])
    if "type_signature" in expected:
        signature = getattr(computation, "type_signature", None)  # A polymorphic one has none.
        assert (None if signature is None else str(signature)) == expected["type_signature"]
    if "container" in expected:
        assert type(result).__name__ == expected["container"]


def _check_refusal(expected, function, *args):
    with pytest.raises(getattr(builtins, expected["class"])) as caught:
        function(*args)
    assert isinstance(caught.value, FedcompError), "an accident is not a refusal"


def to_json(value):
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    fields = fields_of(value)
    if isinstance(value, Mapping) or (fields and fields[0][0] is not None):
        return {name: to_json(item) for name, item in fields}
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [to_json(item) for item in value]
    return value


def assert_same(actual, expected, path="result"):
    """Floats may differ by one part in 100,000. An int never equals a float or a bool."""
    assert type(actual) is type(expected), f"{path}: {actual!r} is not {expected!r}"
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key, item in expected.items():
            assert_same(actual[key], item, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, item in enumerate(expected):
            assert_same(actual[index], item, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert math.isclose(actual, expected, rel_tol=1e-5), f"{path}: {actual} is not {expected}"
    else:
        assert actual == expected, f"{path}: {actual!r} is not {expected!r}"
