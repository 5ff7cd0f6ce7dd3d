"""A model's effects in words and digits, as its table and its forest plot both show them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import attrs

from fedcomp.analytics.methods.inference import Estimate
from fedcomp.analytics.methods.regress.results import SUPPRESSED, LevelSize, Regression, Term
from fedcomp.analytics.models.families import families
from fedcomp.analytics.report import Context
from fedcomp.analytics.report.charts import Line
from fedcomp.analytics.report.numbers import (
    HIDDEN,
    NO_VALUE,
    count,
    decimals_for,
    fixed,
    interval,
    listed,
    p_value,
)

INTERCEPT = "intercept"
_MOST_DECIMALS = 6
_TIMES = " × "


def ratio_of(estimate: Estimate) -> str | None:
    """What the exponential of the coefficient is a ratio of, such as odds."""
    return next((k.removesuffix("_ratio") for k in estimate.ratios if k.endswith("_ratio")), None)


def has_ratios(result: Regression) -> bool:
    return any(term.estimate.ratios for term in result.terms.values())


def measure(result: Regression) -> str:
    ratios = [result.effect, *(ratio_of(term.estimate) for term in result.terms.values())]
    return next((f"{ratio.capitalize()} ratio" for ratio in ratios if ratio), "Coefficient")


def _shown(estimate: Estimate) -> tuple[float | None, ...]:
    """The ratio, or else the coefficient, and its interval."""
    if ratio := ratio_of(estimate):
        return tuple(estimate.ratios[f"{ratio}_{key}"] for key in ("ratio", "low", "high"))
    return estimate.coef, estimate.low, estimate.high


def span(estimate: Estimate | None) -> tuple[float, float, float] | None:
    if estimate is None or estimate.coef is None or estimate.low is None or estimate.high is None:
        return None
    return None if None in _shown(estimate) else (estimate.low, estimate.coef, estimate.high)


def effect_decimals(estimates: Iterable[Estimate]) -> int:
    """Enough for the narrowest interval of a table. Ratios have two at least."""
    needed = [0]
    for estimate in estimates:
        value, low, high = _shown(estimate)
        width = 4 * (estimate.se or 0) if low is None or high is None else high - low
        if estimate.ratios:
            needed.append(2 if value is None else max(2, decimals_for(2 * width)))
        elif value is not None:
            needed.append(decimals_for(width / 5))
    return min(max(needed), _MOST_DECIMALS)


def effect_text(estimate: Estimate, decimals: int) -> str:
    """The estimate and its interval. One that the decimals would lose keeps its own digits."""
    middle, low, high = _shown(estimate)
    if middle is None:
        return NO_VALUE if estimate.coef is None else "Too large to show"

    def text(value: float) -> str:
        if estimate.ratios and not 0.5 * 10**-decimals <= value < 1e6:
            return f"{value:.1e}"
        if low is not None and high is not None and 0 < high - low < 10**-decimals:
            return f"{value:.3e}" if abs(value) < 1e-3 else fixed(value, decimals_for(high - low))
        return fixed(value, decimals)

    if low is None or high is None:
        return text(middle)
    return interval(text(middle), text(low), text(high))


@attrs.frozen
class Effects:
    """Lays out a model's terms, under their variables and with their reference levels."""

    result: Regression
    context: Context

    def factors(self, variable: str) -> list[str]:
        """Those of an interaction, or else the variable itself."""
        return [variable] if variable in self.result.variables else variable.split(":")

    def variable_label(self, variable: str) -> str:
        known = {name: factor.label for name, factor in self.result.variables.items()}
        return _TIMES.join(self.context.label(f, known.get(f)) for f in self.factors(variable))

    def term_label(self, term: Term) -> str:
        """The result's label for the term, with each factor under its label of today."""
        text, rest = "", _TIMES + term.label
        for name in self.factors(term.variable):
            old = self.result.variables[name].label if name in self.result.variables else name
            if _TIMES + old in rest:
                before, _, rest = rest.partition(_TIMES + old)
                text += before + _TIMES + self.variable_label(name)
        per = "" if term.per == 1 else f", per {term.per:g}"
        return (text + rest).removeprefix(_TIMES) + per

    def full_label(self, term: Term) -> str:
        """For a term that stands by itself, away from the model's table."""
        outcome = f"{term.outcome}: " if term.outcome else ""
        return outcome + self.term_label(term) + self.given(term)

    def given(self, term: Term) -> str:
        """Where the term's effect holds, if its variable is also in an interaction."""
        given = term.given
        if given is None:  # The results of release 0.2.0 do not say.
            factors = set(self.factors(term.variable))
            wider = [self.factors(each.variable) for each in self.result.terms.values()]
            others = [f for each in wider if factors < set(each) for f in each if f not in factors]
            given = {name: self.result.references.get(name, "0") for name in others}
        places = [f"{self.variable_label(name)} is {value}" for name, value in given.items()]
        return f", where {listed(places)}" if places else ""

    def size_header(self) -> list[str]:
        if not any(factor.sizes for factor in self.result.variables.values()):
            return []
        return ["Events/n" if self._has_events_by_level() else "n"]

    def _has_events_by_level(self) -> bool:
        """A model of counts has only their total."""
        family = families().get(self.result.model)
        return bool(self.result.outcomes and family and family.needs_binary)

    def header(self) -> list[str]:
        effect = f"{measure(self.result)} (95% CI)"
        if self.result.crude is None:
            return [*self.size_header(), effect, "P"]
        both = (f"{kind} {effect[0].lower()}{effect[1:]}" for kind in ("Crude", "Adjusted"))
        return [*self.size_header(), *both, "P"]

    def by_variable(self) -> dict[str, list[Line]]:
        groups: dict[str, list[Term]] = {}
        for name, term in self.result.terms.items():
            if name != INTERCEPT or len(self.result.terms) == 1:
                groups.setdefault(term.variable, []).append(term)
        plain = [t for name, terms in groups.items() if not self.is_spline(name) for t in terms]
        decimals = effect_decimals(t.estimate for t in plain or self.result.terms.values())
        return {name: [*self._lines(name, terms, decimals)] for name, terms in groups.items()}

    def is_spline(self, variable: str) -> bool:
        variables = self.result.variables
        return any(name in variables and variables[name].knots for name in self.factors(variable))

    def _cells(
        self, size: LevelSize | None, effect: str, p: float | None, crude: str = ""
    ) -> list[str]:
        sizes = "" if size is None else count(size.rows)
        if size and self._has_events_by_level():
            sizes = f"{count(size.events)}/{sizes}"
        effects = [effect] if self.result.crude is None else [crude, effect]
        return [*([sizes] if self.size_header() else []), *effects, p_value(p)]

    def _line(self, label: str, term: Term, size: LevelSize | None, decimals: int) -> Line:
        effect = effect_text(term.estimate, decimals)
        if term.problem:
            effect = HIDDEN if term.problem == SUPPRESSED else f"Not estimable ({term.problem})"
        [name] = [name for name, own in self.result.terms.items() if own is term]
        crude = (self.result.crude or {}).get(name)
        cells = self._cells(
            size, effect, term.estimate.p, effect_text(crude, decimals) if crude else ""
        )
        return Line(label, cells, span(term.estimate), is_indented=True)

    def _lines(self, name: str, terms: list[Term], decimals: int) -> Iterator[Line]:
        factor, given = self.result.variables.get(name), self.given(terms[0])
        sizes = factor.sizes if factor and factor.sizes else {}
        by_level = {term.level: term for term in terms if term.level is not None}
        if len(terms) == 1 and not by_level:
            line = self._line(self.term_label(terms[0]) + given, terms[0], sizes.get("1"), decimals)
            yield attrs.evolve(line, is_indented=False)
            return
        joint = self.result.joint_tests.get(name)
        yield Line(
            self.variable_label(name) + given, self._cells(None, "", joint.p if joint else None)
        )
        if len(by_level) < len(terms):
            yield from (self._line(self.term_label(term), term, None, decimals) for term in terms)
            return
        reference = self.result.references.get(name)
        neutral = f"{fixed(int(has_ratios(self.result)), decimals)} (reference)"
        levels = factor.levels if factor and factor.levels else [reference or ""]
        for level in dict.fromkeys([*levels, *by_level]):
            if level in by_level:
                yield self._line(level, by_level[level], sizes.get(level), decimals)
            elif level == reference:
                cells = self._cells(sizes.get(level), neutral, None, neutral)
                yield Line(level, cells, is_indented=True, is_reference=True)
