"""Executors that wrap one party's executor."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Mapping

from fedcomp.core.errors import DeadlineError
from fedcomp.executors.eager import EagerExecutor
from fedcomp.executors.federating import part_for
from fedcomp.executors.interface import Executor, Group, Layer, Reply, Request
from fedcomp.executors.threads import ThreadPool
from fedcomp.executors.transcript import note_message
from fedcomp.plans.payloads import Payload, Uploads
from fedcomp.plans.roles import SERVER_NAME, Phase


class ThreadedExecutor(Layer):
    """Does a party's blocking work on a pool's threads."""

    target: EagerExecutor

    def __init__(self, target: EagerExecutor, pool: ThreadPool) -> None:
        super().__init__(target)
        self._pool = pool

    async def execute(self, request: Request) -> Reply:
        return await self._pool.run(lambda: self.target.execute_now(request))


class ThreadedGroup(Group):
    """Runs simulated clients one after another, which spares each a change of threads."""

    def __init__(self, members: Mapping[str, EagerExecutor], pool: ThreadPool) -> None:
        self._members, self._pool = members, pool

    async def execute(self, request: Request) -> Reply:
        replies = await self._pool.run(lambda: [self._ask(n, request) for n in request.clients])
        return Reply({name: Uploads([each[name] for each in replies]) for name in replies[0]})

    async def release(self, name: str) -> None:
        for member in self._members.values():
            await member.release(name)

    def _ask(self, name: str, request: Request) -> Mapping[str, Payload]:
        alone = Request(request.call, part_for(name, request.values), request.round, request.phase)
        try:
            return self._members[name].execute_now(alone).values
        except Exception as error:
            error.add_note(f"(at {name})")
            raise


class TimeoutExecutor(Layer):
    """Gives a party so long for each request. A reply that comes later goes nowhere."""

    def __init__(self, target: Executor, name: str, seconds: float) -> None:
        super().__init__(target)
        self._name, self._seconds = name, seconds

    async def execute(self, request: Request) -> Reply:
        deadline = asyncio.timeout(self._seconds)
        try:
            async with deadline:
                return await self.target.execute(request)
        except TimeoutError:
            if not deadline.expired():
                raise
        raise DeadlineError(f"{self._name} did not answer within {self._seconds:g} seconds.")


class RecordingExecutor(Layer):
    """Tells `record()` what crosses between the server and one other party."""

    def __init__(self, target: Executor, name: str) -> None:
        super().__init__(target)
        self._name = name

    async def execute(self, request: Request) -> Reply:
        note = functools.partial(note_message, with_keyholder=request.phase is Phase.KEYHOLDER)
        note(SERVER_NAME, self._name, request.round, request.values)
        reply = await self.target.execute(request)
        note(self._name, SERVER_NAME, request.round, reply.values)
        return reply
