"""What the columns of a study mean, and where a site's file departs from that."""

from __future__ import annotations

import codecs
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from fedcomp.core.errors import InvalidValueError
from fedcomp.core.text import decode
from fedcomp.tables import documents as check
from fedcomp.tables.dates import is_format
from fedcomp.tables.limits import MAX_COLUMNS
from fedcomp.tables.spelling import by_value, level_of, loosely, name_key, tidy

NUMBER, CATEGORY, DATE, IGNORE = "number", "category", "date", "ignore"
MAX_LEVELS = 200
# What a study file has beside its schema.
STUDY_KEYS = ("study", "include", "derive", "analyses", "attached")
# In characters, with the files that are attached to it.
LONGEST_STUDY = 13 * 2**20

# What "<5" stands for, as a share of the 5.
BELOW_LIMIT = {"half": 0.5, "limit": 1.0, "zero": 0.0}

_FILE_KEYS = ("names", "decimal", "encoding", "sheet", "rows", "missing", "columns")
_OVERRIDE_KEYS = ("from", "missing", "levels", "format", "scale", "below_limit", "above_limit")
_COLUMN_KEYS = ("type", "label", "reference", "bounds", "step", *_OVERRIDE_KEYS)
_NUMBER_KEYS = ("scale", "below_limit", "above_limit")


@attrs.frozen
class ColumnRule:
    """`levels` maps each level to the codes that stand for it in a file."""

    type: str | None = None
    label: str | None = None
    source: str | None = None
    missing: tuple[str, ...] = ()
    levels: Mapping[str, tuple[str, ...]] | None = None
    reference: str | None = None
    bounds: tuple[float, float] | None = None
    step: float | None = None
    format: str | None = None
    scale: float | None = None
    below_limit: str | None = None
    above_limit: str | None = None

    def level_named(self, value: str) -> str | None:
        """Finds a level by its name, or else by one of its codes, or else in another case."""
        levels, code = self.levels or {}, level_of(value)
        for found in (
            [name for name in levels if name in (value, code)],
            [name for name, codes in levels.items() if code in codes],
            [n for n, codes in levels.items() if loosely(code) in map(loosely, (n, *codes))],
            [n for n, codes in levels.items() if by_value(code) in map(by_value, codes)],
        ):
            if len(found) == 1:
                return found[0]
        return None


_NO_RULE = ColumnRule()


class Schema:
    """A checked schema. `document` is its JSON form, which docs/tables.md describes."""

    def __init__(self, document: Mapping[str, Any] | None = None, what: str = "The schema") -> None:
        self.document = own = check.mapping(
            {} if document is None else document, what, (*_FILE_KEYS, "absent", "id", "sites")
        )
        self.names = tuple(
            map(tidy, check.texts(own.get("names", []), f"{what}: names", MAX_COLUMNS))
        )
        if len(set(map(name_key, self.names))) != len(self.names):
            raise InvalidValueError(f"{what}: names has a name twice.")
        self.absent = check.texts(own.get("absent", []), f"{what}: absent", MAX_COLUMNS)
        self.decimal: str | None = own.get("decimal")
        if "decimal" in own:
            check.choice(self.decimal, f"{what}: decimal", (".", ","))
        self.id, self.encoding, self.sheet = (
            check.text(own[key], f"{what}: {key}") if key in own else None
            for key in ("id", "encoding", "sheet")
        )
        if self.encoding is not None and not _keeps_lines(self.encoding):
            raise InvalidValueError(
                f'{what}: encoding should be a name such as "utf-8", "cp1250" or "shift_jis".'
            )
        self.rows = _rows(own["rows"], f"{what}: rows") if "rows" in own else None
        self.missing = _codes(own.get("missing", []), f"{what}: missing")
        columns = check.mapping(own.get("columns", {}), f"{what}: columns")
        if len(set(map(name_key, columns))) != len(columns):
            raise InvalidValueError(f"{what}: two columns differ only in case or spacing.")
        self._declared = {name_key(name): name for name in (*self.names, *columns)}
        self.columns = {
            name: _rule(rule, f"{what}: columns.{name}", _COLUMN_KEYS)
            for name, rule in columns.items()
        }
        self.sites = check.mapping(own.get("sites", {}), f"{what}: sites")
        for site, override in self.sites.items():
            self._check_override(override, f"{what}: sites.{site}")

    def _check_override(self, override: Any, what: str) -> None:
        check.mapping(override, what, (*_FILE_KEYS, "absent"))
        for name, rule in Schema(override, what).columns.items():
            check.mapping(override["columns"][name], f"{what}.columns.{name}", _OVERRIDE_KEYS)
            if rule.levels and not rule.levels.keys() <= (self.rule(name).levels or {}).keys():
                raise InvalidValueError(
                    f"{what}.columns.{name} gives codes for levels that columns.{name} lacks."
                )

    def declared_name(self, name: str) -> str | None:
        return self._declared.get(name_key(name))

    def rule(self, name: str) -> ColumnRule:
        return self.columns.get(self.declared_name(name) or name, _NO_RULE)

    def is_id(self, name: str) -> bool:
        """Also under another name, at any site."""
        return (patient := self.id) is not None and any(
            name_key(schema.rule(name).source or name)
            == name_key(schema.rule(patient).source or patient)
            for schema in (self, *map(self.at, self.sites))
        )

    def at(self, site: str) -> Schema:
        """Returns the schema with one site's overrides in place, and no other site's."""
        override = self.sites.get(site, {})
        columns = dict(self.document.get("columns", {}))
        for name, rule in override.get("columns", {}).items():
            name = self.declared_name(name) or name
            columns[name] = {**columns.get(name, {}), **rule}
            if "levels" in rule:  # The order of the levels is the same at every site.
                codes = _levels(rule["levels"], name)
                columns[name]["levels"] = {
                    n: codes.get(n, ()) for n in self.rule(name).levels or {}
                }
                columns[name].pop("reference", None)
        return Schema({**self.document, **override, "columns": columns, "sites": {}})

    def with_rules(self, rules: Mapping[str, Mapping[str, Any]]) -> Schema:
        columns = dict(self.document.get("columns", {}))
        for name, rule in rules.items():
            name = self.declared_name(name) or name
            columns[name] = {**columns.get(name, {}), **rule}
        return Schema({**self.document, "columns": columns})


def _keeps_lines(encoding: str) -> bool:
    """An encoding that moved the line ends could pass patients' rows off as a column's name."""
    plain = b'\r\n\t,;|" +-.09AZaz\\n'
    try:
        is_wide = codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))
        return is_wide or plain.decode(encoding).replace("¥", "\\") == plain.decode()
    except (LookupError, ValueError):
        return False


def _rows(value: Any, what: str) -> tuple[int, int]:
    """The first line and the last. A negative last counts from the end, which is -1."""
    ends = [*value, -1][:2] if isinstance(value, (list, tuple)) and 0 < len(value) <= 2 else []
    if not ends or any(type(end) is not int or abs(end) >= 2**31 for end in ends):
        raise InvalidValueError(f"{what} should be [first line, last line], or [first line].")
    if ends[0] < 1 or 0 <= ends[1] < ends[0]:
        raise InvalidValueError(f"{what} should start at line 1 or later, and end after it starts.")
    return ends[0], ends[1]


def _code(value: Any, what: str) -> str:
    if isinstance(value, (bool, str)):
        return level_of(check.text(str(value), what))
    return level_of(check.number(value, what))


def _codes(value: Any, what: str) -> tuple[str, ...]:
    listed = value if isinstance(value, (list, tuple)) else [value]
    return tuple(_code(item, f"Each of {what}") for item in check.items(listed, what, MAX_LEVELS))


def _levels(value: Any, what: str) -> dict[str, tuple[str, ...]]:
    if isinstance(value, dict):
        levels = {name: _codes(own, what) for name, own in check.mapping(value, what).items()}
        codes = [code for own in levels.values() for code in set(own)]
    else:
        codes = list(_codes(check.items(value, what, MAX_LEVELS), what))
        levels = {code: (code,) for code in codes}
    if not 0 < len(levels) <= MAX_LEVELS or len(set(codes)) != len(codes):
        raise InvalidValueError(f"{what} should have 1 to {MAX_LEVELS} levels, and no code twice.")
    return levels


def _rule(value: Any, what: str, keys: tuple[str, ...]) -> ColumnRule:
    own = check.mapping(value, what, keys)
    levels = _levels(own["levels"], f"{what}.levels") if "levels" in own else None
    bounds = step = None
    if "bounds" in own:
        ends = [check.number(end, f"Each of {what}.bounds") for end in _pair(own["bounds"], what)]
        if ends[0] > ends[1]:
            raise InvalidValueError(f"{what}.bounds has its low above its high.")
        bounds = (ends[0], ends[1])
    if "step" in own and (step := check.number(own["step"], f"{what}.step")) <= 0:
        raise InvalidValueError(f"{what}.step should be positive.")
    if "scale" in own and check.number(own["scale"], f"{what}.scale") <= 0:
        raise InvalidValueError(f"{what}.scale should be positive.")
    for key, options in (("below_limit", BELOW_LIMIT), ("above_limit", ("limit",))):
        if key in own:
            check.choice(own[key], f"{what}.{key}", options)
    if "format" in own and not is_format(check.text(own["format"], f"{what}.format")):
        raise InvalidValueError(
            f'{what}.format should give a year, a month and a day, as "%d/%m/%Y" does.'
        )
    is_number = any(key in own for key in ("bounds", "step", *_NUMBER_KEYS))
    kind = CATEGORY if levels or "reference" in own else NUMBER if is_number else None
    if "type" in own:
        given = check.choice(own["type"], f"{what}.type", (NUMBER, CATEGORY, DATE, IGNORE))
        if given in (NUMBER, DATE) and kind == CATEGORY:
            raise InvalidValueError(f"{what} is a {given}, so it has no levels and no reference.")
        kind = given
    if "format" in own and (kind := kind or DATE) not in (DATE, IGNORE):
        raise InvalidValueError(f"{what} is a {kind}, and only a date has a format.")
    for key in (*_NUMBER_KEYS, "bounds", "step") if kind == DATE else _NUMBER_KEYS:
        if key in own and kind in (CATEGORY, DATE):
            raise InvalidValueError(f"{what} is a {kind}, so it has no {key}.")
    rule = ColumnRule(
        kind,
        tidy(check.text(own["label"], f"{what}.label")) if "label" in own else None,
        check.text(own["from"], f"{what}.from") if "from" in own else None,
        _codes(own.get("missing", []), f"{what}.missing"),
        levels,
        _code(own["reference"], f"{what}.reference") if "reference" in own else None,
        bounds,
        step,
        own.get("format"),
        own.get("scale"),
        own.get("below_limit"),
        own.get("above_limit"),
    )
    if levels and rule.reference and rule.level_named(rule.reference) is None:
        raise InvalidValueError(f"{what}.reference is not one of its levels.")
    if any(code in rule.missing for codes in (levels or {}).values() for code in codes):
        raise InvalidValueError(f"{what} has a code that is both a level and missing.")
    return rule


def _pair(value: Any, what: str) -> list[Any]:
    if not isinstance(value, (list, tuple)) or len(value) != 2:
        raise InvalidValueError(f"{what}.bounds should be [low, high].")
    return list(value)


def load_schema(source: Schema | Mapping[str, Any] | str | os.PathLike[str] | None) -> Schema:
    """Reads a TOML or JSON file, or checks a dict of the same form. It may be a study file."""
    if isinstance(source, Schema):
        return source
    document, what = read_document(source)
    return Schema({key: item for key, item in document.items() if key not in STUDY_KEYS}, what)


def read_document(
    source: Mapping[str, Any] | str | os.PathLike[str] | None,
) -> tuple[dict[str, Any], str]:
    """Returns a schema or study file unchecked, and what to call it in errors."""
    if source is None or isinstance(source, Mapping):
        return dict(source or {}), "The schema"
    if (text := decode(Path(source).read_bytes())) is None:
        raise InvalidValueError(f"{source} is not a schema in TOML or JSON: it is not text.")
    try:
        is_json = text.lstrip().startswith("{")
        document = (
            check.parse_json(text, str(source), LONGEST_STUDY) if is_json else tomllib.loads(text)
        )
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidValueError(f"{source} is not a schema in TOML or JSON: {error}") from None
    if not text.strip():
        raise InvalidValueError(f"{source} is empty, so it is no schema.")
    return check.mapping(document, str(source)), str(source)
