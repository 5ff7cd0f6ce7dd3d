"""Training over gRPC, with a process for each site and for the key holder."""

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.learning import (
    SGD,
    DifferentialPrivacy,
    NPModelLocator,
    cross_site_evaluate,
    fit,
    load_checkpoint,
    load_site_weights,
    save_model,
    scaffold,
)
from fedcomp.plans.roles import Role
from tests.deployment.harness import Deployment
from tests.learning.support import (
    DATA_TYPE,
    assert_same,
    client_data,
    evaluate,
    initial,
    linear,
    run,
    train_corrected,
)
from tests.processes import output_of

pytestmark = pytest.mark.slow

CLIENTS = dict(zip("ABC", client_data(), strict=False))
ROWS = fc.SiteData("rows")
FUNCTIONS = [
    "examples.learning.keras_model:cnn",
    "examples.learning.keras_model:cnn.evaluate",
    "fedcomp.learning.site_store:load",
    "fedcomp.learning.site_store:save",
    "tests.learning.support:evaluate",
    "tests.learning.support:train",
    "tests.learning.support:train_corrected",
]


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learning")
    pytest.importorskip("sklearn")
    output_of("-m", "examples.learning.digits", folder)
    with Deployment(folder, list(CLIENTS)) as deployment:
        deployment.set_policy(*CLIENTS, python_functions=FUNCTIONS, min_clients=2)
        deployment.set_policy("keyholder", min_clients=2)
        deployment.start("keyholder")
        for site, data in CLIENTS.items():
            np.savez(folder / f"{site}-rows.npz", **data)
            files = {"rows": folder / f"{site}-rows.npz", "digits": folder / f"{site}.npz"}
            deployment.start(site, files, env={"FEDCOMP_SITE_STATE": str(folder / site)})
        deployment.wait_ready("keyholder", *CLIENTS)
        yield deployment


def context(deployment, **policy):
    return deployment.context(fc.fhe_pipeline(fc.Encryption(min_clients=2, **policy)))


def simulated(process, rounds, clients=CLIENTS, state=None):
    with fc.local_context():
        return run(process, clients, rounds, state)


def fingerprint(remote, computation):
    return remote.plan(computation).views[Role.CLIENT].digest.hex()


def test_a_keras_model_trains_and_is_scored_as_an_aggregate(deployment, tmp_path):
    pytest.importorskip("keras")
    from examples.learning import digits, train_keras

    with fc.record() as transcript:
        report = train_keras.main([str(tmp_path), "--kit", str(deployment.kit("server"))])
    assert all(message.encrypted for message in transcript if message.sender in CLIENTS)
    assert not report.per_site and not report.failures
    assert report.scores["server"]["all sites"]["accuracy"] > 0.85
    weights = NPModelLocator(tmp_path / "models", "server.npz").locate_model("server").weights
    assert train_keras.cnn.evaluate(weights, digits.load()[1])[0]["accuracy"] > 0.85


def test_sampling_with_local_layers_equals_the_simulation(deployment):
    process = linear(local="bias", clients_per_round=2, data_type=DATA_TYPE)
    expected = simulated(process, 4)
    with context(deployment):
        state, _ = fit(process, ROWS, 4, progress=False)
        with pytest.raises(ValueError, match="comes from a simulation"):
            process.next(expected, ROWS)
    assert_same(state.weights, expected.weights)
    for site in CLIENTS:
        own = load_site_weights(deployment.folder / site, state.run)
        assert_same(own, {"bias": process.client_weights(expected, site)["bias"]})


def test_noise_is_added_at_the_server(deployment):
    options = {"frozen": "norm*", "data_type": DATA_TYPE}
    with context(deployment):
        noisy = run(
            linear(privacy=DifferentialPrivacy(1, 1, noise_by="server"), **options), ROWS, 1
        )
    assert noisy.metrics["epsilon"] > 0
    faint = simulated(linear(privacy=DifferentialPrivacy(1, 1e-9), **options), 1)
    assert 1e-4 < np.abs(noisy.weights["kernel"] - faint.weights["kernel"]).max() < 3


def test_a_hidden_model_outlives_the_server_a_site_and_a_missed_round(deployment, tmp_path):
    options = {"optimizer": SGD(0.7, momentum=0.9), "local": "bias", "data_type": DATA_TYPE}
    hidden, visible = linear(**options, hide_model=True), linear(**options)
    earlier = len(deployment.audit("A", "accepted"))
    opened = len(deployment.audit("keyholder", "opened"))
    with context(deployment, hide_sums=True):
        state, _ = fit(hidden, ROWS, 1, directory=tmp_path, progress=False)
        assert len(deployment.audit("keyholder", "opened")) - opened == 5
        hidden.next(state, ROWS)  # The sites save this round, and the server dies before it does.
    deployment.kill("C")
    with context(deployment, hide_sums=True):
        fit(hidden, fc.SiteData("rows", sites=["A", "B"]), 2, directory=tmp_path, progress=False)
    deployment.restart("C")
    opened = len(deployment.audit("keyholder", "opened"))
    with context(deployment, hide_sums=True) as remote:
        state, _ = fit(hidden, ROWS, 3, directory=tmp_path, progress=False)
        assert len(deployment.audit("keyholder", "opened")) - opened == 6
        plans = {entry["plan"] for entry in deployment.audit("A", "accepted")[earlier:]}
        scores = hidden.evaluate(state, evaluate, ROWS, metrics=["loss"])
    listed = hidden.computations(deployed=True)
    assert len(plans) == len(listed) - 1 == 4
    assert plans == {fingerprint(remote, listed[name]) for name in listed.keys() - {"second_try"}}
    with context(deployment), pytest.raises(fc.PrivacyError, match="hide_sums"):
        hidden.next(state, ROWS)

    without_c = {site: CLIENTS[site] for site in "AB"}
    expected = simulated(
        visible, 1, CLIENTS, simulated(visible, 1, without_c, simulated(visible, 1))
    )
    for site in CLIENTS:
        own = load_site_weights(deployment.folder / site, state.run)
        assert_same(own, visible.client_weights(expected, site))
    assert scores == visible.evaluate(expected, evaluate, CLIENTS, metrics=["loss"])
    saved = load_checkpoint(tmp_path / "checkpoints/round-000003.npz")
    assert not saved.variables and not saved.sites and not (tmp_path / "models").exists()


def test_scaffold_with_a_config_equals_the_simulation(deployment):
    process = scaffold(train_corrected, initial(), data_type=DATA_TYPE, clients_per_round=2)
    options = {"config": lambda round: {"rate": 0.1 / round}, "progress": False}
    with context(deployment, sums="masks"):
        state, _ = fit(process, ROWS, 3, **options)
    assert_same(state.variables, fit(process, CLIENTS, 3, **options)[0].variables)


def test_a_server_that_asks_for_less_noise_than_the_sites_approved_gets_nothing(deployment):
    def private(multiplier, noise_by="keyholders"):
        privacy = DifferentialPrivacy(1, multiplier, noise_by=noise_by)
        return linear(privacy=privacy, frozen="norm*", data_type=DATA_TYPE)

    with context(deployment, sums="masks") as remote:
        plans = private(100).plans(remote).values()
        approved = [plan.views[Role.CLIENT].digest.hex() for plan in plans]
        deployment.set_policy(*CLIENTS, approved_plans=approved)
        deployment.restart(*CLIENTS)
        try:
            opened = len(deployment.audit("keyholder", "opened"))
            for weaker in (private(99), private(100, "server")):
                with pytest.raises(fc.CohortError, match="declined"):
                    run(weaker, ROWS, 1)
            assert len(deployment.audit("keyholder", "opened")) == opened
            # With no noise, no mean of clipped updates could be this long.
            assert np.linalg.norm(np.hstack([*run(private(100), ROWS, 1).weights.values()][:2])) > 1
            assert len(deployment.audit("keyholder", "opened")) == opened + 1
        finally:
            deployment.set_policy(*CLIENTS, approved_plans=None)
            deployment.restart(*CLIENTS)


def test_per_site_scores_come_only_from_sites_that_allow_them(deployment, tmp_path):
    save_model(tmp_path / "server.npy", initial())

    def score():
        with deployment.context(fc.fhe_pipeline(fc.Encryption(min_clients=1))):
            return cross_site_evaluate(
                NPModelLocator(tmp_path), evaluate, ROWS, metrics=["loss"], data_type=DATA_TYPE
            )

    refused = score()
    assert not refused.scores and "lower than its own" in refused.failures["server"]["all sites"]
    deployment.set_policy("A", "C", "keyholder", min_clients=1)
    deployment.restart("A", "C", "keyholder")
    report = score()
    assert list(report.failures["server"]) == ["B"], report
    assert list(report.scores["server"]) == ["A", "C"]
    expected = evaluate(initial(), CLIENTS["C"])[0]["loss"]
    assert report.scores["server"]["C"]["loss"] == pytest.approx(expected)
