"""`Monitor`: flags rows that differ from a model's, and attributes the difference to columns."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from anypca._backends.arrays import Array, cached_property
from anypca._backends.global_state import with_interrupt_cleanup
from anypca._diagnostics import validate_model
from anypca._diagnostics.distances import (
    EPSILONS,
    DistanceMap,
    InvariantColumns,
    find_invariant_columns,
)
from anypca._diagnostics.limits import compute_q_limit, compute_t2_limit, estimate_out_of_sample_q
from anypca._inputs.labeled import split_results
from anypca._model.model import Model, get_state
from anypca._serialization.schema import require_supported_format_version

PICKLE_FORMAT = 1
# A change in an invariant column adds this multiple of the calibrated `q_limit` to Q.
PENALTY_FACTOR = 10
# Bounds a residual's rounding error, in epsilons of the row's norm: twice that of its two products.
RESIDUAL_EPSILONS = 16


class Monitor:
    """Control limits for Hotelling's T² and for Q, the squared residual.

    T² is large for a row that is extreme along the components, and Q for one that is far from
    their span.

    Parameters
    ----------
    model : Model
        Fitted to rows that are known to be normal.
    X_reference : array or data frame of shape (n, d)
        Those rows, or other normal ones. They set the limit of Q, and are not kept.
    confidence : float in (0, 1)
        The fraction of new normal rows that stays under each limit.

    Attributes
    ----------
    t2_limit, q_limit : float
        They can be assigned, and `check` uses their current values.
    """

    __module__ = "anypca"  # so that pickles name no private module

    class Check(NamedTuple):
        """Each has one value for each row of X."""

        t2: Array
        q: Array
        outlier: Array

    class Contributions(NamedTuple):
        """Each has X's shape."""

        t2: Array
        q: Array

    Check.__module__ = Contributions.__module__ = "anypca"

    @with_interrupt_cleanup
    def __init__(self, model: Model, X_reference: Any, confidence: float = 0.99) -> None:
        self._model = validate_model(model)
        self._confidence = _validate_confidence(confidence)
        state = get_state(model).to_numpy()
        k, n = int(np.count_nonzero(state.spectrum.variances)), state.sample_size.independent
        if state.weighted_size:  # rows of any positive weight add to the rank, and k needs k + 1
            n = max(n, k + 1)
        if n <= k:
            raise ValueError(
                f"model has {k} components and a sample size of {n:.4g}, which leaves no degrees "
                "of freedom. Pass model.truncate(k) with a smaller k, or fit more rows."
            )
        q, reference = estimate_out_of_sample_q(state, X_reference, k, n)
        self.t2_limit = compute_t2_limit(k, n, self._confidence)
        # Rounding alone gives this Q to a row in the components' span that is at the limit of T².
        epsilon = max(EPSILONS[state.working_dtype], EPSILONS[reference.working_dtype])
        max_squared_norm = self.t2_limit * float(state.spectrum.variances[0])
        rounding_error = (RESIDUAL_EPSILONS * epsilon) ** 2 * max_squared_norm
        self.q_limit = max(compute_q_limit(q, self._confidence), rounding_error)
        penalty = PENALTY_FACTOR * self.q_limit or 1.0
        self._invariants = find_invariant_columns(state, reference, self._confidence, penalty)

    @property
    def model(self) -> Model:
        return self._model

    @property
    def confidence(self) -> float:
        return self._confidence

    @with_interrupt_cleanup
    def check(self, X: Any) -> Check:
        """Return each row's T² and Q, and whether it exceeds either limit: series, for a frame.

        Q is in the model's standardized units. A row whose statistics are NaN is an outlier.
        """
        return self.Check(**split_results(self._distance_map.transform(X), self._flag_outliers))

    @with_interrupt_cleanup
    def contributions(self, X: Any) -> Contributions:
        """Return nonnegative T² and Q contributions by column. Each row sums to its statistic."""
        state = self._distance_map.state
        t2 = DistanceMap(state, "t2").transform(X)
        return self.Contributions(t2, DistanceMap(state, "q", self._invariants).transform(X))

    def __repr__(self) -> str:
        return (
            f"<anypca.Monitor: T2 up to {self.t2_limit:.4g} and Q up to {self.q_limit:.4g}, "
            f"each for {100 * self._confidence:g}% of normal rows>"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {
            "format": PICKLE_FORMAT,
            "model": self._model,
            "confidence": self._confidence,
            "t2_limit": self.t2_limit,
            "q_limit": self.q_limit,
            "invariants": self._invariants and tuple(self._invariants),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_supported_format_version(state["format"], PICKLE_FORMAT, "This Monitor")
        self._model, self._confidence = state["model"], state["confidence"]
        self.t2_limit, self.q_limit = state["t2_limit"], state["q_limit"]
        invariants = state.get("invariants")
        self._invariants = InvariantColumns(*invariants) if invariants else None

    @cached_property
    def _distance_map(self) -> DistanceMap:
        return DistanceMap(get_state(self._model).to_numpy(), "both", self._invariants)

    def _flag_outliers(self, distances: Array) -> dict[str, Array]:
        t2, q = distances[..., 0], distances[..., 1]
        return {"t2": t2, "q": q, "outlier": ~((t2 <= self.t2_limit) & (q <= self.q_limit))}


def _validate_confidence(value: Any) -> float:
    if not (isinstance(value, numbers.Real) and 0 < float(value) < 1):
        raise ValueError(
            f"confidence is {value!r}, but must be between 0 and 1. For 99%, pass 0.99."
        )
    return float(value)
