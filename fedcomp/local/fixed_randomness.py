"""Warns of random numbers that are drawn while a function is traced, and so become constants.

A draw never meets a traced value, so there is no call to intercept. This reads the function's
bytecode instead, and that of the user's functions that it names, for uses of a generator.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import inspect
import os
import random
import secrets
import sysconfig
import types
import warnings
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from fedcomp.core.errors import TracingWarning

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_NUMPYS_GENERATOR = np.random.random.__self__  # type: ignore[attr-defined,unused-ignore]
# Using one of these counts as a draw, since there is no state to watch.
_SOURCES = (
    *(np.random.default_rng, *_GENERATORS, random.SystemRandom, os.urandom),
    *(secrets.randbelow, secrets.token_bytes),
)
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")
_MESSAGE = (
    "These random numbers are drawn once, while {name} is traced, so every client and call gets "
    "the same ones. For fresh ones, use fc.random in a numpy_computation. If you mean them to "
    "be constants, draw them outside the function."
)


@attrs.frozen
class _Use:
    source: Any
    file: str
    line: int


@contextlib.contextmanager
def warning_of_fixed_draws(function: Any, name: str, *, through_libraries: bool) -> Iterator[None]:
    """Wraps the tracing of `function`.

    With `through_libraries`, any other draw from np.random is reported at the function's top.
    """
    uses = list(_uses_in(function, set()))
    code = getattr(function, "__code__", None)
    if through_libraries and code and not any(use.source is _NUMPYS_GENERATOR for use in uses):
        uses.append(_Use(_NUMPYS_GENERATOR, code.co_filename, code.co_firstlineno))
    before = [_state(use.source) for use in uses]
    yield
    drawn = [
        (use.file, use.line)
        for use, state in zip(uses, before, strict=True)
        if state is None or state != _state(use.source)
    ]
    for file, line in dict.fromkeys(drawn):
        warnings.warn_explicit(_MESSAGE.format(name=name), TracingWarning, file, line)


def _state(source: Any) -> Any:
    """A value that changes with each draw, or None."""
    if isinstance(source, np.random.Generator):
        return repr(source.bit_generator.state)
    if isinstance(source, np.random.RandomState):
        state: Any = source.get_state(legacy=False)
        return state["has_gauss"], [np.asarray(part).tolist() for part in state["state"].values()]
    if isinstance(source, random.Random) and not isinstance(source, random.SystemRandom):
        return source.getstate()
    return None


def _uses_in(function: Any, seen: set[types.FunctionType]) -> Iterator[_Use]:
    given: list[Any] = []
    keywords: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        function, given, keywords = function.func, [*function.args], function.keywords
    if isinstance(function, types.MethodType):
        function, given = function.__func__, [function.__self__, *given]
    if not isinstance(function, types.FunctionType) or function in seen or _is_library(function):
        return
    seen.add(function)
    code = function.__code__
    names = collections.ChainMap(
        keywords, dict(zip(code.co_varnames, given, strict=False)), _closed_over(function)
    )
    for (is_global, first, *attributes), line in _dotted_names(code):
        value = (function.__globals__ if is_global else names).get(first)
        for attribute in attributes:
            if not isinstance(value, _GENERATORS):
                value = _attribute(value, attribute)
        owner = value.__self__ if inspect.isroutine(value) and hasattr(value, "__self__") else value
        if isinstance(owner, _GENERATORS):
            yield _Use(owner, code.co_filename, line)
        elif any(value is source for source in _SOURCES):
            yield _Use(value, code.co_filename, line)
        else:
            yield from _uses_in(value, seen)


def _is_library(function: types.FunctionType) -> bool:
    is_ours = str(function.__module__).partition(".")[0] == "fedcomp"
    file = function.__code__.co_filename
    return is_ours or file.startswith(_LIBRARY_FOLDERS) or "site-packages" in file.split(os.sep)


def _closed_over(function: types.FunctionType) -> dict[str, Any]:
    """The values of a function's default arguments and of its closure."""
    code = function.__code__
    parameters = reversed(code.co_varnames[: code.co_argcount])
    values = dict(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            values[name] = cell.cell_contents
    return values | (function.__kwdefaults__ or {})


def _attribute(owner: Any, name: str) -> Any:
    """Runs none of the user's code, as a property would."""
    if owner is np and name == "random":  # NumPy 2 imports it on first use.
        return np.random
    value = inspect.getattr_static(owner, name, None)
    is_method = isinstance(value, types.FunctionType) and vars(type(owner)).get(name) is value
    return types.MethodType(value, owner) if is_method else value


def _dotted_names(code: types.CodeType) -> list[tuple[list[Any], int]]:
    """Each `a.b.c` as `[is a global, "a", "b", "c"]`, with its line."""
    found: list[tuple[list[Any], int]] = []
    is_open = False
    for step in dis.get_instructions(code):
        if step.opname in _LOADS:
            line = step.positions and step.positions.lineno
            found.append(([step.opname == "LOAD_GLOBAL", step.argval], line or code.co_firstlineno))
            is_open = True
        elif is_open and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            found[-1][0].append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            is_open = False
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return found + [name for each in inner for name in _dotted_names(each)]
