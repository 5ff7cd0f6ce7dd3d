"""Finds a map's form, and the programs with which each party works out its factors.

Each value that reads both a client's data and a hidden value gets a table, if it has one, and a
polynomial: either that table's, or one made from its operands'. The shorter of the two is kept.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import attrs
import numpy as np

from fedcomp.core.ranges import Range
from fedcomp.core.types import DType, TensorType
from fedcomp.crypto.separable.expansion import Expansion
from fedcomp.crypto.separable.forms import Form, Result
from fedcomp.crypto.separable.graph import Graph, Reads, is_elementwise
from fedcomp.crypto.separable.polynomials import NotPolynomialError, Polynomial, Polynomials
from fedcomp.crypto.separable.tables import Table, Tables
from fedcomp.crypto.separable.terms import Factor, NotSeparableError, Term, span_of
from fedcomp.crypto.separable.zeros import Zeros
from fedcomp.local.tensor import Op, TensorProgram, value_ranges

_T = TypeVar("_T")
_READS = {"client": Reads.CLIENT, "public": Reads.NOTHING, "hidden": Reads.HIDDEN}


class Part(NamedTuple):
    """A program that takes these of the map's inputs. Its first outputs are a party's factors."""

    program: TensorProgram
    inputs: tuple[int, ...]

    def pick(self, operands: Sequence[_T]) -> list[_T]:
        return [operands[index] for index in self.inputs]


class Separation(NamedTuple):
    form: Form
    at_client: Part
    at_server: Part


@functools.lru_cache(maxsize=64)
def separate(
    program: TensorProgram,
    roles: tuple[str, ...],
    ranges: tuple[Range | None, ...],
    sum_dtypes: tuple[DType, ...],
) -> Separation:
    """Each input's role is "client", "public" or "hidden". Raises NotSeparableError."""
    reads = [_READS[role] for role in roles]
    # `x // 10` has fewer levels than x. But beside x itself, it is best listed by x too.
    nearest = _Search(program, reads, ranges, prefers_sources=False)
    searches = [nearest]
    if nearest.passed_over_sources:
        searches.append(_Search(program, reads, ranges, prefers_sources=True))
    found = [_attempt(functools.partial(each.finish, sum_dtypes), None) for each in searches]
    return _required(min(found, key=_words))


def _words(found: Separation | NotSeparableError) -> float:
    if isinstance(found, NotSeparableError):
        return math.inf
    return sum(math.prod(result.sizes) for result in found.form.results)


def _attempt(find: Callable[[], _T], op: Op | None) -> _T | NotSeparableError:
    try:
        return find()
    except NotSeparableError as error:
        error.at = error.at or (op.at if op else None)
        return error


def _required(found: _T | NotSeparableError) -> _T:
    if isinstance(found, NotSeparableError):
        raise found.with_traceback(None)
    return found


class _Search:
    def __init__(
        self,
        program: TensorProgram,
        reads: Sequence[Reads],
        ranges: Sequence[Range | None],
        *,
        prefers_sources: bool,
    ) -> None:
        self._prefers_sources, self.passed_over_sources = prefers_sources, False
        self._name, self._graph = program.name, Graph()
        self._expansion = Expansion(self._graph, program, reads)
        # With every value as an output, none is dropped, and so the numbers stay the graph's.
        whole = self._graph.builder.finish(program.name, list(self._graph.reads))
        self._ranges = value_ranges(whole, ranges, finite=True)
        self._zeros = Zeros(whole, self._ranges)
        self._check_claims()
        self._tables: dict[int, Table | NotSeparableError] = {}
        self._sums: dict[int, Polynomial | NotSeparableError] = {}
        self._tabulate = Tables(self._graph, self._ranges, lambda n: _required(self._tables[n]))
        self._multiply = Polynomials(
            self._graph, self._ranges, lambda n: self._polynomial(n).terms, self._expansion.rows_of
        )
        for node, op in enumerate([*[None] * len(reads), *whole.ops]):
            self._graph.at = op.at if op else None
            if self._graph.reads[node] is Reads.CLIENT:
                self._tables[node] = self._clients_table(node, op)
            elif op and self._graph.reads[node] is Reads.BOTH:
                self._tables[node] = _attempt(functools.partial(self._table, op), op)
                self._sums[node] = self._best_polynomial(node, op)

    def _check_claims(self) -> None:
        for node, low, high, op in self._expansion.claims:
            known = self._ranges[node]
            if not (known and low <= int(known.low.min()) and int(known.high.max()) <= high):
                raise NotSeparableError(
                    "an index or a size may be out of range. Limit it with np.clip", op.at
                )
        for base, node, op in self._expansion.scatters:
            if base in self._zeros.may_be_negative and node in self._zeros.whose_sign_matters:
                raise NotSeparableError("its result depends on the sign of a zero", op.at)

    def _check_shapes(self, op: Op) -> None:
        graph, result = self._graph, op.type.shape or ()
        for spec in (op.type, *map(graph.type, op.inputs)):
            if spec.shape is None or spec.shape.count(None) > 1 or 0 in spec.shape:
                raise NotSeparableError(f"its {op.name} works on {spec}")
            ours = result[len(result) - len(spec.shape) :]
            if is_elementwise(op) and None in spec.shape and ours[spec.shape.index(None)]:
                raise NotSeparableError("it matches a client's rows with an axis of fixed size")
        if None in result and all(graph.type(node).is_static for node in op.inputs):
            raise NotSeparableError(f"the size of its {op.name} depends on the values")

    def _table(self, op: Op) -> Table:
        self._check_shapes(op)
        return self._tabulate.after(op)

    def _clients_table(self, node: int, op: Op | None) -> Table | NotSeparableError:
        """Keyed by the value itself, or by what it was made from."""
        signs_zero = node in self._zeros.whose_sign_matters
        own = _attempt(lambda: self._tabulate.keyed_by(node, op, signs_zero=signs_zero), None)
        if op is None:
            return own
        derived = _attempt(lambda: self._table(op), op)
        if not isinstance(derived, Table):
            return own
        if not isinstance(own, Table):
            return derived
        is_larger = derived.levels > own.levels
        self.passed_over_sources |= is_larger
        return own if derived.is_inexact or (is_larger and not self._prefers_sources) else derived

    def _polynomial(self, node: int) -> Polynomial:
        if node in self._sums:
            return _required(self._sums[node])
        return Polynomial(self._multiply.of_one_party(node))

    def _best_polynomial(self, node: int, op: Op) -> Polynomial | NotSeparableError:
        def of_table() -> Polynomial:
            return Polynomial(self._multiply.of_table(node, _required(self._tables[node])))

        tabled, multiplied = (
            _attempt(of_table, op),
            _attempt(lambda: self._multiplied(node, op), op),
        )
        if isinstance(multiplied, NotSeparableError):
            is_to_blame = not isinstance(multiplied, NotPolynomialError)
            return multiplied if is_to_blame and not isinstance(tabled, Polynomial) else tabled
        if isinstance(tabled, NotSeparableError):
            return multiplied
        is_better = multiplied.wraps_at == math.inf and multiplied.length < tabled.length
        return multiplied if is_better else tabled

    def _multiplied(self, node: int, op: Op) -> Polynomial:
        self._check_shapes(op)
        terms, dtype = self._multiply.after(op), op.type.dtype
        operands = (self._sums.get(each) for each in op.inputs)
        wraps_at = min(
            (x.wraps_at for x in operands if isinstance(x, Polynomial)), default=math.inf
        )
        if dtype.kind in "iu" and self._may_wrap(node, terms):
            wraps_at = min(wraps_at, 8 * dtype.itemsize)
        # Narrow integers are often meant to wrap around. In wide ones that is an accident.
        if wraps_at < 32:
            raise NotSeparableError(f"its {op.name} may overflow {dtype}. Use a wider dtype")
        return Polynomial(terms, wraps_at)

    def _may_wrap(self, node: int, terms: Iterable[Term]) -> bool:
        known, (low, high) = self._ranges[node], span_of(terms)
        assert known is not None
        limits = Range.of_dtype(known.dtype)
        is_anything = np.any((known.low == limits.low) & (known.high == limits.high))
        return bool(is_anything) and not int(limits.low) <= low <= high <= int(limits.high)

    def finish(self, sum_dtypes: Sequence[DType]) -> Separation:
        own: dict[int, int] = {}
        hidden: dict[int, int] = {}

        def numbered(factors: Iterable[Factor], numbers: dict[int, int]) -> tuple[Factor, ...]:
            return tuple(
                attrs.evolve(factor, source=numbers.setdefault(factor.source, len(numbers)))
                for factor in factors
            )

        results = []
        for node, dtype in zip(self._expansion.outputs, sum_dtypes, strict=True):
            terms, wraps_at = self._polynomial(node)
            # Sums that agree modulo 2**n are equal if both fit n bits. If not, one is an error.
            if wraps_at < (8 * dtype.itemsize if dtype.kind in "iu" else math.inf):
                raise NotSeparableError(
                    f"its integers may overflow {wraps_at} bits. Use narrower bounds, or floats"
                )
            spec = TensorType(dtype, self._graph.shape(node))
            if not spec.size:
                raise NotSeparableError("its result is empty")
            renumbered = (
                Term(term.coefficient, numbered(term.own, own), numbered(term.hidden, hidden))
                for term in terms or [Term(0)]
            )
            results.append(Result(spec, tuple(renumbered)))
        checks = self._expansion.checks
        at_client = [node for node in checks if Reads.CLIENT in self._graph.reads[node]]
        at_server = [node for node in checks if node not in at_client]
        parts = (self._part([*own, *at_client]), self._part([*hidden, *at_server]))
        return Separation(Form(tuple(results)), *parts)

    def _part(self, outputs: Sequence[int]) -> Part:
        whole = self._graph.builder.finish(self._name, outputs)
        return Part(*whole.select_outputs(range(len(outputs))))
