"""The direct solvers: an eigendecomposition of the covariance or Gram matrix, and the SVD."""

import numpy as np

from anypca._accuracy import EIGENSOLVER_ERROR, Tolerances, is_eigenvalue_resolved
from anypca._backends.arrays import get_namespace, to_numpy
from anypca._backends.base import Eigenpairs
from anypca._linalg.eigh import compute_graded_eigenpairs
from anypca._linalg.partial_eigh import compute_leading_eigenpairs
from anypca._options import Target
from anypca._solvers.operator import Operator


def solve_by_eigh(operator: Operator, target: Target, tolerances: Tolerances) -> Eigenpairs:
    """Decompose the d x d covariance or the n x n Gram matrix, whichever the operator holds."""
    eigenpairs = compute_leading_eigenpairs(
        operator.matrix, operator.diagonal, target, tolerances, operator.rounding
    )
    if operator.source or _is_last_eigenvalue_resolved(operator, eigenpairs.values, target):
        return eigenpairs
    # A stream cannot be read again for the SVD, so it gets this slower eigensolver instead.
    return compute_graded_eigenpairs(operator.matrix)


def solve_by_svd(operator: Operator, target: Target, tolerances: Tolerances) -> Eigenpairs:
    """Take the SVD of the rows' R factor: slower, but it does not square the condition number."""
    r_factor = operator.get_data_matrix().compute_r_factor()
    _, singular_values, vectors = get_namespace(r_factor).linalg.svd(r_factor, full_matrices=False)
    values = to_numpy(singular_values) ** 2
    return Eigenpairs(
        values, lambda k: vectors[:k, :], is_measured=True, has_relative_accuracy=True
    )


def _is_last_eigenvalue_resolved(operator: Operator, values: np.ndarray, target: Target) -> bool:
    if not operator.rank:
        return True
    tolerances, diagonal = operator.tolerances, operator.diagonal
    k = min(target.count_components(values, operator.trace, tolerances), operator.rank)
    floor = tolerances.compute_floor(diagonal[diagonal > 0].min(), values[0])
    error = 2 * EIGENSOLVER_ERROR * values[0]
    return bool(is_eigenvalue_resolved(max(values[k - 1], 0), error, floor, tolerances))
