"""What a round of training reveals, in the words of training."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

import fedcomp as fc
from fedcomp.learning.rounds import Round

_WIDTH = 100
_IN_THE_CLEAR = (
    "The current context does not encrypt. The server reads each client's own part of every sum "
    "below, and so its update."
)
_TO_ENCRYPT = (
    "To encrypt, run under fhe_pipeline(). To see what that reveals, call explain() there, or "
    "give it an Encryption."
)


def explain_round(
    round: Round, computation: Any, policy: fc.Encryption | None, num_clients: int | None
) -> fc.Explanation:
    """A `policy` of None stands for a context that does not encrypt."""
    is_hidden, noise = round.recipe.hidden, round.averaging.noise
    needed = policy or fc.Encryption(min_clients=min(num_clients or 3, 3))
    needed = attrs.evolve(
        needed, hide_sums=needed.hide_sums or is_hidden, noise=noise or needed.noise
    )
    explained = fc.explain(computation, needed, num_clients=num_clients)
    sections = [explained.text, _section("In a round of training", _facts(round))]
    if policy is None and not (is_hidden or noise):
        sections = [_section("NOT ENCRYPTED", [_IN_THE_CLEAR, *_facts(round), _TO_ENCRYPT])]
    elif policy is None or (is_hidden and not policy.hide_sums):
        wanted = "hide_sums=True" if is_hidden else ""
        refusal = f"This process runs only under fhe_pipeline(Encryption({wanted})), as follows."
        sections.insert(0, _section("REFUSED IN THIS CONTEXT", [refusal]))
    return attrs.evolve(explained, text="\n\n".join(sections))


def _section(heading: str, facts: Iterable[str]) -> str:
    wrapper = textwrap.TextWrapper(_WIDTH, "  - ", "    ", break_on_hyphens=False)
    return "\n".join([heading, *map(wrapper.fill, facts)])


def _facts(round: Round) -> Iterator[str]:
    is_hidden = round.recipe.hidden
    yield from round.averaging.facts(
        "The clients, and not the server, learn" if is_hidden else "The server learns"
    )
    if not round.averaging.hides_totals:
        metrics = " and of the metrics" if round.metrics else ""
        yield f"The server learns the totals of the examples{metrics}."
    yield from round.training.facts()
