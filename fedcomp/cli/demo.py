"""`fedcomp demo`: encrypted answers beside the pooled ones, on the breast-cancer data."""

from __future__ import annotations

import argparse
import math
import sys
import textwrap
import time
from pathlib import Path
from typing import Any

import numpy as np

import fedcomp as fc
from fedcomp.analytics import Result, Study
from fedcomp.analytics.paper.provenance import traffic
from fedcomp.core.extras import require_extra
from fedcomp.core.formatting import format_table

_HOSPITALS = {"north": 0.35, "east": 0.3, "south": 0.2, "west": 0.15}
_MEASURES = ["radius", "texture", "smoothness", "concavity", "symmetry"]
_THRESHOLD = 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--write-files",
        type=Path,
        metavar="FOLDER",
        help="only write the hospitals' CSV files, to try the other commands on",
    )


def _patients() -> Any:
    require_extra("demo", "sklearn", "The demo")
    from sklearn.datasets import load_breast_cancer

    data = load_breast_cancer(as_frame=True)
    patients = data.data[[f"mean {name}" for name in _MEASURES]].set_axis(_MEASURES, axis=1)
    return patients.assign(diagnosis=data.target_names[data.target]).sample(frac=1, random_state=0)


def _deal(patients: Any) -> dict[str, Any]:
    hospitals, start, share = {}, 0, 0.0
    for name, own in _HOSPITALS.items():
        share += own
        hospitals[name] = patients[start : (start := round(share * len(patients)))]
    return hospitals


def _write(hospitals: dict[str, Any], folder: Path) -> None:
    paths = {folder / f"{name}.csv": frame for name, frame in hospitals.items()}
    if taken := [path for path in paths if path.exists()]:
        raise fc.InvalidValueError(f"{taken[0]} exists already. Name another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for path, frame in paths.items():
        frame.to_csv(path, index=False)
        print(f"{path}: {len(frame)} patients")


def run(arguments: argparse.Namespace) -> int:
    started = time.monotonic()

    def progress(step: str) -> None:
        print(f"[{time.monotonic() - started:4.1f} s] {step}", file=sys.stderr, flush=True)

    if arguments.write_files:
        _write(_deal(_patients()), arguments.write_files)
        return 0
    progress("loading the data")
    patients = _patients()
    hospitals = _deal(patients)
    sizes = ", ".join(f"{name} {len(frame)}" for name, frame in hospitals.items())
    print(f"Wisconsin breast-cancer data, dealt to simulated hospitals: {sizes}.", flush=True)
    study = Study(hospitals, progress=progress)
    agree = _show_statistics(study.stats(_MEASURES), patients)

    agree = _show_masks(hospitals, patients) and agree

    counted = study.count(f"radius>{_THRESHOLD}", hide_threshold=True, grid=(0, 40, 0.5))
    pooled = int((patients["radius"] > _THRESHOLD).sum())
    print(f"\n3. Patients with radius > {_THRESHOLD}, a threshold that no hospital learns (BFV)\n")
    print(f"encrypted {counted['count']}, pooled {pooled}")
    _show_what_was_seen(counted)
    agree = agree and counted["count"] == pooled
    print(f"The encrypted answers {'equal' if agree else 'DIFFER FROM'} the pooled ones.")
    return 0 if agree else 1


def _show_statistics(result: Result, patients: Any) -> bool:
    keys, agree = ("count", "mean", "std", "median"), True
    rows = [["column", *(title for key in keys for title in (key, "pooled"))]]
    for name, column in result["columns"].items():
        pairs = [(column[key], patients[name].agg(key)) for key in keys]
        agree = agree and all(math.isclose(*pair, rel_tol=1e-9) for pair in pairs)
        rows.append([name, *(f"{value:.7g}" for pair in pairs for value in pair)])
    print("\n1. Statistics from encrypted sums (BFV), each beside the pooled answer\n")
    print(format_table(rows, right=range(1, len(rows[0]))))
    _show_what_was_seen(result)
    return agree


def _show_masks(hospitals: dict[str, Any], patients: Any) -> bool:
    def malignant(frame: Any) -> int:
        return int((frame["diagnosis"] == "malignant").sum())

    total = fc.federated_computation(fc.federated_sum, fc.FederatedType(np.int32, fc.CLIENTS))
    pipeline = fc.fhe_pipeline(fc.Encryption(sums="masks"))
    with fc.local_context(pipeline, keyholders=3), fc.record() as transcript:
        found = total([malignant(frame) for frame in hospitals.values()])
    print("2. Malignant tumours, under masks from three key holders, of whom one must be honest\n")
    print(f"masked {found}, pooled {malignant(patients)}\n\n{transcript}", flush=True)
    return bool(found == malignant(patients))


def _show_what_was_seen(result: Result) -> None:
    print(f"\n{traffic(result)} The server saw:")
    for item in result["who_saw_what"]["server"]:
        print(textwrap.fill(item, 100, initial_indent="  - ", subsequent_indent="    "))
    print(flush=True)
