"""Tests and intervals from pooled sums. All but the normal distribution come from SciPy."""

from __future__ import annotations

import importlib.util
import math
import statistics
from typing import Any

import numpy as np

from fedcomp.analytics.session import Array, Session

CONFIDENCE = 0.95


def has_scipy(session: Session) -> bool:
    if importlib.util.find_spec("scipy") is None:
        session.note(
            "Tests between groups, and a linear model's intervals and p-values, are left out: they "
            "need fedcomp's 'stats' extra. In a clone of fedcomp, run: pip install \".[stats]\""
        )
        return False
    return True


def wald(estimate: float, error: float, dof: int | None) -> tuple[float, float, float]:
    """Returns an interval's ends and the p-value; normal ones where `dof` is None."""
    share, ratio = (1 + CONFIDENCE) / 2, abs(estimate) / error if error else math.nan
    if dof is None:
        factor, p = statistics.NormalDist().inv_cdf(share), math.erfc(ratio / math.sqrt(2))
    else:
        from scipy import special

        factor, p = special.stdtrit(dof, share), 2 * special.stdtr(dof, -ratio)
    return estimate - factor * error, estimate + factor * error, p


def compare_means(n: Array, means: Array, stds: Array) -> dict[str, Any] | None:
    from scipy import special

    if len(n) < 2 or n.min() < 2 or not stds.any():
        return None
    if len(n) == 2:
        shares = (stds / stds.max()) ** 2 / n
        t = (means[1] - means[0]) / stds.max() / np.sqrt(shares.sum())
        dof = shares.sum() ** 2 / (shares**2 / (n - 1)).sum()
        return {"name": "Welch's t", "statistic": t, "p": 2 * special.stdtr(dof, -abs(t))}
    between = (n * (means - np.average(means, weights=n)) ** 2).sum() / (len(n) - 1)
    ratio = between / (((n - 1) * stds**2).sum() / (n.sum() - len(n)))
    p = special.fdtrc(len(n) - 1, n.sum() - len(n), ratio)
    return {"name": "ANOVA", "statistic": ratio, "p": p}


def compare_ranks(under: Array, through: Array, n: Array) -> dict[str, Any] | None:
    """Kruskal and Wallis's test, in which values between the same two cut points tie."""
    from scipy import special

    steps = np.stack([under, through], axis=-1).reshape(len(n), -1)
    bins = np.diff(np.column_stack([np.zeros(len(n)), steps, n]), axis=1)
    ties, total = bins.sum(axis=0), float(n.sum())
    if len(n) < 2 or ties.max() == total:
        return None
    ranks = np.cumsum(ties) - (ties - 1) / 2 - (total + 1) / 2
    statistic = (total - 1) * ((bins @ ranks) ** 2 / n).sum() / (ties @ ranks**2)
    return {
        "name": "Mann-Whitney" if len(n) == 2 else "Kruskal-Wallis",
        "statistic": statistic,
        "p": special.chdtrc(len(n) - 1, statistic),
        "exact_ranks": bool(ties[0::2].max() <= 1),
    }


def compare_shares(table: Array) -> dict[str, Any] | None:
    from scipy import special

    table = table[table.any(axis=1)][:, table.any(axis=0)].astype(np.float64)
    if min(table.shape) < 2:
        return None
    expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum()
    if table.shape == (2, 2) and expected.min() < 5:
        from scipy import stats

        p = stats.fisher_exact(table.astype(np.int64)).pvalue
        return {"name": "Fisher's exact", "statistic": None, "p": p}
    statistic = ((table - expected) ** 2 / expected).sum()
    p = special.chdtrc((table.shape[0] - 1) * (table.shape[1] - 1), statistic)
    return {"name": "chi-squared", "statistic": statistic, "p": p, "sparse": expected.min() < 5}
