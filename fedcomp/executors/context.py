"""Contexts: where calls are compiled and run."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import inspect
import secrets
import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, Self

from fedcomp.compiler.lower import lower
from fedcomp.compiler.pipeline import CompilerPipeline, Pass
from fedcomp.compiler.policy import Encryption
from fedcomp.core.caching import BoundedCache
from fedcomp.core.errors import TypeMismatchError
from fedcomp.core.sources import DataSource
from fedcomp.core.types import CLIENTS, FunctionType
from fedcomp.executors.arguments import from_payloads, to_payloads
from fedcomp.executors.dropouts import report_dropouts
from fedcomp.executors.interface import Executor, ExecutorFactory, Reply, Request
from fedcomp.executors.simulation import LocalExecutorFactory
from fedcomp.executors.threads import background_loop, run_async, run_blocking
from fedcomp.language.computation import ConcreteComputation
from fedcomp.language.context_stack import (
    Context,
    current_context,
    pop_context,
    push_context,
    using_context,
)
from fedcomp.language.higher_order import bind_functions, returned_function
from fedcomp.language.polymorphism import PolymorphicComputation
from fedcomp.plans.frame import CallInfo
from fedcomp.plans.payloads import SiteData
from fedcomp.plans.plan import Plan

_CACHED_PLANS = 64
# Set in a function that `run` calls. Only the background loop touches the event.
_cancelled: ContextVar[asyncio.Event | None] = ContextVar("cancelled", default=None)


class ExecutionContext(Context):
    """Compiles each call with `compiler_fn`, and runs it on an executor from `executor_fn`.

    Inside `with context:` or `async with context:`, plain calls go to it. Leaving the outermost
    block frees its keys, threads and processes, as `close` does; it can be used again.
    """

    def __init__(self, executor_fn: ExecutorFactory, compiler_fn: Pass | None = None) -> None:
        if not isinstance(executor_fn, ExecutorFactory):
            raise TypeMismatchError(
                f"executor_fn is an ExecutorFactory, not a {type(executor_fn).__name__}."
            )
        if compiler_fn is not None and not callable(compiler_fn):
            raise TypeMismatchError(
                f"compiler_fn is a function, such as fhe_pipeline(policy), not a "
                f"{type(compiler_fn).__name__}."
            )
        self.executor_factory = executor_fn
        if not isinstance(compiler_fn, CompilerPipeline):
            compiler_fn = CompilerPipeline(*filter(None, [compiler_fn]))
        self._pipeline = compiler_fn
        self._plans: BoundedCache[ConcreteComputation, Plan] = BoundedCache(_CACHED_PLANS)
        self._noisy: BoundedCache[float, ExecutionContext] = BoundedCache(_CACHED_PLANS)
        self._entries = 0
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        with self._lock:
            self._entries += 1
        push_context(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self._leave():
            self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        if self._leave():
            await asyncio.to_thread(self.close)

    def _leave(self) -> bool:
        """Tells whether this was the outermost block."""
        pop_context(self)
        with self._lock:
            self._entries -= 1
            return self._entries == 0

    def close(self) -> None:
        self.executor_factory.clean_up_executors()

    @property
    def policy(self) -> Encryption | None:
        """The policy that it encrypts under, or None if its calls run in the clear."""
        return self._pipeline.policy

    def plan(self, computation: ConcreteComputation) -> Plan:
        """Returns what each party would do in a call."""
        return self._plans.get_or_make(computation, lambda: lower(self._pipeline(computation)))

    def with_noise(self, scale: float) -> ExecutionContext:
        """Returns a context with the same parties, whose policy also has `noise=scale`."""

        def make() -> ExecutionContext:
            noisy = copy.copy(self)
            ExecutionContext.__init__(
                noisy, self.executor_factory, self._pipeline.with_noise(scale)
            )
            noisy._entries = 1  # Leaving it must not close the parties that it shares.
            return noisy

        return self._noisy.get_or_make(scale, make)

    def describe(self, data: SiteData) -> dict[str, str]:
        """Returns each site's JSON account of a table's names, if its policy shares them."""
        return run_blocking(self.executor_factory.describe(data))

    def prepare(self, computation: ConcreteComputation, num_clients: int | None = None) -> None:
        """Makes the keys and encrypted zeros for one call's sums, before its data is ready."""
        if not isinstance(computation, ConcreteComputation):
            raise TypeMismatchError("Only a computation with declared types can be prepared.")
        run_blocking(self.executor_factory.prepare(self.plan(computation), num_clients))

    def invoke(self, computation: ConcreteComputation, argument: Any) -> Any:
        if isinstance(computation.type_signature.result, FunctionType):
            return returned_function(computation, argument)
        executor, request = self._prepare(computation, argument)
        return _finish(computation, run_blocking(_cancellable(executor, request)))

    async def run(self, computation: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls `computation` without blocking the running event loop.

        It may also be a plain function that calls computations, such as a round of training.
        """
        if isinstance(computation, PolymorphicComputation):
            computation, args = await asyncio.to_thread(computation.resolve, args, kwargs)
            kwargs = {}
        if not isinstance(computation, ConcreteComputation):
            return await self._run_function(computation, args, kwargs)
        argument = computation.pack(args, kwargs)
        if isinstance(computation.type_signature.result, FunctionType):
            return returned_function(computation, argument)
        executor, request = await asyncio.to_thread(self._prepare, computation, argument)
        return _finish(computation, await run_async(executor.execute(request)))

    async def _run_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise TypeMismatchError(
                f"Expected a computation or a plain function, not a {type(function).__name__}. "
                "Await an async function itself, inside `async with context:`."
            )
        cancelled = asyncio.Event()

        def call() -> Any:
            _cancelled.set(cancelled)
            with using_context(self):
                return function(*args, **kwargs)

        thread = asyncio.ensure_future(asyncio.to_thread(call))
        try:
            return await asyncio.shield(thread)
        except asyncio.CancelledError:
            background_loop().call_soon_threadsafe(cancelled.set)
            # A round may hold a lock on its privacy ledger, or be writing a checkpoint.
            await asyncio.gather(thread, return_exceptions=True)
            raise

    def _prepare(self, computation: ConcreteComputation, argument: Any) -> tuple[Executor, Request]:
        computation, argument = bind_functions(computation, argument)
        values, count = to_payloads(computation, argument)
        plan = self.plan(computation)
        executor = self.executor_factory.create_executor({} if count is None else {CLIENTS: count})
        call = CallInfo(secrets.token_hex(16), plan, count or 0, secrets.token_bytes(32))
        return executor, Request(call, values)


def adding_noise(scale: float) -> contextlib.AbstractContextManager[ExecutionContext]:
    """In this block, the key holders of the current context add noise to every sum."""
    context = current_context()
    if not isinstance(context, ExecutionContext):
        raise TypeMismatchError("adding_noise goes around a call, and not inside a computation.")
    return context.with_noise(scale)


def current_policy() -> Encryption | None:
    """The policy under which a call made here would be encrypted, or None if it would not be."""
    context = current_context()
    return context.policy if isinstance(context, ExecutionContext) else None


async def _cancellable(executor: Executor, request: Request) -> Reply:
    """Runs a plain call, and stops it if it is part of a function whose `run` is cancelled."""
    cancelled, call = _cancelled.get(), asyncio.current_task()
    if cancelled is None or call is None:
        return await executor.execute(request)
    if cancelled.is_set():
        raise asyncio.CancelledError

    async def watch() -> None:
        await cancelled.wait()
        call.cancel()

    watcher = asyncio.create_task(watch())
    try:
        return await executor.execute(request)
    finally:
        watcher.cancel()


def _finish(computation: ConcreteComputation, reply: Reply) -> Any:
    report_dropouts(reply.dropouts, stacklevel=4)
    return from_payloads(computation.type_signature.result, reply.results)


def local_context(
    compiler_fn: Pass | None = None,
    *,
    num_clients: int | None = None,
    sites: Mapping[str, Mapping[str, DataSource]] | None = None,
    threads: int | None = None,
    timeout: float | None = None,
    wrap: Callable[[str, Executor], Executor] | None = None,
    keyholders: int | None = None,
) -> ExecutionContext:
    """Simulates every party in this process; in the clear, unless `compiler_fn` encrypts.

    Args:
        compiler_fn: A pass, such as `fhe_pipeline(policy)`.
        num_clients: The cohort's size, for calls whose arguments do not tell it.
        sites: Each site's name and its registered data sets, for `SiteData` to name.
        threads: How many clients work at once. By default one for each core, or just one if the
            program has a `python_computation`, which may not be thread-safe, or only encrypts sums.
        timeout: The seconds that a client has for each round, after which it drops out.
        wrap: Given each party's name and executor, returns the executor to use in its place.
        keyholders: How many key holders to simulate. If given, every sum is masked for each of
            them, and the messages are those of a deployment.
    """
    factory = LocalExecutorFactory(
        num_clients,
        sites=sites,
        threads=threads,
        timeout=timeout,
        wrap=wrap,
        keyholders=keyholders,
        initializer=keep_calls_local,
    )
    return ExecutionContext(factory, compiler_fn)


def keep_calls_local() -> None:
    """Makes the computations that a party's Python function calls run at that party alone."""
    push_context(local_context())
