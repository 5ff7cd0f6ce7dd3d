"""The analyst's side of a job: at real sites, on files that are here, or on made-up ones."""

from __future__ import annotations

import functools
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.analytics.engine.remote import connected
from fedcomp.jobs import bundle, results
from fedcomp.jobs.file import Job
from fedcomp.jobs.program import run_locally
from fedcomp.learning.files import replacing
from fedcomp.tables import open_source

DEFAULT_SUMS = "masks"
REHEARSED_ROUNDS, REHEARSED_ROWS = 2, 40
_WORDS = ("made", "up", "text", "about", "no", "patient", "at", "all")


def run_job(
    job: Job,
    folder: Path,
    out: Path,
    *,
    kit: str | Path | None = None,
    files: Mapping[str, str | Path] = {},
    sums: str | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """Runs it with a server's `kit`, or else on each site's file. `folder` has the job's files.

    Returns what it writes in results.json. Nothing in `out` changes unless all went well.
    """
    sums = sums or DEFAULT_SUMS

    def on_sum(_: int, finished: Sequence[str]) -> None:
        progress(f"{finished[0][:9]} of {job.rounds} rounds done" if finished else "starting")

    _check_out(job, folder, out, is_local=kit is None)
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".models-", dir=out) as scratch:

        def files_of(figures: bytes) -> list[Callable[[bytes], None]]:
            paths = results.models_of(figures, Path(scratch))
            return [functools.partial(_write, path) for path in paths]

        if kit is None:
            if {*files} != {*job.sites}:
                raise fc.InvalidValueError(
                    f"The job's sites are {', '.join(job.sites)}. Give each a file, as SITE=FILE."
                )
            sources = {site: open_source(path, site=site) for site, path in files.items()}
            content = json.loads(
                run_locally(job, folder, sources, Path(scratch), sums=sums, on_sum=on_sum)
            )
        else:
            with connected(kit, progress) as sites:
                ran = sites.relay(
                    {"job": job.document, "sums": sums},
                    len(job.sites),
                    kind="job",
                    digest=job.digest,
                    sites=job.sites,
                    on_sum=on_sum,
                    attached=bundle.contents_of(folder, job.attached),
                    files_of=files_of,
                )
            signed = {"figures": ran.figures.decode(), **(ran.signed or {})}
            content = {**json.loads(ran.figures), "signed": signed}
        for listed in content["models"]:
            results.check_model(Path(scratch), listed)
        for listed in content["models"]:
            Path(scratch, listed["file"]).replace(out / listed["file"])
    _write(out / results.FILE, json.dumps(content, indent=2).encode() + b"\n")
    return dict(content)


def _check_out(job: Job, folder: Path, out: Path, *, is_local: bool) -> None:
    written = [out / results.FILE, *(results.model_file(out, round) for round in job.models)]
    carried = {(folder / name).resolve() for name in job.attached}
    if path := next((each for each in written if each.resolve() in carried), None):
        raise fc.InvalidValueError(f"{path} is one of the job's own files. Name another --out.")
    if is_local and written[0].is_file() and b'"signatures"' in written[0].read_bytes():
        raise fc.InvalidValueError(f"{out} has results that sites signed. Name another --out.")


def _write(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def rehearse(
    job: Job, folder: Path, out: Path, *, seed: int, rows: int | None, **options: Any
) -> dict[str, Any]:
    """Runs the first rounds on made-up rows, which it writes in `out`/data."""
    random, files = np.random.default_rng(seed), {}
    for index, site in enumerate(job.sites, 1):
        arrays = {n: _made_up(t, rows or REHEARSED_ROWS, random) for n, t in job.inputs.items()}
        files[site] = out / "data" / f"made-up-{index}.npz"
        with replacing(files[site]) as file:
            np.savez(file, **arrays)
    rounds, title = min(job.rounds, REHEARSED_ROUNDS), f"REHEARSAL on made-up data: {job.title}"
    short = attrs.evolve(job, rounds=rounds, models=(rounds,), title=title)
    return run_job(short, folder, out, files=files, **options)


def _made_up(spec: fc.TensorType, rows: int, random: np.random.Generator) -> Any:
    """Whole numbers are 0 or 1, which any label or token can be."""
    shape = (rows, *(size or 0 for size in (spec.shape or ())[1:]))
    if spec.dtype.kind == "f":
        return random.random(shape).astype(spec.dtype)
    if spec.dtype.kind in "biu":
        return random.integers(2, size=shape).astype(spec.dtype)
    texts = [" ".join(random.choice(_WORDS, 6)) for _ in range(np.prod(shape))]
    return np.array(texts, "S").reshape(shape)
