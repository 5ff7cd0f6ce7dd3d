"""What a study means, reads and asks, worked out with no data."""

from __future__ import annotations

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import attrs

from fedcomp.analytics.methods import registry
from fedcomp.analytics.methods.interface import Declaration, Method
from fedcomp.analytics.methods.options import option_of
from fedcomp.analytics.rules.limits import MIN_CELL, MIN_CLIENTS, Limits
from fedcomp.analytics.study.file import Header, StudyFile, load_study_file
from fedcomp.analytics.study.scope import Columns, Scope
from fedcomp.analytics.study.variables import Variable
from fedcomp.core.errors import FedcompError, FormatError, InvalidValueError, PrivacyError
from fedcomp.expressions.nodes import Node, to_json
from fedcomp.expressions.sources import EVERYONE, columns_in, reads_site
from fedcomp.tables.schema import Schema
from fedcomp.tables.spelling import name_key

DIGEST_VERSION = 2
# The name of the analysis in the study that a single command makes.
SINGLE = "analysis"


@attrs.frozen(eq=False, slots=False)
class Planned:
    """One analysis. `where` picks its rows, and `columns` are those of the files that it reads."""

    name: str
    method: Method[Any]
    declaration: Declaration
    where: Node
    scope: Scope

    @property
    def variables(self) -> list[Variable]:
        declared = self.declaration
        return [*declared.needs, *declared.groups_by, *declared.describes, *declared.may_lack]

    @property
    def named(self) -> list[Variable]:
        """The columns, derived or not, that its variables are made from."""
        read = self.columns
        return [each for each in self.scope.variables if columns_in(each.node) <= read]

    @functools.cached_property
    def columns(self) -> frozenset[str]:
        nodes = [self.where, *(variable.node for variable in self.variables)]
        return frozenset(self.declaration.clusters).union(*map(columns_in, nodes))

    @property
    def shows_sites(self) -> bool:
        """Whether a figure can be one site's own."""
        nodes = [self.where, *(variable.node for variable in self.variables)]
        return self.declaration.shows_sites or any(map(reads_site, nodes))


@attrs.frozen(eq=False, slots=False)
class StudyPlan:
    """`criteria` are the file's `include`, and `scope` has given them their meaning."""

    file: StudyFile
    limits: Limits
    criteria: tuple[Node, ...]
    analyses: Mapping[str, Planned]
    scope: Scope

    @property
    def document(self) -> Mapping[str, Any]:
        return self.file.document

    @property
    def header(self) -> Header:
        return self.file.header or Header()

    @property
    def title(self) -> str | None:
        return self.header.title

    @property
    def data(self) -> str | None:
        return self.header.data

    @property
    def sites(self) -> tuple[str, ...]:
        return self.header.sites or ()

    @functools.cached_property
    def schema(self) -> Schema:
        """How the sites read their files."""
        return self.file.site_schema()

    @functools.cached_property
    def selecting_columns(self) -> frozenset[str]:
        patient = [self.file.schema.id] if self.file.schema.id else []
        return frozenset(patient).union(*map(columns_in, self.criteria))

    @functools.cached_property
    def columns(self) -> tuple[str, ...]:
        """Those of the sites' files that anything reads."""
        used = (each.columns for each in self.analyses.values())
        return tuple(sorted(self.selecting_columns.union(*used)))

    @functools.cached_property
    def setting(self) -> str:
        """A digest of all but the analyses: the sites, the limits, and who is included."""
        reading = _reading(self.schema, self.selecting_columns)
        data = [self.data, *sorted(self.schema.tables)] if self.schema.tables else self.data
        return _digest([DIGEST_VERSION, data, self.sites, self.limits, self.criteria, reading])

    @functools.cached_property
    def meanings(self) -> dict[str, str]:
        """A digest of what each analysis computes and publishes."""
        return {name: self._meaning(each) for name, each in self.analyses.items()}

    @functools.cached_property
    def digest(self) -> str:
        """Titles, labels, formatting, spacing and comments do not count."""
        return _digest([self.setting, [*self.meanings.items()]])

    def _meaning(self, planned: Planned) -> str:
        method, declared = planned.method, planned.declaration
        fields = attrs.fields_dict(type(method))
        options = {
            key: value
            for key, value in registry.to_table(method).items()
            if key == "kind"
            or not (option_of(fields[key]).cosmetic or option_of(fields[key]).parsed)
        }
        variables = [
            [[each.node, each.levels, each.rule.reference] for each in listed]
            for listed in (
                declared.needs,
                declared.groups_by,
                declared.describes,
                declared.may_lack,
            )
        ]
        source = None if method.kind in registry.BUILT_IN else registry.import_name(type(method))
        rest = [
            planned.where,
            declared.meaning,
            declared.clusters,
            _reading(self.schema, planned.columns),
        ]
        return _digest([source, options, variables, *rest])


def _reading(schema: Schema, columns: Iterable[str]) -> Any:
    """The part of the schema that bears on some columns."""
    keys = set(map(name_key, columns := schema.behind(columns)))

    def narrowed(table: Mapping[str, Any]) -> dict[str, Any]:
        rules = {
            name: {key: _in_order(key, value) for key, value in rule.items() if key != "label"}
            for name, rule in table.get("columns", {}).items()
            if name_key(name) in keys
        }
        rest = {key: value for key, value in table.items() if key not in ("tables", "derive")}
        return {**rest, "columns": {name: rule for name, rule in rules.items() if rule}}

    sites = {site: narrowed(override) for site, override in schema.sites.items()}
    sites = {site: own for site, own in sites.items() if own != {"columns": {}}}
    found = {**narrowed(schema.document), "sites": sites}
    for link in filter(None, map(schema.link, columns)):
        meaning = [link.table, link.take, link.terms, link.conditions, link.value, link.order]
        found[f"derive.{link.name}"] = meaning
    for table, read in schema.read_in_tables(columns).items():
        found[f"tables.{table}"] = _reading(schema.tables[table], read)
    return found


def _in_order(key: str, value: Any) -> Any:
    """The order of a table's keys means nothing, but for levels."""
    return [*value.items()] if key == "levels" and isinstance(value, Mapping) else value


def _digest(meaning: Any) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, Node):
            return to_json(value)
        if attrs.has(type(value)):
            return [getattr(value, field.name) for field in attrs.fields(type(value)) if field.eq]
        return dict(value) if isinstance(value, Mapping) else str(value)

    return hashlib.sha256(json.dumps(meaning, default=plain, sort_keys=True).encode()).hexdigest()


@contextmanager
def in_analysis(name: str) -> Iterator[None]:
    try:
        yield
    except (InvalidValueError, FormatError) as error:
        if name == SINGLE or error.message.startswith(f"analyses.{name}"):
            raise
        raise type(error)(f"analyses.{name}: {error.message}") from None


@contextmanager
def collecting(errors: list[FedcompError]) -> Iterator[None]:
    try:
        yield
    except (InvalidValueError, FormatError) as error:
        errors.append(error)


def raise_together(errors: Sequence[FedcompError]) -> None:
    """Several analyses can meet one mistake, such as one in a derived column. It is told once."""
    causes: dict[str, str] = {}
    for error in errors:
        causes.setdefault(re.sub(r"^analyses\.[^:]*: (?=.*\n)", "", error.message), error.message)
    if len(causes) > 1:
        listed = "\n".join(f"- {text}" for text in causes.values())
        raise InvalidValueError(f"The study has {len(causes)} mistakes.\n{listed}")
    if errors:
        raise errors[0]


def declare(name: str, method: Method[Any], columns: Columns) -> Planned:
    scope = Scope(columns)
    scope.expect([], method.categorical)
    declaration = method.declare(scope)
    if method.where is None or method.reads_where:
        return Planned(name, method, declaration, EVERYONE, scope)
    where = scope.read(method.where, "where").node
    scope.expect([where])
    return Planned(name, method, declaration, scope.condition(where), scope)


def bind_criteria(columns: Columns) -> tuple[Scope, tuple[Node, ...]]:
    scope = Scope(columns)
    scope.expect([])
    return scope, tuple(map(scope.condition, columns.file.include.values()))


def plan_study(document: Any, methods: Sequence[str] = ()) -> StudyPlan:
    """Raises, all at once, the errors that need no data. Only the `methods` listed are imported."""
    file = load_study_file(document)
    columns, header = Columns(file), file.header or Header()
    if unlisted := [name for name in header.methods if name not in methods]:
        raise PrivacyError(
            f"The study uses the method {unlisted[0]!r}, which is not in this site's `methods`."
        )
    analyses, errors = {}, list[FedcompError]()
    with collecting(errors):
        scope, criteria = bind_criteria(columns)
    for name, table in file.analyses.items():
        with collecting(errors), in_analysis(name):
            method = registry.from_table(table, header.methods, f"analyses.{name}")
            analyses[name] = declare(name, method, columns)
    raise_together(errors)
    limits = Limits(header.min_cell or MIN_CELL, header.min_clients or MIN_CLIENTS)
    return StudyPlan(file, limits, criteria, analyses, scope)
