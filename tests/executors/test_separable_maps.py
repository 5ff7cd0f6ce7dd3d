"""Hidden maps that run as inner products, through the public API."""

import numpy as np
import pytest

import fedcomp as fc
from tests.hidden_maps import AGE, AGES, COMMON, EIGHTHS, FEATURES, MODEL, HiddenMap
from tests.programs import HIDDEN_THRESHOLD, IN_DEGREES, at_clients, at_server, count_over
from tests.random_maps import RandomMap

TENTHS = fc.Bounds(30, 45, step=0.1)
UNIT = fc.Bounds(-1, 1)
ANY_FLOAT = (np.float32, [None], None)


def sigmoid(score):
    return 1 / (1 + np.exp(-score))


def confusion(score, label, cut):
    flagged = score > cut
    return np.stack([np.sum(flagged & (label == 1)), np.sum(~flagged & (label == 0))])


EXACT = {
    **COMMON,
    "digitize": HiddenMap(
        lambda age, edges: np.bincount(np.digitize(age, edges), minlength=5),
        {"age": AGES},
        {"edges": (np.int32, [4], None)},
    ),
    "look-up": HiddenMap(
        lambda age, cost: np.sum(cost[age]), {"age": AGES}, {"cost": (np.int64, [128], AGE[2])}
    ),
    "tenths": HiddenMap(
        lambda x, t: np.sum(x >= t),
        {"x": (np.float32, [None], TENTHS)},
        {"t": (np.float32, [], TENTHS)},
    ),
    "a threshold with no bounds": HiddenMap(
        lambda age, t: np.sum(np.log1p(age) > t), {"age": AGES}, {"t": (np.float64, [], None)}
    ),
    "a value beside a function of it": HiddenMap(
        lambda x, t: np.sum((x // 256 > t) & (x > 300 * t)),
        {"x": (np.int32, [None], fc.Bounds(0, 2**16))},
        {"t": AGE},
    ),
    "a threshold for each column": HiddenMap(
        lambda x, t: np.sum(x > t, axis=0),
        {"x": (np.int32, [None, 3], fc.Bounds([0, 50, 90], [9, 70, 200]))},
        {"t": (np.int32, [3], fc.Bounds([0, 50, 90], [9, 70, 200]))},
    ),
    "the sign of a small score": HiddenMap(
        lambda x, w: np.sum(x @ w > -5),
        {"x": (np.int32, [None, 3], fc.Bounds(0, 7))},
        {"w": (np.int32, [3], fc.Bounds(-3, 3))},
    ),
    "confusion": HiddenMap(
        confusion, {"score": AGES, "label": (np.int32, [None], fc.Bounds(0, 2))}, {"cut": AGE}
    ),
    "a total over the flagged": HiddenMap(
        lambda age, cost, t: np.sum(np.where(age > t, cost, 0)),
        {"age": AGES, "cost": (np.int64, [None], fc.Bounds(0, 10**9))},
        {"t": AGE},
    ),
    "picked rows": HiddenMap(
        lambda x, y, w, b: np.stack([np.sum(x[y > b] @ w), np.size(y[y > b]) * 1.0]),
        FEATURES,
        MODEL,
    ),
    "a table for each column": HiddenMap(
        lambda x, cost: np.sum(cost[np.arange(4), x]),
        {"x": (np.int32, [None, 4], fc.Bounds(0, 99))},
        {"cost": (np.int32, [4, 100], fc.Bounds(0, 99))},
    ),
    "a hidden column": HiddenMap(
        lambda x, j: np.sum(x[:, j] ** 3),
        {"x": FEATURES["x"]},
        {"j": (np.int32, [], fc.Bounds(0, 4))},
    ),
    "wrapping": HiddenMap(
        lambda x, w: np.sum(x * w),
        {"x": (np.uint8, [None], fc.Bounds(0, 255))},
        {"w": (np.uint8, [], fc.Bounds(100, 255))},
    ),
}
CLOSE = {
    "mean risk": HiddenMap(
        lambda age, w: np.mean(sigmoid(age * w[0] / 50 + w[1])),
        {"age": AGES},
        {"w": (np.float64, [2], UNIT)},
        aggregate=fc.federated_mean,
    ),
    "no steps": HiddenMap(
        lambda x, y, w: np.mean((x @ w - y) ** 2),
        {"x": (np.float64, [None, 4], UNIT), "y": (np.float64, [None], UNIT)},
        {"w": (np.float64, [4], UNIT)},
    ),
    "no bounds": HiddenMap(
        lambda x, y, w: x @ (x * w - y),
        {"x": ANY_FLOAT, "y": ANY_FLOAT},
        {"w": (np.float32, [], None)},
    ),
    "decimal steps": HiddenMap(
        lambda x, w: np.sum((x - w) ** 2) / 3,
        {"x": (np.float64, [None], TENTHS)},
        {"w": (np.float64, [], fc.Bounds(0, 50, step=0.01))},
    ),
}


def run(case, clients, hidden, **options):
    computation, policy = case.computation(), case.policy(**options)
    [aggregate, *_] = sorted(fc.explain(computation, policy).aggregates, key=lambda x: x.scheme)[
        ::-1
    ]
    assert (aggregate.scheme, aggregate.bootstraps) == ("separable", 0)
    with fc.local_context(fc.fhe_pipeline(policy), keyholders=2):
        return computation(clients, hidden)


@pytest.mark.parametrize("name", EXACT)
def test_a_map_equals_numpy(name):
    case = EXACT[name]
    data = case.data(rows=(40, 0, 13))
    assert np.any(case.expected(*data))
    np.testing.assert_array_equal(run(case, *data), case.expected(*data))


@pytest.mark.parametrize("name", CLOSE)
def test_a_map_of_floats_equals_numpy_up_to_rounding(name):
    case = CLOSE[name]
    data = case.data()
    found = run(case, *data)
    np.testing.assert_allclose(found, case.expected(*data), rtol=300 * np.finfo(found.dtype).eps)


def test_a_tensorflow_map_is_separable_too():
    tf = pytest.importorskip("tensorflow")

    def losses(x, y, w, b):
        gaps = tf.linalg.matvec(x, w) + b - y
        over = tf.reduce_sum(tf.cast(y > b, tf.int32))
        return tf.stack([tf.reduce_sum(tf.square(gaps)), tf.cast(over, tf.float64)])

    case = HiddenMap(losses, FEATURES, MODEL, fc.tf_computation)
    clients, hidden = case.data()
    squares = COMMON["squared_error"].expected(clients, hidden)
    over = sum(np.sum(own["y"] > hidden["b"]) for own in clients)
    assert run(case, clients, hidden).tolist() == [squares, over]


def test_random_maps_equal_numpy_under_encryption():
    ran = 0
    for seed in range(12):
        source = RandomMap(seed)
        names = iter(["table", "column", "vector", "scalar", "lookup"])
        own, hidden = (
            {next(names): (x.type.dtype, x.type.shape, x.bounds) for x in side}
            for side in (source.own, source.hidden)
        )
        case = HiddenMap(source.function, own, hidden)
        pipeline, computation = fc.fhe_pipeline(case.policy()), case.computation()
        try:
            if "separable" not in str(pipeline.compile(computation)):
                continue
        except fc.CompileError:
            continue
        ran += 1
        for clients, values in list(source.inputs())[:2]:
            with fc.local_context(pipeline):
                found = computation(
                    [dict(zip(own, x, strict=True)) for x in clients],
                    dict(zip(hidden, values, strict=True)),
                )
            np.testing.assert_array_equal(found, source.expected(clients, values), str(seed))
    assert ran >= 8


def weighed_bins(size):
    vector = fc.TensorType(np.int64, [size])
    weigh = fc.numpy_computation(lambda bins, weights: np.sum(bins * weights))

    @fc.federated_computation(at_clients(vector), at_server(vector))
    def count(bins, weights):
        weighed = fc.federated_map(weigh, (bins, fc.federated_broadcast(weights)))
        rows = fc.federated_map(fc.numpy_computation(lambda bins: np.sum(bins)), bins)
        return fc.federated_sum(weighed), fc.federated_sum(rows)

    return count


@pytest.mark.parametrize("bounds", [{}, {"bins": fc.Bounds(0, 2**31), "weights": fc.Bounds(0, 1)}])
@pytest.mark.parametrize("size", [9000, pytest.param(2**20, marks=pytest.mark.slow)])
def test_a_histogram_of_ones_own_is_weighed_beside_a_plain_sum(bounds, size):
    generator, count = np.random.default_rng(0), weighed_bins(size)
    bins, weights = generator.integers(0, 2**31 + 1, (3, size)), generator.integers(0, 2, size)
    policy = fc.Encryption(hide_from_clients=["weights"], bounds=bounds)
    assert {x.scheme for x in fc.explain(count, policy).aggregates} == {"separable", "bfv"}
    with fc.local_context(fc.fhe_pipeline(policy)):
        assert count(list(bins), weights) == ((bins @ weights).sum(), bins.sum())


def test_public_values_and_several_results_share_one_upload():
    @fc.numpy_computation
    def score(age, offset, limit):
        return {"over": np.sum(age + offset > limit), "excess": np.sum(age - offset * limit)}

    @fc.federated_computation(
        at_clients(fc.TensorType(np.int64, [None])), *[at_server(np.int64)] * 2
    )
    def totals(ages, offset, limit):
        sent = fc.federated_broadcast(offset), fc.federated_broadcast(limit)
        return fc.federated_sum(fc.federated_map(score, (ages, *sent)))

    bounds = dict.fromkeys(["ages", "offset", "limit"], fc.Bounds(0, 99))
    policy, ages = fc.Encryption(hide_from_clients=["limit"], bounds=bounds), [[5, 60], [48], [99]]
    assert [x.scheme for x in fc.explain(totals, policy).aggregates] == ["separable"]
    with fc.local_context(fc.fhe_pipeline(policy)):
        assert (
            totals(ages, 3, 50)
            == totals_in_the_clear(totals, ages, 3, 50)
            == {
                "over": 3,
                "excess": 212 - 600,
            }
        )


def totals_in_the_clear(computation, *arguments):
    with fc.local_context():
        return computation(*arguments)


def test_rows_are_not_limited_and_do_not_show_in_an_upload():
    case = HiddenMap(lambda age, t: np.sum(age > t), {"age": AGES}, {"t": AGE})
    data = case.data(rows=(300_000, 0, 7))
    with fc.record() as transcript:
        assert run(case, *data) == case.expected(*data)
    assert len({m.nbytes for m in transcript if m.sender.startswith("client")}) == 1
    assert all(message.encrypted for message in transcript)


def test_hundreds_of_hidden_codes_among_a_million_are_separable():
    codes = fc.Bounds(0, 2**20 - 1)
    case = COMMON["codes"]._replace(
        own={"code": (np.int32, [None], codes)}, hidden={"wanted": (np.int32, [500], codes)}
    )
    assert fc.explain(case.computation(), case.policy()).aggregates[0].scheme == "separable"


def test_a_stored_computation_runs_as_it_is(tmp_path):
    compiled = fc.fhe_pipeline(HIDDEN_THRESHOLD).compile(count_over)
    fc.save(compiled, tmp_path / "count")
    assert fc.load(tmp_path / "count")([68.0, 71.5, 75.0], 70.0) == 2


@pytest.mark.parametrize(
    ("function", "own", "message"),
    [
        (lambda x, y, t: np.sum(x * t + y), [[1.0, 2.0], [3.0]], "sizes of two arrays"),
        (lambda x, y, t: np.sum(x * t * y), [[1.0, np.nan], [3.0, 1.0]], "NaN or infinite"),
    ],
)
def test_bad_rows_are_an_error_at_the_client(function, own, message):
    case = HiddenMap(function, {"x": ANY_FLOAT, "y": ANY_FLOAT}, {"t": (np.float32, [], EIGHTHS)})
    with pytest.raises(fc.InvalidValueError, match=message):
        run(case, [dict(zip("xy", own, strict=True))] * 3, {"t": 2.0})


def test_an_infinite_entry_of_the_table_is_never_added_as_a_number():
    case = HiddenMap(
        lambda age, t: np.sum(np.where(age > t, np.inf, 1.0)), {"age": AGES}, {"t": AGE}
    )
    with pytest.raises(fc.BoundsError, match="NaN or infinite"):
        run(case, [{"age": [100]}] * 3, {"t": 50})


def test_a_total_that_overflows_is_an_error():
    wide = (np.int32, [], None)
    case = HiddenMap(lambda x, w: x * w, {"x": wide}, {"w": wide})
    assert run(case, [{"x": 2**20}, {"x": -(2**20)}, {"x": 5}], {"w": 2**10}) == 5 * 2**10
    with pytest.raises(OverflowError, match="does not fit int32"):
        run(case, [{"x": 2**20}] * 3, {"w": 2**10})


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"separate_maps": False, "bounds": IN_DEGREES}, "separate_maps=False"),
        ({"maps": "all", "bounds": IN_DEGREES}, 'maps="all"'),
        ({}, "more than 1,048,576 possible values"),
    ],
)
def test_explain_says_why_a_map_needs_a_circuit(options, reason):
    policy = fc.Encryption(hide_from_clients=["threshold"], **options)
    explanation = fc.explain(count_over, policy)
    assert explanation.aggregates[0].scheme == "tfhe"
    assert reason in " ".join(explanation.text.split())


def test_explain_says_what_a_cheating_server_learns():
    text = " ".join(fc.explain(count_over, HIDDEN_THRESHOLD).text.split())
    assert "because the map is separable" in text
    assert "a server that cheats learns at most the whole cohort's histograms" in text
    assert "secret key" not in text
