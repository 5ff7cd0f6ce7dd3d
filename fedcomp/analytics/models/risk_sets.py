"""One site's share of Cox's partial likelihood, given the sums over the risk sets.

Rows are in *pieces*, in the order in which they leave follow-up. A risk set is a piece, with all
the later ones of its stratum. By Efron's method, each of a piece's events finds a larger share of
that piece gone.
"""

from __future__ import annotations

import functools
import itertools

import attrs
import numpy as np

from fedcomp.analytics.models.likelihood import Derivatives, ModelRows, weighted_products
from fedcomp.core.values import Array

TIES = ("efron", "breslow")
# The columns of a table of sums. The risk times each of the terms follows.
EVENT_WEIGHT, RISK, TERMS = range(3)


@attrs.frozen(eq=False, slots=False)
class Pieces:
    """Each one's stratum and number of events, and whether those are at once, as Breslow's are."""

    strata: Array
    events: Array
    are_at_once: Array

    @functools.cached_property
    def of_event(self) -> Array:
        return np.repeat(np.arange(len(self.events)), self.events)

    @functools.cached_property
    def still_there(self) -> Array:
        """For each event, the share of its piece that has not left."""
        place = (
            np.arange(len(self.of_event)) - (np.cumsum(self.events) - self.events)[self.of_event]
        )
        gone = place / self.events[self.of_event]
        return np.where(self.are_at_once[self.of_event], 1.0, 1 - gone)

    @functools.cached_property
    def _spans(self) -> list[tuple[int, int]]:
        ends = [0, *(np.flatnonzero(np.diff(self.strata)) + 1), len(self.strata)]
        return [(start, end) for start, end in itertools.pairwise(ends) if start < end]

    def before(self, values: Array) -> Array:
        """For each piece, the sum over the earlier ones of its stratum."""
        sums = np.zeros(values.shape)
        for start, end in self._spans:
            np.cumsum(values[start : end - 1], axis=0, out=sums[start + 1 : end])
        return sums

    def after(self, values: Array) -> Array:
        sums = np.zeros(values.shape)
        for start, end in self._spans:
            np.cumsum(values[start + 1 : end][::-1], axis=0, out=sums[start : end - 1][::-1])
        return sums

    def over_events(self, values: Array) -> Array:
        return np.bincount(self.of_event, values, len(self.events))


def sums_by(group_of: Array, count: int, rows: ModelRows, predictor: Array) -> Array:
    risk = rows.weights * np.exp(predictor)
    columns = [rows.weights * rows.outcome, risk, *(risk * term for term in rows.z.T)]
    return np.array([np.bincount(group_of, each, count) for each in columns], np.float64).T


def partial_likelihood(
    rows: ModelRows, predictor: Array, piece_of: Array, pieces: Pieces, sums: Array
) -> Derivatives:
    """`sums` are by piece, as `sums_by` gives them, and may be the pooled ones.

    Each row is taken about the risk sets' means. So if the sums are a little off, the gradient is
    off only by the product of two such errors.
    """
    z, at, there = rows.z, pieces.of_event, pieces.still_there
    risk, events = rows.weights * np.exp(predictor), rows.weights * rows.outcome
    own, later = sums[:, RISK:], pieces.after(sums[:, RISK:])
    total = there * own[at, 0] + later[at, 0]
    own, later = own[:, 1:], later[:, 1:]
    # An event's mean of the terms is `near` times its piece's sum, and `far` times the later ones'.
    near, far = there / total, 1 / total
    count = np.maximum(pieces.events, 1)
    hazard = (sums[:, EVENT_WEIGHT] / count)[at] / total

    def means_times(factor: Array) -> Array:
        shares = (pieces.over_events(factor * each)[:, None] for each in (near, far))
        return np.asarray(next(shares) * own + next(shares) * later)

    cumulative = pieces.before(pieces.over_events(hazard)) + pieces.over_events(hazard * there)
    drift = pieces.before(means_times(hazard)) + means_times(hazard * there)
    mean, expected = means_times(1 / count[at]), risk * cumulative[piece_of]
    here = sums_by(piece_of, len(count), rows, predictor)
    at_risk = hazard * (there * here[at, RISK] + pieces.after(here[:, RISK])[at])
    cross = here[:, TERMS:].T @ drift
    of_means = own.T @ means_times(at_risk * near) + later.T @ means_times(at_risk * far)
    logs = pieces.over_events(np.log(total)) / count
    return Derivatives(
        hessian=weighted_products(z, expected) - cross - cross.T + of_means,
        gradient=(events - expected) @ z - here[:, EVENT_WEIGHT] @ mean + here[:, RISK] @ drift,
        loss=float(here[:, EVENT_WEIGHT] @ logs - events @ predictor),
        scores=lambda: (
            (events - expected)[:, None] * z
            - events[:, None] * mean[piece_of]
            + risk[:, None] * drift[piece_of]
        ),
    )
