"""Names for the keys that encrypted types carry."""

import itertools
from collections.abc import Iterator

from fedcomp.language.flow import Flow


def fresh_keys(flow: Flow) -> Iterator[str]:
    used = {step.params.get("key") or step.params.get("under") for step in flow.steps}
    return (key for number in itertools.count() if (key := f"k{number}") not in used)
