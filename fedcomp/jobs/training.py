"""A job as one site runs it: a program that yields its shares of sums, and is sent their totals.

A site saves all that it adds to a round before it sends any of it. So a round that is run again
has the very same totals, which tell nobody anything new, and cost no more of a privacy budget.
"""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np

import fedcomp as fc
from fedcomp.analytics.engine.remote import FAILED
from fedcomp.analytics.engine.run import Share
from fedcomp.core.sources import DataSource
from fedcomp.core.structural import digest_of
from fedcomp.core.values import nest
from fedcomp.jobs import words
from fedcomp.jobs.checkpoints import Checkpoints
from fedcomp.jobs.file import Job
from fedcomp.jobs.loading import Code, Start, digest_of_arrays, make_start
from fedcomp.jobs.results import FORMAT, VERSION, model_file
from fedcomp.jobs.site_model import SiteModel
from fedcomp.learning.arrays import Array, Arrays
from fedcomp.learning.groups import Role
from fedcomp.learning.models import save_model
from fedcomp.learning.site_budget import refund
from fedcomp.learning.weights import flatten_weights

_T = TypeVar("_T")
Steps: TypeAlias = Generator[Share, Array, _T]
# In a checkpoint, what the site adds to the sums is kept apart from its variables by this.
_SENT = "sent/"


class _DisagreementError(Exception):
    """Every site finds it in the same total, and its text says nothing of any site's data."""


def read_inputs(job: Job, source: DataSource) -> Any:
    spec = fc.to_type(job.inputs)
    leaves = source.read(spec, "")
    if len({len(leaf) for leaf in leaves}) > 1:
        raise fc.InvalidValueError("The job's inputs differ in their number of rows here.")
    return nest(spec, leaves)


class Training:
    """`budget` is the folder of the site's privacy budget. `pretrained` is as the code has it."""

    def __init__(
        self, job: Job, site: str, code: Code, data: Any, checkpoints: Checkpoints, budget: Path
    ) -> None:
        self._job, self._site, self._code, self._data = job, site, code, data
        self._checkpoints, self._budget = checkpoints, budget
        self._finished: tuple[str, ...] = ()
        self._sums, self._seed, self.pretrained = 0, 0, job.pretrained
        self._history: list[dict[str, Any]] = []
        self._models: list[dict[str, Any]] = []

    def steps(self) -> Steps[bytes]:
        try:
            start, model, first = yield from self._begin()
            for round in range(first, self._job.rounds + 1):
                self._finished = (str(round - 1),)
                yield from self._round(start, model, round)
            # Only scores are left to add. This sum also shows that every site has the last model.
            self._finished = (str(self._job.rounds),)
            yield from self._first_sum(model, self._job.rounds + 1)
        except _DisagreementError as error:
            return json.dumps({FAILED: str(error)}).encode()
        if model.algorithm.layout.names(Role.LOCAL):
            whole = model.weights([*model.algorithm.layout.initial])
            save_model(self._checkpoints.folder / "site-model.npz", whole)
        job = self._job
        results = {"format": FORMAT, "version": VERSION, "job": job.digest}
        results |= {"title": job.title, "sites": job.sites, "privacy": job.privacy}
        results |= {"history": self._history, "models": self._models}
        return json.dumps(results, allow_nan=False).encode()

    def _begin(self) -> Steps[tuple[Start, SiteModel, int]]:
        """Agrees on a seed, which is the same in each run, and on the round to go on from."""
        job, held = self._job, self._checkpoints.rounds
        mine = {
            "rounds": self._in_my_place(max(held, default=0)),
            "seed": _as_numbers(digest_of(("seed", self._checkpoints.secret))),
        }
        totals = yield from self._sum(mine)
        latest = totals["rounds"].astype(int).tolist()
        self._seed, first = int.from_bytes(digest_of(totals["seed"].tobytes())), max(min(latest), 1)
        start = make_start(job, self._code, self._seed if job.seed is None else job.seed)
        self.pretrained, layout = start.pretrained, start.algorithm.layout
        mine = {
            "unlisted": self._in_my_place(start.pretrained != job.pretrained),
            "unfit": self._in_my_place(bool(held) and not self._can_resume(first)),
            "digest": _digest_as_numbers(layout.initial),
        }
        totals = yield from self._sum(mine)
        if totals["unlisted"].any():
            sites = ", ".join(itertools.compress(job.sites, totals["unlisted"]))
            raise _DisagreementError(
                f"At {sites}, the code starts from other weights than the job's `pretrained` lists."
            )
        if totals["unfit"].any():
            found = ", ".join(f"{s} has {n}" for s, n in zip(job.sites, latest, strict=True))
            raise _DisagreementError(
                f"A site has lost its checkpoints of this job. Of its rounds, {found}. Restore "
                "them, or give the job another title to begin again."
            )
        self._check_same(mine, totals, "starting weights. Give the job a file of `weights`")
        return start, SiteModel(job, self._code, start, self._data, self._budget), first

    def _can_resume(self, round: int) -> bool:
        stored = self._checkpoints.load(round)
        return stored is not None and stored[0]["seed"] == self._seed

    def _round(self, start: Start, model: SiteModel, round: int) -> Steps[None]:
        sent, totals = yield from self._first_sum(model, round)
        algorithm, count = model.algorithm, totals["trained"][0]
        weight, divisor = sent["trained"][0], count
        if not algorithm.weighs_by_examples:
            weight, divisor = 1, len(self._job.sites)
        means = {key: totals[key] / count for key in model.keys_of(Role.AVERAGED)}
        for key, group in algorithm.updated.items():
            if algorithm.layout.is_small:
                means[key] = totals[key] / divisor
                continue
            means[key], steps = sent[key], words.steps_for(totals[key])
            words.scale(group, means[key], weight / steps)
            for piece in words.pieces(means[key], 2 * words.PIECE):
                words.unpack((yield self._share(words.pack(piece))), out=piece)
            words.scale(group, means[key], steps / divisor)
        model.step(means, round)
        self._history.append({"round": round, **_means(totals["trained"], self._job.metrics, "")})
        if round in self._job.models:
            path = model_file(self._checkpoints.folder, round)
            weights = model.weights(start.published)
            save_model(path, weights)
            digest = digest_of_arrays(flatten_weights(weights, "The model")[0])
            self._models.append({"round": round, "file": path.name, "digest": digest})

    def _first_sum(self, model: SiteModel, round: int) -> Steps[tuple[Arrays, Arrays]]:
        """Sums the metrics and buffers; and a small model's update, or else its tensors' ranges."""
        (sent, mine), algorithm = self._contribution(model, round), model.algorithm
        shared = {key: model.variables[key] for key in algorithm.shared.vectors}
        mine["digest"] = _digest_as_numbers(shared)
        totals = yield from self._sum(mine)
        self._check_same(mine, totals, "models. All need the same release of fedcomp")
        self._checkpoints.forget_before(round)  # Every site has added its part, so has saved it.
        if "evaluated" in totals:
            self._history[-1] |= _means(totals["evaluated"], self._job.evaluation, "eval_")
        return sent, totals

    def _contribution(self, model: SiteModel, round: int) -> tuple[Arrays, Arrays]:
        """The last model's scores and what training it gives; and their part of the first sum."""
        job, checkpoints, algorithm = self._job, self._checkpoints, model.algorithm
        changing = [*algorithm.shared.vectors, *algorithm.kept.vectors]
        if stored := checkpoints.load(round):
            fields, arrays = stored
            self._history, self._models = fields["history"], fields["models"]
            for key in changing:
                model.variables[key][:] = arrays.pop(key)
            sent = {key.removeprefix(_SENT): array for key, array in arrays.items()}
            return sent, _first_parts(model, sent)
        sent, run = {}, hashlib.sha256(checkpoints.secret).hexdigest()[:32]
        with checkpoints.preparing(round) as was_cut_short:
            if job.evaluate and round > 1:
                sent["evaluated"] = np.array(model.evaluate())
            if round <= job.rounds:
                if job.privacy and was_cut_short:
                    refund(self._budget, run, round)
                update, numbers = model.train(round, run)
                sent |= {**update, "trained": np.array(numbers)}
            parts = _first_parts(model, sent)
            for part in parts.values():  # Once saved, a fault would come back in every run.
                words.check_wide(part)
            arrays = {key: model.variables[key] for key in changing}
            arrays |= {_SENT + key: array for key, array in sent.items()}
            fields = {"seed": self._seed, "history": self._history, "models": self._models}
            checkpoints.save(round, fields, arrays)
        return sent, parts

    def _sum(self, parts: Mapping[str, Array]) -> Steps[Arrays]:
        encoded = words.encode_wide(np.concatenate([*parts.values()], dtype=np.float64))
        for piece in words.pieces(encoded):
            piece[:] = yield self._share(piece)
        ends = np.cumsum([len(part) for part in parts.values()])
        return dict(zip(parts, np.split(words.decode_wide(encoded), ends[:-1]), strict=True))

    def _share(self, share: Array) -> Share:
        self._sums += 1
        return Share(share, digest_of((self._sums, len(share), self._finished)), self._finished)

    def _in_my_place(self, number: float) -> Array:
        return np.array([number if site == self._site else 0 for site in self._job.sites], float)

    def _check_same(self, mine: Arrays, totals: Arrays, what: str) -> None:
        if (totals["digest"] != len(self._job.sites) * mine["digest"]).any():
            raise _DisagreementError(f"The sites have different {what}.")


def _first_parts(model: SiteModel, sent: Arrays) -> Arrays:
    algorithm = model.algorithm
    parts: Arrays = {k: _with_flags(sent[k]) for k in ("trained", "evaluated") if k in sent}
    if "trained" in sent:
        count = sent["trained"][0]
        weight = count if algorithm.weighs_by_examples else 1
        parts |= {key: sent[key].astype(np.float64) * count for key in model.keys_of(Role.AVERAGED)}
        for key, group in algorithm.updated.items():
            if algorithm.layout.is_small:
                parts[key] = sent[key] * weight
            else:
                parts[key] = words.ranges_of(group, sent[key], weight)
    return parts


def _with_flags(numbers: Array) -> Array:
    """A metric that cannot be summed goes as 0 and a flag, so nobody learns whose it was."""
    count, metrics = numbers[:1], numbers[1:]
    fits = words.fits_wide(metrics)
    return np.concatenate([count, np.where(fits, metrics, 0), ~fits])


def _as_numbers(digest: bytes) -> Array:
    return np.frombuffer(digest, "<u4").astype(np.float64)


def _digest_as_numbers(arrays: Arrays) -> Array:
    return _as_numbers(bytes.fromhex(digest_of_arrays(arrays)))


def _means(totals: Array, names: Sequence[str], prefix: str) -> dict[str, Any]:
    """JSON has no NaN, so a flagged metric is None."""
    count, (sums, flags) = float(totals[0]), totals[1:].reshape(2, len(names)).tolist()
    means = {
        prefix + name: None if flag else total / count
        for name, total, flag in zip(names, sums, flags, strict=True)
    }
    return {**means, f"{prefix}num_examples": int(count)}
