"""Masks in a simulation and on Dask, and the noise that key holders add."""

import warnings

import numpy as np
import pytest
import scipy.stats

import fedcomp as fc
from tests.dask_client import client  # noqa: F401
from tests.deployment.programs import total_of_gaps
from tests.processes import output_of
from tests.programs import HIDDEN_THRESHOLD, at_clients, at_server, count_over, over_clients, total

SCHEMES = pytest.mark.parametrize("sums", ["bfv", "masks"])


def pipeline(sums="masks", **policy):
    return fc.fhe_pipeline(fc.Encryption(sums=sums, **policy))


def vector_sum(dtype, size):
    return over_clients(fc.federated_sum, fc.TensorType(dtype, [size]))


def test_masks_need_no_seal():
    code = """
import sys
sys.modules["seal"] = None
import fedcomp as fc
from tests.programs import total
with fc.local_context(fc.fhe_pipeline(fc.Encryption(sums="masks"))):
    print(total([1, 2, 3]))
"""
    assert output_of("-c", code) == "6\n"


@SCHEMES
@pytest.mark.parametrize("hide_sums", [False, True])
def test_on_dask(client, sums, hide_sums):  # noqa: F811
    compiled = pipeline(sums, hide_sums=hide_sums)
    with fc.dask_context(client, compiled, clients_per_task=3, keyholders=2):
        assert total_of_gaps(list(range(8))) == 7 * 28


def test_explain_gives_the_real_size_of_an_upload():
    policy = fc.Encryption(sums="masks", bounds={"values": fc.Bounds(-1, 1, step=2**-21)})
    summed = vector_sum(np.float32, 10_000)
    explanation = fc.explain(summed, policy, num_clients=8)
    with fc.local_context(fc.fhe_pipeline(policy)), fc.record() as transcript:
        summed(np.zeros((8, 10_000), np.float32))
    [upload] = [message for message in transcript if message.sender == "client0"]
    [aggregate] = explanation.aggregates
    assert upload.nbytes == aggregate.upload_bytes + len("client0") < 42_000
    assert aggregate.scheme == "masks" and "not FHE" in explanation


def test_a_large_bfv_sum_points_to_masks():
    bounds = {"values": fc.Bounds(-1, 1, step=2**-21)}
    with pytest.warns(fc.CostWarning, match='sums="masks"'):
        pipeline("bfv", bounds=bounds).compile(vector_sum(np.float32, 10**6))
    with pytest.warns(fc.CostWarning, match="Bounds with a step"):
        pipeline().compile(vector_sum(np.float32, 10**6))
    with warnings.catch_warnings(action="error"):
        pipeline(bounds=bounds).compile(vector_sum(np.float32, 10**6))
        pipeline("bfv", bounds=bounds).compile(vector_sum(np.float32, 10**4))


def test_a_sum_can_follow_each_clients_own_answer():
    pick = fc.numpy_computation(lambda table, key: table[key])

    @fc.federated_computation(at_clients((np.int32, [1])), at_server((np.int32, [3])))
    def picked_total(keys, table):
        chosen = fc.federated_select(keys, fc.federated_value(2, fc.SERVER), table, pick)
        return fc.federated_sum(fc.federated_map(fc.federated_computation(fc.sequence_sum), chosen))

    with fc.local_context(pipeline(allow_clear="federated_select")):
        assert picked_total([[0], [2], [2]], [5, 6, 7]) == 19


@SCHEMES
@pytest.mark.parametrize("keyholders", [None, 3])
def test_each_key_holder_adds_gaussian_noise_of_the_stated_scale(sums, keyholders):
    spec = {"noisy": (np.float32, [6000]), "exact": np.int32}
    bounds = {
        ("values", "noisy"): fc.Bounds(0, 1, step=2**-8),
        ("values", "exact"): fc.Bounds(2, 9),
    }
    with fc.local_context(pipeline(sums, bounds=bounds, noise=(5, 0)), keyholders=keyholders):
        found = over_clients(fc.federated_sum, spec)([{"noisy": np.ones(6000), "exact": 7}] * 4)
    assert found["exact"] == 28
    noise = (found["noisy"] - 4) / (5 * (keyholders or 1) ** 0.5)
    assert scipy.stats.kstest(noise, "norm").pvalue > 1e-9
    assert 0.93 < noise.std() < 1.07


@pytest.mark.parametrize("step", [2**-8, 0.01])
def test_floats_with_arrays_of_ends_and_one_step_take_noise(step):
    bounds = {"values": fc.Bounds([0, -50, 20], [10, 0, 40], step=step)}
    computation = over_clients(fc.federated_sum, (np.float32, [3]))
    with fc.local_context(pipeline("masks", bounds=bounds, noise=0.02)):
        found = computation([[10, -50, 20.5], [0, -1.25, 40], [3, 0, 30]])
        with pytest.raises(fc.BoundsError):
            computation([[10, -50, 19]] * 3)
    np.testing.assert_allclose(found, [13, -51.25, 90.5], atol=12 * 0.02 + 3 * step)


def test_noise_is_never_left_out_in_silence():
    for noise in (0, -1, float("nan"), (), (0, 0), "much", True):
        with pytest.raises(ValueError, match="`noise` is a positive scale"):
            fc.Encryption(noise=noise)
    degrees = HIDDEN_THRESHOLD.bounds
    refused = [
        (over_clients(fc.federated_sum, np.float32), {}, "Give values bounds with one step"),
        (over_clients(fc.federated_sum, np.uint8), {}, "signed dtype"),
        (total, {"noise": 0.2}, "less than the step of values, 1"),
        (total, {"noise": 9, "bounds": {"values": fc.Bounds(0, 90, step=10)}}, "less than the"),
        (total, {"noise": (1, 1)}, "2 scales, and the sum 1"),
        (total_of_gaps, {"noise": (1,), "bounds": {"values": fc.Bounds(0, 9)}}, "noise|Noise"),
        (over_clients(fc.federated_max, np.int32), {"allow_clear": "federated_max"}, "No noise"),
        (count_over, {"hide_from_clients": "threshold", "bounds": degrees}, "inner products"),
        (count_over, {"maps": "all", "bounds": degrees}, "under TFHE"),
    ]
    for computation, policy, reason in refused:
        with pytest.raises(fc.CompileError, match=reason):
            pipeline(**{"noise": 1, **policy}).compile(computation)


def counting_flags(hide_sums):
    @fc.federated_computation(fc.FederatedType(np.int32, fc.CLIENTS))
    def count(flags):
        found = fc.federated_sum(flags)
        return fc.federated_broadcast(found) if hide_sums else found

    policy = fc.Encryption(sums="masks", bounds={"flags": fc.Bounds(0, 1)}, hide_sums=hide_sums)
    return count, fc.local_context(fc.fhe_pipeline(policy), keyholders=2)


@pytest.mark.parametrize("hide_sums", [False, True])
def test_many_clients_run_in_groups_and_an_error_still_names_its_client(hide_sums):
    count, context = counting_flags(hide_sums)
    flags = [index % 3 // 2 for index in range(65)]
    with context:
        assert count(flags) == sum(flags)
        with pytest.raises(fc.BoundsError) as raised:
            count([*flags[:40], 2, *flags[41:]])
    assert raised.value.__notes__ == ["(at client40)"]
