"""Typed results as JSON, and back.

A result is a tree of attrs classes, dicts, lists and plain values. The sites sign it without the
fields that `derive` methods fill in, such as p-values, whose last digits differ between machines.
"""

from __future__ import annotations

import functools
import math
import types
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

import attrs
import numpy as np

from fedcomp.core.errors import FormatError

_T = TypeVar("_T")
# Most of a result is these, and asking attrs about each is slow.
_PLAIN = frozenset([float, int, str, bool, type(None)])
_FORM = "form in JSON"
_OPTIONAL, _INLINE, _SIGNED_ONLY = "optional", "inline", "signed only"


def optional(default: Any = None) -> Any:
    """A field whose key is left out while it has its default."""
    return attrs.field(default=default, metadata={_FORM: _OPTIONAL})


def inline(default: Any = None) -> Any:
    """A field whose own keys stand beside its neighbours'. A dict comes last, and holds numbers."""
    return attrs.field(default=default, metadata={_FORM: _INLINE})


def signed_only(default: Any = None) -> Any:
    """A field that `derive` needs, and that the analyst's JSON leaves out."""
    return attrs.field(default=default, metadata={_FORM: _SIGNED_ONLY})


def to_json(value: Any, *, for_signing: bool = False) -> Any:
    """A number that is not finite becomes None."""
    if type(value) in _PLAIN:
        return None if type(value) is float and not math.isfinite(value) else value
    write = functools.partial(to_json, for_signing=for_signing)
    if attrs.has(type(value)):
        written: dict[str, Any] = {}
        for field in attrs.fields(type(value)):
            item, form = getattr(value, field.name), field.metadata.get(_FORM)
            if form == _INLINE:
                written |= write(item) or {}
            elif form is None or (item != field.default and (for_signing or form == _OPTIONAL)):
                written[field.name] = write(item)
        return written
    if isinstance(value, Mapping):
        return {key: write(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [*map(write, value)]
    if isinstance(value, np.generic):
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def from_json(kind: type[_T], data: Any) -> _T:
    try:
        return typing.cast(_T, _read(kind, data))
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise FormatError(f"These are not results that fedcomp wrote: {error}") from None


_hints = functools.cache(typing.get_type_hints)


def _without_none(kind: Any) -> Any:
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        others = [each for each in typing.get_args(kind) if each is not type(None)]
        return others[0] if len(others) == 1 else Any
    return kind


def _read(kind: Any, data: Any) -> Any:
    if kind is type(data) and kind in _PLAIN:
        return data
    kind = _without_none(kind)
    if data is None or kind is Any:
        return data
    if attrs.has(kind):
        return _read_fields(kind, dict(data))
    if typing.get_origin(kind) is dict:
        return {key: _read(typing.get_args(kind)[1], item) for key, item in data.items()}
    if typing.get_origin(kind) is list:
        return [_read(typing.get_args(kind)[0], item) for item in data]
    if not isinstance(data, (int, float) if kind is float else kind):
        raise TypeError(f"a {kind.__name__} was expected, and there is a {type(data).__name__}")
    return data


def _read_fields(kind: Any, unread: dict[str, Any]) -> Any:
    values = {}
    for field in attrs.fields(kind):
        hint = _without_none(_hints(kind)[field.name])
        if field.metadata.get(_FORM) != _INLINE:
            if field.name in unread:
                values[field.name] = _read(hint, unread.pop(field.name))
        elif not attrs.has(hint):
            numbers = (int, float, type(None))
            values[field.name] = {k: v for k, v in unread.items() if isinstance(v, numbers)}
        elif attrs.fields(hint)[0].name in unread:
            values[field.name] = _read_fields(hint, unread)
    return kind(**values)


def derived(value: _T) -> _T:
    """Calls each part's `derive` method, the innermost first."""
    if type(value) in _PLAIN:
        return value
    made: Any = value
    if attrs.has(type(made)):
        parts = attrs.asdict(made, recurse=False)
        made = attrs.evolve(made, **{name: derived(part) for name, part in parts.items()})
        if hasattr(made, "derive"):
            made = made.derive()
    elif isinstance(made, dict):
        made = {key: derived(item) for key, item in made.items()}
    elif isinstance(made, list):
        made = [*map(derived, made)]
    return typing.cast(_T, made)
