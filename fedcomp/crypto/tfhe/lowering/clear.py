"""Expressions that one party evaluates in the clear, once it has its values."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

# What an expression reads, as bits. No expression reads both CLIENT and HIDDEN.
CLIENT, PUBLIC, HIDDEN, COHORT, _INDEX = 1, 2, 4, 8, 16


class Expr:
    """`function(*args)`; or a variable, with no function; or a constant, which reads nothing."""

    __slots__ = ("args", "function", "reads", "value")

    def __init__(
        self,
        reads: int,
        function: Callable[..., Any] | None = None,
        args: tuple[Expr, ...] = (),
        value: Any = None,
    ) -> None:
        self.reads, self.function, self.args, self.value = reads, function, args, value


Values: TypeAlias = dict[Expr, Any]

# Stands for an int64 array of the values that an encrypted integer might have.
INDEX = Expr(_INDEX)


def constant(value: Any) -> Expr:
    return Expr(0, value=value)


def reads_of(exprs: Iterable[Expr]) -> int:
    reads = 0
    for expr in exprs:
        reads |= expr.reads
    return reads


def one_party_knows(reads: int) -> bool:
    return not (reads & CLIENT and reads & (HIDDEN | COHORT))


def call(function: Callable[..., Any], *args: Expr) -> Expr:
    reads = reads_of(args)
    assert one_party_knows(reads)
    if reads:
        return Expr(reads, function, args)
    with np.errstate(all="ignore"):
        return constant(function(*(arg.value for arg in args)))


def evaluate(exprs: Iterable[Expr], values: Values) -> list[Any]:
    """Adds all that it works out to `values`, which starts with the variables."""
    exprs = list(exprs)
    with np.errstate(all="ignore"):
        for expr in _in_order(exprs, lambda expr: expr in values):
            if expr.function is not None:
                values[expr] = expr.function(*[values[arg] for arg in expr.args])
            else:
                assert not expr.reads, "A party was asked for a value that it does not have."
                values[expr] = expr.value
    return [values[expr] for expr in exprs]


def function_of_index(body: Expr) -> Expr:
    """Returns an expression whose value is `body` as a Python function of INDEX."""
    inner = _in_order([body], lambda expr: not expr.reads & _INDEX)
    used = [body, *(arg for expr in inner for arg in expr.args)]
    free = list(dict.fromkeys(expr for expr in used if not expr.reads & _INDEX))

    def close(*given: Any) -> Callable[[Any], Any]:
        def function(index: Any) -> Any:
            values = {INDEX: index, **dict(zip(free, given, strict=True))}
            return np.broadcast_to(evaluate([body], values)[0], np.shape(index))

        return function

    return call(close, *free)


def _in_order(roots: list[Expr], skip: Callable[[Expr], bool]) -> list[Expr]:
    """Arguments come before their users. A loop, since chains outgrow Python's stack."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        expr, ready = stack.pop()
        if ready:
            order.append(expr)
        elif expr not in seen and not skip(expr):
            seen.add(expr)
            stack.append((expr, True))
            stack.extend((arg, False) for arg in expr.args)
    return order
