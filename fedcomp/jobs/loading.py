"""Imports a job's code, and makes its starting weights. A site does so only once it approves."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import json
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.jobs import bundle
from fedcomp.jobs.file import Job
from fedcomp.learning.algorithm import Algorithm
from fedcomp.learning.arrays import Arrays
from fedcomp.learning.builders import layout_of
from fedcomp.learning.control_variates import Scaffold, check_takes_correction
from fedcomp.learning.groups import Role
from fedcomp.learning.models import NPModelLocator
from fedcomp.learning.randomness import seeding_python_and_numpy, seeding_torch
from fedcomp.learning.recipe import MAX_EXAMPLES
from fedcomp.learning.torch_models import TorchTrainer
from fedcomp.learning.trainers import Trainer
from fedcomp.learning.weights import flatten_weights


@attrs.frozen(eq=False)
class Code:
    """`folder` has the job's files."""

    folder: Path
    train: Callable[..., Any]
    evaluate: Callable[..., Any] | None
    start: Callable[..., Any] | None


@contextlib.contextmanager
def imported(job: Job, folder: Path) -> Iterator[Code]:
    """Its modules are forgotten afterwards, so that another job can have the same names."""
    packages = {bundle.module_of(name).partition(".")[0] for name in job.source}
    if taken := sorted(packages & sys.modules.keys()):
        raise fc.InvalidValueError(f"Rename the job's module {taken[0]}: another has that name.")

    def find(name: str | None) -> Any:
        if name is None:
            return None
        module, _, attribute = name.partition(":")
        found = importlib.import_module(module)
        for part in attribute.split("."):
            found = getattr(found, part, None)  # type: ignore[assignment]
        if not callable(found):
            raise fc.InvalidValueError(f"The job names {name}, which is no function of its code.")
        return found

    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield _checked(job, Code(folder, *map(find, (job.train, job.evaluate, job.start))))
    finally:
        sys.path.remove(str(folder))
        for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
            del sys.modules[name]


def _checked(job: Job, code: Code) -> Code:
    if job.privacy and not isinstance(code.train, TorchTrainer):
        raise fc.TypeMismatchError(
            "[privacy] needs each example's own gradient, so `train` is a torch_trainer."
        )
    if not (isinstance(code.train, Trainer) or job.start or job.weights):
        raise fc.InvalidValueError("`train` is no trainer, so [job] needs `start` or `weights`.")
    if job.algorithm == Scaffold.name:
        check_takes_correction(code.train)
    return code


@contextlib.contextmanager
def naming_its_line(folder: Path, *, with_text: bool) -> Iterator[None]:
    """An error's own text can quote a patient's values, so a real site does not log it."""
    try:
        yield
    except (fc.FedcompError, MemoryError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frames_of_job = [each for each in frames if Path(each.filename).is_relative_to(folder)]
        frame = (frames_of_job or frames)[-1]
        place = f"{frame.filename.removeprefix(f'{folder}/')}:{frame.lineno}"
        text = f": {error}" if with_text or isinstance(error, ImportError) else "."
        raise fc.ExecutionError(
            f"The job failed at {place} with {type(error).__name__}{text}"
        ) from (error if with_text else None)


def digest_of_arrays(arrays: Mapping[str, Any]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
    return digest.hexdigest()


@attrs.frozen(eq=False)
class Start:
    """`pretrained` is the digest of the tensors that the code did not draw at random.

    It is None if each of those is all one number, as a new layer's bias is. The analyst gets the
    weights that are `published`. The others are local, or known already.
    """

    algorithm: Algorithm
    pretrained: str | None
    published: list[str]


def make_start(job: Job, code: Code, seed: int) -> Start:
    given: Arrays = {}
    if job.weights:
        model = NPModelLocator(code.folder, {"": job.weights}).locate_model("")
        given, structure = flatten_weights(model.weights, job.weights)
        del model
    drawn, pretrained = set[str](), None
    if not code.start and not isinstance(code.train, Trainer):
        arrays = given
    else:
        build = functools.partial(_built, code)
        other = {n: digest_of_arrays({n: a}) for n, a in build(seed + 1)[0].items()}
        arrays, structure = build(seed)
        for name, array in given.items():
            if name not in arrays or arrays[name].shape != array.shape:
                raise fc.TypeMismatchError(f"{name!r} in {job.weights} does not fit the model.")
        made = {name: array for name, array in arrays.items() if name not in given}
        drawn = {name for name in made if digest_of_arrays({name: made[name]}) != other.get(name)}
        fixed = {name: array for name, array in made.items() if name not in drawn}
        if any((array != array.flat[:1]).any() for array in fixed.values()):
            pretrained = digest_of_arrays(fixed)
        arrays |= {name: array.astype(arrays[name].dtype) for name, array in given.items()}
        del made, fixed
    patterns = dict(job.patterns)
    if job.privacy and isinstance(code.train, Trainer):
        patterns["frozen"] = [*patterns["frozen"], *code.train.buffers()]
    layout = layout_of(code.train, structure.restore(arrays), patterns, MAX_EXAMPLES)
    published = layout.names(Role.STEPPED, Role.AVERAGED)
    published += [name for name in layout.names(Role.FROZEN) if name in drawn]
    kind = Scaffold if job.algorithm == Scaffold.name else Algorithm
    return Start(kind(layout, job.optimizer), pretrained, published)


def _built(code: Code, seed: int) -> tuple[Arrays, Any]:
    random = np.random.default_rng(seed)
    has_torch = isinstance(code.train, TorchTrainer) or "torch" in sys.modules
    with (seeding_torch if has_torch else seeding_python_and_numpy)(random):
        if code.start:
            return flatten_weights(code.start(random), "What `start` returns")
        assert isinstance(code.train, Trainer)
        return flatten_weights(code.train.weights_of_another_build(), "The model")
