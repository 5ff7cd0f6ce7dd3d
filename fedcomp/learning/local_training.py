"""How a round calls the user's `train` at each site."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs

import fedcomp as fc
from fedcomp.learning.clients import Clients
from fedcomp.learning.state import State


@attrs.frozen(eq=False, slots=False)
class LocalTraining:
    """The function goes in unwrapped, so that its own name is what a site's policy lists."""

    train: Callable[..., Any]

    @property
    def reports_metrics(self) -> bool:
        return True

    @property
    def settings(self) -> dict[str, Any]:
        return {}

    @property
    def differs_when_deployed(self) -> bool:
        return False

    def at(self, *, deployed: bool) -> LocalTraining:
        return self

    @property
    def function(self) -> Callable[..., Any]:
        return self.train

    @property
    def type(self) -> fc.Type:
        """Of the argument that a round takes for it."""
        return fc.to_type(())

    def argument(
        self, state: State, clients: Clients, chosen: list[str] | None, last_round: int | None
    ) -> Any:
        return ()

    def last_arguments(self, argument: Any) -> list[tuple[Any, Any]]:
        """Traced: the arguments that `function` takes last, as types and values at CLIENTS."""
        return []

    def keep_in(self, directory: Path, state: State) -> None:
        """Is told the directory that `fit` has for the run of `state`."""

    def report(self) -> dict[str, Any]:
        return {}

    def facts(self) -> Iterator[str]:
        return iter(())
