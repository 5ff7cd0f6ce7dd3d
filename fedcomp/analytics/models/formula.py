"""Reads a model's formula, such as `Surv(years, died) ~ arm * sex + strata(site)`."""

from __future__ import annotations

import attrs

from fedcomp.analytics.study.phrases import Phrase
from fedcomp.expressions import nodes
from fedcomp.expressions.nodes import Call, Constant, Name, Node, error_at
from fedcomp.expressions.parsing import Parser

MAX_TERMS = 300

_RANDOM = "random effects as (1 | group) or (1 + x | group)"
_USAGE = {
    "Surv": "Surv(time, event) or Surv(start, stop, event), before the ~",
    "rcs": "rcs(x, 4) or rcs(x, [40, 55, 70]), after the ~ and in no other function",
    "offset": "offset(x), as a term of its own",
    "strata": "strata(a) or strata(a, b), as a term of its own",
    "I": "I(expression), once, around the whole expression",
    "C": "C(column), after the ~ and in no other function",
    "factor": "factor(column), after the ~ and in no other function",
}


@attrs.frozen
class Factor:
    """`knots` makes it a restricted cubic spline: it is their number, or a list of them."""

    phrase: Phrase
    is_category: bool = False
    knots: Node | None = None


Product = tuple[Factor, ...]


@attrs.frozen
class RandomEffects:
    """`(1 + x | group)`: each group has an intercept of its own, and a slope for each term."""

    group: Phrase
    slopes: tuple[Product, ...]


@attrs.frozen
class Formula:
    """With `time`, the outcome is whether follow-up, from any `entry`, ended in the event."""

    outcome: Phrase
    terms: tuple[Product, ...]
    time: Phrase | None = None
    offsets: tuple[Phrase, ...] = ()
    strata: tuple[Phrase, ...] = ()
    random: tuple[RandomEffects, ...] = ()
    entry: Phrase | None = None

    @property
    def factors(self) -> list[Factor]:
        return list(dict.fromkeys(factor for term in self.terms for factor in term))

    @property
    def phrases(self) -> list[Phrase]:
        """All but the strata and the random effects, which may name the sites."""
        time = filter(None, [self.time, self.entry])
        return [self.outcome, *time, *(factor.phrase for factor in self.factors), *self.offsets]


def _misuse(node: Call) -> Exception:
    return error_at(node.at, f"Write {_USAGE[node.function]}.")


def _phrase(node: Node) -> Phrase:
    match node:
        case Call("I", (inside,)):
            node = inside
    for part, _ in nodes.walk(node):
        if isinstance(part, Call) and part.function in _USAGE:
            raise _misuse(part)
    return Phrase.of(node)


def _factor(node: Node) -> Factor:
    match node:
        case Call("C" | "factor", (Name() as column,)):
            return Factor(_phrase(column), is_category=True)
        case Call("rcs", (inside, knots)):
            return Factor(_phrase(inside), knots=knots)
        case Constant():
            cause = "A number is no term. Every model but Cox's has an intercept."
            raise error_at(node.at, cause)
    return Factor(_phrase(node))


class _Terms:
    """Each method returns products of the formula's atoms."""

    def __init__(self, parser: Parser) -> None:
        self._parser, self._depth = parser, 0
        self.random: list[RandomEffects] = []

    def sum(self) -> list[tuple[Node, ...]]:
        terms = self._crossed()
        while self._parser.take("+"):
            terms = self._distinct([*terms, *self._crossed()])
        return terms

    def _crossed(self) -> list[tuple[Node, ...]]:
        terms = self._interaction()
        while self._parser.take("*"):
            others = self._interaction()
            terms = self._distinct([*terms, *others, *self._products(terms, others)])
        return terms

    def _interaction(self) -> list[tuple[Node, ...]]:
        terms = self._atom()
        while self._parser.take(":"):
            terms = self._distinct(self._products(terms, self._atom()))
        return terms

    def _atom(self) -> list[tuple[Node, ...]]:
        if not self._parser.take("("):
            return [(self._parser.atom(),)]
        self._depth += 1
        if self._depth > nodes.MAX_DEPTH:
            raise error_at(self._parser.next.at, "The formula is nested too deeply.")
        terms = self.sum()
        if self._parser.next.at.text == "|":
            return self._random_effects(terms)
        self._parser.expect(")", "')'. Put arithmetic and comparisons inside I(...)")
        self._depth -= 1
        return terms

    def _random_effects(self, terms: list[tuple[Node, ...]]) -> list[tuple[Node, ...]]:
        bar = self._parser.next.at
        self._parser.expect("or")
        group = self._parser.atom()
        if self._depth > 1 or not isinstance(group, Name) or not self._parser.take(")"):
            raise error_at(bar, f"Write {_RANDOM}. Put a condition with | inside I(...).")
        self._depth -= 1
        slopes = (tuple(map(_factor, term)) for term in terms if term != (Constant(1.0),))
        self.random.append(RandomEffects(_phrase(group), tuple(slopes)))
        return []

    def _products(
        self, left: list[tuple[Node, ...]], right: list[tuple[Node, ...]]
    ) -> list[tuple[Node, ...]]:
        if not (left and right):
            raise error_at(self._parser.next.at, f"Write {_RANDOM}, as a term of its own.")
        return [tuple(dict.fromkeys(first + second)) for first in left for second in right]

    def _distinct(self, terms: list[tuple[Node, ...]]) -> list[tuple[Node, ...]]:
        found: dict[frozenset[Node], tuple[Node, ...]] = {}
        for term in terms:
            found.setdefault(frozenset(term), term)
        if len(found) > MAX_TERMS:
            raise error_at(self._parser.next.at, f"The model has more than {MAX_TERMS} terms.")
        return list(found.values())


def parse_formula(text: str, origin: str = "the formula") -> Formula:
    parser = Parser(text, origin, tuple(_USAGE))
    left = parser.expression()
    parser.expect("~", "a ~ between the outcome and the terms")
    reader = _Terms(parser)
    products = reader.sum()
    parser.expect("end", "+, * or :. Put arithmetic and comparisons inside I(...)")
    terms: list[Product] = []
    offsets: list[Phrase] = []
    strata: list[Phrase] = []
    for product in sorted(products, key=len):
        match product:
            case (Call("offset", (inside,)),):
                offsets.append(_phrase(inside))
            case (Call("strata", columns),):
                strata += map(_phrase, columns)
            case (Constant(1.0),):
                pass
            case _:
                terms.append(tuple(map(_factor, product)))
    time = entry = None
    match left:
        case Call("Surv", (stop, left)):
            time = _phrase(stop)
        case Call("Surv", (start, stop, left)):
            entry, time = _phrase(start), _phrase(stop)
    if time and not terms:
        raise error_at(parser.next.at, "A model of a time to an event needs at least one term.")
    random = tuple(reader.random)
    return Formula(_phrase(left), tuple(terms), time, tuple(offsets), tuple(strata), random, entry)
