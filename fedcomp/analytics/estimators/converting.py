"""Converts a fitted model to ONNX, and refuses a copy that predicts otherwise."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import fedcomp as fc
from fedcomp.analytics import encoding
from fedcomp.analytics.estimators import graphs, trials
from fedcomp.analytics.estimators.fitted import Fitted, name_of
from fedcomp.analytics.methods.regress.scores import risks_of
from fedcomp.analytics.methods.validate.onnx_model import METADATA_KEY, MISSING_TEXT, read_model
from fedcomp.core.extras import require_extra
from fedcomp.core.files import replacing
from fedcomp.core.values import Array


def save_onnx(
    model: Any,
    path: str | os.PathLike[str],
    features: Sequence[str] | None = None,
    *,
    sample: Any = None,
) -> None:
    """Writes a fitted model for a study's `validate`, once it has checked the copy."""
    content = to_onnx(Fitted(model, features), sample)
    with replacing(Path(path)) as file:
        file.write(content)


def to_onnx(fitted: Fitted, sample: Any = None) -> bytes:
    """Keeps double precision for as many steps as ONNX has it, since a tree's test is a cliff."""
    require_extra("onnx", "skl2onnx", "Converting a model")
    own = None if sample is None else fitted.rows_of(sample)[:2000]
    errors: list[Exception] = []
    for is_double, ends_single in (True, False), (True, True), (False, False):
        try:
            model = _convert(fitted, is_double, ends_single)
            _check(fitted, content := model.SerializeToString(), _splits(fitted, model), own)
            return bytes(content)
        except (fc.MissingExtraError, MemoryError):
            raise
        except Exception as error:  # The converters raise errors of every kind.
            errors.append(error)
    if differing := [error for error in errors if isinstance(error, fc.TypeMismatchError)]:
        raise differing[0]
    reason = " ".join(str(errors[-1].__cause__ or errors[-1]).split()).partition(". ")[0]
    raise fc.TypeMismatchError(f"This {fitted.name} cannot be converted to ONNX: {reason[:300]}.")


def _convert(fitted: Fitted, is_double: bool, ends_single: bool) -> Any:
    from skl2onnx.common import data_types

    number = data_types.DoubleTensorType if is_double else data_types.FloatTensorType
    texts = [fitted.used[place] for place in fitted.texts]
    inputs = [("features", number([None, len(fitted.inputs)]))]
    if is_by_column := bool(texts) or any(hasattr(step, "transformers_") for step in fitted.parts):
        inputs = [
            (name, (data_types.StringTensorType if place in texts else number)([None, 1]))
            for place, name in enumerate(fitted.inputs)
        ]
    model = graphs.convert(fitted.pipeline(), inputs, is_double, ends_single)
    for place in reversed(range(len(inputs))):
        if is_by_column and place not in fitted.used:
            del model.graph.input[place]
    description = json.dumps(encoding.to_json(fitted.description()))
    model.metadata_props.add(key=METADATA_KEY, value=description)
    # The converter lists them in the order of a set, and the digest must not depend on that.
    model.opset_import.sort(key=lambda each: each.domain)
    return model


def _splits(fitted: Fitted, model: Any) -> dict[int, list[float]]:
    """Where a model's trees cut each feature, if they get the features unscaled."""
    from onnx import helper, numpy_helper

    splits: dict[int, list[float]] = {}
    if all(name_of(step) == "SimpleImputer" for step in fitted.parts[:-1]):
        for node in graphs.ensembles(model.graph):
            own = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            cuts = own.get("nodes_values") or numpy_helper.to_array(own["nodes_values_as_tensor"])
            for place, cut, mode in zip(
                own["nodes_featureids"], cuts, own["nodes_modes"], strict=True
            ):
                if mode != b"LEAF" and place < len(fitted.used) and abs(cut) < 1e30:
                    splits.setdefault(place, []).append(cut)
    return splits


def _check(fitted: Fitted, content: bytes, splits: Any, sample: Array | None) -> None:
    model, whole = read_model(content, fitted.name), fitted.pipeline()
    rows = trials.made_up_rows(fitted, splits)
    rows = rows if sample is None else np.vstack([rows, sample])

    def predict(rows: Array) -> Array:
        return model.predict(fitted.columns(rows, MISSING_TEXT)).values

    trials.check_predictions(fitted, predict, rows)
    if len(fitted.classes or ()) == 2:
        scores = model.predict(fitted.columns(rows, MISSING_TEXT)).scores
        if hasattr(whole, "predict_proba"):
            theirs = fitted.call(whole.predict_proba, rows)[:, 1]
            trials.check_near(fitted, 1 + risks_of(scores), 1 + theirs, "risk")
        else:
            trials.check_near(fitted, scores, fitted.call(whole.decision_function, rows), "score")
