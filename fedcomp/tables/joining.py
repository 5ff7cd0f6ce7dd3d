"""Works out the columns that are derived from a site's other tables.

A table is read in parts, once for all the columns that can be worked out together, and only a few
numbers for each patient are kept. No result depends on the order of either table's rows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from fedcomp.core.errors import FedcompError, FormatError, InvalidValueError
from fedcomp.core.formatting import counted
from fedcomp.core.sources import Notice
from fedcomp.core.values import Array
from fedcomp.expressions import nodes
from fedcomp.expressions.evaluation import Rows, evaluate
from fedcomp.expressions.functions import is_true
from fedcomp.expressions.nodes import Name, Node
from fedcomp.tables import limits, links
from fedcomp.tables.cells import are_among, tidied
from fedcomp.tables.columns import Reader
from fedcomp.tables.links import MAIN, Link, Term
from fedcomp.tables.permitted import Permission, by_position
from fedcomp.tables.rules import DATE, NUMBER
from fedcomp.tables.spelling import level_of, name_key
from fedcomp.tables.stores import Store
from fedcomp.tables.table import MICROSECONDS_A_DAY

# Each of a patient's rows in the main table is paired with all of theirs in the other.
MAX_ROWS_A_PATIENT = 1000


class Joiner:
    """`listed` is the policy's `columns`, in which labs.result permits that column of labs."""

    def __init__(self, find: Callable[[str], Store], listed: Sequence[str] | None) -> None:
        self._find, self._listed = find, listed
        self._stamps: dict[str, Hashable] = {}
        self._done: dict[str, pl.Series | FedcompError] = {}

    def is_current(self) -> bool:
        return all(self._find(name).stamp() == stamp for name, stamp in self._stamps.items())

    def __call__(self, main: Reader, link: Link) -> pl.Series:
        if link.name not in self._done:
            for name in link.reads[MAIN]:
                if main.schema.link(name):
                    main.column(name).read()
        if link.name not in self._done:
            ready = [
                other
                for other in main.schema.linked.values()
                if other.table == link.table and self._is_ready(main, other)
            ]
            self._done |= self._join(main, link.table, ready)
        if isinstance(found := self._done[link.name], FedcompError):
            raise found
        return found

    def _is_ready(self, main: Reader, link: Link) -> bool:
        needed = filter(None, map(main.schema.link, link.reads[MAIN]))
        is_due = link.name not in self._done and not main.is_absent(link.name)
        return is_due and all(n.name in self._done or main.is_absent(n.name) for n in needed)

    def _join(
        self, main: Reader, table: str, ready: list[Link]
    ) -> Mapping[str, pl.Series | FedcompError]:
        store, schema = self._find(table), main.schema.tables[table]
        stamp = self._stamps.setdefault(table, store.stamp())
        if self._listed is not None and schema.names:
            raise by_position(table)
        names = [str(schema.id), *(name for link in ready for name in link.reads[table])]
        used = {name_key(schema.rule(name).source or name) for name in names}
        patients = _Patients(main)
        tallies = {link.name: _Tally(link, len(main.table)) for link in ready}
        failed: dict[str, FedcompError] = {}
        for rows in store.read(schema, lambda name: bool(schema.names) or name_key(name) in used):
            if rows.faults:
                raise FormatError(rows.faults[0])
            part = _Part(Reader(rows, schema, Permission(self._listed, f"{table}.")), patients)
            for name, tally in tallies.items():
                try:
                    if name not in failed:
                        part.add_to(tally)
                except FedcompError as error:  # The other columns may not need what is at fault.
                    failed[name] = error
            main.notices |= dict.fromkeys([*rows.notices_of.get(None, ()), *part.reader.notices])
        if store.stamp() != stamp:
            raise FormatError(f"{rows.origin} changed while it was being read.")
        patients.report(rows.origin)
        return {
            n: failed.get(n) or tally.result(patients, rows.origin) for n, tally in tallies.items()
        }


class _Patients:
    """Finds the main table's rows for the ids in another."""

    def __init__(self, main: Reader) -> None:
        self.main, name = main, str(main.schema.id)
        found = main.levels(name, allow_unlisted=True)
        self.is_named, self._ids = found.codes >= 0, found.texts
        self._index = pl.Enum(self._ids)
        self._sizes = np.bincount(found.codes[self.is_named], minlength=len(self._ids))
        self._starts = np.cumsum(self._sizes) - self._sizes + np.count_nonzero(~self.is_named)
        self._rows, self._most = np.argsort(found.codes), self._sizes.max(initial=1)
        limits.require_at_most(main.table.origin, self._most, MAX_ROWS_A_PATIENT, "rows of one id")
        self._seen = self._matched = 0
        self.values = functools.cache(functools.partial(_read_term, main))

    @functools.cached_property
    def _loose_index(self) -> pl.Enum:
        """Empty if the main table itself has ids that differ only in case or zeros."""
        loose = _loosely(self._ids)
        return pl.Enum(loose if loose.n_unique() == len(loose) else [])

    def match(self, reader: Reader) -> Array:
        """Each row's patient, or -1."""
        name, table = str(reader.schema.id), reader.table
        column = reader.column(name)
        found = np.full(len(table), -1, np.int32)
        if column.dtype == pl.String or column.dtype.is_integer():
            found[:] = _places(column.read().cast(pl.String), self._index)
        if len(rest := np.flatnonzero(found < 0)):
            others = reader.take(rest)
            ids, codes = others.spellings(name), others.column(name).cells.codes
            places = _places(ids, self._index)
            if (near := (_places(_loosely(ids), self._loose_index) >= 0) & (places < 0)).any():
                cause = (
                    f"an id that differs from one in {self.main.table.origin} only in its case or "
                    "its leading zeros. Write the ids alike in both."
                )
                raise others.table.fault(column, near[codes], cause)
            found[rest] = places[codes]
        self._seen += len(found)
        self._matched += np.count_nonzero(found >= 0)
        return found

    def pairs(self, patients: Array) -> Iterator[tuple[Array, Array]]:
        """Yields places among `patients`, and beside each, one of that patient's main rows."""
        places = np.arange(len(patients))
        for turn in range(self._most):
            places = places[self._sizes[patients[places]] > turn]
            yield places, self._rows[self._starts[patients[places]] + turn]

    def report(self, origin: str) -> None:
        main = self.main.table.origin
        if self._seen and len(self._ids) and not self._matched:
            raise FormatError(f"No id in {origin} is one in {main}. Check each table's `id`.")
        text = (
            f"{origin} has {counted(self._seen, 'row')}, {self._matched:,} of a patient in {main}."
        )
        self.main.notices[Notice(text)] = None


def _places(texts: pl.Series, index: pl.Enum) -> Array:
    return texts.cast(index, strict=False).to_physical().cast(pl.Int32).fill_null(-1).to_numpy()


def _loosely(ids: pl.Series) -> pl.Series:
    return ids.str.to_lowercase().str.strip_chars_start("0")


def _read_term(reader: Reader, term: Term) -> Array:
    """A number for each row. A test gives 1 or 0, and NaN for a missing cell."""
    name, rule = term.column, reader.schema.rule(term.column)
    if term.use == links.VALUE:
        return reader.numbers(name)
    if term.use == links.AMONG:
        numbers = reader.numbers(name)
        return np.where(np.isnan(numbers), np.nan, np.isin(numbers, term.items))
    if term.use == links.IS_MISSING and (rule.type == NUMBER or reader.is_date(name)):
        return np.isnan(reader.numbers(name)).astype(np.float64)
    if rule.levels and term.use != links.PREFIXES:
        found = reader.levels(name, allow_unlisted=term.use != links.LEVEL)
        codes, absent = found.codes, np.arange(len(found.names) + 1) == len(found.names)
        is_among = np.isin([*found.names, ""], term.items)
        outcomes = np.arange(len(absent)) if term.use == links.LEVEL else is_among
    else:
        column, shown = reader.column(name), reader.spellings(name)
        codes, absent = column.cells.codes, shown.is_null().to_numpy()
        if term.use == links.PREFIXES:
            # As written, since 250.0 is the level 250.
            pattern = f"(?i)^(?:{'|'.join(map(pl.escape_regex, term.items))})"
            outcomes = tidied(column.cells.texts).str.contains(pattern).to_numpy()
        else:
            wanted = set(map(level_of, term.items))
            wanted |= {label for code, label in (column.labels or {}).items() if code in wanted}
            outcomes = are_among(shown.fill_null(""), wanted)
    values = absent if term.use == links.IS_MISSING else np.where(absent, np.nan, outcomes)
    return np.asarray(values.astype(np.float64)[codes])


class _Part:
    """Some rows of the other table."""

    def __init__(self, reader: Reader, patients: _Patients) -> None:
        self.reader, self._patients = reader, patients
        self._patient = patients.match(reader)
        self._whole = functools.cache(functools.partial(_read_term, reader))

    def _values(self, term: Term, rows: Array) -> Array:
        """Numbers are read only where they are needed: another test's results may be words."""
        if term.use not in (links.VALUE, links.AMONG, links.LEVEL):
            return np.asarray(self._whole(term)[rows])
        chosen = self.reader.take(rows)
        try:
            return _read_term(chosen, term)
        except FormatError as error:
            try:  # The other rows may show whether the day or the month comes first.
                return np.asarray(self._whole(term)[rows])
            except FormatError:
                raise error from None
        finally:
            self.reader.notices |= chosen.notices

    def add_to(self, tally: _Tally) -> None:
        link, rows = tally.link, np.flatnonzero(self._patient >= 0)
        self._check_names(link)

        def terms(node: Node) -> list[Term]:
            return [link.terms[n.name] for n, _ in nodes.walk(node) if isinstance(n, Name)]

        def of_rows(node: Node, count: int, read: Callable[[Term], Array]) -> Array:
            def numbers(key: str) -> Array:
                return read(link.terms[key])

            return evaluate(node, Rows(count, "", numbers, numbers))

        own = [c for c in link.conditions if all(term.table != MAIN for term in terms(c))]
        for condition in sorted(own, key=lambda c: any(t.use == links.VALUE for t in terms(c))):
            read = functools.cache(functools.partial(self._values, rows=rows))
            rows = rows[is_true(of_rows(condition, len(rows), read))]
        chosen = functools.cache(functools.partial(self._values, rows=rows))
        for places, main_rows in self._patients.pairs(self._patient[rows]):

            def paired(term: Term, places: Array = places, main_rows: Array = main_rows) -> Array:
                is_main = term.table == MAIN
                return np.asarray(
                    self._patients.values(term)[main_rows] if is_main else chosen(term)[places]
                )

            kept = np.ones(len(places), np.bool_)
            for condition in (c for c in link.conditions if c not in own):
                kept &= is_true(of_rows(condition, len(places), paired))
            value, order = (
                np.zeros(len(places)) if node is None else of_rows(node, len(places), paired)
                for node in (link.value, link.order)
            )
            kept &= ~np.isnan(value)
            tally.add(main_rows[kept], value[kept], order[kept])

    def _check_names(self, link: Link) -> None:
        reader, main = self.reader, self._patients.main
        for name in link.reads[link.table]:
            if not reader.has(name) and main.has(name) and not reader.schema.declared_name(name):
                raise FormatError(
                    f"{reader.table.origin} has no column {name!r}. To read the patient's own, "
                    f"write {MAIN}.{name}, or declare it under [columns]."
                )
        for name in filter(reader.table.similar, link.unsure):
            raise FormatError(
                f"{link.name} reads {name!r}, which {reader.table.origin} has too. Write "
                f"{link.table}.{name} or {MAIN}.{name}."
            )
        if (
            link.value
            and link.rule.type == NUMBER
            and reader.is_date(name := link.terms[link.value.name].column)
        ):
            raise InvalidValueError(f'{name} holds dates. Give it type = "date" in its table.')


class _Tally:
    """What is known so far for each row of the main table."""

    def __init__(self, link: Link, rows: int) -> None:
        self.link, self._unordered = link, 0
        self._count = np.zeros(rows, np.int32)
        is_ordered = link.order is not None
        # With the extra digits, the order of the rows does not show in a rounded sum.
        self._sum = np.zeros(rows * (link.take in ("sum", "mean")), np.longdouble)
        self._least = np.full(rows if is_ordered or link.take == "min" else 0, np.nan)
        self._most = np.full(rows if is_ordered or link.take == "max" else 0, np.nan)
        self._best = np.full(rows if is_ordered else 0, -np.inf)

    def add(self, rows: Array, values: Array, order: Array) -> None:
        if len(self._best):
            self._unordered += np.count_nonzero(np.isnan(order))
            order, before = order if self.link.take == "last" else -order, self._best[rows]
            np.fmax.at(self._best, rows, order)
            overtaken = rows[self._best[rows] > before]
            self._least[overtaken] = self._most[overtaken] = np.nan
            rows, values = (each[order == self._best[rows]] for each in (rows, values))
        np.add.at(self._count, rows, np.int32(1))
        for fold, totals in ((np.add, self._sum), (np.fmin, self._least), (np.fmax, self._most)):
            if len(totals):
                fold.at(totals, rows, values.astype(totals.dtype))

    def result(self, patients: _Patients, origin: str) -> pl.Series:
        link, count = self.link, self._count
        for warning in self._doubts():
            text = f"{origin}, for {link.name!r}: {warning}"
            patients.main.notices[Notice(text, link.name, is_warning=True)] = None
        if link.take in ("sum", "mean"):
            values = self._sum / (np.maximum(count, 1) if link.take == "mean" else 1)
            values = np.where(count > 0, values, np.nan)
        elif link.take in ("count", "any"):
            values = np.where(
                patients.is_named, count if link.take == "count" else count > 0, np.nan
            )
        else:
            values = self._least if link.take in ("first", "min") else self._most
        series = pl.Series(values.astype(np.float64), nan_to_null=True)
        if link.rule.type == DATE:
            moments = (series.clip(-1e7, 1e7) * MICROSECONDS_A_DAY).round()
            return moments.cast(pl.Int64).cast(pl.Datetime("us"))
        if link.rule.levels:
            return pl.Series(list(link.rule.levels)).gather(series.cast(pl.UInt32))
        return series

    def _doubts(self) -> Iterator[str]:
        if not self._count.any():
            yield "no row was chosen for any patient. Check the codes in its `where`."
        if self._unordered:
            yield f"{counted(self._unordered, 'row')} with a value and no `order` were left out."
        if len(self._best) and (ties := np.count_nonzero(self._least < self._most)):
            taken = "least" if self.link.take == "first" else "greatest"
            patients = counted(ties, "patient")
            yield f"different values tie in `order` for {patients}. The {taken} is taken."
