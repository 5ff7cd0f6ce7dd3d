"""Tests that several groups have the same curve."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fedcomp.analytics.methods.inference import Test
from fedcomp.analytics.methods.survival.life import Life
from fedcomp.analytics.methods.survival.weighting import Errors, Group
from fedcomp.analytics.models.course import COMPETING, EVENT, share
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.steps import Steps, ask_all
from fedcomp.core.values import Array


def _added(arrays: Sequence[Array] | Array) -> Array:
    return np.asarray(sum(arrays))


def _test(name: str | None, excess: Array, covariance: Array) -> Test | None:
    statistic, dof = algebra.distance(excess, covariance)
    return Test(name=name, statistic=statistic, dof=dof) if dof else None


def _products(left: Array, right: Array) -> Array:
    return np.array([[algebra.dot(one, other) for other in right] for one in left])


def _excess(lives: Sequence[Life], shares: Array) -> Array:
    """Each group's events, less its `shares` of all the groups'."""
    events = np.array([life.counts[EVENT] for life in lives])
    return np.array([*map(algebra.total, events - shares * _added(events))])


def logrank(lives: Sequence[Life], name: str | None) -> Test | None:
    events = _added([life.counts[EVENT] for life in lives])
    risk = _added([life.risk for life in lives])
    shares = np.array([share(life.risk, risk) for life in lives])
    spread = shares * events * (risk - events) / np.maximum(risk - 1, 1)
    covariance = np.diag([*map(algebra.total, spread)]) - _products(spread, shares)
    return _test(name, _excess(lives, shares), covariance)


def robust_logrank(groups: Sequence[Group], lives: Sequence[Life], name: str) -> Steps[Test | None]:
    """The robust score test of a weighted Cox model, with Breslow's ties."""
    risk = _added([life.risk for life in lives])
    hazard = share(_added([life.counts[EVENT] for life in lives]), risk)
    shares, queries = np.column_stack([share(life.risk, risk) for life in lives]), []
    for group, life, marks in zip(groups, lives, np.eye(len(lives)), strict=True):
        jump = marks - shares
        jumps = np.array([jump, 0 * jump])
        queries.append(Errors(group.among, group, life, jumps, jump * hazard[:, None]))
    excess, covariance = zip(*(yield from ask_all(queries)), strict=True)
    return _test(name, _added(excess), _added(covariance))


def gray(lives: Sequence[Life]) -> Test | None:
    """Of cumulative incidences, with equal weight for all times (Annals of Statistics, 1988)."""
    events = _added([life.counts[EVENT] for life in lives])
    # How many each group would have, had nobody been censored.
    sizes = np.array([share(1, life.steps) for life in lives])
    total = _added(sizes)
    still_spared = sizes * np.array([np.append(1, life.spared[:-1]) for life in lives])
    rises = share(events, total)
    spared = 1 - np.cumsum(rises)
    hazard, covariance = share(rises, spared + rises), np.zeros((len(lives),) * 2)
    for life, size, marks in zip(lives, sizes, np.eye(len(lives)), strict=True):
        direct = size * (marks[:, None] - share(sizes, total))
        so_far = np.cumsum(direct * hazard, axis=1)
        later, ratio = so_far[:, -1:] - so_far, share(spared, life.survival)
        others = life.counts[COMPETING]
        untied = 1 - share(events - 1, total * life.steps * life.risk - 1)
        untied_others = 1 - share(others - 1, life.risk - 1)
        for jumps, variance in (
            (direct + (1 - ratio) * later, untied * life.steps * rises),
            (ratio * later, untied_others * life.steps * life.steps * others),
        ):
            covariance += _products(jumps * variance, jumps)
    return _test("Gray's", _excess(lives, share(still_spared, _added(still_spared))), covariance)
