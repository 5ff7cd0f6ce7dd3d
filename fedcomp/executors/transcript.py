"""Who sent what to whom."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import overload

import attrs
import numpy as np

from fedcomp.core.formatting import counted, format_bytes, format_table
from fedcomp.core.types import TensorType
from fedcomp.plans.payloads import Bundle, Opaque, Payload, PerParty, size_of
from fedcomp.plans.roles import SERVER_NAME

_LISTED_CONTENTS = 4


@attrs.frozen
class Message:
    """`nbytes` counts its values; it is `encrypted` if it carries none of them in the clear."""

    sender: str
    receiver: str
    nbytes: int
    encrypted: bool
    round: int
    contents: tuple[str, ...]
    _with_keyholder: bool = attrs.field(default=False, repr=False)

    @property
    def is_upload(self) -> bool:
        return self.receiver == SERVER_NAME and not self._with_keyholder

    @property
    def is_download(self) -> bool:
        return self.sender == SERVER_NAME and not self._with_keyholder


class Transcript(Sequence[Message]):
    """The messages of some calls, in order, without their payloads."""

    def __init__(self) -> None:
        self._messages: list[Message] = []

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Message]: ...
    def __getitem__(self, index: int | slice) -> Message | Sequence[Message]:
        return self._messages[index]

    def __len__(self) -> int:
        return len(self._messages)

    def __str__(self) -> str:
        if not self._messages:
            return "No messages."
        rows = [("round", "from", "to", "size", "in the clear", "contents")]
        for _, exchange in itertools.groupby(self._messages, _exchange_of):
            alike: dict[object, list[Message]] = {}
            for message in exchange:
                key = (message.sender == SERVER_NAME, message.encrypted, message.contents)
                alike.setdefault(key, []).append(message)
            rows += map(_row, alike.values())
        return format_table(rows, right={0, 3})

    __repr__ = __str__


def _exchange_of(message: Message) -> tuple[int, bool]:
    return message.round, message._with_keyholder


def _row(messages: list[Message]) -> tuple[str, str, str, str, str, str]:
    first = messages[0]

    def who(names: set[str]) -> str:
        noun = "key holder" if first._with_keyholder else "client"
        return counted(len(names), noun) if len(names) > 1 else names.pop()

    contents = [*first.contents[:_LISTED_CONTENTS]]
    if len(first.contents) > _LISTED_CONTENTS:
        contents.append("...")
    return (
        str(first.round),
        who({message.sender for message in messages}),
        who({message.receiver for message in messages}),
        format_bytes(sum(message.nbytes for message in messages)),
        "no" if first.encrypted else "yes",
        ", ".join(contents),
    )


_open: contextvars.ContextVar[tuple[Transcript, ...]] = contextvars.ContextVar("record", default=())


@contextlib.contextmanager
def record() -> Iterator[Transcript]:
    """Collects the messages that carry values, from the calls made inside the block."""
    transcript = Transcript()
    _open.set((*_open.get(), transcript))
    try:
        yield transcript
    finally:
        _open.set(tuple(other for other in _open.get() if other is not transcript))


def is_recording() -> bool:
    return bool(_open.get())


def note_message(
    sender: str,
    receiver: str,
    round: int,
    values: Mapping[str, Payload],
    *,
    with_keyholder: bool = False,
) -> None:
    if not is_recording():
        return
    found = [item for payload in values.values() for item in _items(payload)]
    if found:
        encrypted = not any(is_clear for _, _, is_clear in found)
        contents = tuple(dict.fromkeys(kind for kind, _, _ in found))
        nbytes = sum(size for _, size, _ in found)
        message = Message(sender, receiver, nbytes, encrypted, round, contents, with_keyholder)
        add_to_transcripts([message])


def add_to_transcripts(messages: Sequence[Message]) -> None:
    for transcript in _open.get():
        transcript._messages.extend(messages)


def _items(payload: Payload) -> Iterator[tuple[str, int, bool]]:
    """Yields what each part of a payload is, its size, and whether it is in the clear."""
    if isinstance(payload, Opaque):
        if size := size_of(payload):
            yield payload.kind, size, False
    elif isinstance(payload, PerParty):
        for part in payload.by_name.values():
            yield from _items(part)
    elif isinstance(payload, Bundle):
        for leaf in payload.leaves:
            yield from _items(leaf)
    elif isinstance(payload, np.ndarray):
        yield str(TensorType(payload.dtype, payload.shape)), size_of(payload), True
    elif isinstance(payload, list):
        yield "sequence", size_of(payload), True
