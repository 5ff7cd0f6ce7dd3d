"""With noise from the key holders, the server must not learn that a site's training failed."""

import sys

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.learning import DifferentialPrivacy, federated_averaging
from fedcomp.learning.trainers import Settings, Trained, Trainer
from fedcomp.local.python import PythonProgram
from tests.deployment.programs import VALUES
from tests.deployment.threaded import Threaded
from tests.learning.support import encrypted

FAINT = DifferentialPrivacy(1.0, 1e-6, noise_by="keyholders")
FAULTS = ["raises", "exits", "memory", "nan", "local inf", "none", "many", "half", "structure"]


def train(weights, fault):
    weights["w"] += 0.75
    weights["own"] += 1
    match fault.decode():
        case "raises":
            raise KeyError("patient 1234")
        case "exits":
            sys.exit(1)
        case "memory":
            raise MemoryError
        case "nan":
            weights["w"] *= np.nan
        case "local inf":
            weights["own"] *= np.inf
        case "structure":
            del weights["own"]
    return weights, {b"none": 0, b"many": 2**21, b"half": 0.5}.get(fault, 1)


def train_on_number(weights, number):
    if number == VALUES["A"]:
        raise KeyError("patient 1234")
    return {"w": weights["w"] + 0.5}, 1


@pytest.mark.parametrize(("fault", "hidden"), [*((f, False) for f in FAULTS), ("raises", True)])
def test_a_failure_is_an_update_of_zero_and_keeps_the_local_layers(fault, hidden):
    initial = {"w": np.ones(1), "own": np.ones(1, np.float32)}
    process = federated_averaging(train, initial, privacy=FAINT, local="own", hide_model=hidden)
    with encrypted(hide_sums=hidden):
        state, _ = process.next(process.initialize(), ["fine"] * 3)
        with fc.record() as healthy:
            process.next(state, ["fine"] * 3)
        with fc.record() as failing, pytest.warns(RuntimeWarning, match="train failed.*zeros"):
            state, metrics = process.next(state, ["fine", fault, "fine"])
    assert (metrics["clients"], metrics["dropouts"]) == (3, [])
    assert traffic(failing) == traffic(healthy)
    models = [process.client_weights(state, client) for client in range(3)]
    assert [model["own"].item() for model in models] == [3, 2, 3]
    assert [model["w"].item() for model in models] == pytest.approx([2.25] * 3, abs=1e-4)


def traffic(transcript):
    return sorted((m.round, m.sender, m.receiver, m.nbytes) for m in transcript)


def test_an_update_that_overflows_is_zero():
    def flip(weights, sign):
        return {"w": weights["w"] * sign + [0, 0.75]}, 1

    process = federated_averaging(flip, {"w": np.array([1e308, 0])}, privacy=FAINT)
    with encrypted():
        state, _ = process.next(process.initialize(), [1.0, -1.0, 1.0])
    assert state.weights["w"] == pytest.approx([1e308, 0.5], abs=1e-4)


def test_under_the_servers_noise_a_failure_is_still_an_error():
    process = federated_averaging(
        train,
        {"w": np.ones(1), "own": np.ones(1)},
        privacy=DifferentialPrivacy(1, 1, noise_by="server"),
    )
    with encrypted(), pytest.raises(fc.BoundsError, match="NaN"):
        process.next(process.initialize(), ["fine", "nan", "fine"])


def test_a_trainers_misspelt_config_is_an_error_and_costs_nothing():
    class Still(Trainer):
        initial_weights = weights_of_another_build = _evaluate = None
        buffers = frozen = list

        def _train(self, weights, *_):
            return Trained(weights, 1, 0.0, {})

    process = federated_averaging(Still(train, Settings(1, 1, 0), ()), {"w": 0.0}, privacy=FAINT)
    state = process.initialize()
    with encrypted():
        with pytest.raises(fc.InvalidValueError, match="not 'epoch'"):
            process.next(state, [0] * 3, config={"epoch": 2})
        assert process.next(state, [0] * 3, config={"epochs": 2})[1]["noisy_rounds"] == 1


def test_a_function_that_is_not_installed_is_still_an_error():
    result = fc.TensorType(np.int64)
    program = PythonProgram("not_installed:f", 0, fc.StructType([]), result, zeros_on_failure=True)
    with pytest.raises(fc.ExecutionError, match="cannot be imported"):
        program.run([])


def test_a_deployed_site_tells_only_its_own_operator(tmp_path):
    process = federated_averaging(train_on_number, {"w": 0.0}, privacy=FAINT, data_type=np.int64)
    with Threaded(tmp_path) as parties:
        parties.set_policy(*VALUES, python_functions=[f"{__name__}:train_on_number"])
        parties.join()
        with parties.context(fc.fhe_pipeline(fc.Encryption(sums="masks"))):
            state, metrics = process.next(process.initialize(), fc.SiteData("x"))
        assert (metrics["clients"], metrics["dropouts"]) == (len(VALUES), [])
        assert state.weights["w"] == pytest.approx(0.5 - 0.5 / len(VALUES), abs=1e-4)
        [entry] = parties.audit("A", "warned")
        assert "KeyError at" in entry["warning"] and entry["warning"] in parties.log("A")
        assert "patient 1234" not in entry["warning"]
        assert not parties.audit("B", "warned")
