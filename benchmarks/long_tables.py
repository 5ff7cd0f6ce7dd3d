"""Measures the memory that a site needs for a tall table, and for a long laboratory table.

    python -m benchmarks.long_tables [--patients 1000000] [--write]

Each case runs in a process of its own, from CSV text to columns, and its answer is checked.
"""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.large_site import run_python
from benchmarks.pages import command_line, markdown, report

RESULTS_A_PATIENT, CHUNK_ROWS = 50, 250_000
TESTS = np.array(["crp", "hba1c", "ldl", "sodium", "potassium", "creatinine", "alt", "tsh"])
BEFORE = {"from": "labs", "where": 'test == "crp" and taken <= enrolled'}
STUDY = {
    "id": "patient",
    "columns": {"enrolled": {"type": "date"}},
    "tables": {"labs": {"columns": {"taken": {"type": "date"}}}},
    "derive": {
        "crp": {**BEFORE, "take": "last", "value": "result", "order": "taken"},
        "crps": {**BEFORE, "take": "count"},
        "ldl": {"from": "labs", "take": "mean", "value": "result", "where": 'test == "ldl"'},
        "tested": {"from": "labs", "take": "any", "where": 'starts_with(test, "hba")'},
    },
}
READ = """
import json, sys
from fedcomp.tables import load_schema, open_source
reader = open_source(sys.argv[1], main="patients").reader(load_schema(json.loads(sys.argv[2])))
reader.levels("sex")
print(json.dumps({name: reader.numbers(name).sum() for name in sys.argv[3:]}))
"""


def append(path: Path, columns: dict[str, np.ndarray]) -> None:
    import polars as pl

    with path.open("ab") as file:
        frame = pl.DataFrame(columns).with_columns(patient="P" + pl.col("patient").cast(str))
        frame.write_csv(file, include_header=not file.tell())


def write_patients(path: Path, count: int) -> tuple[np.ndarray, int]:
    """Returns the days of enrolment and the sum of the ages."""
    rng, ages = np.random.default_rng(0), 0
    enrolled = rng.integers(18000, 19000, count, np.int32)
    for start in range(0, count, CHUNK_ROWS):
        ids = np.arange(start, min(start + CHUNK_ROWS, count))
        ages += int((age := rng.integers(18, 95, len(ids))).sum())
        columns = {"patient": ids, "age": age, "sex": rng.choice(["f", "m"], len(ids))}
        columns["sbp"] = rng.normal(130, 15, len(ids)).round(1)
        append(path, {**columns, "enrolled": enrolled[ids].astype("M8[D]")})
    return enrolled, ages


def write_results(path: Path, enrolled: np.ndarray) -> int:
    """In no order. Returns how many are of crp, up to the patient's enrolment."""
    rng, before, total = np.random.default_rng(1), 0, RESULTS_A_PATIENT * len(enrolled)
    for start in range(0, total, CHUNK_ROWS):
        size = min(CHUNK_ROWS, total - start)
        ids, tests = rng.integers(0, len(enrolled), size), rng.integers(0, len(TESTS), size)
        taken, result = rng.integers(17000, 20000, size), rng.lognormal(1, 1, size).round(2)
        before += np.count_nonzero((tests == 0) & (taken <= enrolled[ids]))
        columns = {"patient": ids, "test": TESTS[tests], "result": result}
        append(path, {**columns, "taken": taken.astype("M8[D]")})
    return before


def measure(case: str, folder: Path, study: dict, names: list[str], total: int, most: float) -> str:
    output, seconds, peak = run_python(["-c", READ, str(folder), json.dumps(study), *names])
    if json.loads(output)[names[0]] != total:
        raise SystemExit(f"{case}: the sum of {names[0]} is wrong.")
    size = sum(file.stat().st_size for file in folder.iterdir()) / 1e9
    return f"| {case} | {size:.2f} GB | {seconds:.1f} s | {peak:.2f} GB | {most:g} GB |"


def table(patients: int) -> Iterator[str]:
    yield from markdown([["Case", "CSV", "CPU time", "Peak memory", "Target"]])
    with tempfile.TemporaryDirectory() as name:
        main = Path(name, "patients.csv")
        ages = write_patients(main, 3 * patients)[1]
        case = f"{3 * patients:,} patients, with a text id and four columns"
        yield measure(case, Path(name), {"id": "patient"}, ["age", "sbp", "enrolled"], ages, 0.6)
        main.unlink()
        crps = write_results(Path(name, "labs.csv"), write_patients(main, patients)[0])
        case = (
            f"Four columns from {RESULTS_A_PATIENT * patients:,} results of {patients:,} patients"
        )
        yield measure(case, Path(name), STUDY, ["crps", "crp", "ldl", "tested"], crps, 2)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--patients", type=int, default=1_000_000)
    options = parser.parse_args()
    report(table(options.patients), "long_tables", write=options.write)


if __name__ == "__main__":
    main()
