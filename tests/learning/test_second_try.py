"""A client that is lost in a round's second exchange."""

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.executors import layers
from fedcomp.executors.transcript import note_message
from fedcomp.learning import federated_averaging, fit
from tests.learning.support import encrypted


class Stall:
    """A `wrap` that loses client3 in exchange `number`, and notes what key holders open."""

    def __init__(self, number, *, comes_back):
        self.number, self.comes_back, self.has_stalled, self.opened = number, comes_back, False, []

    def __call__(self, name, executor):
        stall = self

        class Watched(fc.Executor):
            async def execute(self, request):
                is_first = request.round == stall.number and not stall.has_stalled
                if name == "client3" and (is_first or stall.has_stalled > stall.comes_back):
                    stall.has_stalled = True
                    raise fc.DeadlineError("client3 did not answer.")
                if name == "keyholder" and request.round:
                    phases = request.call.plan.rounds[request.round].phases
                    specs = (action.target for action in phases[request.phase])
                    sums = [spec.fields for spec in specs if hasattr(spec, "fields")]
                    labels = {field.label for fields in sums for field in fields}
                    stall.opened.append((len(request.clients), labels))
                return await executor.execute(request)

            async def release(self, result):
                await executor.release(result)

        return Watched()


def train(weights, number):
    changed = {"w": weights["w"] + number / 1000, "running_mean": weights["running_mean"] + number}
    return changed, int(number), {"loss": number}


def process_of(size, **options):
    initial = {"w": np.zeros(size, np.float32), "running_mean": np.zeros(2, np.float32)}
    return federated_averaging(train, initial, metrics=["loss"], **options)


@pytest.mark.filterwarnings("ignore:Round 1 went on without")
@pytest.mark.parametrize(("size", "sums"), [(3, "bfv"), (3, "masks"), (5000, "masks")])
@pytest.mark.parametrize("comes_back", [False, True])
def test_the_round_is_run_again_and_no_sum_is_opened_twice(size, sums, comes_back):
    stall, numbers = Stall(2, comes_back=comes_back), np.arange(1.0, 11)
    with encrypted(wrap=stall, sums=sums, keyholders=1):
        with pytest.warns(fc.DropoutWarning, match="run again.*client3 did not answer"):
            state, [metrics] = fit(process_of(size), list(numbers), 1, progress=False)
    present = numbers if comes_back else np.delete(numbers, 3)
    mean = np.average(present, weights=present)
    assert metrics["dropouts"] == ([] if comes_back else ["client3"])
    assert metrics["loss"] == pytest.approx(mean) == state.weights["running_mean"][0]
    np.testing.assert_allclose(state.weights["w"], mean / 1000, rtol=1e-6)
    (first_cohort, first), (second_cohort, second) = stall.opened
    assert (first_cohort, second_cohort) == (10, len(present))
    assert len(first) == 1 and "update_ranges" in first.pop() and "range" not in str(second)


@pytest.mark.filterwarnings("ignore::fedcomp.DropoutWarning")
def test_a_hidden_model_is_tried_again_unless_its_sum_was_opened():
    process, numbers = process_of(3, hide_model=True), list(np.arange(1.0, 11))

    def lose_in_training(exchange):
        stall = Stall(None, comes_back=True)

        def wrap(name, executor):
            watched = stall(name, executor)

            class InTraining(fc.Executor):
                async def execute(self, request):
                    is_training = len(request.call.plan.rounds) > 3
                    stall.number = exchange if is_training else None
                    return await watched.execute(request)

                release = staticmethod(watched.release)

            return InTraining()

        with encrypted(wrap=wrap, hide_sums=True):
            state, _ = process.next(process.initialize(), numbers)
        assert stall.has_stalled
        return state

    assert process.client_weights(lose_in_training(2), 3)["w"] == pytest.approx([0.007] * 3)
    with pytest.raises(fc.DropoutError, match="client3"):
        lose_in_training(3)


def test_the_parties_are_told_apart_by_their_roles_and_not_their_names(monkeypatch):
    """A hospital names its own key holder, and that one's releases are no client's upload."""

    def upload_bytes():
        with encrypted(sums="masks", keyholders=2):
            return fit(process_of(3), [1.0, 2.0, 3.0], 1, progress=False)[1][0]["upload_bytes"]

    def note_renamed(*message, **options):
        names = [name.replace("keyholder", "Bern") for name in message[:2]]
        note_message(*names, *message[2:], **options)

    usual = upload_bytes()
    monkeypatch.setattr(layers, "note_message", note_renamed)
    assert upload_bytes() == usual
