"""What a site has approved: one JSON file for each approval, in its kit's `approvals` folder.

A running site reads the file at every round, so approving and revoking need no restart.
To add a kind of approval, subclass Approval and list it in `_KINDS`.
"""

from __future__ import annotations

import datetime
import hmac
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import attrs
from attrs.validators import deep_mapping, ge, instance_of, matches_re

from fedcomp.core.errors import FormatError, PrivacyError
from fedcomp.core.structural import digest_of
from fedcomp.deployment.trust import certificates, files

FOLDER = "approvals"
_FORMAT, _VERSION = "fedcomp approval", 2


def _to_time(value: str | datetime.datetime) -> datetime.datetime:
    time = value if isinstance(value, datetime.datetime) else datetime.datetime.fromisoformat(value)
    if time.tzinfo is None:
        raise ValueError("a time has no zone")
    return time


def _to_names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(map(str, names))


@attrs.frozen(kw_only=True)
class Approval:
    """`fingerprint` is the SHA-256 of what was approved. Every field must have a form in JSON."""

    kind: ClassVar[str]

    fingerprint: str = attrs.field(validator=matches_re("[0-9a-f]{64}"))
    approved: datetime.datetime = attrs.field(converter=_to_time)
    expires: datetime.datetime | None = attrs.field(
        default=None, converter=attrs.converters.optional(_to_time)
    )

    @property
    def has_expired(self) -> bool:
        return self.expires is not None and certificates.now() > self.expires

    def check_in_force(self) -> None:
        if self.has_expired:
            raise PrivacyError(
                f"The approval of the {self.kind} {self.fingerprint} expired on "
                f"{self.expires:%Y-%m-%d}."
            )

    def summary(self) -> str:
        """What `fedcomp approve --list` says of it, beyond its fingerprint and dates."""
        return ""


@attrs.frozen(kw_only=True)
class PlanApproval(Approval):
    """`sources` has the digest of each module of the plan's Python functions, by its name."""

    kind = "plan"

    sources: dict[str, str] = attrs.field(
        validator=deep_mapping(instance_of(str), instance_of(str), instance_of(dict))
    )

    def check_sources(self, sources: Mapping[str, str]) -> None:
        if changed := sorted({name for name, _ in self.sources.items() ^ sources.items()}):
            raise PrivacyError(
                f"The source of {', '.join(changed)} has changed since the plan "
                f"{self.fingerprint} was approved. It needs approving again."
            )

    def summary(self) -> str:
        return f"with the source of {', '.join(self.sources)}" if self.sources else ""


@attrs.frozen(kw_only=True)
class RunApproval(Approval):
    """`document` is the file of a study or a job. `commitment` binds the data set as it was.

    `default_min_rows` holds while the policy sets none. It was 5 when version 1 was written, and a
    rerun under another would give away the rows that differ.
    """

    title: str = attrs.field(validator=instance_of(str))
    data: str = attrs.field(validator=instance_of(str))
    sites: tuple[str, ...] = attrs.field(converter=_to_names)
    salt: str = attrs.field(validator=matches_re("[0-9a-f]{64}"), repr=False)
    commitment: str = attrs.field(validator=matches_re("[0-9a-f]{64}"))
    document: dict[str, Any] = attrs.field(validator=instance_of(dict), repr=False)
    default_min_rows: int = attrs.field(default=1, validator=[instance_of(int), ge(1)])

    @staticmethod
    def commit_to(salt: str, data: bytes) -> str:
        """Other parties see it. Without the salt, they could test guesses of the data."""
        return hmac.digest(bytes.fromhex(salt), data, "sha256").hex()

    @classmethod
    def commit_to_rows(cls, salt: str, data: bytes, min_rows: int) -> str:
        """Under another min_rows a site withholds other rows, which a rerun would give away."""
        return cls.commit_to(salt, digest_of((cls.commit_to(salt, data), min_rows)))

    def check_data(self, data: bytes) -> None:
        if self.commit_to(self.salt, data) != self.commitment:
            raise PrivacyError(
                f"The data set {self.data!r} is not as it was when the {self.kind} "
                f"{self.fingerprint} was approved. It needs approving again."
            )

    def summary(self) -> str:
        return f"{self.title}, on {self.data}, with {', '.join(self.sites)}"


@attrs.frozen(kw_only=True)
class StudyApproval(RunApproval):
    """If every site's `overrides_history`, the study is not held against the earlier ones."""

    kind = "study"

    overrides_history: bool = attrs.field(default=False, validator=instance_of(bool))

    def summary(self) -> str:
        return super().summary() + (", overriding the history" if self.overrides_history else "")


@attrs.frozen(kw_only=True)
class JobApproval(RunApproval):
    """Its `document` has the job's source, and the digests of its other files."""

    kind = "job"


_KINDS: dict[str, type[Approval]] = {
    kind.kind: kind for kind in (PlanApproval, StudyApproval, JobApproval)
}
_A = TypeVar("_A", bound=Approval)


class Approvals:
    def __init__(self, kit_folder: Path) -> None:
        self.folder = kit_folder / FOLDER

    def find(self, kind: type[_A], fingerprint: str) -> _A | None:
        try:
            found = _read(self._path(kind.kind, fingerprint))
        except FileNotFoundError:
            return None
        assert isinstance(found, kind)
        return found

    def all(self) -> list[Approval]:
        """The oldest first."""
        return sorted(map(_read, self.folder.glob("*.json")), key=lambda each: each.approved)

    def add(self, approval: Approval) -> None:
        """Replaces an earlier approval of the same thing."""
        document = {"format": _FORMAT, "version": _VERSION, "kind": approval.kind}
        text = json.dumps(
            {**document, **attrs.asdict(approval)}, indent=2, default=datetime.datetime.isoformat
        )
        self.folder.mkdir(exist_ok=True)
        path = self._path(approval.kind, approval.fingerprint)
        files.write_file(path, f"{text}\n".encode(), files.PRIVATE)

    def matching(self, start: str) -> list[Path]:
        """The files of the approvals whose fingerprints begin so, even those that are damaged."""
        paths = sorted(self.folder.glob("*.json"))
        return [path for path in paths if path.stem.partition("-")[2].startswith(start)]

    def _path(self, kind: str, fingerprint: str) -> Path:
        return self.folder / f"{kind}-{fingerprint}.json"


def _read(path: Path) -> Approval:
    text = files.read_text(path)
    try:
        fields: dict[str, Any] = {**json.loads(text)}
        if fields.pop("format") != _FORMAT:
            raise ValueError("it is another kind of file")
        if (version := fields.pop("version")) not in (1, _VERSION):
            raise ValueError(f"it has version {version!r}, and this release reads 1 to {_VERSION}")
        if (version, fields["kind"]) == (1, StudyApproval.kind):
            fields["default_min_rows"] = 5
        approval = _KINDS[fields.pop("kind")](**fields)
        if path.stem != f"{approval.kind}-{approval.fingerprint}":
            raise ValueError("its name is another approval's")
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error.args[0]
        raise FormatError(
            f"{path} is not a valid approval: {cause}. Remove it, and approve again."
        ) from None
    return approval
