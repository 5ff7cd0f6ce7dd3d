"""What a site keeps of a job, so that it resumes and never adds two things to one round's sum."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import fedcomp as fc
from fedcomp.core.files import remove_partial_files
from fedcomp.learning import site_budget, site_store
from fedcomp.learning.arrays import Arrays
from fedcomp.learning.files import read_archive, replacing, write_archive

_FORM = "fedcomp job checkpoint"


def state_folder(kit: Path) -> Path:
    """Where a site keeps its jobs and its one privacy budget."""
    in_kit = kit.absolute() / "state"
    folder = Path(os.environ.get(site_store.VARIABLE) or in_kit).absolute()
    if (in_kit / site_budget.FILE).exists() and in_kit.resolve() != folder.resolve():
        raise fc.InvalidValueError(
            f"{site_store.VARIABLE} is {folder}, and a privacy budget is in {in_kit}. A site has "
            "one budget, so move all that is there, or unset the variable."
        )
    return folder


class Checkpoints:
    """The file of a round has the model before it, and all that the site adds to its sums."""

    def __init__(self, folder: Path) -> None:
        """The caller is the folder's only writer."""
        self.folder = folder
        remove_partial_files(folder)
        if not (path := folder / "secret").exists():
            with replacing(path, 0o600) as file:
                file.write(secrets.token_bytes(32))
        self.secret = path.read_bytes()

    @property
    def rounds(self) -> list[int]:
        return sorted(int(path.stem.partition("-")[2]) for path in self.folder.glob("round-*.npz"))

    def load(self, round: int) -> tuple[dict[str, Any], Arrays] | None:
        return read_archive(self._path(round), _FORM) if self._path(round).exists() else None

    def save(self, round: int, fields: Mapping[str, Any], arrays: Arrays) -> None:
        write_archive(self._path(round), _FORM, fields, arrays, mode=0o600)

    def forget_before(self, round: int) -> None:
        for old in range(self.rounds[0], round):
            self._path(old).unlink(missing_ok=True)

    @contextlib.contextmanager
    def preparing(self, round: int) -> Iterator[bool]:
        """Gives whether an earlier try at this round ended before it was saved, and so sent."""
        marker = self.folder / f"unsent-{round}"
        was_cut_short = marker.exists()
        marker.touch()
        yield was_cut_short
        marker.unlink()

    def _path(self, round: int) -> Path:
        return self.folder / f"round-{round}.npz"
