"""Fits linear and logistic models by Newton steps on sums of gradients and Hessians.

Sites work in a basis in which the pooled design is orthonormal. Every sum is then near 1, so it
fits one fixed-point range, and loses no digits to a column's units or to near-collinearity.
"""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.analytics.session import Array, Local, Session
from fedcomp.tables.view import View

MAX_STEPS = 80
# A term is collinear if the earlier ones explain all but this share of its variance.
_COLLINEAR = 1e-10
# Under separation the least curvature shrinks by a factor of e a step. Sums resolve 1e-14.
_FLAT = 1e-11
# The squared length of the last step, in standard errors.
_CONVERGED = 1e-16


def _design(blocks: Any, request: Any) -> Any:
    centres, basis = request[0], request[1]
    return (blocks[0] - centres) @ basis[1:] + basis[0]


def _gram(_: Any, blocks: Any, request: Any) -> tuple[Any, ...]:
    z = _design(blocks, request)
    return (z.T @ z / request[2],)


def _logistic(_: Any, blocks: Any, request: Any) -> tuple[Any, ...]:
    z, y, (n, weights, scale) = _design(blocks, request), blocks[1][:, 0], request[2:]
    sign = 2 * y - 1
    margin = sign * (z @ weights)
    miss = np.exp(-np.logaddexp(0.0, margin))
    hessian = z.T @ (z * (miss * np.exp(-np.logaddexp(0.0, -margin)))[:, None])
    loss = np.sum(np.logaddexp(0.0, -margin)) / scale
    correct = np.sum((sign * margin > 0) == (y > 0))
    return hessian / n, (sign * miss) @ z / n, loss / n, correct


def _linear(_: Any, blocks: Any, request: Any) -> tuple[Any, ...]:
    z, (n, weights, scale, mean, std) = _design(blocks, request), request[2:]
    residual = ((blocks[1][:, 0] - mean) / std - z @ weights) / scale
    return z.T @ z / n, residual @ z / n, np.sum(residual * residual) / n


def _lengths(rows: Array) -> Array:
    """Unlike np.linalg.norm, this does not overflow for a column in tiny units."""
    return np.asarray(np.hypot.reduce(rows, axis=1, initial=0))


@attrs.frozen(eq=False)
class Fit:
    """Entry 0 is the intercept. What the data cannot tell is NaN."""

    coefficients: Array
    errors: Array
    measures: dict[str, Any]
    separating: tuple[int, ...] = ()


class Model:
    """The view has the terms, then the label. `collinear` maps a dropped term to its causes."""

    def __init__(self, session: Session, view: View, means: Array, stds: Array) -> None:
        self._session, self._view, self._means, self._n = session, view, means, session.rows
        self._standard = np.diag([1, *(1 / np.where(stds > 0, stds, np.inf))])
        self._basis = self._standard
        [gram] = self._sum(_gram, opens="sums of products of the model's terms")
        self.collinear: dict[int, list[int]] = {}
        kept: list[int] = []
        for term in range(len(gram)):
            weights = np.linalg.solve(gram[np.ix_(kept, kept)], gram[kept, term])
            if gram[term, term] - gram[term, kept] @ weights > _COLLINEAR * (1 + weights @ weights):
                kept.append(term)
            else:
                self.collinear[term] = [kept[i] for i in np.flatnonzero(np.abs(weights) > 1e-5)]
        self.rank = len(kept)
        self._whitening = np.zeros((len(gram), self.rank))
        self._whitening[kept] = np.linalg.inv(np.linalg.cholesky(gram[np.ix_(kept, kept)])).T
        self._basis = self._standard @ self._whitening
        # From weights in that basis to coefficients in the columns' own units.
        self._to_units = np.vstack([self._basis[0] - means @ self._basis[1:], self._basis[1:]])

    def _sum(self, local: Local, *more: Any, opens: str = "") -> Any:
        return self._session.sum(
            local,
            self._view,
            self._means,
            self._basis,
            self._n,
            *more,
            opens=opens or "the gradient, Hessian and loss of a Newton step",
            sends="the terms' pooled means and covariances, and the coefficients at each step",
        )

    def _estimates(self, weights: Array, hessian: Array) -> tuple[Array, Array]:
        curvatures, directions = np.linalg.eigh(hessian)
        spread = self._to_units @ directions / np.sqrt(self._n * np.maximum(curvatures, _FLAT))
        coefficients, errors = self._to_units @ weights, _lengths(spread)
        coefficients[list(self.collinear)] = errors[list(self.collinear)] = np.nan
        return coefficients, errors

    def linear(self, mean: float, std: float) -> Fit:
        """One step fits the model. Later ones rescale the residuals, to measure small ones."""
        weights, scale, is_perfect = np.zeros(self.rank), 1.0, False
        for steps in range(1, MAX_STEPS + 1):
            hessian, gradient, loss = self._sum(_linear, weights, scale, mean, std)
            step = np.linalg.solve(hessian, gradient)
            weights, left = weights + step * scale, max(loss - gradient @ step, 0.0)
            residual = scale * np.sqrt(left)
            if left > 2.0**-10 and steps > 1:
                break
            scale *= np.sqrt(left + 2.0**-36)
            if is_perfect := scale < 2.0**-40 * (1 + np.abs(weights).sum()):
                residual = 0.0
                self._session.note("The terms fit the label exactly, so there is no error to test.")
                break
        dof = self._n - self.rank
        sigma = residual * std * np.sqrt(self._n / dof)
        coefficients, errors = self._estimates(weights, hessian)
        coefficients *= std
        coefficients[0] += mean
        measures = {
            "steps": steps,
            "dof": dof,
            "r_squared": 1.0 if is_perfect else 1 - residual**2 * self._n / (self._n - 1),
            "residual_std": sigma,
        }
        return Fit(coefficients, errors * sigma, measures)

    def logistic(self) -> Fit:
        weights, step, best = np.zeros(self.rank), np.zeros(self.rank), np.inf
        for steps in range(1, MAX_STEPS + 1):
            scale = 1 + np.linalg.norm(weights + step)
            hessian, gradient, loss, correct = self._sum(_logistic, weights + step, scale)
            if loss * scale > best + 1e-11 * scale:
                step = step / 2
                continue
            weights, best = weights + step, loss * scale
            measures = {
                "steps": steps,
                "log_likelihood": -best * self._n,
                "accuracy": correct / self._n,
            }
            if np.linalg.eigvalsh(hessian)[0] < _FLAT:
                return self._separated(weights, step, hessian, measures)
            step = np.linalg.solve(hessian, gradient)
            if self._n * (gradient @ step) < _CONVERGED:
                return Fit(*self._estimates(weights + step, hessian), measures)
        raise fc.InvalidValueError(
            f"The fit did not settle in {MAX_STEPS} steps. Look for extreme values, or drop terms."
        )

    def _separated(self, weights: Array, step: Array, hessian: Array, measures: Any) -> Fit:
        """The likelihood is flat in some directions. Terms that have no part in those converge."""
        curvatures, directions = np.linalg.eigh(hessian)
        flat = directions[:, curvatures < 1e4 * _FLAT]
        sizes = _lengths(self._to_units)
        is_lost = _lengths(self._to_units @ flat) > 1e-4 * sizes
        coefficients, errors = self._estimates(weights, hessian)
        coefficients[is_lost] = errors[is_lost] = np.nan
        growth = np.abs(self._whitening @ step)[1:] * is_lost[1:]
        causes = np.flatnonzero(growth > growth.max() / 5) + 1
        return Fit(coefficients, errors, measures, tuple(causes.tolist()))
