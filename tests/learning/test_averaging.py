import numpy as np
import pytest

import fedcomp as fc
from fedcomp.learning import SGD, federated_averaging
from fedcomp.learning.data_types import infer_data_type
from tests.learning.support import (
    DATA_TYPE,
    FIXED_BOUNDS,
    Outage,
    add_data,
    as_sites,
    assert_same,
    client_data,
    encrypted,
    evaluate,
    initial,
    linear,
    one_round,
    run,
    train,
)
from tests.processes import output_of


@pytest.mark.parametrize("counts", [(1, 1, 1), (3, 7, 2), (60_000, 45_000, 2**20)])
def test_a_round_is_the_weighted_mean_within_the_error_that_explain_gives(counts):
    updates = np.random.default_rng(1).uniform(-8, 8, (3, 5000))
    state, metrics = one_round([{"w": update} for update in updates], counts, bounds=FIXED_BOUNDS)

    process = federated_averaging(add_data, {"w": np.zeros(5000)}, bounds=FIXED_BOUNDS)
    explained = process.explain(fc.Encryption(), num_clients=3)
    on_the_sum = max(explained.aggregates[0].errors)
    assert f"off by at most {on_the_sum:g}" in " ".join(str(explained).split())
    error = np.abs(state.weights["w"] - np.average(updates, 0, counts)).max()
    bound = on_the_sum / sum(counts)
    assert bound / 2 < error <= bound + 1e-14
    assert (metrics["num_examples"], metrics["clipped_fraction"]) == (sum(counts), 0)


@pytest.mark.parametrize("sums", ["bfv", "masks"])
@pytest.mark.parametrize(("bounds", "exchanges"), [(None, 2), (FIXED_BOUNDS, 1)])
def test_clients_send_only_ciphertexts_and_the_result_is_the_clear_one(sums, bounds, exchanges):
    process, clients = linear(bounds=bounds), client_data()
    with encrypted(sums=sums), fc.record() as transcript:
        state, metrics = process.next(process.initialize(), clients)
    uploads = [message for message in transcript if message.sender.startswith("client")]
    assert len(uploads) == 4 * exchanges and all(message.encrypted for message in uploads)
    assert metrics["upload_bytes"] == sum(message.nbytes for message in uploads)
    assert_same(state.weights, run(process, clients, 1).weights)
    _, counts, scores = zip(*(train(initial(), own) for own in clients), strict=True)
    assert metrics["loss"] == pytest.approx(np.average([s["loss"] for s in scores], weights=counts))


def test_bounds_go_by_the_first_matching_pattern_and_clipping_is_reported():
    update = {"conv/a": np.array([0.5, -3.0]), "conv/b": np.array([3.0]), "head": np.array([9.0])}
    bounds = {
        "*/b": fc.Bounds(-4, 4, step=2**-8, clip=True),
        "conv/*": fc.Bounds(-1, 1, step=2**-8, clip=True),
    }
    with pytest.warns(fc.learning.ClippingWarning, match="3 of 3 clients"):
        state, metrics = one_round([update] * 3, [1, 2, 3], bounds=bounds)
    expected = {"conv/a": np.array([0.5, -1.0]), "conv/b": np.array([3.0]), "head": np.array([9.0])}
    assert_same(state.weights, expected)
    assert metrics["clipped_fraction"] == 0.25


def test_bounds_that_do_not_clip_refuse():
    with pytest.raises(fc.BoundsError, match="field w is outside"):
        one_round([{"w": np.array([2.0])}] * 3, [1] * 3, bounds=fc.Bounds(-1, 1, step=2**-8))


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["w", "running_var", "own"])
def test_a_bad_update_is_refused_before_encryption(name, poison):
    good = {key: np.ones(2, np.float32) for key in ("w", "running_var", "own")}
    bad = {**good, name: np.float32([1, poison])}
    process = federated_averaging(add_data, good, local="own")
    state = process.initialize()
    with encrypted(), fc.record() as transcript:
        with pytest.raises(fc.BoundsError, match=f"{name} is NaN or infinite"):
            process.next(state, [(good, 1), (bad, 1), (good, 1)])
        assert "client1" not in {message.sender for message in transcript}
        assert run(process, [(good, 1)] * 3, 1, state).weights["w"].tolist() == [2, 2]


@pytest.mark.parametrize("counts", [(0, 0, 0), (5, 0, 0), (5, 5, -1), (5, 5, 2**20 + 1)])
def test_a_count_outside_its_range_is_refused(counts):
    with pytest.raises(fc.BoundsError, match="num_examples") as caught:
        one_round([{"w": np.ones(1)}] * 3, counts)
    assert "max_examples, which is 1,048,576" in str(caught.value)
    assert "Widen" not in str(caught.value)


def test_a_large_model_with_an_unchanged_tensor_takes_very_many_examples():
    update = {"still": np.zeros(5000, np.float32), "moved": np.full(3, 0.5, np.float32)}
    state, metrics = one_round([update] * 3, [2**50] * 3, max_examples=2**50)
    assert_same(state.weights, update)
    assert metrics["num_examples"] == 3 * 2**50


def test_a_step_that_overflows_is_refused():
    with np.errstate(over="ignore"), pytest.raises(fc.BoundsError, match="NaN or infinite"):
        one_round([{"w": np.ones(1, np.float32)}] * 3, [1] * 3, optimizer=SGD(1e39))


def test_buffers_and_counters_are_averaged_and_never_stepped():
    start = {"w": np.ones(1), "bn/moving_variance": np.float32([0.3, 1e9]), "ema": np.ones(1)}
    start["count"] = np.int64(100)

    def shrink(weights, index):
        new = {name: value * 2.0**-40 for name, value in weights.items()}
        return {**new, "count": weights["count"] + index}, 1 + index

    process = federated_averaging(shrink, start, optimizer=SGD(2.0), buffers=["ema"])
    with encrypted():
        weights = run(process, [0, 1, 4], 1).weights
    assert weights["w"] == pytest.approx(-1 + 2.0**-39, abs=2.0**-44)
    assert weights["ema"] == 2.0**-40
    np.testing.assert_array_equal(
        weights["bn/moving_variance"], start["bn/moving_variance"] * 2.0**-40, strict=True
    )
    np.testing.assert_array_equal(weights["count"], np.int64(103), strict=True)  # 102.75


@pytest.mark.parametrize("name", ["bn/moving_variance:0", "bn.running_var"])
def test_each_frameworks_variance_is_a_buffer(name):
    start = {"w": np.ones(1), name: np.ones(1)}
    update = dict.fromkeys(start, np.array([-0.75]))
    state, _ = one_round([update] * 3, [1] * 3, start, optimizer=SGD(2.0))
    assert state.weights == {"w": -0.5, name: 0.25}


def test_a_frozen_mask_may_hold_infinity():
    start = {"w": np.ones(1), "mask": np.array([-np.inf])}
    state, _ = one_round([dict.fromkeys(start, np.ones(1))] * 3, [1] * 3, start, frozen="mask")
    assert state.weights == {"w": 2, "mask": -np.inf}


def test_training_in_place_harms_neither_the_state_nor_other_clients():
    def in_place(weights, amount):
        weights["w"] += amount
        return weights, 1

    process = federated_averaging(in_place, {"w": np.zeros(1)})
    first = process.initialize()
    first.weights["w"] += 100
    assert run(process, [1.0, 3.0], 1, first).weights["w"] == 2
    assert first.weights["w"] == 0


def test_local_layers_stay_with_each_client_and_frozen_ones_are_not_uploaded():
    weights = {"w": np.zeros(1), "head": np.zeros(3000), "base": np.ones(3000)}

    def shift(weights, amount):
        return {name: value + amount for name, value in weights.items()}, 1

    process = federated_averaging(shift, weights, local=["head"], frozen=["base"])
    with fc.record() as transcript:
        state = run(process, {"A": 1.0, "B": 3.0}, 2)
    assert_same(state.weights, {"w": np.array([4.0]), "base": weights["base"]})
    assert [process.client_weights(state, name)["head"][0] for name in "AB"] == [2, 6]
    assert max(message.nbytes for message in transcript if message.receiver == "server") < 100


def test_evaluation_uses_each_clients_own_layers():
    process, clients = linear(local="bias"), client_data()
    state = run(process, clients, 3)
    own = [evaluate(process.client_weights(state, i), data) for i, data in enumerate(clients)]
    with encrypted():
        scores = process.evaluate(state, evaluate, clients, metrics=["loss"])
    expected = np.average([s["loss"] for s, _ in own], weights=[count for _, count in own])
    assert scores == {"loss": pytest.approx(expected), "num_examples": 113}


def test_sampling_trains_only_those_drawn_and_repeats():
    def draws(seed):
        seen = []

        def note(weights, index):
            seen.append(int(index))
            return {"w": weights["w"], "turns": weights["turns"] + 1}, 1

        weights = {"w": np.zeros(1), "turns": np.int32(0)}
        process = federated_averaging(note, weights, local="turns", clients_per_round=2, seed=seed)
        state = run(process, list(range(5)), 12)
        turns = [process.client_weights(state, index)["turns"] for index in range(5)]
        assert turns == np.bincount(seen).tolist() and sum(turns) == 24
        return seen

    assert draws(0) == draws(0) != draws(1)


def test_a_sample_under_min_clients_is_refused():
    with encrypted(), pytest.raises(fc.CohortError, match="at least 3"):
        run(linear(clients_per_round=2), client_data(), 1)
    with pytest.raises(fc.CohortError, match="of only 4"):
        run(linear(clients_per_round=5), client_data(), 1)


@pytest.mark.parametrize("sites", [None, ("A", "C", "D", "E")])
def test_registered_data_gives_what_a_list_gives(sites):
    clients = dict(zip("ABCDE", client_data((9, 8, 7, 6, 5)), strict=True))
    process = linear(local="bias", clients_per_round=3, data_type=DATA_TYPE)
    expected = run(process, {name: clients[name] for name in sites or clients}, 3)
    with fc.local_context(sites=as_sites(clients.values())):
        state = run(process, fc.SiteData("rows", sites=sites), 3)
    assert state.sites.keys() == expected.sites.keys()
    for name in state.sites:
        assert_same(process.client_weights(state, name), process.client_weights(expected, name))


def test_a_dropout_is_named_and_keeps_its_local_layers():
    process, clients, outage = linear(local="bias"), client_data(), Outage()
    named = dict(zip("ABCD", clients, strict=True))
    with encrypted(wrap=outage):
        first = run(process, named, 1)
        outage.down = {"client1"}
        with pytest.warns(fc.DropoutWarning, match="Round 2 went on without B") as caught:
            second, metrics = process.next(first, named)
    assert [warning.message.clients for warning in caught] == [("B",)]
    assert (metrics["dropouts"], metrics["clients"], metrics["num_examples"]) == (["B"], 3, 78)
    del named["B"]
    assert_same(second.weights, run(process, named, 1, first).weights)
    assert process.client_weights(second, "B")["bias"] == process.client_weights(first, "B")["bias"]


@pytest.mark.parametrize(
    ("clients", "expected"),
    [
        ([np.zeros((2, 3)), np.zeros((4, 3))], "float64[?,3]"),
        ([np.zeros((2, 3), "f"), np.zeros((2, 5))], "float64[?,?]"),
        ([1, 2.5], "float64"),
        ([[np.zeros((2, 3), "f"), np.zeros(2, "i")]] * 2, "<float32[?,3],int32[?]>"),
        ([[{"x": np.zeros(2)}] * 3, []], "<x=float64[?]>*"),
    ],
)
def test_the_type_of_the_data_is_inferred(clients, expected):
    assert str(infer_data_type(clients)) == expected
    process = federated_averaging(lambda weights, _: (weights, 1), {"w": np.ones(1)})
    assert run(process, clients, 1).round == 1


@pytest.mark.parametrize(
    ("clients", "words"),
    [
        ([], "no clients"),
        ("data", "not a str"),
        ({1: 0.0, "1": 0.0}, "read the same"),
        ([object()], "give each an index"),
        ([{"x": 1}, {"y": 1}], "same fields"),
        ([np.zeros(2), np.zeros((2, 2))], "differ in type"),
        (fc.SiteData("rows"), "data_type="),
    ],
)
def test_unusable_data_is_refused(clients, words):
    with pytest.raises(fc.FedcompError, match=words):
        run(linear(), clients, 1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"local": ["bais"]}, "'bais' in `local` matches none of: kernel, bias"),
        ({"bounds": {"conv*": fc.Bounds(-1, 1)}}, "matches none"),
        ({"bounds": {"*": (-1, 1)}}, "maps patterns"),
        ({"bounds": fc.Bounds(1, 2)}, "must include 0"),
        ({"bounds": fc.Bounds(-8, 8, step=2**-40)}, "lower max_examples"),
        ({"local": "*"}, "No weight is left"),
        ({"clients_per_round": 0.5}, "whole number"),
        ({"local": None}, "list of names"),
        ({"metrics": True}, "list of names"),
        ({"hide_model": "no"}, "True or False"),
        ({"initial_weights": {"w": [[1.0], [1.0, 2.0]]}}, "real numbers"),
        ({"initial_weights": {"w": np.ma.array([1.0], mask=True)}}, "real numbers"),
        ({"optimizer": "adam"}, "SGD"),
        ({"metrics": ["round"]}, "Rename"),
        ({"initial_weights": [np.zeros(1)]}, "dict of names"),
        ({"initial_weights": {"w": np.array([np.nan])}}, "NaN"),
    ],
)
def test_unusable_options_are_refused(options, words):
    with pytest.raises(fc.FedcompError, match=words):
        federated_averaging(train, **{"initial_weights": initial(), **options})


def test_undeclared_metrics_get_a_hint():
    with pytest.raises(fc.TypeMismatchError) as caught:
        run(federated_averaging(train, initial()), client_data(), 1)
    assert "metrics=['loss']" in caught.value.__notes__[-1]


def test_a_metric_out_of_range_gets_a_hint():
    process = federated_averaging(lambda w, _: (w, 1, {"loss": 1e10}), {"w": 0.0}, metrics="loss")
    with pytest.raises(fc.BoundsError) as caught:
        run(process, [0], 1)
    assert "metrics={'loss': Bounds" in caught.value.__notes__[-1]


def test_importing_loads_no_framework():
    heavy = "{'tensorflow', 'keras', 'torch', 'dp_accounting', 'opendp', 'matplotlib', 'pandas'}"
    code = f"import sys, fedcomp.learning; print(sorted({heavy} & sys.modules.keys()))"
    assert output_of("-c", code) == "[]\n"


def test_explain_describes_the_current_context():
    process = linear()
    with fc.local_context():
        clear = process.explain()
        assert "NOT ENCRYPTED" in clear and "no one client's value" not in clear
        assert "NOT ENCRYPTED" not in process.explain(fc.Encryption())
        assert str(linear(hide_model=True).explain()).startswith("REFUSED")
    with encrypted(min_clients=7):
        explained = process.explain()
        assert "fewer than 7 clients" in explained and "NOT ENCRYPTED" not in explained
        assert {aggregate.scheme for aggregate in explained.aggregates} == {"masks"}
