"""A column of numbers: its means, quartiles and histogram."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.stats.results import Bin, Numbers
from fedcomp.analytics.models import doubts
from fedcomp.analytics.notices import DOUBT, RULE
from fedcomp.analytics.queries.counts import Count, Counts, Tabulation
from fedcomp.analytics.queries.grids import cover
from fedcomp.analytics.queries.moments import CODES, Moments, Profile
from fedcomp.analytics.queries.rows import Patients
from fedcomp.analytics.queries.search import Below, Quantiles, quantiles
from fedcomp.analytics.queries.steps import Steps, ask, done, together
from fedcomp.analytics.rules.figures import about
from fedcomp.analytics.study.variables import Variable
from fedcomp.expressions.nodes import Node, call
from fedcomp.expressions.sources import has

QUARTILES = (0.25, 0.5, 0.75)
# Of the interquartile range.
_TOLERANCE = 1e-6
# The count, mean and SD of a column with no more codes give each code's count.
_FEW_CODES = 3
_HISTOGRAM_POINTS = 24


@attrs.frozen(eq=False)
class Described:
    """Lists have all the rows first, and then each group. One that was not summed has None.

    `codes` has the counts that a group's figures give away, and `needs` all that they rest on.
    """

    variable: Variable
    members: Sequence[Node]
    counts: Sequence[Count]
    profiles: Sequence[Profile | None]
    quartiles: Sequence[Quantiles | None]
    codes: Sequence[Sequence[Count]]
    needs: Sequence[Sequence[Count]]

    @property
    def among(self) -> Patients:
        return self.counts[0].among

    @property
    def overall(self) -> Profile:
        assert self.profiles[0] is not None
        return self.profiles[0]

    @property
    def in_groups(self) -> list[Profile]:
        return [profile for profile in self.profiles[1:] if profile]

    @property
    def has_every_group(self) -> bool:
        return sum(profile.count for profile in self.in_groups) == self.counts[0]

    def numbers(self) -> list[Numbers]:
        found = []
        for profile, own, needs in zip(self.profiles, self.quartiles, self.needs, strict=True):
            figures = [profile.mean, profile.std] if profile else []
            figures += [*own.values, own.error] if own else []
            found.append(Numbers(*(about(figure, *needs) for figure in figures)))
        return found

    def usual_range(self) -> tuple[float, float]:
        """Where nearly all values lie, found without the extremes, which are single patients'."""
        mean, std = self.overall.mean, self.overall.std
        low, high = mean - 4 * std, mean + 4 * std
        if (own := self.quartiles[0]) and (reach := 3 * (own.values[2] - own.values[0])):
            return max(low, own.values[0] - reach), min(high, own.values[2] + reach)
        return low, high


def overall(
    bound: Bound, among: Patients, variable: Variable, size: Count
) -> Steps[Profile | None]:
    if not bound.limits.is_enough(size):
        return None
    return (yield from ask(Moments(among, variable.node, will_search=True)))


def _has_few_codes(profile: Profile) -> bool:
    return profile.is_coded and int(np.count_nonzero(profile.codes)) <= _FEW_CODES


def _codes(
    among: Patients, node: Node, members: Sequence[Node], profile: Profile
) -> Steps[Sequence[Sequence[Count]]]:
    used = [0, 1] if profile.is_binary else np.flatnonzero(profile.codes).tolist()
    if _has_few_codes(profile):
        return ask(Tabulation(among, node, [code - 0.5 for code in used[1:]], members, True))
    if profile.usual is not None:
        # The mean is then the total of the few values that differ.
        return ask(Counts(among, [call("!=", node, profile.usual)], members))
    return done([()] * len(members))


def _exceptions(
    bound: Bound, among: Patients, node: Node, members: Sequence[Node], usual: float
) -> Steps[Sequence[Sequence[Count]]]:
    """One group's mean is the total of its few other values, as a dose in a placebo arm is."""
    found = yield from ask(Counts(among, [call("!=", node, usual), has(node)], members))
    is_few = any(bound.limits.is_nearly_constant(*counts) for counts in found)
    return [counts[:is_few] for counts in found]


def describe(
    bound: Bound,
    variable: Variable,
    members: Sequence[Node],
    sizes: Sequence[Count],
    counts: Sequence[Count],
    profile: Profile,
) -> Steps[Described]:
    limits, among, node = bound.limits, counts[0].among, variable.node

    def one(index: int, is_summed: bool) -> Steps[tuple[Profile | None, Quantiles | None]]:
        if not is_summed:
            return None, None
        own = (yield from ask(Moments(among, node, members[index], True))) if index else profile
        if not limits.has_quartiles(counts[index]):
            text = f"Quartiles of fewer than {2 * limits.min_cell} values are suppressed."
            bound.note(RULE, text)
            return own, None
        search = quantiles(
            among,
            node,
            members[index],
            own,
            QUARTILES,
            tolerance=_TOLERANCE,
            digits=limits.digits_of(node),
            rows_apart=limits.bin_size,
        )
        return own, (yield from search)

    is_summed = [True, *limits.summable(counts[1:])]
    codes, found = yield from together(
        [
            _codes(among, node, members, profile),
            together(itertools.starmap(one, enumerate(is_summed))),
        ]
    )
    profiles, quartiles = zip(*found, strict=True)
    if quartiles[0] and (digits := limits.digits_of(node)):
        text = f"Quartiles of {variable.name} keep {digits} digits: it is made of several columns."
        bound.note(RULE, text, column=variable.name)
    doubts.of_zeros(bound, variable.name, profile)
    _doubt_digits(bound, variable.name, profile, quartiles[0])
    usuals = {own.usual for own in profiles if own and own.usual not in (None, profile.usual)}
    if limits.are_off or _has_few_codes(profile):
        usuals = set()
    others = yield from together(
        _exceptions(bound, among, node, members, u) for u in sorted(usuals)
    )
    lines = zip(sizes, codes, *others, strict=True)
    needs = [(size, *itertools.chain(*own)) for size, *own in lines]
    return Described(variable, members, counts, profiles, quartiles, codes, needs)


def _doubt_digits(bound: Bound, name: str, profile: Profile, quartiles: Quantiles | None) -> None:
    mean, std = abs(profile.mean), profile.std
    if mean >= 2**53 and not std > mean / 2**32:
        text = f"{name} is so large that close values cannot be told apart, so its SD may be wrong."
        bound.note(DOUBT, text, "Subtract a round number from it in the files.", name)
    usual = max(map(abs, quartiles.values)) if quartiles else 1.0
    if std / 2**30 > max(mean, usual) > 0:
        text = f"The mean of {name} is known only roughly: huge values of both signs cancel in it."
        bound.note(DOUBT, text, "If they are codes, list them under `missing` in a schema.", name)


def histogram(bound: Bound, described: Described) -> Steps[list[Bin] | None]:
    """A thin bin joins a neighbour. A closed end would place the few most extreme patients."""
    if described.quartiles[0] is None:
        return None
    among, node, limits = described.among, described.variable.node, bound.limits
    edges = [code - 0.5 for code in range(CODES + 1)]
    if not described.overall.is_coded:
        edges = cover(*described.usual_range(), _HISTOGRAM_POINTS)
    [under] = yield from ask(Below(among, node, np.nextafter(edges, -np.inf)))
    counts = np.diff([0, *under, described.overall.count]).tolist()
    used = np.flatnonzero(counts).tolist()
    ends: list[float | None] = [None, *edges, None][used[0] : used[-1] + 2]
    counts = counts[used[0] : used[-1] + 1]
    for end in (0, -1):
        if limits.is_thin(counts[end]):
            ends[end] = None
    spans = limits.join_thin(counts)
    inner = [edges[used[0] + span.start - 1] for span in spans[1:]]
    [joined] = yield from ask(Tabulation(among, node, inner))
    bins = [Bin(ends[s.start], ends[s.stop], count) for s, count in zip(spans, joined, strict=True)]
    return about(bins, *described.needs[0])
