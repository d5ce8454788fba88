"""Principal component analysis: five steps, and a loop that falls back to higher precision.

The result is a `ModelState`, with which `_model/` projects rows:
scores = (x - mean) / scale @ components.T.
"""

from anypca._accuracy import (
    FallbackRequiredError,
    Float64RequiredError,
    check_a_priori_error,
    check_measured_error,
)
from anypca._backends.arrays import Array
from anypca._inputs import DenseSource, MomentSource
from anypca._model.rank_selection import truncate_by_rule
from anypca._model.state import FitResult, ModelState
from anypca._model.transforms import can_measure_score_variances, compute_scores_and_variances
from anypca._options import Options
from anypca._queued_fit import can_queue_gpu_fit, try_queued_gpu_fit
from anypca._solvers.operator import Decomposition, build_operator, select_components
from anypca._solvers.selection import Candidate, select_solver_candidates


def compute_pca(
    source: MomentSource,
    options: Options,
    *,
    with_scores: bool = False,
    keep_on_device: bool = False,
) -> FitResult:
    """Fit with the fastest (solver, dtype) candidate whose result meets the accuracy contract.

    With `with_scores`, the result includes the scores if the fit had to compute them anyway.
    With `keep_on_device`, the components may stay on the GPU that computed them.
    """
    rule = options.target.rule
    with_scores = with_scores and not rule
    candidates = select_solver_candidates(source, options)
    needs_float64 = False
    for candidate in candidates:
        # Nothing is more accurate than the final candidate, so its result is accepted unchecked.
        is_final = candidate is candidates[-1]
        if needs_float64 and candidate.compute_dtype != "float64" and not is_final:
            continue
        try:
            result = _fit_candidate(
                source, options, candidate, not is_final, with_scores, keep_on_device
            )
            break
        except FallbackRequiredError as error:
            if is_final:
                raise
            needs_float64 = needs_float64 or isinstance(error, Float64RequiredError)
    if not rule:
        return result
    sample_size = result.state.sample_size.independent
    return FitResult(truncate_by_rule(rule, result.state, sample_size, source, options.center))


def _fit_candidate(
    source: MomentSource,
    options: Options,
    candidate: Candidate,
    check: bool,
    with_scores: bool,
    keep_on_device: bool,
) -> FitResult:
    solver_name, compute_dtype, solve = candidate
    needs_covariance = solver_name == "covariance"

    # 1. One pass gives each column's mean and variance, and the covariance if the solver needs it.
    # A GPU queues steps 2 to 5 behind that pass. They are repeated below only for unusual data.
    if (
        keep_on_device
        and needs_covariance
        and isinstance(source, DenseSource)
        and source.reader.backend.ops.get_eigensolver
        and can_queue_gpu_fit(source, options)
    ):
        moments, result = try_queued_gpu_fit(source, options, compute_dtype, check, with_scores)
        if result is not None:
            return result
    else:
        moments = source.compute_moments(
            compute_dtype, full=needs_covariance, scale=options.rescales_columns
        )

    # 2. Center and scale. With fewer rows than columns, the operator may be the Gram matrix.
    operator = build_operator(source, moments, options, solver_name, compute_dtype)

    # 3. Its leading eigenvectors give the components, and its eigenvalues are their variances.
    eigenpairs = solve(operator, options.target, operator.tolerances)

    # 4. Choose k.
    decomposition = select_components(operator, eigenpairs, options.target)

    # 5. The model is those components, with the mean and scale that are applied before them.
    spectrum = decomposition.compute_spectrum()
    state = ModelState.from_source(
        source, moments.counts, operator.standardization, spectrum, options, solver_name
    )

    scores = (
        _check_accuracy_and_get_scores(decomposition, state, source, with_scores) if check else None
    )
    return FitResult(state, scores)


def _check_accuracy_and_get_scores(
    decomposition: Decomposition, state: ModelState, source: MomentSource, with_scores: bool
) -> Array | None:
    """Raise InsufficientPrecisionError if an eigenvalue's error may exceed its tolerance.

    Returns the scores if they served as the measurement, which saves `reduce` a pass.
    """
    if (plan := check_a_priori_error(decomposition)) is None:
        return None
    operator, k = decomposition.operator, decomposition.k
    uses_scores = with_scores and not (plan.needs_residuals or operator.is_transposed)
    if (
        uses_scores
        and k <= operator.rank
        and isinstance(source, DenseSource)
        and can_measure_score_variances(source, state)
    ):
        extra_components = decomposition.compute_vectors(plan.stop)[k:, :]
        scores, variances = compute_scores_and_variances(source, state, extra_components)
        check_measured_error(decomposition, plan, variances[plan.start :])
        return scores
    check_measured_error(decomposition, plan, *decomposition.measure_eigenpairs(plan))
    return None
