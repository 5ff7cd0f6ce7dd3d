"""What the analyst's program gives to a run, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from fedcomp.plans.plan import Plan


@attrs.frozen(eq=False)
class RunOrder:
    """Sites keep the `request` under its `digest`. `plan_for(length)` adds up such vectors.

    `progress` is given a line of text, and `on_sum` the number of each sum before it is made, with
    the parts of the program that have finished. `attached` goes to the sites with the request.
    `files_of(results)` has a function for each file that comes with them, which is given that file.
    """

    request: bytes
    digest: str
    sites: tuple[str, ...]
    plan_for: Callable[[int], Plan]
    progress: Callable[[str], None]
    on_sum: Callable[[int, Sequence[str]], None]
    kind: str = "study"
    attached: Sequence[bytes] = attrs.field(default=(), repr=False)
    files_of: Callable[[bytes], Sequence[Callable[[bytes], None]]] = lambda results: ()


@attrs.frozen(eq=False)
class Published:
    """What a run ends with. `signed` is plain JSON, with every site's signature on `results`."""

    results: bytes
    signed: dict[str, Any]
    sums: int
