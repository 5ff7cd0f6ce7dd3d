"""One group's life table: Kaplan and Meier's estimate, and Aalen and Johansen's.

An estimate's error is a sum over the rows. Each adds a *jump* when it has an event, and loses the
*drift*, which is the jump that is expected, while it is at risk.
"""

from __future__ import annotations

import functools

import attrs
import numpy as np

from fedcomp.analytics.methods.inference import NORMAL_FACTOR
from fedcomp.analytics.models.course import CENSORED, COMPETING, ENTERED, EVENT, are_wide, share
from fedcomp.analytics.queries import algebra
from fedcomp.core.values import Array


def log_log_interval(estimate: Array, variance: Array) -> tuple[Array, Array]:
    is_inside = (estimate > 0) & (estimate < 1)
    inside = np.where(is_inside, estimate, 0.5)
    log = algebra.log(inside)
    power = algebra.exp(NORMAL_FACTOR * np.sqrt(variance) / (inside * -log))
    low, high = (np.where(is_inside, algebra.exp(log * p), estimate) for p in (power, 1 / power))
    return low, high


@attrs.frozen(eq=False, slots=False)
class Life:
    """`counts` are as `Course.count` gives them, or sums of weights.

    It follows the event, or else `either` that or the competing one. Where the order within an
    interval is unknown, those who enter or are censored in it are at risk for half of it.
    """

    edges: Array
    counts: Array
    either: bool = True

    @functools.cached_property
    def halves(self) -> Array:
        return are_wide(self.edges) / 2

    @functools.cached_property
    def ends(self) -> Array:
        return np.asarray(self.counts[EVENT] + self.counts[COMPETING])

    @property
    def events(self) -> Array:
        return self.ends if self.either else self.counts[EVENT]

    @functools.cached_property
    def risk(self) -> Array:
        censored, entered = self.counts[CENSORED], self.counts[ENTERED]
        # From the end, so that the last risk set is its own rows to the bit.
        at_start = np.cumsum((self.ends + censored - entered)[::-1])[::-1]
        risk = at_start + (entered - censored) * self.halves
        return np.where(risk > self.ends * (1 + 1e-9), risk, self.ends)

    @functools.cached_property
    def survival(self) -> Array:
        """Free of either event, at each edge."""
        return np.cumprod(1 - share(self.ends, self.risk))

    @functools.cached_property
    def steps(self) -> Array:
        """How much one event in each interval adds to the incidence."""
        return share(np.append(1, self.survival[:-1]), self.risk)

    @functools.cached_property
    def spared(self) -> Array:
        """One less the incidence."""
        return self.survival if self.either else 1 - np.cumsum(self.steps * self.events)

    @functools.cached_property
    def jumps(self) -> Array:
        """By kind of event, interval and part. At a time, `spared` multiplies the second part."""
        second = share(1, self.risk - self.ends)
        of_competing = -self.spared * second
        of_event = self.steps + of_competing
        firsts = of_event, of_event if self.either else of_competing
        return np.array([np.column_stack([first, second]) for first in firsts])

    def drift(self, jumps: Array) -> Array:
        events, competing = (share(self.counts[k], self.risk)[:, None] for k in (EVENT, COMPETING))
        return np.asarray(events * jumps[EVENT] + competing * jumps[COMPETING])

    def _covariances(self, jumps: Array, left: int, right: int) -> Array:
        """Of two parts, up to each edge, as Greenwood's formula has them."""
        products, drift = jumps[..., left] * jumps[..., right], self.drift(jumps)
        squares = (
            self.counts[EVENT] * products[EVENT] + self.counts[COMPETING] * products[COMPETING]
        )
        return np.cumsum(squares - self.risk * drift[:, left] * drift[:, right])

    @functools.cached_property
    def variance(self) -> Array:
        """Of `spared`, if the counts are of rows."""
        first, both, second = (
            self._covariances(self.jumps, *at) for at in ((0, 0), (0, 1), (1, 1))
        )
        return np.maximum(first + self.spared * (2 * both + self.spared * second), 0)

    @functools.cached_property
    def middles(self) -> Array:
        return np.asarray(self.edges - np.diff(self.edges, prepend=0) * self.halves)

    def area(self, until: float) -> tuple[float, float, Array]:
        """The area under the curve, its variance, and its jumps, in units of `until`, an edge."""
        widths = np.diff(np.clip(self.middles / until, 0, 1), append=1)
        later = np.cumsum((self.survival * widths)[::-1])[::-1]
        jumps = np.array([-(later * self.jumps[EVENT, :, 1])[:, None]] * 2)
        lost = algebra.dot(1 - self.survival, widths)
        return 1 - lost, float(self._covariances(jumps, 0, 0)[-1]), jumps

    def median(self, curve: Array) -> float | None:
        """Where the curve is flat at a half, the middle of that stretch, as in R and SAS."""
        reached, passed = (np.flatnonzero(curve < 0.5 + gap) for gap in (1e-12, -1e-12))
        if not len(reached):
            return None
        first = float(self.edges[at := reached[0]])
        if self.halves[at]:
            fall = (0.5 - curve[at]) / (curve[at - 1] - curve[at])
            return first - (first - float(self.edges[at - 1])) * float(fall)
        return first + (float(self.middles[passed[0]]) - first) / 2 if len(passed) else first
