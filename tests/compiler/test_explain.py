import numpy as np
import pytest

import fedcomp as fc
from tests.programs import encrypted, over_clients, total, weighted_mean


def words(explanation):
    return " ".join(str(explanation).split())


def test_the_stated_size_and_error_are_what_a_run_shows():
    summed = over_clients(fc.federated_sum, (np.float32, [5000]))
    bounds = {"values": fc.Bounds(-1, 1, step=2**-7)}
    explanation = fc.explain(summed, fc.Encryption(bounds=bounds), num_clients=5)
    [aggregate] = explanation.aggregates
    values = np.random.default_rng(0).uniform(-1, 1, (5, 5000)).astype(np.float32)
    with encrypted(bounds=bounds), fc.record() as transcript:
        error = np.abs(summed(values) - values.sum(0, np.float64)).max()
    assert {m.nbytes for m in transcript if m.sender.startswith("client")} == {
        aggregate.upload_bytes
    }
    assert aggregate.errors == (5 * 2**-8,)
    assert aggregate.errors[0] / 2 < error <= aggregate.errors[0]
    assert aggregate.failure_probability <= 2**-40
    assert "the sum of values is off by at most 0.0195312" in words(explanation)


def test_a_mean_is_said_to_open_its_total_weight():
    text = words(fc.explain(weighted_mean))
    assert "server learns the sum of values times weights and the sum of weights" in text
    assert "key holder decrypts only random numbers" in text


def test_each_clear_use_is_listed():
    extremes = over_clients(lambda v: (fc.federated_min(v), fc.federated_max(v)), np.int32)
    policy = fc.Encryption(allow_clear=["federated_min", "federated_max"])
    text = words(fc.explain(extremes, policy))
    assert text.count("IN THE CLEAR: the server reads each client's values") == 2
    assert "no one client's value" not in text


def test_a_hidden_sum_is_said_to_pass_the_server():
    echo = over_clients(lambda v: fc.federated_broadcast(fc.federated_sum(v)), np.int32)
    assert "sum of values goes to the clients, not to the server" in words(
        fc.explain(echo, fc.Encryption(hide_sums=True))
    )
    assert "server learns the sum of values" in words(fc.explain(echo))


def test_a_cohort_that_would_be_refused_is_not_explained():
    with pytest.raises(fc.CohortError):
        fc.explain(total, num_clients=2)


def test_the_error_adds_up_every_rounding_of_a_value():
    finer = over_clients(
        lambda v: fc.federated_sum(fc.bounded(v, fc.Bounds(0, 99, step=0.25))), np.float32
    )
    policy = fc.Encryption(bounds={"values": fc.Bounds(0, 90, step=8)})
    assert fc.explain(finer, policy, num_clients=3).aggregates[0].errors == (3 * 4.125,)
