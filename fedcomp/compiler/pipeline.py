"""Runs passes in order, and remembers the results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import attrs

from fedcomp.compiler.bound import Bound
from fedcomp.compiler.encrypt import Encrypt
from fedcomp.compiler.place import Place
from fedcomp.compiler.policy import Encryption
from fedcomp.compiler.simplify import simplify
from fedcomp.compiler.verify import Verify
from fedcomp.core.caching import BoundedCache
from fedcomp.core.collector import collector_paused
from fedcomp.core.errors import CompileError, PrivacyError, TypeMismatchError
from fedcomp.language.computation import Computation, ConcreteComputation
from fedcomp.language.flattening import flatten

Pass: TypeAlias = Callable[[Any], Computation]

_CACHED_COMPUTATIONS = 64


class CompilerPipeline:
    """A sequence of passes, each a function from computation to computation of the same type.

    A pipeline is itself a pass. If it holds a Verify, that runs again after any later pass.
    """

    def __init__(self, *passes: Pass) -> None:
        flat: list[Pass] = []
        for each in passes:
            if not callable(each):
                raise TypeMismatchError(f"A pass is a function, not a {type(each).__name__}.")
            flat += each.passes if isinstance(each, CompilerPipeline) else [each]
        self._passes = tuple(flat)
        rechecks = [each for each in flat[:-1] if isinstance(each, Verify)]
        self._schedule: tuple[Pass, ...] = (*_joined(flat), *rechecks)
        self._cache: BoundedCache[Computation, Computation] = BoundedCache(_CACHED_COMPUTATIONS)

    @property
    def passes(self) -> tuple[Pass, ...]:
        return self._passes

    @property
    def policy(self) -> Encryption | None:
        """The policy that its programs are verified against, or None if it does not encrypt."""
        return next((each.policy for each in self._passes if isinstance(each, Verify)), None)

    def compile(self, computation: Computation) -> Computation:
        if not isinstance(computation, Computation):
            raise TypeMismatchError(
                f"Expected a computation with declared parameter types, not {computation!r}."
            )
        return self._cache.get_or_make(computation, lambda: self._run_passes(computation))

    __call__ = compile

    def with_noise(self, scale: float) -> CompilerPipeline:
        """The same passes, under a policy that also has `noise=scale`."""
        if self.policy is None:
            raise PrivacyError(
                "Key holders add noise only to encrypted sums, and this context does not encrypt. "
                "Run under fhe_pipeline()."
            )

        def noisy(each: Pass) -> Pass:
            if not isinstance(each, (Bound, Place, Encrypt, Verify)):
                return each
            if each.policy.noise not in (None, scale):
                raise PrivacyError(
                    f"The call needs noise of scale {scale}, and the context's policy has "
                    f"noise={each.policy.noise}. Leave `noise` out of the policy."
                )
            return attrs.evolve(each, policy=attrs.evolve(each.policy, noise=scale))

        return CompilerPipeline(*map(noisy, self._passes))

    @collector_paused()
    def _run_passes(self, computation: Computation) -> Computation:
        for each in self._schedule:
            computation = apply_pass(each, computation)
        return computation


def _joined(passes: list[Pass]) -> list[Pass]:
    """Runs the passes that encrypt only sums as one, which hands a flow from each to the next.

    For a model of many tensors, building blocks between the passes costs more than they do.
    """
    for start in range(len(passes) - 3):
        first, bound, place, encrypt = passes[start : start + 4]
        if first is simplify and type(bound) is Bound and type(encrypt) is Encrypt:  # noqa: SIM102
            if type(place) is Place and not place.may_place:
                return [*passes[:start], _EncryptSums(bound, encrypt), *passes[start + 4 :]]
    return passes


@attrs.frozen
class _EncryptSums:
    bound: Bound
    encrypt: Encrypt

    def __call__(self, computation: Computation) -> Computation:
        return self.encrypt.on_flow(self.bound.on_flow(flatten(computation))).to_computation()


def apply_pass(each: Pass, before: Computation) -> Computation:
    after = each(before)
    name = getattr(each, "__name__", type(each).__name__)
    if not isinstance(after, Computation):
        raise TypeMismatchError(
            f"The pass {name} returned a {type(after).__name__}, not a computation."
        )
    if isinstance(before, ConcreteComputation) and after.type_signature != before.type_signature:
        raise CompileError(
            f"The pass {name} changed the type {before.type_signature} to {after.type_signature}."
        )
    return after


def fhe_pipeline(policy: Encryption | None = None) -> CompilerPipeline:
    """The pipeline that encrypts every sum, and the maps that `policy` calls for."""
    policy = checked_policy(policy)
    return CompilerPipeline(simplify, Bound(policy), Place(policy), Encrypt(policy), Verify(policy))


def checked_policy(policy: Encryption | None) -> Encryption:
    if policy is not None and not isinstance(policy, Encryption):
        raise TypeMismatchError(f"A policy is an Encryption, not a {type(policy).__name__}.")
    return policy or Encryption()
