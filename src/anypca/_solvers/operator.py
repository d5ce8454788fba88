"""The symmetric matrix that a solver decomposes, and the components that its eigenpairs give."""

import math
from dataclasses import dataclass, replace

import numpy as np

from anypca._accuracy import (
    EIGENSOLVER_ERROR,
    NOISE_THRESHOLD,
    DtypeRangeError,
    MeasurementPlan,
    Tolerances,
    get_tolerances,
    is_eigenvalue_resolved,
)
from anypca._backends import get_backend
from anypca._backends.arrays import (
    ACCUMULATION_DTYPES,
    Array,
    ComputeDtype,
    FloatDtype,
    convert_like,
    divide_or_zero,
    get_namespace,
    to_numpy,
)
from anypca._backends.base import Eigenpairs, RoundingErrorBound
from anypca._backends.blocks import multiply_in_parallel
from anypca._blockwise.matrix import DataMatrix
from anypca._inputs.source import MomentSource, RowSource
from anypca._linalg.cholesky_qr import compute_orthonormalizer
from anypca._options import Options, Target
from anypca._stats.moments import (
    NEGLIGIBLE_VARIANCE_RATIO,
    UNDERFLOW_THRESHOLD,
    MomentStatistics,
    SampleCounts,
    Standardization,
    get_diagonal,
)
from anypca._stats.spectrum import Spectrum, complete_orthonormal_rows, truncate_spectrum

# Cholesky QR is accurate while each row's off-diagonal cosines add up to less than this.
MAX_OFF_DIAGONAL_SUM = 0.5
# Down to this fraction of the largest feature weight, a reconstruction magnifies errors 30 times.
SMALL_WEIGHT_RATIO = 1e-3
# Zeroing an entry this small in a unit vector costs less orthogonality than any tolerance allows.
NEGLIGIBLE_ENTRY = 1e-13
# The mean variance along this many random vectors understates the total that they sample by this
# factor less than once in 1e13.
RANK_TEST_VECTORS = 16
RANK_TEST_SAFETY_FACTOR = 100


@dataclass(frozen=True)
class Operator:
    """The covariance A.T @ A of the standardized rows A or, if `is_transposed`, their Gram matrix.

    The two have the same nonzero eigenvalues, so a solver may take whichever is smaller.
    """

    source: RowSource | None  # None if the rows cannot be read again
    counts: SampleCounts
    standardization: Standardization
    tolerances: Tolerances
    rank: int  # an upper bound: too few rows, or constant columns, make later eigenvalues zero
    trace: float
    dtype: FloatDtype  # of products with the rows
    rounding: RoundingErrorBound  # of those products
    matrix: Array | None  # None unless the solver needs it formed
    diagonal: np.ndarray  # of `matrix` if that is formed, and otherwise of the covariance
    is_transposed: bool
    is_matrix_free: bool  # whether the solver multiplies the rows by thin matrices alone

    @property
    def size(self) -> int:
        return self.counts.n_samples if self.is_transposed else len(self.standardization.variance)

    def get_data_matrix(self, *, thin: bool = False) -> DataMatrix:
        """Return the implicit F for which the operator is F.T @ F. Each product reads the rows.

        With `thin`, F is multiplied only by thin matrices, so sparse rows need not be centered.
        """
        assert self.source is not None
        thin = thin or self.is_matrix_free
        data = self.source.create_data_matrix(
            self.standardization, self.counts.divisor, self.dtype, thin=thin
        )
        return data.T if self.is_transposed else data


def build_operator(
    source: MomentSource,
    moments: MomentStatistics,
    options: Options,
    solver_name: str,
    compute_dtype: ComputeDtype,
) -> Operator:
    """Center and scale as `options` specify, in the form that the named solver decomposes."""
    counts, feature_count = moments.counts, len(moments.variance)
    counts.require_positive_dof()
    options.validate_shape(counts.n_samples, feature_count)
    standardization, covariance = moments.standardize(
        center=options.center, scale=options.scale, weights=options.feature_weights
    )
    diagonal = standardization.standardized_variance
    is_wide = counts.n_samples < feature_count and "gram" in source.supported_solvers
    operator = Operator(
        source if isinstance(source, RowSource) else None,
        counts,
        standardization,
        get_tolerances(source.working_dtype, streamed=source.is_streamed),
        rank=min(counts.n_nonzero - options.center, int(np.count_nonzero(diagonal))),
        trace=float(diagonal.sum()),
        dtype=ACCUMULATION_DTYPES[compute_dtype],
        rounding=moments.rounding,
        matrix=covariance,
        diagonal=diagonal,
        is_transposed=solver_name == "gram" or (is_wide and solver_name != "covariance"),
        is_matrix_free=solver_name == "iterative",
    )
    return _form_gram_matrix(operator) if solver_name == "gram" else operator


def _form_gram_matrix(operator: Operator) -> Operator:
    dtype = operator.dtype
    min_variance = UNDERFLOW_THRESHOLD[dtype] / NEGLIGIBLE_VARIANCE_RATIO[dtype]
    if dtype == "float32" and 0 < operator.diagonal.max() < min_variance:
        raise DtypeRangeError("The products of X's rows underflow float32.")
    matrix = operator.get_data_matrix().compute_covariance()
    diagonal = np.abs(to_numpy(get_diagonal(matrix)))
    if not np.isfinite(diagonal.sum()):
        raise DtypeRangeError(f"The products of X's rows overflow {dtype}. Divide X by a constant.")
    # The product may have been computed on another device, as the moments were, and copied here.
    rounding = get_backend(matrix).get_rounding_bound(dtype).combine(operator.rounding)
    return replace(operator, matrix=matrix, diagonal=diagonal, rounding=rounding)


class Decomposition:
    """An operator's leading eigenpairs, and the number `k` of them that the target keeps."""

    def __init__(self, operator: Operator, eigenpairs: Eigenpairs, target: Target) -> None:
        self.operator = operator
        self.eigenpairs = eigenpairs
        self.target = target
        self.tolerances = operator.tolerances
        self.values = np.maximum(eigenpairs.values[: operator.rank], 0)
        self.k = target.count_components(self.values, operator.trace, self.tolerances)
        self._vectors: Array = None

    def compute_vectors(self, count: int) -> Array:
        """Return the leading eigenvectors as rows, on the device that computed them."""
        if self._vectors is None or self._vectors.shape[0] < count:
            vectors = self.eigenpairs.compute_vectors(max(count, self.k))
            is_numpy = isinstance(vectors, np.ndarray)
            self._vectors = np.ascontiguousarray(vectors) if is_numpy else vectors
        return self._vectors[: min(count, self._vectors.shape[0]), :]

    def compute_spectrum(self) -> Spectrum:
        """Return the kept components. Variances under the tolerances' floors become zero."""
        operator, eigenpairs, k = self.operator, self.eigenpairs, self.k
        vectors = np.ascontiguousarray(to_numpy(self.compute_vectors(k)))
        if operator.is_transposed:
            # Past the rank the directions are noise, which would need the much slower QR.
            vectors = to_numpy(_convert_gram_eigenvectors(operator, vectors[: operator.rank or k]))
            vectors = vectors if len(vectors) == k else complete_orthonormal_rows(vectors, k)
        elif operator.standardization.feature_weights is not None:
            vectors = _refine_small_weight_entries(operator, vectors)
        values = np.zeros(max(len(eigenpairs.values), k))
        values[: operator.rank] = eigenpairs.values[: operator.rank]
        column_variance = operator.standardization.standardized_variance
        resolution = 0.0 if eigenpairs.has_relative_accuracy else EIGENSOLVER_ERROR
        all_pairs = Spectrum(vectors, values, operator.trace, eigenpairs.residual_trace)
        spectrum = truncate_spectrum(
            all_pairs, k, column_variance, self.target, self.tolerances, resolution
        )
        components = spectrum.components
        if operator.rank == len(column_variance):  # so no column is constant
            return spectrum
        zeroed_entries = vectors[: len(components), column_variance == 0]
        if np.abs(zeroed_entries).max(initial=0) > NEGLIGIBLE_ENTRY:
            # Zeroing the constant columns has rotated the components slightly toward each other.
            inverse_cholesky = compute_orthonormalizer(components @ components.T)
            if inverse_cholesky is not None:
                return replace(spectrum, components=inverse_cholesky @ components)
        return spectrum

    def average_by_squared_eigenvectors(self, count: int, *per_column: np.ndarray) -> np.ndarray:
        """Average each array with the squared entries of each of `count` eigenvectors."""
        vectors = self.compute_vectors(count)
        return to_numpy(convert_like(np.stack(per_column), vectors) @ (vectors * vectors).T)

    def measure_eigenpairs(self, plan: MeasurementPlan) -> tuple[np.ndarray, float]:
        """Return the rows' variances along the planned eigenvectors, and their largest residual."""
        data = self.operator.get_data_matrix()
        vectors = self.compute_vectors(plan.stop)[plan.start :, :]
        if not plan.needs_residuals:  # which take twice as long
            return to_numpy(data.compute_variances(vectors)), 0.0
        vectors = to_numpy(vectors)
        products = to_numpy(data.multiply_covariance(vectors))
        residuals = products - self.values[plan.start : plan.stop, None] * vectors
        return np.vecdot(products, vectors), float(np.linalg.norm(residuals, axis=1).max())


def select_components(operator: Operator, eigenpairs: Eigenpairs, target: Target) -> Decomposition:
    """Choose k, after lowering the rank if the target reaches past it and the rows confirm it.

    A float64 product cannot resolve any eigenvalue under 1e-15 of the largest, and the floor
    for float64 data is 1e-22. One thin pass measures the variance outside the resolved ones.
    """
    decomposition = Decomposition(operator, eigenpairs, target)
    tolerances, values = operator.tolerances, eigenpairs.values
    if tolerances.leading_floor >= EIGENSOLVER_ERROR or eigenpairs.is_measured:
        return decomposition
    k = min(decomposition.k, operator.rank)
    noise_level = NOISE_THRESHOLD * values[0]
    if not (operator.source and k and values[k - 1] <= noise_level < values[0]):
        return decomposition
    rank = int(np.count_nonzero(values > noise_level))
    # If the last resolved eigenvalue is inaccurate, the SVD must follow whatever the rank.
    if not is_eigenvalue_resolved(values[rank - 1], EIGENSOLVER_ERROR * values[0], 0, tolerances):
        return decomposition

    basis = to_numpy(eigenpairs.compute_vectors(k))[:rank]
    probes = np.random.default_rng(0).standard_normal((RANK_TEST_VECTORS, operator.size))
    for _ in range(2):
        probes -= (probes @ basis.T) @ basis
    outside_variance = np.mean(to_numpy(operator.get_data_matrix().compute_variances(probes)))
    floor = tolerances.compute_floor(0.0, values[0])
    if not RANK_TEST_SAFETY_FACTOR * outside_variance <= floor:
        return decomposition
    values = np.where(np.arange(len(values)) < rank, values, 0)
    eigenpairs = eigenpairs._replace(values=values, residual_trace=0)
    return Decomposition(replace(operator, rank=rank), eigenpairs, target)


def find_small_feature_weights(weights: np.ndarray | None) -> np.ndarray | None:
    """Return the mask of the columns whose eigenvector entries need refining, if there are any."""
    if weights is None:
        return None
    mask: np.ndarray = (weights > 0) & (weights < SMALL_WEIGHT_RATIO * weights.max())
    return mask if mask.any() else None


def _refine_small_weight_entries(operator: Operator, vectors: np.ndarray) -> np.ndarray:
    """Recompute the entries of columns with very small feature weights as those of C v / L.

    An eigensolver's error is alike in every entry, and a reconstruction divides each entry by the
    root of its column's weight. In C v / L, an entry's error is proportional to its own column.
    """
    if (is_small := find_small_feature_weights(operator.standardization.feature_weights)) is None:
        return vectors
    if operator.matrix is None:
        products = to_numpy(operator.get_data_matrix(thin=True).multiply_covariance(vectors))
    else:
        products = to_numpy(convert_like(vectors, operator.matrix) @ operator.matrix)
    values = np.vecdot(products, vectors).clip(0)[:, None]
    # This bounds the norm of a row of C, so the product shrinks the error where L is larger.
    row_norms = np.sqrt(operator.standardization.standardized_variance) * np.sqrt(values.max())
    is_improved = is_small & (row_norms < values)
    vectors = np.where(is_improved, products * divide_or_zero(1.0, values), vectors)
    return np.asarray(compute_orthonormalizer(vectors @ vectors.T) @ vectors)


def _convert_gram_eigenvectors(operator: Operator, vectors: np.ndarray) -> Array:
    """Return the principal components, A.T @ v, for the Gram matrix's eigenvectors v.

    Each picks up traces of the larger components, which orthonormalizing in order removes.
    """
    directions = operator.get_data_matrix().project(vectors)
    backend = get_backend(directions)
    with backend.runtime.limit_threads_if_small(vectors.shape[0] ** 3):
        gram = to_numpy(multiply_in_parallel(backend, directions.T, directions))
        norms = np.sqrt(gram.diagonal())
        cosines = gram / norms / norms[:, None]
        off_diagonal_sum = np.abs(cosines).sum(axis=1).max() - 1
        if math.isfinite(off_diagonal_sum) and off_diagonal_sum < MAX_OFF_DIAGONAL_SUM:
            inverse_cholesky = convert_like(compute_orthonormalizer(cosines) / norms, directions)
            return multiply_in_parallel(backend, inverse_cholesky, directions.T)
        # Some directions are noise or zero, which Householder QR replaces by orthogonal ones.
        return get_namespace(directions).linalg.qr(directions)[0].T
