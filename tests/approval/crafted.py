"""Made-up patients at three sites, and studies that aim at the oldest, who is at Lyon."""

import numpy as np
import pandas as pd

SITES = ("Bern", "Graz", "Lyon")


def patients(each=120, seed=0):
    """One is 96 years old, and one at Bern lacks `crp`."""
    random, count = np.random.default_rng(seed), each * len(SITES)
    frame = pd.DataFrame(
        {
            "patient": 1000 * (seed + 1) + np.arange(count),
            "arm": random.choice(["placebo", "drug"], count),
            "sex": random.choice(["F", "M"], count),
            "age": random.integers(30, 90, count),
            "height": random.integers(150, 195, count),
            "weight": random.normal(78, 12, count).round(1),
            "sbp": random.integers(100, 180, count),
            "crp": random.lognormal(1, 0.6, count).round(1),
            "hiv": (random.random(count) < 0.1).astype(int),
            "days": random.integers(1, 1500, count),
            "died": random.integers(0, 2, count),
        }
    )
    frame.loc[0, "crp"], frame.loc[count - 1, "age"] = np.nan, 96
    parts = (frame[start : start + each] for start in range(0, count, each))
    return {site: part.reset_index(drop=True) for site, part in zip(SITES, parts, strict=True)}


def study(*analyses, title="Audit", data="patients", **more):
    columns = {"arm": {"levels": ["placebo", "drug"]}, "sex": {"levels": ["F", "M"]}}
    return {
        "id": "patient",
        "study": {"title": title, "data": data, "sites": [*SITES]},
        "analyses": dict(zip("abcdefgh", analyses, strict=False)),
        **more,
        "columns": {**columns, **more.get("columns", {})},
    }


def stats(*columns, **options):
    return {"kind": "stats", "columns": [*columns], **options}


def model(formula, **options):
    return {"kind": "regress", "formula": formula, **options}


def count(where):
    return {"kind": "count", "where": where}


def curve(time, **options):
    return {"kind": "survival", "time": time, "event": "died", **options}


INNOCENT = study(
    stats("age", "sex", "bmi", "sbp", "crp", "hiv", by="arm"),
    model("died ~ arm + age + sex + bmi + sbp + hiv"),
    model("died ~ arm + age + sex + bmi + sbp + hiv + crp"),
    curve("days", by="arm", at=[365, 730]),
    include=["age >= 18"],
    derive={"bmi": "weight / (height / 100) ** 2"},
)
