"""Keeps short limits from the parties that must not miss them, so that no test races the clock."""

import asyncio
import collections
import contextvars
import copy

import attrs

import fedcomp as fc
from fedcomp.deployment import ahead
from fedcomp.deployment.transport.hub import Hub
from tests.deployment.harness import wait_until
from tests.deployment.programs import at_server


@fc.federated_computation(at_server)
def _needs_nobody(value):
    return value


def gather(context, *names):
    """Makes the server listen, and returns its hub once these parties have joined."""
    context.invoke(_needs_nobody, 0)
    hub = context.executor_factory._server._hub
    wait_until(lambda: all(map(hub.is_connected, names)), f"{names} never joined")
    return hub


def hurry(monkeypatch, name, **settings):
    """Applies the server's `timeout` or `keepalive` to one party's exchanges alone."""
    original = Hub._talk

    def talk(self, job, *rest):
        if job.name == name:
            self = copy.copy(self)
            self._policy = attrs.evolve(self._policy, **settings)
        return original(self, job, *rest)

    monkeypatch.setattr(Hub, "_talk", talk)


class RoundTrips:
    """Counts those that the server waits for, from its messages. Make it before the context.

    The parties of one step are asked side by side. Each time that the server writes in answer to
    a party's frame, that party's exchange takes one more round trip.
    """

    def __init__(self, monkeypatch):
        self._steps, is_ahead = collections.Counter(), contextvars.ContextVar("", default=False)
        talk, make = Hub._talk, ahead._MakingKeysAhead._make

        async def making(layer, request):
            is_ahead.set(True)
            await make(layer, request)

        async def counting(hub, job, task, admit):
            header, stream = task[0].header.task, _Turns(await job.stream)
            step = header.call, header.round, header.run.step, job.name.startswith("keyholder")
            job.stream = asyncio.Future()
            job.stream.set_result(stream)
            answer = await talk(hub, job, task, admit)
            if not is_ahead.get():
                self._steps[step] = max(self._steps[step], stream.trips)
            return answer

        monkeypatch.setattr(ahead._MakingKeysAhead, "_make", making)
        monkeypatch.setattr(Hub, "_talk", counting)

    def take(self):
        steps, self._steps = self._steps, collections.Counter()
        return steps.total()


class _Turns:
    def __init__(self, stream):
        self._stream, self.trips, self._has_read = stream, 1, True

    async def read(self):
        self._has_read = True
        return await self._stream.read()

    async def write(self, frame):
        self.trips += self._has_read
        self._has_read = False
        await self._stream.write(frame)
