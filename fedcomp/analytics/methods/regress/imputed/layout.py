"""Which columns are imputed, and what can predict them. This needs no data."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence

import attrs

from fedcomp.analytics.methods.interface import Declaration
from fedcomp.analytics.methods.regress.ordinary import Models
from fedcomp.analytics.models.formula import Formula
from fedcomp.analytics.models.model import Model
from fedcomp.analytics.study.scope import Scope
from fedcomp.analytics.study.variables import Holds, Variable
from fedcomp.expressions.nodes import Call, Node, to_text, walk
from fedcomp.expressions.sources import reads_site, sources_of

_SEE_GAPS = ("missing", "coalesce", "only_if")


@attrs.frozen(eq=False, kw_only=True)
class Layout:
    """`made_of` has each variable that can predict, and the `columns` that it is worked out from.

    Only those that `may_lack` are imputed. Each of `interactions` is a product of variables in
    the analysis. `clusters` names a column, and with `by_site` the analysis has sites' intercepts.
    """

    model: Model
    outcome: Variable | None
    made_of: Mapping[Variable, Sequence[Variable]]
    may_lack: Sequence[Variable]
    auxiliary: Sequence[Variable]
    interactions: Sequence[Sequence[Variable]]
    clusters: Sequence[str]
    by_site: bool

    @property
    def columns(self) -> list[Variable]:
        return [*dict.fromkeys(column for parts in self.made_of.values() for column in parts)]

    def is_shaped(self, column: Variable) -> bool:
        """Whether it is in a spline or an interaction, or in a term such as I(x ** 2) beside x."""
        factors = self.model.factors
        splines = (factors[name] for name in self.model.splines)
        derived = (each for each in factors.values() if each.node != column.node)
        shaped = {each.node for each in itertools.chain(splines, derived, *self.interactions)}
        return any(column in parts for each, parts in self.made_of.items() if each.node in shaped)


def lay_out(
    scope: Scope, declared: Declaration, models: Models, formula: Formula, auxiliary: Sequence[str]
) -> Layout:
    model, treatment = models.outcome, models.treatment
    extra = [scope.variable(text, "auxiliary") for text in dict.fromkeys(auxiliary)]
    subgroups = [split.variable for split in models.splits]
    terms = [*model.factors.values(), *model.strata, *subgroups, *extra]
    terms += [treatment.label, *treatment.factors.values()] if treatment else []
    slopes = (factor for part in formula.random for term in part.slopes for factor in term)
    fixed = [scope.bind(factor.phrase) for factor in slopes]
    fixed += filter(None, [*model.offsets, models.weights, model.competing])
    # A mixed model allows for missing outcomes by itself, and neither kind of model suits counts.
    if model.time or formula.random or model.holds.get(model.outcome.node) == Holds.COUNT:
        fixed.append(model.label)
    # These predict nothing: the hazard stands for the times, as intercepts do for the sites.
    category = models.errors.category if models.errors else None
    unused = filter(None, [model.time, model.entry, category])
    required = {each.node for each in (*fixed, *unused)}
    used = [each for each in (*terms, model.label, *fixed) if not reads_site(each.node)]
    by_node = {each.node: each for each in used}
    made_of = _columns(scope, [*by_node.values()])
    lacking = [each for each in used if each.node not in required]
    parts = [part for each in lacking for part in made_of[by_node[each.node]]]
    products = [[model.factors[name] for name in term] for term in model.terms]
    products += [[*products[0], each] for each in subgroups]
    is_site = (scope.means_the_sites(part.group.text) for part in formula.random)
    return Layout(
        model=model,
        outcome=by_node.get(model.label.node),
        made_of=made_of,
        may_lack=[*dict.fromkeys(v for v in (*lacking, *parts) if v.node not in required)],
        auxiliary=extra,
        interactions=[
            [by_node[each.node] for each in term]
            for term in products
            if len(term) > 1 and all(each.node in by_node for each in term)
        ],
        clusters=declared.clusters,
        by_site=model.within_sites or any(is_site) or any(reads_site(v.node) for v in terms),
    )


def _columns(scope: Scope, variables: Sequence[Variable]) -> dict[Variable, list[Variable]]:
    """Columns are imputed as the files hold them, so that whatever is made of them follows.

    One that the analysis reads only as log(crp), say, is imputed on that scale, which is the one
    on which the analysis takes it to be linear. An expression that asks what is missing is imputed
    as it stands, since it would change for patients who have a value.
    """
    whole = {each for each in variables if _sees_gaps(each.node)}
    uses = collections.Counter(
        source for each in variables if each not in whole for source in sources_of(each.node)
    )
    known = {each.node: each for each in (*scope.variables, *variables)}

    def parts(variable: Variable) -> Iterator[Variable]:
        sources = sources_of(variable.node)
        if variable in whole or [uses[source] for source in sources] == [1]:
            yield variable
            return
        for source in sources:
            name = to_text(source)
            yield known.get(source) or Variable(name, name, value=source)

    return {each: [*parts(each)] for each in variables}


def _sees_gaps(root: Node) -> bool:
    return any(isinstance(node, Call) and node.function in _SEE_GAPS for node, _ in walk(root))
