"""Adding a method or a family, and what the driver holds them to."""

import json
import sys

import attrs
import numpy as np
import pytest
import statsmodels.api as sm
from statsmodels.stats.contingency_tables import StratifiedTable

import fedcomp as fc
from examples.study.mantel_haenszel import MantelHaenszel
from fedcomp.analytics import Count, Counts, Declaration, Method, Query, about, ask
from fedcomp.analytics.models import families
from fedcomp.analytics.queries.rows import INCLUDED
from fedcomp.analytics.report import Document
from fedcomp.expressions.nodes import Name
from tests.analytics.support import deal, patients
from tests.analytics.trials import by_centre, quick, trial
from tests.approval.support import SITES, Hospitals

FRAME = patients()
OUTSIDE = "examples.study.mantel_haenszel:MantelHaenszel"
PRETERM = {"outcome": "preterm == 1", "exposure": "Group == T", "strata": "Clinic"}


def clinics():
    return by_centre(trial("opt")[["site", "Clinic", "Group", "preterm"]], "site")


def test_a_method_from_outside_equals_the_pooled_odds_ratio():
    result = quick(clinics()).analyse(MantelHaenszel(**PRETERM))
    rows = trial("opt").dropna(subset="preterm")
    tables = [
        own.groupby(["Group", "preterm"]).size().unstack() for _, own in rows.groupby("Clinic")
    ]
    wanted = StratifiedTable([table.to_numpy() for table in tables])
    assert result["odds_ratio"] == pytest.approx(0.931925, abs=5e-7)
    assert (result["low"], result["high"]) == pytest.approx(wanted.oddsratio_pooled_confint())
    assert "Mantel-Haenszel odds ratio" in result.to_text()


def test_the_rules_hold_for_a_method_from_outside():
    rows = FRAME.assign(rare=1 * (FRAME.index < 7))
    result = quick(deal(rows)).analyse(
        MantelHaenszel(outcome="died == 1", exposure="rare == 1", strata="sex")
    )
    assert result["odds_ratio"] is result["low"] is None


@pytest.mark.slow
def test_a_method_from_outside_runs_in_an_approved_study_at_the_sites_that_list_it(tmp_path):
    columns = {"Group": {"levels": ["C", "T"]}, "Clinic": {"levels": ["KY", "MN", "MS", "NY"]}}
    study = {
        "study": {"data": "cgd", "sites": [*SITES], "methods": [OUTSIDE]},
        "columns": columns,
        "analyses": {"preterm": {"kind": "mantel_haenszel", **PRETERM}},
    }
    with Hospitals(tmp_path) as hospitals:
        for path, rows in zip(hospitals.files.values(), clinics().values(), strict=True):
            rows.to_csv(path, index=False)
        file, server = hospitals.file_of(study), hospitals.kit("server")
        assert "not in this site's `methods`" in hospitals.approve(file, "US", code=1)
        hospitals.set_policy(*SITES, methods=[OUTSIDE])
        review = ["review", hospitals.kit("US"), file, "--data", f"cgd={hospitals.files['US']}"]
        assert "Haenszel's" in hospitals.command(*review)
        hospitals.approve(file, options=["--acknowledge"])
        hospitals.start_parties()
        run = ["run", file, "--kit", server, "--out", tmp_path / "out"]
        assert "0.93" in hospitals.command(*run)
        results = tmp_path / "out" / "results.json"
        found = json.loads(results.read_text())["analyses"]["preterm"]
        assert found["odds_ratio"] == pytest.approx(0.931925, abs=5e-7)
        hospitals.command("report", results, "--schema", file, "--out", tmp_path / "again")
        assert "Mantel-Haenszel" in (tmp_path / "again" / "report.html").read_text()
        roster = ["--roster", server / "roster.json", "--method", OUTSIDE]
        hospitals.command("verify", results, *roster)
        hospitals.set_policy("US", methods=[])
        hospitals.restart("US")
        assert "US" in hospitals.command(*run, code=1)
        assert "not in this site's `methods`" in hospitals.last_refusal("US")


PROBIT = """
import numpy as np
from scipy import special

from fedcomp.analytics.models.likelihood import Family, of_one_predictor


class Probit(Family):
    name = "probit"
    needs_binary = True

    def contributions(self, rows, at):
        sign = 2 * rows.outcome - 1
        margin = sign * self.predictor(rows, at)
        log_chance = special.log_ndtr(margin)
        mills = np.exp(-(margin**2) / 2 - log_chance) / np.sqrt(2 * np.pi)
        return of_one_predictor(rows, sign * mills, mills * (margin + mills), -log_chance)
"""


def test_a_family_is_one_file(tmp_path, monkeypatch):
    (tmp_path / "probit.py").write_text(PROBIT)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    result = quick(deal(FRAME)).regress("died ~ age + dose", model="probit", se="HC0")
    del sys.modules[f"{families.__name__}.probit"]
    wanted = sm.Probit.from_formula("died ~ age + dose", FRAME).fit(disp=0, cov_type="HC0")
    for key, values in (("coef", wanted.params), ("se", wanted.bse)):
        np.testing.assert_allclose([t[key] for t in result["terms"].values()], values, rtol=1e-6)
    assert "Probit regression" in result.to_text()


@attrs.frozen(eq=False)
class Total(Query[float]):
    reveals = "a column's total"

    column: str

    def at_site(self, rows):
        return [np.nansum(rows.values(Name(self.column)))]

    def decode(self, totals):
        return float(totals[0])


@attrs.frozen
class Figure:
    value: float | None


@attrs.frozen(kw_only=True)
class Straying(Method[Figure]):
    """Declares the total of `age`, and does what its title says."""

    kind = "straying"
    result_type = Figure

    def declare(self, scope):
        return Declaration(words="adds up", queries=[Total], needs=[scope.variable("age")])

    def run(self, bound):
        if self.title == "query":
            yield from ask(Counts(bound.patients))
        among = INCLUDED if self.title == "patients" else bound.patients
        total = yield from ask(Total(among, "dose" if self.title == "column" else "age"))
        size = Count(2, 2, among, [Name("age")]) if self.title == "thin" else bound.size
        return Figure(total if self.title == "unmarked" else about(total, size))

    @staticmethod
    def document(result, context):
        return Document([])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("query", "did not declare the query Counts"),
        ("column", "did not declare dose"),
        ("patients", "other patients than it declared"),
        ("unmarked", "does not say which patients it is about"),
    ],
)
def test_what_was_not_declared_is_refused(fault, message):
    with pytest.raises(fc.PrivacyError, match=message):
        quick(deal(FRAME)).analyse(Straying(title=fault))


def test_what_was_declared_is_given_unless_it_is_about_a_few_patients():
    study = quick(deal(FRAME))
    assert study.analyse(Straying())["value"] == FRAME.age.sum()
    assert study.analyse(Straying(title="thin"))["value"] is None
