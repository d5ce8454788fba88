"""The options of a fit, validated once."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from anypca._accuracy import Tolerances
from anypca._backends.arrays import Array, get_namespace

DEFAULT_VARIANCE = 0.99

SolverName: TypeAlias = Literal["auto", "covariance", "gram", "svd", "iterative"]
Whiten: TypeAlias = bool | Literal["zca"]
RankRule: TypeAlias = Literal["parallel", "mle"]
Precision: TypeAlias = Literal["auto", "highest"]
MissingPolicy: TypeAlias = Literal["error", "estimate"]


@dataclass(frozen=True)
class Target:
    """How many components to keep: a count, or else a fraction of the variance."""

    n_components: int | None
    variance: float | None
    rule: RankRule | None = None  # chooses k afterwards, from the complete spectrum

    @classmethod
    def from_arguments(
        cls, n_components: Any, variance: Any, *, allow_rules: bool = False
    ) -> "Target":
        if n_components is None:
            return cls(None, DEFAULT_VARIANCE if variance is None else _validate_variance(variance))
        if variance is not None:
            raise ValueError(
                f"Pass either n_components or variance, not both (got {n_components!r} and "
                f"{variance!r})."
            )
        if allow_rules and isinstance(n_components, str):
            validate_choice("n_components", n_components, RankRule)
            return cls(None, 1.0, "mle" if n_components == "mle" else "parallel")
        return cls(_validate_n_components(n_components), None)

    def count_components(self, values: np.ndarray, total: float, tolerances: Tolerances) -> int:
        """Return how many of the descending variances to keep: all, if none reach the target."""
        return self.n_components or int(
            self.count_components_batched(values, np.asarray(total), tolerances)
        )

    def count_components_batched(
        self, values: Array, totals: Array, tolerances: Tolerances
    ) -> Array:
        """The same for `values` of shape (..., m) and `totals` of shape (...)."""
        xp, value_count = get_namespace(values), values.shape[-1]
        if self.variance is None or self.variance == 1 or not value_count:
            count = self.n_components or max(value_count, 1)
            return xp.zeros_like(totals, dtype=xp.int64) + count
        target_variance = (self.variance - tolerances.target_allowance) * totals[..., None]
        is_short = xp.cumulative_sum(values[..., :-1], axis=-1) < target_variance
        return xp.count_nonzero(is_short, axis=-1) + 1


def _validate_n_components(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        is_fraction = isinstance(value, float | np.floating) and 0 < value <= 1
        hint = f"To keep that fraction, pass variance={value}." if is_fraction else "Pass an int."
        raise TypeError(f"n_components must be an integer, not {value!r}. {hint}")
    if value < 1:
        raise ValueError(f"n_components is {value}, but must be at least 1.")
    return int(value)


def _validate_variance(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"variance must be a number in (0, 1], such as 0.99, not {value!r}.")
    fraction = float(value)
    if not 0 < fraction <= 1:
        percent = fraction if 1 < fraction <= 100 else 99
        raise ValueError(
            f"variance is {value}, but must be a fraction in (0, 1]. "
            f"For {percent:g}%, pass variance={percent / 100:g}."
        )
    return fraction


@dataclass(frozen=True)
class Options:
    target: Target
    center: bool
    scale: bool
    whiten: Whiten
    solver: SolverName = "auto"
    precision: Precision = "auto"
    feature_weights: np.ndarray | None = None
    feature_names: tuple[Any, ...] | None = None
    axis: int | None = None
    missing: MissingPolicy = "error"

    def __post_init__(self) -> None:
        for name, value in (("center", self.center), ("scale", self.scale)):
            if not isinstance(value, (bool, np.bool_)):
                raise TypeError(f"{name} must be True or False, not {value!r}.")
        object.__setattr__(self, "whiten", validate_whiten(self.whiten))
        validate_choice("solver", self.solver, SolverName)
        validate_choice("precision", self.precision, Precision)
        validate_choice("missing", self.missing, MissingPolicy)

    @property
    def rescales_columns(self) -> bool:
        """Whether columns are multiplied by factors, so that a tiny variance may come to matter."""
        return bool(self.scale) or self.feature_weights is not None

    def validate_shape(self, n: float, d: float) -> None:
        """Raise unless the options suit n rows of d features. An unknown length is NaN."""
        per_feature = {"feature_weights": self.feature_weights, "feature_names": self.feature_names}
        for name, values in per_feature.items():
            if values is not None and math.isfinite(d) and len(values) != d:
                raise ValueError(
                    f"{name} has {len(values)} entries, but X has {d} features. Pass one for each."
                )
        used_count = d if self.feature_weights is None else np.count_nonzero(self.feature_weights)
        if self.target.rule == "mle" and n < used_count:
            raise ValueError(
                f'n_components="mle" needs at least as many rows as features, but X has {n} and '
                f'{used_count}. Use n_components="parallel", or a variance target.'
            )
        k = self.target.n_components
        if k is not None and (k > n or k > d):
            limit, unit = (n, "rows") if n < d else (d, "features")
            raise ValueError(
                f"n_components is {k}, but {limit} {unit} have at most {limit} components. "
                f"Pass n_components <= {limit}, or variance=1.0 to keep all."
            )


def validate_whiten(whiten: Any) -> Whiten:
    if isinstance(whiten, (bool, np.bool_)):
        return bool(whiten)
    if isinstance(whiten, str) and whiten == "zca":
        return "zca"
    raise TypeError(f'whiten must be True or False, or else "zca", not {whiten!r}.')


def validate_choice(name: str, value: Any, literal_type: Any) -> None:
    if not isinstance(value, str) or value not in literal_type.__args__:
        choices = ", ".join(map(repr, literal_type.__args__))
        raise ValueError(f"{name} must be one of {choices}, not {value!r}.")
