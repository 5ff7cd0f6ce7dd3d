"""Plans a study that has no sites to ask, and finds the mistakes that its text alone shows."""

from __future__ import annotations

import contextlib
import difflib
import re
from collections.abc import Iterable, Sequence
from typing import Any

from fedcomp.analytics.engine import planning
from fedcomp.analytics.engine.planning import StudyPlan
from fedcomp.analytics.methods import registry
from fedcomp.analytics.rules.limits import MIN_CLIENTS
from fedcomp.analytics.study.attachments import attach
from fedcomp.analytics.study.file import Found, Header, StudyFile, load_study_file
from fedcomp.analytics.study.scope import Columns, Scope
from fedcomp.core.errors import FedcompError, InvalidValueError
from fedcomp.expressions import nodes
from fedcomp.expressions.nodes import COMPARISONS, Call, Constant, Name, Node, Text
from fedcomp.tables.documents import suggestion
from fedcomp.tables.schema import CATEGORY, DATE, IGNORE, NUMBER
from fedcomp.tables.spelling import level_order, name_key, to_number


class _GuessedColumns(Columns):
    """Without a [study] table the sites say what a column is. Here, its uses have to."""

    def __init__(self, file: StudyFile) -> None:
        super().__init__(file)
        self._words: dict[str, set[str]] = {}
        self._dates: set[str] = set()
        self._codes: set[str] = set()

    def watch(self, root: Node) -> None:
        for node, _ in nodes.walk(root):
            match node:
                case Call("days", arguments):
                    self._dates |= {name_key(n.name) for n in arguments if isinstance(n, Name)}
                case Call("in", (Name(name), Call("list", items))):
                    self._compared(name, items)
                case Call(function, (Name(name), item) | (item, Name(name))):
                    if function in COMPARISONS:
                        self._compared(name, [item], function in ("==", "!="))

    def _compared(self, name: str, items: Sequence[Node], is_equality: bool = True) -> None:
        for item in items:
            match item:
                case Text(text) | Call("date", (Text(text),)) if re.match(r"\d{4}-\d\d-\d", text):
                    self._dates.add(name_key(name))
                case Name(other) if self.file.schema.rule(other).type == DATE:
                    self._dates.add(name_key(name))
                case Text(text) | Name(text) if is_equality and not self.is_declared(text):
                    self._words.setdefault(name_key(name), set()).add(text)
                case Constant(value) if is_equality:
                    self._words.setdefault(name_key(name), set()).add(nodes.number_text(value))

    def settle(self, names: Sequence[Name], categorical: Sequence[str], everything: bool) -> None:
        self._codes |= set(map(name_key, categorical))
        schema = self.file.schema
        listed = [name.name for name in names]
        for name in [*listed, *schema.names, *schema.columns] if everything else listed:
            is_used = schema.rule(name).type != IGNORE and not schema.is_id(name)
            if is_used and not self.derived_name(name):
                self.found[name_key(name)] = schema.declared_name(name) or name, self._guess(name)

    def _guess(self, name: str) -> Found:
        key, rule = name_key(name), self.file.schema.rule(name)
        if rule.levels or rule.type == DATE or (rule.type is None and key in self._dates):
            return Found(rule.type or DATE)
        words = self._words.get(key, set()) | {*filter(None, [rule.reference])}
        if rule.type != NUMBER and any(to_number(word) is None for word in words):
            return Found(CATEGORY, (*sorted(words - {"other"}), "other"))
        if key in self._codes or rule.type == CATEGORY:
            return Found(rule.type or NUMBER, tuple(sorted(words | {"0", "1"}, key=level_order)))
        return Found(NUMBER)

    def describable(self) -> list[str]:
        return [name for name, _ in self.found.values()]


class _WatchedScope(Scope):
    def __init__(self, columns: _GuessedColumns) -> None:
        super().__init__(columns)
        self._watch = columns.watch

    def expect(
        self, used: Iterable[Node], categorical: Iterable[str] = (), *, everything: bool = False
    ) -> None:
        for node in (used := list(used)):
            self._watch(node)
        super().expect(used, categorical, everything=everything)


def _guessed(file: StudyFile) -> dict[str, Any]:
    columns = _GuessedColumns(file)
    for node in (*file.include.values(), *file.derive.values()):
        columns.watch(node)
    # One analysis can show what another's column is, so each is read twice. Planning raises later.
    for table in 2 * [*file.analyses.values()]:
        with contextlib.suppress(FedcompError):
            method, scope = registry.from_table(table, (), ""), _WatchedScope(columns)
            where = [scope.read(method.where, "where").node] if method.where else []
            scope.expect(where, method.categorical)
            method.declare(scope)
    return {name: {"type": f.type, "levels": [*f.levels]} for name, f in columns.found.values()}


def plan_alone(file: StudyFile) -> StudyPlan:
    """A study that lists no sites gets those that it has overrides for, and enough others."""
    if not file.analyses:
        raise InvalidValueError("The study file has no [analyses.NAME] table to run.")
    header = file.header or Header()
    least, sites = header.min_clients or MIN_CLIENTS, [*(header.sites or file.schema.sites)]
    if not header.sites:
        others = (f"site{number}" for number in range(1, min(least, 1000) + 1))
        sites = [*dict.fromkeys([*sites, *others])][: max(least, len(sites))]
    causes = [
        f"The schema has overrides for {site!r}, which is not a site.{suggestion(site, sites)}"
        for site in file.schema.sites
        if site not in sites
    ]
    if len(sites) < least:
        causes.append(
            f"A result needs {least} sites (min_clients), and the study has {len(sites)}."
        )
    study = {**file.document.get("study", {}), "sites": sites}
    document = attach({**file.document, "study": study}, file.folder)
    if file.header is None:
        study["found"] = _guessed(load_study_file(document))
    errors: list[FedcompError] = [*map(InvalidValueError, causes)]
    with planning.collecting(errors):
        plan = planning.plan_study(document, header.methods)
    if causes:
        raise InvalidValueError("\n".join(error.message for error in errors))
    planning.raise_together(errors)
    return plan


def slips(plan: StudyPlan) -> list[str]:
    """What does not stop a run, and is yet likely to be a mistake."""
    schema, errors = plan.file.schema, list[FedcompError]()
    if plan.header.found is None:
        for name in plan.file.derive:
            with planning.collecting(errors):
                Scope(Columns(plan.file)).condition(nodes.call("missing", Name(name)))
    known = [*schema.names, *schema.columns, *plan.file.derive, *filter(None, [schema.id])]
    keys = set(map(name_key, known))
    return [
        *dict.fromkeys(f"No analysis could use this derived column. {e.message}" for e in errors),
        *(
            f"The study reads {name!r}, which is not under [columns].{hint}"
            for name in plan.columns
            if name_key(name) not in keys and (hint := _near(name, known))
        ),
    ]


def _near(name: str, known: Sequence[str]) -> str:
    """As in `wieght`. Neither `dose2` beside `dose1` is a slip, nor `height` beside `weight`."""
    alike = [
        other
        for other in known
        if re.findall(r"\d", other) == re.findall(r"\d", name)
        and (abs(len(other) - len(name)) == 1 or sorted(other) == sorted(name))
    ]
    return suggestion(name, difflib.get_close_matches(name, alike, cutoff=0.8))
