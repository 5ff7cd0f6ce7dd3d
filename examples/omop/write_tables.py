"""Makes up three sites' tables, shaped as in the OMOP common data model, and then a study can run:

python examples/omop/write_tables.py data
fedcomp run examples/omop/study.toml data/east data/north data/south --out results
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

SITES = ("east", "north", "south")
METFORMIN, GLIPIZIDE, OTHER_DRUG = 1503297, 1560171, 1545958
HBA1C, OTHER_TEST = 3004410, 3019550
# Of glipizide, beside metformin. It is made up, like all the rest.
HAZARD_RATIO = 1.5


def make_tables(seed: int, patients: int = 500) -> dict[str, pd.DataFrame]:
    rng = np.random.default_rng(seed)
    ids, born = np.arange(1, patients + 1), rng.integers(1935, 1975, patients)
    start = np.datetime64("2015-01-01") + rng.integers(0, 1500, patients)
    end = start + rng.integers(200, 2500, patients)
    is_glipizide, level = rng.random(patients) < 0.4, rng.normal(7.8, 1, patients)
    hazard = np.where(is_glipizide, HAZARD_RATIO, 1) * np.exp(
        0.2 * (level - 8) + (1955 - born) / 30
    )
    infarction = start + np.ceil(rng.exponential(5000 / hazard)).astype(int)

    def rows(share: float, **columns: object) -> pd.DataFrame:
        return pd.DataFrame({"person_id": ids, **columns})[rng.random(patients) < share]

    def before(days: int) -> np.ndarray:
        return start - rng.integers(0, days, patients)

    def drugs(share: float, drug: object, date: np.ndarray) -> pd.DataFrame:
        return rows(share, drug_concept_id=drug, drug_exposure_start_date=date)

    def conditions(share: object, codes: list[str], date: np.ndarray) -> pd.DataFrame:
        code = rng.choice(codes, patients)
        return rows(share, condition_source_value=code, condition_start_date=date)

    def tests(share: float, test: int, mean: object, date: np.ndarray) -> pd.DataFrame:
        value = rng.normal(mean, 0.3, patients).round(1)
        return rows(
            share, measurement_concept_id=test, measurement_date=date, value_as_number=value
        )

    first_drug = np.where(is_glipizide, GLIPIZIDE, METFORMIN)
    tables = {
        "person": [
            rows(1, gender_concept_id=rng.choice([8507, 8532], patients), year_of_birth=born)
        ],
        "observation_period": [rows(1, observation_period_end_date=end)],
        "drug_exposure": [
            drugs(0.9, first_drug, start),
            drugs(0.2, GLIPIZIDE, start + 300),
            drugs(0.5, OTHER_DRUG, before(900)),
        ],
        "condition_occurrence": [
            conditions(0.9, ["E11.9", "E11.65"], before(700)),
            conditions(0.5, ["I10", "J45.909"], before(700)),
            conditions(0.05, ["I21.4"], before(900)),
            conditions(infarction <= end, ["I21.4", "I21.9", "I22.1"], infarction),
        ],
        "measurement": [
            tests(0.9, HBA1C, level, before(180)),
            tests(0.7, HBA1C, level, before(400) - 180),
            tests(0.7, HBA1C, level - 1, start + 90),
            tests(0.8, OTHER_TEST, 140, before(100)),
        ],
    }
    return {name: pd.concat(parts, ignore_index=True) for name, parts in tables.items()}


def write_tables(folder: Path) -> list[Path]:
    for seed, site in enumerate(SITES):
        (folder / site).mkdir(parents=True, exist_ok=True)
        for name, table in make_tables(seed).items():
            table.to_csv(folder / site / f"{name}.csv", index=False)
    return [folder / site for site in SITES]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Makes up three sites' OMOP tables.")
    parser.add_argument("folder", type=Path)
    print(*write_tables(parser.parse_args().folder), sep="\n")
