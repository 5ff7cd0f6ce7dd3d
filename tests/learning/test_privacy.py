import json
import math

import numpy as np
import pytest
from scipy import optimize, stats

import fedcomp as fc
from fedcomp.learning import DifferentialPrivacy, NPModelLocator, federated_averaging, fit
from fedcomp.learning.mechanism import Mechanism
from tests.learning.support import Outage, as_sites, encrypted, linear, run


def shift(weights, data):
    return {"a": weights["a"] + data["a"], "b": weights["b"] + data["b"]}, data["count"]


def unchanged(weights, data):
    return weights, 1


def test_updates_are_clipped_as_a_whole_and_clients_weigh_the_same():
    privacy = DifferentialPrivacy(clip_norm=1.0, noise_multiplier=1e-4, noise_by="server")
    process = federated_averaging(shift, {"a": np.zeros(()), "b": np.zeros(())}, privacy=privacy)
    rows = [(30.0, 40.0, 1000), (0.3, 0.1, 1), (0.0, 0.0, 1)]
    with encrypted():
        clients = [dict(zip(("a", "b", "count"), row, strict=True)) for row in rows]
        state, metrics = process.next(process.initialize(), clients)
    assert list(state.weights.values()) == pytest.approx([0.3, 0.3], abs=1e-3)
    assert metrics["clipped_fraction"] == 1 / 3


@pytest.mark.filterwarnings("ignore::fedcomp.DropoutWarning")
@pytest.mark.parametrize("registered", [False, True])
@pytest.mark.parametrize("drawn", [None, 4])
def test_the_model_does_not_tell_a_dropout_from_an_update_of_zero(registered, drawn):
    # With so little noise, every draw is zero steps.
    privacy, outage = DifferentialPrivacy(1.0, 1e-12, noise_by="server"), Outage()
    process = federated_averaging(
        lambda weights, data: ({"w": weights["w"] + data["w"]}, 1),
        {"w": np.zeros(())},
        privacy=privacy,
        clients_per_round=drawn,
        data_type={"w": np.float64},
    )
    clients, outage.down = [{"w": np.array(0.5)}] * 5, {"B", "client1"}
    with encrypted(as_sites(clients) if registered else None, outage):
        state = run(process, fc.SiteData("rows") if registered else clients, 1)
    asked = drawn or 5
    assert (state.metrics["clients"], len(state.metrics["dropouts"])) == (asked - 1, 1)
    assert state.weights["w"] == 0.5 * (asked - 1) / asked


@pytest.mark.parametrize("clip_norm", [1e-30, 1e-3, np.float32(0.3), 1.0, 1024.0, 1e30])
def test_rounding_never_takes_an_update_past_the_norm(clip_norm):
    privacy, random = Mechanism(clip_norm, 1.0), np.random.default_rng(0)
    for size in (1, 2, 1000):
        for scale in (1 - 1e-9, 1, 1 + 1e-9, 1e6):
            update = random.normal(size=size)
            clipped, _ = privacy.clip({"w": update * (scale * clip_norm / np.linalg.norm(update))})
            steps = fc.bounded(clipped["w"], privacy.bounds) / privacy.step
            squared = sum(int(step) ** 2 for step in steps)
            assert 0.999 < squared / (float(clip_norm) / privacy.step) ** 2 <= 1


def test_the_noise_has_its_stated_size_is_on_the_grid_and_never_repeats():
    privacy = DifferentialPrivacy(clip_norm=0.5, noise_multiplier=3.0)
    process = federated_averaging(unchanged, {"w": np.zeros(4000)}, privacy=privacy)
    first, second = (run(process, [0] * 4, 1).weights["w"] * 4 for _ in range(2))
    # The source cannot be seeded. These fail by chance less than once in 10**8 runs.
    assert stats.kstest(first, stats.norm(0, 1.5).cdf).pvalue > 1e-9
    assert abs(np.std([first, second]) / 1.5 - 1) < 0.05
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1
    assert not np.any(first % 2.0**-21)


def test_the_noise_reaches_no_client_but_in_the_model():
    process = federated_averaging(
        unchanged, {"w": np.zeros(500)}, privacy=DifferentialPrivacy(1, 1)
    )
    with fc.record() as transcript:
        run(process, [0], 1)
    assert [message.nbytes for message in transcript if message.sender == "server"] == [500 * 8]


@pytest.mark.parametrize(("multiplier", "rounds"), [(1.0, 1), (5.0, 50)])
def test_epsilon_is_just_above_the_gaussian_mechanisms_exact_one(multiplier, rounds):
    # Balle and Wang (2018), theorem 8.
    mu, cdf = math.sqrt(rounds) / multiplier, stats.norm.cdf
    exact = optimize.brentq(
        lambda e: cdf(mu / 2 - e / mu) - math.exp(e) * cdf(-mu / 2 - e / mu) - 1e-5, 0, 100
    )
    assert exact < DifferentialPrivacy(1.0, multiplier).epsilon(rounds) < 1.1 * exact


def test_the_budget_holds_across_restarts(tmp_path):
    privacy = DifferentialPrivacy.for_budget(epsilon=2.0, rounds=3, clip_norm=1.0)
    process = federated_averaging(unchanged, {"w": np.zeros(1)}, privacy=privacy)
    fit(process, [0], 2, directory=tmp_path, progress=False)
    state, history = fit(process, [0], 3, directory=tmp_path, progress=False)
    assert 1.99 < history[-1]["epsilon"] <= 2
    saved = NPModelLocator(tmp_path / "models", "server.npz").locate_model("server")
    assert saved.metadata["epsilon"] == history[-1]["epsilon"]
    with pytest.raises(fc.PrivacyError, match="4 noisy rounds"):
        process.next(state, [0])
    noisier = federated_averaging(unchanged, {"w": np.zeros(1)}, privacy=DifferentialPrivacy(1, 99))
    with pytest.raises(ValueError, match="noise_multiplier"):
        noisier.next(state, [0])


def test_a_round_that_is_run_again_is_charged_again(tmp_path):
    privacy = DifferentialPrivacy.for_budget(epsilon=2.0, rounds=4, clip_norm=1.0)
    process = federated_averaging(unchanged, {"w": np.zeros(1)}, privacy=privacy)
    fit(process, [0], 3, directory=tmp_path, progress=False)
    (tmp_path / "checkpoints/round-000003.npz").unlink()
    with pytest.raises(fc.PrivacyError, match="5 noisy rounds"):
        fit(process, [0], 4, directory=tmp_path, progress=False)
    _, history = fit(process, [0], 3, directory=tmp_path, progress=False)
    assert [metrics["noisy_rounds"] for metrics in history] == [1, 2, 4]
    saved = NPModelLocator(tmp_path / "models", "server.npz").locate_model("server")
    assert saved.metadata["epsilon"] == history[-1]["epsilon"] == privacy.epsilon(4)
    assert saved.metadata.keys() == {"run", "round", "epsilon", "delta"}


def test_a_budget_that_no_noise_meets_is_refused():
    with pytest.raises(fc.InvalidValueError, match="No noise"):
        DifferentialPrivacy.for_budget(epsilon=0.01, rounds=100, clip_norm=1.0, delta=1e-12)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "norm.running_var, norm.batches would be averaged without noise"),
        ({"local": "norm*", "hide_model": True}, "must see the sum"),
        ({"local": "norm*", "bounds": fc.Bounds(-1, 1)}, "Drop `bounds`"),
    ],
)
def test_what_would_break_the_guarantee_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        linear(privacy=DifferentialPrivacy(1, 1, noise_by="server"), **options)


@pytest.mark.parametrize(
    "arguments", [(0, 1), (1e-200, 1), (1, 0), (1, math.nan), (1, 1, 1), (1, 1, 1e-5, -1)]
)
def test_unusable_parameters_are_refused(arguments):
    with pytest.raises(fc.InvalidValueError):
        DifferentialPrivacy(*arguments)


def quiet_fit(privacy, rounds, directory):
    """With a new process each time, as a new run of the script has."""
    process = federated_averaging(unchanged, {"w": np.zeros(1)}, privacy=privacy)
    return fit(process, [0], rounds, directory=directory, progress=False)


def test_removing_checkpoints_one_by_one_never_lowers_the_budget(tmp_path):
    privacy, spent = DifferentialPrivacy(1.0, 3.3), []
    quiet_fit(privacy, 5, tmp_path)
    for removed in (5, 4):
        (tmp_path / f"checkpoints/round-00000{removed}.npz").unlink()
        state, history = quiet_fit(privacy, 4, tmp_path)
        saved = NPModelLocator(tmp_path / "models", "server.npz").locate_model("server")
        assert history[-1]["epsilon"] == state.metrics["epsilon"] == saved.metadata["epsilon"]
        spent.append(history[-1]["epsilon"])
    assert spent == [privacy.epsilon(5), privacy.epsilon(6)]
    for path in [tmp_path / "metrics.jsonl", *tmp_path.glob("*/*.npz")]:
        path.unlink()
    assert quiet_fit(privacy, 1, tmp_path)[0].noisy_rounds == 7


def test_a_folder_with_no_ledger_is_charged_by_its_metrics(tmp_path):
    privacy = DifferentialPrivacy(1.0, 3.3)
    quiet_fit(privacy, 3, tmp_path)
    (tmp_path / "privacy.json").unlink()
    (tmp_path / "checkpoints/round-000003.npz").unlink()
    assert quiet_fit(privacy, 3, tmp_path)[0].noisy_rounds == 4


def test_going_back_to_an_earlier_state_is_charged():
    privacy = DifferentialPrivacy.for_budget(epsilon=2.0, rounds=2, clip_norm=1.0)
    process = federated_averaging(unchanged, {"w": np.zeros(1)}, privacy=privacy)
    first = process.initialize()
    assert [process.next(first, [0])[1]["noisy_rounds"] for _ in range(2)] == [1, 2]
    with pytest.raises(fc.PrivacyError, match="3 noisy rounds"):
        process.next(first, [0])


@pytest.mark.parametrize(("has_ledger", "counts"), [(False, [1, 1]), (True, [1, 2])])
def test_only_a_ledger_adds_up_the_runs_of_one_process(tmp_path, has_ledger, counts):
    privacy = DifferentialPrivacy(1.0, 3.3, ledger=tmp_path / "spent.json" if has_ledger else None)
    process = federated_averaging(unchanged, {"w": np.zeros(1)}, privacy=privacy)
    assert [process.next(process.initialize(), [0])[1]["noisy_rounds"] for _ in counts] == counts


def test_a_ledger_outlasts_a_runs_folder(tmp_path):
    ledger = tmp_path / "spent.json"
    version_1 = {"format": "fedcomp privacy ledger", "version": 1, "noise_multiplier": 3.3}
    ledger.write_text(json.dumps({**version_1, "noisy_rounds": 4}))
    privacy = DifferentialPrivacy(1.0, 3.3, ledger=ledger)
    assert quiet_fit(privacy, 2, tmp_path / "one")[0].noisy_rounds == 6
    assert quiet_fit(privacy, 1, tmp_path / "two")[1][-1]["epsilon"] == privacy.epsilon(7)
    with pytest.raises(ValueError, match="noise_multiplier of 3.3"):
        quiet_fit(DifferentialPrivacy(1.0, 9.0, ledger=ledger), 1, None)
    for damaged in ("", "[]", json.dumps({**version_1, "noisy_rounds": -1})):
        ledger.write_text(damaged)
        with pytest.raises(fc.FormatError, match="spent.json"):
            quiet_fit(privacy, 1, None)


BY_KEYHOLDERS = DifferentialPrivacy(0.5, 3.0, noise_by="keyholders")


@pytest.mark.parametrize(("sums", "keyholders"), [("masks", 1), ("masks", 3), ("bfv", 2)])
def test_what_the_server_opens_has_each_key_holders_noise_and_nothing_else(sums, keyholders):
    def push(weights, data):
        return {"w": weights["w"] + 100}, 7, {"loss": 1.0}

    size, opened = 3000, []
    process = federated_averaging(
        push, {"w": np.zeros(size)}, privacy=BY_KEYHOLDERS, metrics="loss"
    )
    with encrypted(sums=sums, keyholders=keyholders) as context:
        state, metrics = process.next(process.initialize(), [0] * 4)
        for _, phase, action in process.plans(context)["round"].actions():
            if action.command.name.startswith("unmask") and phase.role.value == "server":
                opened.append((len(action.results), action.target.noise))
    assert opened == [(1, (1.5,))]
    # The server only divides what it opened by 4. Each client's update has a norm of 0.5.
    noise = state.weights["w"] * 4 - 4 * 0.5 / math.sqrt(size)
    scale = 1.5 * math.sqrt(keyholders)
    # The source cannot be seeded. These fail by chance less than once in 10**8 runs.
    assert stats.kstest(noise, stats.norm(0, scale).cdf).pvalue > 1e-9
    assert abs(noise.std() / scale - 1) < 0.08
    assert (metrics["loss"], metrics["num_examples"], metrics["clipped_fraction"]) == (None,) * 3
    assert (metrics["clients"], metrics["epsilon"]) == (4, BY_KEYHOLDERS.epsilon(1))


@pytest.mark.parametrize("hidden", [False, True])
def test_under_faint_noise_from_key_holders_a_round_is_the_mean_of_the_clipped_updates(hidden):
    privacy = DifferentialPrivacy(1.0, 1e-6, noise_by="keyholders")
    process = federated_averaging(shift, {"a": 0.0, "b": 0.0}, privacy=privacy, hide_model=hidden)
    rows = [(30.0, 40.0, 1000), (0.3, 0.1, 1), (0.0, 0.0, 1)]
    with encrypted(keyholders=2, hide_sums=hidden):
        state = run(process, [dict(zip(("a", "b", "count"), r, strict=True)) for r in rows], 2)
    assert list(process.client_weights(state, 0).values()) == pytest.approx([0.6, 0.6], abs=1e-4)
    assert "noise of scale 1e-06" in " ".join(str(process.explain()).split())


@pytest.mark.parametrize("context", [fc.local_context, lambda: encrypted(noise=0.1)])
def test_a_context_that_would_not_add_the_noise_is_refused_and_costs_nothing(context):
    process = federated_averaging(unchanged, {"w": np.zeros(1)}, privacy=BY_KEYHOLDERS)
    state = process.initialize()
    with context(), pytest.raises(fc.PrivacyError, match="noise"):
        process.next(state, [0] * 3)
    with encrypted():
        with pytest.raises(fc.CohortError):
            process.next(state, [0] * 2)
        assert process.next(state, [0] * 3)[1]["noisy_rounds"] == 1


def test_a_round_that_fails_once_the_key_holders_have_answered_is_charged():
    class Broken(fc.learning.Optimizer):
        def step(self, update, slots, round, weight):
            return update / (round - 1), {}

    privacy = DifferentialPrivacy.for_budget(
        epsilon=2, rounds=1, clip_norm=1, noise_by="keyholders"
    )
    process = federated_averaging(unchanged, {"w": 0.0}, privacy=privacy, optimizer=Broken())
    state = process.initialize()
    with encrypted():
        with pytest.raises(fc.BoundsError, match="NaN or infinite"):
            process.next(state, [0] * 3)
        with pytest.raises(fc.PrivacyError, match="2 noisy rounds"):
            process.next(state, [0] * 3)


def test_by_default_the_key_holders_add_the_noise_wherever_the_context_encrypts():
    privacy = DifferentialPrivacy.for_budget(epsilon=8, rounds=2, clip_norm=1.0)
    process = federated_averaging(unchanged, {"w": np.zeros(3000)}, privacy=privacy)
    with encrypted(keyholders=2) as context:
        state, metrics = process.next(process.initialize(), [0] * 3)
        explained = " ".join(str(process.explain()).split())
    assert metrics["num_examples"] is None
    assert abs(state.weights["w"].std() * 3 / privacy.noise_multiplier - 2**0.5) < 0.12
    assert "with every key holder's noise in it" in explained
    assert f"an epsilon of {privacy.epsilon(1):.3g}" in explained and "past 8 is" in explained
    actions = (action for _, _, action in process.plans(context)["round"].actions())
    noises = {action.target.noise for action in actions if "unmask" in action.command.name}
    assert noises == {(privacy.noise_multiplier,)}
    assert process.next(state, [0] * 3)[1]["num_examples"] == 3
    assert "before it adds the noise" in " ".join(str(process.explain()).split())
