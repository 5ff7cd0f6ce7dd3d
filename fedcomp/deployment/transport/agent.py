"""The side that dials: keeps a site or the key holder connected, and carries its tasks."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from fedcomp.core.errors import ExecutionError, FormatError
from fedcomp.core.formatting import format_bytes
from fedcomp.deployment.messages import Answer, Task
from fedcomp.deployment.parties.service import PartyService
from fedcomp.deployment.transport import framing, tls
from fedcomp.deployment.transport.liveness import Liveness, pulses
from fedcomp.deployment.transport.proxy import Proxy
from fedcomp.deployment.trust.certificates import SERVER
from fedcomp.plans.roles import Role
from fedcomp.wire.schema import transport_pb2 as pb
from fedcomp.wire.schema.transport_pb2_grpc import FederationStub

_FIRST_RETRY, _LAST_RETRY, _REFUSED_RETRY = 0.1, 1.0, 2.0
_WAITING_RETRY = 0.2  # While nothing listens at the address, when a try costs about 2 ms.
_FORGET_SECONDS = 3600.0
_MAX_TASKS = 64
# An analyst's process can be busy for a while, and giving up on it would cancel the work here.
_SERVER_SILENCE_SECONDS = 120.0
_GONE = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError, EOFError)
_BROKEN_OFF = (FormatError, *_GONE)
_NO_SUCH_TASK = grpc.StatusCode.PERMISSION_DENIED
_REFUSALS = (
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.ABORTED,
)


class Agent:
    def __init__(
        self, service: PartyService, address: str | None = None, proxy: Proxy | None = None
    ) -> None:
        self._service, self._kit = service, service.kit
        self._address, self._proxy = address or service.kit.roster.address, proxy
        self._kinds = framing.TO_SITE if service.role is Role.CLIENT else framing.TO_KEYHOLDER
        self._status = ""
        self._last_joined = time.monotonic()
        self._retry = _FIRST_RETRY
        self._instance = secrets.token_bytes(16)
        self._server = Liveness()
        self._held = framing.HeldBlobs()
        self._reports = asyncio.Queue[pb.Report]()

    async def run(self) -> None:
        """Serves one server after another, until it is cancelled."""
        while True:
            try:
                await self._join()
                self._report("The server has finished. Waiting for the next.")
            except TimeoutError:
                self._report("The server has gone silent. Waiting for the next.")
            except grpc.aio.AioRpcError as error:
                self._report(self._explain(error))
                if error.code() in _REFUSALS:
                    self._retry = _REFUSED_RETRY
                elif "refused" in (error.details() or ""):
                    self._retry = _WAITING_RETRY
            if time.monotonic() - self._last_joined > _FORGET_SECONDS:
                await self._service.keep_only(())
            # By the clock, so that two copies of one kit reach a new server together, and are
            # found out before either has served a call.
            await asyncio.sleep(self._retry - time.time() % self._retry)
            self._retry = min(self._retry * 1.5, _LAST_RETRY)

    def _report(self, status: str) -> None:
        if status != self._status:
            self._service.say(status)
        self._status = status

    def _explain(self, error: grpc.aio.AioRpcError) -> str:
        details = error.details() or ""
        if error.code() in _REFUSALS:
            return f"The server refuses this party: {details[:500]}"
        for party in (self._kit.certificate, self._kit.roster.by_name[SERVER]):
            if objection := party.objection():
                return objection
        if "CERTIFICATE_VERIFY_FAILED" in details:
            return f"What answers at {self._address} is not the roster's server. Still trying."
        if self._proxy and (trouble := self._proxy.explain(details, self._address)):
            return f"{trouble} Still trying."
        if "refused" in details:
            if "Waiting" in self._status:
                return self._status
            return f"Waiting for the server at {self._address}."
        if self._status.startswith("Joined"):
            return "The server is gone. Waiting for the next."
        return (
            f"No connection to {self._address}. If the server is up, check the network, and that "
            f"its roster has {self._kit.name}'s certificate. Still trying."
        )

    async def _join(self) -> None:
        """Raises TimeoutError if the server falls silent."""
        credentials, options = tls.channel_credentials(self._kit), tls.channel_options()
        target = self._address
        if self._proxy:
            target, options = self._proxy.address, [*options, *self._proxy.options(self._address)]
        self._server = Liveness()
        async with grpc.aio.secure_channel(f"dns:///{target}", credentials, options) as line:
            obeying = asyncio.create_task(self._obey(FederationStub(line)))
            silence = asyncio.create_task(self._server.until_silent_for(_SERVER_SILENCE_SECONDS))
            try:
                await asyncio.wait([obeying, silence], return_when=asyncio.FIRST_COMPLETED)
                if not obeying.done():
                    raise TimeoutError
                obeying.result()
            finally:
                await _cancel(obeying, silence)

    async def _obey(self, stub: Any) -> None:
        roster = self._kit.roster.fingerprint
        hello = pb.Hello(protocol=tls.PROTOCOL, roster=roster, instance=self._instance)
        tasks: set[asyncio.Task[None]] = set()
        beating: list[asyncio.Task[None]] = []
        try:
            async for order in stub.Join(hello):
                self._server.heard()
                match order.WhichOneof("order"):
                    case "welcome" if not beating:
                        self._retry = _FIRST_RETRY
                        reports = self._reports = asyncio.Queue()
                        beats = _beat(stub, reports), _pulse(reports, order.welcome.keepalive)
                        beating += map(asyncio.create_task, beats)
                        await self._service.keep_only(set(order.welcome.keep))
                        self._report(f"Joined the server at {self._address}.")
                    case "task":
                        while len(tasks) >= _MAX_TASKS:
                            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                        work = self._take_step if _is_small_step(order) else self._work
                        tasks.add(task := asyncio.create_task(work(stub, order)))
                        task.add_done_callback(tasks.discard)
                    case "release":
                        await self._service.release(order.release)
                    case "goodbye":  # Hanging up first would make the server log an error.
                        await _cancel(*beating)
                        await self._service.keep_only(())
        finally:
            if beating:
                self._last_joined = time.monotonic()
            await _cancel(*tasks, *beating)
            self._held = framing.HeldBlobs()  # The next server must not be able to name them.

    async def _take_step(self, stub: Any, order: pb.Order) -> None:
        """Opens no stream unless the answer is large, since that costs more than a small step."""
        header, chunks = order.frames[0].task, framing.Arrived(order.frames[1:])
        try:
            blobs = await framing.read_blobs(chunks.read, header.blob_sizes)
            packed = await self._answer(header, blobs)
            if not framing.is_large(packed.sizes):
                self._reports.put_nowait(pb.Report(task=order.task, frames=packed.frames()))
                return
            stream = stub.Work()
            try:
                await stream.write(pb.Frame(claim=order.task))
                await self._upload(stream, packed, stream.read)
            finally:
                stream.cancel()
        except _BROKEN_OFF as error:
            self._broken_off(error)

    async def _work(self, stub: Any, order: pb.Order) -> None:
        stream, header, frames = stub.Work(), pb.Task(), iter(order.frames)

        async def read() -> Any:
            frame = next(frames, None) if order.frames else await stream.read()
            self._server.heard()
            return frame

        try:
            held = dict(self._held.by_digest)
            await stream.write(pb.Frame(claim=order.task, held=held))
            header = framing.expect(await read(), "task").task
            left_out = self._held.left_out_of(header, held)
            del held
            if (size := sum([*header.blob_sizes, *map(len, left_out.values())])) > (
                limit := self._service.max_memory
            ):
                sizes = f"{format_bytes(size)}, and max_memory is {format_bytes(limit)}"
                error = ExecutionError(f"The server's message holds {sizes}.")
                await self._service.decline(Task(header.call, header.round), error)
                return  # The server reads no answer until it has sent all of that.
            blobs = await framing.read_blobs(read, header.blob_sizes)
            self._held.complete(header, blobs, left_out)
            working = asyncio.create_task(self._answer(header, blobs))
            # The server is silent until it has the answer's header, unless it hangs up.
            next_frame = asyncio.create_task(stream.read())
            try:
                await asyncio.wait([working, next_frame], return_when=asyncio.FIRST_COMPLETED)
                if not working.done():
                    self._service.say(f"The server cancelled call {header.call[:8]}.")
                    return
                await self._upload(stream, working.result(), lambda: next_frame)
            finally:
                await _cancel(working, next_frame)
        except _BROKEN_OFF as error:
            self._broken_off(error)
        finally:
            stream.cancel()
            # If the server had given up before the claim, its release may have overtaken the work.
            if await stream.code() is _NO_SUCH_TASK and not header.HasField("run"):
                await self._service.release(header.call)

    def _broken_off(self, error: Exception) -> None:
        """The server sees a lost connection too, and counts an upload only if it has all of it."""
        if isinstance(error, FormatError):
            self._service.say(f"The server broke the protocol: {error.message}")

    async def _answer(self, header: pb.Task, blobs: list[bytes]) -> framing.Packed:
        service, answer = self._service, Answer()
        try:
            unpack = functools.partial(framing.unpack_task, header, blobs, self._kinds)
            is_slow = framing.has_leaves(header.values.values())
            answer = await service.handle(await service.pool.run(unpack) if is_slow else unpack())
            if framing.has_leaves(answer.values.values()):
                return await service.pool.run(lambda: framing.pack_answer(answer))
            return framing.pack_answer(answer)
        except Exception as error:
            declined = await service.decline(Task(header.call, header.round), error)
            return framing.pack_answer(declined)

    async def _upload(
        self, stream: Any, packed: framing.Packed, reply: Callable[[], Awaitable[Any]]
    ) -> None:
        await stream.write(packed.header)
        if is_large := framing.is_large(packed.sizes):
            framing.expect(await reply(), "proceed")
        for chunk in packed.chunks():
            await stream.write(chunk)
        await stream.done_writing()
        await (stream.read if is_large else reply)()  # Hanging up first could lose the last bytes.


def _is_small_step(order: pb.Order) -> bool:
    task = order.frames[0].task if order.frames else pb.Task()
    return task.HasField("run") and not framing.is_large(task.blob_sizes)


async def _pulse(reports: asyncio.Queue[pb.Report], keepalive: float) -> None:
    async for _ in pulses(keepalive):
        reports.put_nowait(pb.Report())


async def _beat(stub: Any, reports: asyncio.Queue[pb.Report]) -> None:
    stream = stub.Beat()
    try:
        while True:
            await stream.write(await reports.get())
    except _GONE:
        pass
    finally:
        stream.cancel()


async def _cancel(*tasks: asyncio.Task[Any]) -> None:
    for task in tasks:
        task.cancel()
    with contextlib.suppress(*_GONE):
        await asyncio.gather(*tasks, return_exceptions=True)
