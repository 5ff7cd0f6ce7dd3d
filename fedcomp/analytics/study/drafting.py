"""Drafts the schema that a study lacks, from the names that its sites share."""

from __future__ import annotations

import functools
import graphlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from fedcomp.analytics.notices import DOUBT, Notice
from fedcomp.analytics.study.file import Found, StudyFile
from fedcomp.analytics.study.scope import Columns
from fedcomp.core.errors import CohortError, FormatError, InvalidValueError
from fedcomp.expressions.nodes import Name, error_at
from fedcomp.tables import documents as check
from fedcomp.tables.columns import EMPTY, TEXT
from fedcomp.tables.limits import MAX_COLUMNS
from fedcomp.tables.schema import CATEGORY, DATE, IGNORE, MAX_LEVELS, NUMBER
from fedcomp.tables.spelling import level_order, loosely, matching_names, name_key
from fedcomp.tables.view import View

# Gives each site's JSON account of its columns. It is empty if no site shares names.
Describe: TypeAlias = Callable[[View], Mapping[str, str]]


@attrs.frozen
class Account:
    """What one site says of a column. With `declared`, its source lists the levels."""

    name: str
    type: str
    levels: tuple[str, ...] = ()
    declared: bool = False
    ordered: bool = False


def accounts_of(answers: Mapping[str, str]) -> dict[str, list[Account]]:
    """They come from other parties, so they are checked."""
    accounts = {}
    for site, answer in answers.items():
        what = f"The account that {site} gives of its columns"
        try:
            columns = check.mapping(json.loads(answer), what).get("columns")
        except (ValueError, RecursionError):
            raise FormatError(f"{what} is not JSON.") from None
        if columns is not None:
            accounts[site] = [_account(c, what) for c in check.items(columns, what, MAX_COLUMNS)]
    if answers and not accounts:
        raise CohortError("Every site has fewer rows than its min_rows.")
    return accounts


def _account(column: Any, what: str) -> Account:
    return Account(
        check.text(check.mapping(column, what).get("name"), what),
        check.choice(column.get("type"), what, (NUMBER, CATEGORY, DATE, EMPTY, TEXT)),
        check.texts(column.get("levels", []), what, MAX_LEVELS),
        bool(column.get("declared")),
        bool(column.get("ordered")),
    )


class DraftedColumns(Columns):
    """Asks the sites about each column that an analysis uses and that the schema leaves open."""

    def __init__(self, file: StudyFile, describe: Describe) -> None:
        super().__init__(file)
        self.header = attrs.evolve(self.header, found={})
        self._describe, self._schema = describe, file.site_schema()
        self._absent: dict[str, list[str]] = {}
        self._spellings: dict[str, str] = {}
        self.notices: dict[Notice, None] = {}
        self.asked_for_names = False

    def _note(self, text: str, advice: str = "", column: str | None = None) -> None:
        self.notices[Notice(DOUBT, text, advice, column)] = None

    def _ask(self, view: View) -> dict[str, list[Account]]:
        accounts = accounts_of(self._describe(view))
        self.asked_for_names = self.asked_for_names or bool(accounts)
        return accounts

    @functools.cached_property
    def _names(self) -> dict[str, list[str]]:
        accounts = self._ask(View(self._schema, names_only=True))
        if not (accounts or self._schema.columns or self._schema.names):
            raise InvalidValueError(
                "No site shares its column names, so the analysis needs a schema. Pass one with "
                "--schema."
            )
        return {site: [each.name for each in own] for site, own in accounts.items()}

    @functools.cached_property
    def _keys(self) -> dict[str, set[str]]:
        return {site: set(map(name_key, names)) for site, names in self._names.items()}

    def spellings(self, name: str) -> Iterator[str]:
        yield from super().spellings(name)
        for site, keys in self._keys.items():
            if name_key(name) in keys:
                yield from matching_names(name, self._names[site])

    def settle(self, names: Sequence[Name], categorical: Sequence[str], everything: bool) -> None:
        schema, codes = self._schema, set(map(name_key, categorical))
        for written in names:
            self._refuse_two_spellings(written.name)
        needed = {name_key(name.name): name for name in names}
        listed = [name.name for name in names]
        if everything:
            in_files = (name for own in self._names.values() for name in own)
            listed = [*(schema.names or in_files), *schema.columns, *listed]
        listed = _distinct(schema.declared_name(name) or name for name in listed)
        listed = [n for n in listed if schema.rule(n).type != IGNORE and not schema.is_id(n)]
        unsettled = [name for name in listed if not self._is_settled(name, name_key(name) in codes)]
        accounts = self._accounts(unsettled, codes, listed) if unsettled else {}
        if (everything or unsettled) and not self._names:
            self._note(
                "No site shares its column names, so only the schema's columns are known, and "
                "those with no `levels` are read as numbers."
            )
        found = {}
        for name in listed:
            key, rule = name_key(name), schema.rule(name)
            if key in accounts or (everything and key not in self.found):
                self._check_present(name, needed.get(key))
            if key in accounts:
                if each := self._judge(name, accounts[key], key in codes, key in needed):
                    found[key] = name, each
            else:
                found[key] = self.found.get(key, (name, Found(rule.type or NUMBER)))
        # In the files' order, if every column is to be described.
        self.found = {**found, **self.found, **found} if everything else self.found | found

    def _is_settled(self, name: str, is_code: bool) -> bool:
        rule = self._schema.rule(name)
        if known := self.found.get(name_key(name)):
            return bool(rule.levels or known[1].levels or not is_code or known[1].type == DATE)
        return bool(rule.levels) or rule.type == DATE or (rule.type == NUMBER and not is_code)

    def _accounts(
        self, names: list[str], codes: set[str], used: list[str]
    ) -> dict[str, dict[str, Account]]:
        """By the column's key, and then by site."""

        def ask(categories: Iterable[str]) -> dict[str, dict[str, Account]]:
            schema = self._schema.with_rules({name: {"type": CATEGORY} for name in categories})
            found: dict[str, dict[str, Account]] = {name_key(name): {} for name in names}
            accounts = self._ask(View(schema, columns=tuple(names))) if self._names else {}
            for site, own in accounts.items():
                for account in own:
                    found.get(name_key(account.name), {})[site] = account
            return found

        categories = [name for name in names if name_key(name) in codes]
        found = ask(categories)
        # What one site's source declares a category is one everywhere.
        mixed = [
            name
            for name in names
            if any(each.declared for each in found[name_key(name)].values())
            and any(each.type == NUMBER for each in found[name_key(name)].values())
        ]
        self._note_idle_rules(used)
        return ask([*categories, *mixed]) if mixed else found

    def _note_idle_rules(self, used: Sequence[str]) -> None:
        """A misspelt name would silently leave a column's missing codes in the analysis."""
        schema, keys = self._schema, set(map(name_key, used))
        overridden = (name for own in schema.sites.values() for name in own.get("columns", {}))
        for name in _distinct([*schema.columns, *overridden]) if self._names else ():
            if not any(name_key(name) in own for own in (keys, *self._keys.values())):
                hint = check.suggestion(name, used).strip()
                self._note(f"The schema has rules for {name!r}, which no site has.", hint, name)

    def _refuse_two_spellings(self, name: str) -> None:
        """Two spellings stand for one column, unless a site has both."""
        first = self._spellings.setdefault(name_key(name), self._schema.declared_name(name) or name)
        for site, names in self._names.items() if first != name else ():
            if first in names and name in names:
                raise _twins_error(site, first, name)

    @functools.cached_property
    def _twins(self) -> dict[str, tuple[str, str, str]]:
        twins = {}
        for site, names in self._names.items():
            seen: dict[str, str] = {}
            for name in names:
                if (first := seen.setdefault(name_key(name), name)) != name:
                    twins[name_key(name)] = site, first, name
        return twins

    def _check_present(self, name: str, needed: Name | None) -> None:
        if needed is None and name_key(name) in self._twins:
            raise _twins_error(*self._twins[name_key(name)])
        lacking = [
            site
            for site, keys in self._keys.items()
            if name_key(name) not in keys and not matching_names(name, self._schema.at(site).absent)
        ]
        if lacking and (needed or len(lacking) == len(self._keys)):
            known = self._names[lacking[0]]
            hint = check.suggestion(name, known) or f" {lacking[0]} has: {', '.join(known[:40])}."
            at = needed.at if needed and needed.at and needed.at.text != needed.at.source else None
            raise error_at(at, f"There is no column {name!r} at {', '.join(lacking)}.{hint}")
        for site in lacking:
            self._absent.setdefault(site, []).append(name)
            self._note(
                f"{site} has no column {name!r}, so its rows count as missing there.", "", name
            )

    def _judge(
        self, name: str, seen: Mapping[str, Account], is_code: bool, is_needed: bool
    ) -> Found | None:
        if any(each.type == DATE for each in seen.values()):
            if not is_needed:
                self._note(f"{name} is left out: it holds dates.")
            return Found(DATE) if is_needed else None
        numeric = [site for site, each in seen.items() if each.type == NUMBER]
        wordy = [site for site, each in seen.items() if each.type in (CATEGORY, TEXT)]
        if numeric and wordy:
            raise InvalidValueError(
                f"{name} holds numbers at {numeric[0]} and text at {wordy[0]}. Correct the file, "
                "or give the column's `missing` codes, `levels` or `type` in a schema."
            )
        if not (wordy or is_code or self._schema.rule(name).type == CATEGORY):
            return Found(NUMBER)
        levels = {level for each in seen.values() for level in each.levels}
        if not 0 < len(levels) <= MAX_LEVELS or any(seen[site].type == TEXT for site in wordy):
            reason = "no site shares its levels, which are many, rare or private."
            advice = "To use it, list its `levels` in a schema."
            if is_needed:
                raise InvalidValueError(f"{name} cannot be used: {reason} {advice}")
            self._note(f"{name} is left out: it holds text, and {reason}", advice)
            return None
        orders = [each.levels for each in seen.values() if each.declared]
        ordered = self._in_declared_order(name, self._merge_spellings(name, levels), orders)
        are_codes = is_code and not orders and self._schema.rule(name).type != CATEGORY
        is_number = are_codes and all(re.fullmatch(r"-?[\d.]+", level) for level in levels)
        is_ordered = all(each.ordered for each in seen.values() if each.levels)
        return Found(NUMBER if is_number else CATEGORY, ordered, is_ordered)

    def _in_declared_order(
        self, name: str, levels: tuple[str, ...], orders: list[tuple[str, ...]]
    ) -> tuple[str, ...]:
        """Each site's order has only the levels that it shares, so together they give the whole."""
        sorter = graphlib.TopologicalSorter[str]()
        for order in orders:
            for index, level in enumerate(order):
                sorter.add(loosely(level), *map(loosely, order[:index]))
        try:
            places = {level: index for index, level in enumerate(sorter.static_order())}
        except graphlib.CycleError:
            if not any(len({*map(loosely, order)}) < len(order) for order in orders):
                text = f"In {name}, the sites order the levels differently, so they are sorted."
                self._note(text, "", name)
            return levels
        return tuple(sorted(levels, key=lambda level: places.get(loosely(level), len(places))))

    def _merge_spellings(self, name: str, levels: set[str]) -> tuple[str, ...]:
        """Keeps one of "Male" and "male", which sites then match loosely, but both of Aa and AA."""
        spellings: dict[str, list[str]] = {}
        for level in sorted(levels, key=level_order):
            spellings.setdefault(loosely(level), []).append(level)
        kept = []
        for key, own in spellings.items():
            is_genotype = re.fullmatch(r"(([a-z])/?\2)+", key) is not None
            kept += own if is_genotype else own[:1]
            if len(own) > 1:
                how = "apart" if is_genotype else "as one level"
                text = f"In {name}, {' and '.join(map(repr, own))} are counted {how}."
                self._note(text, "A schema can change that.", name)
        return tuple(kept)

    def document(self) -> dict[str, Any]:
        """The study file, with all that was found."""
        document, schema = dict(self.file.document), self._schema
        for site, names in self._absent.items():
            absent = _distinct([*schema.at(site).absent, *names])
            override = {**schema.sites.get(site, {}), "absent": absent}
            document["sites"] = {**document.get("sites", {}), site: override}
        found = {name: attrs.asdict(f) | {"levels": [*f.levels]} for name, f in self.found.values()}
        return {**document, "study": {**document.get("study", {}), "found": found}}


def _twins_error(site: str, first: str, second: str) -> InvalidValueError:
    return InvalidValueError(
        f"{site} has both {first!r} and {second!r}, which one analysis cannot tell apart. "
        f"Give one another name in a schema, as in columns.other = {{ from = {second!r} }}."
    )


def _distinct(names: Iterable[str]) -> list[str]:
    by_key: dict[str, str] = {}
    for name in names:
        by_key.setdefault(name_key(name), name)
    return list(by_key.values())
