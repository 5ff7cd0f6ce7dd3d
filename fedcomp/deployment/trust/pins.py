"""What every site's data was when a study or a job first ran here, as salted commitments.

A rerun after one site gained a patient would give that patient away, by subtraction. These files
outlive their approvals, so they also say over which cohorts a data set has been summed.
"""

from __future__ import annotations

import datetime
import json
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedcomp.core.errors import FormatError, PrivacyError
from fedcomp.deployment.trust import approvals, certificates, files

_FORMAT, _VERSION = "fedcomp pins", 1
_pinning = threading.Lock()


class Pins:
    def __init__(self, kit_folder: Path) -> None:
        self._folder = kit_folder / approvals.FOLDER / "runs"

    def has_run(self, fingerprint: str) -> bool:
        return self._path(fingerprint).exists()

    def commitment_of(self, fingerprint: str, site: str) -> str:
        return str(_read(self._path(fingerprint))["commitments"].get(site))

    def cohorts_of(self, data: str) -> list[tuple[str, ...]]:
        return [tuple(record["commitments"]) for record in self._records_of(data)]

    def check(self, approval: approvals.RunApproval, commitments: Mapping[str, str]) -> bool:
        """Raises if they differ from any that were pinned for this data since the approval.

        Returns whether they are pinned for this approval already.
        """
        path = self._path(approval.fingerprint)
        if path.exists() and (first := _read(path))["approved"] == approval.approved.isoformat():
            _check_unchanged(first["commitments"], commitments, f"this {approval.kind} first ran")
            return True
        for other in self._records_of(approval.data):
            pinned = datetime.datetime.fromisoformat(other.get("pinned", other["approved"]))
            if pinned > approval.approved:
                # Of studies that read different tables, only the halves for the main one compare.
                digits = 64 if other.get("tables", []) == _tables_of(approval) else 32
                first, now = (
                    {s: c[:digits] for s, c in each.items()}
                    for each in (other["commitments"], commitments)
                )
                _check_unchanged(first, now, "another study or job ran on it")
        return False

    def pin(self, approval: approvals.RunApproval, commitments: Mapping[str, str]) -> None:
        """Checks them, and records them if this is the approval's first run."""
        with _pinning:
            if self.check(approval, commitments):
                return
            approved, pinned = approval.approved.isoformat(), certificates.now().isoformat()
            record = {"format": _FORMAT, "version": _VERSION, "approved": approved}
            record |= {"pinned": pinned, "data": approval.data, "tables": _tables_of(approval)}
            text = json.dumps({**record, "commitments": commitments}, indent=2)
            self._folder.mkdir(exist_ok=True)
            files.write_file(self._path(approval.fingerprint), f"{text}\n".encode(), files.PRIVATE)

    def _records_of(self, data: str) -> list[dict[str, Any]]:
        records = map(_read, sorted(self._folder.glob("*.json")))
        return [record for record in records if record["data"] == data]

    def _path(self, fingerprint: str) -> Path:
        return self._folder / f"{fingerprint}.json"


def _tables_of(approval: approvals.RunApproval) -> list[str]:
    return sorted(approval.document.get("tables", ()))


def _check_unchanged(first: Mapping[str, str], now: Mapping[str, str], since: str) -> None:
    if changed := sorted(site for site in first.keys() & now.keys() if first[site] != now[site]):
        raise PrivacyError(
            f"The data of {', '.join(changed)} has changed since {since}, or its min_rows has. "
            "This run would show the difference, so it needs approving again."
        )


def _read(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(files.read_text(path))
    except (ValueError, RecursionError):
        record = None
    match record:
        case {"approved": str(), "data": str(), "commitments": dict()} if (
            record.get("format"),
            record.get("version"),
        ) == (_FORMAT, _VERSION):
            return dict(record)
    raise FormatError(f"{path} is damaged, or is not of version {_VERSION}. Restore it.")
