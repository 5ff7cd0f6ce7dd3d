"""Deals the patients into folds, none of which is thin."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.models.likelihood import Likelihood
from fedcomp.analytics.notices import METHOD, RULE, WithheldError
from fedcomp.analytics.queries.counts import tally
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query, Steps, T, ask, ask_all
from fedcomp.analytics.study.scope import SITE
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node, call
from fedcomp.expressions.sources import EVERYONE

MOST_FOLDS = 20
# Without --folds, the first of these that leaves no fold thin.
_USUAL = (10, 5, 3)


@attrs.frozen(eq=False)
class Folds:
    """They are groups of `sites`, or else random, with those who meet `spread` dealt evenly.

    Once they are counted, `sizes` has each one's rows.
    """

    count: int
    spread: Node = EVERYONE
    sites: Mapping[str, int] | None = None
    sizes: tuple[int, ...] = ()

    def of(self, rows: Rows) -> Array:
        return rows.cached(self, lambda: self._dealt(rows))

    def _dealt(self, rows: Rows) -> Array:
        if self.sites is not None:
            return np.full(len(rows), self.sites.get(rows.site, 0))
        folds, meets, ids = np.zeros(len(rows), np.intp), rows.meet(self.spread), rows.ids
        if ids is not None:
            meets = np.isin(ids, ids[meets])
        for stratum in (meets, ~meets):
            folds[stratum] = rows.subset(stratum).folds(self.count)
        return folds

    def sites_in(self, fold: int) -> list[str]:
        return [site for site, place in (self.sites or {}).items() if place == fold]


@attrs.frozen(eq=False)
class FoldSizes(Query[tuple[Array, Array]]):
    """The rows and the patients, by condition and then by fold."""

    reveals = "numbers of patients in each fold, by outcome and by level"

    folds: Folds
    conditions: Sequence[Node]

    def at_site(self, rows: Rows) -> Sequence[Array]:
        folds, count, ids = self.folds.of(rows), self.folds.count, rows.ids
        members = map(rows.meet, self.conditions)
        return [
            np.array([tally(folds[m], count, None if ids is None else ids[m]) for m in members])
        ]

    def decode(self, totals: Sequence[Array]) -> tuple[Array, Array]:
        return totals[0][:, 0], totals[0][:, 1]


def _outcome_groups(likelihood: Likelihood) -> list[Node]:
    """The gradient over a fold has the sums of the terms over each of these."""
    family, outcome = likelihood.family, likelihood.outcome
    if family.outcome.is_binary:
        return [call("==", outcome, code) for code in ((1,) if family.follows_up else (1, 0))]
    return [] if family.outcome.usual is None else [call("!=", outcome, family.outcome.usual)]


def deal(bound: Bound, likelihood: Likelihood, wanted: str | None) -> Steps[Folds]:
    groups = [*_outcome_groups(likelihood), EVERYONE]
    if wanted == SITE:
        folds, (rows, patients) = yield from _of_sites(bound, groups)
    else:
        folds, (rows, patients) = yield from _random(bound, groups, wanted)
    # Each fit needs every outcome, and is a regression like any other.
    least = bound.limits.least_patients(likelihood.parameters)
    if (np.count_nonzero(rows, axis=1) < 2).any() or (
        patients[-1].sum() - patients[-1].max() < least
    ):
        raise WithheldError("One fold holds so many of the patients that too few are left to fit.")
    return attrs.evolve(folds, sizes=tuple(rows[-1].tolist()))


def _random(
    bound: Bound, groups: list[Node], wanted: str | None
) -> Steps[tuple[Folds, tuple[Array, Array]]]:
    tried = [Folds(count, groups[0]) for count in ([int(wanted)] if wanted else _USUAL)]
    sizes = yield from ask_all(FoldSizes(bound.patients, folds, groups) for folds in tried)
    for folds, (rows, patients) in zip(tried, sizes, strict=True):
        if patients[-1].all() and not any(map(bound.limits.is_thin, patients.ravel().tolist())):
            return folds, (rows, patients)
    few = "no patients" if bound.limits.are_off else f"{bound.limits.few}, in all or of one outcome"
    advice = "Use fewer folds." if wanted else "Give --strength."
    raise WithheldError(f"One of {tried[-1].count} folds would have {few}. {advice}")


def _of_sites(bound: Bound, groups: list[Node]) -> Steps[tuple[Folds, tuple[Array, Array]]]:
    sites = bound.sites
    apart = Folds(len(sites), sites={site: place for place, site in enumerate(sites)})
    rows, patients = yield from ask(FoldSizes(bound.patients, apart, groups))
    spans = bound.limits.join_thin(*patients.tolist())
    if len(spans) < len(sites):
        few = f"{bound.limits.few}, in all or of one outcome,"
        bound.note(RULE, f"A site with {few} is left out together with the next.")
    places = {sites[index]: fold for fold, span in enumerate(spans) for index in span}
    rows, patients = (np.add.reduceat(n, [s.start for s in spans], 1) for n in (rows, patients))
    return Folds(len(spans), sites=places), (rows, patients)


def or_notice(bound: Bound, steps: Steps[T]) -> Steps[T | None]:
    """The fit to all the patients stands without it."""
    try:
        return (yield from steps)
    except InvalidValueError as error:
        kind = RULE if isinstance(error, WithheldError) else METHOD
        bound.note(kind, f"There is no cross-validation. {error.message}")
        return None
