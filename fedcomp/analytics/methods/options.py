"""The fields of a method. Each is a flag of its command, a key in a study file, and a keyword."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any

import attrs
import numpy as np

from fedcomp.core.errors import InvalidValueError

_OPTION = "option"
TEXT, SWITCH, NAMES, NUMBERS, RANGE = "text", "switch", "names", "numbers", "range"
NUMBER, PAIRS, NUMBER_PAIRS = "number", "pairs", "number pairs"


@attrs.frozen
class Option:
    """With no `help`, it has no flag. One that is `cosmetic` needs no approval to change.

    One that is `parsed` counts for an approval by what it means, and not by how it is spelled.
    """

    form: str
    help: str = ""
    metavar: str | None = None
    choices: Callable[[], Collection[str]] | None = None
    required: bool = False
    cosmetic: bool = False
    parsed: bool = False


def option_of(field: attrs.Attribute[Any]) -> Option:
    found: Option = field.metadata.get(_OPTION, Option(TEXT))
    return found


def _field(option: Option, default: Any, wanted: str, convert: Callable[[Any], Any]) -> Any:
    """`convert` gives None for a value that it cannot take."""

    def check(instance: Any, field: attrs.Attribute[Any], value: Any) -> None:
        if value is None and default is None and not option.required:
            return
        if value is None:
            raise InvalidValueError(f"The analysis needs `{field.name}`.")
        if (converted := convert(value)) is None:
            raise InvalidValueError(f"`{field.name}` is {wanted}.")
        if option.choices and converted not in option.choices():
            raise InvalidValueError(f"`{field.name}` is one of: {', '.join(option.choices())}.")
        object.__setattr__(instance, field.name, converted)

    return attrs.field(default=default, validator=check, metadata={_OPTION: option})


def text(
    help: str = "", metavar: str | None = None, default: str | None = None, **more: Any
) -> Any:
    option = Option(TEXT, help, metavar, **more)
    return _field(option, default, "text", lambda value: value if isinstance(value, str) else None)


def count_or_text(help: str, metavar: str) -> Any:
    """A whole number is kept as text, so that it means the same in a flag and in a file."""

    def convert(value: Any) -> str | None:
        return str(value) if isinstance(value, (str, numbers.Integral)) else None

    return _field(Option(TEXT, help, metavar), None, "a whole number or text", convert)


def expression(help: str, metavar: str | None = None, **more: Any) -> Any:
    """A column, a condition or a formula."""
    return text(help, metavar, parsed=True, **more)


def switch(help: str = "", default: bool = False, **more: Any) -> Any:
    def convert(value: Any) -> bool | None:
        return bool(value) if isinstance(value, (int, np.bool_)) and value in (0, 1) else None

    return _field(Option(SWITCH, help, **more), default, "true or false", convert)


def _listed(value: Any, is_item: Callable[[Any], bool]) -> tuple[Any, ...] | None:
    listed = [value] if is_item(value) else value
    return tuple(listed) if isinstance(listed, Collection) and all(map(is_item, listed)) else None


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def names(help: str, default: tuple[str, ...] | None = (), **more: Any) -> Any:
    def convert(value: Any) -> tuple[str, ...] | None:
        return _listed(value, lambda item: isinstance(item, str))

    wanted = 'a list of names, such as ["age", "sex"]'
    return _field(Option(NAMES, help, "A,B", **more), default, wanted, convert)


def _floats(value: Any) -> tuple[float, ...] | None:
    listed = _listed(value, _is_number)
    return listed and tuple(map(float, listed))


def number(
    help: str,
    metavar: str,
    default: float | None = None,
    *,
    within: tuple[float, float] | None = None,
    whole: bool = False,
) -> Any:
    def convert(value: Any) -> float | None:
        if not _is_number(value) or (within and not within[0] <= value <= within[1]):
            return None
        return float(value) if not whole else int(value) if value % 1 == 0 else None

    wanted = "a whole number" if whole else "a number"
    wanted += f" from {within[0]:g} to {within[1]:g}" if within else ""
    help += f" (default: {default:g})" if help and default is not None else ""
    return _field(Option(NUMBER, help, metavar), default, wanted, convert)


def number_list(help: str, metavar: str) -> Any:
    return _field(Option(NUMBERS, help, metavar), (), "a list of numbers", _floats)


def number_range(help: str) -> Any:
    def convert(value: Any) -> tuple[float, ...] | None:
        return listed if (listed := _floats(value)) and len(listed) == 3 else None

    return _field(Option(RANGE, help, "LOW:HIGH:STEP"), None, "(low, high, step)", convert)


def pairs(help: str, metavar: str, form: str = PAIRS) -> Any:
    """A table by column."""

    def convert(value: Any) -> dict[str, Any] | None:
        if not isinstance(value, Mapping):
            return None
        return {k: v.item() if isinstance(v, np.generic) else v for k, v in value.items()}

    return _field(Option(form, help, metavar), attrs.Factory(dict), "a table", convert)
