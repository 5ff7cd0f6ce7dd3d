"""A formula whose names have been given their meaning, which needs no data."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from fedcomp.analytics.models import course, design
from fedcomp.analytics.models.families import families
from fedcomp.analytics.models.formula import Formula
from fedcomp.analytics.notices import METHOD, Notice
from fedcomp.analytics.study.phrases import Phrase
from fedcomp.analytics.study.scope import SITE, Scope
from fedcomp.analytics.study.variables import Holds, Variable
from fedcomp.core.errors import InvalidValueError
from fedcomp.expressions.nodes import COMPARISONS, Call, Name, Node

INTERCEPT = "intercept"


def _is_name(phrase: Phrase) -> bool:
    return isinstance(phrase.node, Name)


def expect(scope: Scope, formula: Formula) -> None:
    """Tells the scope of all the formula's columns, before any of them is bound."""
    strata = [p for p in formula.strata if not (_is_name(p) and scope.means_the_sites(p.text))]
    codes = [f.phrase for f in formula.factors if f.is_category] + [*filter(_is_name, strata)]
    scope.expect([p.node for p in (*formula.phrases, *strata)], [p.text for p in codes])


class Model:
    """`families` are those that it may turn out to be, once its outcome's values are known.

    `site` by itself is absorbed, unless `site_effects` asks for each site's term.
    """

    def __init__(
        self,
        scope: Scope,
        formula: Formula,
        family: str | None = None,
        reference: Mapping[str, Any] = {},
        site_effects: bool = False,
        competing: Variable | None = None,
    ) -> None:
        self.label = scope.bind(formula.outcome)
        self.time = scope.bind(formula.time) if formula.time else None
        self.entry = scope.bind(formula.entry) if formula.entry else None
        self.competing = competing.as_event() if competing else None
        self._as_written = competing
        self.families = self._possible_families(family, formula)
        self.is_family_given = family is not None
        bound = {factor: scope.bind(factor.phrase) for factor in formula.factors}
        self.factors = {variable.name: variable for variable in bound.values()}
        self.terms = [[bound[factor].name for factor in term] for term in formula.terms]
        self.splines = {
            variable.name: design.read_knots(variable, factor.knots)
            for factor, variable in bound.items()
            if factor.knots is not None
        }
        self.offsets = [scope.bind(phrase) for phrase in formula.offsets]
        is_site = [_is_name(p) and scope.means_the_sites(p.text) for p in formula.strata]
        self.strata = [
            scope.bind(p) for p, own in zip(formula.strata, is_site, strict=True) if not own
        ]
        self.within_sites = any(is_site)
        self._check_names([variable.name for variable in bound.values()], site_effects)
        if site_effects:
            self.factors[SITE] = scope.site()
            self.terms.append([SITE])
        elif scope.is_site(SITE) and [term for term in self.terms if SITE in term] == [[SITE]]:
            self._absorb_sites(scope)
        self.references = {
            name: variable.level(variable.rule.reference)
            for name, variable in self.factors.items()
            if variable.rule.reference
        }
        given = {
            SITE if site_effects and name == SITE else scope.column(name).name: str(level)
            for name, level in reference.items()
        }
        self.references |= {n: self.factors[n].level(given[n]) for n in given if n in self.factors}
        self.has_levels = all(family.has_levels for family in self.families)
        self.outcome_reference = given.get(self.label.name)
        self.outcome = (
            self.label if self.has_levels else self.label.as_event(self.outcome_reference)
        )
        if all(family.is_ordered for family in self.families):
            self._check_order()

    def _check_order(self) -> None:
        label = self.label
        if self.outcome_reference is not None:
            raise InvalidValueError("The outcome of an ordinal model has no reference level.")
        if label.is_open and not label.is_ordered:
            raise InvalidValueError(
                f"An ordinal model needs the order of {', '.join(label.levels or ())}. List the "
                f"`levels` of {label.name} in a schema, from the lowest to the highest."
            )

    def _absorb_sites(self, scope: Scope) -> None:
        del self.factors[SITE]
        self.terms.remove([SITE])
        self.within_sites = True
        if not self.terms:
            raise InvalidValueError(
                "Each site's own intercept is not reported, so the model needs another term. "
                "--site-effects reports them."
            )
        if self.time:
            text = "The term site is fitted as strata(site): each site has a baseline of its own."
            scope.notices[Notice(METHOD, text)] = None

    def _possible_families(self, name: str | None, formula: Formula) -> list[Any]:
        known = families()
        possible = [known[name]] if name else [*known.values()]
        possible = [family for family in possible if family.follows_up == bool(formula.time)]
        if formula.time and not possible:
            raise InvalidValueError(f"Surv(time, event) is not for a {name} model.")
        if not formula.time and (formula.strata or not possible):
            raise InvalidValueError(
                "A model of a time to an event, which alone has strata, needs Surv(time, event) "
                "before the ~."
            )
        if self.competing and (formula.entry or not formula.time):
            raise InvalidValueError("With a competing event, the outcome is Surv(time, event).")
        possible = [each for each in possible if each.has_competing_event == bool(self.competing)]
        if not possible:
            raise InvalidValueError("--model finegray and --competing go together.")
        if formula.offsets and not any(family.takes_offset for family in possible):
            raise InvalidValueError(f"A {name} model takes no offset.")
        return possible

    def _check_names(self, names: list[str], site_effects: bool) -> None:
        mains = [term[0] for term in self.terms if len(term) == 1]
        value = self.label.value
        is_comparison = isinstance(value, Call) and value.function in COMPARISONS
        in_label = value.arguments if isinstance(value, Call) and is_comparison else ()
        for name, variable in self.factors.items():
            is_outcome = name == self.label.name or variable.node in in_label
            if names.count(name) > 1 or mains.count(name) > 1 or is_outcome:
                raise InvalidValueError(f"{name} is in the model twice.")
            if name == INTERCEPT or (name == SITE and site_effects):
                raise InvalidValueError(f"The model has its own {name}. Leave the column out.")
        for variable in (*self.offsets, *filter(None, [self.time, self.entry])):
            if variable.levels is not None:
                raise InvalidValueError(f"A time or offset is a number. {variable.name} is not.")
        for variable in self.strata:
            if variable.levels is None and not variable.is_condition:
                raise InvalidValueError(f"strata() takes categories. {variable.name} is a number.")

    def with_terms(self, terms: list[list[str]], *more: Variable) -> Model:
        """The same outcome, offsets and strata, with terms from its own factors and `more`."""
        other, known = copy.copy(self), self.factors | {own.name: own for own in more}
        other.terms, other.factors = terms, {name: known[name] for term in terms for name in term}
        other.splines = {name: own for name, own in self.splines.items() if name in other.factors}
        return other

    @property
    def of_course(self) -> tuple[Variable, Variable, Variable | None, Variable | None]:
        assert self.time is not None
        return self.time, self.outcome, self.entry, self.competing

    @property
    def needs(self) -> list[Variable]:
        time = filter(None, [self.time, self.entry, self._as_written])
        return [self.label, *time, *self.factors.values(), *self.offsets, *self.strata]

    @property
    def holds(self) -> dict[Node, Holds | tuple[float, ...]]:
        """The outcome is of a kind only if every family that the model may be needs that."""
        kinds = {Holds.FLAG if own.needs_binary else own.outcome_holds for own in self.families}
        found = course.roles(*self.of_course) if self.time else {}
        if self.has_levels and self.label.levels is None:
            found[self.outcome.node] = Holds.GRADE
        elif len(kinds) == 1 and (kind := kinds.pop()):
            found[self.outcome.node] = kind
        return found

    @property
    def spans(self) -> dict[Node, Sequence[float]]:
        knots: dict[Node, Sequence[float]] = {
            self.factors[name].node: at for name, at in self.splines.items() if isinstance(at, list)
        }
        # An offset is on the scale of the linear predictor, where ordinary numbers are huge.
        return knots | {own.node: [0.5] for own in self.offsets if isinstance(own.node, Name)}

    @property
    def meaning(self) -> Any:
        """What it computes, however its formula was spelled."""
        roles = [[each.node for each in own] for own in (self.offsets, self.strata)]
        factors = {name: variable.node for name, variable in self.factors.items()}
        structure = [self.terms, self.splines, self.references, self.within_sites]
        more = {"entry": self.entry, "competing": self.competing}
        given = [[role, variable.node] for role, variable in more.items() if variable]
        return [self.outcome.node, self.time and self.time.node, factors, roles, structure, *given]
