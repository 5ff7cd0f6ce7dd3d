"""Has the key holders make a call's keys during the call before it, which saves a round trip.

To a key holder that is an ordinary call which begins early, so every check stays as it is.
docs/schemes.md says why no such key can serve twice.
"""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import Collection, Iterator, Mapping, MutableMapping

import attrs

from fedcomp.deployment.transport.hub import Hub
from fedcomp.executors.interface import Executor, Layer, Reply, Request
from fedcomp.plans.frame import CallInfo
from fedcomp.plans.keyholders import views_of_keyholders
from fedcomp.plans.plan import Plan
from fedcomp.protocols.interface import protocols_of

# Each is an open call at the key holders, who keep only so many.
_MOST_SPARES = 4


@attrs.frozen(eq=False)
class _Spare:
    """A call that only the key holders know of, with how often each had joined when it began."""

    call: str
    joins: Mapping[str, int]
    keys: dict[str, Reply] = attrs.field(factory=dict)


class _MakingKeysAhead(Layer):
    """Stands for one key holder in one call. Round 0 of a plan makes its keys."""

    def __init__(self, target: Executor, name: str, taken: _Spare | None, spare: _Spare) -> None:
        super().__init__(target)
        self._name, self._taken, self._spare = name, taken, spare
        self.making: asyncio.Task[None] | None = None

    async def execute(self, request: Request) -> Reply:
        if request.round > 0:
            if self.making:  # In a run, a key holder takes one step at a time.
                await self.making
            return await self.target.execute(request)
        reply = self._taken.keys[self._name] if self._taken else await self.target.execute(request)
        call = attrs.evolve(request.call, id=self._spare.call)
        self.making = asyncio.create_task(self._make(attrs.evolve(request, call=call, admit=None)))
        return reply

    async def _make(self, request: Request) -> None:
        with contextlib.suppress(Exception):  # The next call asks anew, and reports what lasts.
            self._spare.keys[self._name] = await self.target.execute(request)


class KeysAhead:
    """Serves one run, or the calls outside any. `in_use` has the calls that parties must keep."""

    def __init__(self, hub: Hub, in_use: MutableMapping[str, Collection[str]]) -> None:
        self._hub, self._in_use = hub, in_use
        self._spares: dict[tuple[Plan, int], _Spare] = {}

    @contextlib.contextmanager
    def serving(
        self, call: CallInfo, sites: int, keyholders: Mapping[str, Executor]
    ) -> Iterator[tuple[CallInfo, Mapping[str, Executor]]]:
        """Gives the call, under the id of a spare if one fits, and the key holders to use in it."""
        needed, purpose = views_of_keyholders(call.plan, keyholders), (call.plan, sites)
        # A circuit's keys last, and take megabytes to send.
        if not needed or any(each.runs_maps for each in protocols_of(call.plan)):
            yield call, keyholders
            return
        spare = _Spare(secrets.token_hex(16), {n: self._hub.joins.get(n, 0) for n in needed})
        taken = self._spares.pop(purpose, None)
        # A key holder that has rejoined, or has yet to, may have been restarted.
        if taken and not (taken.joins == spare.joins and all(map(self._hub.is_connected, needed))):
            self._drop(taken)
            taken = None
        layers = {name: _MakingKeysAhead(keyholders[name], name, taken, spare) for name in needed}
        self._in_use[spare.call] = [*needed]
        try:
            yield attrs.evolve(call, id=taken.call) if taken else call, {**keyholders, **layers}
        finally:
            for layer in layers.values():
                if layer.making:
                    layer.making.cancel()
            self._keep(purpose, spare)

    def close(self) -> None:
        while self._spares:
            self._drop(self._spares.popitem()[1])

    def _keep(self, purpose: tuple[Plan, int], spare: _Spare) -> None:
        if spare.keys.keys() != spare.joins.keys() or purpose in self._spares:
            return self._drop(spare)
        self._spares[purpose] = spare
        for oldest in list(self._spares)[:-_MOST_SPARES]:
            self._drop(self._spares.pop(oldest))

    def _drop(self, spare: _Spare) -> None:
        for name in self._in_use.pop(spare.call):
            self._hub.release(name, spare.call)
