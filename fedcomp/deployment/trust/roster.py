"""The roster: who takes part. It is the only thing that a party trusts."""

from __future__ import annotations

import functools
import hashlib
import ipaddress
import json
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs

from fedcomp.core.errors import FormatError, InvalidValueError
from fedcomp.crypto import sealing
from fedcomp.deployment.trust import files
from fedcomp.deployment.trust.certificates import KEYHOLDER, ROLES, SERVER, SITE, Certificate

_FORMAT, _VERSION = "fedcomp roster", 1
_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_][A-Za-z0-9_.-]*):([0-9]{1,5})")


def check_address(address: str) -> str:
    """gRPC takes other forms too, such as a Unix socket's path, which a roster must not name."""
    found = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    try:
        if found and found[1].startswith("["):
            ipaddress.IPv6Address(found[1][1:-1])
    except ValueError:
        found = None
    if not found or not 0 < int(found[2]) < 2**16 or found[1] in ("unix", "unix-abstract"):
        raise InvalidValueError(
            f"{address!r} is not an address. Give HOST:PORT, as in study.example.org:8443."
        )
    return address


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _in_order(parties: Iterable[Certificate]) -> tuple[Certificate, ...]:
    return tuple(sorted(parties, key=lambda party: (ROLES.index(party.role), party.name)))


@attrs.frozen(slots=False)
class Roster:
    """One that `is_stored` may have names that look alike, so that it can be opened and mended."""

    address: str = attrs.field(converter=check_address)
    parties: tuple[Certificate, ...] = attrs.field(converter=_in_order)
    is_stored: bool = attrs.field(default=False, eq=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if (count := sum(party.role == SERVER for party in self.parties)) != 1:
            raise InvalidValueError(f"A roster has one server, not {count}.")
        if not self.keyholders:
            raise InvalidValueError("A roster has at least one key holder.")
        if not self.sites:
            raise InvalidValueError("A roster has at least one site.")
        names: set[str] = set()
        owners: dict[bytes, str] = {}
        for party in self.parties:
            if party.name.casefold() in names:
                raise InvalidValueError(f"The roster would have {party.name} twice.")
            names.add(party.name.casefold())
            for key in party.keys:
                if owners.setdefault(key, party.name) != party.name:
                    raise InvalidValueError(
                        f"{owners[key]} and {party.name} have the same key. Each party makes its "
                        "own, with `fedcomp identity`."
                    )
        if not self.is_stored and (clashes := self.name_clashes()):
            raise InvalidValueError(clashes[0])

    def name_clashes(self) -> list[str]:
        """TLS compares names without their case or extra spaces, and people do so too."""
        first: dict[str, str] = {}
        clashes = []
        for party in self.parties:
            folded = " ".join(unicodedata.normalize("NFKC", party.name).casefold().split())
            if (other := first.setdefault(folded, party.name)) != party.name:
                clashes.append(
                    f"The names {other!r} and {party.name!r} differ only in spacing or in the form "
                    "of their letters, so one may be unable to connect. Give one party a new kit, "
                    "under another name."
                )
        return clashes

    @property
    def is_trial(self) -> bool:
        """With a loopback address, every party is on one machine."""
        return _is_loopback(self.address)

    @functools.cached_property
    def by_name(self) -> dict[str, Certificate]:
        return {party.name: party for party in self.parties}

    @functools.cached_property
    def sites(self) -> tuple[str, ...]:
        return tuple(party.name for party in self.parties if party.role == SITE)

    @functools.cached_property
    def keyholders(self) -> tuple[str, ...]:
        return tuple(party.name for party in self.parties if party.role == KEYHOLDER)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Covers the address and every certificate, and not how the file is laid out."""
        lines = [f"{_FORMAT} {_VERSION}", self.address, *(party.pem for party in self.parties)]
        return hashlib.sha256("\n".join(lines).encode()).hexdigest()

    @functools.cached_property
    def members(self) -> sealing.Roster:
        """The keys that relayed messages are checked against, and sealed to."""
        groups = (self.keyholders, self.sites)
        return sealing.Roster(*(tuple(self.by_name[n].member for n in group) for group in groups))

    def save(self, path: Path) -> None:
        parties = [{"name": p.name, "role": p.role, "certificate": p.pem} for p in self.parties]
        document = {"format": _FORMAT, "version": _VERSION, "address": self.address}
        text = json.dumps({**document, "parties": parties}, indent=2, ensure_ascii=False)
        files.write_file(path, f"{text}\n".encode())

    @classmethod
    def load(cls, path: Path) -> Roster:
        text = files.read_text(path)
        try:
            document = json.loads(text, object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{path} is not a roster: {error}.") from None
        match document:
            case {"format": kind, "version": version} if kind == _FORMAT and version != _VERSION:
                raise FormatError(
                    f"{path} has format version {version!r}, and this release reads {_VERSION}. "
                    "Run the same release of fedcomp at every party."
                )
            case {"format": kind, "version": _, "address": str(address), "parties": list(each)} if (
                kind == _FORMAT
            ):
                try:
                    return cls(address, [_party(entry, path) for entry in each], is_stored=True)
                except InvalidValueError as error:
                    raise FormatError(f"{path}: {error.message}") from None
        raise FormatError(f"{path} is not a roster. Make one with `fedcomp roster create`.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A person and a parser could read a repeated key differently."""
    if len(found := dict(pairs)) != len(pairs):
        raise ValueError("a key is repeated")
    return found


def _party(entry: object, path: Path) -> Certificate:
    match entry:
        case {"name": str(name), "role": str(role), "certificate": str(pem)}:
            found = Certificate.parse(pem, f"The certificate of {name!r} in {path}")
            if (found.name, found.role) != (name, role):
                raise FormatError(
                    f"{path} lists {name!r} as a {role!r}, with the certificate of the "
                    f"{found.role} named {found.name}."
                )
            return found
    raise FormatError(f"{path}: each party needs a name, a role and a certificate.")


def show_fingerprint(digest: str) -> str:
    """In groups, to be read aloud."""
    return " ".join(digest[start : start + 8] for start in range(0, len(digest), 8))


def parse_fingerprint(text: str) -> str:
    digest = re.sub(r"[\s:-]", "", text).lower()
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise InvalidValueError(f"{text!r} is not a fingerprint, which has 64 hexadecimal digits.")
    return digest
