"""A server that departs from a run. `refused` needs the fixtures `hospitals` and `run`."""

import asyncio
import collections
import contextlib
import math

import attrs
import numpy as np
import pytest

import fedcomp as fc
from fedcomp.analytics.engine import summing
from fedcomp.crypto.masks import vectors
from fedcomp.deployment.proxies import TaskSender
from fedcomp.plans.payloads import Opaque
from tests.approval.support import SITES


class EnoughError(Exception):
    """Ends a run once a party has answered the request that matters. It holds what that gave."""


@contextlib.contextmanager
def switched_off(hospitals, *guards):
    (hospitals.folder / "off").write_text("\n".join(guards))
    try:
        yield
    finally:
        (hospitals.folder / "off").write_text("")


@pytest.fixture
def refused(hospitals, run):
    def check(reason, *guards, attack=run, by="US", without=(), told=None):
        """The guards `without` are off throughout, so that the one in question stands alone."""
        parties = (
            [by] if isinstance(by, str) else by
        )  # The first to refuse may stop the others' work.
        before = {name: len(hospitals.audit(name, "declined")) for name in parties}
        with switched_off(hospitals, *without), pytest.raises(fc.FedcompError, match=told):
            attack()
        reasons = [
            e["reason"] for n in parties for e in hospitals.audit(n, "declined")[before[n] :]
        ]
        assert any(reason in each for each in reasons), reasons
        if guards:
            with switched_off(hospitals, *without, *guards):
                return attack()

    return check


@pytest.fixture
def relay(monkeypatch):
    """Installs `change(send, name, task)`, which stands between the server and each party."""

    def install(change):
        original = TaskSender.ask

        async def ask(self, name, task, kinds, admit, limit):
            def send(changed):
                return original(self, name, changed, kinds, admit, math.inf)

            return await (change(send, name, task) if task.run else send(task))

        monkeypatch.setattr(TaskSender, "ask", ask)

    return install


def with_parts(task, parts):
    return attrs.evolve(task, run=attrs.evolve(task.run, parts=tuple(parts)))


def last(answer):
    if answer.refusal:
        return answer
    raise EnoughError(answer)


async def never():
    await asyncio.Event().wait()


def opens_a_total(name, task):
    return not name.startswith("keyholder") and task.round == 2


def with_total(task, change):
    """Applies `change` to the words of the masked total that the task brings."""
    [(key, total)] = [item for item in task.values.items() if item[1].kind == "masked total"]
    rounded = round(len(total.parts[0]) / 8 / 1024) * 1024
    for length in (rounded, rounded - 16):  # A job's, or a study's.
        [spec] = summing.plan_of_sum(length, 3, "masks").specs
        shape = spec.shape(len(SITES), 2)
        with contextlib.suppress(fc.CryptoError):
            count, [words] = shape.read(vectors.Kind.MASKED, *total.parts)
            break
    vector = vectors.Vector(shape, vectors.Kind.MASKED)
    vector.add([change(words.copy())])
    changed = Opaque(total.kind, (vector.finish(count),))
    return attrs.evolve(task, values={**task.values, key: changed})


def shifted(at, by):
    return lambda words: words + np.uint64(by) * (np.arange(len(words)) == at).astype(np.uint64)


def falsifying(relay, sites, number, change):
    """Changes the total of one sum of each run, on its way to these sites."""
    opened = collections.Counter()

    async def falsify(send, name, task):
        if name in sites and opens_a_total(name, task):
            opened[task.run.run, name] += 1
            if opened[task.run.run, name] == number + 1:
                task = with_total(task, change)
        return await send(task)

    relay(falsify)
