import numpy as np

import fedcomp as fc
from fedcomp.deployment.transport import framing
from fedcomp.learning import federated_averaging
from tests.deployment.programs import VALUES
from tests.deployment.threaded import Threaded

SIZE = 200_000


def train(weights, number):
    return {**weights, "adapter": weights["adapter"] + weights["base"][-1]}, 1


def process_with(last_of_base):
    base = np.append(np.zeros(SIZE - 1, np.float32), np.float32(last_of_base))
    weights = {"base": base, "adapter": np.zeros(SIZE // 2, np.float32)}
    return federated_averaging(train, weights, frozen="base", data_type=np.int64)


def test_frozen_weights_reach_a_site_once_unless_it_lacks_them_or_they_change(
    tmp_path, monkeypatch
):
    received, read_blobs = [], framing.read_blobs

    async def noting_sizes(read, sizes):
        received.extend(sizes)
        return await read_blobs(read, sizes)

    def downloads_in_a_round(process, state):
        received.clear()
        state, metrics = process.next(state, fc.SiteData("x"))
        assert metrics["clients"] == len(VALUES)
        return state, sum(size >= 4 * SIZE for size in received)

    monkeypatch.setattr(framing, "read_blobs", noting_sizes)
    process, other = process_with(1), process_with(5)
    with Threaded(tmp_path) as parties:
        parties.set_policy(*VALUES, python_functions=[f"{__name__}:train"])
        parties.join()
        with parties.context(fc.fhe_pipeline(fc.Encryption(sums="masks"))):
            state, first = downloads_in_a_round(process, process.initialize())
            state, second = downloads_in_a_round(process, state)
            parties.stop("A")
            parties.join("A")
            state, after_a_restart = downloads_in_a_round(process, state)
            state_of_other, changed = downloads_in_a_round(other, other.initialize())
    assert (first, second, after_a_restart, changed) == (len(VALUES), 0, 1, len(VALUES))
    assert set(state.weights["adapter"]) == {3} and set(state_of_other.weights["adapter"]) == {5}
