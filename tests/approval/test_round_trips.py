"""An approved Table 1 and logistic model wait for the network only so often."""

import pytest

from tests.approval.support import Hospitals, study_with
from tests.deployment.timing import RoundTrips

TABLE_AND_MODEL = study_with(
    baseline={"kind": "stats", "by": "treat", "columns": ["age", "sex", "bmi", "inherit"]},
    model={"kind": "regress", "model": "logistic", "formula": "infected ~ treat + age + inherit"},
)


@pytest.mark.slow
def test_at_most_50_round_trips(tmp_path, monkeypatch):
    trips = RoundTrips(monkeypatch)
    with Hospitals(tmp_path) as hospitals:
        hospitals.grant(TABLE_AND_MODEL)
        hospitals.start_parties()
        for sums in ("bfv", "masks"):
            ran = hospitals.run(TABLE_AND_MODEL, sums)
            assert ran.figures == hospitals.local_figures(TABLE_AND_MODEL)
            assert 3 * ran.calls < trips.take() <= 50
