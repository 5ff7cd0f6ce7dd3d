"""Counts the noisy rounds that have been run, apart from any state that can be rolled back."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import fedcomp as fc
from fedcomp.learning.files import VERSION, check_manifest, locked, reading, replacing
from fedcomp.learning.privacy import DifferentialPrivacy, check_budget
from fedcomp.learning.state import State

_FORM = "fedcomp privacy ledger"


class Budget:
    """What a run has spent is the most that its state, this object or any of its ledgers says."""

    def __init__(self, privacy: DifferentialPrivacy) -> None:
        self._privacy = privacy
        self._spent: dict[str, int] = {}
        self._run_ledgers: dict[str, Path] = {}

    @property
    def terms(self) -> list[float]:
        return [self._privacy.clip_norm, self._privacy.delta]

    def keep_in(self, ledger: Path, state: State) -> None:
        """Adds a ledger for the run of `state`, and brings it up to date."""
        self._run_ledgers[state.run] = ledger
        with self._locked():
            if spent := self.spent(state):
                self._record(state, spent)

    def spent(self, state: State) -> int:
        counts = map(self._read, self._ledgers(state))
        return max(state.noisy_rounds, self._spent.get(state.run, 0), *counts)

    def check_room(self, state: State, rounds: int) -> None:
        check_budget(self._privacy, self.spent(state) + rounds)

    def report(self, noisy_rounds: int) -> dict[str, float]:
        epsilon, delta = self._privacy.epsilon(noisy_rounds), float(self._privacy.delta)
        return {"epsilon": epsilon, "delta": delta, "noisy_rounds": noisy_rounds}

    @contextlib.contextmanager
    def charging(self, state: State, *, in_advance: bool) -> Iterator[int]:
        """Wraps one round, and gives the count that includes it."""
        with self._locked():
            count = self.spent(state) + 1
            check_budget(self._privacy, count)
            # A server that is not trusted may have seen the noisy sum of a round that then fails.
            if in_advance:
                self._record(state, count)
            try:
                yield count
            except (fc.CohortError, fc.CompileError):  # These come before any sum is opened.
                if in_advance:
                    self._record(state, count - 1)
                raise
            self._record(state, count)

    def _ledgers(self, state: State) -> list[Path]:
        paths = (self._privacy.ledger, self._run_ledgers.get(state.run))
        return [Path(path) for path in paths if path is not None]

    def _locked(self) -> contextlib.AbstractContextManager[None]:
        """Runs that share a ledger take turns, a round at a time."""
        ledger = self._privacy.ledger
        return contextlib.nullcontext() if ledger is None else locked(Path(ledger))

    def _read(self, path: Path) -> int:
        if not path.exists():
            return 0
        with reading(path) as file:
            stored = json.load(file)
            check_manifest(path, stored, _FORM)
            if type(count := stored.get("noisy_rounds")) is not int or count < 0:
                raise ValueError("it has no count")
        multiplier = stored.get("noise_multiplier")
        if count and multiplier != float(self._privacy.noise_multiplier):
            raise fc.InvalidValueError(
                f"{path} counts rounds with a noise_multiplier of {multiplier}, and this run's is "
                f"{self._privacy.noise_multiplier}. Restore the setting."
            )
        return count

    def _record(self, state: State, count: int) -> None:
        self._spent[state.run] = count
        stored = {"format": _FORM, "version": VERSION, "noisy_rounds": count}
        stored["noise_multiplier"] = float(self._privacy.noise_multiplier)
        for path in self._ledgers(state):
            with replacing(path) as file:
                file.write(json.dumps(stored).encode() + b"\n")
