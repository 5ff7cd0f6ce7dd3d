"""Patients to fit a model to, others to validate it on, and pipelines for them."""

import numpy as np
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from tests.analytics.support import patients


def with_weights(seed):
    frame = patients(600, seed)
    noise = np.random.default_rng(seed).normal(size=600)
    return frame.assign(weight=(70 + 9 * noise + 3 * frame.died).round(1), dose=frame.dose.round(2))


MINE, THEIRS = with_weights(1), with_weights(2)
WHOLE, GAPS, MIXED = ["age", "weight"], ["age", "weight", "dose"], ["age", "dose", "arm", "sex"]


def scaled(*steps):
    return make_pipeline(StandardScaler(), *steps)


def encoded(model, **encoding):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    texts = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder(**encoding))
    columns = make_column_transformer((numbers, ["age", "dose"]), (texts, ["arm", "sex"]))
    return make_pipeline(columns, model)
