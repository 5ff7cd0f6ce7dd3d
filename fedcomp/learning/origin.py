"""What a run in a directory was made from, so that `fit` does not take it for another."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import inspect
import json
import textwrap
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from fedcomp.learning.arrays import Arrays
from fedcomp.learning.files import VERSION, check_manifest, reading, replacing
from fedcomp.learning.recipe import differences
from fedcomp.learning.trainers import Trainer

_FORM = "fedcomp run"
_NAMED = 3


@attrs.frozen
class Origin:
    """Digests or plain values, by the words with which an error names each.

    `code` and `weights` make a run what it is. `settings` may change between its rounds.
    """

    code: dict[str, str]
    weights: dict[str, str]
    settings: dict[str, str]

    @classmethod
    def of(cls, train: Callable[..., Any], weights: Arrays, settings: dict[str, Any]) -> Origin:
        code, constants = {}, {}
        parts = train.parts if isinstance(train, Trainer) else {"train": train}
        for name, value in _expanded(parts, set()):
            if callable(value):
                code[f"the code of `{name}`"] = _digest(_source_of(value))
            else:
                constants[f"`{name}`"] = value
        described = {name: _digest(value) for name, value in (constants | settings).items()}
        return cls(code, {name: _digest(array) for name, array in weights.items()}, described)

    def save(self, path: Path) -> None:
        with replacing(path) as file:
            stored = {"format": _FORM, "version": VERSION, **attrs.asdict(self)}
            file.write(json.dumps(stored, indent=1).encode() + b"\n")

    @classmethod
    def load(cls, path: Path) -> Origin:
        with reading(path) as file:
            check_manifest(path, stored := json.load(file), _FORM)
            return cls(*(dict(stored.get(name)) for name in attrs.fields_dict(cls)))

    def changes_since(self, earlier: Origin, train: Any, *, with_settings: bool) -> list[str]:
        changes = [name for name, _, _ in differences(earlier.code, self.code)]
        weights = [name for name, _, _ in differences(earlier.weights, self.weights)]
        if weights and isinstance(train, Trainer):
            first, second = train.initial_weights(), train.weights_of_another_build()
            built = {name: _digest(array) for name, array in first.items()}
            drawn = {n for n in first if self.weights.get(n) == built[n] != _digest(second[n])}
            weights = [name for name in weights if name not in drawn]
        if weights:
            more = f" and {len(weights) - _NAMED} more" if len(weights) > _NAMED else ""
            changes.append(f"the initial weights ({', '.join(weights[:_NAMED])}{more})")
        if with_settings:
            changes += [name for name, _, _ in differences(earlier.settings, self.settings)]
        return changes


def _expanded(values: Mapping[str, Any], seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Yields functions and constants, and those that the functions use from their own module."""
    for name, value in values.items():
        if isinstance(value, int | float | str):
            yield name, value
        elif callable(value) and id(value) not in seen:
            seen.add(id(value))
            yield name, value
            used = _expanded(_used_by(value), seen)
            yield from ((f"{name}.{inner}", each) for inner, each in used)


def _used_by(function: Any) -> dict[str, Any]:
    if isinstance(function, Trainer):
        return function.parts
    if isinstance(function, functools.partial):
        arguments = {str(index): value for index, value in enumerate(function.args)}
        return {"function": function.func, **arguments, **function.keywords}
    if not inspect.isfunction(function):
        return {}
    try:
        found = inspect.getclosurevars(function)
    except ValueError:  # A variable of the enclosing function has no value yet.
        return {}
    own = {
        name: value
        for name, value in found.globals.items()
        if not callable(value) or getattr(value, "__module__", None) == function.__module__
    }
    return {**own, **found.nonlocals}


def _source_of(function: Any) -> str:
    """Without comments or layout. A library's function goes by its name, whatever its release."""
    named = function if hasattr(function, "__qualname__") else type(function)
    source = named.__qualname__
    with contextlib.suppress(OSError, TypeError, SyntaxError):
        if "-packages" not in inspect.getfile(named) and not isinstance(function, Trainer):
            source = textwrap.dedent(inspect.getsource(named))
            tree: Any = ast.parse(source).body[0]
            tree.decorator_list = []  # A trainer's options are among the settings.
            source = ast.unparse(tree)
    return str(source)


def _digest(value: Any) -> str:
    digest = hashlib.sha256()
    for part in _parts_of(value):
        digest.update(part)
    return digest.hexdigest()[:16]


def _parts_of(value: Any) -> Iterator[Any]:
    if attrs.has(type(value)):
        value = [type(value).__name__, attrs.asdict(value, recurse=False)]
    if isinstance(value, int | float | str | bytes | None):
        yield repr(value).encode()
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _parts_of(item)
    elif isinstance(value, np.ndarray | np.generic):
        is_text = value.dtype.hasobject
        yield repr(value.tolist()).encode() if is_text else value.tobytes()
    else:
        yield type(value).__name__.encode()
