"""Finds where the sites disagree in units, codes, spellings or missing values.

Only counts are summed. Each site judges itself against the totals, and a second sum says how many
stand out. Its own figures go to its own log.
"""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Iterator, Mapping

import attrs

from fedcomp.analytics.notices import DOUBT, Notice
from fedcomp.analytics.queries import agreement
from fedcomp.analytics.queries.agreement import Distribution, Doubts, Verdict
from fedcomp.analytics.queries.rows import INCLUDED
from fedcomp.analytics.queries.steps import Steps, ask, each, together
from fedcomp.analytics.rules.census import Gaps
from fedcomp.analytics.rules.limits import Limits
from fedcomp.analytics.study.variables import Variable
from fedcomp.core.formatting import counted
from fedcomp.core.values import Array
from fedcomp.tables.spelling import by_value

CAUSES = {
    "values": "for values far from the other sites', as another unit would give",
    "codes": "for codes or spellings that differ from the other sites'",
    "missing": "for the share of missing values",
    "name": "for another spelling of the column's name, which is taken to mean the same column",
}
IN_EACH_LOG = "The figures are in the log of each."


@attrs.frozen(eq=False)
class Comparison:
    """`pooled` has the totals of each column's Distribution."""

    pooled: dict[Variable, Array]
    notices: list[Notice]


def compare(columns: Mapping[Variable, Gaps], sites: int, limits: Limits) -> Steps[Comparison]:
    def one(variable: Variable, gaps: Gaps) -> Steps[tuple[Array, list[Notice]]]:
        is_open = gaps.sites >= limits.min_clients and limits.is_enough(gaps.present)
        distribution = Distribution(INCLUDED, variable, is_open and not variable.is_date, gaps.rows)
        pooled = yield from ask(distribution)
        notices = list(_spellings(variable))
        for kind, count in (yield from ask(Verdict(INCLUDED, distribution, pooled))).items():
            stand = f"{count} of {sites} sites {'stands' if count == 1 else 'stand'}"
            text = f"In {variable.name}, {stand} out {CAUSES[kind]}."
            notices.append(Notice(DOUBT, text, IN_EACH_LOG, variable.name, kind))
        return pooled, notices

    tasks = {variable: one(variable, gaps) for variable, gaps in columns.items()}
    found, doubting = yield from together([each(tasks), ask(Doubts(INCLUDED))])
    notices = [notice for _, own in found.values() for notice in own]
    if doubting:
        text = f"At {counted(doubting, 'site')}, how to read the table was in doubt."
        notices.append(Notice(DOUBT, text, "Its log says why.", subject=agreement.READING))
    return Comparison({variable: pooled for variable, (pooled, _) in found.items()}, notices)


def _spellings(variable: Variable) -> Iterator[Notice]:
    """Levels that the sites have named, and that may be one: Y and Yes, or Zurich and Zürich."""
    levels = variable.levels if variable.is_open and variable.levels else ()
    for first, second in itertools.combinations(levels, 2):
        short, long = sorted((first, second), key=len)
        is_word = long.isalpha() and (not long.isupper() or long in ("YES", "NO", "MALE", "FEMALE"))
        is_initial = len(short) == 1 < len(long) and is_word
        if is_initial:
            starting = {level for level in levels if level.casefold().startswith(short.casefold())}
            is_initial = starting == {short, long}
        if is_initial or (_bare(first) == _bare(second) and first.casefold() != second.casefold()):
            yield Notice(
                DOUBT,
                f"In {variable.name}, {first!r} and {second!r} are counted apart.",
                "If they mean the same, list both as codes of one level in a schema.",
                variable.name,
            )


def _bare(level: str) -> str:
    letters = unicodedata.normalize("NFKD", by_value(level)).casefold()
    return re.sub(r"[\u0300-\u036f]|(?<=\D)[ _-](?=[^\W_])", "", letters)
