"""A training loop that can be killed at any moment, and run again to go on."""

from __future__ import annotations

import contextlib
import fcntl
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import tqdm

import fedcomp as fc
from fedcomp.core.files import remove_partial_files
from fedcomp.core.formatting import printable
from fedcomp.learning import history as log
from fedcomp.learning.arrays import check_whole
from fedcomp.learning.callbacks import Callback, StopTraining, checked_callbacks
from fedcomp.learning.checkpoints import load_checkpoint, save_checkpoint
from fedcomp.learning.files import PathLike
from fedcomp.learning.models import save_model
from fedcomp.learning.origin import Origin
from fedcomp.learning.process import Process
from fedcomp.learning.state import State

# Fewer than a site keeps of its own versions, so that any of them can be resumed.
_KEPT_CHECKPOINTS = 3


def fit(
    process: Process,
    client_data: Any,
    rounds: int,
    *,
    directory: PathLike | None = None,
    evaluate: Callable[[State], Mapping[str, Any]] | None = None,
    config: Mapping[str, Any] | Callable[[int], Mapping[str, Any]] | None = None,
    callbacks: Iterable[Callback] = (),
    plot: bool = False,
    progress: bool = True,
    allow_changes: bool = False,
) -> tuple[State, list[dict[str, Any]]]:
    """Trains until round `rounds`, and returns the state and each round's metrics.

    Args:
        process: From `federated_averaging` or `scaffold`.
        client_data: As `process.next` takes it.
        rounds: The number of rounds in all, with those that `directory` already holds.
        directory: Gets checkpoints/, metrics.jsonl and models/server.npz. A run there is resumed.
        evaluate: Called with each new state. Its scores join the metrics as "eval_NAME".
        config: The settings that `train` gets, or a function from the round's number to them.
        callbacks: Each is called as `callback(state, metrics)` once a round is saved, and may
            raise StopTraining.
        plot: Whether to draw the learning curve, as metrics.png in `directory`.
        progress: Whether to show a progress bar.
        allow_changes: Resumes the run in `directory` even if it began with other code or weights.
    """
    if not isinstance(process, Process):
        raise fc.TypeMismatchError(
            f"`process` is what federated_averaging returns, not a {type(process).__name__}."
        )
    check_whole("rounds", rounds, 1)
    if plot and directory is None:
        raise fc.InvalidValueError("plot=True needs a `directory` for the picture.")
    clients, callbacks = process._clients(client_data), checked_callbacks(callbacks)
    with contextlib.ExitStack() as stack:
        folder, state, history = None, process.initialize(), list[dict[str, Any]]()
        if directory is not None:
            stack.enter_context(_locked(Path(directory)))
            folder = _Folder(Path(directory), process._origin(clients, config))
            state, history = folder.resume(process, state, rounds, allow_changes=allow_changes)
            process._training.keep_in(folder.path, state)
        if process._budget and state.round < rounds:
            process._budget.check_room(state, rounds - state.round)
        for callback in callbacks:
            if hasattr(callback, "close"):
                stack.callback(callback.close)
        bar = stack.enter_context(
            tqdm.tqdm(total=rounds, initial=state.round, unit="round", disable=not progress)
        )

        def report() -> bool:
            """Returns whether to go on."""
            scores = evaluate(state) if evaluate else {}
            if not isinstance(scores, Mapping):
                raise fc.TypeMismatchError("`evaluate` returns a dict, such as {'accuracy': 0.9}.")
            scores = {f"eval_{k}": v for k, v in scores.items() if k != "num_examples"}
            history.append(log.to_plain({**state.metrics, **scores}))
            if folder:
                log.append_metrics(folder.metrics, history[-1])
            shown = log.scores_in(history[-1])
            bar.set_postfix({printable(name): shown[name] for name in shown}, refresh=False)
            is_stopped = False
            for callback in callbacks:
                try:
                    callback(state, dict(history[-1]))
                except StopTraining:
                    is_stopped = True
            return not is_stopped

        goes_on = state.round <= (history[-1]["round"] if history else 0) or report()
        while goes_on and state.round < rounds:
            settings = config(state.round + 1) if callable(config) else config
            state, _ = process._next(state, clients, settings, rounds)
            if folder:
                folder.save(state)
            goes_on = report()
            bar.update()
        if folder and plot:
            log.plot_metrics(history, folder.path / "metrics.png")
    return state, history


class _Folder:
    def __init__(self, path: Path, origin: Origin) -> None:
        self.path, self.metrics = path, path / "metrics.jsonl"
        self._checkpoints, self._models = path / "checkpoints", path / "models"
        self._origin = origin

    def _saved(self) -> list[Path]:
        found = (re.fullmatch(r"round-(\d+)\.npz", p.name) for p in self._checkpoints.glob("*"))
        in_order = sorted(filter(None, found), key=lambda match: int(match[1]))
        return [self._checkpoints / match[0] for match in in_order]

    def resume(
        self, process: Process, first: State, rounds: int, *, allow_changes: bool
    ) -> tuple[State, list[dict[str, Any]]]:
        history = log.read_metrics(self.metrics) if self.metrics.exists() else []
        if not (saved := self._saved()):
            if history or (self._models / "server.npz").exists():
                raise fc.InvalidValueError(
                    f"{self.path} holds results, but no checkpoint to go on from. A new run would "
                    "overwrite them, so give it another directory."
                )
            return self._with_budget(process, first, []), []
        try:
            state = load_checkpoint(saved[-1])
        except fc.FormatError as error:
            if len(saved) > 1:
                error.add_note(f"Or move it away, to go on from {saved[-2].name}.")
            raise
        process._check(state)
        if state.round > rounds:
            raise fc.InvalidValueError(
                f"The run in {self.path} is at round {state.round}, past the {rounds} asked for."
            )
        if not allow_changes:
            self._check_origin(process, is_finished=state.round == rounds)
        for folder in (self.path, self._checkpoints, self._models):
            remove_partial_files(folder)
        state = self._with_budget(process, state, history)
        history = [metrics for metrics in history if metrics["round"] <= state.round]
        if process._budget and history and history[-1]["round"] == rounds:
            history[-1] |= process._budget.report(state.noisy_rounds)
        log.write_metrics(self.metrics, history)
        self._save_model(state)
        return state, history

    def _check_origin(self, process: Process, *, is_finished: bool) -> None:
        """With no round left to run, even a new setting would get only the old model back."""
        if not (path := self.path / "run.json").exists():
            return
        train = process._training.train
        if changes := self._origin.changes_since(
            Origin.load(path), train, with_settings=is_finished
        ):
            raise fc.InvalidValueError(
                f"{self.path} holds another run. It differs in {', '.join(changes)}. Give this one "
                "another directory, or pass allow_changes=True to go on from that run's model."
            )

    def _with_budget(self, process: Process, state: State, history: list[dict[str, Any]]) -> State:
        """A later round's model may be out already, so its share of the budget stays spent."""
        if not (budget := process._budget):
            return state
        # A folder from before there were ledgers has only its metrics to go by.
        logged = (metrics.get("noisy_rounds", 0) for metrics in history)
        state = attrs.evolve(state, noisy_rounds=max([state.noisy_rounds, *logged]))
        budget.keep_in(self.path / "privacy.json", state)
        spent = budget.spent(state)
        metrics = state.metrics and {**state.metrics, **budget.report(spent)}
        return attrs.evolve(state, noisy_rounds=spent, metrics=metrics)

    def save(self, state: State) -> None:
        self._origin.save(self.path / "run.json")
        save_checkpoint(self._checkpoints / f"round-{state.round:06d}.npz", state)
        for old in self._saved()[:-_KEPT_CHECKPOINTS]:
            old.unlink()
        self._save_model(state)

    def _save_model(self, state: State) -> None:
        if not state.settings["hide_model"]:
            budget = ["epsilon", "delta"] if "epsilon" in state.metrics else []
            facts = {name: state.metrics[name] for name in budget}
            metadata = {"run": state.run, "round": state.round, **facts}
            save_model(self._models / "server.npz", state.weights, metadata=metadata)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The lock goes with the process, so a killed run leaves none behind."""
    path.mkdir(parents=True, exist_ok=True)
    with (path / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise fc.InvalidValueError(
                f"Another run is using {path}. Stop it, or give this one another directory."
            ) from None
        yield
