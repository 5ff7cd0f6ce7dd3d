"""Each round's metrics, as JSON Lines and as a picture."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import fedcomp as fc
from fedcomp.core.errors import MissingFileError
from fedcomp.learning.files import PathLike, replacing

_BOOKKEEPING = {
    "round",
    "clients",
    "num_examples",
    "upload_bytes",
    "seconds",
    "delta",
    "noisy_rounds",
}
_COLUMNS = 3


def to_plain(value: Any) -> Any:
    """Python's own numbers, lists and dicts. JSON has no NaN or infinity, so those are None."""
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    if hasattr(value, "_asdict"):
        return to_plain(value._asdict())
    if hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    if isinstance(value, (list, tuple)):
        return [to_plain(item) for item in value]
    if not isinstance(value, int | float | str | None):
        raise fc.TypeMismatchError(f"A score is a number, but this is of type {type(value)}.")
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _line(metrics: Mapping[str, Any]) -> bytes:
    return json.dumps(metrics, allow_nan=False).encode() + b"\n"


def append_metrics(path: Path, metrics: Mapping[str, Any]) -> None:
    with path.open("ab") as file:
        file.write(_line(metrics))
        file.flush()
        os.fsync(file.fileno())


def write_metrics(path: Path, history: Iterable[Mapping[str, Any]]) -> None:
    with replacing(path) as file:
        file.writelines(map(_line, history))


def read_metrics(path: PathLike) -> list[dict[str, Any]]:
    """Returns one dict a round. A last line that a kill cut short is left out."""
    if not Path(path).is_file():
        raise MissingFileError(f"There is no file {path}.")
    history, lines = [], re.split(rb"\r\n?|\n", Path(path).read_bytes())
    for number, line in enumerate(lines, 1):
        try:
            metrics = json.loads(line)
        except ValueError:
            if number == len(lines) or not line.strip():
                continue
            metrics = None
        is_dict = isinstance(metrics, dict)
        counts = (metrics.get("round"), metrics.get("noisy_rounds", 0)) if is_dict else (None,)
        if any(type(count) is not int for count in counts):
            raise fc.FormatError(f"Line {number} of {path} is not a round's metrics. Delete it.")
        history.append(metrics)
    return history


def scores_in(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The numbers that say how training is going."""
    return {
        name: value
        for name, value in metrics.items()
        if name not in _BOOKKEEPING and isinstance(value, (int, float))
    }


def plot_metrics(
    history: PathLike | Sequence[Mapping[str, Any]],
    path: PathLike,
    names: Sequence[str] | None = None,
) -> None:
    """Draws one panel for each metric, against the round. `path` ends in .png, .svg or .pdf."""
    from matplotlib.figure import Figure  # Unlike pyplot, it needs no display and keeps no state.
    from matplotlib.ticker import MaxNLocator

    path = Path(path)
    rows = read_metrics(history) if isinstance(history, (str, os.PathLike)) else history
    names = list(names or dict.fromkeys(name for row in rows for name in scores_in(row)))
    if not names or path.suffix not in (".png", ".svg", ".pdf"):
        raise fc.InvalidValueError("A plot needs metrics, and a path ending in .png, .svg or .pdf.")
    columns = 2 if len(names) == 4 else min(_COLUMNS, len(names))
    height = math.ceil(len(names) / columns)
    figure = Figure(figsize=(4 * columns, 3 * height), layout="constrained")
    for index, name in enumerate(names, 1):
        points = [(row["round"], row[name]) for row in rows if row.get(name) is not None]
        if not points:
            raise fc.InvalidValueError(f"No round has a metric named {name!r}.")
        axes = figure.add_subplot(height, columns, index)
        axes.plot(*zip(*points, strict=True), marker="o" if len(points) <= 40 else "", markersize=4)
        axes.set_title(name, parse_math=False)
        axes.set_xlabel("round")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        if all(value == 0 for _, value in points):
            axes.set_ylim(-0.05, 1)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=120)
