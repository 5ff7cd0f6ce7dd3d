"""What `regress` gives. A figure that is suppressed or undefined is None."""

from __future__ import annotations

import math
from typing import Self

import attrs

from fedcomp.analytics.encoding import inline, optional, signed_only
from fedcomp.analytics.methods.inference import Estimate, Test
from fedcomp.analytics.methods.regress.findings.gee import GeeFigures
from fedcomp.analytics.methods.regress.findings.imputed import ImputedFigures
from fedcomp.analytics.methods.regress.findings.mixed import MixedFigures
from fedcomp.analytics.methods.regress.findings.penalised import PenalisedFigures
from fedcomp.analytics.methods.stats.results import Summary

COLLINEAR, SEPARATION, SUPPRESSED = "collinear", "separation", "suppressed"


@attrs.frozen(kw_only=True)
class Term:
    """`variable` names its term in the formula, and `problem` says why it has no estimate.

    A main effect that is also in an interaction holds only where the other variables are at their
    references, or zero. `given` says so, as in {"race": "white", "age": "0"}.
    """

    per: float
    problem: str | None
    label: str
    variable: str
    level: str | None
    given: dict[str, str] | None = optional()
    # In a multinomial model, the level of the outcome that it is for.
    outcome: str | None = optional()
    # How many times the other terms widen its variance.
    vif: float | None = optional()
    estimate: Estimate = inline()

    def derive(self) -> Self:
        is_blank = self.estimate.coef is None and self.problem is None
        return attrs.evolve(self, problem=SUPPRESSED) if is_blank else self


@attrs.frozen
class LevelSize:
    rows: int | None
    events: int | None = optional()


@attrs.frozen
class Shape:
    """A spline at some of its variable's values, against the value `reference`."""

    reference: float
    values: list[float]
    effects: list[Estimate]


@attrs.frozen(kw_only=True)
class Factor:
    """`levels` are as they were fitted, after any rare one has joined its neighbour."""

    label: str
    levels: list[str] | None
    knots: list[float] | None
    sizes: dict[str, LevelSize] | None = optional()
    shape: Shape | None = optional()


@attrs.frozen
class Events:
    events: int | None


@attrs.frozen
class RiskGroup:
    rows: int
    events: int
    observed: float
    predicted: float


@attrs.frozen
class Calibration:
    brier: float
    groups: list[RiskGroup]
    hosmer_lemeshow: Test | None


@attrs.frozen
class Performance:
    """The exact AUC is within `auc_error` of `auc`."""

    accuracy: float | None
    auc: float | None
    auc_error: float | None
    calibration: Calibration | None


@attrs.frozen(kw_only=True)
class FollowUp:
    """An `approximate` fit has its times in so many `time_groups`."""

    time: str
    time_label: str
    strata: list[str]
    ties: str
    approximate: bool
    time_groups: int | None = None
    entry: str | None = optional()
    entry_label: str | None = optional()
    competing: str | None = optional()
    competing_label: str | None = optional()


@attrs.frozen(kw_only=True)
class ProportionalHazards(Test):
    """The test that no term's effect changes with time, and that of each term."""

    terms: dict[str, Test]


@attrs.frozen
class Arm:
    rows: int | None
    effective_rows: float | None
    # The most that a weight may be, if they are trimmed.
    cap: float | None = optional()


@attrs.frozen
class Means:
    control: float | None
    treated: float | None
    smd: float | None


@attrs.frozen
class Balance:
    label: str
    before: Means
    after: Means


@attrs.frozen
class Weighting:
    formula: str
    treatment: str
    arms: dict[str, Arm]
    balance: dict[str, Balance]
    estimand: str = "ate"
    trim: float | None = optional()


@attrs.frozen(kw_only=True)
class Spread:
    """How the sites' own estimates of one term differ."""

    sites: int
    q: float
    p: float | None = None
    i2: float
    tau2: float
    fixed: Estimate
    random: Estimate
    by_site: dict[str, Estimate | None] | None = optional()

    def derive(self) -> Self:
        return attrs.evolve(self, p=Test(statistic=self.q, dof=self.sites - 1).derive().p)


@attrs.frozen(kw_only=True)
class Heterogeneity:
    """`first` repeats the entry of `term`, the model's first."""

    term: str
    first: Spread | None = inline()
    terms: dict[str, Spread | None]


@attrs.frozen
class Subgroup:
    """`arms` are the first term's levels. `first` repeats the first of its `terms`."""

    rows: int | None
    arms: dict[str, LevelSize]
    terms: dict[str, Estimate]
    first: Estimate = inline()


@attrs.frozen(kw_only=True)
class Subgroups:
    """`p` is that of the `interaction`."""

    label: str
    p: float | None = None
    interaction: Test | None
    levels: dict[str, Subgroup]

    def derive(self) -> Self:
        return attrs.evolve(self, p=self.interaction.p if self.interaction else None)


@attrs.frozen(kw_only=True)
class Standardised:
    mean: float | None
    se: float | None
    low: float | None = None
    high: float | None = None
    dof: int | None = signed_only()

    def derive(self) -> Self:
        own = Estimate(coef=self.mean, se=self.se, dof=self.dof).derive()
        return attrs.evolve(self, low=own.low, high=own.high)


@attrs.frozen(kw_only=True)
class Contrast:
    """Of one standardised mean with the reference's. Only positive means have a ratio."""

    difference: float | None
    se: float | None
    low: float | None = None
    high: float | None = None
    p: float | None = None
    ratio: float | None
    log_ratio_se: float | None
    ratio_low: float | None = None
    ratio_high: float | None = None
    dof: int | None = signed_only()

    def derive(self) -> Self:
        own = Estimate(coef=self.difference, se=self.se, dof=self.dof).derive()
        log = math.log(self.ratio) if self.ratio else None
        ends = (
            Estimate(coef=log, se=self.log_ratio_se, dof=self.dof, ratio_of="ratio").derive().ratios
        )
        return attrs.evolve(
            self,
            low=own.low,
            high=own.high,
            p=own.p,
            ratio_low=ends["ratio_low"],
            ratio_high=ends["ratio_high"],
        )


@attrs.frozen(kw_only=True)
class Marginal:
    """`of` is "risk" or "mean". `means` begin with the reference. `first` repeats a contrast."""

    column: str
    of: str
    first: Contrast = inline()
    means: dict[str, Standardised]
    contrasts: dict[str, Contrast]


@attrs.frozen(kw_only=True)
class Regression(ImputedFigures, PenalisedFigures, GeeFigures, MixedFigures):
    """`measures` are the family's own, such as log_likelihood or r_squared."""

    model: str
    formula: str | None
    label: str
    outcome_label: str
    outcomes: Events | None = inline()
    terms: dict[str, Term]
    covariance: list[list[float | None]]
    joint_tests: dict[str, Test | None]
    references: dict[str, str]
    variables: dict[str, Factor]
    se: str
    clusters: int | None
    steps: int
    # What the ratios are of, if a paper would not name them after their keys.
    effect: str | None = optional()
    # Whether each site has an intercept of its own, which is not reported.
    site_intercepts: bool = optional(False)
    # Whether a rule has rounded the errors, the tests and the measures of fit.
    rounded_errors: bool = optional(False)
    # The rows at each level of an outcome that has several, from the lowest or the reference.
    outcome_levels: dict[str, int | None] | None = optional()
    thresholds: list[float] | None = optional()
    thresholds_se: list[float] | None = optional()
    # That no term has an effect. A likelihood ratio holds only with the model's own errors.
    lr_test: Test | None = optional()
    wald_test: Test | None = optional()
    weights: str | None = optional()
    crude: dict[str, Estimate] | None = optional()
    subgroups: dict[str, Subgroups | None] | None = optional()
    marginal: Marginal | None = optional()
    concordance: float | None = optional()
    ph_test: ProportionalHazards | None = optional()
    follow_up: FollowUp | None = inline()
    performance: Performance | None = inline()
    iptw: Weighting | None = optional()
    heterogeneity: Heterogeneity | None = optional()
    table: Summary | None = inline()
    measures: dict[str, float | None] = inline(attrs.Factory(dict))
