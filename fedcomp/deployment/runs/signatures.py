"""The sites' signatures on the results of a run, which anyone with the roster can check."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from fedcomp.core.errors import CryptoError, FormatError
from fedcomp.core.structural import digest_of
from fedcomp.crypto.sealing import is_signed
from fedcomp.deployment.trust.roster import Roster

_VERSION = 1


def _in_order(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(names))


@attrs.frozen
class Statement:
    """What a site signs, with the results. `roster` and `study` are fingerprints.

    `request` is the server's text, which may have other labels than the approved study.

    Only the sites know the `salt` until they publish. Without it, the server could test guesses of
    the results against one site's signature.
    """

    run: str
    salt: str
    roster: str
    study: str
    request: str
    sites: tuple[str, ...] = attrs.field(converter=_in_order)

    def on(self, results: bytes) -> bytes:
        fields = attrs.astuple(self, recurse=False)
        return digest_of(("fedcomp results", _VERSION, *fields, hashlib.sha256(results).digest()))

    def check(self, results: bytes, signatures: Mapping[str, bytes], roster: Roster) -> None:
        """Raises unless every one of its sites signed."""
        signed = self.on(results)
        for site in self.sites:
            signer = roster.members.clients_by_name.get(site)
            if not (signer and is_signed(signer, signed, signatures.get(site, b""))):
                raise CryptoError(f"{site[:64]!r} did not sign these results.")

    def to_json(self, signatures: Mapping[str, bytes]) -> dict[str, Any]:
        fields = attrs.asdict(self, filter=attrs.filters.exclude("sites"))
        by_site = {site: signatures[site].hex() for site in self.sites}
        return {"version": _VERSION, **fields, "signatures": by_site}


def verify(results: bytes, signed: object, roster: Roster) -> Statement:
    """`signed` is what `Statement.to_json` gave. Each signature covers the names of all."""
    try:
        fields: dict[str, Any] = {**signed}  # type: ignore[dict-item]
        if (version := fields.pop("version")) != _VERSION:
            raise FormatError(
                f"The signatures have version {version!r}, and this release reads {_VERSION}."
            )
        signatures = {site: bytes.fromhex(each) for site, each in fields.pop("signatures").items()}
        statement = Statement(**fields, sites=signatures)
        statement.on(results)
    except FormatError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError):
        raise FormatError("The record of the signatures is damaged.") from None
    if statement.roster != roster.fingerprint:
        raise CryptoError(
            "The results were signed under another roster. Give the one that the sites had "
            f"installed at the time, whose fingerprint begins {str(statement.roster)[:8]!r}."
        )
    if not signatures:
        raise CryptoError("No site signed these results.")
    statement.check(results, signatures, roster)
    return statement
