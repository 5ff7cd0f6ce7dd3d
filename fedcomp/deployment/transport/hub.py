"""The side that listens: knows who is connected, and carries each task to one of them."""

from __future__ import annotations

import asyncio
import contextlib
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import grpc

from fedcomp.core.errors import DeadlineError, DropoutError, ExecutionError, FormatError
from fedcomp.core.formatting import format_bytes
from fedcomp.core.memory import unmap_large_blocks_when_freed
from fedcomp.deployment.transport import framing, tls
from fedcomp.deployment.transport.liveness import Liveness, pulses
from fedcomp.deployment.trust.certificates import SERVER, Certificate
from fedcomp.deployment.trust.kit import Kit
from fedcomp.deployment.trust.policy import ServerPolicy, parse_size
from fedcomp.wire.schema import transport_pb2 as pb
from fedcomp.wire.schema import transport_pb2_grpc as service

Admit: TypeAlias = Callable[[], Awaitable[object]] | None

_GOODBYE_SECONDS, _REJOIN_SECONDS, _POLL_SECONDS = 1.0, 3.0, 0.02
_OFFERS, _REPEATED_OFFERS = 3, 10
# An upload holds one of the few places for uploads, so one that stalls must not keep it for long.
_STALL_KEEPALIVES = 3
_SILENT_KEEPALIVES = 2
# How long a party has to show that it is still there, and how long a copy of its kit is
# remembered. A copy that still runs tries again sooner.
_PROBE_SECONDS, _COPY_SECONDS = 5.0, 6.0


@attrs.define(eq=False)
class _Session:
    """One party's connection. An order that is text ends it, for that reason."""

    instance: bytes
    orders: asyncio.Queue[pb.Order | str] = attrs.field(factory=asyncio.Queue)
    jobs: set[_Job] = attrs.field(factory=set)
    liveness: Liveness = attrs.field(factory=Liveness)


@attrs.define(eq=False)
class _Job:
    name: str
    limit: float = math.inf
    comes_with_order: bool = False
    held: frozenset[bytes] = frozenset()
    stream: asyncio.Future[Any] = attrs.field(factory=asyncio.Future)
    ended: asyncio.Future[None] = attrs.field(factory=asyncio.Future)

    def end(self) -> None:
        if not self.ended.done():
            self.ended.set_result(None)


class Hub:
    """All of it runs on one event loop. `keep` lists a party's calls and results still in use."""

    def __init__(
        self,
        kit: Kit,
        policy: ServerPolicy,
        keep: Callable[[str], list[str]],
        say: Callable[[str], None],
    ) -> None:
        self.address = policy.listen or kit.roster.address
        self.refused: dict[str, str] = {}
        self.joins: dict[str, int] = {}
        self._kit, self._policy, self._keep = kit, policy, keep
        self._sessions: dict[str, _Session] = {}
        self._say = say
        self._copies: dict[str, dict[bytes, float]] = {}  # When each was last seen, by party.
        self._joining = {party.name: asyncio.Lock() for party in kit.roster.parties}
        self._tickets: dict[bytes, _Job] = {}
        self._by_pem = {_squeezed(p.pem.encode()): p for p in kit.roster.parties}
        self._server: grpc.aio.Server | None = None

    async def start(self) -> None:
        unmap_large_blocks_when_freed()
        server = grpc.aio.server(options=tls.server_options())
        service.add_FederationServicer_to_server(self, server)  # type: ignore[arg-type, unused-ignore]
        try:
            server.add_secure_port(self.address, tls.server_credentials(self._kit))
        except RuntimeError:
            raise ExecutionError(
                f"The server cannot listen at {self.address}. Another may be running there. If "
                "that is not an address of this machine, set `listen` in the kit's policy.toml."
            ) from None
        await server.start()
        self._server = server

    async def stop(self) -> None:
        for session in self._sessions.values():
            session.orders.put_nowait(pb.Order(goodbye=True))
            _end_jobs(session)
        if self._server:
            await self._server.stop(_GOODBYE_SECONDS)

    def is_connected(self, name: str) -> bool:
        is_settled = name in self._sessions and not self._joining[name].locked()
        return is_settled and not self._kit.roster.by_name[name].objection()

    def release(self, party: str, name: str) -> None:
        """A party that is away learns it from the list in its next welcome."""
        if session := self._sessions.get(party):
            session.orders.put_nowait(pb.Order(release=name))

    async def exchange(
        self, name: str, task: list[framing.Packed], admit: Admit, limit: float
    ) -> tuple[pb.Answer, list[bytes]]:
        """Returns the whole answer or raises DropoutError; no part of a late one goes anywhere.

        The task is taken out of its list, so that it is freed once sent. `admit` is awaited
        before a large answer is taken in, and that wait is not held against the party. An answer
        of over `limit` bytes is refused at its header.
        """
        patience = min(_REJOIN_SECONDS, self._policy.keepalive, self._policy.wait)
        for _ in range(_OFFERS):
            if not (session := await self._session_of(name, patience)):
                break
            if answer := await self._offer(session, _Job(name, limit), task, admit):
                return answer
            if not task:  # The party has claimed it. One that has only begun refuses a repeat.
                break
        raise self._lost(name)

    async def exchange_until_answered(
        self, name: str, task: framing.Packed, admit: Admit, limit: float
    ) -> tuple[pb.Answer, list[bytes]]:
        """For a task that the party can safely be given again, if its connection broke."""
        patience, is_admitted = min(self._policy.keepalive, self._policy.wait), False

        async def admit_once() -> None:
            nonlocal is_admitted
            if admit and not is_admitted:
                await admit()
                is_admitted = True

        for _ in range(_REPEATED_OFFERS):
            if not (session := await self._session_of(name, patience)):
                gone = f"It was not back within {patience:g} seconds, and may have been killed."
                raise self._lost(name, gone)
            if answer := await self._offer(session, _Job(name, limit), [task], admit_once):
                return answer
        raise self._lost(name, f"That happened {_REPEATED_OFFERS} times in one step.")

    def _lost(self, name: str, detail: str = "") -> DropoutError:
        if name in self.refused:
            return DropoutError(f"{name} was turned away. {self.refused[name]}")
        return DropoutError(f"{name} lost its connection. {detail}".strip())

    async def _session_of(self, name: str, patience: float) -> _Session | None:
        """A party whose connection broke between two tasks is usually back within a second."""
        deadline = time.monotonic() + patience
        while not self.is_connected(name):
            if time.monotonic() >= deadline:
                return None
            await asyncio.sleep(_POLL_SECONDS)
        return self._sessions[name]

    async def _offer(
        self,
        session: _Session,
        job: _Job,
        task: list[framing.Packed],
        admit: Admit,
    ) -> tuple[pb.Answer, list[bytes]] | None:
        """Returns None if the connection breaks."""
        job.comes_with_order = not framing.is_large(task[0].sizes)
        frames = task[0].frames() if job.comes_with_order else []
        with self._ticket_for(session, job, frames):
            talk = asyncio.create_task(self._talk(job, task, admit))
            try:
                either: list[asyncio.Future[Any]] = [talk, job.ended]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                with contextlib.suppress(EOFError, grpc.aio.BaseError, asyncio.InvalidStateError):
                    return talk.result()
                return None
            except FormatError as error:
                raise DropoutError(f"{job.name} broke the protocol. {error.message}") from None
            finally:
                job.end()
                if talk.cancel():
                    await asyncio.gather(talk, return_exceptions=True)
                elif not talk.cancelled():
                    talk.exception()  # So that asyncio does not log it as lost.

    @contextlib.contextmanager
    def _ticket_for(
        self, session: _Session, job: _Job, frames: Sequence[pb.Frame] = ()
    ) -> Iterator[None]:
        ticket = secrets.token_bytes(16)
        self._tickets[ticket] = job
        session.jobs.add(job)
        session.orders.put_nowait(pb.Order(task=ticket, frames=frames))
        try:
            yield
        finally:
            self._tickets.pop(ticket, None)
            session.jobs.discard(job)
            job.end()

    async def _talk(
        self, job: _Job, task: list[framing.Packed], admit: Admit
    ) -> tuple[pb.Answer, list[bytes]]:
        seconds, loop = self._policy.timeout, asyncio.get_running_loop()
        try:
            async with asyncio.timeout(seconds) as deadline:
                stream = await job.stream
                if job.comes_with_order:
                    task.pop()
                else:
                    await _send(stream, task.pop().without(job.held))
                header = framing.expect(await stream.read(), "answer").answer
                self._check_size(job, sum(header.blob_sizes))
                if framing.is_large(header.blob_sizes):
                    left = (deadline.when() or 0) - loop.time()
                    deadline.reschedule(None)
                    if admit:
                        await admit()
                    deadline.reschedule(loop.time() + left)
                    await stream.write(pb.Frame(proceed=True))

                async def read() -> Any:
                    async with asyncio.timeout(_STALL_KEEPALIVES * self._policy.keepalive):
                        frame = await stream.read()
                    self._heard_from(job.name)
                    return frame

                blobs = await framing.read_blobs(read, header.blob_sizes)
                if isinstance(await read(), pb.Frame):
                    raise FormatError("It sent more than one answer.")
                return header, blobs
        except TimeoutError:
            if deadline.expired():
                raise DeadlineError(
                    f"{job.name} did not answer within {seconds:g} seconds."
                ) from None
            raise DeadlineError(f"The upload of {job.name} stalled.") from None

    def _check_size(self, job: _Job, size: int) -> None:
        if size > job.limit:
            raise FormatError(
                f"Its reply holds {format_bytes(size)}, and the plan allows "
                f"{format_bytes(job.limit)}."
            )
        if size > parse_size(self._policy.max_memory):
            raise DropoutError(
                f"The reply of {job.name} holds {format_bytes(size)}, and the server's max_memory "
                f"is {self._policy.max_memory}."
            )

    def _heard_from(self, name: str) -> None:
        if session := self._sessions.get(name):
            session.liveness.heard()

    async def Join(self, hello: pb.Hello, context: Any) -> None:
        name = (await self._authenticate(context)).name
        async with self._joining[name]:
            if objection := self._objection_to(hello) or await self._find_copies(name, hello):
                self.refused[name] = objection
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, objection)
            # A party that crashed may not have closed its last connection.
            self._end_session(name, f"Another process joined as {name}.")
            session = self._sessions[name] = _Session(hello.instance)
        self.refused.pop(name, None)
        self.joins[name] = self.joins.get(name, 0) + 1
        watching = asyncio.create_task(self._watch(name, session))
        try:
            welcome = pb.Order.Welcome(keep=self._keep(name), keepalive=self._policy.keepalive)
            order: pb.Order | str = pb.Order(welcome=welcome)
            while not isinstance(order, str):
                await context.write(order)
                if order.goodbye:
                    return
                order = await session.orders.get()
            await context.abort(grpc.StatusCode.ABORTED, order)
        finally:
            watching.cancel()
            _end_jobs(session)
            if self._sessions.get(name) is session:
                del self._sessions[name]

    async def Beat(self, _: object, context: Any) -> pb.Pulse:
        name = (await self._authenticate(context)).name
        while isinstance(report := await context.read(), pb.Report):
            self._heard_from(name)
            job = self._tickets.get(report.task)
            if job and job.name == name and job.comes_with_order and not job.stream.done():
                del self._tickets[report.task]
                job.stream.set_result(framing.Arrived(report.frames))
        return pb.Pulse()

    async def _watch(self, name: str, session: _Session) -> None:
        keepalive = self._policy.keepalive

        async def send_pulses() -> None:
            async for pulse in pulses(keepalive):
                session.orders.put_nowait(pb.Order(pulse=pulse))

        sending = asyncio.create_task(send_pulses())
        try:
            await session.liveness.until_silent_for(_SILENT_KEEPALIVES * keepalive)
        finally:
            sending.cancel()
        if self._sessions.get(name) is session:
            self._end_session(name, f"Nothing arrived from {name} for too long.")

    def _end_session(self, name: str, reason: str) -> None:
        if session := self._sessions.pop(name, None):
            session.orders.put_nowait(reason)
            _end_jobs(session)

    async def _find_copies(self, name: str, hello: pb.Hello) -> str | None:
        """Two copies of one kit may hold different data, so neither serves while both run."""
        objection = (
            f"Two processes are running with copies of the kit of {name}, and may hold different "
            "data. Neither takes part until one is stopped."
        )
        seen, earlier = self._copies.get(name, {}), self._sessions.get(name)
        seen = {key: last for key, last in seen.items() if time.monotonic() - last < _COPY_SECONDS}
        if earlier and earlier.instance != hello.instance and await self._answers(name, earlier):
            seen[earlier.instance] = time.monotonic()
            self.refused[name] = objection
            self._end_session(name, objection)
            self._say(objection)
        has_copy = bool(seen.keys() - {hello.instance})
        self._copies[name] = {**seen, hello.instance: time.monotonic()} if has_copy else {}
        return objection if has_copy else None

    async def _answers(self, name: str, session: _Session) -> bool:
        """Offers a ticket with no task behind it, which only a living process claims."""
        job = _Job(name)
        with self._ticket_for(session, job):
            either = [job.stream, job.ended]
            await asyncio.wait(either, timeout=_PROBE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        return job.stream.done()

    async def Work(self, _: object, context: Any) -> None:
        name = (await self._authenticate(context)).name
        frame = await context.read()
        job = self._tickets.get(frame.claim) if isinstance(frame, pb.Frame) else None
        if job is None or job.name != name:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, f"No such task awaits {name}.")
        assert job is not None
        del self._tickets[frame.claim]
        job.held = frozenset(frame.held)
        try:
            if not job.stream.done():
                job.stream.set_result(context)
            await asyncio.shield(job.ended)
        finally:
            job.end()

    def _objection_to(self, hello: pb.Hello) -> str | None:
        if hello.protocol != tls.PROTOCOL:
            return (
                f"The server speaks protocol {tls.PROTOCOL}, and the party {hello.protocol}. "
                "Run the same release of fedcomp at both."
            )
        if hello.roster != self._kit.roster.fingerprint:
            return "The party's roster is not the server's. Compare `fedcomp roster show` at both."
        return None

    async def _authenticate(self, context: Any) -> Certificate:
        """TLS has checked the chain. This wants the very certificate, and still valid."""
        shown = context.auth_context().get("x509_pem_cert", [b""])
        party = self._by_pem.get(_squeezed(shown[0]))
        is_member = party is not None and party.role != SERVER
        objection = party.objection() if party and is_member else "It is not on the roster."
        if objection:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, objection)
        assert party is not None
        return party


def _squeezed(pem: bytes) -> bytes:
    return b"".join(pem.split())


def _end_jobs(session: _Session) -> None:
    for job in session.jobs:
        job.end()


async def _send(stream: Any, packed: framing.Packed) -> None:
    await stream.write(packed.header)
    for chunk in packed.chunks():
        await stream.write(chunk)
