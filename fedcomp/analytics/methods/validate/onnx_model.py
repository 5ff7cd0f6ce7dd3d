"""A model in ONNX, which is a graph of standard operators and holds no code of its sender's.

Reading one only parses and checks it. ONNX Runtime is loaded when rows are scored, in the worker.
"""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.analytics import encoding
from fedcomp.core.errors import FormatError, InvalidValueError
from fedcomp.core.extras import require_extra
from fedcomp.core.values import Array
from fedcomp.tables.limits import MAX_COLUMNS

METADATA_KEY = "fedcomp"
# Text has no NaN, so a model is given this. It is how the converters spell that category.
MISSING_TEXT = "nan"
_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
# These could run for ever, or give another answer each time.
_REFUSED = ("Loop", "Random", "Bernoulli", "Multinomial")
_LABELS = ("classlabels_strings", "classlabels_ints", "classlabels_int64s")
_CATEGORIES = ("cats_strings", "keys_strings", "classes_strings")
_ROWS_AT_ONCE = 2**12


@attrs.frozen(kw_only=True)
class Description:
    """What a graph does not say of itself. A regressor has no `classes`.

    `categories` has the texts that the model knows, by the place of each feature that is text. It
    fills in the features at the places `may_lack`. The scores of one that `votes` are shares, which
    are rounded so that ties are exact. A threshold is where the second class starts.
    """

    name: str = "a model"
    features: list[str] | None = None
    classes: list[Any] | None = None
    categories: dict[str, list[str]] = attrs.field(factory=dict)
    may_lack: list[int] = attrs.field(factory=list)
    votes: bool = False
    risk_threshold: float | None = None
    margin_threshold: float | None = None


@attrs.frozen
class _Input:
    """With no `width`, it is a vector."""

    name: str
    dtype: np.dtype[Any]
    width: int | None

    def of(self, columns: Sequence[Array]) -> Array:
        if self.dtype.kind in "biu" and any(np.any(c != np.rint(c)) for c in columns):
            raise InvalidValueError(f"The model's input {self.name} takes only whole numbers.")
        matrix: Array = np.stack(columns, axis=1, dtype=self.dtype, casting="unsafe")
        return matrix[:, 0] if self.width is None else matrix


@attrs.frozen(eq=False)
class Predictions:
    """`values` has each row's class by its place, or a regressor's number. It is NaN if none.

    With two classes, `scores` rank the rows: log odds if they `are_risks`, and otherwise margins.
    """

    values: Array
    scores: Array
    are_risks: Array


@attrs.frozen(slots=False)
class OnnxModel:
    digest: str
    about: Description = attrs.field(eq=False)
    inputs: tuple[_Input, ...] = attrs.field(eq=False)
    content: bytes = attrs.field(eq=False, repr=False)

    @property
    def are_text(self) -> list[bool]:
        """For each feature."""
        return [each.dtype.kind == "O" for each in self.inputs for _ in range(each.width or 1)]

    @functools.cached_property
    def _session(self) -> Any:
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        # One thread adds up in one order, so a rerun gives the same figures.
        settings.intra_op_num_threads, settings.log_severity_level = 1, 4
        return onnxruntime.InferenceSession(self.content, settings, ["CPUExecutionProvider"])

    def _outputs(self, columns: Sequence[Array]) -> list[Array]:
        feeds, start = {}, 0
        for each in self.inputs:
            feeds[each.name] = each.of(columns[start : (start := start + (each.width or 1))])
        try:
            outputs = self._session.run(None, feeds)
            return [np.reshape(output, (len(columns[0]), -1)) for output in outputs[:2]]
        except MemoryError:
            raise
        except Exception as error:  # The runtime's errors have no common class.
            if "Unknown Category" in str(error):
                raise InvalidValueError(
                    "A feature has a category that the model was not fitted on. Recode it in a "
                    'schema, or fit the encoder with handle_unknown="ignore".'
                ) from None
            # Its own words could hold a patient's value, so they stay out of the site's log.
            raise InvalidValueError("ONNX Runtime could not run the model.") from error

    def predict(self, columns: Sequence[Array]) -> Predictions:
        """Takes an array for each feature."""
        starts = range(0, len(columns[0]), _ROWS_AT_ONCE)
        parts = [self._outputs([c[at : at + _ROWS_AT_ONCE] for c in columns]) for at in starts]
        if not parts:
            return Predictions(np.zeros(0), np.zeros(0), np.zeros(0, np.bool_))
        first, *rest = map(np.concatenate, zip(*parts, strict=True))
        if first.shape[1] != 1:
            raise InvalidValueError("The model predicts several labels, and validate takes one.")
        if self.about.classes is None:
            values = first[:, 0].astype(np.float64)
            return Predictions(values, values, np.zeros(len(values), np.bool_))
        return self._classified(
            first[:, 0], rest[0].astype(np.float64, copy=False), self.about.classes
        )

    def _classified(self, labels: Array, scores: Array, classes: list[Any]) -> Predictions:
        about, values = self.about, np.full(len(labels), -1.0)
        if about.votes:
            scores = np.round(scores, 5)
            values[:] = np.argmax(scores, axis=1)
        else:
            for place, each in enumerate(classes, 1):
                values += place * (labels == each).view(np.uint8)  # A mask is slower.
            values[values < 0] = np.nan
        no, yes = scores[:, 0], scores[:, -1]
        are_risks = (scores.shape[1] == 2) & (np.abs(no + yes - 1) < 1e-4) & (no * yes > -1e-5)
        if are_risks.all():
            ranks = np.log(np.maximum(yes, 1e-300) / np.maximum(no, 1e-300))
        else:  # The converters disagree on a margin's sign, so the label gives it.
            ranks = np.abs(yes) * (2 * values - 1)
        if about.risk_threshold is not None:
            values[:] = yes >= about.risk_threshold
        if about.margin_threshold is not None:
            values[:] = ranks >= about.margin_threshold
        values[np.isnan(yes)] = np.nan
        return Predictions(values, ranks, are_risks)


def _messages(message: Any) -> Iterator[Any]:
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for part in value if field.is_repeated else [value]:
                yield from _messages(part)


def _texts(nodes: Sequence[Any], names: Sequence[str]) -> list[list[Any]]:
    return [
        [*each.ints, *(text.decode() for text in each.strings)]
        for node in nodes
        for each in node.attribute
        if each.name in names
    ]


def _input(value: Any, name: str) -> _Input:
    from onnx import helper

    tensor = value.type.tensor_type
    sizes = [size.dim_value for size in tensor.shape.dim]
    if (
        not tensor.elem_type
        or len(sizes) not in (1, 2)
        or sizes[0]
        or min(sizes[1:], default=1) < 1
    ):
        raise InvalidValueError(
            f"Each input of {name} should take any number of rows, and a fixed number of columns."
        )
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return _Input(value.name, dtype, sizes[1] if sizes[1:] else None)


def _described(graph: Any, inputs: Sequence[_Input], name: str) -> Description:
    """For a file that fedcomp did not write."""
    from onnx import TensorProto, numpy_helper

    classes = None
    if graph.output[0].type.tensor_type.elem_type not in (TensorProto.FLOAT, TensorProto.DOUBLE):
        listed = (
            numpy_helper.to_array(t).tolist() for t in graph.initializer if t.name == "classes"
        )
        if not (classes := next(listed, None) or [*_texts(graph.node, _LABELS), None][0]):
            raise InvalidValueError(f"{name} gives a class, and does not list its classes.")
    known = [text for listed in _texts(graph.node, _CATEGORIES) for text in listed]
    is_named = all((each.width or 1) == 1 for each in inputs)
    kinds = [each.dtype.kind for each in inputs for _ in range(min(each.width or 1, MAX_COLUMNS))]
    return Description(
        name=name,
        features=[each.name for each in inputs] if is_named else None,
        classes=classes,
        categories={str(place): known for place, kind in enumerate(kinds) if kind == "O"},
    )


def _check_safe(model: Any, name: str) -> None:
    import onnx

    for part in _messages(model):
        if isinstance(part, onnx.TensorProto) and (part.data_location or part.external_data):
            raise InvalidValueError(f"{name} names outside files. Save it as one file.")
        if isinstance(part, onnx.NodeProto) and (
            part.domain not in _DOMAINS or part.op_type.startswith(_REFUSED)
        ):
            raise InvalidValueError(f"{name} has the operator {part.op_type}, which no site runs.")


def _check_description(about: Description, model: Any, inputs: Sequence[_Input]) -> None:
    count, classes = sum(each.width or 1 for each in inputs), about.classes
    if not 0 < count <= MAX_COLUMNS or len(about.features or range(count)) != count:
        raise ValueError("its features and inputs do not match")
    if classes is not None and not (
        len(model.graph.output) > 1 and 1 < len({*classes}) == len(classes) <= 100
    ):
        raise ValueError("a classifier has 2 to 100 classes, and gives the class and its scores")
    if about.risk_threshold is not None and not 0 < about.risk_threshold < 1:
        raise ValueError("its threshold is no risk")


@functools.lru_cache(4)
def read_model(content: bytes, name: str) -> OnnxModel:
    require_extra("onnx", "onnx", "Validating a model")
    require_extra("onnx", "onnxruntime", "Validating a model")
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.ModelProto.FromString(content)
        _check_safe(model, name)  # First, since the checker would look for outside files.
        onnx.checker.check_model(content)
        graph, constants = model.graph, {each.name for each in model.graph.initializer}
        inputs = tuple(_input(each, name) for each in graph.input if each.name not in constants)
        metadata: Mapping[str, str] = {each.key: each.value for each in model.metadata_props}
        if METADATA_KEY in metadata:
            about = encoding.from_json(Description, json.loads(metadata[METADATA_KEY]))
        else:
            about = _described(graph, inputs, name)
        _check_description(about, model, inputs)
    except InvalidValueError:
        raise
    except (DecodeError, onnx.checker.ValidationError, ValueError, LookupError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise FormatError(f"{name} is damaged, or is no ONNX model: {reason}") from None
    digest = hashlib.sha256(content).hexdigest()
    # skl2onnx gives a dict for each row by default. Its input has the same numbers.
    for node in (node for node in graph.node if node.op_type == "ZipMap"):
        node.op_type, node.domain = "Identity", ""
        node.ClearField("attribute")
        for output in (each for each in graph.output if each.name in node.output):
            output.ClearField("type")
        content = model.SerializeToString()
    return OnnxModel(digest, about, inputs, content)
