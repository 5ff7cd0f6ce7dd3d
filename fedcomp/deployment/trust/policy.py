"""Each role's policy.toml. A missing setting takes its default, and an unknown one is an error."""

from __future__ import annotations

import difflib
import json
import re
import tomllib
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import attrs

from fedcomp.core.errors import FormatError, InvalidValueError
from fedcomp.deployment.trust import files
from fedcomp.deployment.trust.roster import check_address, parse_fingerprint

ANY_DATA = "*"
_VERSION = 2
_PLAN_MIN_ROWS = 5
# Release 0.2.0 wrote these into every site's policy of version 1, so they were nobody's choice.
_OPEN_IN_VERSION_1 = {"require_approval": False, "min_cell": 1}
_DATA_NAME = re.compile(r"\w[\w.-]{0,63}")
_MAX_SECONDS = 20 * 86400  # gRPC counts milliseconds in 31 bits.
_SIZE = re.compile(r"\s*([0-9]{1,9}(?:\.[0-9]+)?)\s*([MGT]i?)B?\s*", re.IGNORECASE)
_UNITS = {"m": 10**6, "g": 10**9, "t": 10**12, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_Check: TypeAlias = Callable[[Any], Any]


def check_data_name(name: str) -> str:
    """With no slash, a name is neither a path nor the name of a stored result."""
    name = unicodedata.normalize("NFC", name)
    if not _DATA_NAME.fullmatch(name):
        raise InvalidValueError(
            f"{name[:80]!r} cannot name a data set. A name is not a path: it has up to 64 letters, "
            "digits, dots, dashes and underscores."
        )
    return name


def _function_name(name: str) -> str:
    module, _, qualified = name.partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), *qualified.split(".")]):
        raise InvalidValueError(f'{name!r} is not an import name, such as "study.model:train".')
    return name


def _flag(value: Any) -> bool:
    if type(value) is not bool:
        raise InvalidValueError(f"It is true or false, without quotes, not {value!r}.")
    return value


def _whole(least: int) -> _Check:
    def check(value: Any) -> int:
        if type(value) is not int or not least <= value < 2**31:
            raise InvalidValueError(f"It is a whole number, at least {least}, not {value!r}.")
        return value

    return check


def _seconds(least: float) -> _Check:
    def check(value: Any) -> float:
        is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
        if not is_number or not least <= value <= _MAX_SECONDS:
            raise InvalidValueError(
                f"It is a number of seconds from {least:g} to {_MAX_SECONDS}, not {value!r}."
            )
        return float(value)

    return check


def parse_size(text: Any) -> int:
    found = _SIZE.fullmatch(text) if isinstance(text, str) else None
    size = round(float(found[1]) * _UNITS[found[2].lower()]) if found else 0
    if not 10**6 <= size < 2**62:
        raise InvalidValueError(
            f'It is a size of at least 1 MB, in quotes, as "16 GB" or "500 MB", not {text!r}.'
        )
    return size


def _size(text: Any) -> Any:
    parse_size(text)
    return text


def _texts(check_item: Callable[[str], str]) -> _Check:
    def check(value: Any) -> tuple[str, ...]:
        if not isinstance(value, (list, tuple)) or not all(type(item) is str for item in value):
            raise InvalidValueError(f'It is a list of quoted texts, as ["a", "b"], not {value!r}.')
        return tuple(map(check_item, value))

    return check


def _setting(default: Any, check: _Check, about: str, example: Any = None) -> Any:
    """`about` is the comment in a new file, where `example` stands in for a default of None."""

    def convert(value: Any, field: attrs.Attribute[Any]) -> Any:
        try:
            return None if value is None and default is None else check(value)
        except InvalidValueError as error:
            raise InvalidValueError(f"`{field.name}` cannot be used. {error.message}") from None

    metadata = {"about": about, "example": example, "convert": convert}
    return attrs.field(default=default, metadata=metadata)


def _protocols() -> Any:
    about = (
        'The protocols from outside fedcomp that plans may use, as "module:Class". Each runs\n'
        "unconfined, and its word is taken for what it protects."
    )
    return _setting((), _texts(_function_name), about)


class _Checked:
    def __attrs_post_init__(self) -> None:
        for field in attrs.fields(type(self)):  # type: ignore[arg-type, misc, unused-ignore]
            value = field.metadata["convert"](getattr(self, field.name), field)
            object.__setattr__(self, field.name, value)


@attrs.frozen(kw_only=True)
class SitePolicy(_Checked):
    data: tuple[str, ...] = _setting(
        (),
        _texts(lambda name: name if name == ANY_DATA else check_data_name(name)),
        'The names of the data sets that plans may read. "*" is any that --data registers.',
    )
    columns: tuple[str, ...] | None = _setting(
        None,
        _texts(lambda name: unicodedata.normalize("NFC", name)),
        "If set, the only columns that anything may read, as the files' own headers name them.",
        example=("age", "sex", "smoker"),
    )
    min_clients: int = _setting(
        3, _whole(1), "The fewest sites, with this one, in any aggregate that it contributes to."
    )
    cohort: tuple[str, ...] | None = _setting(
        None,
        _texts(lambda name: unicodedata.normalize("NFC", name)),
        "If set, the exact sites, with this one, that every sum of this site must hold.",
        example=("Bern", "Graz", "Lyon"),
    )
    min_rows: int | None = _setting(
        None,
        _whole(1),
        "If set, the site adds nothing to a sum for which it has fewer usable rows. If not, it\n"
        f"adds all its rows to a study, and needs {_PLAN_MIN_ROWS} for a plan or to share names.",
        example=10,
    )
    share_names: bool = _setting(
        False,
        _flag,
        "Whether the server may read a table's column names and category levels. It never may\n"
        "where approval is required.",
    )
    allow_clear: bool = _setting(
        False, _flag, "Whether a plan may send values unencrypted. Any value: even whole rows."
    )
    encrypted_maps: bool = _setting(
        False,
        _flag,
        "Whether values may go into a hidden map or a selection. A server that cheats could then\n"
        "read the cohort's histograms, or where the map needs a circuit, every site's values.",
    )
    reuse_keys: bool = _setting(
        False,
        _flag,
        "Whether a sum's key may serve many calls. The site can then encrypt ahead of time, and a\n"
        "server that breaks the protocol once can learn that key. BFV sums then rest on masks.",
    )
    python_functions: tuple[str, ...] = _setting(
        (),
        _texts(_function_name),
        'The Python functions that plans may call, as "module:function". They run unconfined.',
    )
    methods: tuple[str, ...] = _setting(
        (),
        _texts(_function_name),
        'The analyses from outside fedcomp that studies may use, as "module:Class". They run\n'
        "unconfined.",
    )
    require_approval: bool = _setting(
        True,
        _flag,
        "Whether only approved studies and plans run. See `fedcomp review` and `fedcomp approve`.",
    )
    min_cell: int = _setting(5, _whole(1), "The least min_cell that any study may state.")
    approved_plans: tuple[str, ...] | None = _setting(
        None,
        _texts(parse_fingerprint),
        "If set, a plan runs only once `fedcomp approve` has approved it, or if its fingerprint\n"
        "is here. A fingerprint here does not cover the source of the plan's Python functions.",
        example=(),
    )
    pad_seconds: float = _setting(
        0, _seconds(0), "If above 0, each reply or refusal waits for a multiple of this time."
    )
    protocols: tuple[str, ...] = _protocols()
    max_memory: str = _setting("16 GB", _size, "The most memory that one call may take here.")
    max_seconds: float = _setting(
        86400, _seconds(0.001), "The longest that one call may work here, over all its rounds."
    )

    @property
    def needs_approval(self) -> bool:
        return self.require_approval or self.approved_plans is not None

    @property
    def min_rows_of_plans(self) -> int:
        return self.min_rows or _PLAN_MIN_ROWS

    def allows_data(self, name: str) -> bool:
        return name in self.data or ANY_DATA in self.data


@attrs.frozen(kw_only=True)
class KeyHolderPolicy(_Checked):
    min_clients: int = _setting(3, _whole(1), "The fewest sites in any aggregate that is opened.")
    max_openings: int | None = _setting(
        None,
        _whole(0),
        "If set, the most aggregates to open, counted over the whole audit log.",
        example=1000,
    )
    protocols: tuple[str, ...] = _protocols()
    max_memory: str = _setting("16 GB", _size, "The most memory that one call may take here.")


@attrs.frozen(kw_only=True)
class ServerPolicy(_Checked):
    listen: str | None = _setting(
        None,
        check_address,
        "Where to listen, if not at the roster's address.",
        example="0.0.0.0:8443",
    )
    wait: float = _setting(
        60, _seconds(0), "The seconds that a call waits for a party that is not connected."
    )
    timeout: float = _setting(
        3600, _seconds(0.001), "The seconds that a party has for one round, before it drops out."
    )
    quorum: int = _setting(
        1, _whole(1), "The fewest sites that a call goes on with, if more than its min_clients."
    )
    uploads: int = _setting(
        2, _whole(1), "How many large uploads arrive at once. More is faster, and takes memory."
    )
    reuse_keys: bool = _setting(
        False, _flag, "Whether to ask for keys that last. Sites decline unless they set it too."
    )
    keepalive: float = _setting(
        20, _seconds(0.1), "A party from which nothing arrives for twice these seconds is lost."
    )
    max_memory: str = _setting(
        "16 GB", _size, "The largest reply that is read, even if the plan does not limit its size."
    )


Policy: TypeAlias = SitePolicy | KeyHolderPolicy | ServerPolicy
P = TypeVar("P", SitePolicy, KeyHolderPolicy, ServerPolicy)


def _read_settings(path: Path) -> tuple[int, dict[str, Any]]:
    text = files.read_text(path)
    try:
        settings = tomllib.loads(f"{text}\n")  # With a line end, an error names its line.
    except (ValueError, RecursionError) as error:
        curly = ' Use straight quotes (").' if re.search("[“”„‘’]", text) else ""
        raise FormatError(f"{path} is not valid TOML: {error}.{curly}") from None
    version = settings.pop("version", _VERSION)
    if type(version) is not int or not 1 <= version <= _VERSION:
        raise FormatError(
            f"{path} has version {version!r}, and this release reads 1 to {_VERSION}."
        )
    return version, settings


def _unchosen(settings: dict[str, Any], defaults: dict[str, Any]) -> list[str]:
    """The settings that are missing or as in `defaults`. In Python, 1 equals true and 1.0."""
    return [key for key, old in defaults.items() if repr(settings.get(key, old)) == repr(old)]


def upgrade_notices(path: Path, *, is_trial: bool) -> list[str]:
    """Says where a site's policy is not read as it is written."""
    version, settings = _read_settings(path)
    if version > 1 or is_trial or not (changed := _unchosen(settings, _OPEN_IN_VERSION_1)):
        return []
    now = " and ".join(f"{key} = {_toml(getattr(SitePolicy(), key))}" for key in changed)
    return [
        f"{path} has version = 1, whose defaults left the data open, so this site runs with {now}. "
        f"To have the file read as it is written, set version = {_VERSION}."
    ]


def load_policy(path: Path, kind: type[P], *, is_trial: bool = False) -> P:
    """`is_trial` says that the roster's address is loopback, where an open policy stays open."""
    version, settings = _read_settings(path)
    if version == 1 and kind is SitePolicy:
        unchosen = _unchosen(settings, {**_OPEN_IN_VERSION_1, "min_rows": _PLAN_MIN_ROWS})
        settings = {key: value for key, value in settings.items() if key not in unchosen}
        if is_trial:
            settings = {**_OPEN_IN_VERSION_1, **settings}
    known = attrs.fields_dict(kind)
    for name in settings:
        if name not in known:
            close = difflib.get_close_matches(name.lower(), known, 1)
            hint = f"Did you mean {close[0]}?" if close else f"It can have: {', '.join(known)}."
            raise FormatError(f"{path} has an unknown setting, {name!r}. {hint}")
    try:
        return kind(**settings)
    except InvalidValueError as error:
        raise FormatError(f"{path}: {error.message}") from None


def format_policy(policy: Policy, *, comments: bool = True) -> str:
    blocks = [f"version = {_VERSION}"] if comments else []
    for field in attrs.fields(type(policy)):
        value = getattr(policy, field.name)
        lines = [f"# {line}" for line in field.metadata["about"].split("\n")] if comments else []
        if value is not None:
            lines.append(f"{field.name} = {_toml(value)}")
        elif comments:
            lines.append(f"# {field.name} = {_toml(field.metadata['example'])}")
        else:
            lines.append(f"# {field.name} is not set")
        blocks.append("\n".join(lines))
    return ("\n\n" if comments else "\n").join(blocks) + "\n"


def _toml(value: Any) -> str:
    """JSON and TOML spell numbers, booleans, strings and their lists alike."""
    is_whole = isinstance(value, float) and value.is_integer()
    return json.dumps(int(value) if is_whole else value, ensure_ascii=False)
