"""A message as a small header and its blobs, which stream in chunks and so have no size limit."""

from __future__ import annotations

import copy
import functools
import hashlib
import threading
import weakref
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from fedcomp.core import memory
from fedcomp.core.errors import FormatError
from fedcomp.core.values import Leaf
from fedcomp.deployment.messages import Answer, Refusal, RunReply, RunStep, Task
from fedcomp.deployment.trust.receipts import Receipt
from fedcomp.plans.payloads import Bundle, Opaque, Payload, PerParty, SiteData
from fedcomp.wire import decode_leaf, encode_leaf
from fedcomp.wire.schema import transport_pb2 as pb

CHUNK_BYTES = 2**18
_TAKEN_AHEAD = 2**24  # Taking pages one at a time costs more than the network does.
# The payloads that may cross in each direction.
TO_SITE = ("leaf", "opaque", "bundle", "site_data")
FROM_SITE = TO_KEYHOLDER = ("leaf", "opaque")
FROM_KEYHOLDER = ("leaf", "opaque", "per_client")


@attrs.define(eq=False, repr=False, slots=False)
class _Encoded:
    leaf: Leaf  # Held, so that no other object can take its id.
    data: bytes

    @functools.cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.data).digest()


class LeafEncoder:
    """Encodes a leaf once for all who are being sent it, so a broadcast takes no copy for each.

    Calls share nothing: between two, the caller may have changed its array in place.
    """

    def __init__(self) -> None:
        self._in_use = weakref.WeakValueDictionary[tuple[str, int], _Encoded]()
        self._lock = threading.Lock()

    def encode(self, call: str, leaf: Leaf) -> _Encoded:
        with self._lock:
            found = self._in_use.get((call, id(leaf)))
            if found is None:
                found = self._in_use[call, id(leaf)] = _Encoded(leaf, encode_leaf(leaf))
            return found


@attrs.define(eq=False, repr=False)
class Packed:
    header: pb.Frame = attrs.field(factory=pb.Frame)
    blobs: list[bytes] = attrs.field(factory=list)
    _encoder: LeafEncoder = attrs.field(factory=LeafEncoder)
    _call: str = ""
    _held: dict[int, _Encoded] = attrs.field(factory=dict)

    @property
    def sizes(self) -> list[int]:
        return [len(blob) for blob in self.blobs]

    def chunks(self) -> Iterator[pb.Frame]:
        pending, room = list[memoryview](), CHUNK_BYTES
        for blob in self.blobs:
            rest = memoryview(blob)
            while rest:
                pending.append(rest[:room])
                rest, room = rest[room:], room - len(pending[-1])
                if not room:
                    yield pb.Frame(chunk=b"".join(pending))
                    pending, room = [], CHUNK_BYTES
        if pending:
            yield pb.Frame(chunk=b"".join(pending))

    def frames(self) -> list[pb.Frame]:
        return [self.header, *self.chunks()]

    def add(self, blob: bytes) -> int:
        self.blobs.append(blob)
        return len(self.blobs) - 1

    def add_values(self, values: Mapping[str, Payload]) -> dict[str, pb.Payload]:
        return {name: self._payload(value) for name, value in values.items()}

    def _payload(self, value: Payload) -> pb.Payload:
        match value:
            case Opaque():
                return pb.Payload(opaque=self._opaque(value))
            case Bundle():
                return pb.Payload(bundle=pb.Payload.Bundle(leaves=map(self._leaf, value.leaves)))
            case SiteData():
                return pb.Payload(site_data=pb.SiteData(name=value.name, view=value.view))
            case PerParty():
                each = {name: self._opaque(own) for name, own in value.by_name.items()}
                return pb.Payload(per_client=pb.Payload.PerClient(by_name=each))
        return pb.Payload(leaf=self._leaf(value))

    def _opaque(self, value: Opaque) -> pb.Payload.Opaque:
        return pb.Payload.Opaque(kind=value.kind, parts=[self.add(part) for part in value.parts])

    def _leaf(self, leaf: Leaf) -> int:
        encoded = self._held[len(self.blobs)] = self._encoder.encode(self._call, leaf)
        return self.add(encoded.data)

    def digests(self) -> dict[int, bytes]:
        return {at: each.digest for at, each in self._held.items() if is_large([len(each.data)])}

    def without(self, held: Collection[bytes]) -> Packed:
        """The same task, for a party that has the blobs with these digests."""
        lean = attrs.evolve(self, header=copy.deepcopy(self.header), blobs=[*self.blobs])
        for index, digest in self.header.task.digests.items():
            if digest in held:
                lean.blobs[index], lean.header.task.blob_sizes[index] = b"", 0
        return lean


class HeldBlobs:
    """The large values of the last task that had any. So frozen weights cross only once."""

    def __init__(self) -> None:
        self.by_digest: dict[bytes, bytes] = {}

    def left_out_of(self, task: pb.Task, claimed: Mapping[bytes, bytes]) -> dict[int, bytes]:
        """Forgets the others, to make room for those that come in their place."""
        if task.digests:
            self.by_digest = {}
        return {at: claimed[digest] for at, digest in task.digests.items() if digest in claimed}

    def complete(self, task: pb.Task, blobs: list[bytes], left_out: Mapping[int, bytes]) -> None:
        if max(task.digests, default=-1) >= len(blobs):
            raise FormatError("A message refers to a part that it does not have.")
        for index, digest in task.digests.items():
            self.by_digest[digest] = blobs[index] = left_out.get(index, blobs[index])


class Arrived:
    """Stands for the stream of a small message whose frames all came together."""

    def __init__(self, frames: Iterable[pb.Frame]) -> None:
        self._frames = iter(frames)

    async def read(self) -> pb.Frame | None:
        return next(self._frames, None)

    async def write(self, frame: pb.Frame) -> None:
        raise FormatError("A large message came without a stream for it.")


def has_leaves(values: Iterable[Payload | pb.Payload]) -> bool:
    """Only leaves are encoded. Packing the rest takes less time than a change of threads."""
    return any(
        value.WhichOneof("payload") in ("leaf", "bundle")
        if isinstance(value, pb.Payload)
        else not isinstance(value, (Opaque, PerParty, SiteData))
        for value in values
    )


def is_large(sizes: Sequence[int]) -> bool:
    """A large task waits for its claim, and a large answer until the server has room for it."""
    return sum(sizes) > CHUNK_BYTES


def _packed_receipt(receipt: Receipt) -> pb.Receipt:
    return pb.Receipt(**attrs.asdict(receipt, recurse=False))


def pack_task(task: Task, encoder: LeafEncoder | None = None) -> Packed:
    packed, data = Packed(encoder=encoder or LeafEncoder(), call=task.call), task.describe
    header = pb.Task(
        call=task.call,
        round=task.round,
        invited=task.invited,
        reuse_keys=task.reuse_keys,
        salt=task.salt,
        plan=None if task.plan is None else packed.add(task.plan),
        values=packed.add_values(task.values),
        receipts=map(_packed_receipt, task.receipts),
        describe=None if data is None else pb.SiteData(name=data.name, view=data.view),
    )
    if step := task.run:
        parts = map(packed.add, step.parts)
        header.run.CopyFrom(pb.RunStep(run=step.run, step=step.step, parts=parts))
    header.blob_sizes.extend(packed.sizes)
    header.digests.update(packed.digests())
    packed.header = pb.Frame(task=header)
    return packed


def pack_answer(answer: Answer) -> Packed:
    packed, text, reply = Packed(), answer.description, answer.run
    header = pb.Answer(
        refusal=pb.Answer.Refusal.ValueType(answer.refusal or 0),
        values=packed.add_values(answer.values),
        receipt=None if answer.receipt is None else _packed_receipt(answer.receipt),
        description=None if text is None else packed.add(text.encode()),
        versions=answer.versions,
        run=pb.RunReply(
            **{**attrs.asdict(reply, recurse=False), "parts": map(packed.add, reply.parts)}
        ),
    )
    header.blob_sizes.extend(packed.sizes)
    packed.header = pb.Frame(answer=header)
    return packed


class _Blobs:
    """Gives each blob once, so that a small message cannot unpack to a huge one."""

    def __init__(self, blobs: list[bytes]) -> None:
        self._left = dict(enumerate(blobs))
        blobs.clear()

    def take(self, index: int) -> bytes:
        if index not in self._left:
            raise FormatError("A message refers to a part that it does not have.")
        return self._left.pop(index)

    def values(self, found: Mapping[str, pb.Payload], kinds: Collection[str]) -> dict[str, Payload]:
        return {name: self._payload(payload, kinds) for name, payload in found.items()}

    def _payload(self, found: pb.Payload, kinds: Collection[str]) -> Payload:
        kind = found.WhichOneof("payload")
        if kind not in kinds:
            raise FormatError(
                f"A message holds a kind of value that its sender never sends: {kind}."
            )
        if kind == "leaf":
            return decode_leaf(self.take(found.leaf))
        if kind == "opaque":
            return self._opaque(found.opaque)
        if kind == "bundle":
            return Bundle([decode_leaf(self.take(index)) for index in found.bundle.leaves])
        if kind == "site_data":
            return _site_data(found.site_data)
        return PerParty({name: self._opaque(o) for name, o in found.per_client.by_name.items()})

    def _opaque(self, found: pb.Payload.Opaque) -> Opaque:
        return Opaque(found.kind, tuple(map(self.take, found.parts)))


def _site_data(found: pb.SiteData) -> SiteData:
    return SiteData(found.name, view=found.view)


def _receipt(found: pb.Receipt) -> Receipt:
    demands = (found.min_clients, found.upload, found.signature, tuple(found.cohort))
    return Receipt(found.site, found.round, *demands)


def unpack_task(header: pb.Task, blobs: list[bytes], kinds: Collection[str]) -> Task:
    """Empties `blobs`, so that each is freed once it is decoded."""
    parts, step = _Blobs(blobs), header.run
    return Task(
        header.call,
        header.round,
        parts.take(header.plan) if header.HasField("plan") else None,
        parts.values(header.values, kinds),
        tuple(map(_receipt, header.receipts)),
        _site_data(header.describe) if header.HasField("describe") else None,
        header.invited,
        header.reuse_keys,
        header.salt,
        RunStep(step.run, step.step, tuple(map(parts.take, step.parts)))
        if header.HasField("run")
        else None,
    )


def unpack_answer(header: pb.Answer, blobs: list[bytes], kinds: Collection[str]) -> Answer:
    parts, reply = _Blobs(blobs), header.run
    if header.refusal:
        is_known = header.refusal in map(int, Refusal)
        return Answer(refusal=Refusal(header.refusal) if is_known else Refusal.DECLINED)
    text = parts.take(header.description) if header.HasField("description") else None
    return Answer(
        parts.values(header.values, kinds),
        _receipt(header.receipt) if header.HasField("receipt") else None,
        None if text is None else text.decode(errors="replace"),
        versions=dict(header.versions),
        run=RunReply(
            tuple(map(parts.take, reply.parts)), reply.length, (*reply.finished,), reply.signature
        ),
    )


def expect(frame: Any, kind: str) -> pb.Frame:
    """`frame` is what a stream's `read` gave, which may be its end."""
    if not isinstance(frame, pb.Frame):
        raise EOFError
    if frame.WhichOneof("frame") != kind:
        raise FormatError(f"Another frame came in place of a message's {kind}.")
    return frame


async def read_blobs(read: Callable[[], Awaitable[Any]], sizes: Sequence[int]) -> list[bytes]:
    """Past `_TAKEN_AHEAD`, memory is taken as bytes arrive, not as the header promises them."""
    blobs, rest = [], memoryview(b"")
    for size in sizes:
        blob = memory.zeroed_stream(min(size, _TAKEN_AHEAD))
        while (wanted := size - blob.tell()) > 0:
            rest = rest or memoryview(expect(await read(), "chunk").chunk)
            blob.write(rest[:wanted])
            rest = rest[wanted:]
        blobs.append(blob.getvalue())
    if rest:
        raise FormatError("A message is longer than its header says.")
    return blobs
