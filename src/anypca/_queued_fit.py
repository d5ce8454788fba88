"""The five steps of _pca.py on a GPU, queued before the host has read any of their results.

The host validates them afterwards, while the projection runs. The queued steps are correct for
ordinary data. For any other, only the moments are kept, and _pca.py repeats the other steps.
"""

import math
from dataclasses import replace

import numpy as np

from anypca._accuracy import (
    EIGENSOLVER_ERROR,
    NOISE_THRESHOLD,
    check_a_priori_error,
    check_measured_error,
    get_tolerances,
)
from anypca._backends import start_download
from anypca._backends.arrays import Array, ComputeDtype, convert_like
from anypca._backends.base import Eigenpairs
from anypca._blockwise import moments as moments_pass
from anypca._inputs import DenseSource
from anypca._model.state import FitResult, ModelState
from anypca._model.transforms import QueuedScores, is_in_float32_range, queue_gpu_projection
from anypca._options import Options
from anypca._solvers.operator import Decomposition, build_operator, find_small_feature_weights
from anypca._stats.moments import NO_ROUNDING_ERROR, MomentStatistics
from anypca._stats.spectrum import Spectrum, normalize_signs, threshold_discarded_variance

# The accuracy check measures any discarded component that could overtake a kept one. At least
# this many are projected too, and more if they fit in the projection's last tile.
MIN_EXTRA_COMPONENTS = 4
TILE_COMPONENTS = 8


def can_queue_gpu_fit(source: DenseSource, options: Options) -> bool:
    reader = source.resident_reader
    return bool(
        reader
        and (get_eigensolver := reader.backend.ops.get_eigensolver)
        and get_eigensolver(reader.template, reader.d)
        and reader.counts.has_positive_dof
        and not options.target.rule
        and find_small_feature_weights(options.feature_weights) is None
    )


def try_queued_gpu_fit(
    source: DenseSource,
    options: Options,
    compute_dtype: ComputeDtype,
    check: bool,
    with_scores: bool,
) -> tuple[MomentStatistics, FitResult | None]:
    """Return the moments, and a fit whose components are on the GPU unless the data is unusual."""
    reader, target = source.reader, options.target
    ops, counts, d = reader.backend.ops, reader.counts, reader.d

    # 1 and 2. The covariance, centered and scaled.
    queued = moments_pass.queue_moments(reader, compute_dtype, full=True)
    mean, variance, covariance = queued.scatter[:3]
    weights = (
        None if options.feature_weights is None else convert_like(options.feature_weights, mean)
    )
    unchecked = MomentStatistics(
        counts, queued.shift, mean, variance, variance, covariance, NO_ROUNDING_ERROR
    )
    standardization, matrix = unchecked.standardize_unchecked(
        center=options.center, scale=options.scale, weights=weights
    )

    # 3 and 4. The eigenpairs, and k. Rounding must not give a constant column any weight.
    create_eigensolver = ops.get_eigensolver and ops.get_eigensolver(matrix, d)
    assert create_eigensolver  # by can_queue_gpu_fit
    eigensolver = create_eigensolver(matrix)
    diagonal = standardization.standardized_variance
    if not (k := target.n_components):
        values, host_diagonal = start_download(eigensolver.values, diagonal)()
        tolerances = get_tolerances(source.working_dtype, streamed=False)
        k = target.count_components(np.maximum(values, 0), float(host_diagonal.sum()), tolerances)
    width = min(TILE_COMPONENTS * math.ceil((k + MIN_EXTRA_COMPONENTS) / TILE_COMPONENTS), d)
    vectors, errors = eigensolver.compute_vectors(width, diagonal > 0)
    vectors = normalize_signs(vectors)

    # 5. The model, and the scores.
    wait_for_results = start_download(
        eigensolver.values, diagonal, errors, *queued.list_arrays_to_download()
    )
    variances = eigensolver.values[:width]
    if options.whiten:  # which must not magnify an extra component that has no variance
        variances = reader.xp.maximum(variances, variances[k - 1])
    spectrum = Spectrum(vectors, variances, math.nan, math.nan)
    state = ModelState.from_source(source, counts, standardization, spectrum, options, "covariance")
    projection = queue_gpu_projection(source.array, state, k) if with_scores else None

    # The host's validation, with the same checks as on any other device.
    values, host_diagonal, errors, *moment_vectors = wait_for_results()
    moments = moments_pass.validate_and_refine_moments(
        reader, compute_dtype, queued, moment_vectors, scale=options.rescales_columns
    )
    vector_moments = moments._replace(covariance=None)
    operator = build_operator(source, vector_moments, options, "covariance", compute_dtype)
    accurate_count = eigensolver.count_accurate(values, errors)

    def compute_vectors(count: int) -> Array:
        if count <= accurate_count:
            return vectors[:count, :]
        return ops.compute_eigenpairs(matrix, count, False).compute_vectors(count)

    decomposition = Decomposition(operator, Eigenpairs(values, compute_vectors), target)
    floor = operator.tolerances.compute_floor(operator.diagonal.max(), values[0])
    is_ordinary = (
        moments.covariance is covariance  # the pass was not repeated
        and np.array_equal(operator.diagonal > 0, host_diagonal > 0)
        and decomposition.k == k <= min(accurate_count, operator.rank)
        and values[k - 1] > max(floor, NOISE_THRESHOLD * values[0])
    )
    if not is_ordinary:
        return moments, None
    if not is_in_float32_range(operator.standardization):
        projection = None
    if check:
        is_measurable = source.has_no_weights_or_offset
        _check_accuracy(decomposition, projection if is_measurable else None, accurate_count)

    all_pairs = Spectrum(vectors, values, operator.trace, 0.0)
    discarded = threshold_discarded_variance(
        all_pairs, values[k:].sum(), np.asarray(d - k), d, operator.tolerances, EIGENSOLVER_ERROR
    )
    spectrum = Spectrum(vectors[:k, :], values[:k], operator.trace, float(discarded))
    state = replace(state, standardization=operator.standardization, spectrum=spectrum)
    if projection and np.isfinite(projection.wait_for_variances()[:k]).all():
        return moments, FitResult(state, projection.scores)
    return moments, FitResult(state)


def _check_accuracy(
    decomposition: Decomposition, projection: QueuedScores | None, accurate_count: int
) -> None:
    """Raise InsufficientPrecisionError if an eigenvalue's error may exceed its tolerance."""
    if (plan := check_a_priori_error(decomposition)) is None:
        return
    if projection and plan.stop <= accurate_count and not plan.needs_residuals:
        variances = projection.wait_for_variances()[plan.start : plan.stop]
        check_measured_error(decomposition, plan, variances)
    else:
        check_measured_error(decomposition, plan, *decomposition.measure_eigenpairs(plan))
