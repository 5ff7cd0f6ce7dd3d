"""What a family of models is, and how its likelihood is summed over the sites."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import attrs
import numpy as np

from fedcomp.analytics.models.course import Course
from fedcomp.analytics.models.setting import Setting
from fedcomp.analytics.queries import words
from fedcomp.analytics.queries.basis import Basis, blocks_of
from fedcomp.analytics.queries.counts import Count
from fedcomp.analytics.queries.moments import Profile
from fedcomp.analytics.queries.rows import Patients, Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask, done
from fedcomp.analytics.study.variables import Holds
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node

# The most steps in which a site finds its own intercept, and the longest of them.
_OWN_STEPS, _OWN_STRIDE = 60, 4.0


class RowWeights(Protocol):
    def at_site(self, rows: Rows) -> Array: ...


@attrs.frozen
class FollowUp:
    """`stratum` numbers the strata from 0. Each site may have baselines of its own."""

    course: Course
    stratum: Node
    strata: int
    within_sites: bool
    ties: str


@attrs.frozen(eq=False)
class ModelRows:
    """One site's rows. `z` has the design, in a basis in which the pooled one is orthonormal."""

    z: Array
    outcome: Array
    offset: Array | float
    weights: Array
    follow_up: FollowUp | None
    source: Rows


@attrs.frozen(eq=False)
class Derivatives:
    """Of the loss, which is minus the log-likelihood. The `gradient` points to where it falls.

    `scores` gives each row's share of the gradient, and `curvature` is its weight in the Hessian.
    `summaries` are any other sums that the family's measures need.
    """

    hessian: Array
    gradient: Array
    loss: float
    scores: Callable[[], Array]
    curvature: Array | None = None
    summaries: Sequence[float] = ()


def weighted_products(z: Array, weights: Array) -> Array:
    products = np.zeros((z.shape[1], z.shape[1]))
    roots = np.sqrt(weights) if (weights >= 0).all() else None
    for block in blocks_of(len(z)):
        if roots is None:
            products += z[block].T @ (z[block] * weights[block, None])
        else:  # BLAS works out only half of a matrix's product with itself.
            scaled = z[block] * roots[block, None]
            products += scaled.T @ scaled
    return products


def of_one_predictor(
    rows: ModelRows, residual: Array, curvature: Array, loss: Array, summaries: Sequence[float] = ()
) -> Derivatives:
    """Takes each row's loss, and its two derivatives by the linear predictor."""
    z, pull, curvature = rows.z, rows.weights * residual, rows.weights * curvature
    hessian, total = weighted_products(z, curvature), float(rows.weights @ loss)
    return Derivatives(hessian, pull @ z, total, lambda: z * pull[:, None], curvature, summaries)


def with_extras(
    rows: ModelRows, found: Derivatives, pulls: Array, cross: Array, corner: Array
) -> Derivatives:
    """Adds the extra parameters to what `of_one_predictor` found. `corner` is their own Hessian.

    For each row, `pulls` has their gradient, and `cross` their Hessian with the linear predictor.
    """
    pulls = rows.weights[:, None] * pulls
    edge = rows.z.T @ (rows.weights[:, None] * cross)
    return attrs.evolve(
        found,
        hessian=np.block([[found.hessian, edge], [edge.T, corner]]),
        gradient=np.append(found.gradient, pulls.sum(axis=0)),
        scores=lambda: np.hstack([found.scores(), pulls]),
    )


@attrs.frozen(eq=False)
class Totals:
    """What a finished fit's measures are made from. `dof` is the rows less the parameters.

    `spread` has a row of the covariance's root for the `intercept`, and one for each of `extras`.
    """

    loss: float
    summaries: Array
    extras: Array
    dof: int
    intercept: float
    spread: Array
    has_robust_errors: bool


@attrs.frozen(eq=False)
class Family(abc.ABC):
    """A subclass in a file of its own in `families/` is all that a new kind of model needs.

    Its parameters are the design's coefficients for each of its `equations`, and then its `extras`.
    All start at zero. If it `has_levels`, each row's outcome is a place in `levels`, which counts
    them.
    """

    name: ClassVar[str]
    # What a paper calls it, if not its name.
    title: ClassVar[str | None] = None
    # What the exponential of a coefficient is a ratio of, if anything.
    ratio_of: ClassVar[str | None] = None
    needs_binary: ClassVar[bool] = False
    has_levels: ClassVar[bool] = False
    # Whether its levels are in an order, with `thresholds` in place of an intercept.
    is_ordered: ClassVar[bool] = False
    takes_offset: ClassVar[bool] = True
    # Whether it predicts the outcome's mean, by `means`.
    has_mean: ClassVar[bool] = False
    # What a rehearsal makes of an outcome that need not be binary, if not any number.
    outcome_holds: ClassVar[Holds | None] = None
    follows_up: ClassVar[bool] = False
    has_competing_event: ClassVar[bool] = False
    # Whether its linear predictor is the log of the odds of the outcome.
    gives_odds: ClassVar[bool] = False
    # Whether it estimates its own variance, so that its tests are t and F.
    has_variance: ClassVar[bool] = False
    # The queries that it asks, beside Contributions.
    queries: ClassVar[tuple[type[Query[Any]], ...]] = ()

    outcome: Profile
    mean_offset: float | None
    levels: Mapping[str, Count] = attrs.field(factory=dict)

    @classmethod
    def suits(cls, outcome: Profile) -> int:
        """The family that gives the most is the default. Zero is never."""
        return 0

    def check(self, outcome_name: str) -> None:  # noqa: B027
        """Raises if the outcome is not of its kind."""

    @property
    def equations(self) -> Sequence[str | None]:
        """Names its linear predictors, if it has several."""
        return [None]

    @property
    def extras(self) -> int:
        return 0

    @property
    def size(self) -> float:
        """What brings the Hessian near 1."""
        return self.outcome.count

    @property
    def start(self) -> float:
        """The intercept that coefficients of zero stand for."""
        return 0.0

    @property
    def starts(self) -> Array:
        """`start`, for each of the equations."""
        return np.array([self.start])

    @property
    def unit(self) -> float:
        """What a linear predictor of 1 is in the outcome's terms."""
        return 1.0

    @property
    def events(self) -> int | None:
        """For an outcome that counts events, their total."""
        return None

    @property
    def effect(self) -> str | None:
        """What a paper calls the ratio, if not after `ratio_of`."""
        return None

    def predictor(self, rows: ModelRows, at: Array) -> Array:
        return np.asarray(rows.z @ at[: rows.z.shape[1]] + (rows.offset + self.start))

    @abc.abstractmethod
    def contributions(self, rows: ModelRows, at: Array) -> Derivatives: ...

    def means(self, rows: ModelRows, at: Array) -> tuple[Array, Array]:
        """Each row's expected outcome, and its derivative by the linear predictor."""
        raise NotImplementedError

    def variance(self, loss: float, dof: float) -> float:
        """What the inverse of the Hessian is multiplied by, to give the covariance."""
        return 1.0

    def lr_statistic(self, loss: float, null_loss: float) -> float | None:
        return 2 * (null_loss - loss)

    def measures(self, totals: Totals, setting: Setting) -> dict[str, float | None]:
        return {"log_likelihood": -totals.loss}

    def thresholds(self, totals: Totals) -> tuple[Array, Array]:
        """With their errors, for a family that `is_ordered`."""
        raise NotImplementedError

    def next_stage(self, summaries: Array, extras: Array) -> Family | None:
        """Given a finished fit, the family that is to go on from its coefficients, if any."""
        return None

    def prepare(self, likelihood: Likelihood, setting: Setting) -> Steps[Likelihood]:
        """A family whose likelihood is not a sum over the sites' rows gives another."""
        return done(likelihood)


@attrs.frozen(eq=False)
class Step:
    """Totals at a `point`, divided by the family's size."""

    point: Point
    hessian: Array
    gradient: Array
    loss: float
    summaries: Array


@attrs.frozen(eq=False)
class Likelihood:
    """With `site_intercepts`, each site finds its own, so that no site's own sums are opened."""

    family: Family
    among: Patients
    basis: Basis
    outcome: Node
    offset: Node | None = None
    weights: RowWeights | None = None
    follow_up: FollowUp | None = None
    site_intercepts: bool = False

    @property
    def has_intercept(self) -> bool:
        return not (self.site_intercepts or self.follow_up)

    @property
    def coefficients(self) -> int:
        return (self.basis.rank - (not self.has_intercept)) * len(self.family.equations)

    @property
    def parameters(self) -> int:
        return self.coefficients + self.family.extras

    def for_each_equation(self, matrix: Array) -> Array:
        """Widens a matrix that takes one equation's coefficients, to take all the parameters."""
        blocks = np.kron(np.eye(len(self.family.equations)), matrix)
        return np.pad(blocks, ((0, 0), (0, self.family.extras)))

    @property
    def reported(self) -> Basis:
        """The basis of the coefficients."""
        return self.basis if self.has_intercept else self.basis.without_intercept()

    @property
    def time_groups(self) -> int | None:
        """If it is only approximate, the number of groups that its times are in."""
        return None

    def rows(self, rows: Rows) -> ModelRows:
        def make() -> ModelRows:
            z = rows.cached(self.basis, lambda: self.basis.at_site(rows))
            offset = 0.0 if self.offset is None else rows.values(self.offset)
            weights = self.weights.at_site(rows) if self.weights else np.ones(len(rows))
            z = z[:, 1:] if self.follow_up else z
            return ModelRows(z, rows.values(self.outcome), offset, weights, self.follow_up, rows)

        return rows.cached(self, make)

    def evaluate(self, at: Array) -> Steps[Step | None]:
        """None if the parameters are so far off that the sums overflow."""
        return ask(Contributions(self.among, Point(self, at)))

    def check_fit(self, step: Step, root: Array) -> Steps[None]:
        """Raises if the fit is too far from the exact one. `root` is that of the covariance."""
        return done(None)


@attrs.frozen(eq=False)
class Point:
    """A likelihood at some parameters, as a site works it out."""

    likelihood: Likelihood
    at: Array

    def _is_intercept(self, width: int) -> Array:
        """Marks the intercepts among the parameters for a design of that `width`."""
        family = self.likelihood.family
        places = np.arange(width * len(family.equations) + family.extras)
        return np.asarray((places % width == 0) & (places < width * len(family.equations)))

    def with_own_intercept(self, rows: ModelRows) -> Array:
        family, count = self.likelihood.family, self.likelihood.coefficients
        if not self.likelihood.site_intercepts:
            return self.at
        equations, extras = len(family.equations), self.at[count:]
        slopes = self.at[:count].reshape(equations, -1)
        # Each equation's other terms become one column, with a coefficient of 1.
        narrow = attrs.evolve(rows, z=np.column_stack([rows.z[:, 0], rows.z[:, 1:] @ slopes.T]))
        free, own = self._is_intercept(equations + 1), np.zeros(equations)
        move, least = np.zeros(equations), np.inf
        for _ in range(_OWN_STEPS):
            trial = np.column_stack([own + move, np.eye(equations)])
            found = family.contributions(narrow, np.append(trial, extras))
            if found.loss > least + 1e-9 * (1 + abs(least)):
                move = move / 2
                continue
            own, least, hessian = own + move, found.loss, found.hessian[np.ix_(free, free)]
            # If all the site's patients have one outcome, it tends to infinity and adds nothing.
            if not hessian.max() > 1e-14:
                break
            move = _inverse(hessian) @ found.gradient[free]
            if (longest := np.abs(move).max()) < 1e-9:
                own = own + move
                break
            move = move * min(1.0, _OWN_STRIDE / longest)
        return np.append(np.column_stack([own, slopes]), extras)

    def predictor(self, rows: Rows) -> Array:
        def work_out() -> Array:
            own = self.likelihood.rows(rows)
            return self.likelihood.family.predictor(own, self.with_own_intercept(own))

        return rows.cached(self, work_out)

    def outcome(self, rows: Rows) -> Array:
        return self.likelihood.rows(rows).outcome

    def derivatives(self, rows: Rows) -> Derivatives:
        own = self.likelihood.rows(rows)
        found = self.likelihood.family.contributions(own, self.with_own_intercept(own))
        if not self.likelihood.site_intercepts:
            return found
        hessian, mine = found.hessian, self._is_intercept(own.z.shape[1])
        # The profile likelihood: what the site's own intercept takes up is taken out of the rest.
        edge = hessian[np.ix_(mine, ~mine)]
        shares = _inverse(hessian[np.ix_(mine, mine)]) @ edge

        def scores() -> Array:
            whole = found.scores()
            return np.asarray(whole[:, ~mine] - whole[:, mine] @ shares)

        return attrs.evolve(
            found,
            hessian=hessian[np.ix_(~mine, ~mine)] - edge.T @ shares,
            gradient=found.gradient[~mine] - found.gradient[mine] @ shares,
            scores=scores,
        )


def _inverse(hessian: Array) -> Array:
    """Of a site's own intercepts. That of an outcome which the site lacks has no curvature."""
    if not np.isfinite(hessian).all():
        return hessian
    return np.linalg.pinv(hessian, 1e-13, hermitian=True)


@attrs.frozen(eq=False)
class Contributions(Query[Step | None]):
    reveals = "the gradient, Hessian and loss of each step of a model's fit"

    point: Point

    def at_site(self, rows: Rows) -> Sequence[Array]:
        found, size = self.point.derivatives(rows), self.point.likelihood.family.size
        parts = words.from_symmetric(found.hessian), found.gradient, found.loss, found.summaries
        return [np.asarray(part, np.float64) / size for part in parts]

    def decode(self, totals: Sequence[Array]) -> Step | None:
        triangle, gradient, loss, summaries = totals
        if np.isnan(loss):
            return None
        return Step(self.point, words.to_symmetric(triangle), gradient, float(loss), summaries)
