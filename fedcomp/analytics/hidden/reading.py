"""Reads the parameters of a model that is to be hidden, and checks that they predict as it does."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.analytics.estimators import trials
from fedcomp.analytics.estimators.fitted import Fitted
from fedcomp.analytics.hidden.models import FAR, Layers, Model, Number, Trees, as_scores, predicted
from fedcomp.analytics.hidden.steps import Splitter, Steps
from fedcomp.core.formatting import counted
from fedcomp.core.values import Array

# More would take over several seconds a row.
MAX_SPLITS, MAX_UNITS = 127, 32
_ADVICE = "Without hide_model there is no such limit."
_SUPPORTED = (
    "A hidden model is linear, or a classifier that is a decision tree, a random forest, extra "
    f"trees, gradient-boosted trees or an MLPClassifier. {_ADVICE}"
)


@attrs.frozen(eq=False)
class _Tree:
    """Arrays by node. A leaf's `left` is negative, and `values` has its part of the score."""

    feature: Array
    threshold: Array
    left: Array
    right: Array
    gap_goes_left: Array
    values: Array

    def depth(self, node: int = 0) -> int:
        if self.left[node] < 0:
            return 0
        return 1 + max(self.depth(self.left[node]), self.depth(self.right[node]))


def read_model(fitted: Fitted, steps: Steps) -> Model:
    last = fitted.last
    if hasattr(last, "coef_") or (hasattr(last, "coefs_") and fitted.classes):
        model = _layers(fitted, steps)
    elif fitted.classes:
        model = _trees(fitted, steps)
    else:
        raise fc.TypeMismatchError(f"{fitted.name} cannot be hidden. {_SUPPORTED}")

    def predict(rows: Array) -> Array:
        scores = model.scores(rows)
        return np.asarray(predicted(scores) if fitted.classes else scores[:, 0])

    trials.check_predictions(fitted, predict, trials.made_up_rows(fitted, _beside_splits(model)))
    return model


def _beside_splits(model: Model) -> dict[int, list[float]]:
    splits: dict[int, list[float]] = {}
    if isinstance(trees := model.function, Trees):
        for index, cut in zip(trees.columns.ravel(), trees.thresholds.ravel(), strict=True):
            if isinstance(column := model.columns[index], Number) and abs(cut) < FAR / 2:
                apart = 1e-2 * (abs(cut) + 1e-3)
                splits.setdefault(column.place, []).extend([cut - apart, cut + apart])
    return splits


def _shift(fitted: Fitted, *, are_shares: bool = False) -> float:
    """What moves the model's own threshold to a score of zero."""
    if (risk := fitted.risk_threshold) is None:
        return -(fitted.margin_threshold or 0.0)
    return 1 - 2 * risk + 1e-9 if are_shares else math.log((1 - risk) / risk)


def _layers(fitted: Fitted, steps: Steps) -> Model:
    last = fitted.last
    if hasattr(last, "coefs_"):
        weights, biases = [*last.coefs_], [*last.intercepts_]
        if last.activation != "relu":
            raise fc.InvalidValueError(f'A hidden MLP needs activation="relu". {_ADVICE}')
        if (units := sum(map(len, biases[:-1]))) > MAX_UNITS:
            raise fc.InvalidValueError(
                f"This MLP has {units} hidden units, and {MAX_UNITS} would fit under hide_model. "
                + _ADVICE
            )
    else:
        weights = [np.atleast_2d(getattr(last.coef_, "toarray", lambda: last.coef_)()).T]
        biases = [np.broadcast_to(last.intercept_, weights[0].shape[1:])]
    columns, matrix = steps.as_matrix()
    weights[0], biases[0] = matrix @ weights[0], biases[0] + steps.origin @ weights[0]
    biases[-1] = biases[-1] + _shift(fitted)
    if not all(np.isfinite(part).all() for part in (*weights, *biases)):
        raise fc.InvalidValueError(f"This {fitted.name} has a parameter that is NaN or infinite.")
    return Model(tuple(columns), Layers(tuple(weights), tuple(biases)))


def _of_sklearn(tree: Any, values: Array) -> _Tree:
    sides = tree.children_left, tree.children_right
    return _Tree(tree.feature, tree.threshold, *sides, tree.missing_go_to_left, values)


def _read_trees(last: Any, name: str, scores: int) -> tuple[list[_Tree], int]:
    """Also gives their `ties`. In each round of boosting, there is a tree for each score."""

    def for_score(values: Any, place: int) -> Array:
        return np.outer(values, np.arange(scores) == place % scores)

    if hasattr(last, "tree_") or name in ("RandomForestClassifier", "ExtraTreesClassifier"):
        own = [each.tree_ for each in getattr(last, "estimators_", [last])]
        return [_of_sklearn(tree, as_scores(tree.value[:, 0]) / len(own)) for tree in own], 0
    if name == "GradientBoostingClassifier":
        own = [each.tree_ for each in last.estimators_.ravel()]
        rate = last.learning_rate
        return [_of_sklearn(t, for_score(rate * t.value, k)) for k, t in enumerate(own)], 0
    if name == "HistGradientBoostingClassifier":
        own = [tree.nodes for trees in last._predictors for tree in trees]
        return [
            _Tree(
                nodes["feature_idx"],
                nodes["num_threshold"],
                np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.int64)),
                nodes["right"],
                nodes["missing_go_to_left"],
                for_score(nodes["value"], place),
            )
            for place, nodes in enumerate(own)
        ], 1
    if name == "XGBClassifier" and last.booster in (None, "gbtree"):
        booster = last.get_booster()
        booster = booster[
            : getattr(booster, "best_iteration", booster.num_boosted_rounds() - 1) + 1
        ]
        saved = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]
        return [
            _Tree(
                np.array(tree["split_indices"]),
                # A row goes left under the threshold, in single precision.
                np.nextafter(np.array(tree["split_conditions"], np.float32), np.float32(-np.inf)),
                np.array(tree["left_children"]),
                np.array(tree["right_children"]),
                np.array(tree["default_left"]),
                for_score(tree["split_conditions"], place),
            )
            for place, tree in zip(saved["tree_info"], saved["trees"], strict=True)
        ], -1
    raise fc.TypeMismatchError(f"{name} cannot be hidden. {_SUPPORTED}")


def _check_size(count: int, depth: int) -> None:
    if count * (2**depth - 1) > MAX_SPLITS:
        deepest = (MAX_SPLITS // count + 1).bit_length() - 1
        fits = [f"{counted(count, 'tree')} of depth {deepest}"] if deepest else []
        if trees := MAX_SPLITS // (2**depth - 1):
            fits.append(f"{counted(trees, 'tree')} of depth {depth}")
        raise fc.InvalidValueError(
            f"A hidden model has at most {MAX_SPLITS} splits, with every tree filled to the "
            f"greatest depth. This has {counted(count, 'tree')} of depth up to {depth}; "
            f"{' or '.join(fits) or '18 trees of depth 3'} would fit. {_ADVICE}"
        )


def _filled(tree: _Tree, depth: int, split: Splitter) -> tuple[Sequence[Any], Sequence[Any], Array]:
    """A leaf that comes early is both of its own children."""
    nodes, splits = [0], []
    for place in range(2**depth - 1):
        node = nodes[place]
        if tree.left[node] < 0:
            column, cut, sides = 0, FAR, [node, node]
        else:
            test = tree.feature[node], float(tree.threshold[node]), bool(tree.gap_goes_left[node])
            column, cut, is_swapped = split(*test)
            sides = [tree.left[node], tree.right[node]][:: -1 if is_swapped else 1]
        splits.append((column, cut))
        nodes += sides
    columns, cuts = zip(*splits, strict=True)
    return columns, cuts, tree.values[np.array(nodes[len(splits) :], np.intp)]


def _trees(fitted: Fitted, steps: Steps) -> Model:
    classes, last = len(fitted.classes or ()), fitted.last
    own, ties = _read_trees(last, fitted.name, 1 if classes == 2 else classes)
    _check_size(len(own), depth := max(1, *(tree.depth() for tree in own)))
    split, is_boosted = steps.splitter(), "Boosting" in fitted.name or "XGB" in fitted.name
    columns, cuts, leaves = map(
        np.array, zip(*(_filled(t, depth, split) for t in own), strict=True)
    )
    trees, start = Trees(columns, cuts, leaves, is_boosted, ties), 0.0
    if is_boosted:
        whole, row = fitted.pipeline(), steps.base[None]
        margin = getattr(whole, "decision_function", None)
        theirs = fitted.call(margin or (lambda x: whole.predict(x, output_margin=True)), row)
        start = np.ravel(theirs) - Model(tuple(split.columns), trees).scores(row)[0]
    start += _shift(fitted, are_shares=not is_boosted)
    return Model(tuple(split.columns), attrs.evolve(trees, leaves=leaves + start / len(own)))
