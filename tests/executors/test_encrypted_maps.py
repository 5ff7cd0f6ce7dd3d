"""Whole programs under TFHE, with real keys."""

import itertools

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.crypto import tfhe
from tests.executors.spies import Spies, bytes_in, clear_values_in
from tests.programs import (
    HIDDEN_IN_A_CIRCUIT,
    IN_DEGREES,
    at_clients,
    at_server,
    count_over,
    encrypted,
    exceeds,
    over_clients,
)

pytestmark = pytest.mark.slow


def test_the_hidden_threshold_count(monkeypatch):
    halves, generate = [], tfhe.KeyHolderHalf.generate

    def noting(worker, circuit):
        halves.append(generate(worker, circuit))
        return halves[-1]

    monkeypatch.setattr(tfhe.KeyHolderHalf, "generate", noting)
    spies = Spies()
    with fc.local_context(fc.fhe_pipeline(HIDDEN_IN_A_CIRCUIT), wrap=spies):
        with fc.record() as first:
            assert count_over([68.0, 71.5, 75.0], 70.0) == 2
        # The server has its own argument and the count; no client has anything in the clear.
        assert clear_values_in(spies.received["server"]) == [70.0, 2]
        assert clear_values_in(spies.received["client0"]) == []
        assert halves[0].seed not in bytes_in(spies.received["server"])
        with fc.record() as later:
            assert count_over([0.0, 127.5, 70.0], 70.0) == 1
            assert count_over([0.0, 127.5, 0.5], 0.0) == 2
            assert count_over([127.5] * 3, 127.5) == 0
        for arguments in (([1, 2, 128], 70), ([1, 2, 3], -1)):
            with pytest.raises(fc.BoundsError):
                count_over(*arguments)
    assert len(halves) == 1
    assert max(message.nbytes for message in later) < 100_000
    assert [(m.sender, m.receiver) for m in first if not m.encrypted] == [("keyholder", "server")]
    [stated] = fc.explain(count_over, HIDDEN_IN_A_CIRCUIT, num_clients=3).aggregates
    assert max(m.nbytes for m in first if m.sender == "client0") <= stated.upload_bytes <= 1000
    assert first[0].nbytes - 20_000 <= stated.key_bytes <= 64e6
    assert 0 < stated.failure_probability <= (stated.bootstraps + 1) * 2**-40


def test_a_tensorflow_comparison_runs_unchanged():
    import tensorflow as tf

    greater = fc.tf_computation(
        lambda x, y: tf.cast(tf.greater(x, y), tf.int32), [tf.float32, tf.float32]
    )

    @fc.federated_computation(at_clients(np.float32), at_server(np.float32))
    def count(readings, limit):
        return fc.federated_sum(
            fc.federated_map(greater, (readings, fc.federated_broadcast(limit)))
        )

    limit, largest = np.float32(70.1), np.finfo(np.float32).max
    with encrypted(hide_from_clients=["limit"]), fc.record() as transcript:
        assert count([limit, np.nextafter(limit, largest), largest], limit) == 2
        assert count([-largest, -0.0, 1e-30], 0.0) == 1
    assert {(m.sender, m.receiver) for m in transcript if not m.encrypted} == {
        ("keyholder", "server")
    }


def test_a_hidden_model_in_signed_fixed_point_is_exact_or_within_the_stated_bound():
    features, model = fc.TensorType(np.float32, [2]), fc.TensorType(np.float32, [3])

    @fc.numpy_computation
    def outputs(x: features, w: model):
        return x @ w[:2] - w[2] / 4, np.clip(x[0], -abs(w[2]), abs(w[2])), np.tanh(x[1] * w[1])

    @fc.federated_computation(at_clients(features), at_server(model))
    def sums(x, w):
        return fc.federated_sum(fc.federated_map(outputs, (x, fc.federated_broadcast(w))))

    bounds = {"x": fc.Bounds(-8, 7.875, step=0.125), "w": fc.Bounds(-2, 2, step=1 / 64)}
    policy = fc.Encryption(hide_from_clients=["w"], bounds=bounds)
    [stated] = fc.explain(sums, policy, num_clients=3).aggregates
    assert stated.errors[:2] == (0, 0) and 0 < stated.errors[2] < 1e-3
    rows = [[[-8, -8]] * 3, [[7.875, 7.875]] * 3, [[-8, 7.875], [0, -0.125], [1.5, 0.25]]]
    calls = list(itertools.product(rows, [[-2, -2, 2], [2, 2, -2], [-1 / 64, 0.5, 0]]))
    with fc.local_context(fc.fhe_pipeline(policy)):
        found = [sums(*call) for call in calls]
    assert np.all(np.abs(np.subtract(found, [sums(*call) for call in calls])) <= stated.errors)


def test_a_mean_of_hidden_flags_beside_a_plain_sum():
    to_float = fc.numpy_computation(lambda flag: flag.astype(np.float32))

    @fc.federated_computation(at_clients(np.float32), at_server(np.float32))
    def share_over(temperatures, threshold):
        flags = fc.federated_map(exceeds, (temperatures, fc.federated_broadcast(threshold)))
        return fc.federated_mean(fc.federated_map(to_float, flags)), fc.federated_sum(temperatures)

    with fc.local_context(fc.fhe_pipeline(HIDDEN_IN_A_CIRCUIT)):
        assert share_over([60, 71.5, 75, 90], 70) == (0.75, 296.5)


def test_a_hidden_count_can_go_to_the_clients_alone():
    @fc.federated_computation(at_clients(np.float32), at_server(np.float32))
    def tell(temperatures, threshold):
        return fc.federated_broadcast(count_over(temperatures, threshold))

    with encrypted(hide_from_clients=["threshold"], bounds=IN_DEGREES, hide_sums=True):
        with fc.record() as transcript:
            assert tell([68.0, 71.5, 75.0], 70.0) == 2
    assert all(message.encrypted for message in transcript)


def test_with_all_maps_encrypted_each_client_gets_its_own_result():
    @fc.federated_computation(at_clients(np.int32), at_server(np.int32))
    def gaps(values, level):
        gap = fc.numpy_computation(lambda x, level: np.abs(x - level))
        return fc.federated_map(gap, (values, fc.federated_broadcast(level)))

    small = fc.Bounds(0, 7)
    with encrypted(maps="all", bounds={"values": small, "level": small}), fc.record() as transcript:
        assert gaps([0, 7, 4], 3) == [3, 4, 1]
    assert all(message.encrypted for message in transcript if message.receiver == "server")


def test_a_hidden_mean_opens_only_the_decision_on_it():
    is_high = fc.numpy_computation(lambda mean: mean > 1.5)
    decide = over_clients(lambda v: fc.federated_map(is_high, fc.federated_mean(v)), np.float32)
    with encrypted(hide_sums=True, bounds={"values": fc.Bounds(0, 3, step=1)}, min_clients=2):
        with fc.record() as transcript:
            assert [decide(values) for values in ([1, 2, 2], [1, 2, 1], [2, 2])] == [
                True,
                False,
                True,
            ]
    assert {m.contents for m in transcript if not m.encrypted} == {("bool",)}


def test_keys_past_the_limit_are_refused_before_any_is_made():
    policy = {"hide_from_clients": ["threshold"], "bounds": IN_DEGREES, "max_key_bytes": 10**6}
    with (
        encrypted(**policy, separate_maps=False),
        fc.record() as transcript,
        pytest.raises(fc.CompileError, match="key"),
    ):
        count_over([68.0, 71.5, 75.0], 70.0)
    assert not transcript
