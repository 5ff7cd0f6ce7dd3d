"""A fitted scikit-learn estimator or pipeline: its parts, its features and its own predictions."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

import fedcomp as fc
from fedcomp.analytics.methods.validate.onnx_model import Description
from fedcomp.analytics.methods.validate.scoring import as_texts
from fedcomp.core.values import Array
from fedcomp.tables.spelling import name_key

SCALERS = ("StandardScaler", "RobustScaler", "MinMaxScaler", "MaxAbsScaler")
_KEEP_COLUMNS = (*SCALERS, "SimpleImputer")
_VOTERS = ("RandomForestClassifier", "ExtraTreesClassifier", "KNeighborsClassifier")
_TAKE_GAPS = ("HistGradientBoosting", "XGB")


def name_of(step: Any) -> str:
    return type(step).__name__


def steps_of(model: Any) -> list[Any]:
    """In order, out of any pipelines and wrappers."""
    if hasattr(model, "best_estimator_"):
        return steps_of(model.best_estimator_)
    if name_of(model) == "FrozenEstimator":
        return steps_of(model.estimator)
    if name_of(model) == "Pipeline":
        return [step for _, own in model.steps for step in steps_of(own)]
    return [] if model in (None, "passthrough") else [model]


def _on_columns(
    steps: list[Any], columns: list[int], names: list[str]
) -> Iterator[tuple[Any, list[int]]]:
    """Each step that gets some of the features one by one, with their places."""
    for step in steps or ["passthrough"]:
        if not hasattr(step, "transformers_"):
            yield step, columns
        for _, own, chosen in getattr(step, "transformers_", ()):
            places = pd.Series(columns, [names[column] for column in columns])
            keys = [chosen.start, chosen.stop] if isinstance(chosen, slice) else np.ravel(chosen)
            is_named = any(isinstance(key, str) for key in keys)
            picked = np.ravel((places.loc if is_named else places.iloc)[chosen]).tolist()
            if picked and own != "drop":
                yield from _on_columns(steps_of(own), picked, names)
        if name_of(step) not in _KEEP_COLUMNS:
            return


class Fitted:
    """Rows are matrices of the `features` that it uses. Text is its place among `categories`.

    `steps` are those before the `last`, and `parts` are all, with any inside a calibrated model.
    `readers` are the parts that get features one by one, with the places of those.
    """

    def __init__(self, estimator: Any, features: Sequence[str] | None = None) -> None:
        self.estimator = estimator
        self.risk_threshold: float | None = None
        self.margin_threshold: float | None = None
        *self.steps, self.last = self._without_threshold(estimator)
        self.name = name_of(self.last)
        if not hasattr(estimator, "predict") or not hasattr(estimator, "n_features_in_"):
            raise fc.TypeMismatchError(f"This {self.name} is not a fitted classifier or regressor.")
        classes = getattr(self.last, "classes_", None)
        if classes is not None and (np.ndim(classes[0]) or len(classes) < 2):
            raise fc.InvalidValueError(
                f"This {self.name} should have one label of several classes."
            )
        self.classes: list[Any] | None = None if classes is None else np.asarray(classes).tolist()
        self._names = [str(name) for name in getattr(estimator, "feature_names_in_", ())]
        count = estimator.n_features_in_
        self.inputs = self._names or [f"x{place}" for place in range(count)]
        folds = getattr(self.last, "calibrated_classifiers_", None)
        self.parts = [*self.steps, *steps_of(folds[0].estimator if folds else self.last)]
        readers = [*_on_columns(self.parts, [*range(count)], self.inputs)]
        self.used = sorted({place for _, places in readers for place in places})
        ordered = self._ordered(features, count)
        self.features = [ordered[place] for place in self.used]
        self.readers = [(step, [*map(self.used.index, places)]) for step, places in readers]
        self.categories: dict[int, list[Any]] = {
            place: [each for each in known.tolist() if not pd.isna(each)]
            for step, places in self.readers
            for place, known in zip(places, getattr(step, "categories_", ()), strict=False)
        }
        self.texts = [p for p, known in self.categories.items() if isinstance(known[0], str)]

    def _without_threshold(self, model: Any) -> list[Any]:
        *steps, last = steps_of(model)
        if name_of(last) not in ("FixedThresholdClassifier", "TunedThresholdClassifierCV"):
            return [*steps, last]
        inner = getattr(last, "estimator_", last.estimator)
        threshold = getattr(last, "best_threshold_", getattr(last, "threshold", "auto"))
        if hasattr(inner, "predict_proba") and last.response_method != "decision_function":
            self.risk_threshold = 0.5 if threshold == "auto" else float(threshold)
        else:
            self.margin_threshold = 0.0 if threshold == "auto" else float(threshold)
        return [*steps, *steps_of(inner)]

    def pipeline(self) -> Any:
        from sklearn.pipeline import make_pipeline

        return make_pipeline(*self.steps, self.last)

    def _ordered(self, features: Sequence[str] | None, count: int) -> list[str]:
        """The sites' columns in the model's order, which its own names give if they match."""
        if features is None:
            if not self._names:
                raise fc.InvalidValueError(
                    "The model was fitted without names, so list its features."
                )
            return self._names
        given = [features] if isinstance(features, str) else list(features)
        keys, by_key = list(map(name_key, self._names)), {name_key(name): name for name in given}
        if keys and {keys[place] for place in self.used} <= {*by_key} <= {*keys}:
            return [by_key.get(key, key) for key in keys]
        if len(given) != count:
            raise fc.InvalidValueError(
                f"The model takes {count} features, and {len(given)} are listed."
            )
        for name, key in zip(given, keys, strict=False):
            if name_key(name) in keys and name_key(name) != key:
                raise fc.InvalidValueError(
                    f"The model has {name!r} in another position. List the columns in the order of "
                    f"its features: {', '.join(self._names)}."
                )
        return given

    def values_of(self, place: int) -> list[float]:
        """What stands in a row for each of a feature's categories."""
        known = self.categories[place]
        return [*map(float, range(len(known)) if place in self.texts else known)]

    def unknown_value(self, place: int) -> float:
        """Stands for a category that the model was not fitted on."""
        return max(self.values_of(place)) + 1

    def columns(self, rows: Array, missing: Any = np.nan) -> list[Array]:
        """With text in place of its numbers, and `missing` where it has none."""
        columns = list(rows.T)
        for place in self.texts:
            columns[place] = as_texts(rows[:, place], [*self.categories[place], "\0", missing])
        return columns

    def table(self, rows: Array) -> Any:
        """In the form that the estimator takes."""
        used = dict(zip(self.used, self.columns(rows), strict=True))
        frame = pd.DataFrame({name: used.get(place, 0.0) for place, name in enumerate(self.inputs)})
        return frame if self._names else frame.to_numpy()

    def rows_of(self, sample: Any) -> Array:
        """Reads a table of the analyst's own."""
        problem = f"A sample is a table with {len(self.inputs)} columns, like those of the model."
        if hasattr(sample, "columns"):
            choices = (self.features, [self.inputs[place] for place in self.used])
            if not (names := [each for each in choices if set(each) <= set(sample.columns)]):
                raise fc.InvalidValueError("The sample lacks some of the model's features.")
            cells = np.array(sample[names[0]], object)
        elif (cells := np.array(sample, object)).shape[1:] == (len(self.inputs),):
            cells = cells[:, self.used]
        else:
            raise fc.InvalidValueError(problem)
        cells[pd.isna(cells)] = np.nan
        for place in self.texts:
            places = {text: index for index, text in enumerate(self.categories[place])}
            other = self.unknown_value(place)
            cells[:, place] = [
                np.nan if pd.isna(t) else places.get(t, other) for t in cells[:, place]
            ]
        try:
            rows = cells.astype(np.float64)
        except (TypeError, ValueError):
            raise fc.InvalidValueError(problem) from None
        rows = rows[np.isfinite(np.delete(rows, self.may_lack, axis=1)).all(axis=1)]
        if not len(rows):
            raise fc.InvalidValueError("The sample has no row with all that the model needs.")
        return np.asarray(rows)

    def call(self, method: Any, rows: Array) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about made-up rows.
            return method(self.table(rows))

    def predict(self, rows: Array) -> Array:
        """Each row's class by its place, or a regressor's number."""
        found = np.asarray(self.call(self.estimator.predict, rows))
        if found.size != len(rows):
            raise fc.TypeMismatchError(f"This {self.name} predicts several labels, and not one.")
        if self.classes is None:
            return found.ravel().astype(np.float64)
        return np.asarray(pd.Index(self.classes).get_indexer(pd.Index(found.ravel())), np.float64)

    @functools.cached_property
    def may_lack(self) -> list[int]:
        """The features that the model was built to do without. A forest only tolerates gaps."""
        is_imputed = any(name_of(step).endswith("Imputer") for step, _ in self.readers)
        if not (is_imputed or name_of(self.parts[-1]).startswith(_TAKE_GAPS)):
            return []

        def can_lack(places: list[int]) -> bool:
            row = np.ones((1, len(self.used)))
            for place in self.categories:
                row[0, place] = self.values_of(place)[0]
            row[0, places] = np.nan
            try:
                return bool(np.isfinite(self.predict(row)).all())
            except (ValueError, TypeError):
                return False

        places = [*range(len(self.used))]
        return places if can_lack(places) else [place for place in places if can_lack([place])]

    def description(self) -> Description:
        return Description(
            name=self.name,
            features=self.features,
            classes=self.classes,
            categories={str(place): self.categories[place] for place in self.texts},
            may_lack=self.may_lack,
            votes=self.name in _VOTERS,
            risk_threshold=self.risk_threshold,
            margin_threshold=self.margin_threshold,
        )
