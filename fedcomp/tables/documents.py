"""Strict checks on parsed JSON and TOML, which may come from another party."""

from __future__ import annotations

import difflib
import json
from collections.abc import Collection, Iterable
from typing import Any

from fedcomp.core.errors import InvalidValueError
from fedcomp.tables.spelling import LARGEST

MAX_CHARACTERS = 2**21
MAX_TEXT = 500


def suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), 1)
    return f" Did you mean {close[0]!r}?" if close else ""


def parse_json(text: str, what: str, longest: int = MAX_CHARACTERS) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) != len(pairs):
            raise ValueError("a key is repeated")
        return result

    if len(text) > longest:
        raise InvalidValueError(f"{what} is longer than {longest:,} characters.")
    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(f"{what} is not valid JSON: {error}.") from None


def mapping(value: Any, what: str, keys: Collection[str] | None = None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidValueError(f"{what} should be a table of keys and values.")
    for key in value:
        text(key, f"A key of {what}")
        if keys is not None and key not in keys:
            hint = suggestion(key, keys) or f" It takes: {', '.join(keys)}."
            raise InvalidValueError(f"{what} has the unknown key {key!r}.{hint}")
    return value


def items(value: Any, what: str, most: int) -> list[Any]:
    if not isinstance(value, (list, tuple)) or len(value) > most:
        raise InvalidValueError(f"{what} should be a list of at most {most:,} items.")
    return list(value)


def text(value: Any, what: str) -> str:
    if not isinstance(value, str) or not value.strip() or len(value) > MAX_TEXT:
        raise InvalidValueError(f"{what} should be text of 1 to {MAX_TEXT} characters.")
    return value


def texts(value: Any, what: str, most: int) -> tuple[str, ...]:
    return tuple(text(item, f"Each of {what}") for item in items(value, what, most))


def number(value: Any, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not abs(value) <= LARGEST:
        raise InvalidValueError(f"{what} should be a finite number.")
    return float(value)


def choice(value: Any, what: str, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise InvalidValueError(f"{what} should be one of {', '.join(map(repr, options))}.")
    return value
