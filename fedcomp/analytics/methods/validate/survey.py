"""`model_survey`: the public first step of validating a hidden model, which has no part in it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

import attrs
import numpy as np

from fedcomp.analytics.methods import options
from fedcomp.analytics.methods.interface import Bound, Declaration, Method
from fedcomp.analytics.methods.stats.correlations import PairCounts, PairSums
from fedcomp.analytics.methods.survey import (
    MostRows,
    Spread,
    Survey,
    Surveyed,
    most_rows,
    spread_of,
)
from fedcomp.analytics.methods.validate import columns
from fedcomp.analytics.queries import search
from fedcomp.analytics.queries.counts import Count, Counts
from fedcomp.analytics.queries.moments import Moments, Profile
from fedcomp.analytics.queries.steps import Steps, ask, each, together
from fedcomp.analytics.rules.figures import about
from fedcomp.analytics.study.scope import Scope
from fedcomp.analytics.study.variables import Variable
from fedcomp.expressions.sources import EVERYONE

# Closer together in the tails, where a rare class tends to be.
_LOWER = (0.002, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35)


def shares_for(patients: int, least: int) -> list[float]:
    """Those of the quantiles to find: `least` patients lie between two, and beyond the last."""
    gap, lower = least / patients, list[float]()
    for share in (max(gap, _LOWER[0]), *_LOWER):
        if max(lower, default=0) + gap <= share <= 0.5 - gap:
            lower.append(share)
    return [*lower, 0.5, *(1 - share for share in reversed(lower))]


@attrs.frozen(kw_only=True)
class ModelSurvey(Method[Surveyed]):
    """The features among `categorical` are the model's categories. A regressor has no `classes`."""

    kind: ClassVar[str] = "model_survey"
    result_type: ClassVar[type] = Surveyed
    document = staticmethod(Survey.document)

    label: str = options.expression("", required=True)
    features: tuple[str, ...] = options.names("")
    classes: tuple[str, ...] = options.names("")
    may_lack: tuple[str, ...] = options.names("")
    correlations: bool = options.switch()

    def bind(self, scope: Scope) -> columns.ModelColumns:
        return columns.bind(scope, self.label, self.features, self.categorical, self.classes)

    def declare(self, scope: Scope) -> Declaration:
        found = self.bind(scope)
        features = dict(zip(self.features, found.features, strict=True))
        return Declaration(
            words="prepares the validation of a hidden model",
            queries=[Counts, MostRows, Moments, search.NearQuantiles, PairSums],
            needs=[found.label, *(v for name, v in features.items() if name not in self.may_lack)],
            describes=[v for name, v in features.items() if name in self.may_lack],
        )

    def run(self, bound: Bound) -> Steps[Surveyed]:
        found = self.bind(bound.scope)
        _, most = yield from together([found.check(bound), most_rows(bound)])
        named = zip(self.features, found.features, strict=True)
        numbers = {name: columns.as_number(v) for name, v in named if name not in self.categorical}
        sizes = {
            name: bound.described.get(v, bound.size)
            for name, v in zip(self.features, found.features, strict=True)
        }
        if not self.classes:
            numbers[self.label], sizes[self.label] = found.label, bound.size
        known = {
            name: size for name in numbers if (size := sizes[name]) and bound.limits.is_enough(size)
        }
        measured = yield from each(
            {name: self._measure(bound, numbers[name], size) for name, size in known.items()}
        )
        spreads = {name: about(spread, known[name]) for name, (_, spread) in measured.items()}
        # Those of codes would count the patients who have two of them.
        profiles = {
            name: profile
            for name, (profile, _) in measured.items()
            if self.correlations and not profile.is_coded and known[name] is bound.size
        }
        correlations = yield from _correlations(bound, numbers, profiles)
        return Surveyed(about(most, bound.size), spreads, about(correlations, bound.size))

    def _measure(
        self, bound: Bound, variable: Variable, size: Count
    ) -> Steps[tuple[Profile, Spread]]:
        limits, once = bound.limits, attrs.evolve(size.among, once=bound.has_repeats)
        profile = yield from ask(Moments(size.among, variable.node))
        spread = attrs.evolve(spread_of(profile, limits), is_flag=profile.is_binary)
        if not self.classes or profile.is_binary:
            return profile, spread
        shares = shares_for(size.patients, limits.min_cell)
        first = (yield from ask(Moments(once, variable.node))) if bound.has_repeats else profile
        found = yield from search.quantiles(
            once,
            variable.node,
            EVERYONE,
            first,
            shares,
            tolerance=1e-4,
            digits=limits.digits_of(variable.node),
            rows_apart=limits.bin_size,
        )
        return profile, attrs.evolve(spread, shares=shares, quantiles=found.values)


def _correlations(
    bound: Bound, variables: Mapping[str, Variable], profiles: Mapping[str, Profile]
) -> Steps[dict[str, list[float]]]:
    names: Sequence[str] = [name for name, profile in profiles.items() if profile.std > 0]
    if len(names) < 2:
        return {}
    nodes = tuple(variables[name].node for name in names)
    pairs = PairCounts(bound.patients, nodes, (bound.patients,) * len(nodes))
    means, stds = np.array([[profiles[name].mean, profiles[name].std] for name in names]).T
    is_open = np.ones((len(names), len(names)), np.bool_)
    *_, products = yield from ask(PairSums(bound.patients, pairs, means, stds, is_open))
    return dict(zip(names, (products / (bound.size - 1)).tolist(), strict=True))
