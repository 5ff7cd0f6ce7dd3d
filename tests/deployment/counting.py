"""A program for runs that is no study: it adds up a column, and then the squares about its mean."""

import json
from types import SimpleNamespace

import numpy as np

from fedcomp.analytics.engine import summing
from fedcomp.tables import load_schema


def plan_for(length, sums):
    return summing.plan_of_sum(length, 3, sums)


class Counting:
    def __init__(self, source, width, fails):
        self._values = source.reader(load_schema(None)).numbers("value").astype(np.int64)
        self._width, self._fails, self._totals = width, fails, []

    def step(self, total):
        if total is None:
            return self._share([len(self._values), self._values.sum()])
        self._totals.append(total[:2].tolist())
        (count, whole), *rest = self._totals
        if self._fails:
            raise KeyError(whole)
        if rest:
            return json.dumps({"squares": rest[0][0]}).encode()
        return self._share([((self._values - whole // count) ** 2).sum()], "mean")

    def _share(self, words, *finished):
        words = np.pad(np.array(words, np.int64), (0, self._width - len(words)))
        return SimpleNamespace(words=words, digest=repr(self._totals).encode(), finished=finished)

    def take_warnings(self):
        return []


class Admitted:
    kind = "study"
    digest, alternatives, sites = "ab" * 32, (), ("A", "B", "C")
    data_name, tables, imports, entry = "x", (), (), f"{__name__}:Counting"

    def __init__(self, kit, policy, request, preferred, attached):
        self._request = json.loads(request)

    def files_of(self, results):
        return ()

    def commit_to(self, data):
        return bytes(32)

    def check_in_force(self, data):
        pass

    def start(self, commitments, seed):
        return {key: self._request[key] for key in ("width", "fails")}

    def pin(self, commitments):
        pass

    def summing(self, words):
        length = summing.padded_length(words)
        return length, plan_for(length, self._request["sums"])


def run(context, sums="masks", width=2, fails=False, on_sum=lambda *_: None):
    return context._run_at_sites(
        request=json.dumps({"sums": sums, "width": width, "fails": fails}).encode(),
        digest=Admitted.digest,
        sites=Admitted.sites,
        plan_for=lambda length: plan_for(length, sums),
        progress=lambda _: None,
        on_sum=on_sum,
    )
