"""A kit: the folder that holds all that one party needs to take part."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import attrs

from fedcomp.core.errors import CryptoError, InvalidValueError
from fedcomp.crypto.sealing import Identity
from fedcomp.crypto.tags import derive_key
from fedcomp.deployment.trust import files
from fedcomp.deployment.trust.certificates import (
    KEYHOLDER,
    SERVER,
    SITE,
    Certificate,
    PrivateKeys,
    check_name,
    now,
)
from fedcomp.deployment.trust.passphrases import passphrase_of
from fedcomp.deployment.trust.policy import (
    ANY_DATA,
    KeyHolderPolicy,
    P,
    Policy,
    ServerPolicy,
    SitePolicy,
    format_policy,
    load_policy,
    upgrade_notices,
)
from fedcomp.deployment.trust.roster import Roster
from fedcomp.plans.roles import keyholder_names

KEYS, CERTIFICATE, ROSTER, POLICY = "keys.pem", "certificate.pem", "roster.json", "policy.toml"
AUDIT_LOG, PLANS = "audit.jsonl", "plans"

_PRIVATE_FOLDER = 0o700
_EXPIRY_NOTICE = datetime.timedelta(days=30)
_RENEW = "Its owner runs `fedcomp identity KIT --renew`, and everyone installs the new roster."
_DEFAULTS: dict[str, Policy] = {
    SERVER: ServerPolicy(),
    KEYHOLDER: KeyHolderPolicy(),
    SITE: SitePolicy(),
}
_TRIAL_SITE = SitePolicy(
    data=(ANY_DATA,), share_names=True, encrypted_maps=True, require_approval=False, min_cell=1
)


@attrs.frozen(eq=False, slots=False)
class Kit:
    """`certificate` is the roster's copy, so a renewal takes effect with the next roster."""

    folder: Path
    keys: PrivateKeys
    certificate: Certificate
    roster: Roster

    @classmethod
    def load(cls, folder: str | os.PathLike[str], role: str) -> Kit:
        folder = Path(folder)
        keys, own = load_identity(folder)
        if own.role != role:
            raise InvalidValueError(f"{folder} is the kit of a {own.role}, not of a {role}.")
        if not (folder / ROSTER).exists():
            raise InvalidValueError(f"{folder} has no roster yet. Run `fedcomp roster install`.")
        roster = Roster.load(folder / ROSTER)
        kit = cls(folder, keys, _listed(own, roster), roster)
        for party in (kit.certificate, roster.by_name[SERVER]):
            if objection := party.objection():
                raise CryptoError(f"{objection} {_RENEW}")
        return kit

    @property
    def name(self) -> str:
        return self.certificate.name

    @functools.cached_property
    def identity(self) -> Identity:
        return self.keys.identity(self.name)

    @property
    def salt(self) -> bytes:
        """A secret that lasts as long as the kit's keys do, and says nothing of them."""
        return derive_key(self.identity.unsealing_key.private_bytes_raw(), "the kit's salt")

    def policy(self, kind: type[P]) -> P:
        return load_policy(self.folder / POLICY, kind, is_trial=self.roster.is_trial)

    def upgrade_notices(self) -> list[str]:
        return upgrade_notices(self.folder / POLICY, is_trial=self.roster.is_trial)

    def notices(self) -> list[str]:
        """What will soon stop a party from joining, or already does."""
        return self.roster.name_clashes() + [
            party.objection()
            or f"The certificate of {party.name} expires on {party.expires:%Y-%m-%d}."
            for party in self.roster.parties
            if party.objection() or party.expires - now() < _EXPIRY_NOTICE
        ]


def read_certificate(path: Path) -> Certificate:
    return Certificate.parse(files.read_text(path), str(path))


def load_identity(folder: Path) -> tuple[PrivateKeys, Certificate]:
    path = folder / KEYS
    if not path.is_file():
        raise InvalidValueError(
            f"{folder} is not a kit: it has no {KEYS}. A kit is one party's folder, from "
            "`fedcomp identity` or inside the folder from `fedcomp provision`."
        )
    if path.stat().st_mode & 0o077:
        raise InvalidValueError(
            f"{path} is open to other users. Run: chmod 600 {shlex.quote(str(path))}"
        )
    keys = PrivateKeys.parse(files.read_text(path), str(path), lambda: passphrase_of(path))
    own = read_certificate(folder / CERTIFICATE)
    if own.keys != keys.public:
        raise CryptoError(f"{folder / CERTIFICATE} does not belong to the keys in {path}.")
    return keys, own


def _listed(own: Certificate, roster: Roster) -> Certificate:
    listed = roster.by_name.get(own.name)
    if listed is None:
        raise InvalidValueError(f"{own.name} is not on the roster.")
    if listed.keys != own.keys:
        raise CryptoError(
            f"The roster lists other keys for {own.name} than this kit's. Do not use it, and ask "
            "whoever made it."
        )
    return listed


def _require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InvalidValueError(
            f"{folder} is in use, and keys are never overwritten. Pick another."
        )


def create_kit(
    folder: Path, name: str, role: str, expires: datetime.datetime, passphrase: str | None = None
) -> Certificate:
    """Makes a party's keys and default policy. The kit is complete once it has a roster."""
    _require_empty(folder)
    keys = PrivateKeys.generate()
    certificate = keys.certify(name, role, expires)
    with _all_or_nothing([folder]):
        _write_kit(folder, keys.to_pem(passphrase), certificate, _DEFAULTS[role])
    return certificate


@contextlib.contextmanager
def _all_or_nothing(folders: Sequence[Path]) -> Iterator[None]:
    """The folders are empty. Half a kit would be no use, and could not be made again there."""
    new = {path for folder in folders for path in (folder, *folder.parents) if not path.exists()}
    try:
        yield
    except BaseException:
        for folder in folders:
            with contextlib.suppress(OSError):
                for name in (KEYS, CERTIFICATE, POLICY, ROSTER):
                    (folder / name).unlink(missing_ok=True)
        for folder in sorted(new, reverse=True):  # A folder comes before its parent.
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise


def _write_kit(folder: Path, keys: bytes, certificate: Certificate, policy: Policy) -> None:
    folder.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)
    folder.chmod(_PRIVATE_FOLDER)
    files.write_file(folder / KEYS, keys, files.PRIVATE)
    files.write_file(folder / CERTIFICATE, certificate.pem.encode())
    files.write_file(folder / POLICY, format_policy(policy).encode())


def renew(folder: Path, expires: datetime.datetime) -> Certificate:
    keys, own = load_identity(folder)
    certificate = keys.certify(own.name, own.role, expires)
    files.write_file(folder / CERTIFICATE, certificate.pem.encode())
    return certificate


def set_passphrase(folder: Path, ask_new: Callable[[], str | None]) -> None:
    """`ask_new` is called once the old passphrase has opened the keys. None removes it."""
    keys, _ = load_identity(folder)
    files.write_file(folder / KEYS, keys.to_pem(ask_new()), files.PRIVATE)


def install_roster(folder: Path, roster: Roster, fingerprint: str) -> None:
    if roster.fingerprint != fingerprint:
        raise CryptoError(
            "The roster does not have that fingerprint, so it is not the one that the other "
            "parties agreed on. It was not installed."
        )
    _listed(load_identity(folder)[1], roster)
    roster.save(folder / ROSTER)


def provision(
    folder: Path,
    address: str,
    sites: Sequence[str],
    expires: datetime.datetime,
    keyholders: int = 1,
) -> Roster:
    """Makes every party's kit, all or none. Sites' policies are open only on loopback."""
    parties = [
        (SERVER, SERVER),
        *((name, KEYHOLDER) for name in keyholder_names(keyholders)),
        *((check_name(n, SITE), SITE) for n in sites),
    ]
    keys = [PrivateKeys.generate() for _ in parties]
    certificates = [own.certify(*party, expires) for own, party in zip(keys, parties, strict=True)]
    roster = Roster(address, certificates)
    for certificate in certificates:
        _require_empty(folder / certificate.name)
    with _all_or_nothing([folder / certificate.name for certificate in certificates]):
        for private, certificate in zip(keys, certificates, strict=True):
            is_open = certificate.role == SITE and roster.is_trial
            policy = _TRIAL_SITE if is_open else _DEFAULTS[certificate.role]
            _write_kit(folder / certificate.name, private.to_pem(), certificate, policy)
            roster.save(folder / certificate.name / ROSTER)
    return roster
