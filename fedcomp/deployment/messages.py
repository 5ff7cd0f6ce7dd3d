"""What the server asks of a site or a key holder, and what it gets back."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator, Mapping
from typing import ClassVar

import attrs

from fedcomp.core.errors import ExecutionError, PrivacyError
from fedcomp.deployment.trust.receipts import Receipt
from fedcomp.plans.payloads import Payload, SiteData


@attrs.frozen(eq=False, repr=False)
class RunStep:
    """One step of a run, in the order below. Each round of each of its calls is marked SUM."""

    OFFER: ClassVar = "offer"
    HELLO: ClassVar = "hello"
    DEAL: ClassVar = "deal"
    START: ClassVar = "start"
    SUM: ClassVar = "sum"
    PUBLISH: ClassVar = "publish"
    FETCH: ClassVar = "fetch"  # One of the files that the results list. The task's round is which.

    run: str
    step: str
    parts: tuple[bytes, ...] = ()


@attrs.frozen(eq=False, repr=False)
class RunReply:
    """After START and each sum, a site gives its next share's `length`, or else its `signature`."""

    parts: tuple[bytes, ...] = ()
    length: int = 0
    finished: tuple[str, ...] = ()
    signature: bytes = b""


@attrs.frozen(eq=False, repr=False)
class Task:
    """One round of a call, whose first brings the encoded `plan`; or else a table to `describe`."""

    call: str = ""
    round: int = 0
    plan: bytes | None = None
    values: Mapping[str, Payload] = attrs.field(factory=dict)
    receipts: tuple[Receipt, ...] = ()
    describe: SiteData | None = None
    invited: int = 0
    reuse_keys: bool = False
    salt: bytes = b""
    run: RunStep | None = None


class Refusal(enum.IntEnum):
    """A site gives only the first for any cause that could depend on its data, or on a total."""

    DECLINED = 1
    COHORT_TOO_SMALL = 2
    OPENINGS_SPENT = 3
    OTHER_COHORT = 4
    TOO_LARGE = 5
    NOT_APPROVED = 6
    EXPIRED = 7
    DATA_CHANGED = 8
    APPROVE_AGAIN = 9
    AGAINST_POLICY = 10
    CANNOT_WRITE = 11
    RUN_UNKNOWN = 12
    NO_SUCH_DATA = 13


class RefusedError(ExecutionError):
    """A refusal whose kind the server may know."""

    def __init__(self, message: str, refusal: Refusal) -> None:
        super().__init__(message)
        self.refusal = refusal


@contextlib.contextmanager
def refusing_as(refusal: Refusal) -> Iterator[None]:
    try:
        yield
    except PrivacyError as error:
        raise RefusedError(error.message, refusal) from None


@attrs.frozen(eq=False, repr=False)
class Answer:
    values: Mapping[str, Payload] = attrs.field(factory=dict)
    receipt: Receipt | None = None
    description: str | None = None
    refusal: Refusal | None = None
    # For each Python function of the plan, the digest of its source at this site.
    versions: Mapping[str, str] = attrs.field(factory=dict)
    run: RunReply = RunReply()
