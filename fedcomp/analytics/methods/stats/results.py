"""What `stats` gives. A figure that is suppressed or undefined is None."""

from __future__ import annotations

from typing import Self

import attrs

from fedcomp.analytics.encoding import inline, optional, signed_only

WELCH, ANOVA, FISHER = "Welch's t", "ANOVA", "Fisher's exact"


@attrs.frozen(kw_only=True)
class GroupTest:
    """A test of ranks has `exact_ranks`, and a chi-squared test says whether it is `sparse`."""

    name: str
    statistic: float | None
    p: float | None = None
    exact_ranks: bool | None = optional()
    sparse: bool | None = optional()
    # The degrees of freedom; for Fisher's test, the four counts.
    parameters: list[float] = signed_only(())

    def derive(self) -> Self:
        from scipy import special

        if self.name == FISHER:
            from scipy import stats

            p = stats.fisher_exact([self.parameters[:2], self.parameters[2:]]).pvalue
        elif self.statistic is None:
            p = None
        elif self.name == WELCH:
            p = 2 * special.stdtr(*self.parameters, -abs(self.statistic))
        elif self.name == ANOVA:
            p = special.fdtrc(*self.parameters, self.statistic)
        else:
            p = special.chdtrc(*self.parameters, self.statistic)
        return attrs.evolve(self, p=p)


@attrs.frozen
class Level:
    count: int | None
    percent: float | None


@attrs.frozen
class Numbers:
    """Each quartile is off by at most `quantile_error`."""

    mean: float | None = None
    std: float | None = None
    q1: float | None = None
    median: float | None = None
    q3: float | None = None
    quantile_error: float | None = None


@attrs.frozen(kw_only=True)
class Entry:
    """One column, among all the rows or in one group. A 0/1 column has numbers and levels."""

    count: int | None
    missing: int | None
    withheld: int | None
    numbers: Numbers | None = inline()
    suppressed: bool = False
    levels: dict[str, Level] | None = optional()

    def derive(self) -> Self:
        if self.numbers is None:
            return attrs.evolve(self, suppressed=self.count is None)
        return attrs.evolve(self, suppressed=self.numbers.mean is None and self.count != 0)


@attrs.frozen
class Bin:
    """Holds the values from `low` up to, but without, `high`. None is an open end."""

    low: float | None
    high: float | None
    count: int | None


@attrs.frozen
class Histogram:
    histogram: list[Bin] | None


@attrs.frozen
class Difference:
    smd: float | None


@attrs.frozen(kw_only=True)
class Column:
    """`type` is "number" or "category"."""

    type: str
    label: str
    overall: Entry = inline()
    difference: Difference | None = inline()
    groups: dict[str, Entry] | None = optional()
    tests: list[GroupTest] | None = optional()
    shape: Histogram | None = inline()

    def derive(self) -> Self:
        return attrs.evolve(self, tests=self.tests and [test for test in self.tests if test])


@attrs.frozen
class Group:
    rows: int | None


@attrs.frozen
class Correlations:
    columns: list[str]
    r: list[list[float | None]]
    rows: list[list[int | None]]


@attrs.frozen(kw_only=True)
class Summary:
    """With `each_patient_once`, patients have several rows, and the counts are of patients."""

    columns: dict[str, Column]
    by: str | None = optional()
    by_label: str | None = optional()
    groups: dict[str, Group] | None = optional()
    correlations: Correlations | None = optional()
    each_patient_once: bool = optional(False)
