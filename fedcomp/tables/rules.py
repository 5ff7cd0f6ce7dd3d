"""What a schema says of one column."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from fedcomp.core.errors import InvalidValueError
from fedcomp.tables import documents as check
from fedcomp.tables.dates import is_format
from fedcomp.tables.spelling import by_value, level_of, loosely, tidy

NUMBER, CATEGORY, DATE, IGNORE = "number", "category", "date", "ignore"
MAX_LEVELS = 200

# What "<5" stands for, as a share of the 5.
BELOW_LIMIT = {"half": 0.5, "limit": 1.0, "zero": 0.0}

OVERRIDE_KEYS = ("from", "missing", "levels", "format", "scale", "below_limit", "above_limit")
COLUMN_KEYS = ("type", "label", "reference", "bounds", "step", *OVERRIDE_KEYS)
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


def _code(value: Any, what: str) -> str:
    if isinstance(value, (bool, str)):
        return level_of(check.text(str(value), what))
    return level_of(check.number(value, what))


def parse_codes(value: Any, what: str) -> tuple[str, ...]:
    listed = value if isinstance(value, (list, tuple)) else [value]
    return tuple(_code(item, f"Each of {what}") for item in check.items(listed, what, MAX_LEVELS))


def parse_levels(value: Any, what: str) -> dict[str, tuple[str, ...]]:
    if isinstance(value, dict):
        levels = {name: parse_codes(own, what) for name, own in check.mapping(value, what).items()}
        codes = [code for own in levels.values() for code in set(own)]
    else:
        codes = list(parse_codes(check.items(value, what, MAX_LEVELS), what))
        levels = {code: (code,) for code in codes}
    if not 0 < len(levels) <= MAX_LEVELS or len(set(codes)) != len(codes):
        raise InvalidValueError(f"{what} should have 1 to {MAX_LEVELS} levels, and no code twice.")
    return levels


def parse_rule(value: Any, what: str, keys: tuple[str, ...]) -> ColumnRule:
    own = check.mapping(value, what, keys)
    levels = parse_levels(own["levels"], f"{what}.levels") if "levels" in own else None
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
        parse_codes(own.get("missing", []), f"{what}.missing"),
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
