import json

import pytest

import fedcomp as fc
from fedcomp.learning import ExamplePrivacy, load_site_budget, set_site_budget
from fedcomp.learning.site_budget import Request, charge
from tests.learning.support import linear

VERSION_1 = {
    "format": "fedcomp site budget",
    "version": 1,
    "epsilon": 8,
    "delta": 1e-5,
    "spendings": [{"run": "a", "noise_multiplier": 4.0, "sampling_rate": 0.01, "steps": 10_000}],
}


def one_round(folder, run, round, rounds=2, epsilon=2.0):
    return charge(folder, Request(run, round, rounds, epsilon, 1e-5, 1.0), 1.0, 5)


def test_a_version_1_budget_opens_and_has_opacus_epsilon(tmp_path):
    (tmp_path / "budget.json").write_text(json.dumps(VERSION_1))
    # From the RDPAccountant of Opacus 1.6.
    assert load_site_budget(tmp_path).spent == pytest.approx(1.0355, abs=1e-3)


def test_a_run_spends_its_budget_and_only_the_operator_grants_more(tmp_path):
    assert one_round(tmp_path, "a", 1) == one_round(tmp_path, "a", 2)
    assert 1.99 < load_site_budget(tmp_path).spent <= 2
    with pytest.raises(fc.PrivacyError, match="Too little is left"):
        one_round(tmp_path, "a", 3, rounds=3)
    for epsilon in (0.5, 2.0, 100.0):
        with pytest.raises(fc.PrivacyError, match="past its budget of 2 "):
            one_round(tmp_path, "b", 1, epsilon=epsilon)
    set_site_budget(tmp_path, 3, 1e-5)
    one_round(tmp_path, "b", 1)
    assert 2.4 < load_site_budget(tmp_path).spent < 2.6


def test_a_round_that_is_run_again_is_charged_and_the_rest_get_more_noise(tmp_path):
    noises = [one_round(tmp_path, "a", round, rounds=3) for round in (1, 1, 2, 3)]
    assert noises[1:] == pytest.approx([noises[0] * 1.5**0.5] * 3, rel=0.01)
    assert 1.99 < load_site_budget(tmp_path).spent <= 2


@pytest.mark.parametrize(
    "change",
    [
        {"spendings": None},
        {"epsilon": "8"},
        {"spendings": [{**VERSION_1["spendings"][0], "steps": -5}]},
    ],
)
def test_a_damaged_budget_stops_training_and_is_not_replaced(tmp_path, change):
    (tmp_path / "budget.json").write_text(text := json.dumps(VERSION_1 | change))
    with pytest.raises(fc.FormatError, match="budget.json is damaged"):
        one_round(tmp_path, "a", 1)
    assert (tmp_path / "budget.json").read_text() == text


def test_unusable_terms_are_refused():
    for terms in [(0, 1e-5, 1), (1, 1, 1), (1, 1e-5, float("nan"))]:
        with pytest.raises(fc.InvalidValueError):
            ExamplePrivacy(*terms)
    with pytest.raises(fc.TypeMismatchError, match="torch_trainer"):
        linear(privacy=ExamplePrivacy(1, 1e-5, 1))
