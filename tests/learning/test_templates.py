"""Composed learning algorithms, against the same steps written in NumPy."""

import asyncio

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.learning import templates
from fedcomp.learning.templates import ClientResult, ModelWeights
from fedcomp.templates import MeasuredProcessOutput
from tests.programs import at_clients, at_server, encrypted

WEIGHTS = fc.to_type(ModelWeights({"w": (np.float64, [2])}, {"shift": np.float64}))
ROWS = fc.TensorType(np.float64, [None, 2])
SITES = [np.random.default_rng(n).normal(n, size=(n, 2)) for n in (1, 2, 5)]
POOLED = np.concatenate(SITES).mean(0)
nothing = fc.federated_computation(lambda: fc.federated_value((), fc.SERVER))
first = fc.numpy_computation(lambda: ModelWeights({"w": np.zeros(2)}, {"shift": np.float64(1)}))


@fc.numpy_computation(WEIGHTS, ROWS)
def halfway(weights, rows):
    target = rows.mean(0) + weights.non_trainable["shift"]
    return {"w": (weights.trainable["w"] + target) / 2}, rows.shape[0]


def composed(optimizer=None, aggregator=None, work=None):
    return templates.compose_learning_process(
        first,
        templates.build_broadcast_process(WEIGHTS),
        work or templates.build_model_delta_client_work(halfway),
        aggregator or fc.aggregators.MeanFactory().create(WEIGHTS.trainable, np.float32),
        templates.build_apply_optimizer_finalizer(optimizer or fc.learning.SGD(), WEIGHTS),
    )


def trained(process, rounds, sites=SITES):
    state = process.initialize()
    for _ in range(rounds):
        state, metrics = process.next(state, sites)
    return state, metrics


@pytest.mark.parametrize("context", [fc.local_context, lambda: encrypted(sums="masks")])
def test_adam_at_the_server_takes_the_textbook_steps(context):
    weight, mean, square = np.zeros(2), 0, 0
    for step in (1, 2, 3):
        gradient = (weight - POOLED - 1) / 2
        mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
        weight = weight - mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.99**step)) + 1e-3)
    process = composed(fc.learning.Adam(1.0))
    with context():
        state, metrics = trained(process, 3)
    weights = process.get_model_weights(state)
    np.testing.assert_allclose(weights.trainable["w"], weight)
    assert weights.non_trainable == {"shift": 1} and state.finalizer["round"] == 3
    assert list(metrics) == ["distributor", "client_work", "aggregator", "finalizer"]


def test_an_update_that_is_not_finite_changes_nothing():
    process = composed(fc.learning.SGD(momentum=0.5))
    state, _ = trained(process, 1)
    after, metrics = process.next(state, [*SITES, [[np.nan, 0]]])
    np.testing.assert_equal(after, state)
    assert metrics["finalizer"] == {"update_non_finite": 1}


def test_an_unweighted_aggregator_and_new_weights():
    process = composed(aggregator=fc.aggregators.UnweightedMeanFactory().create(WEIGHTS.trainable))
    state = process.set_model_weights(process.initialize(), ({"w": [2, 4]}, {"shift": 0}))
    found = process.next(state, SITES).state.global_model_weights.trainable["w"]
    np.testing.assert_allclose(
        found, np.add([2, 4], np.mean([rows.mean(0) for rows in SITES], 0)) / 2
    )


def test_settings_in_a_blocks_state_can_be_changed():
    scaled = fc.numpy_computation(lambda rate, rows: ClientResult({"w": -rate * rows[0]}, 1.0))

    @fc.federated_computation(at_server(np.float64), at_clients(WEIGHTS), at_clients(ROWS))
    def work(rate, weights, rows):
        result = fc.federated_map(scaled, (fc.federated_broadcast(rate), rows))
        return MeasuredProcessOutput(rate, result, nothing())

    process = composed(
        work=templates.ClientWorkProcess(
            fc.federated_computation(lambda: fc.federated_value(np.float64(1), fc.SERVER)),
            work,
            get_hparams_fn=fc.numpy_computation(lambda rate: {"rate": rate}, np.float64),
            set_hparams_fn=fc.numpy_computation(
                lambda _, new: new["rate"], np.float64, {"rate": np.float64}
            ),
        )
    )
    hparams = process.get_hparams(process.initialize())
    assert hparams == {"client_work": {"rate": 1}, "finalizer": {}}
    state = process.set_hparams(process.initialize(), hparams | {"client_work": {"rate": 3}})
    weights = process.next(state, [[[1, 2]]]).state.global_model_weights
    assert weights.trainable["w"].tolist() == [3, 6]


def move_to(weights, target):
    return {"w": np.asarray(target, np.float64)}, 1


def test_rounds_of_either_kind_of_process_can_be_awaited():
    built_in = fc.learning.federated_averaging(move_to, {"w": np.zeros(())})

    async def main():
        async with encrypted(sums="masks") as context:
            process = composed()
            state = await context.run(process.initialize)
            with fc.record() as transcript:
                rounds = await asyncio.gather(
                    context.run(process.next, state, SITES),
                    context.run(built_in.next, built_in.initialize(), [1.0, 2.0, 6.0]),
                )
        return *rounds, [each for each in transcript if each.sender.startswith("client")]

    (state, _), (other, _), uploads = asyncio.run(main())
    np.testing.assert_allclose(state.global_model_weights.trainable["w"], (POOLED + 1) / 2)
    assert other.weights["w"] == 3
    assert len(uploads) >= 9 and all(each.encrypted for each in uploads)


def test_blocks_that_do_not_fit_are_refused():
    broadcast, work = templates.build_broadcast_process(WEIGHTS), composed()
    with pytest.raises(TypeError, match=r"ModelWeights\(trainable"):
        templates.build_apply_optimizer_finalizer(fc.learning.SGD(), np.float32)
    with pytest.raises(TypeError, match="new trainable"):
        templates.build_model_delta_client_work(
            fc.numpy_computation(lambda w, r: (w, 1), WEIGHTS, ROWS)
        )
    with pytest.raises(TypeError, match=r"takes \(state, weights, update\)"):
        templates.FinalizerProcess(broadcast.initialize, broadcast.next)
    with pytest.raises(TypeError, match="model_update_aggregator .* not MeanFactory"):
        composed(aggregator=fc.aggregators.MeanFactory())
    with pytest.raises(TypeError, match="float32"):
        composed(aggregator=fc.aggregators.SumFactory().create(np.float32))
    summing = fc.aggregators.SumFactory().create(np.float32)
    with pytest.raises(fc.PlacementError, match="`weights` .* SERVER"):
        templates.DistributionProcess(summing.initialize, summing.next)
    with pytest.raises(TypeError, match="LearningProcessOutput"):
        templates.LearningProcess(summing.initialize, summing.next, first, first)
    with pytest.raises(TypeError, match="set_model_weights must have the type"):
        templates.LearningProcess(work.initialize, work.next, work.get_model_weights, first)
