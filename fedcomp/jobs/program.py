"""A job's `Training` as the program of a run: in a site's worker, or for each site in turn."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import fedcomp as fc
from fedcomp.analytics.engine import summing
from fedcomp.analytics.engine.remote import check_succeeded
from fedcomp.analytics.engine.run import Share
from fedcomp.core.sources import DataSource, Notice
from fedcomp.jobs import bundle
from fedcomp.jobs.checkpoints import Checkpoints
from fedcomp.jobs.file import Job, parse_job
from fedcomp.jobs.loading import imported, naming_its_line
from fedcomp.jobs.results import models_of
from fedcomp.jobs.training import Steps, Training, read_inputs
from fedcomp.learning.arrays import Array
from fedcomp.learning.files import locked


def _advance(steps: Steps[bytes], total: Any) -> Share | bytes:
    try:
        return steps.send(total)
    except StopIteration as end:
        return bytes(end.value)


class SiteProgram:
    """Runs in a worker of its own, whose end also ends the import and frees the lock."""

    def __init__(
        self,
        source: DataSource,
        *,
        document: dict[str, Any],
        site: str,
        code: str,
        checkpoints: str,
        budget: str,
    ) -> None:
        os.umask(0o077)
        job, self._source, self._folder = parse_job(document), source, Path(code)
        self._held = contextlib.ExitStack()
        try:
            self._held.enter_context(locked(Path(checkpoints, "run"), wait=False))
        except BlockingIOError:
            raise fc.ExecutionError("Another run of this job is under way here.") from None
        data, kept = read_inputs(job, source), Checkpoints(Path(checkpoints))
        with naming_its_line(self._folder, with_text=False):
            loaded = self._held.enter_context(imported(job, self._folder))
        self._steps = Training(job, site, loaded, data, kept, Path(budget)).steps()

    def step(self, total: Array | None) -> Share | bytes:
        with naming_its_line(self._folder, with_text=False):
            return _advance(self._steps, total)

    def take_warnings(self) -> list[Notice]:
        return self._source.take_warnings()


def run_locally(
    job: Job,
    folder: Path,
    sources: Mapping[str, DataSource],
    out: Path,
    *,
    sums: str | None,
    on_sum: Callable[[int, tuple[str, ...]], None],
) -> bytes:
    """Plays every site in this process, with the same sums.

    `folder` has the job's files, and the models go in `out`.
    """
    with tempfile.TemporaryDirectory(prefix="fedcomp-job-") as scratch:
        copy, states = (
            Path(scratch, "code"),
            [Path(scratch, str(n)) for n, _ in enumerate(job.sites)],
        )
        bundle.unpack(copy, job.source, job.attached, bundle.contents_of(folder, job.attached))
        data = [read_inputs(job, sources[site]) for site in job.sites]
        with naming_its_line(copy, with_text=True), imported(job, copy) as code:
            sites = [
                Training(job, site, code, inputs, Checkpoints(state), state)
                for site, inputs, state in zip(job.sites, data, states, strict=True)
            ]
            programs = [site.steps() for site in sites]

            def advance(total: Array | None) -> list[Array] | bytes:
                made = [_advance(program, total) for program in programs]
                if (found := sites[0].pretrained) != job.pretrained:
                    raise fc.InvalidValueError(_describe_unlisted(found))
                if isinstance(made[0], bytes):
                    return made[0]
                on_sum(0, made[0].finished)
                return [share.words for share in made if isinstance(share, Share)]

            results = summing.add_up_locally(advance, len(job.sites), sums)
        check_succeeded(results)
        for model in models_of(results, states[0]):
            shutil.move(model, out)
        return results


def _describe_unlisted(digest: str | None) -> str:
    if digest is None:
        return "The code starts from no pretrained weights. Take `pretrained` out of [job]."
    return (
        "The code starts from weights that it does not draw at random, and an approval must bind "
        f'them. If they are the ones that you mean, put this in [job]:\npretrained = "{digest}"'
    )
