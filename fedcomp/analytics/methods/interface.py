"""What a kind of analysis is. docs/extending.md shows how to write one."""

from __future__ import annotations

import abc
import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import attrs

from fedcomp.analytics.methods import options
from fedcomp.analytics.notices import Notice
from fedcomp.analytics.queries.basis import Basis
from fedcomp.analytics.queries.counts import Count
from fedcomp.analytics.queries.rows import Patients
from fedcomp.analytics.queries.steps import Query, Steps
from fedcomp.analytics.report import Context, Document
from fedcomp.analytics.rules.limits import Limits
from fedcomp.analytics.study.scope import Scope
from fedcomp.analytics.study.variables import Holds, Variable
from fedcomp.expressions.nodes import Node

R = TypeVar("R")


@attrs.frozen(eq=False)
class LinearModel:
    """The outcome's mean follows at each level of the terms that are also fitted `alone`.

    With `unless_flag`, an outcome of 0 and 1 gets another kind of model. If it `is_solvable`, its
    errors give the sums of all its columns at each level, as a table would. If it `has_link`, no
    sum of a term follows.
    """

    outcome: Variable
    terms: Sequence[Variable]
    alone: Sequence[Variable] = ()
    unless_flag: bool = False
    is_solvable: bool = False
    has_link: bool = False


@attrs.frozen(eq=False, kw_only=True)
class Declaration:
    """All that an analysis reads and asks. The review shows it, and the driver holds it to it.

    A row is used only if it has all of `needs` and `groups_by`. Each of `describes` is summed by
    itself, over the rows that have it. `clusters` names columns that only tell rows apart. A model
    reads each of `may_lack`, and fills in what is missing, so no sum is of that column alone. If
    it `imputes`, one of `needs` can be among them, and a row then need not have its columns.

    `words` finish the sentence "The analysis ...". `meaning` has whatever else the options that
    are expressions say, however they are spelled.

    Its figures give sums within each group of `sums_by`, which are by default the `groups_by`. A
    `linear_model` ties the sums of its outcome to those of its terms. If it `weighs_sites`, each by
    its size, its totals can be solved for one site's sums. The review flags any `risk`, which
    finishes the sentence "The analysis NAME ...".

    Only a rehearsal reads the last four. `holds` says which numbers must be 0 or 1, counts, times,
    or among some codes. `spans` has values that a number should lie on both sides of, as knots are.
    With `repeats`, it needs patients who have several rows, and with `refuses_repeats`, none.
    """

    words: str
    queries: Sequence[type[Query[Any]]]
    needs: Sequence[Variable] = ()
    describes: Sequence[Variable] = ()
    groups_by: Sequence[Variable] = ()
    may_lack: Sequence[Variable] = ()
    imputes: bool = False
    clusters: Sequence[str] = ()
    sums_by: Sequence[Variable] | None = None
    linear_model: LinearModel | None = None
    meaning: Any = None
    only_counts: bool = False
    shows_sites: bool = False
    weighs_sites: bool = False
    risk: str | None = None
    holds: Mapping[Node, Holds | tuple[float, ...]] = attrs.field(factory=dict)
    spans: Mapping[Node, Sequence[float]] = attrs.field(factory=dict)
    repeats: bool = False
    refuses_repeats: bool = False


@attrs.frozen(eq=False, kw_only=True)
class Bound:
    """An analysis whose patients are settled: `size` of them, at `sites`.

    `described` has the count of each column that it `describes`, or None if too few sites have
    values. Of those that are `held_back`, some site has fewer than its min_rows values.
    `stands_apart` checks a basis of the patients' rows against the rule on leverage. If it
    `is_replicate`, as each imputation after the first is, it is averaged with others like it.
    """

    scope: Scope
    declaration: Declaration
    limits: Limits
    size: Count
    sites: Sequence[str]
    described: Mapping[Variable, Count | None]
    held_back: Collection[Variable]
    stands_apart: Callable[[Basis], Steps[bool]]
    is_replicate: bool = False

    @property
    def patients(self) -> Patients:
        return self.size.among

    @property
    def has_repeats(self) -> bool:
        """Whether some patient has several rows."""
        return self.size.patients < self.size

    def quiet(self) -> Bound:
        """The same, but whatever is noted is dropped."""
        scope = copy.copy(self.scope)
        scope.notices = {}
        return attrs.evolve(self, scope=scope)

    def note(self, kind: str, text: str, advice: str = "", column: str | None = None) -> None:
        self.scope.notices[Notice(kind, text, advice, column)] = None


@attrs.frozen(kw_only=True)
class Method(abc.ABC, Generic[R]):
    """A subclass's fields, made by `options`, are its flags, study keys and keywords."""

    kind: ClassVar[str]
    result_type: ClassVar[type[Any]]
    # Whether `where` is the method's to read, and not a choice of rows.
    reads_where: ClassVar[bool] = False
    # The options that --report turns on.
    for_a_report: ClassVar[dict[str, Any]] = {}

    title: str | None = options.text(cosmetic=True)
    primary: bool = options.switch()
    where: str | None = options.expression("only these rows, as in 'age>=65'", "CONDITION")
    categorical: tuple[str, ...] = options.names("columns whose numbers are codes for categories")

    @abc.abstractmethod
    def declare(self, scope: Scope) -> Declaration:
        """Gives the options their meaning, with no data."""

    @abc.abstractmethod
    def run(self, bound: Bound) -> Steps[R]:
        """Every site runs this. Each number in its result is a Count, or is marked by `about`."""

    @staticmethod
    @abc.abstractmethod
    def document(result: R, context: Context) -> Document: ...

    @staticmethod
    def methods_sentence(result: R, context: Context) -> str:
        """What a paper's methods say of it."""
        return ""
