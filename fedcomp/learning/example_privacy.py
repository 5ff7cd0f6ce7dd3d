"""Differential privacy for each example: its terms, and how a round asks the sites for it."""

from __future__ import annotations

import functools
import os
import tempfile
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs

import fedcomp as fc
from fedcomp.core.codecs import JsonCodec
from fedcomp.core.extras import require_extra
from fedcomp.learning.arrays import check_whole
from fedcomp.learning.clients import Clients
from fedcomp.learning.files import PathLike
from fedcomp.learning.local_training import LocalTraining
from fedcomp.learning.privacy import check_clip_norm, check_epsilon_and_delta
from fedcomp.learning.state import State

_JSON = JsonCodec()


@attrs.frozen
class ExamplePrivacy:
    """DP-SGD at each site. A whole run spends at most (`epsilon`, `delta`) on any one row.

    Each example's gradient is clipped to an L2 norm of `clip_norm`. Each site works out its own
    noise for the run's `rounds`, which `fit` supplies if they are left out. In a simulation, the
    folder `ledger` keeps each client's budget across runs, as a real site does.
    """

    epsilon: float
    delta: float
    clip_norm: float
    rounds: int | None = attrs.field(default=None, kw_only=True)
    ledger: PathLike | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        check_epsilon_and_delta(self.epsilon, self.delta)
        check_clip_norm(self.clip_norm)
        if self.rounds is not None:
            check_whole("rounds", self.rounds, 1)
        if not isinstance(self.ledger, str | os.PathLike | None):
            raise fc.TypeMismatchError(f"`ledger` is a folder's path, not {self.ledger!r}.")
        require_extra("dp", "dp_accounting", "Differential privacy")

    @property
    def terms(self) -> dict[str, float]:
        return {name: float(getattr(self, name)) for name in ("epsilon", "delta", "clip_norm")}


@attrs.frozen(eq=False, slots=False)
class PrivateTraining(LocalTraining):
    """Calls a trainer's `private`, which a site can allow without allowing the trainer itself."""

    privacy: ExamplePrivacy

    def __attrs_post_init__(self) -> None:
        if not hasattr(self.train, "private"):
            raise fc.TypeMismatchError(
                "ExamplePrivacy needs each example's own gradient, so `train` is a torch_trainer."
            )

    @property
    def reports_metrics(self) -> bool:
        return False

    @property
    def settings(self) -> dict[str, Any]:
        rounds = self.privacy.rounds
        return {"example_privacy": {**self.privacy.terms, "rounds": rounds and int(rounds)}}

    @property
    def differs_when_deployed(self) -> bool:
        return True

    def at(self, *, deployed: bool) -> LocalTraining:
        return self if deployed else self._simulated

    @functools.cached_property
    def _simulated(self) -> _Simulated:
        return _Simulated(self.train, self.privacy)

    @property
    def function(self) -> Callable[..., Any]:
        return self.train.private  # type: ignore[attr-defined, no-any-return]

    @property
    def type(self) -> fc.Type:
        return fc.FederatedType(_JSON.fields, fc.SERVER)

    def argument(
        self, state: State, clients: Clients, chosen: list[str] | None, last_round: int | None
    ) -> Any:
        rounds = self._rounds(max(state.round + 1, last_round or 0), last_round)
        return _JSON.encode({"run": state.run, "round": state.round + 1, "rounds": rounds})

    def _rounds(self, needed: int, last_round: int | None) -> int:
        rounds = self.privacy.rounds or last_round
        if rounds is None:
            raise fc.InvalidValueError(
                "The noise depends on how many rounds share the budget. Train with `fit`, or give "
                "ExamplePrivacy its `rounds`."
            )
        if needed > rounds:
            raise fc.PrivacyError(f"The budget is for {rounds} rounds, and not for {needed}.")
        return int(rounds)

    def last_arguments(self, argument: Any) -> list[tuple[Any, Any]]:
        # The terms are a constant of the plan, so that a site which approves it approves them.
        terms = fc.federated_value(_JSON.encode(self.privacy.terms), fc.CLIENTS)
        return [(_JSON.type, terms), (_JSON.type, fc.federated_broadcast(argument))]

    def keep_in(self, directory: Path, state: State) -> None:
        self._simulated.folders[state.run] = directory / "budgets"

    def report(self) -> dict[str, Any]:
        return {"epsilon": float(self.privacy.epsilon), "delta": float(self.privacy.delta)}

    def facts(self) -> Iterator[str]:
        privacy = self.privacy
        yield (
            f"Each client trains by DP-SGD, with noise that only it knows. A whole run spends at "
            f"most an epsilon of {privacy.epsilon:g}, at a delta of {privacy.delta:g}, on any one "
            "row. That holds against the server too, and whether or not the sums are encrypted."
        )
        yield (
            "It protects a row, not a patient: one who has several rows has less protection. The "
            "number of rows, evaluations, and whether and when a client answers are not covered."
        )


@attrs.frozen(eq=False, slots=False)
class _Simulated(PrivateTraining):
    """Tells each client where its budget is. A deployed site would not let the server choose."""

    folders: dict[str, Path] = attrs.field(factory=dict)

    @functools.cached_property
    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="fedcomp-budgets-")

    @property
    def function(self) -> Callable[..., Any]:
        return self.train.private_with_ledger  # type: ignore[attr-defined, no-any-return]

    @property
    def type(self) -> fc.Type:
        return fc.to_type((super().type, fc.FederatedType(_JSON.fields, fc.CLIENTS)))

    def argument(
        self, state: State, clients: Clients, chosen: list[str] | None, last_round: int | None
    ) -> Any:
        ledger = self.privacy.ledger or self.folders.get(state.run)
        root = Path(ledger or Path(self._scratch.name, state.run)).resolve()
        names = (urllib.parse.quote(name, safe="") for name in clients.entries(chosen))
        folders = [_JSON.encode(str(root / name.replace(".", "%2E"))) for name in names]
        return super().argument(state, clients, chosen, last_round), folders

    def last_arguments(self, argument: Any) -> list[tuple[Any, Any]]:
        return [*super().last_arguments(argument[0]), (_JSON.type, argument[1])]
