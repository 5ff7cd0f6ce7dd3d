"""The sites of a study, and the analyses that run on them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import attrs

import fedcomp as fc
from fedcomp.analytics import counting
from fedcomp.analytics.disclosure import who_saw_what
from fedcomp.analytics.expressions import Expression, parse
from fedcomp.analytics.regression import MODELS, Formula, Regression
from fedcomp.analytics.result import Result
from fedcomp.analytics.session import Rules, Session
from fedcomp.analytics.summary import Summary
from fedcomp.analytics.variables import resolve
from fedcomp.core.formatting import counted
from fedcomp.tables import load_schema, open_source

MIN_CLIENTS = 3
# The least that keeps a single patient from standing for a site. Real sites set their own.
MIN_ROWS = 2
MIN_CELL = 5

_DATA = "table"


class Study:
    """`sites` is a list of files or DataFrames, or a dict of them by site name.

    Every analysis runs encrypted, with all the parties simulated in this process. `progress` is
    told what each step is for.
    """

    def __init__(
        self,
        sites: Sequence[Any] | Mapping[str, Any],
        *,
        schema: Any = None,
        min_clients: int = MIN_CLIENTS,
        min_rows: int = MIN_ROWS,
        min_cell: int = MIN_CELL,
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._configure(schema, Rules(min_clients, min_cell, min_rows), progress)
        named = name_sites(sites)
        sources = {
            site: {_DATA: open_source(data, site=site, min_rows=min_rows)}
            for site, data in named.items()
        }
        if len(named) < min_clients:
            raise fc.CohortError(
                f"A result needs at least {min_clients} sites, one file each, so that it shows no "
                f"site's own figures. Given {counted(len(named), 'site')}, add more, or pass "
                f"--min-clients {len(named)} (min_clients in Python)."
            )
        self._check_overrides(list(named))
        self._data = _DATA
        self._connect: Callable[[Any], fc.ExecutionContext]
        self._connect = lambda compiler: fc.local_context(compiler, sites=sources)

    @classmethod
    def remote(
        cls,
        kit: str | os.PathLike[str],
        data: str,
        *,
        schema: Any = None,
        min_clients: int = MIN_CLIENTS,
        min_cell: int = MIN_CELL,
        progress: Callable[[str], None] = lambda _: None,
    ) -> Self:
        """A study of the tables that a deployment's sites have registered as `data`."""
        study = cls.__new__(cls)
        study._configure(schema, Rules(min_clients, min_cell, None), progress)
        study._data = data
        study._connect = lambda compiler: fc.remote_context(kit, compiler)
        return study

    def _configure(self, schema: Any, rules: Rules, progress: Callable[[str], None]) -> None:
        for name, value in attrs.asdict(rules).items():
            if value is not None and (type(value) is not int or value < 1):
                raise fc.InvalidValueError(f"{name} is a whole number, at least 1.")
        self._schema, self._rules, self._progress = load_schema(schema), rules, progress

    def _check_overrides(self, sites: Sequence[str]) -> None:
        if unknown := [site for site in self._schema.sites if site not in sites]:
            raise fc.InvalidValueError(
                f"The schema has overrides for {unknown[0]!r}, which is not a site. "
                f"The sites are: {', '.join(sites)}."
            )

    @contextlib.contextmanager
    def _session(self) -> Iterator[tuple[Session, Callable[..., Result]]]:
        session = Session(self._connect, self._data, self._rules, self._progress)

        def finish(
            analysis: str, body: Any, hides_threshold: bool = False, site_effects: bool = False
        ) -> Result:
            self._check_overrides([*session.sites, *session.left_out])
            seen = who_saw_what(
                session, transcript, hides_threshold=hides_threshold, site_effects=site_effects
            )
            return Result(
                {
                    "analysis": analysis,
                    "rows": session.rows,
                    "rows_dropped": session.all_rows - session.rows,
                    "sites": session.sites,
                    "sites_left_out": session.left_out,
                    **body,
                    "rules": attrs.asdict(session.rules),
                    "warnings": session.notes,
                    "who_saw_what": seen,
                }
            )

        with session.context, fc.record() as transcript:
            yield session, finish

    def stats(
        self,
        columns: Sequence[str] | None = None,
        *,
        by: str | None = None,
        categorical: Sequence[str] = (),
        histograms: bool = False,
        correlations: bool = False,
    ) -> Result:
        """Describes `columns`, or all of them. `by` is a column or a condition."""
        split = None if by is None else parse(by)
        keys = [] if split is None else [split] if isinstance(split, str) else split.columns
        categories = [*_names(categorical), *keys * isinstance(split, str)]
        with self._session() as (session, finish):
            needed, everything = [*_names(columns or ()), *keys], columns is None
            variables = resolve(session, self._schema, needed, categories, everything=everything)
            if columns is None:
                chosen = [own for own in variables.all if own not in [variables[k] for k in keys]]
            else:
                chosen = list(dict.fromkeys(variables[name] for name in _names(columns)))
            summary = Summary(session, variables, chosen, split, keys)
            body = summary.table(histograms)
            if correlations:
                body["correlations"] = summary.correlations()
            return finish("stats", body)

    def regress(
        self,
        label: str,
        features: Sequence[str],
        *,
        model: str | None = None,
        categorical: Sequence[str] = (),
        reference: Mapping[str, Any] = {},
        per: Mapping[str, float] = {},
        site_effects: bool = False,
        table: bool = False,
    ) -> Result:
        """Fits a model to the complete rows. `table` adds Table 1 and histograms of those rows."""
        if model not in (None, *MODELS):
            raise fc.InvalidValueError(f"`model` is {' or '.join(MODELS)}.")
        if not features:
            raise fc.InvalidValueError("A model needs at least one feature.")
        formula = Formula(parse(label), _names(features), model, reference, per, site_effects)
        leveled = [name for name in reference if not (site_effects and name == "site")]
        with self._session() as (session, finish):
            categories = [*_names(categorical), *leveled]
            variables = resolve(session, self._schema, formula.columns, categories)
            regression = Regression(session, variables, formula)
            body = regression.fit()
            if table:
                by = regression.grouping()
                shown = formula.features if by else formula.columns
                chosen = [variables[name] for name in shown]
                summary = Summary(session, variables, chosen, by, formula.columns)
                body |= summary.table(histograms=True)
            return finish("regress", body, site_effects=site_effects)

    def count(
        self,
        where: str,
        *,
        hide_threshold: bool = False,
        grid: tuple[float, float, float] | None = None,
    ) -> Result:
        """Counts the rows that meet a condition. `grid` is (low, high, step)."""
        condition = parse(where)
        if not isinstance(condition, Expression):
            raise fc.InvalidValueError(f"{where!r} is no condition. Write one like 'age>=65'.")
        if grid and not hide_threshold:
            raise fc.InvalidValueError("A grid is only for --hide-threshold.")
        with self._session() as (session, finish):
            variables = resolve(session, self._schema, condition.columns)
            if hide_threshold:
                body = counting.hidden_count(session, variables, condition, grid)
            else:
                body = counting.count(session, variables, condition)
            return finish("count", body, hides_threshold=hide_threshold)


def _names(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def name_sites(sites: Sequence[Any] | Mapping[str, Any]) -> dict[str, Any]:
    """Names a file's site by the first of its stem, its folder and its path that is distinct."""
    if isinstance(sites, (str, os.PathLike)) or hasattr(sites, "columns"):
        raise fc.TypeMismatchError("A study takes a list or dict, with one table for each site.")
    tables = list(sites.values() if isinstance(sites, Mapping) else sites)
    paths = [Path(t) if isinstance(t, (str, os.PathLike)) else None for t in tables]
    files = [path.resolve() for path in paths if path]
    if repeated := [file for file in files if files.count(file) > 1]:
        raise fc.InvalidValueError(f"{repeated[0]} is given twice, so its rows would count twice.")
    if isinstance(sites, Mapping):
        return dict(sites)
    numbered = [f"site{index + 1}" for index in range(len(tables))]
    ways: list[Callable[[Path], str]] = [lambda p: p.stem, lambda p: p.resolve().parent.name, str]
    for way in ways:
        names = [way(path) if path else own for path, own in zip(paths, numbered, strict=True)]
        if len(set(names) - {"", "server", "keyholder"}) == len(names):
            return dict(zip(names, tables, strict=True))
    return dict(zip(numbered, tables, strict=True))
