"""A pipeline as an ONNX graph: by skl2onnx, and by hand where that would predict otherwise."""

from __future__ import annotations

import copy
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedcomp.analytics.estimators.fitted import name_of, steps_of
from fedcomp.analytics.methods.validate.onnx_model import MISSING_TEXT
from fedcomp.core.extras import require_extra
from fedcomp.core.values import Array

_OPSETS = {"": 19, "ai.onnx.ml": 3}
# These round their own inputs to single precision.
_SINGLE = ("DecisionTree", "ExtraTree", "RandomForest", "GradientBoosting", "XGB")


def convert(pipeline: Any, inputs: Sequence[Any], is_double: bool, ends_single: bool) -> Any:
    """With `ends_single`, the last step works in single precision."""
    from skl2onnx import convert_sklearn
    from skl2onnx.sklapi import CastTransformer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline

    *steps, last = steps_of(pipeline)
    name = name_of(last)
    if name == "CalibratedClassifierCV" and len(last.classes_) == 2:
        members = (make_pipeline(*steps, each.estimator) for each in last.calibrated_classifiers_)
        return _calibrated(last, [convert(m, inputs, is_double, ends_single) for m in members])
    if is_double and (ends_single or name.startswith(_SINGLE)):
        steps.append(CastTransformer())
    elif is_double and steps and _is_scaled_linear(steps[-1], last):
        last = _unscaled(steps.pop(), last)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = convert_sklearn(
            make_pipeline(*steps, _for_onnxmltools(last) if name.startswith("XGB") else last),
            name,
            list(inputs),
            options={id(last): {}},  # Or LinearSVC is handed an option that it does not have.
            target_opset=_OPSETS,
            custom_conversion_functions={SimpleImputer: _impute},
            custom_shape_calculators={SimpleImputer: _imputed_shape},
        )
    if name.startswith("HistGradientBoosting") and is_double and not ends_single:
        _keep_double_thresholds(model, last)
    return model


def _is_scaled_linear(step: Any, model: Any) -> bool:
    is_linear = type(model).__module__.startswith("sklearn.linear_model.")
    is_dense = isinstance(getattr(model, "coef_", None), np.ndarray)
    return name_of(step) == "StandardScaler" and is_linear and is_dense


def _unscaled(scaler: Any, linear: Any) -> Any:
    """One model in place of the two, since scaling each cell takes longer than the model does."""
    merged = copy.copy(linear)
    merged.coef_ = linear.coef_.astype(np.float64) / (scaler.scale_ if scaler.with_std else 1.0)
    if scaler.with_mean:
        merged.intercept_ = linear.intercept_ - merged.coef_ @ scaler.mean_
    return merged


def _calibrated(calibrated: Any, members: Sequence[Any]) -> Any:
    """The mean of the members' calibrated risks. skl2onnx takes the wrong score from most."""
    from onnx import TensorProto, compose, helper, numpy_helper

    graph = helper.make_graph([], name_of(calibrated), members[0].graph.input, [])
    names = (f"calibrated{number}" for number in itertools.count())

    def node(op: str, *inputs: Any, **attributes: Any) -> str:
        given = [each if isinstance(each, str) else constant(each) for each in inputs]
        graph.node.append(helper.make_node(op, given, [output := next(names)], **attributes))
        return output

    def constant(values: Any) -> str:
        graph.initializer.append(numpy_helper.from_array(np.asarray(values), name := next(names)))
        return name

    risks, classes = [], calibrated.classes_
    classes = classes.astype(object if isinstance(classes[0], str) else np.int64)
    for number, (member, own) in enumerate(
        zip(members, calibrated.calibrated_classifiers_, strict=True)
    ):
        part = compose.add_prefix_graph(member.graph, f"fold{number}_", rename_inputs=False)
        graph.node.extend(each for each in part.node if each.op_type != "ZipMap")
        graph.initializer.extend(part.initializer)
        label, scores = (output.name for output in part.output)
        scores = next((each.input[0] for each in part.node if each.op_type == "ZipMap"), scores)
        scores = node("Cast", scores, to=TensorProto.DOUBLE)
        score = node("Gather", scores, [-1], axis=1)
        if not hasattr(own.estimator, "predict_proba"):
            is_second = node("Equal", node("Reshape", label, [-1, 1]), classes[1:])
            score = node("Mul", node("Abs", score), node("Where", is_second, 1.0, -1.0))
        elif hasattr(own.estimator, "decision_function"):
            score = node("Log", node("Div", score, node("Gather", scores, [0], axis=1)))
        [curve] = own.calibrators
        if calibrated.method == "sigmoid":
            risks.append(node("Sigmoid", node("Sub", -curve.b_, node("Mul", score, curve.a_))))
        else:
            x, y = curve.X_thresholds_.astype(np.float64), curve.y_thresholds_.astype(np.float64)
            passed = node("Clip", node("Div", node("Sub", score, x[:-1]), np.diff(x)), 0.0, 1.0)
            risks.append(node("Add", node("MatMul", passed, np.diff(y)[:, None]), y[0]))
    risk = node("Div", node("Sum", *risks), float(len(risks)))
    both = node("Concat", node("Sub", 1.0, risk), risk, axis=1)
    label = node("Gather", classes, node("ArgMax", both, axis=1, keepdims=0))
    kind = helper.np_dtype_to_tensor_dtype(classes.dtype)
    graph.output.append(helper.make_tensor_value_info(label, kind, [None]))
    graph.output.append(helper.make_tensor_value_info(both, TensorProto.DOUBLE, [None, 2]))
    opsets = [helper.make_opsetid(*each) for each in _OPSETS.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=members[0].ir_version)


def _for_onnxmltools(model: Any) -> Any:
    """Registers XGBoost's converter, which takes features only by their numbers."""
    require_extra("onnx", "onnxmltools", "Converting an XGBoost model")
    from onnxmltools.convert.xgboost.operator_converters.XGBoost import convert_xgboost
    from skl2onnx import update_registered_converter
    from skl2onnx.common import shape_calculator as shapes

    is_classifier = hasattr(model, "classes_")
    update_registered_converter(
        type(model),
        name_of(model),
        shapes.calculate_linear_classifier_output_shapes
        if is_classifier
        else shapes.calculate_linear_regressor_output_shapes,
        convert_xgboost,
        options={"nocl": [False], "zipmap": [True, False]} if is_classifier else None,
    )
    unnamed = copy.deepcopy(model)
    unnamed.get_booster().feature_names = None
    return unnamed


def _imputed_shape(operator: Any) -> None:
    width = len(operator.raw_operator.get_feature_names_out())
    operator.outputs[0].type = type(operator.inputs[0].type)([None, width])


def _impute(scope: Any, operator: Any, container: Any) -> None:
    """ONNX's own Imputer takes neither text nor double precision, and adds no indicator."""
    from onnx import TensorProto

    imputer, kind = (
        operator.raw_operator,
        operator.inputs[0].type.to_onnx_type().tensor_type.elem_type,
    )
    is_text = kind == TensorProto.STRING

    def node(op: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or scope.get_unique_variable_name(op)
        name = scope.get_unique_operator_name(op)
        container.add_node(op, [*inputs], output, op_version=_OPSETS[""], name=name, **attributes)
        return output

    def constant(values: Any, element: int = kind) -> str:
        listed = [str(v).encode() for v in values] if element == TensorProto.STRING else [*values]
        name = scope.get_unique_variable_name("constant")
        container.add_initializer(name, element, [len(listed)], listed)
        return str(name)

    def columns(matrix: str, places: Array) -> str:
        return node("Gather", matrix, constant(places, TensorProto.INT64), axis=1)

    values, code = node("Concat", *operator.input_full_names, axis=1), imputer.missing_values
    if isinstance(code, (str, int, float)) and code == code:
        is_gap = node("Equal", values, constant([code]))
    else:
        is_gap = (
            node("Equal", values, constant([MISSING_TEXT])) if is_text else node("IsNaN", values)
        )
    fills = imputer.statistics_
    # A column that was empty in training has no fill, and is dropped.
    parts = [
        columns(node("Where", is_gap, constant(fills), values), np.flatnonzero(fills == fills))
    ]
    if imputer.add_indicator and len(flagged := imputer.indicator_.features_):
        parts.append(columns(node("Cast", is_gap, to=kind), flagged))
    node("Concat", *parts, output=operator.outputs[0].full_name, axis=1)


def ensembles(graph: Any) -> list[Any]:
    return [node for node in graph.node if node.op_type.startswith("TreeEnsemble")]


def _keep_double_thresholds(model: Any, boosted: Any) -> None:
    """These trees split on values that rows really have, so the last digit decides."""
    from onnx import TensorProto, helper, numpy_helper

    [node] = ensembles(graph := model.graph)
    for opset in (each for each in model.opset_import if each.domain == node.domain):
        opset.version = _OPSETS[node.domain]
    nodes = np.concatenate([tree.nodes for trees in boosted._predictors for tree in trees])
    node.attribute.remove(next(each for each in node.attribute if each.name == "nodes_values"))
    exact = numpy_helper.from_array(np.ascontiguousarray(nodes["num_threshold"]))
    node.attribute.append(helper.make_attribute("nodes_values_as_tensor", exact))
    for output in graph.output:  # A tree gives single precision, whatever it takes.
        if output.type.tensor_type.elem_type == TensorProto.DOUBLE:
            output.type.tensor_type.elem_type = TensorProto.FLOAT
