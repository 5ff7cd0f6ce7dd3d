"""Saved models, and the locators that find them by name."""

from __future__ import annotations

import abc
import enum
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.core.errors import MissingFileError
from fedcomp.learning.arrays import Arrays, to_arrays
from fedcomp.learning.files import (
    MAX_HEADER_BYTES,
    PathLike,
    read_archive,
    read_array,
    replacing,
    write_archive,
)

SERVER_MODEL = "server"
# What NVIDIA FLARE calls the one array of a .npy model, so that code written for it carries over.
LONE_ARRAY = "numpy_key"
_FORM = "fedcomp model"


class ModelKind(enum.StrEnum):
    WEIGHTS = "WEIGHTS"
    WEIGHT_DIFF = "WEIGHT_DIFF"


@attrs.frozen(eq=False)
class Model:
    weights: Arrays = attrs.field(repr=lambda weights: f"<{len(weights)} arrays>")
    kind: ModelKind = ModelKind.WEIGHTS
    metadata: dict[str, Any] = attrs.field(factory=dict)


class ModelLocator(abc.ABC):
    """Finds the models to evaluate. Subclass it for another store or format."""

    @abc.abstractmethod
    def get_model_names(self) -> list[str]: ...

    @abc.abstractmethod
    def locate_model(self, name: str) -> Model: ...


class NPModelLocator(ModelLocator):
    """Reads .npy and .npz files in `model_dir`: one, called "server", or a dict of them by name."""

    def __init__(
        self,
        model_dir: PathLike = "models",
        model_name: PathLike | Mapping[str, PathLike] = "server.npy",
    ) -> None:
        files = model_name if isinstance(model_name, Mapping) else {SERVER_MODEL: model_name}
        if not files or not all(
            isinstance(name, str) and isinstance(file, (str, os.PathLike))
            for name, file in files.items()
        ):
            raise fc.TypeMismatchError(
                "model_name is a file's name, or a dict of models' names to files, such as "
                '{"best": "best.npz"}.'
            )
        self.model_dir = Path(model_dir)
        self._files = dict(files)

    def get_model_names(self) -> list[str]:
        return list(self._files)

    def locate_model(self, name: str) -> Model:
        if name not in self._files:
            known = ", ".join(map(repr, self._files))
            raise fc.InvalidValueError(f"There is no model named {name!r}. There is: {known}.")
        path = self.model_dir / self._files[name]
        if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.model_dir)):
            raise fc.InvalidValueError(
                f"The file of the model {name!r}, {path}, is outside {self.model_dir}. "
                "Copy it there, or change model_dir."
            )
        try:
            return _read_model(path)
        except MissingFileError:
            found = sorted(own.name for own in self.model_dir.glob("*.np[yz]") if own.is_file())
            if not found:
                raise
            raise MissingFileError(
                f"There is no file {path}. Set model_name to one of: {', '.join(found)}."
            ) from None


def _is_archive(path: Path) -> bool:
    if path.suffix.lower() not in (".npy", ".npz"):
        raise fc.InvalidValueError(f"A model's file ends in .npy or .npz, and {path} does not.")
    return path.suffix.lower() == ".npz"


def _read_model(path: Path) -> Model:
    manifest: dict[str, Any] = {}
    if _is_archive(path):
        manifest, weights = read_archive(path, _FORM, plain_too=True)
    else:
        array = read_array(path)
        weights = {name: array[name] for name in array.dtype.names or ()} or {LONE_ARRAY: array}
    try:
        kind = ModelKind(manifest.get("kind", ModelKind.WEIGHTS))
        return Model(to_arrays(weights, "a model"), kind, dict(manifest.get("metadata", {})))
    except (TypeError, ValueError) as error:
        raise fc.FormatError(f"{path} does not hold a model: {error}") from None


def _plain_number(value: Any) -> Any:
    """A score is usually one of NumPy's scalars."""
    if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        return value.item()
    raise TypeError(f"it holds a {type(value).__name__}")


def save_model(
    path: PathLike,
    weights: Mapping[str, Any],
    *,
    kind: ModelKind = ModelKind.WEIGHTS,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes atomically. Only .npz has room for a kind and for metadata, which must be JSON."""
    path, arrays = Path(path), to_arrays(weights, "`weights`")
    if kind not in list(ModelKind):
        raise fc.InvalidValueError(f"`kind` is {' or '.join(ModelKind)}, not {kind!r}.")
    try:
        text = json.dumps(dict(metadata or {}), allow_nan=False, default=_plain_number)
    except (TypeError, ValueError) as error:
        raise fc.InvalidValueError(f"`metadata` must be plain JSON values: {error}.") from None
    if _is_archive(path):
        write_archive(path, _FORM, {"kind": kind, "metadata": json.loads(text)}, arrays)
        return
    if metadata or kind != ModelKind.WEIGHTS:
        raise fc.InvalidValueError("A .npy file has no room for a kind or metadata. Use .npz.")
    if list(arrays) == [LONE_ARRAY]:
        record = arrays[LONE_ARRAY]
    else:
        record = np.zeros((), [(name, own.dtype, own.shape) for name, own in arrays.items()])
        if len(repr(record.dtype.descr).encode()) > MAX_HEADER_BYTES // 2:
            raise fc.InvalidValueError("A .npy file has no room for so many names. Use .npz.")
        for name, own in arrays.items():
            record[name] = own
    with replacing(path) as file:
        np.save(file, record, allow_pickle=False)
