"""Every error that fedcomp raises on purpose. Messages show types, never keys or client values."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from fedcomp.core.location import Location, user_location


class FedcompError(Exception):
    """Base of fedcomp's errors, each of which is also the built-in error one would expect."""

    def __init__(self, message: str, at: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.at = at

    def __str__(self) -> str:
        return f"{self.at}\n{self.message}" if self.at else self.message


class TypeMismatchError(FedcompError, TypeError):
    """A value or function does not have the type that its place needs."""


class PlacementError(TypeMismatchError):
    """A value is at the wrong party."""


class TracingError(FedcompError, TypeError):
    """Python code did something with a traced value that a computation cannot record."""


class UnknownFieldError(FedcompError, AttributeError, KeyError):
    """A struct has no field of that name."""


class InvalidValueError(FedcompError, ValueError):
    """An argument has the right type and an unusable value."""


class BoundsError(InvalidValueError):
    """A value is NaN, infinite or outside its bounds."""


class CohortError(InvalidValueError):
    """There are too few clients, or their number is unknown or inconsistent."""


class ResultOverflowError(FedcompError, OverflowError):
    """A sum does not fit its dtype."""


class CompileError(FedcompError, ValueError):
    """The program cannot be compiled under the policy."""


class PrivacyError(CompileError):
    """The program would show a value to a party that may not read it."""


class CryptoError(FedcompError, ValueError):
    """A key, signature or ciphertext is damaged, or is not the one expected."""


class FormatError(FedcompError, ValueError):
    """Stored or received bytes are not a valid document of a version that we read."""


class ExecutionError(FedcompError, RuntimeError):
    """A party or a worker process failed."""


class DropoutError(ExecutionError):
    """A party left a call. The call goes on without a client that leaves in its first round."""


class DeadlineError(DropoutError, TimeoutError):
    """A party did not answer in time."""


class NamesNotSharedError(ExecutionError):
    """No site gave the names in its table, so the analyst needs a schema."""


class MissingFileError(FedcompError, FileNotFoundError):
    """A file that was named is not there."""


class MissingExtraError(FedcompError, ImportError):
    """An optional dependency is not installed."""


class CostWarning(UserWarning):
    """The program will run, at a cost that a small change would cut."""


class TracingWarning(UserWarning):
    """Tracing made a constant of something that the code expects to change."""


class DropoutWarning(UserWarning):
    """A call went on without some of its clients, whom `clients` names."""

    def __init__(self, message: str, clients: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.clients = clients


@contextlib.contextmanager
def located(at: Location | None = None) -> Iterator[None]:
    """Points errors that name no line at `at`, or else at the user's current line."""
    try:
        yield
    except FedcompError as error:
        error.at = error.at or at or user_location()
        raise
