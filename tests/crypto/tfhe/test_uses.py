"""The programs that people will write, at the edges of their bounds."""

import itertools

import numpy as np
import pytest

from fedcomp.core.bounds import Bounds
from fedcomp.core.errors import ResultOverflowError
from fedcomp.crypto import tfhe
from fedcomp.local.tensor import apply_bounds
from tests.crypto.tfhe.support import (
    COHORT,
    Federation,
    check_simulated,
    check_without_noise,
    linear_score,
    operand,
    spec_of,
    threshold_count,
)


def one_each(values):
    return [[value] for value in values]


def test_threshold_count_with_real_keys(counting):
    assert counting.check(one_each([68.0, 71.5, 75.0]), [70.0]) == [2]
    # More than one batch, and the last of them short.
    assert counting.check(one_each([0.0, 127.5, 64.0, 63.5, 64.5] * 4), [64.0]) == [8]


@pytest.mark.parametrize("clients", [10, 100, 1000])
def test_threshold_count_is_cheap_at_8_bits(worker, clients):
    cost = tfhe.estimate(worker, tfhe.lower(threshold_count(), tfhe.round_up_cohort(clients)))
    assert cost.evaluation_key_bytes <= 64e6
    assert cost.upload_bytes <= 1000
    assert cost.bootstraps_per_client == 1
    assert 0 < cost.failure_probability <= (cost.bootstraps + 1) * 2**-40


def test_cost_matches_what_is_sent(worker, counting):
    cost = tfhe.estimate(worker, counting.circuit)
    assert 0 <= cost.evaluation_key_bytes - len(counting.holder.evaluation_keys) < 1024
    assert 0 <= cost.upload_bytes - len(counting.client.encrypt([1.0])) < 100


def test_every_8_bit_reading_against_every_threshold():
    circuit = tfhe.lower(threshold_count(summed=False), 256)
    readings = np.arange(256, dtype=np.float32) / 2
    uploads = one_each(readings)
    for limit in [*readings[::9], *readings[-2:], readings[1]]:
        check_without_noise(circuit, uploads, [limit])


@pytest.mark.parametrize("precompute", [True, False])
def test_threshold_count_at_16_bits(worker, precompute):
    circuit = tfhe.lower(threshold_count(-32768, 32767, 1, np.int32, precompute=precompute), 15)
    assert tfhe.estimate(worker, circuit).bootstraps_per_client == 1
    for limit in [-32768, -1, 0, 255, 4096, 12345, 32766, 32767]:
        near = np.clip(limit + np.array([-4096, -256, -16, -1, 0, 1, 16, 256, 4096]), -32768, 32767)
        check_simulated(worker, circuit, one_each([*near, -32768, 32767]), [limit])


@pytest.mark.parametrize("compare", [np.less, np.less_equal, np.greater, np.equal, np.not_equal])
@pytest.mark.parametrize("precompute", [True, False])
def test_comparisons_follow_float32_at_steps_of_a_tenth(compare, precompute):
    tenths = Bounds(-3, 60, step=0.1)
    spec = spec_of(
        lambda x, limit: compare(x * 3, limit),
        operand("client", np.float32, -3, 60, 0.1),
        operand("hidden", np.float32),
        summed=False,
        precompute=precompute,
    )
    circuit = tfhe.lower(spec, 15)
    assert circuit.error_bounds == (0,)
    readings = tenths.apply(np.array([-3, -0.1, 0, 0.1, 0.2, 0.3, 0.7, 33.3, 60], np.float32))
    for product in readings * np.float32(3):
        for limit in [np.nextafter(product, np.float32(side)) for side in (-1e9, product, 1e9)]:
            check_without_noise(circuit, one_each(readings), [limit])
    check_without_noise(circuit, one_each(readings), [3e38])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_a_comparison_needs_no_bounds(worker, dtype):
    circuit = tfhe.lower(threshold_count(None, None, None, dtype, summed=False), 7)
    if dtype is np.int64:
        values = [-(2**63), -1, 0, 2**53, 2**53 + 1, 2**63 - 1]
    else:
        info = np.finfo(dtype)
        values = [
            info.min,
            -0.0,
            info.smallest_subnormal,
            0.1,
            np.nextafter(dtype(0.1), 1),
            info.max,
        ]
    values = np.array(values, dtype)
    for limit in values:
        check_simulated(worker, circuit, one_each(values), [limit])


def test_any_cohort_up_to_a_thousand(worker):
    spec = threshold_count(after=lambda count, n: count / n, after_operands=[COHORT])
    circuit = tfhe.lower(spec, tfhe.round_up_cohort(1000))
    assert circuit.error_bounds == (0,)
    assert not circuit.layout.after.levels  # The key holder divides.
    readings = np.random.default_rng(0).integers(0, 256, 1000) / 2
    for count in (1, 17, 1000):
        check_simulated(worker, circuit, one_each(readings[:count]), [40.0])


def test_hidden_linear_score(worker):
    circuit = tfhe.lower(linear_score(1 / 32), 127)
    assert circuit.error_bounds == (0,)
    assert tfhe.estimate(worker, circuit).bootstraps_per_client <= 8
    rng = np.random.default_rng(0)
    weights = rng.integers(-64, 65, 10) / 32
    rows = [*(rng.integers(-128, 129, (40, 10)) / 32), np.zeros(10), np.eye(10)[0] / 32]
    for w, bias in [(weights, 0), (weights, -1 / 32), (np.full(10, 2), 8), (np.full(10, -2), -8)]:
        check_simulated(
            worker, circuit, one_each([*rows, np.full(10, 4), np.full(10, -4)]), [w, bias]
        )


def test_alarm_over_a_hidden_score_with_real_keys(worker, secret_worker):
    spec = spec_of(
        lambda x, weights: (x @ weights > 0).astype(np.int32),
        operand("client", np.int32, -8, 7, shape=(10,)),
        operand("hidden", np.int32, -8, 7, shape=(10,)),
        after=lambda count, k: count >= k,
        after_operands=[operand("hidden", np.int32)],
    )
    federation = Federation(tfhe.lower(spec, 3), worker, secret_worker)
    rows = one_each([np.full(10, -8), np.zeros(10, int), -np.eye(10, dtype=int)[3]])
    assert federation.check(rows, [np.full(10, -8)], [2]) == [True]
    assert federation.check(rows, [np.full(10, -8)], [3]) == [False]


@pytest.mark.parametrize("capacity", [7, 1023])
def test_alarm_opens_one_bit(worker, capacity):
    hidden = threshold_count(after=np.greater_equal, after_operands=[operand("hidden", np.int32)])
    constant = threshold_count(after=lambda count: count >= 3)
    for spec, ks in [(hidden, [[-5], [0], [3], [4], [7], [2**31 - 1]]), (constant, [[]])]:
        circuit = tfhe.lower(spec, capacity)
        assert [reader.form.high for reader in circuit.layout.after.results] == [1]
        for over, k in itertools.product([2, 3, 7], ks):
            check_simulated(worker, circuit, one_each([9.0] * over + [1.0] * (7 - over)), [5.0], k)


@pytest.mark.parametrize("capacity", [7, 1023])
def test_vote_opens_only_the_winner(worker, capacity):
    spec = spec_of(
        lambda choice: (choice == np.arange(5)).astype(np.int32),
        operand("client", np.int32, 0, 4),
        after=np.argmax,
    )
    circuit = tfhe.lower(spec, capacity)
    assert circuit.layout.each.bootstraps == 0
    assert [reader.form.high for reader in circuit.layout.after.results] == [4]
    for votes in ([4], [0, 1, 2, 3, 4], [3, 1, 3, 1, 4], [2] * 7, [4, 4, 4, 0, 0, 1, 1]):
        check_simulated(worker, circuit, one_each(votes))
    check_without_noise(circuit, one_each([1] * (capacity // 2) + [3] * (capacity // 2 + 1)))


@pytest.mark.parametrize("high", [127.5, 4000])
def test_histogram_with_hidden_edges(worker, high):
    spec = spec_of(
        lambda x, edges: ((x >= edges[:-1]) & (x < edges[1:])).astype(np.int32),
        operand("client", np.float32, 0, high, 0.5),
        operand("hidden", np.float32, shape=(5,)),
    )
    circuit = tfhe.lower(spec, 15)
    values = one_each([0, 9.5, 10, 10.5, 50, 99.5, 100, high])
    for edges in ([0, 10, 10.2, 100, high], [-1e9, 50, 50, 9.5, 1e9]):
        check_simulated(worker, circuit, values, [edges])


@pytest.mark.parametrize("precompute", [True, False])
def test_a_hidden_table_at_a_clients_own_index_needs_no_bootstrap(precompute):
    spec = spec_of(
        lambda band, points: points[band],
        operand("client", np.int32, -10, 9),
        operand("hidden", np.int32, -500, 500, shape=(10,)),
        summed=False,
        precompute=precompute,
    )
    circuit = tfhe.lower(spec, 31)
    assert circuit.layout.each.bootstraps == 0
    check_without_noise(circuit, one_each(range(-10, 10)), [[500, -500, *range(8)]])


def kinked(x):
    """Concrete's own front end, given sample inputs, is sometimes wrong here at -83."""
    return np.minimum(-56 * x, 7 * x - 4)


def test_minimum_of_a_clients_own_value(worker, secret_worker):
    byte = operand("client", np.int32, -128, 127)
    circuit = tfhe.lower(spec_of(kinked, byte, summed=False, precompute=False), 256)
    check_without_noise(circuit, one_each(range(-128, 128)))
    assert Federation(circuit, worker, secret_worker).check([[-83]] * 5) == [-585] * 5


def test_minimum_of_an_encrypted_value(worker):
    operands = operand("client", np.int32, -128, 127), operand("hidden", np.int32, 0, 1)
    spec = spec_of(lambda x, y, h: kinked(x + y * h), operands[0], *operands, summed=False)
    circuit = tfhe.lower(spec, 256)
    assert circuit.layout.each.bootstraps
    check_without_noise(circuit, [[x, x] for x in range(-128, 128)], [1])
    assert check_simulated(worker, circuit, [[-83, 9]] * 5, [0]) == [-585] * 5


def sigmoid(x, weights):
    return 1 / (1 + np.exp(-(x @ weights)))


FEATURES = [operand(role, np.float32, -1, 1, 1 / 16, (8,)) for role in ("client", "hidden")]


def test_a_wide_score_through_a_function_is_compared_exactly():
    cut = operand("hidden", np.float32)
    spec = spec_of(lambda x, w, cut: sigmoid(x, w) > cut, *FEATURES, cut, summed=False)
    circuit = tfhe.lower(spec, 3)
    assert circuit.error_bounds == (0,)
    assert circuit.layout.each.bootstraps <= 6
    rows = one_each([np.zeros(8), np.eye(8)[0] / 16, -np.ones(8)])
    assert check_without_noise(circuit, rows, [np.full(8, 1 / 16), 0.5]) == [False, True, False]


def test_a_smooth_function_of_a_wide_score_is_approximated(worker):
    circuit = tfhe.lower(spec_of(sigmoid, *FEATURES), 15)
    assert 0 < circuit.error_bounds[0] <= 15 * 0.01
    rng = np.random.default_rng(0)
    rows = one_each([*rng.integers(-16, 17, (12, 8)) / 16, np.ones(8), -np.ones(8)])
    check_simulated(worker, circuit, rows, [np.ones(8)])


@pytest.mark.parametrize("after", [np.divide, lambda total, n: total / n * 100 - 3])
def test_the_bound_of_a_mean_does_not_grow_with_the_cohort(after):
    operands = operand("client", np.float32, 0, 1, 0.1), operand("hidden", np.float32, 0, 1, 0.1)
    circuit = tfhe.lower(
        spec_of(np.multiply, *operands, after=after, after_operands=[COHORT]), 1023
    )
    assert 0 < circuit.error_bounds[0] < (1e-4 if after is np.divide else 0.1)
    for count in (1, 1023):
        check_without_noise(circuit, one_each([0.7] * count), [0.9])


def test_a_client_may_mask_its_own_nan():
    spec = spec_of(
        lambda x, limit: np.where(x > 0, np.log(x), 0) > limit,
        operand("client", np.float32, -5, 5, 1),
        operand("hidden", np.float32),
    )
    assert check_without_noise(tfhe.lower(spec, 3), one_each([-1, 0, 3]), [0.5]) == [1]


def test_an_approximation_states_its_bound(worker):
    spec = spec_of(
        lambda x, w: np.tanh(x * w),
        operand("client", np.float32, -2, 2, 0.125),
        operand("hidden", np.float32, -1, 1),
        after=lambda total, n: total / n,
        after_operands=[COHORT],
    )
    circuit = tfhe.lower(spec, 7)
    assert 0 < circuit.error_bounds[0] < 1e-3
    check_simulated(worker, circuit, one_each([-2, 0.125, 1.5, 2]), [0.731])


def test_a_decision_clear_of_the_rounding_is_exact():
    tenths = [operand(role, np.float32, -1, 1, 0.1, (3,)) for role in ("client", "hidden")]
    circuit = tfhe.lower(spec_of(lambda x, w: x @ w > 0.005, *tenths, summed=False), 3)
    assert circuit.error_bounds == (0,)
    rows = one_each([[0.1, 0.2, 0.3], [0.1, 0.2, 0.2], [-1, -1, 1]])
    check_without_noise(circuit, rows, [[0.1, 0.1, -0.1]])


def test_integers_wrap_as_in_numpy():
    operands = [operand(role, np.int8, -128, 127) for role in ("client", "client", "hidden")]
    circuit = tfhe.lower(spec_of(lambda x, y, h: x * h + y > 0, *operands, summed=False), 15)
    for h in (-128, -1, 3, 127):
        check_without_noise(circuit, list(itertools.product([-128, 43, 127], repeat=2)), [h])


def test_bounds_inside_a_program_apply_at_the_client(worker):
    degrees = Bounds(0, 127.5, step=0.5, clip=True)
    spec = spec_of(
        lambda x, limit: apply_bounds(x, degrees) > apply_bounds(limit, degrees),
        operand("client", np.float32),
        operand("hidden", np.float32),
        precompute=False,
    )
    circuit = tfhe.lower(spec, 7)
    assert tfhe.estimate(worker, circuit).upload_bytes <= 1000
    assert check_simulated(worker, circuit, one_each([70.2, 70.3, 1e9, -4]), [70.1]) == [2]


def test_a_large_tensor_is_reduced_at_the_client():
    spec = spec_of(
        lambda x, limit: x.mean() > limit,
        operand("client", np.float32, 0, 1, shape=(None,)),
        operand("hidden", np.float32),
    )
    rows = [np.full(100_000, 0.75, np.float32), np.full(3, 0.25, np.float32)]
    assert check_without_noise(tfhe.lower(spec, 3), one_each(rows), [0.5]) == [1]


def test_an_opened_sum_that_overflows_is_an_error(worker):
    circuit = tfhe.lower(spec_of(lambda x: x, operand("client", np.int32)), 3)
    assert check_simulated(worker, circuit, one_each([2**31 - 1, -(2**31), 5])) == [4]
    with pytest.raises(ResultOverflowError, match="int32"):
        tfhe.simulate(worker, circuit, one_each([2**31 - 1, 1]), [], [])


def test_results_that_read_no_client_and_empty_ones(worker):
    spec = spec_of(
        lambda x, h: (h * 2, x[:0], np.int32(7)),
        operand("client", np.int32, 0, 3, shape=(2,)),
        operand("hidden", np.int32, -5, 5),
    )
    check_simulated(worker, tfhe.lower(spec, 3), one_each([[1, 2], [3, 0]]), [-4])
