"""Tells a dead peer from a slow one. Each side sends pulses unasked, and any frame counts as one.

A ping and its answer would not do: either can wait for minutes behind an upload on a slow link.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator

from fedcomp.wire.schema import transport_pb2 as pb

_CHECKS = 8
_LEAST_INTERVAL, _MOST_INTERVAL = 0.05, 10.0


class Liveness:
    def __init__(self) -> None:
        self._quiet_checks = 0

    def heard(self) -> None:
        self._quiet_checks = 0

    async def until_silent_for(self, seconds: float) -> None:
        """Counts checks, not time, so that a pause of this process is not held against a peer."""
        while self._quiet_checks < _CHECKS:
            self._quiet_checks += 1
            await asyncio.sleep(seconds / _CHECKS)


async def pulses(keepalive: float) -> AsyncIterator[pb.Pulse]:
    while True:
        await asyncio.sleep(max(_LEAST_INTERVAL, min(_MOST_INTERVAL, keepalive / 2)))
        yield pb.Pulse()
