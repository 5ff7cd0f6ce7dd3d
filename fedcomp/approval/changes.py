"""How a study differs from one that the site has approved."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fedcomp.analytics.engine import amendments
from fedcomp.analytics.engine.planning import Planned, StudyPlan
from fedcomp.analytics.methods import registry
from fedcomp.analytics.report import Item, Section
from fedcomp.approval import contents
from fedcomp.approval.admission import Approved
from fedcomp.core.errors import PrivacyError
from fedcomp.core.sources import DataSource
from fedcomp.expressions.nodes import to_text
from fedcomp.tables.spelling import matching_names

_ORDER = "in the order of its parts, or in how its columns are read"
_UNLESS = "A run asks you to approve again only if another site's data has changed."


def covering(study: StudyPlan, approved: Sequence[Approved]) -> Approved | None:
    """The latest approval that the study could run under, and one in force if there is any."""
    found = [each for each in approved if amendments.covers(each.study, study)]
    return next(reversed([each for each in found if not each.approval.has_expired] or found), None)


def amended(study: StudyPlan, approved: Sequence[Approved]) -> Approved | None:
    """The approved study that is most like it, if any has its title or one of its analyses."""

    def likeness(each: Approved) -> tuple[int, bool]:
        shared = each.study.meanings.items() & study.meanings.items()
        return len(shared), each.study.title == study.title

    return max((each for each in approved[::-1] if any(likeness(each))), key=likeness, default=None)


def what_differs(
    study: StudyPlan, approved: Sequence[Approved], source: DataSource
) -> list[Section]:
    if earlier := covering(study, approved):
        return [_unchanged(earlier, source.fingerprint())]
    if (earlier := amended(study, approved)) is None:
        return []
    text = f"It needs a new approval. Beside {_named(earlier)}, only this differs:"
    return [
        Section("What differs from the approved study", [text, *_changes(earlier.study, study)])
    ]


def _named(approved: Approved) -> str:
    approval = approved.approval
    return f"the study {approval.fingerprint[:12]}, approved on {approval.approved:%Y-%m-%d}"


def _unchanged(earlier: Approved, data: bytes) -> Section:
    approval = earlier.approval
    text = f"It computes nothing but what is in {_named(earlier)}."
    try:
        approval.check_in_force()
        approval.check_data(data)
    except PrivacyError as error:
        return Section("It needs approving again", [f"{text} {error.message}"])
    until = f" That approval lasts until {approval.expires:%Y-%m-%d}." if approval.expires else ""
    return Section("It needs no new approval", [f"{text}{until} {_UNLESS}"])


def _changes(old: StudyPlan, new: StudyPlan) -> Iterator[Item]:
    if old.setting != new.setting:
        yield Item("For the whole study", [*_differences(_setting(old), _setting(new))] or [_ORDER])
    for name, planned in new.analyses.items():
        if name not in old.analyses:
            added = contents.described(planned)
            yield Item(f"New: {added.text}", added.details)
        elif old.meanings[name] != new.meanings[name]:
            before, now = _analysis(old, old.analyses[name]), _analysis(new, planned)
            yield Item(
                f"The analysis {name!r} has changed", [*_differences(before, now)] or [_ORDER]
            )
    for name in old.analyses:
        if name not in new.analyses:
            yield Item(f"The analysis {name!r} is deleted")


def _differences(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    for key in dict.fromkeys([*new, *old]):
        if key not in old:
            yield f"added: {key} {new[key]}".rstrip()
        elif key not in new:
            yield f"removed: {key} {old[key]}".rstrip()
        elif old[key] != new[key]:
            yield f"{key} {new[key]} (it was {old[key]})"


def _setting(study: StudyPlan) -> dict[str, str]:
    criteria = (f"includes only {to_text(node)}" for node in study.file.include.values())
    return {
        "sites:": ", ".join(study.sites),
        "min_cell:": str(study.limits.min_cell),
        "min_clients:": str(study.limits.min_clients),
        "id:": study.schema.id or "none",
        **dict.fromkeys(criteria, ""),
        **_reading(study, [*study.selecting_columns, *(v.name for v in study.scope.variables)]),
        **_for_whole_files(study.schema.document, "every site"),
        **{
            key: value
            for site, override in study.schema.sites.items()
            for key, value in _for_whole_files(override, site).items()
        },
    }


def _for_whole_files(table: Mapping[str, Any], site: str) -> dict[str, str]:
    return {f"at {site}, {line}": "" for line in contents.settings_in(table)}


def _analysis(study: StudyPlan, planned: Planned) -> dict[str, str]:
    options = registry.to_table(planned.method)
    options.pop("title", None)
    names = [*planned.columns, *(variable.name for variable in planned.scope.variables)]
    return {
        **{f"{key}:": contents.shown(v) for key, v in options.items()},
        **_reading(study, names),
    }


def _reading(study: StudyPlan, names: Iterable[str]) -> dict[str, str]:
    """Each column, and all that the study says of it but its label."""
    found = {}
    for name in sorted(study.schema.behind(names)):
        derived = [study.file.derive[each] for each in matching_names(name, study.file.derive)]
        found[f"the column {name}"] = "".join(f"= {to_text(node)}" for node in derived)
        if link := study.schema.link(name):
            found[f"the column {name}"] = f"is {link.describe()}"
            lines = contents.reading_of(study.schema.tables[link.table])
            found |= {f"in {link.table}, {line}": "" for line in lines}
        schema = study.file.schema if derived else study.schema
        tables = {"": schema.document, **{f" at {s}": own for s, own in schema.sites.items()}}
        for place, table in tables.items():
            lines = contents.rule_of(name, table, but="label")
            found |= {f"for {name}{place}, {line}": "" for line in lines}
    return found
