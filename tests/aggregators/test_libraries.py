"""Aggregators with noise, quantising and rotation."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from scipy import linalg, stats

import fedcomp as fc
from fedcomp import aggregators as agg
from fedcomp.aggregators import recommended, transforms
from tests.programs import encrypted

Private = agg.DifferentiallyPrivateFactory
quantile = agg.PrivateQuantileEstimationProcess.no_noise
quantise = agg.EncodedSumFactory.quantize_above_threshold

MODEL = {"w": (np.float32, [2]), "b": np.float32}
ROWS = np.array([[3, 0, 4], [0.5, 0, 0], [0, -12, 5], [0.03, 0.02, -0.01], [90, 1, 1]])
WEIGHTS = [1, 2, 5, 3, 1]
FACTORIES = {
    "fixed": lambda: Private.gaussian_fixed(0, 4, 2),
    "adaptive": lambda: Private.gaussian_adaptive(0, 6, 1, 0.7, 0.5),
    "thresholds": lambda: agg.SecureSumFactory(4.0, -1.0),
    "estimated": lambda: agg.SecureSumFactory(quantile(2, 0.8, 1, multiplier=2)),
    "rotated": lambda: agg.HadamardTransformFactory(num_repeats=2),
    "joined": lambda: agg.concat_factory(agg.MeanFactory()),
    "robust": recommended.robust_aggregator,
    "secure": recommended.secure_aggregator,
    "compression": recommended.compression_aggregator,
    "dp": lambda: recommended.dp_aggregator(0, 5, zeroing=True),
}
# The third round of each of those factories on ROWS, as TensorFlow Federated 0.87 gives it.
TFF = json.loads(Path(__file__).with_name("tff_results.json").read_text())


def run(factory, value_type, *arguments, rounds=1):
    process = factory.create(value_type, *[np.float32] * (len(arguments) - 1))
    state = process.initialize()
    for _ in range(rounds):
        state, *_ = output = process.next(state, *arguments)
    return output


def by_path(measured, path=()):
    if isinstance(measured, dict):
        return {k: v for name, x in measured.items() for k, v in by_path(x, (*path, name)).items()}
    return {} if isinstance(measured, tuple) else {"/".join(path): measured}


@pytest.mark.parametrize("context", [fc.local_context, lambda: encrypted(sums="masks")])
@pytest.mark.parametrize("name", FACTORIES)
def test_results_and_measurements_are_those_of_tff(name, context):
    factory, values = FACTORIES[name](), [{"w": row[:2], "b": row[2]} for row in ROWS]
    weights = [WEIGHTS] if isinstance(factory, agg.WeightedAggregationFactory) else []
    with context():
        _, result, measured = run(factory, MODEL, values, *weights, rounds=3)
    assert [*result["w"], result["b"]] == pytest.approx(TFF[name]["result"], rel=1e-5, abs=1e-5)
    ours, theirs = by_path(measured), TFF[name]["measurements"]
    # Ours adds up the weights exactly, and so has no thresholds to report for them.
    assert ours == pytest.approx({k: v for k, v in theirs.items() if "mean_weight" not in k})


def test_the_noise_has_its_size_is_on_the_grid_and_never_repeats():
    with encrypted():
        first, second = (
            run(Private.gaussian_fixed(3, 8, 0.5), (np.float64, [5000]), np.zeros((3, 5000))).result
            for _ in range(2)
        )
    assert stats.kstest(first, stats.norm(0, 3 * 0.5 / 8).cdf).pvalue > 1e-9
    assert abs(np.std([first, second]) / (3 * 0.5 / 8) - 1) < 0.05
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1 and not np.any(first % 2.0**-24)


def test_an_adaptive_clip_shares_the_noise_with_its_count():
    factory = Private.gaussian_adaptive(1, 100, 1, learning_rate=1, clipped_count_stddev=0.625)
    process = factory.create((np.float64, [50]))
    outputs = [process.next(np.float32(1), np.zeros((2, 50))) for _ in range(300)]
    # Two of 100 clients vote, so the share is 0.51. And 1 / (5/3)**2 + 1 / (2 * 0.625)**2 is 1.
    count_noise = -100 * np.log([output.state for output in outputs]) - 1
    assert stats.kstest(count_noise, stats.norm(0, 0.625).cdf).pvalue > 1e-9
    assert np.std(count_noise) == pytest.approx(0.625, rel=0.25)
    assert 100 * np.std([output.result for output in outputs]) == pytest.approx(5 / 3, rel=0.04)


@pytest.mark.parametrize("clip", [1e-30, 0.3, 1e30])
def test_no_client_moves_the_private_sum_by_more_than_the_clip(clip):
    process, random = (
        Private.gaussian_fixed(0, 1, clip).create((np.float64, [99])),
        np.random.default_rng(0),
    )
    clip = process.initialize()
    for scale in (1 - 1e-9, 1, 1 + 1e-9, 1e6, 1e250):
        value = random.normal(size=99)
        result = process.next(clip, [value * (scale * float(clip) / np.linalg.norm(value))]).result
        assert 0.9999 < np.linalg.norm(result) / float(clip) <= 1


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_value_that_is_not_finite_counts_as_zeros_and_fails_nothing(bad):
    with encrypted():
        output = run(Private.gaussian_fixed(0, 4, 4), (np.float32, [2]), [[bad, 1], [1, 0], [1, 2]])
    assert output.result.tolist() == [0.5, 0.5]


def test_the_recommended_private_mean_learns_nothing_without_noise():
    process = recommended.dp_aggregator(0.1, 100).create(MODEL)
    assert len(fc.explain(process.next).aggregates) == 1
    assert process.state_type == fc.FederatedType(np.float32, fc.SERVER)


def test_thresholds_clip_integers_and_can_both_be_estimated():
    with encrypted():
        output = run(agg.SecureSumFactory(5, -1), (np.int32, [2]), [[9, 1], [-7, 2], [0, 6]])
    assert output.result.tolist() == [4, 8] and list(output.measurements.values()) == [2, 1, 5, -1]
    both = agg.SecureSumFactory(quantile(8, 0.5, 1), quantile(2, 0.5, 1))
    state, result, _ = run(both, (np.float32, [2]), [[1, 9], [0, 10]])
    assert result.tolist() == [4, 16]
    assert state == pytest.approx((8 * math.exp(0.5), 2 * math.exp(-0.5)))


@pytest.mark.parametrize("factory", [agg.SecureSumFactory(1e5), quantise(), quantise(8, 0)])
def test_nan_and_overflow_are_errors_and_not_numbers(factory):
    with pytest.raises(fc.BoundsError, match="NaN"):
        run(factory, np.float32, [1, math.nan])
    with pytest.raises(fc.BoundsError):
        run(factory, np.float16, [6e4, 6e4])


@pytest.mark.parametrize("bits", [1, 4, 16])
def test_quantising_has_no_bias_and_stays_within_a_step_a_client(bits):
    values = np.repeat([[0.3, -2.9, 0], [0.01, 0.7, 0], [1.1, 0.2, 0]], 4000, axis=1)
    clients = [{"large": row, "small": row[::4000]} for row in values]
    value_type = {"large": (np.float64, [12000]), "small": (np.float32, [3])}
    with encrypted(sums="masks"):
        result = run(quantise(bits, 3), value_type, clients).result
    step, errors = 4 / max(2 ** (bits - 1) - 1, 1), (result["large"] - values.sum(0)).reshape(3, -1)
    assert step / 2 < np.abs(errors).max() < 3 * step and not errors[2].any()
    assert np.abs(errors.mean(1)).max() < 0.1 * step
    np.testing.assert_allclose(result["small"], values.sum(0)[::4000], rtol=1e-6)


def test_quantising_takes_zeros_and_any_scale():
    for scale in (0, 1e-200, 1e200):
        result = run(quantise(), (np.float64, [2]), [[scale, 0], [scale, -scale]]).result
        np.testing.assert_allclose(result, [2 * scale, -scale], rtol=1e-8)


def test_quantising_shrinks_the_encrypted_upload():
    values, sizes = np.random.default_rng(0).normal(size=(4, 60_000)), []
    for factory in (agg.SecureSumFactory(8.0), quantise()):
        with encrypted(sums="masks"), fc.record() as transcript:
            run(factory, (np.float32, [60_000]), values)
        sizes.append(sum(each.nbytes for each in transcript if each.sender == "client0"))
    assert sizes[1] <= 2.3 * 60_000 < sizes[0] / 2


@pytest.mark.parametrize("size", [1, 2, 32, 64, 2048])
def test_the_hadamard_transform_is_scipys(size):
    vector = np.random.default_rng(0).normal(size=size)
    found = fc.numpy_computation(transforms._hadamard)(vector)
    np.testing.assert_allclose(found, linalg.hadamard(size) @ vector / math.sqrt(size), atol=1e-12)


def test_a_rotation_cuts_the_error_of_quantising_a_value_with_a_spike():
    values = np.random.default_rng(0).normal(size=(3, 4000))
    values[:, 0] = 300
    plain, rotated = (
        np.std(run(factory, (np.float32, [4000]), values).result - values.sum(0))
        for factory in (quantise(6, 0), agg.HadamardTransformFactory(quantise(6, 0)))
    )
    assert rotated < plain / 8


def test_a_rotation_is_new_each_round_and_flattens_a_constant_too():
    def largest(value):
        return {"largest": fc.federated_max(fc.federated_map(fc.numpy_computation(np.max), value))}

    watched = agg.add_measurements(agg.SumFactory(), client_measurement_fn=largest)
    factory = agg.HadamardTransformFactory(watched)
    first = run(factory, (np.float64, [50, 60]), np.ones((1, 50, 60)))
    np.testing.assert_allclose(first.result, 1)
    assert first.measurements["hd"]["largest"] < 8  # With no signs, it would be 47.
    many = {
        run(factory, (np.float64, [3]), [[1, 2, 9]]).measurements["hd"]["largest"]
        for _ in range(16)
    }
    assert len(many) > 1


def test_they_can_be_saved_and_loaded(tmp_path):
    factory = agg.HadamardTransformFactory(Private.gaussian_fixed(1e-6, 2, 10))
    process = factory.create((np.float32, [3]))
    fc.save(process.next, tmp_path / "round")
    _, result, _ = fc.load(tmp_path / "round")(process.initialize(), [[1, 2, 3], [3, 2, 1]])
    np.testing.assert_allclose(result, 2, atol=1e-3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Private.gaussian_fixed(-1, 10, 1), "noise_multiplier"),
        (lambda: Private.gaussian_fixed(1e-9, 10, 1), "noise_multiplier"),
        (lambda: Private.gaussian_fixed(1, 0, 1), "clients_per_round"),
        (lambda: Private.gaussian_fixed(1, 10, math.inf), "clip"),
        (lambda: Private.gaussian_adaptive(1, 10), "clipped_count_stddev"),
        (lambda: Private.gaussian_fixed(1, 10, 1).create(np.int32), "floats"),
        (lambda: agg.SecureSumFactory(-1), "above the lower"),
        (lambda: agg.SecureSumFactory(math.inf), "finite"),
        (lambda: agg.SecureSumFactory(quantile(1, 0.5, 1), 0.0), "upper_bound_threshold"),
        (lambda: agg.SecureSumFactory(quantile(1, 0.5, 1)).create(np.int32), "floats"),
        (lambda: quantise(17), "from 1 to 16"),
        (lambda: quantise(8, 0.5), "threshold"),
        (lambda: agg.HadamardTransformFactory(agg.MeanFactory()), "Unweighted"),
        (lambda: agg.HadamardTransformFactory().create((np.float32, [None])), "fixed shape"),
        (lambda: Private.gaussian_fixed(1, 10, 1).create((np.float32, [None])), "fixed shape"),
        (lambda: quantise().create(()), "fixed shape"),
        (lambda: agg.concat_factory(agg.SumFactory()).create([np.int32, np.float32]), "one dtype"),
    ],
)
def test_a_bad_setting_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
