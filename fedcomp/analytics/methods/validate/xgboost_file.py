"""Boosted trees in XGBoost's JSON, as its version 3.2 reads it. This needs no XGBoost."""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedcomp.analytics import encoding
from fedcomp.analytics.methods.validate.tree_model import Ensemble, Tree, TreeModel
from fedcomp.core.errors import FormatError, InvalidValueError

# The attribute that has what XGBoost's own fields do not, such as the classes' names.
ATTRIBUTE, _VERSION = "fedcomp", 1
_NO_PARENT, _INT64 = 2**31 - 1, 15
_MOST_CLASSES = 100


def as_codes(levels: Sequence[str]) -> list[int] | None:
    """The levels as whole numbers, if that is what they all are."""
    is_whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", level) for level in levels)
    return [*map(int, levels)] if levels and is_whole else None


def _starts(sizes: Iterable[int]) -> list[int]:
    return [*itertools.accumulate(sizes, initial=0)]


def _tree(tree: Tree, number: int, features: int) -> dict[str, Any]:
    nodes, parents, lefts = [tree], [_NO_PARENT], []
    for place, node in enumerate(nodes):  # The list grows, so this goes level by level.
        lefts.append(len(nodes) if node.branches else -1)
        nodes += node.branches or []
        parents += [place] * len(node.branches or ())
    levels = {place: node.levels for place, node in enumerate(nodes) if node.levels is not None}
    return {
        "id": number,
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(features),
            "num_nodes": str(len(nodes)),
            "size_leaf_vector": "1",
        },
        "parents": parents,
        "left_children": lefts,
        "right_children": [left + 1 if left > 0 else -1 for left in lefts],
        "split_indices": [node.feature for node in nodes],
        "split_type": [int(node.levels is not None) for node in nodes],
        "split_conditions": [float(node.cut if node.branches else node.value) for node in nodes],
        "default_left": [int(not node.missing_goes_right) for node in nodes],
        "categories": [level for listed in levels.values() for level in listed],
        "categories_nodes": [*levels],
        "categories_segments": _starts(map(len, levels.values()))[:-1],
        "categories_sizes": [*map(len, levels.values())],
        "base_weights": [float(node.value) for node in nodes],
        "loss_changes": [float(node.gain) for node in nodes],
        # The true sums would give exact counts. SHAP values need only each branch's share.
        "sum_hessian": [float(node.size) for node in nodes],
    }


def _categories(model: Ensemble) -> dict[str, Any]:
    """By these, XGBoost matches a DataFrame's categories by name, in whatever order they are."""
    listed = [model.categories.get(name, []) for name in model.features if model.categories]
    encodings, order = list[dict[str, Any]](), list[int]()
    for levels in listed:
        codes, texts = as_codes(levels), [level.encode() for level in levels]
        if not all(map(str.isascii, levels)):
            # XGBoost would misread such names from pandas, in silence. Now it refuses them.
            codes = [*range(len(levels))]
        keys: Sequence[Any] = codes or texts
        order += sorted(range(len(levels)), key=keys.__getitem__)
        if codes:
            encodings.append({"type": _INT64, "values": codes})
        else:
            offsets = _starts(map(len, texts)) if texts else []
            encodings.append({"offsets": offsets, "values": [*b"".join(texts)]})
    segments = _starts(map(len, listed)) if listed else []
    return {"enc": encodings, "feature_segments": segments, "sorted_idx": order}


def _objective(model: Ensemble) -> dict[str, Any]:
    if model.outputs > 1:
        count = {"num_class": str(model.outputs)}
        return {"name": "multi:softprob", "softmax_multiclass_param": count}
    name = "binary:logistic" if model.classes else "reg:squarederror"
    return {"name": name, "reg_loss_param": {"scale_pos_weight": "1"}}


def write(model: Ensemble, mark: str = "") -> str:
    """`mark` is kept among the file's attributes."""
    count, outputs, names = len(model.trees), model.outputs, model.features
    described = {"version": _VERSION, "classes": model.classes, "categories": model.categories}
    kind = {"_estimator_type": "classifier" if model.classes else "regressor"}
    attributes = {ATTRIBUTE: json.dumps(described), "scikit_learn": json.dumps(kind)}
    booster = {
        "cats": _categories(model),
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(count)},
        "iteration_indptr": [*range(0, count + 1, outputs)],
        "tree_info": [place % outputs for place in range(count)],
        "trees": [_tree(tree, place, len(names)) for place, tree in enumerate(model.trees)],
    }
    learner = {
        "attributes": attributes | ({"mark": mark} if mark else {}),
        "feature_names": names,
        "feature_types": ["c" if name in model.categories else "float" for name in names],
        "gradient_booster": {"name": "gbtree", "model": booster},
        "learner_model_param": {
            "base_score": f"{model.base:.9E}",
            "boost_from_average": "0",
            "num_class": str(outputs if outputs > 1 else 0),
            "num_feature": str(len(names)),
            "num_target": "1",
        },
        "objective": _objective(model),
    }
    # XGBoost does not read \u escapes.
    return json.dumps({"learner": learner, "version": [3, 2, 0]}, ensure_ascii=False) + "\n"


def _read_tree(arrays: Mapping[str, Any], features: int) -> Tree:
    spans = (arrays[f"categories_{key}"] for key in ("nodes", "segments", "sizes"))
    starts = {place: slice(at, at + size) for place, at, size in zip(*spans, strict=True)}
    if sum(span.stop - span.start for span in starts.values()) != len(arrays["categories"]):
        raise ValueError("a tree's categories do not add up")
    unread = dict(enumerate(arrays["split_conditions"]))

    def node(place: int) -> Tree:
        # Each is taken once, so that no file can loop.
        number, feature = float(unread.pop(place)), int(arrays["split_indices"][place])
        if not math.isfinite(number) and place not in starts:
            raise ValueError("a cut or a leaf is no number")
        if arrays["left_children"][place] == -1:
            return Tree(size=0, value=number)
        if not 0 <= feature < features:
            raise ValueError("a tree tests a feature that the model lacks")
        return Tree(
            size=0,
            feature=feature,
            cut=number,
            levels=[*map(int, arrays["categories"][starts[place]])] if place in starts else None,
            missing_goes_right=not arrays["default_left"][place],
            branches=[node(arrays[f"{side}_children"][place]) for side in ("left", "right")],
        )

    return node(0)


def _read(learner: Mapping[str, Any], name: str) -> Ensemble:
    # With a best iteration, XGBoost has trained it further, and predicts from only some trees.
    if ATTRIBUTE not in learner["attributes"] or "best_iteration" in learner["attributes"]:
        raise InvalidValueError(
            f"{name} was not trained by fedcomp. Load it in XGBoost, and convert it with "
            "fedcomp.analytics.save_onnx."
        )
    described = json.loads(learner["attributes"][ATTRIBUTE])
    if described["version"] != _VERSION:
        raise InvalidValueError(f"{name} is from a later fedcomp. Upgrade to read it.")
    # XGBoost itself saves the base as a list, with the same number for each class.
    [base] = {*map(float, learner["learner_model_param"]["base_score"].strip("[]").split(","))}
    features, booster = learner["feature_names"], learner["gradient_booster"]
    fields = {**described, "features": features, "base": base, "trees": []}
    model = encoding.from_json(Ensemble, fields)
    model.trees.extend(_read_tree(tree, len(features)) for tree in booster["model"]["trees"])
    classes, turns = model.classes, [place % model.outputs for place in range(len(model.trees))]
    if not (
        booster["model"]["tree_info"] == turns
        and learner["objective"]["name"] == _objective(model)["name"]
        and model.categories.keys() <= {*features}
        and (math.isfinite(base) if classes is None else 0 < base < 1)
        and (classes is None or 1 < len({*classes}) == len(classes) <= _MOST_CLASSES)
    ):
        raise ValueError("its parts do not fit together")
    return model


@functools.lru_cache(4)
def read_trees(content: bytes, name: str) -> TreeModel:
    """Takes a file that `write` gave, even if XGBoost has saved it again."""
    try:
        model = _read(json.loads(content)["learner"], name)
    except InvalidValueError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        raise FormatError(f"{name} is damaged, or is no model in XGBoost's JSON.") from None
    return TreeModel(hashlib.sha256(content).hexdigest(), model)
