"""The analyst's side of a study or a job at real sites. They run it; this process relays."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

import fedcomp as fc
from fedcomp.analytics.engine import summing
from fedcomp.analytics.engine.planning import StudyPlan
from fedcomp.analytics.engine.run import Ran
from fedcomp.core.formatting import counted

# The one key of what the sites sign in place of figures, when the whole run fails.
FAILED = "failed"
_BAR_WIDTH = 10


@attrs.frozen(eq=False)
class RemoteSites:
    _context: Any
    _progress: Callable[[str], None]

    def describe(self, data: fc.SiteData) -> dict[str, str]:
        """Raises NamesNotSharedError if no site answers."""
        return dict(self._context.describe(data))

    def choose_sites(self, data: str, least: int) -> tuple[tuple[str, ...], dict[str, str]]:
        """The sites that are here and have this data set, and why each other is left out."""
        sites, left_out = self._context._sites_with(data, least)
        if len(sites) < least:
            found = f"The study needs {counted(least, 'site')}, and {len(sites)} can take part."
            raise fc.CohortError("\n".join([found, *left_out.values()]))
        return sites, left_out

    def context_for(self, compiler: Any) -> Any:
        """For ordinary calls to the same sites. Leaving it keeps them connected."""
        return self._context._with_compiler(compiler)

    def run(self, plan: StudyPlan, only: Sequence[str] | None, sums: str | None) -> Ran:
        names = [*(only or plan.analyses)]

        def on_sum(number: int, finished: Sequence[str]) -> None:
            self._progress(_describe_progress(number, names, finished))

        request = {"study": plan.document, "only": names, "sums": sums}
        order = {"digest": plan.digest, "sites": plan.sites, "on_sum": on_sum}
        return self.relay(request, plan.limits.min_clients, **order)

    def relay(self, request: Mapping[str, Any], min_clients: int, **order: Any) -> Ran:
        """Has the sites run what `request` asks for. `order` has more fields of a RunOrder."""

        def plan_for(length: int) -> Any:
            return summing.plan_of_sum(length, min_clients, request["sums"])

        plan_for(summing.padded_length(1))  # A mistake should not wait.
        with fc.record() as transcript, summing.without_advice():
            published = self._context._run_at_sites(
                request=json.dumps(request).encode(),
                plan_for=plan_for,
                progress=self._progress,
                **order,
            )
        check_succeeded(published.results)
        uploads = [message for message in transcript if message.is_upload]
        return Ran(
            figures=published.results,
            calls=published.sums,
            uploads=len(uploads),
            upload_bytes=sum(message.nbytes for message in uploads),
            uploads_in_the_clear=sum(not message.encrypted for message in uploads),
            signed=published.signed,
        )


def check_succeeded(results: bytes) -> None:
    if failure := json.loads(results).get(FAILED):
        raise fc.ExecutionError(str(failure))


def _describe_progress(number: int, names: Sequence[str], finished: Sequence[str]) -> str:
    running = [name for name in names if name not in finished]
    done = len(names) - len(running)
    bar = "#" * (_BAR_WIDTH * done // len(names))
    line = f"[{bar:.<{_BAR_WIDTH}}] {done} of {len(names)} done, at sum {number}"
    return f"{line}: {', '.join(running)}" if running else line


@contextlib.contextmanager
def connected(
    kit: str | os.PathLike[str], progress: Callable[[str], None]
) -> Iterator[RemoteSites]:
    """Listens for the parties until the block ends."""
    with contextlib.closing(fc.remote_context(kit, None)) as context:
        yield RemoteSites(context, progress)
