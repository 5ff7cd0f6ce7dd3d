"""The sites' histories, with each site's own run in this process and its shares added plainly."""

import contextlib
import json
import shutil
import sqlite3

import pandas as pd
import pytest

import fedcomp as fc
from fedcomp.analytics.engine.planning import plan_study
from fedcomp.analytics.engine.run import SiteRun
from fedcomp.approval.remembering import open_history
from fedcomp.core.structural import digest_of
from fedcomp.tables import open_source
from tests.approval import crafted
from tests.approval.crafted import INNOCENT, SITES, model, stats, study
from tests.deployment.harness import ROOT

FIXTURES = ROOT / "tests" / "approval" / "fixtures"
MEANS = study(stats("age", "sbp", by="arm"), include=["height > 152"])
NO_ID = {key: value for key, value in MEANS.items() if key != "id"}
YOUNGER = study(stats("sbp", where="age <= 95"), include=["height > 152"])
OTHER_MEANS = study(model("sbp ~ age"), include=["height > 152"], title="Another")


class Sites:
    def __init__(self, folder):
        self.folder, self.frames, self.sums = folder, crafted.patients(), 0
        for frame in self.frames.values():
            frame.loc[[0, 1, len(frame) - 1], "height"] = 170

    def source(self, site):
        self.frames[site].to_csv(path := self.folder / f"{site}.csv", index=False)
        return open_source(path, site=site)

    def begin(self, document, overriding=(), min_rows=1):
        plan, runs = plan_study(document), []
        sources = {site: self.source(site) for site in plan.sites}
        all_data = digest_of((min_rows, *(each.fingerprint() for each in sources.values()))).hex()
        for site, source in sources.items():
            (kit := self.folder / site).mkdir(exist_ok=True)
            history = open_history(
                kit,
                plan,
                source,
                min_rows=min_rows,
                all_data=all_data,
                overrides=site in overriding,
            )
            runs.append(SiteRun(plan, source, min_rows=min_rows, history=history))
        return runs

    def finish(self, runs, total=None):
        self.sums = 0
        while not isinstance((shares := [run.step(total) for run in runs])[0], bytes):
            assert len({(share.digest, len(share.words)) for share in shares}) == 1
            total, self.sums = sum(share.words for share in shares), self.sums + 1
        assert len(set(shares)) == 1
        return json.loads(shares[0])

    def run(self, document, **options):
        return self.finish(self.begin(document, **options))

    def withheld(self, document, **options):
        """The reasons, as one text."""
        analyses = self.run(document, **options)["analyses"].values()
        return " ".join(each["withheld"] for each in analyses if "withheld" in each)

    def add(self, site, patients, **values):
        new = crafted.patients(seed=7)[site][1 : patients + 1].assign(**{"height": 170, **values})
        self.frames[site] = pd.concat([self.frames[site], new], ignore_index=True)

    def change(self, site, column, value):
        self.frames[site].loc[1, column] = value


@pytest.fixture
def sites(tmp_path):
    return Sites(tmp_path)


def test_a_rerun_and_an_honest_second_study_pass_for_one_more_sum(sites):
    first, sums = sites.run(INNOCENT), sites.sums
    assert not any("withheld" in each for each in first["analyses"].values())
    assert sites.run(INNOCENT) == first
    assert sites.sums <= sums + 1
    second = study(
        model("sbp ~ age + sex + weight + crp"),
        stats("sbp", "days", where="age >= 65", by="sex"),
        include=["age >= 18"],
    )
    assert not sites.withheld(second)
    assert sites.run(INNOCENT) == first


def test_an_empty_history_takes_no_sum(sites):
    plan = plan_study(MEANS)
    without = sites.finish([SiteRun(plan, sites.source(site), min_rows=1) for site in SITES])
    sums = sites.sums
    assert (sites.run(MEANS), sites.sums) == (without, sums)


def swap_arm(sites):
    sites.change("Graz", "arm", {"drug": "placebo", "placebo": "drug"}[sites.frames["Graz"].arm[1]])


def add_to_each(sites):
    for site in SITES:
        sites.add(site, 1)


def add_under_new_ids(sites):
    sites.add("Bern", 1)
    sites.frames["Bern"]["patient"] += 50_000


def add_in_other_units(sites):
    sites.add("Bern", 1)
    sites.frames["Bern"][["age", "sbp"]] *= 2


def add_under_other_headers(sites):
    sites.add("Bern", 1)
    sites.frames["Bern"] = sites.frames["Bern"].rename(columns=str.upper).iloc[::-1, ::-1]


CHANGES = {
    "added": lambda sites: sites.add("Bern", 1),
    "removed": lambda sites: sites.frames["Lyon"].drop(1, inplace=True),
    "corrected": lambda sites: sites.change("Graz", "sbp", 201),
    "blanked": lambda sites: sites.change("Graz", "sbp", None),
    "regrouped": swap_arm,
    "no longer eligible": lambda sites: sites.change("Graz", "height", 140),
    "one at each site": add_to_each,
    "new ids": add_under_new_ids,
    "other units": add_in_other_units,
    "other headers": add_under_other_headers,
}


@pytest.mark.parametrize("before", [MEANS, NO_ID], ids=["id", "no id"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_few_patients_publishes_nothing(sites, change, before):
    assert not sites.withheld(before)
    CHANGES[change](sites)
    again = sites.run({**MEANS, "study": {**MEANS["study"], "title": "New", "data": "other"}})
    assert f"The study {plan_study(before).digest[:12]} has" in again["analyses"]["a"]["withheld"]
    assert {step["rows"] for step in again["flow"]} == {None}


@pytest.mark.parametrize("document", [MEANS, NO_ID], ids=["id", "no id"])
def test_differences_are_summed_over_the_sites(sites, document):
    sites.run(document)
    sites.add("Bern", 2)
    sites.add("Graz", 2)
    assert sites.withheld(document)
    sites.add("Lyon", 1)
    assert not sites.withheld(document)


def test_what_is_withheld_does_not_show_a_new_patients_subgroup(sites):
    by_sex = study(*(stats("sbp", where=f"sex == {sex}") for sex in "FM"), include=["height > 152"])
    sites.run(by_sex)
    before, outcomes = sites.frames["Bern"], []
    for values in ({"sex": "F"}, {"sex": "M"}, {"height": 140}):
        sites.frames["Bern"] = before
        sites.add("Bern", 1, **values)
        outcomes.append(sites.run(by_sex))
    assert outcomes[0] == outcomes[1] == outcomes[2]
    assert "added or removed" in sites.withheld(study(stats("days", where="sex == F")))


def test_a_corrected_criterion_does_not_show_in_the_flow_chart(sites):
    document = study(stats("sbp"), include=["height > 152", "weight > 65"])
    sites.frames["Bern"].loc[1, ["height", "weight"]] = 140, 50
    assert sites.run(document)["flow"][0]["rows"] == 360
    sites.change("Bern", "height", 170)
    assert {step["rows"] for step in sites.run(document)["flow"]} == {None}


def test_after_many_are_added_only_a_subgroup_that_gained_a_few_is_withheld(sites):
    by_sex = study(*(stats("sbp", where=f"sex == {sex}") for sex in "FM"))
    sites.run(by_sex)
    sites.add("Bern", 20, sex="F")
    sites.add("Graz", 2, sex="M")
    assert ["withheld" in each for each in sites.run(by_sex)["analyses"].values()] == [False, True]


@pytest.mark.parametrize("document", [MEANS, NO_ID], ids=["id", "no id"])
def test_a_new_export_with_the_same_values_passes(sites, document):
    first = sites.run(document)
    sites.frames["Bern"] = sites.frames["Bern"].assign(note="x", sbp=lambda f: f.sbp.astype(float))
    sites.change("Graz", "days", 3)
    assert sites.run(document) == first


def test_longer_follow_up_passes(sites):
    document = study(crafted.curve("days"), stats("age"))
    sites.run(document)
    sites.frames["Bern"] = sites.frames["Bern"].assign(days=lambda f: f.days + 30)[::-1]
    assert not sites.withheld(document)


def by_position():
    names = [f"c{index}" for index in range(11)]
    document = study(stats("c6", where="c3 <= 95"), include=["c4 > 152"], id="c0")
    return {**document, "names": names, "rows": [2], "columns": {}}


@pytest.mark.parametrize(
    "document",
    [
        YOUNGER,
        {**YOUNGER, "analyses": {"a": {**YOUNGER["analyses"]["a"], "primary": True}}},
        {key: value for key, value in YOUNGER.items() if key != "id"},
        {**YOUNGER, "id": "days"},
        study(
            stats("bp", where="age <= 95"),
            include=["height > 152"],
            columns={"bp": {"from": "sbp", "scale": 0.1}},
        ),
        study(stats("age"), include=["height > 152"], columns={"age": {"missing": [96]}}),
        by_position(),
    ],
    ids=["where", "primary", "no id", "other id", "renamed", "missing code", "by position"],
)
def test_a_second_study_that_leaves_out_one_patient(sites, document):
    sites.run(MEANS)
    assert "same patients but for fewer than 5" in sites.withheld(document)


def test_one_patients_many_rows_are_one_patient_under_any_id(sites):
    frame = sites.frames["Lyon"]
    sites.frames["Lyon"] = pd.concat([frame, *[frame[-1:]] * 9], ignore_index=True)
    for frame in sites.frames.values():
        frame["visit"] = range(len(frame))
    assert not sites.withheld(study(model("sbp ~ height")))
    assert sites.withheld(study(model("sbp ~ height", where="age <= 95"), id="visit"))


def test_a_few_missing_values_get_advice_that_works(sites):
    sites.run(study(model("sbp ~ age + crp")))
    assert 'where = "not missing(COLUMN)"' in sites.withheld(study(model("sbp ~ age + sex")))
    assert not sites.withheld(study(model("sbp ~ age + sex", where="not missing(crp)")))


def test_only_the_analysis_that_conflicts_is_withheld_or_recorded(sites):
    sites.run(MEANS)
    both = study(stats("sbp", "weight", where="age <= 95"), stats("days"), include=["height > 152"])
    assert ["withheld" in each for each in sites.run(both)["analyses"].values()] == [True, False]
    assert not sites.withheld(study(stats("weight"), include=["height > 152"]))
    assert sites.withheld(study(stats("days", where="age <= 95"), include=["height > 152"]))


def test_only_all_the_officers_together_override(sites):
    first = sites.run(MEANS)
    assert sites.withheld(YOUNGER, overriding=SITES[:2])
    overridden = sites.run(YOUNGER, overriding=SITES)
    assert not any("withheld" in each for each in overridden["analyses"].values())
    assert "overrode the history" in str(overridden["notices"])
    assert "overrode" not in str(first)
    assert not sites.withheld(YOUNGER)
    assert sites.run(MEANS) == first


def test_a_study_with_the_rules_off_is_recorded_too(sites):
    sites.run({**MEANS, "study": {**MEANS["study"], "min_cell": 1}})
    assert sites.withheld(YOUNGER)


def crash_at_the_check(sites, document):
    """Bern and Graz record the study, and Lyon stops first."""
    runs, total = sites.begin(document), None
    index = sites.folder / "Bern" / "history" / "index.json"
    before = index.read_text()
    while True:
        shares = [run.step(total) for run in runs[:2]]
        if index.read_text() != before:
            return
        total = sum(share.words for share in [*shares, runs[2].step(total)])


def test_a_site_that_crashed_before_recording_blocks_nothing(sites):
    crash_at_the_check(sites, MEANS)
    assert not sites.withheld(OTHER_MEANS)
    assert not sites.withheld(MEANS)


def test_a_crashed_run_is_no_licence_for_later(sites):
    crash_at_the_check(sites, MEANS)
    assert not sites.withheld(YOUNGER)
    assert sites.withheld(MEANS)


@pytest.mark.parametrize("lost", ["history", "history/*.npz"])
def test_a_site_that_lost_its_history_cannot_vouch_until_the_study_runs_again(sites, lost):
    first = sites.run(MEANS)
    for path in (sites.folder / "Lyon").glob(lost):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert "a site cannot tell" in sites.withheld(YOUNGER)
    assert not sites.withheld(study(stats("sbp", where="age < 60"), stats("days")))
    assert sites.run(MEANS) == first
    assert not sites.withheld(OTHER_MEANS)
    assert "same patients but for" in sites.withheld(YOUNGER)


def test_a_damaged_index_stops_the_run(sites):
    sites.run(MEANS)
    (index := sites.folder / "Lyon" / "history" / "index.json").write_text("{")
    with pytest.raises(fc.FormatError, match="is damaged"):
        sites.run(MEANS)
    assert index.read_text() == "{"


def test_two_studies_at_once_cannot_pass_each_other_by(sites):
    first, second = sites.begin(MEANS), sites.begin(YOUNGER)
    sites.finish(first)
    with pytest.raises(fc.ExecutionError, match="at the same moment"):
        sites.finish(second)


def test_a_database_that_gives_its_rows_in_another_order(sites):
    def source(site):
        with contextlib.closing(sqlite3.connect(path := sites.folder / f"{site}.db")) as database:
            sites.frames[site].to_sql("patients", database, index=False, if_exists="replace")
        return open_source(f"{path}#patients", site=site)

    sites.source = source
    sites.run(MEANS)
    sites.frames["Lyon"] = sites.frames["Lyon"][::-1]
    assert "same patients but for" in sites.withheld(YOUNGER)


def test_the_files_are_private_and_differ_with_the_salt(sites):
    sites.frames["Graz"] = sites.frames["Bern"]
    sites.run(MEANS)
    bern, graz = (sorted((sites.folder / site).glob("history/*.*")) for site in SITES[:2])
    assert {path.stat().st_mode & 0o777 for path in bern} == {0o600}
    assert all(a.read_bytes() != b.read_bytes() for a, b in zip(bern, graz, strict=True))


def test_version_1_of_the_history(sites):
    """It has MEANS, run on the first 20 patients of each site."""
    shutil.copytree(FIXTURES / "history_v1", sites.folder, dirs_exist_ok=True)
    sites.frames = {site: pd.read_csv(sites.folder / f"{site}.csv") for site in SITES}
    sites.change("Graz", "days", 3)
    assert not sites.withheld(OTHER_MEANS)
    sites.change("Graz", "arm", "placebo" if sites.frames["Graz"].arm[1] == "drug" else "drug")
    assert "the values of fewer than 5 patients have changed" in sites.withheld(MEANS)


@pytest.mark.parametrize("has_changed", [False, True])
def test_the_history_starts_with_the_studies_that_the_release_ran(sites, has_changed):
    """That release left out site D's 3 rows."""
    shutil.copytree(FIXTURES / "released", sites.folder, dirs_exist_ok=True)
    sites.source = lambda site: open_source(sites.folder / site / "patients.csv", site=site)
    document = sites.folder / "study.toml"
    if has_changed:
        with (sites.folder / "A" / "patients.csv").open("a") as file:
            file.write("77\n")
    assert "The study fbe71af0c7a8 has used age" in sites.withheld(document)
    assert bool(sites.withheld(document, min_rows=5)) == has_changed
