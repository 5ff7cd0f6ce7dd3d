"""Waits, before a call, for the parties that it needs."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence

from fedcomp.core.errors import DeadlineError
from fedcomp.deployment.transport.hub import Hub
from fedcomp.deployment.trust.roster import Roster

_POLL_SECONDS = 0.02
_QUIET_SECONDS = 1.5  # Parties that are running join within this, and need no word.


class Attendance:
    """A site that stays away is waited for once, not before each of a training's many calls."""

    def __init__(self, hub: Hub, roster: Roster, wait: float, say: Callable[[str], None]) -> None:
        self._hub, self._roster, self._wait, self._say = hub, roster, wait, say
        self._given_up: dict[str, int] = {}  # How often each had joined by then.

    async def gather(
        self, names: Sequence[str], least_sites: int, news: Callable[[], list[str]] = list
    ) -> dict[str, str]:
        """Returns why each absent site is absent. Raises if a key holder is.

        `news` gives more lines to show during the wait.
        """
        hub, started, shown = self._hub, time.monotonic(), None
        keyholders = set(self._roster.keyholders)
        while True:
            absent = [name for name in names if not hub.is_connected(name)]
            possible = [name for name in absent if not self._roster.by_name[name].objection()]
            sites = sum(name not in keyholders and name not in absent for name in names)
            is_enough = sites >= least_sites and keyholders.isdisjoint(absent)
            awaited = [
                name
                for name in possible
                if not is_enough or self._given_up.get(name) != hub.joins.get(name, 0)
            ]
            waited = time.monotonic() - started
            if not awaited or waited >= self._wait:
                break
            lines = [*(self._why_absent(name) for name in awaited if name in hub.refused), *news()]
            if waited > _QUIET_SECONDS and shown != (awaited, lines):
                shown = awaited, lines
                here = f"{len(names) - len(absent)} of {len(names)} parties are here"
                self._say(
                    f"Waiting at {hub.address} for {', '.join(awaited)} ({here}), for up to "
                    f"{self._wait - waited:.0f} s."
                )
                for line in lines:
                    self._say(line)
            await asyncio.sleep(_POLL_SECONDS)
        if shown and not absent:
            self._say(f"All {len(names)} parties are here.")
        self._given_up.update({name: hub.joins.get(name, 0) for name in absent})
        reasons = {name: self._why_absent(name) for name in absent}
        if not keyholders.isdisjoint(reasons):
            raise DeadlineError(
                "\n".join([*reasons.values(), "Nothing can be opened without `fedcomp keyholder`."])
            )
        return reasons

    def _why_absent(self, name: str) -> str:
        if objection := self._roster.by_name[name].objection():
            return objection
        if name in self._hub.refused:
            return f"{name} was turned away. {self._hub.refused[name]}"
        return f"{name} did not connect to {self._hub.address} within {self._wait:g} seconds."
