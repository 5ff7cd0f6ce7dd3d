import json

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.learning import (
    Model,
    ModelKind,
    ModelLocator,
    NPModelLocator,
    cross_site_evaluate,
    save_model,
)
from tests.learning.support import (
    DATA_TYPE,
    Outage,
    as_sites,
    client_data,
    encrypted,
    evaluate,
    initial,
)

MODELS = {"zero": initial(), "good": {**initial(), "kernel": np.float32([1, -2, 0.5])}}


@pytest.fixture
def locator(tmp_path):
    for name, weights in MODELS.items():
        save_model(tmp_path / f"{name}.npz", weights)
    return NPModelLocator(tmp_path, {name: f"{name}.npz" for name in MODELS})


def score(locator, clients, function=evaluate, **options):
    return cross_site_evaluate(locator, function, clients, metrics=["loss"], **options)


def expected(model, *clients):
    pooled = {key: np.concatenate([own[key] for own in clients]) for key in ("x", "y")}
    metrics, count = evaluate(MODELS[model], pooled)
    return {"loss": pytest.approx(metrics["loss"], abs=1e-5), "num_examples": count}


@pytest.mark.parametrize("registered", [False, True])
def test_one_site_that_raises_leaves_four_scores_and_two_failures(locator, tmp_path, registered):
    def careless(weights, data):
        scores = evaluate(weights, data)
        weights["kernel"] += 100
        return scores

    a, b, c = clients = client_data((5, 6, 7))
    b["y"][0] = np.nan
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with encrypted(as_sites(clients) if registered else None, min_clients=1):
        data = fc.SiteData("rows") if registered else {"A": a, "B": b, "C": c}
        report = score(locator, data, careless, data_type=DATA_TYPE)
    assert report.per_site
    assert report.scores == {m: {"A": expected(m, a), "C": expected(m, c)} for m in MODELS}
    assert report.failures == {m: {"B": "RuntimeError: a label is missing (at B)"} for m in MODELS}
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert str(report).splitlines()[0].split() == ["loss", "A", "C"]
    assert "good failed on B: RuntimeError" in str(report)
    report.save(tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["scores"] == report.scores


def test_a_policy_against_lone_sites_gets_an_encrypted_aggregate(locator):
    clients = client_data()
    with encrypted(), fc.record() as transcript:
        report = score(locator, clients)
        assert not score(locator, clients, per_site=True).scores
    assert not report.per_site and not report.failures
    assert report.scores == {m: {"all sites": expected(m, *clients)} for m in MODELS}
    uploads = [message for message in transcript if message.sender.startswith("client")]
    assert len(uploads) == 8 and all(message.encrypted for message in uploads)


def test_an_aggregate_names_who_is_not_in_it(locator):
    clients, outage = client_data(), Outage()
    outage.down = {"D"}
    with encrypted(as_sites(clients), outage):
        report = score(locator, fc.SiteData("rows"), data_type=DATA_TYPE)
    assert report.scores["good"] == {"all sites": expected("good", *clients[:3])}
    assert list(report.failures["good"]) == ["D"]


@pytest.mark.parametrize("registered", [False, True])
def test_an_aggregate_goes_on_without_sites_that_raise_down_to_min_clients(locator, registered):
    a, b, c, d, e = clients = client_data((5, 6, 7, 8, 9))
    data = fc.SiteData("rows") if registered else dict(zip("ABCDE", clients, strict=True))
    b["y"][0] = d["y"][0] = np.nan
    with encrypted(as_sites(clients) if registered else None):
        report = score(locator, data, data_type=DATA_TYPE)
        assert report.scores["good"] == {"all sites": expected("good", a, c, e)}
        assert report.failures["good"] == {
            site: f"RuntimeError: a label is missing (at {site})" for site in "BD"
        }
        e["y"][0] = np.nan
        report = score(locator, data, data_type=DATA_TYPE)
    assert not report.scores and list(report.failures["good"]) == ["B", "D", "E", "all sites"]


def test_a_locator_of_your_own_fails_model_by_model():
    class Store(ModelLocator):
        def get_model_names(self):
            return ["none", "unknown", "good"]

        def locate_model(self, name):
            return {"none": None, "good": Model(MODELS["good"])}[name]

    clients = client_data()
    report = score(Store(), clients, per_site=False)
    assert report.scores == {"good": {"all sites": expected("good", *clients)}}
    assert "not a NoneType" in report.failures["none"]["all sites"]
    assert "KeyError" in report.failures["unknown"]["all sites"]


def test_unusable_models_fail_alone(locator, tmp_path):
    save_model(tmp_path / "diff.npz", initial(), kind=ModelKind.WEIGHT_DIFF)
    (tmp_path / "torn.npz").write_bytes(b"PK")
    files = {name: f"{name}.npz" for name in ("gone", "diff", "torn", "good")}
    report = score(NPModelLocator(tmp_path, files), client_data())
    assert list(report.scores) == ["good"] and len(report.scores["good"]) == 4
    for name, words in (("gone", "no file"), ("diff", "WEIGHT_DIFF"), ("torn", "damaged")):
        assert words in report.failures[name]["all sites"]


def test_scores_must_be_named(locator):
    with pytest.raises(ValueError, match="metrics="):
        cross_site_evaluate(locator, evaluate, client_data())
