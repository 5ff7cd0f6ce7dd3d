"""Made-up patients, with their rows in other tables, and a search for some who meet conditions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from fedcomp.analytics.rehearsal.columns import WORD
from fedcomp.analytics.rehearsal.survey import SITE, Linked, Survey, key_of
from fedcomp.core.values import Array
from fedcomp.expressions.evaluation import Rows, evaluate
from fedcomp.expressions.functions import is_true
from fedcomp.expressions.nodes import Call, Constant, Name, Node, walk
from fedcomp.expressions.sources import columns_in
from fedcomp.tables.links import MAIN

# By the survey's keys. A column of another table has a row of places for each patient, and under
# the table's own name is a 1 for each place that is filled.
Patients: TypeAlias = dict[str, Array]

_TRIES, _TRIES_IN_VAIN, _AIMS = 100, 15, 6
_ORDERED = ("first", "last")
_PLACES, _MOST_PLACES = 3, 60


def take(patients: Patients, rows: Array) -> Patients:
    return {key: values[rows] for key, values in patients.items()}


def joined(*parts: Patients) -> Patients:
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


@functools.lru_cache(2**12)
def _named_values(root: Node) -> dict[str, list[float]]:
    """What a condition compares each column with, for equality."""
    found: dict[str, list[float]] = {}
    for node, _ in walk(root):
        match node:
            case Call("==" | "in", (Name(key), *items)):
                found.setdefault(key, []).extend(i.value for i in items if isinstance(i, Constant))
    return found


class Maker:
    """Each column that is derived from a table has places of its own there, and reads them all."""

    def __init__(self, survey: Survey, seed: int) -> None:
        self._survey, self.random = survey, np.random.default_rng(seed)
        self._columns = {k: own for k, own in survey.columns.items() if k not in survey.linked}
        self._width = dict.fromkeys(survey.schema.tables, 0)
        self._places: dict[str, slice] = {}
        for key, link in survey.linked.items():
            column, start = survey.columns[key], self._width[link.table]
            most = max([0, *column.thresholds, *column.codes]) if link.take == "count" else 0
            self._width[link.table] += min(int(1.5 * most) + _PLACES, _MOST_PLACES)
            self._places[key] = slice(start, self._width[link.table])
        self._absent: dict[str, list[int]] = {}
        for index, site in enumerate(survey.columns[SITE].levels):
            for name in survey.schema.sites.get(site, {}).get("absent", survey.schema.absent):
                self._absent.setdefault(key_of(MAIN, name), []).append(index)

    def reader(self, patients: Patients) -> Callable[[Node], Array]:
        """Works out expressions for the patients as they are now."""

        @functools.cache
        def read(key: str) -> Array:
            link = self._survey.linked.get(key)
            values = self._derive(link, patients, read) if link else patients[key]
            if key in self._absent:
                return np.where(np.isin(patients[SITE], self._absent[key]), np.nan, values)
            return values

        return lambda node: evaluate(node, Rows(len(patients[SITE]), "", read, read))

    def _in_places(
        self, node: Node, table: str, own: Patients, main: Callable[[str], Array]
    ) -> Array:
        rows, width = own[table].shape

        def read(key: str) -> Array:
            is_main = self._survey.columns[key].table == MAIN
            return np.repeat(main(key), width) if is_main else own[key].ravel()

        return evaluate(node, Rows(rows * width, "", read, read)).reshape(rows, width)

    def _chosen(self, link: Linked, patients: Patients, main: Callable[[str], Array]) -> Array:
        """The values that a derived column takes from, and NaN in the other places."""
        value, order, *tests = (
            self._in_places(node, link.table, patients, main)
            for node in (link.value, link.order, *link.conditions)
        )
        chosen = np.all([is_true(each) for each in (patients[link.table], *tests)], axis=0)
        chosen &= ~np.isnan(value + order)
        if link.take in _ORDERED:
            order = np.where(chosen, order if link.take == "last" else -order, -np.inf)
            chosen &= order == order.max(axis=1, keepdims=True)
        return np.where(chosen, value, np.nan)

    def _derive(self, link: Linked, patients: Patients, main: Callable[[str], Array]) -> Array:
        values = self._chosen(link, patients, main)
        count = np.count_nonzero(~np.isnan(values), axis=1)
        if link.take in ("count", "any"):
            return np.asarray(count if link.take == "count" else count > 0, np.float64)
        if link.take in ("sum", "mean"):
            total = np.where(count > 0, np.nansum(values, axis=1), np.nan)
            return np.asarray(total / np.maximum(count, 1) if link.take == "mean" else total)
        return np.asarray((np.fmin if link.take in ("first", "min") else np.fmax).reduce(values, 1))

    def without_ties(self, patients: Patients) -> Patients:
        """A site warns of a patient who has two first values, or two last."""
        read, is_kept = self.reader(patients), np.ones(len(patients[SITE]), np.bool_)
        for link in (each for each in self._survey.linked.values() if each.take in _ORDERED):
            values = self._chosen(link, patients, lambda key: read(Name(key)))
            is_kept &= np.count_nonzero(~np.isnan(values), axis=1) < 2
        return take(patients, is_kept)

    def _draw(self, key: str, count: int, towards: Node | None = None) -> Array:
        column = self._columns[key]
        values = column.draw(self.random, count)
        named = _named_values(towards).get(key, []) if towards else []
        # One code among hundreds would seldom come up by chance.
        if named := [value for value in named if value in (*column.choices, *column.word_values)]:
            return np.where(
                self.random.random(count) < 0.5, self.random.choice(named, count), values
            )
        return values

    def draw(self, count: int) -> Patients:
        patients = {table: np.zeros((count, width)) for table, width in self._width.items()}
        for key, column in self._columns.items():
            is_main = column.table == MAIN
            patients[key] = self._draw(key, count) if is_main else patients[column.table].copy()
        for key in self._survey.linked:
            self._fill(patients, key)
        return patients

    def _fill(self, patients: Patients, key: str) -> None:
        """Draws a derived column's places again, so that most of them meet its conditions."""
        link, places, read = self._survey.linked[key], self._places[key], self.reader(patients)
        keys = [name for name, column in self._columns.items() if column.table == link.table]
        own = {name: patients[name][:, places] for name in (*keys, link.table)}
        rows, width = own[link.table].shape
        for name in keys:
            own[name][:] = self._draw(name, rows * width).reshape(rows, width)

        def in_places(node: Node) -> Array:
            return self._in_places(node, link.table, own, lambda name: read(Name(name)))

        for condition in _AIMS * link.conditions:
            if (fails := ~is_true(in_places(condition))).any():
                names, failing = sorted(columns_in(condition)), np.nonzero(fails)[0]
                marks = [n for n in names if n not in keys and not self._survey.columns[n].choices]
                for name in (name for name in names if name in keys):
                    values, column = self._draw(name, len(failing), condition), self._columns[name]
                    if marks and not column.choices:
                        mark = read(Name(marks[self.random.integers(len(marks))]))[failing]
                        is_near = ~np.isnan(mark) & (self.random.random(len(mark)) < 0.7)
                        values = np.where(is_near, column.near(self.random, mark), values)
                    own[name][fails] = values
        has_any = self.random.random((rows, 1)) < (0.5 if link.take == "any" else 0.85)
        own[link.table][:] = has_any & (
            np.arange(width) <= self.random.integers(0, width, (rows, 1))
        )
        # A word where another derived column reads a number would stop the site.
        for other in (each for each in self._survey.linked.values() if each.table == link.table):
            for name in columns_in(other.value).intersection(keys):
                if self._columns[name].words:
                    is_read = [is_true(in_places(each)) for each in other.conditions]
                    own[link.table][np.all([own[name] >= WORD, *is_read], axis=0)] = 0

    def _redraw(self, patients: Patients, keys: Iterable[str], towards: Node) -> None:
        count, changed = len(patients[SITE]), set(keys)
        if changed & self._absent.keys():
            changed.add(SITE)
        for link in filter(None, map(self._survey.linked.get, sorted(changed))):
            # The places of the table's other columns count too, and so may the patient's own row.
            others = [key for key, own in self._survey.linked.items() if own.table == link.table]
            others += sorted(key for key in link.reads if self._survey.columns[key].table == MAIN)
            changed |= {key for key in others if self.random.random() < 0.3}
        for key in sorted(changed & self._columns.keys()):
            # Changing only some lets a long condition be met a part at a time.
            is_kept = self.random.random(count) < (0.3 if len(changed) > 1 else 0)
            patients[key] = np.where(is_kept, patients[key], self._draw(key, count, towards))
        for key, link in self._survey.linked.items():
            if key in changed or link.reads & changed:
                self._fill(patients, key)

    def _failures(self, patients: Patients, conditions: Sequence[Node]) -> Array:
        read, count = self.reader(patients), len(patients[SITE])
        failures = [~is_true(read(condition)) for condition in conditions]
        return np.array(failures, np.bool_).reshape(len(conditions), count)

    def meeting(self, conditions: Sequence[Node], count: int) -> Patients:
        """At most `count` patients. One who fails a condition has its columns drawn again."""
        patients, in_vain = self.draw(count + count // 2), 0
        fails = self._failures(patients, conditions)
        fewest = fails.sum()
        for _ in range(_TRIES):
            if np.count_nonzero(~fails.any(axis=0)) >= count or in_vain == _TRIES_IN_VAIN:
                break
            for index, condition in enumerate(conditions):
                if not len(rows := np.flatnonzero(fails[index])):
                    continue
                trial = take(patients, rows)
                self._redraw(trial, columns_in(condition), condition)
                now = self._failures(trial, conditions)
                is_kept = now.sum(axis=0) <= fails[:, rows].sum(axis=0)
                fails[:, rows[is_kept]] = now[:, is_kept]
                for key, values in trial.items():
                    patients[key][rows[is_kept]] = values[is_kept]
            in_vain, fewest = (
                (0, fails.sum()) if fails.sum() < 0.95 * fewest else (in_vain + 1, fewest)
            )
        return take(patients, np.flatnonzero(~fails.any(axis=0))[:count])
