"""What is particular to one job at one site: whether its data fit, and what deserves a question."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping

import attrs
import numpy as np

from fedcomp.analytics.rules.limits import MIN_CLIENTS
from fedcomp.core.errors import FedcompError, InvalidValueError
from fedcomp.core.formatting import counted
from fedcomp.core.sources import DataSource
from fedcomp.deployment.trust.kit import Kit
from fedcomp.jobs import bundle
from fedcomp.jobs.checkpoints import state_folder
from fedcomp.jobs.file import Job
from fedcomp.jobs.training import read_inputs
from fedcomp.learning import site_budget
from fedcomp.tables.schema import Schema
from fedcomp.tables.source import ArraySource, TableSource

# Training needs none of these. They are a help to a reader, and no fence: code can hide its use.
_REACHING_OUT = {
    "reach the network": (
        *("socket", "ssl", "http", "urllib", "urllib3", "requests", "httpx", "aiohttp", "grpc"),
        *("smtplib", "ftplib", "asyncio", "boto3", "paramiko", "wandb", "mlflow", "push_to_hub"),
    ),
    "run code that is not shown here": (
        *("subprocess", "multiprocessing", "ctypes", "cffi", "importlib", "runpy", "builtins"),
        *("pickle", "marshal", "dill", "joblib", "cloudpickle", "eval", "exec", "compile"),
        *("__import__", "trust_remote_code", "allow_pickle", "weights_only"),
    ),
    "read or write this site's files, or change fedcomp": ("os", "sys", "shutil", "open"),
}
_ATTRIBUTES = ("push_to_hub",)


@attrs.frozen
class JobFindings:
    """`rows` is None if there are `problems`. `most_rows` of one patient is None with no `id`."""

    rows: int | None
    most_rows: int | None
    budget: site_budget.SiteBudget | None
    problems: list[str]
    flags: list[str]


def examine_job(job: Job, kit: Kit, source: DataSource) -> JobFindings:
    rows, most_rows, problems, folder = None, None, [], state_folder(kit.folder)
    try:
        rows = len(next(iter(read_inputs(job, source).values())))
        most_rows = _most_rows(job.id, source) if job.id else None
    except FedcompError as error:
        problems.append(error.message)
    budget = site_budget.budget_in(folder)
    flags = [*_of_settings(job, rows, most_rows, has_budget=bool(budget)), *_of_source(job.source)]
    return JobFindings(rows, most_rows, budget, problems, flags)


def _most_rows(name: str, source: DataSource) -> int:
    if isinstance(source, TableSource):
        ids = source.own_reader(Schema({"id": name})).levels(name).codes
    elif isinstance(source, ArraySource) and name in (arrays := source.load()):
        ids = arrays[name]
    else:
        raise InvalidValueError(f"The job's id is {name!r}, and the data set has no such array.")
    return int(np.unique(ids, axis=0, return_counts=True)[1].max())


def _of_settings(
    job: Job, rows: int | None, most_rows: int | None, *, has_budget: bool
) -> Iterator[str]:
    if len(job.sites) < MIN_CLIENTS:
        yield f"It has {counted(len(job.sites), 'site')}, so a sum hides little of this site's."
    if job.seed is not None:
        yield (
            "It sets `seed`, so the analyst can repeat this site's random draws, and could "
            "subtract any noise that the code itself adds."
        )
    if job.id in job.inputs:
        yield f"Its code is given the patients' ids, {job.id!r}."
    if not job.privacy:
        if has_budget:
            yield "This site keeps a privacy budget, and with no [privacy] this job escapes it."
        return
    if (delta := job.privacy["delta"]) * (rows or 0) >= 1:
        yield f"Its delta of {delta:g} is at least one in this site's rows, which protects little."
    if job.evaluate:
        yield "Its `evaluation` has no noise, so epsilon does not cover the rows that it scores."
    if most_rows and most_rows > 1:
        yield (
            f"Its epsilon protects a row, not a patient, and a patient has up to {most_rows} rows "
            "here. Such a patient has far less protection."
        )


def imports_of(source: Mapping[str, str]) -> list[str]:
    """The libraries that the source imports, even inside a function."""
    found = set()
    for name, text in source.items():
        for node in ast.walk(bundle.syntax_of(name, text)):
            found |= {*_imported_by(node)}
    return sorted(found - {bundle.module_of(name).partition(".")[0] for name in source})


def _imported_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Import(names):
            return [alias.name.partition(".")[0] for alias in names]
        case ast.ImportFrom(str(module), _, 0):
            return [module.partition(".")[0]]
    return []


def _of_source(source: Mapping[str, str]) -> Iterator[str]:
    for name, text in source.items():
        lines: dict[str, int] = {}
        for node in ast.walk(bundle.syntax_of(name, text)):
            for word in _words_of(node):
                lines.setdefault(word, getattr(node, "lineno", 0))
        for danger, words in _REACHING_OUT.items():
            if found := [f"`{word}` at line {lines[word]}" for word in words if word in lines]:
                yield f"{name} uses {', '.join(found)}, which can {danger}."


def _words_of(node: ast.AST) -> list[str]:
    """`model.eval()` and `model.compile()` are ordinary, so most attributes do not count."""
    match node:
        case ast.Name(word) | ast.keyword(str(word)):
            return [word]
        case ast.Attribute(_, word) if word in _ATTRIBUTES:
            return [word]
    return _imported_by(node)
