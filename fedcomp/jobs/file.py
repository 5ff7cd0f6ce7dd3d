"""A job file, with the code and the files that it names. Nothing here runs that code."""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.jobs import bundle
from fedcomp.learning.arrays import check_whole, listed
from fedcomp.learning.optimizers import SGD, Adagrad, Adam, Optimizer, Yogi
from fedcomp.learning.privacy import check_clip_norm, check_epsilon_and_delta
from fedcomp.learning.scores import metric_bounds
from fedcomp.tables import documents as check
from fedcomp.tables.schema import read_document

VERSION = 1
ALGORITHMS = ("averaging", "scaffold")
PATTERNS = ("buffers", "local", "frozen")
_OPTIMIZERS: dict[str, Any] = {"sgd": SGD, "adam": Adam, "adagrad": Adagrad, "yogi": Yogi}
_TABLES = ("job", "inputs", "optimizer", "config", "schedule", "privacy", "outputs")
_SETTINGS = (
    *("version", "title", "sites", "data", "id", "code", "files", "train", "evaluate", "start"),
    *("weights", "pretrained", "seed", "rounds", "algorithm", *PATTERNS),
)
_PRIVACY = ("epsilon", "delta", "clip_norm")
_INPUT = re.compile(r"(str|bool|u?int(?:8|16|32|64)|float(?:16|32|64))(?:\[([1-9][0-9, ]*)\])?")
_MOST_ROUNDS, _MOST_NAMES, _LONGEST = 100_000, 1024, 2**21


@attrs.frozen(eq=False, slots=False, kw_only=True)
class Job:
    """`document` is the file with its `source`, and the digest of each file that is `attached`."""

    document: dict[str, Any]
    title: str
    sites: tuple[str, ...]
    data: str
    id: str | None
    inputs: dict[str, fc.TensorType]
    source: dict[str, str]
    attached: dict[str, str]
    train: str
    evaluate: str | None
    start: str | None
    weights: str | None
    pretrained: str | None
    seed: int | None
    rounds: int
    algorithm: str
    patterns: dict[str, list[str]]
    optimizer: Optimizer
    config: dict[str, Any]
    schedule: dict[str, list[Any]]
    privacy: dict[str, float] | None
    metrics: tuple[str, ...]
    evaluation: tuple[str, ...]
    models: tuple[int, ...]

    @functools.cached_property
    def digest(self) -> str:
        text = json.dumps(["fedcomp job", self.document], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def config_of(self, round: int) -> dict[str, Any]:
        return self.config | {name: values[round - 1] for name, values in self.schedule.items()}


def is_job(document: Mapping[str, Any]) -> bool:
    return "job" in document


def read_job(path: Path) -> Job:
    """Also reads what it names, from its folder."""
    document = read_document(path)[0]
    if bundle.SOURCE not in document:
        header = check.mapping(document.get("job"), "[job]")
        names = {key: listed(key, header.get(key, ())) for key in ("code", "files", "weights")}
        document |= bundle.gather(path.parent, names["code"], names["files"] + names["weights"])
    return parse_job(document)


def parse_job(document: Mapping[str, Any]) -> Job:
    """The document may be another party's. The order of its keys makes no difference."""
    try:
        text = json.dumps(document, sort_keys=True, allow_nan=False)
    except (TypeError, ValueError):
        raise fc.InvalidValueError("A job file holds no dates, and only finite numbers.") from None
    document = check.parse_json(text, "A job with its code", _LONGEST)
    header = check.mapping(document.get("job"), "[job]")
    if (version := header.get("version")) != VERSION or type(version) is not int:
        found = "has no version" if version is None else f"has version {version!r}"
        raise fc.FormatError(f"The job {found}, and this release reads `version = {VERSION}`.")
    check.mapping(header, "[job]", _SETTINGS)
    check.mapping(dict(document), "A job file", (*_TABLES, bundle.SOURCE, bundle.ATTACHED))
    tables = {name: check.mapping(document.get(name, {}), f"[{name}]") for name in _TABLES}
    outputs = check.mapping(tables["outputs"], "[outputs]", ("metrics", "evaluation", "models"))
    source, attached = bundle.checked(document)

    def word(key: str) -> str:
        return check.text(header.get(key), f"`{key}` in [job]")

    def optional(key: str) -> str | None:
        return word(key) if key in header else None

    check_whole("rounds", rounds := header.get("rounds", 0), 1)
    sites = check.texts(header.get("sites"), "`sites` in [job]", _MOST_NAMES)
    job = Job(
        document=dict(document),
        title=optional("title") or "",
        sites=tuple(sorted(unicodedata.normalize("NFC", site) for site in sites)),
        data=unicodedata.normalize("NFC", word("data")),
        id=optional("id"),
        inputs={name: _input_type(name, text) for name, text in tables["inputs"].items()},
        source=source,
        attached=attached,
        train=word("train"),
        evaluate=optional("evaluate"),
        start=optional("start"),
        weights=optional("weights"),
        pretrained=optional("pretrained"),
        seed=header.get("seed"),
        rounds=rounds,
        algorithm=check.choice(header.get("algorithm", ALGORITHMS[0]), "`algorithm`", ALGORITHMS),
        patterns={key: listed(key, header.get(key, ())) for key in PATTERNS},
        optimizer=_optimizer(tables["optimizer"]),
        config=tables["config"],
        schedule={k: check.items(v, f"`{k}`", _MOST_ROUNDS) for k, v in tables["schedule"].items()},
        privacy=_privacy(tables["privacy"]) if "privacy" in document else None,
        metrics=_metrics(outputs, "metrics"),
        evaluation=_metrics(outputs, "evaluation"),
        models=_models(outputs.get("models", [rounds]), rounds),
    )
    _check_as_a_whole(job)
    return job


def _input_type(name: str, text: Any) -> fc.TensorType:
    found = _INPUT.fullmatch(text) if isinstance(text, str) else None
    if not found:
        raise fc.InvalidValueError(
            f'`{name}` in [inputs] is the type of one row, such as "float32", "int32", "str" or '
            f'"uint8[28, 28]", not {text!r}.'
        )
    shape = [None, *map(int, re.findall("[0-9]+", found[2] or ""))]
    return fc.TensorType(str if found[1] == "str" else np.dtype(found[1]), shape)


def _optimizer(table: Mapping[str, Any]) -> Optimizer:
    kind = _OPTIMIZERS[check.choice(table.get("kind", "sgd"), "The optimizer's kind", _OPTIMIZERS)]
    options = check.mapping(dict(table), "[optimizer]", ("kind", *attrs.fields_dict(kind)))
    options.pop("kind", None)
    optimizer: Optimizer = kind(**{k: check.number(v, f"`{k}`") for k, v in options.items()})
    return optimizer


def _privacy(table: dict[str, Any]) -> dict[str, float]:
    check.mapping(table, "[privacy]", _PRIVACY)
    terms = {key: check.number(table.get(key), f"`{key}` in [privacy]") for key in _PRIVACY}
    check_epsilon_and_delta(terms["epsilon"], terms["delta"])
    check_clip_norm(terms["clip_norm"])
    return terms


def _metrics(outputs: Mapping[str, Any], key: str) -> tuple[str, ...]:
    names = check.texts(outputs.get(key, ()), f"`{key}` in [outputs]", _MOST_NAMES)
    if taken := [name for name in names if name.startswith("eval_")]:
        raise fc.InvalidValueError(f"Rename the metric {taken[0]!r}: `evaluation` adds 'eval_'.")
    return tuple(metric_bounds(names, None))


def _models(rounds: Any, last: int) -> tuple[int, ...]:
    rounds = check.items(rounds, "`models` in [outputs]", _MOST_NAMES)
    if not all(type(each) is int and 1 <= each <= last for each in rounds):
        raise fc.InvalidValueError(f"`models` in [outputs] lists rounds, from 1 to {last}.")
    return tuple(sorted(set(rounds)))


def _check_as_a_whole(job: Job) -> None:
    for name in filter(None, (job.train, job.evaluate, job.start)):
        module, _, attribute = name.partition(":")
        is_name = all(part.isidentifier() for part in attribute.split("."))
        if not is_name or module not in map(bundle.module_of, job.source):
            raise fc.InvalidValueError(
                f'{name!r} is not in the job\'s `code`. Name a function as in "model:train", and '
                'list its file, as in code = ["model.py"].'
            )
    if job.seed is not None:
        check_whole("seed", job.seed, 0)
    uneven = [name for name, values in job.schedule.items() if len(values) != job.rounds]
    faults = {
        f"A job has at most {_MOST_ROUNDS:,} rounds.": job.rounds > _MOST_ROUNDS,
        "`sites` in [job] names each site once.": not job.sites or _has_repeats(job.sites),
        '[inputs] lists what the code is given, as in age = "float32".': not job.inputs,
        f"In [schedule], {', '.join(uneven)} needs a value for each round.": uneven,
        "`weights` is one .npz or .safetensors file.": job.weights not in (None, *job.attached),
        "`evaluate` in [job] and `evaluation` in [outputs] go together.": (
            bool(job.evaluate) != bool(job.evaluation)
        ),
    }
    if job.privacy:
        faults |= {
            "With [privacy], training has no `metrics`: no noise would be on them.": job.metrics,
            "With [privacy], a site's draws are its secret. Leave out `seed`.": (
                job.seed is not None
            ),
            'With [privacy], the `algorithm` is "averaging".': job.algorithm != ALGORITHMS[0],
        }
    if fault := next((text for text, is_so in faults.items() if is_so), None):
        raise fc.InvalidValueError(fault)


def _has_repeats(ordered: Sequence[str]) -> bool:
    return any(first == second for first, second in itertools.pairwise(ordered))
