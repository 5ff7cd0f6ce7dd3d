"""What the analyst gets of a job: results.json, and a file for each model that it lists."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import fedcomp as fc
from fedcomp.analytics.report import Document, Table
from fedcomp.jobs.loading import digest_of_arrays
from fedcomp.learning.files import check_manifest
from fedcomp.learning.models import NPModelLocator
from fedcomp.learning.weights import flatten_weights

FILE, FORMAT, VERSION = "results.json", "fedcomp job results", 1


def read_results(path: Path) -> dict[str, Any] | None:
    """`path` is the file or its folder. Gives None for any results but a job's."""
    path = path / FILE if path.is_dir() else path
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        return None
    check_manifest(path, content, FORMAT)
    return content


def model_file(folder: Path, round: int) -> Path:
    return folder / f"model-{round:d}.npz"


def models_of(results: bytes, folder: Path) -> list[Path]:
    return [model_file(folder, each["round"]) for each in json.loads(results).get("models", ())]


def check_model(folder: Path, listed: Mapping[str, Any]) -> None:
    weights = NPModelLocator(folder, {"": listed["file"]}).locate_model("").weights
    if digest_of_arrays(flatten_weights(weights, "The model")[0]) != listed["digest"]:
        raise fc.CryptoError(f"{listed['file']} is not the model that the sites signed.")


def summary(content: Mapping[str, Any]) -> Document:
    names = [*content["history"][-1]][1:]
    rows = [
        [str(each["round"]), *(_shown(each[name]) for name in names)] for each in content["history"]
    ]
    notes = [f"Each metric is a mean over the examples of {', '.join(content['sites'])}."]
    if privacy := content["privacy"]:
        notes.append(
            f"Training spent at most an epsilon of {privacy['epsilon']:g}, at a delta of "
            f"{privacy['delta']:g}, on any one row. That does not cover the numbers of examples, "
            "or any evaluation."
        )
    return Document([Table("Rounds", ["Round", *names], rows, notes)], content["title"])


def _shown(number: float | None) -> str:
    if number is None:
        return "NaN"
    return f"{number:,}" if isinstance(number, int) else f"{number:.4g}"
