"""Seeded patients, dealt to sites."""

from unittest import mock

import numpy as np
import pandas as pd

from fedcomp.analytics import Study
from fedcomp.analytics.engine import run
from fedcomp.deployment.trust.kit import Kit


def patients(rows=300, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.integers(30, 90, rows),
            "dose": rng.lognormal(0, 1, rows),
            "arm": rng.choice(["placebo", "low", "high"], rows),
            "sex": rng.choice(["f", "m"], rows),
        }
    )
    risk = (frame.age - 60) / 20 + 0.3 * frame.dose - (frame.arm == "high")
    frame["died"] = (rng.logistic(size=rows) < risk).astype(int)
    frame.loc[rng.random(rows) < 0.1, "dose"] = np.nan
    return frame


def deal(frame, sites=3):
    return {f"s{index}": frame.iloc[index::sites] for index in range(sites)}


def study(frame, **options):
    return Study(deal(frame), **options)


def drawing_as(deployment):
    """Inside, a local run on the same files makes the random draws that the real sites make."""
    table_of = run.table_of

    def with_secret(plan, source, min_rows):
        salt = Kit.load(deployment.kit(source.site), "site").salt
        return table_of(plan, source, min_rows, run.secret_of_draws(salt, source))

    return mock.patch.object(run, "table_of", with_secret)


def warned(result, words):
    return any(words in warning for warning in result["warnings"])


def assert_matches(result, fitted):
    """Compares every term with a statsmodels fit."""
    low, high = np.asarray(fitted.conf_int()).T
    wanted = {"coef": fitted.params, "se": fitted.bse, "low": low, "high": high}
    for key, values in wanted.items():
        found = [term[key] for term in result["terms"].values()]
        np.testing.assert_allclose(found, values, rtol=1e-8, atol=1e-9)
    found = [term["p"] for term in result["terms"].values()]
    np.testing.assert_allclose(found, fitted.pvalues, rtol=1e-6)
