"""The OMOP example, whose columns come from a site's other tables: locally, and approved."""

import contextlib
import copy
import io
import json
import sqlite3
import tomllib

import pandas as pd
import pytest
import sqlalchemy as sa
from statsmodels.duration.hazard_regression import PHReg

import fedcomp as fc
from examples.omop.write_tables import SITES, make_tables, write_tables
from fedcomp.analytics import Study
from fedcomp.analytics.engine.planning import plan_study
from fedcomp.approval.flags import flags_of
from fedcomp.cli.main import main
from tests.deployment.harness import ROOT, Deployment
from tests.tables.postgres import postgres

FILE = ROOT / "examples" / "omop" / "study.toml"
STUDY = tomllib.loads(FILE.read_text("utf-8"))
FLATTENED = """
WITH first AS (
  SELECT person_id, min(drug_exposure_start_date) AS start, drug_concept_id = 1560171 AS drug
  FROM drug_exposure WHERE drug_concept_id IN (1503297, 1560171) GROUP BY person_id
), infarctions AS (
  SELECT person_id, min(condition_start_date) AS day FROM condition_occurrence
  WHERE substr(condition_source_value, 1, 3) IN ('I21', 'I22') GROUP BY person_id
)
SELECT drug, strftime('%Y', start) - year_of_birth AS age, day IS NOT NULL AS event,
  julianday(coalesce(day, observation_period_end_date)) - julianday(start) AS days,
  (SELECT value_as_number FROM measurement m
   WHERE m.person_id = p.person_id AND measurement_concept_id = 3004410
     AND julianday(start) - julianday(measurement_date) BETWEEN 0 AND 365
   ORDER BY measurement_date DESC, value_as_number DESC) AS hba1c
FROM person p JOIN first USING (person_id) JOIN observation_period USING (person_id)
  LEFT JOIN infarctions USING (person_id)
WHERE (day IS NULL OR day > start) AND EXISTS (
  SELECT 1 FROM condition_occurrence c WHERE c.person_id = p.person_id
    AND condition_source_value LIKE 'E11%' AND condition_start_date <= start)
"""


def assert_is_the_pooled_fit(terms):
    frames = []
    for seed in range(len(SITES)):
        with contextlib.closing(sqlite3.connect(":memory:")) as database:
            for name, table in make_tables(seed).items():
                table.set_index("person_id").to_sql(name, database)
            frames.append(pd.read_sql(FLATTENED, database).assign(site=seed))
    rows = pd.concat(frames, ignore_index=True).dropna()
    terms_of_rows = rows[["drug", "age", "hba1c"]]
    fit = PHReg(rows.days, terms_of_rows, rows.event, strata=rows.site, ties="efron").fit()
    assert [term["coef"] for term in terms.values()] == pytest.approx(fit.params, rel=1e-6)


def command(*words, code=0):
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        assert main([*map(str, words)]) == code, printed.getvalue()
    return " ".join(printed.getvalue().split())


def test_sites_may_be_dicts_of_dataframes():
    sites = {site: make_tables(seed) for seed, site in enumerate(SITES)}
    result = Study(sites, schema=FILE, sums="masks").run()
    assert_is_the_pooled_fit(result["analyses"]["infarction"]["terms"])


def test_an_operator_checks_one_folder_against_the_study(tmp_path):
    east = write_tables(tmp_path)[0]
    options = "--schema", FILE, "--sums", "masks"
    printed = command("check", east, *options, "--write-schema", tmp_path / "draft.toml")
    assert "'hba1c' is the last value_as_number" in printed and "No findings" in printed
    assert tomllib.loads((tmp_path / "draft.toml").read_text("utf-8"))["tables"] == STUDY["tables"]
    with (east / "drug_exposure.csv").open("a") as file:
        file.write("7,1503297,2019-02-30\n")
    printed = command("check", east, *options)
    assert "drug_exposure.csv, line" in printed and "not a date" in printed


def changed(*path, to):
    study = table = copy.deepcopy(STUDY)
    for key in path[:-1]:
        table = table.setdefault(key, {})
    table[path[-1]] = to
    return study


def test_the_fingerprint_follows_what_a_linked_column_means():
    first, drugs = plan_study(STUDY).digest, ("tables", "drug_exposure", "columns")
    spaced = STUDY["derive"]["hba1c"]["where"].replace(" ", "  ")
    for same in (
        changed("derive", "hba1c", "where", to=spaced),
        changed(*drugs, "drug_concept_id", "label", to="Drug"),
    ):
        assert plan_study(same).digest == first
    swapped = {"glipizide": 1560171, "metformin": 1503297}
    others = [
        changed("derive", "hba1c", "take", to="first"),
        changed("derive", "hba1c", "where", to=spaced.replace("365", "30")),
        changed("derive", "start", "take", to="max"),
        changed(*drugs, "drug_concept_id", "levels", to=swapped),
        changed(*drugs, "drug_exposure_start_date", "missing", to=["2016-01-01"]),
        changed("tables", "measurement", "id", to="visit_id"),
        changed("tables", "measurement", "rows", to=[5, 9]),
        changed("sites", "east", "tables", "measurement", "missing", to=[7]),
        changed("tables", "notes", to={}),
    ]
    assert len({first, *(plan_study(study).digest for study in others)}) == 1 + len(others)


@pytest.mark.parametrize(
    ("path", "value", "flag"),
    [
        (("derive", "hba1c", "where"), "year_of_birth == 1935", "tests the patient's own row"),
        (("derive", "hba1c", "where"), 'start == "2016-01-01"', "tests the patient's own row"),
        (("derive", "hba1c", "value"), "mrn", "'measurement.mrn', whose name suggests"),
        (("sites", "east", "tables", "measurement", "rows"), [5, 5], "some lines of measurement"),
    ],
)
def test_the_review_flags_what_could_aim_at_one_patient(path, value, flag):
    assert flags_of(plan_study(STUDY), "east", None, None) == []
    [found] = flags_of(plan_study(changed(*path, to=value)), "east", None, None)
    assert flag in found


@pytest.mark.slow
def test_the_example_runs_approved_with_one_site_on_postgresql(tmp_path):
    with postgres() as url, Deployment(tmp_path / "network", SITES, 2) as network:
        data = {f.name: {t.stem: t for t in f.iterdir()} for f in write_tables(tmp_path / "data")}
        for name, table in make_tables(0).items():
            table.to_sql(name, sa.create_engine(url, poolclass=sa.NullPool), index=False)
            data["east"][name] = f"{url}#{name}"

        def at(site, verb, study=FILE, code=0):
            files = (f"{name}={path}" for name, path in data[site].items())
            return command(verb, network.kit(site), study, "--data", *files, code=code)

        def run(study=FILE):
            return Study.remote(network.kit("server"), schema=study, sums="masks").run()

        network.set_policy(*SITES, require_approval=True, min_cell=5)
        network.set_policy("south", columns=["person_id", "gender_concept_id", "year_of_birth"])
        assert "'measurement.value_as_number', which is not in" in at("south", "review", code=1)
        plan = plan_study(STUDY)
        read = plan.schema.read_in_tables(plan.columns)
        listed = [f"{table}.{name}" for table, names in read.items() for name in names]
        network.set_policy("south", columns=[*make_tables(0)["person"], *listed])
        review = at("south", "review")
        assert "hba1c is the last value_as_number by measurement_date" in review
        assert "The table measurement, whose rows are matched to patients by person_id" in review
        counting = {"kind": "count", "where": "year_of_birth < 1950"}
        plain = {"study": STUDY["study"], "id": "person_id", "analyses": {"old": counting}}
        (other := tmp_path / "plain.json").write_text(json.dumps(plain))
        for site in SITES:
            at(site, "approve")
            at(site, "approve", other)
        network.start_all(data)
        assert_is_the_pooled_fit(run()["analyses"]["infarction"]["terms"])
        # It reads fewer tables, which is no change of data.
        born = pd.concat(make_tables(seed)["person"] for seed in range(3)).year_of_birth
        assert run(other)["analyses"]["old"]["count"] == (born < 1950).sum()
        with data["north"]["measurement"].open("a") as file:
            file.write("7,3004410,2015-01-01,9.9\n")
        with pytest.raises(fc.FedcompError, match="(?s)north.*changed"):
            run()
