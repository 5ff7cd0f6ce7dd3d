"""What cannot be done is refused when compiled, with the line, the cause and what would fit."""

import numpy as np
import pytest

from fedcomp.core.bounds import Bounds
from fedcomp.core.errors import BoundsError, CohortError, CompileError, TypeMismatchError
from fedcomp.crypto import tfhe
from fedcomp.local.tensor import apply_bounds
from tests.crypto.tfhe.support import (
    check_without_noise,
    linear_score,
    operand,
    run_python,
    spec_of,
    threshold_count,
)


def refusal(spec, capacity=7):
    with pytest.raises(CompileError) as caught:
        tfhe.lower(spec, capacity)
    return caught.value


def pair(dtype, *bounds, shape=()):
    return (
        operand("client", dtype, *bounds, shape=shape, label="x"),
        operand("hidden", dtype, *bounds, shape=shape, label="w"),
    )


def test_a_table_too_wide_names_the_line_and_bounds_that_fit():
    def squash(x, w):
        score = x @ w
        return np.sin(score * 8)

    error = refusal(spec_of(squash, *pair(np.float32, 0, 8, 1 / 64, shape=(2,))))
    assert "np.sin(score * 8)" in error.at.source
    assert "too fast for a table of 1,024 entries" in error.message
    assert error.message.endswith(
        "It would fit with x in Bounds(0, 8, step=0.5), and w in Bounds(0, 8, step=0.5)."
    )
    tfhe.lower(spec_of(squash, *pair(np.float32, 0, 8, 0.5, shape=(2,))), 7)


def test_a_decision_on_an_approximation_is_refused():
    error = refusal(spec_of(lambda x, w: x @ w > 0, *pair(np.float32, -1, 1, 0.1, shape=(3,))))
    assert error.message.startswith("less cannot run under FHE: it decides on a value")
    assert "x in Bounds(-1, 1, step=0.125)" in error.message
    assert (
        "decides"
        in refusal(
            spec_of(lambda x, w: (x * w).argmax(), *pair(np.float32, 0, 1, shape=(3,)))
        ).message
    )


def test_missing_bounds_are_named():
    x, _ = pair(np.float32, 0, 1, 0.5, shape=(2,))
    _, w = pair(np.float32, shape=(2,))
    message = refusal(spec_of(lambda x, w: x @ w, x, w)).message
    assert message.startswith("matmul cannot run under FHE")
    assert message.endswith("Give narrow Bounds, with a step, for w.")


def test_bounds_on_an_encrypted_value_are_proved_or_clipped():
    def checked(bounds):
        return spec_of(lambda x, w: apply_bounds(x + w, bounds), *pair(np.int32, 0, 7))

    assert "pass clip=True" in refusal(checked(Bounds(0, 13))).message
    for bounds, total in [(Bounds(0, 14), 21), (Bounds(0, 9, step=2, clip=True), 16)]:
        assert check_without_noise(tfhe.lower(checked(bounds), 3), [[7], [0]], [7]) == [total]


def test_a_sum_that_stays_encrypted_is_proved_not_to_overflow():
    spec = spec_of(
        lambda x: x, operand("client", np.int32, 0, 2**30), after=lambda total: total > 0
    )
    assert "may overflow int32" in refusal(spec).message


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: np.log(x - w), "NaN or infinite"),
        (lambda x, w: 1 / (x * w) > 0, "divide by an encrypted zero"),
        (lambda x, w: np.stack([x, w])[(x + w).astype(np.int32)], "index may be out of range"),
        (lambda x, w: x[None][:0][(x + w).astype(np.int32) * 0], "index may be out of range"),
    ],
)
def test_what_numpy_leaves_undefined_is_refused(function, reason):
    assert reason in refusal(spec_of(function, *pair(np.float32, -2, 2, 1))).message


def test_a_nan_stops_at_the_client_even_where_the_bounds_hide_it():
    spec = spec_of(
        lambda x, w: np.maximum(np.log(x), w),
        operand("client", np.float32),
        operand("hidden", np.float32, 200, 300, 1),
    )
    with pytest.raises(BoundsError, match="NaN"):
        tfhe.lower(spec, 3).encode_client([-1.0])


@pytest.mark.parametrize("shape", [(10**9,), (1500,)])
def test_a_large_circuit_is_refused(shape):
    assert "limit" in refusal(spec_of(np.greater, *pair(np.int32, 0, 3, shape=shape))).message


def test_large_keys_are_refused_before_any_is_made(worker):
    circuit = tfhe.lower(threshold_count(0, 4095, 1, np.int32), 7, max_key_bytes=10**6)
    for use in (tfhe.estimate, tfhe.ServerHalf.create, tfhe.KeyHolderHalf.generate):
        with pytest.raises(
            CompileError, match=r"over the limit of 1 MB.\nIt would fit with reading"
        ):
            use(worker, circuit)


@pytest.mark.parametrize(
    ("value", "reason"),
    [(np.nan, "NaN"), (np.inf, "infinite"), (128.0, "outside"), (-0.5, "outside"), (0.3, "step")],
)
def test_bad_values_stop_before_the_circuit(counting, value, reason):
    with pytest.raises(BoundsError, match=f"reading .*{reason}"):
        counting.client.encrypt([value])
    with pytest.raises(BoundsError, match=f"limit .*{reason}"):
        counting.server.start([value])


def test_the_wrong_number_of_values(counting):
    with pytest.raises(TypeMismatchError, match=r"takes \(reading\)"):
        counting.client.encrypt([1.0, 2.0])


def test_capacities():
    assert [tfhe.round_up_cohort(n) for n in (1, 3, 4, 100, 1000)] == [3, 3, 7, 127, 1023]
    with pytest.raises(CohortError):
        tfhe.lower(threshold_count(), 0)


def test_every_process_lowers_alike_and_none_imports_concrete():
    done = run_python(
        "from tests.crypto.tfhe.support import *\n"
        "print(tfhe.lower(linear_score(0.25), 7).digest.hex(), 'concrete' in sys.modules)"
    )
    assert done.stdout.split() == [tfhe.lower(linear_score(0.25), 7).digest.hex(), "False"]
