"""`remote_context`. Importing this does not import gRPC."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

from fedcomp.compiler.pipeline import Pass
from fedcomp.deployment.runs.orders import Published, RunOrder
from fedcomp.executors.context import ExecutionContext
from fedcomp.executors.threads import run_blocking

if TYPE_CHECKING:
    from fedcomp.deployment.factory import RemoteExecutorFactory


class RemoteContext(ExecutionContext):
    """Its methods with an underscore are for fedcomp's own libraries."""

    executor_factory: RemoteExecutorFactory

    def _with_compiler(self, compiler_fn: Pass | None) -> RemoteContext:
        """A context on the same server. Leaving it does not close that."""
        other = RemoteContext(self.executor_factory, compiler_fn)
        other._entries = 1
        return other

    def _sites_with(self, data: str, least: int) -> tuple[tuple[str, ...], dict[str, str]]:
        """The sites that are here and have this data set, and why each other is left out."""
        left_out = run_blocking(self.executor_factory.offer(data, least))
        sites = self.executor_factory.kit.roster.sites
        return tuple(site for site in sites if site not in left_out), left_out

    def _run_at_sites(self, **order: Any) -> Published:
        """Takes the fields of a RunOrder."""
        return run_blocking(self.executor_factory.run(RunOrder(**order)))


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def remote_context(
    kit: str | os.PathLike[str],
    compiler_fn: Pass | None,
    *,
    wait: float | None = None,
    timeout: float | None = None,
    quorum: int | None = None,
    listen: str | None = None,
    keepalive: float | None = None,
    progress: Callable[[str], None] = _to_stderr,
) -> RemoteContext:
    """Runs calls at the roster's sites. This process is the server, from the first call on.

    A setting that is left out comes from the kit's policy.toml.

    Args:
        kit: The server's kit, a folder.
        compiler_fn: A pass, such as `fhe_pipeline(policy)`. Sites refuse plans that would send
            values in the clear, unless their own policies allow it.
        wait: The seconds that a call waits for a party that is not connected.
        timeout: The seconds that a party has for one round, after which it drops out.
        quorum: The fewest sites that a call goes on with, if more than its `min_clients`.
        listen: HOST:PORT to listen at, if not the roster's address.
        keepalive: A party from which nothing arrives for twice these seconds is lost.
        progress: Is given a line of text whenever the parties being waited for change.
    """
    from fedcomp.deployment.factory import RemoteExecutorFactory
    from fedcomp.deployment.trust.certificates import SERVER
    from fedcomp.deployment.trust.kit import Kit
    from fedcomp.deployment.trust.policy import ServerPolicy

    loaded = Kit.load(kit, SERVER)
    given = dict(wait=wait, timeout=timeout, quorum=quorum, listen=listen, keepalive=keepalive)  # noqa: C408
    changes = {name: value for name, value in given.items() if value is not None}
    policy = attrs.evolve(loaded.policy(ServerPolicy), **changes)  # type: ignore[arg-type]
    for notice in loaded.notices():
        warnings.warn(notice, stacklevel=2)
    return RemoteContext(RemoteExecutorFactory(loaded, policy, progress), compiler_fn)
