"""Makes one regression of those that were fitted to each imputation.

It goes through their parts side by side. An estimate that has a standard error is pooled by
Rubin's rules, a test is combined, and any other number is averaged.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.analytics.methods.inference import Test
from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.regress.imputed import rubin
from fedcomp.analytics.methods.regress.results import COLLINEAR, SUPPRESSED, Regression, Term
from fedcomp.analytics.models.model import INTERCEPT
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.counts import Count, Counts
from fedcomp.analytics.queries.rows import Patients
from fedcomp.analytics.queries.steps import Steps, ask, each
from fedcomp.analytics.rules.figures import Figure
from fedcomp.core.errors import InvalidValueError
from fedcomp.expressions.nodes import Node
from fedcomp.expressions.sources import all_of, columns_in

# What an `se` can be the error of. Any other error is called after its figure, as theta_se is.
_ESTIMATES = ("coef", "mean", "difference")
# These belong to one set of values, and have no meaning as an average.
_NOT_POOLED = ("log_likelihood", "lr_test", "calibration")

_Counted = tuple[Patients, tuple[Node, ...], tuple[Node, ...]]


def _bare(value: Any) -> Any:
    return _bare(value.value) if isinstance(value, Figure) else value


def _marks(value: Any) -> tuple[Count, ...]:
    return (*value.counts, *_marks(value.value)) if isinstance(value, Figure) else ()


def _disagreement() -> InvalidValueError:
    return InvalidValueError(
        "The imputations give models with different terms, since a level has very few patients. "
        "Join it to another."
    )


def pool(bound: Bound, fits: Sequence[Regression], changed: frozenset[str]) -> Steps[Regression]:
    """`changed` names the columns that were imputed."""
    first: Regression = _bare(fits[0])
    if any([*_bare(fit).terms] != [*first.terms] for fit in fits):
        raise _disagreement()
    # As in mice, where the fit's own tests are normal ones.
    rows = first.outcomes.events if first.follow_up and first.outcomes else bound.size
    pooler = _Pooler(bound, changed, max(int(rows or 0) - len(first.terms), 1))
    pooler.pooled(fits)
    counting = {key: ask(Counts(key[0], [all_of(key[1] + key[2])])) for key in pooler.recorded}
    for key, [[count]] in (yield from each(counting)).items():
        pooler.recorded[key] = Count(count, count.patients, *key)
    pooled: Regression = pooler.pooled(fits)
    return pooled


class _Pooler:
    """The rules can judge only counts of the sites' real values, so those replace the imputed.

    Its first pass finds out which have to be `recorded`.
    """

    def __init__(self, bound: Bound, changed: frozenset[str], dof: int) -> None:
        self._limits, self._changed, self._dof = bound.limits, changed, dof
        self.recorded: dict[_Counted, Count] = {}

    def pooled(self, values: Sequence[Any]) -> Any:
        first = values[0]
        if any(isinstance(value, Figure) for value in values):
            return self._marked(self.pooled([*map(_bare, values)]), values)
        if any(value is None for value in values):
            return None
        if isinstance(first, Count):
            return self._count(first)
        if isinstance(first, Test):
            return self._test(values)
        if isinstance(first, Term):
            return self._term(values)
        if isinstance(first, Regression):
            return self._regression(values)
        if attrs.has(type(first)):
            return type(first)(**self._parts([attrs.asdict(v, recurse=False) for v in values]))
        if isinstance(first, Mapping):
            shared = (key for key in first if all(key in value for value in values))
            return {key: self.pooled([value[key] for value in values]) for key in shared}
        if isinstance(first, (list, tuple)) and all(len(value) == len(first) for value in values):
            return type(first)(map(self.pooled, zip(*values, strict=True)))
        if all(value == first for value in values):
            return first
        if isinstance(first, bool):
            return all(values)
        if isinstance(first, (int, float)):
            average = float(rubin.mean(np.array(values, np.float64)))
            return round(average) if all(isinstance(each, int) for each in values) else average
        raise _disagreement()

    def _count(self, count: Count) -> Count:
        if not any(columns_in(node) & self._changed for node in count.conditions + count.ranges):
            return count
        found = self.recorded.setdefault((count.among, count.conditions, count.ranges), count)
        found.gives_way = max(found.gives_way, count.gives_way)
        return found

    def _marked(self, value: Any, like: Sequence[Any]) -> Any:
        """A figure that would give away a thin count in any imputation is hidden."""
        marks = [count for each in like for count in _marks(each)]
        counts = {(each.among, each.conditions, each.ranges): each for each in marks}
        is_hidden = any(map(self._limits.is_thin, marks))
        return Figure(None if is_hidden else value, (*map(self._count, counts.values()),))

    def _parts(self, wholes: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        columns = {k: [w[k] for w in wholes] for k in wholes[0] if all(k in w for w in wholes)}
        found = {k: None if k in _NOT_POOLED else self.pooled(v) for k, v in columns.items()}
        dof = min(filter(None, map(_bare, columns.get("dof", ()))), default=self._dof)
        dofs = []
        for key in (key for key in columns if key == "se" or key.endswith("_se")):
            if isinstance(_bare(found[key]), (float, list)):
                dofs += self._by_rubin(key, columns, found, dof)
        if dofs and "se" in columns and "dof" in columns:
            found["dof"] = min(dofs) if "fmi" in columns else max(math.floor(min(dofs)), 1)
        return found

    def _by_rubin(
        self, key: str, columns: Mapping[str, list[Any]], found: dict[str, Any], dof: float
    ) -> list[float]:
        """Mends an error in `found`, and gives its degrees of freedom."""
        name = key.removeprefix("log_").removesuffix("_se")
        name = next((each for each in _ESTIMATES if each in columns), key) if key == "se" else name
        if name == key or _bare(found.get(name)) is None:
            found[key] = None
            return []
        estimates, errors = (np.array([*map(_bare, columns[k])], np.float64) for k in (name, key))
        is_log = key.startswith("log_")
        estimates = algebra.log(estimates) if is_log else estimates
        if estimates.ndim > 1:
            pairs = zip(estimates.T, errors.T, strict=True)
            found[key] = self._marked([rubin.pool(*pair, dof).se for pair in pairs], columns[key])
            return []
        pooled = rubin.pool(estimates, errors, dof)
        found[key] = self._marked(pooled.se, columns[key])
        if is_log:
            found[name] = self._marked(float(algebra.exp(np.array(pooled.value))), columns[name])
        if "fmi" in columns:
            found["fmi"] = self._marked(pooled.fmi, columns[key])
        return [] if math.isnan(pooled.dof) else [pooled.dof]

    def _test(self, tests: Sequence[Test]) -> Test | None:
        """One can hold others, as that of proportional hazards does."""
        if (combined := rubin.combined_test(tests, self._dof)) is None:
            return None
        figures = attrs.asdict(combined)
        names = [name for name in attrs.fields_dict(type(tests[0])) if name not in figures]
        others = [{name: getattr(test, name) for name in names} for test in tests]
        return type(tests[0])(**figures, **self._parts(others))

    def _term(self, terms: Sequence[Term]) -> Term:
        """It has no estimate if it has none in any one imputation."""
        problems = [term.problem for term in terms]
        problem = self._marked(next(filter(None, map(_bare, problems)), None), problems)
        others = [attrs.asdict(term, recurse=False) | {"problem": None} for term in terms]
        return Term(**self._parts(others) | {"problem": problem})

    def _regression(self, fits: Sequence[Regression]) -> Regression:
        """Joint tests are made afresh, from the estimates and their covariance."""
        pooled = Regression(**self._parts([attrs.asdict(fit, recurse=False) for fit in fits]))
        coefs = [[term.estimate.coef for term in fit.terms.values()] for fit in fits]
        estimates = np.array([[*map(_bare, row)] for row in coefs], np.float64)
        within = np.array([[*map(_bare, row)] for row in pooled.covariance], np.float64)
        terms = [*pooled.terms.values()]
        dof = min(filter(None, (t.estimate.dof for t in fits[0].terms.values())), default=self._dof)
        marked = self._marked(True, [coef for row in coefs for coef in row])

        def guard(value: Any) -> Any:
            return attrs.evolve(marked, value=marked.value and value)

        def test(variables: Collection[str]) -> Any:
            places = [
                place
                for place, term in enumerate(terms)
                if term.variable in variables and _bare(term.problem) not in (COLLINEAR, SUPPRESSED)
            ]
            block = within[np.ix_(places, places)]
            return guard(rubin.joint_test(estimates[:, places], block, dof))

        measures = self._parts([fit.measures for fit in fits])
        return attrs.evolve(
            pooled,
            measures={key: value for key, value in measures.items() if key not in _NOT_POOLED},
            covariance=[[*map(guard, row)] for row in (within + rubin.between(estimates)).tolist()],
            joint_tests={name: test([name]) for name in pooled.joint_tests},
            wald_test=test({term.variable for term in terms} - {INTERCEPT}),
        )
