"""Settles each column's imputation model from counts, so that no sum describes a few patients."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.regress.imputed.chains import MOST_COLUMNS, Equations
from fedcomp.analytics.methods.regress.imputed.draws import Seed, SharedDraws
from fedcomp.analytics.methods.regress.imputed.hazard import hazards_of
from fedcomp.analytics.methods.regress.imputed.layout import Layout
from fedcomp.analytics.methods.regress.imputed.predictors import Predictor, Predictors
from fedcomp.analytics.methods.regress.imputed.scales import LEAST_DONORS, Levels, Numbers
from fedcomp.analytics.methods.regress.imputed.sites import (
    CLUSTERS,
    SITES,
    Chains,
    Groups,
    ImputationSums,
    Redraw,
    Target,
)
from fedcomp.analytics.models import design
from fedcomp.analytics.notices import WithheldError
from fedcomp.analytics.queries.counts import Count, Counts, Tabulation, level_sizes
from fedcomp.analytics.queries.grids import cover
from fedcomp.analytics.queries.moments import CODES, Moments, Profile
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.search import Bins, NearQuantiles, search
from fedcomp.analytics.queries.steps import Query, Steps, ask, each, together
from fedcomp.analytics.study.variables import Holds, Variable
from fedcomp.core.errors import CohortError, InvalidValueError
from fedcomp.core.formatting import counted
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Name, Node, call
from fedcomp.expressions.sources import EVERYONE, all_of, has, sources_of

# A number with so few values, all whole and from 0 to 10, is imputed as a category is.
_FEW_VALUES = 5
# The imputed values that the sites hold, and the floats of one model's sums.
_MOST_VALUES, _MOST_SUMS = 2**27, 2**20
# With fewer clusters for each predictor, their means would only repeat the clusters' intercepts.
_CLUSTERS_A_MEAN = 5
# Further products join a model only if it has so many patients a parameter, and stays this small.
_ROWS_A_PRODUCT, _WIDE = 10, 60


@attrs.frozen
class Reach:
    """The `clusters` with a value to fit to, those `lacking` any, and those in which it varies."""

    sites: int
    clusters: int
    lacking: int
    varying: int


@attrs.frozen(eq=False)
class HowSpread(Query[Reach]):
    """A site counts if it has the `least` patients."""

    reveals = "how many sites and clusters have each imputed column, and whether it varies in them"

    node: Node
    training: Node
    clusters: str | None
    least: int

    def at_site(self, rows: Rows) -> Sequence[Array]:
        values, is_in = rows.values(self.node), rows.meet(self.training)
        patients = np.count_nonzero(is_in) if rows.ids is None else len(np.unique(rows.ids[is_in]))
        counts = patients >= self.least
        if self.clusters is None:
            return [np.array([counts, 0, 0, 0], np.int64)]
        groups = Groups(rows.identifiers(self.clusters))
        most, least = groups.value(values), -groups.value(-values)
        kinds = groups.value(1.0 * is_in), np.isnan(most), least < most
        return [np.array([counts, *map(np.count_nonzero, kinds)], np.int64)]

    def decode(self, totals: Sequence[Array]) -> Reach:
        sites, clusters, lacking, varying = totals[0].tolist()
        return Reach(sites, clusters, lacking, varying)


QUERIES: list[type[Query[Any]]] = [
    *(Counts, Tabulation, Moments, NearQuantiles),
    *(HowSpread, Seed, ImputationSums, Redraw),
]


@attrs.frozen(eq=False, kw_only=True)
class Plan:
    """`knots` are those of the analysis's splines, which have to be the same in each imputation."""

    chains: Chains
    models: Mapping[Variable, Equations]
    missing: Mapping[Variable, Count]
    knots: Mapping[Node, Sequence[float]]
    draws: SharedDraws


def make_plan(bound: Bound, layout: Layout, count: int) -> Steps[Plan | None]:
    """None if no value is missing."""
    among, columns = bound.patients, layout.columns
    [gaps] = yield from ask(Counts(among, [call("missing", column.node) for column in columns]))
    pairs = sorted(zip(columns, gaps, strict=True), key=lambda pair: pair[1])
    if not (missing := {column: rows for column, rows in pairs if rows}):
        return None
    _check_gaps(bound, missing, count)
    variables = dict.fromkeys([*layout.made_of, *columns])
    profiles, levels, draws, training, hazards = yield from together(
        [
            each({v: ask(Moments(among, v.node)) for v in variables if v.levels is None}),
            each({v: level_sizes(bound.patients, v) for v in variables if v.levels is not None}),
            ask(Seed(among, [column.node for column in missing])),
            each({column: _training(bound, column, [*missing]) for column in missing}),
            hazards_of(bound, layout.model),
        ]
    )
    knots = yield from _knots(bound, layout, profiles)
    # No column's name has a line break.
    named = {Name(f"\nhazard {place}"): hazard for place, hazard in enumerate(hazards)}
    predictors = Predictors(layout, profiles, levels, knots, [*named])
    survey = _Survey(bound, layout, [*missing], profiles, predictors, _clusters(bound, layout))
    models = yield from each({column: survey.model(column, training[column]) for column in missing})
    for column, model in models.items():
        if count * model.target.size**2 > 2 * _MOST_SUMS:
            raise InvalidValueError(
                f"The model that imputes {column.name} is too large to sum {count} times. Use "
                "fewer imputations, terms or levels."
            )
    chains = Chains(
        count=count,
        columns=tuple(column.node for column in columns),
        hazards=dict(named.items()),
        starts={column.node: model.target.scale.start for column, model in models.items()},
        clusters=survey.clusters,
    )
    return Plan(chains=chains, models=models, missing=missing, knots=knots, draws=draws)


def _check_gaps(bound: Bound, missing: Mapping[Variable, Count], count: int) -> None:
    if len(missing) > MOST_COLUMNS:
        raise InvalidValueError(f"At most {MOST_COLUMNS} columns can be imputed at once.")
    if count * sum(missing.values()) > _MOST_VALUES:
        raise InvalidValueError(
            f"The imputations would fill in over {_MOST_VALUES:,} values in all. Use fewer."
        )
    sources = {source for column in missing for source in sources_of(column.node)}
    if both := {s.name for s in sources if isinstance(s, Name) and call("level", s) in sources}:
        raise InvalidValueError(
            f"{min(both)} is read both as a category and as a number, so it cannot be imputed. "
            "Compare it with its levels, by == or `in`."
        )


def _clusters(bound: Bound, layout: Layout) -> str | None:
    """A patient's rows are the most alike."""
    if bound.has_repeats:
        return bound.scope.file.schema.id
    return next((name for name in layout.clusters if not bound.scope.is_id(name)), None)


def _training(
    bound: Bound, column: Variable, imputed: Sequence[Variable]
) -> Steps[tuple[Node, Count]]:
    """The rows that a column's model is fitted to.

    If only a few of them lacked another column, the difference between two imputations' sums would
    give those patients' rows. So they take no part in this model.
    """
    needed, gaps = [column], [call("missing", other.node) for other in imputed]
    while True:
        rows = all_of(has(other.node) for other in needed)
        [[size, *lacking]] = yield from ask(Counts(bound.patients, [EVERYONE, *gaps], [rows]))
        if not (few := [*itertools.compress(imputed, map(bound.limits.is_thin, lacking))]):
            return rows, size
        needed += few


def _knots(
    bound: Bound, layout: Layout, profiles: Mapping[Variable, Profile]
) -> Steps[dict[Node, list[float]]]:
    """At the quantiles of the recorded values."""

    def place(variable: Variable, given: list[float] | int) -> Steps[list[float]]:
        [[size]] = yield from ask(Counts(bound.patients, [has(variable.node)]))
        if not bound.limits.has_quartiles(size):
            raise _too_few(variable)
        [profile] = (found for other, found in profiles.items() if other.node == variable.node)
        recorded = attrs.evolve(bound, size=Count(size, size.patients, bound.patients))
        return (yield from design.place_knots(recorded, variable, profile, given))

    splines = ((layout.model.factors[name], given) for name, given in layout.model.splines.items())
    return each({variable.node: place(variable, given) for variable, given in splines})


def _too_few(column: Variable) -> WithheldError:
    return WithheldError(
        f"Too few patients have {column.name} to fit the model that would impute it. Leave it out, "
        "or use fewer terms."
    )


@attrs.frozen(eq=False)
class _Survey:
    """`imputed` is in the order of a cycle, from the column that the fewest rows lack."""

    bound: Bound
    layout: Layout
    imputed: Sequence[Variable]
    profiles: Mapping[Variable, Profile]
    predictors: Predictors
    clusters: str | None

    def model(self, column: Variable, training: tuple[Node, Count]) -> Steps[Equations]:
        (rows, size), limits = training, self.bound.limits
        if size.patients < limits.least_patients(2):
            raise _too_few(column)
        at_a_site = min(limits.min_cell, 2)
        scale, predictors, products, reach = yield from together(
            [
                self._scale(column, rows),
                self._common(self.predictors.of(column), rows),
                self._common(self.predictors.products(column), rows),
                ask(HowSpread(self.bound.patients, column.node, rows, self.clusters, at_a_site)),
            ]
        )
        self._check_reach(column, reach)
        per_cluster = self.clusters is not None and not reach.varying
        units = reach.clusters if per_cluster else int(size)
        wider = [*dict.fromkeys([*predictors, *products])]
        if len(wider) * scale.equations <= min(min(units, size.patients) / _ROWS_A_PRODUCT, _WIDE):
            predictors = wider
        groups = SITES if self.layout.by_site else None
        groups = CLUSTERS if self.clusters and not per_cluster else groups
        target = Target(
            node=column.node,
            scale=scale,
            predictors=(EVERYONE, *(each.node for each in predictors)),
            training=rows,
            per_cluster=per_cluster,
            with_means=reach.varying >= _CLUSTERS_A_MEAN * (len(predictors) + 1),
            groups=groups,
        )
        parameters = max(target.size, 1)
        if min(units, size.patients) < limits.least_patients(parameters) or units < parameters + 2:
            raise _too_few(column)
        later = self.imputed[self.imputed.index(column) :]
        ready = [each.reads.isdisjoint(later) for each in predictors]
        return Equations(target, units, np.array([True, *ready, *(ready * target.with_means)]))

    def _check_reach(self, column: Variable, reach: Reach) -> None:
        limits = self.bound.limits
        if reach.sites < (least := limits.min_clients):
            raise CohortError(
                f"Refused: to be imputed, {column.name} needs values at {counted(least, 'site')}, "
                "so that no site's own sums of it follow from the totals. Leave it out, or lower "
                "min_clients if the sites agree."
            )
        if self.bound.has_repeats and not reach.varying and limits.is_thin(reach.lacking):
            raise WithheldError(
                f"{column.name} is the same in all of a patient's rows, and {limits.few} lack it "
                "altogether, whom the imputations would describe. Fill in each patient's rows."
            )

    def _common(self, given: Iterable[Sequence[Predictor]], rows: Node) -> Steps[list[Predictor]]:
        """One that tells only a few of the rows apart is left out. So is each commonest level."""
        blocks, limits = [*given], self.bound.limits
        tests = [test for block in blocks for each in block for test in (each.differs, *each.cells)]
        query = Counts(self.bound.patients, dict.fromkeys(tests), [rows])
        sizes = dict(zip(query.conditions, *(yield from ask(query)), strict=True))
        kept: list[Predictor] = []
        for block in blocks:
            by_size = sorted(block, key=lambda level: sizes[level.differs])
            kept += by_size[:-1] if len(block) > 1 else block
        return [
            each
            for each in dict.fromkeys(kept)
            if limits.is_enough(sizes[each.differs])
            and not any(limits.is_thin(sizes[cell]) for cell in each.cells)
        ]

    def _scale(self, column: Variable, rows: Node) -> Steps[Numbers | Levels]:
        if (profile := self.profiles.get(column)) is not None:
            is_grade = self.layout.model.holds.get(column.node) == Holds.GRADE
            has_few = is_grade or np.count_nonzero(profile.codes) <= _FEW_VALUES
            if not (profile.is_coded and has_few):
                return (yield from self._numbers(column.node, profile))
        sizes = yield from level_sizes(self.bound.patients, column, rows, CODES)
        return self._levels(column, sizes)

    def _levels(self, column: Variable, sizes: Sequence[Count]) -> Levels:
        """Nobody is put in a thin level, so that it joins the same neighbour in each imputation."""
        limits, used = self.bound.limits, [code for code, size in enumerate(sizes) if size]
        commonest = max(used, key=lambda code: sizes[code].patients)
        if limits.is_thin(sizes[commonest]):
            raise _too_few(column)
        counts_as = np.full(len(sizes), commonest)
        for span in limits.join_thin([sizes[code].patients for code in used]):
            members = used[span.start : span.stop]
            counts_as[members] = next((c for c in members if limits.is_enough(sizes[c])), commonest)
        codes, places = np.unique(counts_as, return_inverse=True)
        return Levels(1.0 * codes, places, float(commonest))

    def _numbers(self, node: Node, profile: Profile) -> Steps[Numbers]:
        """Finds a range just within that of the recorded values."""
        among, mean, std = self.bound.patients, profile.mean, profile.std

        def is_wanted(bins: Bins) -> Array:
            is_end = np.isin(np.arange(len(bins.low)), (0, len(bins.low) - 1))
            return np.asarray(is_end & (bins.rows > 1) & (bins.high - bins.low > std / 1000))

        start = cover(mean - 8 * std, mean + 8 * std, 100)
        bins, [[fractions]] = yield from together(
            [
                search(NearQuantiles, among, node, [EVERYONE], [mean, *start], is_wanted),
                ask(Counts(among, [call("!=", node, call("floor", node))])),
            ]
        )
        low, high = float(bins.high[0]), float(bins.high[-1])
        if not bins.is_one_value[-1]:
            high = float(bins.low[-1]) if fractions else math.floor(bins.low[-1]) + 1
        low = low if fractions else math.floor(low)
        # Many normal draws would fall outside the range, and moving them in would bias the fit.
        is_skewed = min(mean - low, high - mean) < 2 * std
        borrows = is_skewed and self.clusters is None and profile.count >= LEAST_DONORS
        return Numbers(mean, std, low, high, not fractions, borrows)
