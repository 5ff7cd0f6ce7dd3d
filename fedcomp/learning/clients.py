"""The clients of a run, whether the caller has their data or only its name."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.learning.data_types import infer_data_type
from fedcomp.learning.handles import handle_for, is_handle
from fedcomp.learning.scores import reword_count_error


@attrs.frozen(eq=False)
class Outcome:
    result: Any
    dropouts: dict[str, str]
    upload_bytes: int


@functools.cache
def greeting() -> Any:
    """Reaches each client and reads nothing. The transcript shows who they are."""

    def greet(data: Any, nothing: Any) -> Any:
        return fc.federated_zip((fc.federated_broadcast(nothing), data))[0]

    return fc.federated_computation(
        greet, fc.FederatedType((), fc.CLIENTS), fc.FederatedType(np.bool_, fc.SERVER)
    )


class Clients:
    """`names` of None, in any method, stands for all of them."""

    def __init__(self, data: Any, data_type: Any, function: Any) -> None:
        """`function` is the one that will be given the data."""
        self.data: fc.SiteData | dict[str, Any]
        if isinstance(data, fc.SiteData):
            if data_type is None:
                raise fc.TypeMismatchError(
                    "The type of SiteData cannot be seen from here, so declare it, as in "
                    'data_type={"x": (np.float32, [None, 8]), "y": (np.int32, [None])}.'
                )
            self.data = data
        elif isinstance(data, Mapping):
            self.data = {str(name): own for name, own in data.items()}
            if len(self.data) < len(data):
                raise fc.InvalidValueError("Two clients' names in client_data read the same.")
        elif isinstance(data, (Sequence, np.ndarray)) and not isinstance(data, (str, bytes)):
            self.data = {f"client{index}": own for index, own in enumerate(data)}
        else:
            raise fc.TypeMismatchError(
                "client_data is a list with each client's data, a dict of those by name, or "
                f"SiteData, not a {type(data).__name__}."
            )
        if not self.data:
            raise fc.CohortError("client_data holds no clients.")
        if isinstance(self.data, dict) and getattr(function, "takes_datasets", False):
            self._datasets = list(self.data.values())  # Their handles do not keep them alive.
            self.data = {name: handle_for(data) for name, data in self.data.items()}
            if any(map(is_handle, self.data.values())):
                data_type = None
        if data_type is None and isinstance(self.data, dict):
            data_type = infer_data_type(list(self.data.values()))
        self.type = fc.to_type(data_type)

    @classmethod
    def of(cls, data: Any, data_type: Any, function: Any) -> Clients:
        return data if isinstance(data, Clients) else cls(data, data_type, function)

    @functools.cached_property
    def _greeted(self) -> tuple[list[str], bool]:
        """Every site that a value at CLIENTS has an entry for, and whether they are deployed."""
        assert isinstance(self.data, fc.SiteData)
        names, is_deployed = _greet(self.data)
        if self.data.sites and not is_deployed:
            names, _ = _greet(fc.SiteData(self.data.name))
        return names, is_deployed

    @property
    def names(self) -> list[str]:
        if isinstance(self.data, dict):
            return list(self.data)
        return list(self.data.sites or self._greeted[0])

    @property
    def identity(self) -> Any:
        """What tells this data from other data. A Dataset's handle is new in every run."""
        if isinstance(self.data, dict):
            return {name: None if is_handle(own) else own for name, own in self.data.items()}
        return [self.data.name, self.data.view, self.data.sites]

    @property
    def is_deployed(self) -> bool:
        return isinstance(self.data, fc.SiteData) and self._greeted[1]

    def sample(self, count: int | None, seed: int, round: int) -> list[str] | None:
        """Depends on the seed and the round alone, so a resumed run draws the same clients."""
        if count is None:
            return None
        names = self.names
        if count > len(names):
            raise fc.CohortError(f"clients_per_round is {count}, of only {len(names)} clients.")
        chosen = np.random.default_rng([seed, round]).permutation(len(names))[:count]
        return [names[index] for index in sorted(chosen)]

    def data_of(self, names: list[str] | None) -> Any:
        if isinstance(self.data, dict):
            return [self.data[name] for name in names or self.data]
        return self.data if names is None else attrs.evolve(self.data, sites=names)

    def entries(self, names: list[str] | None) -> list[str]:
        """In a simulated call to `names`, whom each entry of a list at CLIENTS belongs to."""
        return (names or self.names) if isinstance(self.data, dict) else self._greeted[0]

    def source_of(self, error: Exception) -> str | None:
        """The client at which an error from `call` was raised, if it was at one."""
        notes = [note for note in getattr(error, "__notes__", ()) if note.startswith("(at ")]
        return next((name for note in notes for name in self.names if note == f"(at {name})"), None)

    def call(
        self, computation: Any, names: list[str] | None, *args: Any, reads_data: bool = True
    ) -> Outcome:
        """Calls with the clients' data first. Dropouts and errors get the clients' own names.

        A computation that reads no data takes an empty struct there, which only sets the cohort.
        """
        data = self.data_of(names)
        if not reads_data and isinstance(data, list):
            data = [()] * len(data)
        # A context numbers the clients of a list by their places in that call.
        listed = self.entries(names) if isinstance(self.data, dict) else []
        own = {f"client{i}": name for i, name in enumerate(listed) if name != f"client{i}"}
        try:
            with fc.record() as transcript, fc.collect_dropouts() as lost:
                result = computation(data, *args)
        except Exception as error:
            _rename_in(error, own)
            reword_count_error(error)
            raise
        dropouts = {own.get(name, name): reason for name, reason in lost.items()}
        sent = (message.nbytes for message in transcript if message.is_upload)
        return Outcome(result, dropouts, sum(sent))


def _rename_in(error: Exception, own: Mapping[str, str]) -> None:
    renamed = {f"(at {place})": f"(at {name})" for place, name in own.items()}
    if hasattr(error, "__notes__"):
        error.__notes__ = [renamed.get(note, note) for note in error.__notes__]
    if own and isinstance(error, (fc.CohortError, fc.DropoutError)):
        pairs = ", ".join(f"{place} is {name}" for place, name in own.items())
        error.add_note(f"In this call, {pairs}.")


def _greet(data: fc.SiteData) -> tuple[list[str], bool]:
    with fc.record() as transcript, fc.collect_dropouts() as lost:
        result = greeting()(data, False)
    names = [message.receiver for message in transcript if message.is_download]
    if isinstance(result, fc.SiteData):
        return sorted({*names, *lost}), True
    return list(dict.fromkeys(names)), False


def warn_of_dropouts(what: str, dropouts: Mapping[str, str]) -> None:
    if dropouts:
        message = f"{what} went on without {', '.join(dropouts)}."
        warnings.warn(fc.DropoutWarning(message, tuple(dropouts)), stacklevel=3)
