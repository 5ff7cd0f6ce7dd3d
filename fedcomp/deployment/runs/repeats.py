"""Lets a party answer a step of a run again, after its connection broke, without redoing it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from fedcomp.deployment.messages import Answer, RunStep

OPEN_RUNS = 8


class Repeats:
    """Holds each run's latest step. Its work goes on when the server hangs up."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[object, asyncio.Task[Answer]]] = {}

    @property
    def runs(self) -> list[str]:
        return list(self._latest)

    def work_on(
        self, step: RunStep, call: str, number: int, do: Callable[[], Coroutine[Any, Any, Answer]]
    ) -> asyncio.Task[Answer] | None:
        """A repeat gets the first answer whatever it holds. None if another step is under way."""
        which = (step.step, call, number)
        if latest := self._latest.get(step.run):
            if latest[0] == which:
                return latest[1]
            if not latest[1].done():
                return None
        work = asyncio.create_task(do())
        self._latest[step.run] = which, work
        for run in self.runs[:-OPEN_RUNS]:
            self.forget(run)
        return work

    def forget(self, run: str) -> None:
        if latest := self._latest.pop(run, None):
            latest[1].cancel()
