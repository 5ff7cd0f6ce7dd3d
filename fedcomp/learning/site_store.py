"""What a deployed site keeps on its own disk between rounds: local layers, and a hidden model.

A site's policy lists `load` and `save` to allow this. They touch only the folder that the site's
operator names in FEDCOMP_SITE_STATE, under names made of hexadecimal digits, and run no other code.

Each attempt at a round has a random version. The server's state lists the versions that succeeded,
so what a site saved in a failed attempt, or after the checkpoint being resumed, is never used.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import fedcomp as fc
from fedcomp.core.errors import MissingFileError
from fedcomp.core.files import remove_partial_files
from fedcomp.learning.arrays import Arrays, weights_in
from fedcomp.learning.files import PathLike, read_archive, write_archive

VARIABLE = "FEDCOMP_SITE_STATE"
KEPT_VERSIONS = 5
_FORM = "fedcomp site state"
_PRUNED = "pruned"


def load(run: bytes, lineage: Any, initial: Any) -> tuple[int, Arrays]:
    """Returns the newest variables in `lineage` (newest first), and how many rounds they missed."""
    folder = _folder_of(run)
    for age, version in enumerate(lineage):
        if (path := _file_of(folder, version)).exists():
            stored = read_archive(path, _FORM)[1] if len(initial) else {}
            return age, {key: stored[key] for key in dict(initial)}
    if len(lineage) and (folder / _PRUNED).exists():
        raise fc.InvalidValueError(
            f"This site no longer has its state for round {len(lineage)}: it keeps the last "
            f"{KEPT_VERSIONS} versions. Resume from a later checkpoint."
        )
    return len(lineage), dict(initial)


def save(run: bytes, lineage: Any, version: bytes, variables: Any) -> bool:
    folder = _folder_of(run)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = _file_of(folder, version)
    if path.exists() and version not in list(lineage):
        raise fc.InvalidValueError(
            f"Another site has saved this round here. Give each site its own {VARIABLE}."
        )
    remove_partial_files(folder)
    write_archive(path, _FORM, {}, dict(variables), mode=0o600)
    # However many attempts fail, the version that they start from must stay.
    ancestors = (_file_of(folder, own) for own in lineage)
    parent = next((own for own in ancestors if own.exists()), None)
    for old in _oldest_first(folder, "*.npz")[:-KEPT_VERSIONS]:
        if old not in (path, parent):
            if parent:
                (folder / _PRUNED).touch()
            old.unlink()
    return True


def load_site_weights(folder: PathLike, run: str | None = None) -> Arrays:
    """For a site's operator: the weights that the site saved last, in `run` or in any."""
    files = _oldest_first(Path(folder), f"{'*' if run is None else _checked(run)}/*.npz")
    if not files:
        raise MissingFileError(f"No weights are saved in {folder}. It is the site's {VARIABLE}.")
    variables: Mapping[str, Any] = read_archive(files[-1], _FORM)[1]
    return weights_in(variables)


def _oldest_first(folder: Path, pattern: str) -> list[Path]:
    return sorted(folder.glob(pattern), key=lambda path: path.stat().st_mtime_ns)


def own_folder() -> Path:
    if not os.environ.get(VARIABLE):
        raise fc.InvalidValueError(
            f"This run keeps weights or a privacy budget at the site. Start the site with "
            f"{VARIABLE} set to a folder of its own."
        )
    return Path(os.environ[VARIABLE])


def _folder_of(run: bytes) -> Path:
    return own_folder() / _checked(run)


def _file_of(folder: Path, version: bytes) -> Path:
    return folder / f"{_checked(version)}.npz"


def _checked(name: bytes | str) -> str:
    text = name.decode("latin-1") if isinstance(name, (bytes, np.bytes_)) else name
    if not isinstance(text, str) or not re.fullmatch("[0-9a-f]{32}", text):
        raise fc.InvalidValueError("A run or a version is named by 32 hexadecimal digits.")
    return text
