"""What a pipeline's steps make of each feature, found by trying them.

Scalers, imputers, encoders and PCA all add up what each feature gives by itself.
"""

from __future__ import annotations

from typing import Any

import numpy as np

import fedcomp as fc
from fedcomp.analytics.estimators import trials
from fedcomp.analytics.estimators.fitted import Fitted
from fedcomp.analytics.hidden.models import FAR, Column, Flag, Number, matrix_of
from fedcomp.core.values import Array


class Steps:
    """`values` has each category's. The last is one that the model does not know, if it allows it.

    `base` is a row that has 0 for each number, and the last value of each category.
    """

    def __init__(self, fitted: Fitted) -> None:
        self._fitted, count = fitted, len(fitted.used)
        self.values = {place: fitted.values_of(place) for place in fitted.categories}
        self.base = np.array([self.values.get(place, [0.0])[0] for place in range(count)])
        for place, values in self.values.items():
            try:
                self._with(place, [unknown := fitted.unknown_value(place)])
                values.append(unknown)
            except ValueError:
                pass
            self.base[place] = values[-1]
        self.origin = self.transform(self.base[None])[0]

    def transform(self, rows: Array) -> Array:
        def apply(table: Any) -> Any:
            for step in self._fitted.steps:
                table = step.transform(table)
            return table.toarray() if hasattr(table, "toarray") else table

        return np.asarray(self._fitted.call(apply, rows), np.float64)

    def _with(self, place: int, values: list[float]) -> Array:
        rows = np.tile(self.base, (len(values), 1))
        rows[:, place] = values
        return self.transform(rows)

    def _states(self, place: int) -> list[float]:
        """The values that show all that a feature does. For a number, 0 and 1 give its line."""
        return [*self.values.get(place, [0.0, 1.0]), *[np.nan] * (place in self._fitted.may_lack)]

    def as_matrix(self) -> tuple[list[Column], Array]:
        """The steps give `origin`, plus these columns times this matrix."""
        columns, lines = list[Column](), []
        for place in range(len(self.base)):
            states = self._states(place)
            for value, line in zip(states, self._with(place, states) - self.origin, strict=True):
                if np.isnan(value):
                    columns.append(Flag(place, None, True))
                elif value != self.base[place]:
                    columns.append(Flag(place, value) if place in self.values else Number(place))
                else:
                    continue
                lines.append(line)
        rows, matrix = trials.made_up_rows(self._fitted), np.array(lines)
        x, theirs = matrix_of(columns, rows), self.transform(rows)
        room = 1e-6 * (np.abs(x) @ np.abs(np.nan_to_num(matrix)) + np.abs(self.origin))
        is_off = np.abs(x @ np.nan_to_num(matrix) + self.origin - theirs) > room + 1e-9
        if is_off.any():
            raise fc.TypeMismatchError(
                "A hidden model's pipeline can have scalers, SimpleImputer, OneHotEncoder and PCA. "
                "This has a step that is not linear. Without hide_model there is no such limit."
            )
        return columns, matrix

    def for_trees(self) -> list[Column]:
        """A tree picks the column that sends a missing value its own way."""
        columns = list[Column]()
        for place in range(len(self.base)):
            gaps = [False, True] if place in self._fitted.may_lack else [False]
            if place in self.values:
                columns += [Flag(place, value, gap) for value in self.values[place] for gap in gaps]
                columns += [Flag(place, None, True)] * gaps[-1]
            else:
                columns += [Number(place, FAR if gap else -FAR) for gap in gaps]
        return columns

    def splitter(self) -> Splitter:
        self.as_matrix()
        places = range(len(self.base))
        states = [self._states(place) for place in places]
        return Splitter(self, states, [*map(self._with, places, states)])


class Splitter:
    """Turns a split on one of the steps' outputs into one on the `columns`."""

    def __init__(self, steps: Steps, states: list[list[float]], outputs: list[Array]) -> None:
        self._steps, self._states, self._outputs = steps, states, outputs
        self.columns = steps.for_trees()

    def __call__(
        self, output: int, threshold: float, gap_goes_left: bool
    ) -> tuple[int, float, bool]:
        """Gives the column, its threshold, and whether the two sides change places."""
        origin = self._steps.origin[output]
        places = [p for p, own in enumerate(self._outputs) if np.any(own[:, output] != origin)]
        if len(places) != 1:
            raise fc.TypeMismatchError(
                "A hidden tree must test each feature by itself, with no PCA."
            )
        [place] = places
        states, values = self._states[place], self._outputs[place][:, output]
        goes_right = np.where(np.isnan(values), not gap_goes_left, values > threshold)
        if place not in self._steps.values:
            slope, has_gap = values[1] - values[0], len(states) > 2
            if not slope:  # It only says whether the number is missing.
                return self.columns.index(Number(place, FAR)), FAR / 2, bool(goes_right[0])
            column = Number(place, FAR if has_gap and goes_right[2] else -FAR)
            cut = np.clip((threshold - values[0]) / slope, -FAR / 2, FAR / 2)
            return self.columns.index(column), float(cut), False
        rows = np.tile(np.array(states)[:, None], len(self._states))
        for index, flag in enumerate(self.columns):
            if flag.place == place and len(sides := {*(flag.of(rows) != goes_right)}) == 1:
                return index, 0.5, bool(sides.pop())
        raise fc.TypeMismatchError("A hidden tree tests one level at a time. Use OneHotEncoder.")
