"""The entry points `fit` and `reduce`: from their arguments to a source, options and a model."""

from dataclasses import replace
from typing import Any, NamedTuple, cast

from anypca._backends.arrays import Array, make_template
from anypca._backends.blocks import ProgressMode, show_progress
from anypca._backends.cuda.transfer import validate_device
from anypca._backends.global_state import with_interrupt_cleanup
from anypca._inputs import (
    InputOptions,
    MissingValueSource,
    MomentSource,
    RowSource,
    is_batch_iterable,
    require_default_target_feasible,
    require_differentiable,
    require_missing_value_support,
    require_scores_memory,
    to_matrix_source,
)
from anypca._inputs.axis import flatten_to_rows, validate_axis
from anypca._inputs.batches import BatchStream, to_batch_stream
from anypca._inputs.features import resolve_feature_names, resolve_feature_weights
from anypca._missing import compute_pca_with_missing
from anypca._model.gradients import attach_gradients
from anypca._model.model import Model
from anypca._model.rank_selection import validate_parallel_analysis
from anypca._model.state import FitResult, ModelState
from anypca._model.transforms import ProjectionMap
from anypca._options import MissingPolicy, Options, Precision, RankRule, SolverName, Target, Whiten
from anypca._pca import compute_pca
from anypca._solvers.selection import require_supported_solver
from anypca._streaming.accumulator import accumulate_batches
from anypca._streaming.moments import Moments, get_accumulator


class Reduction(NamedTuple):
    """What `reduce` returns."""

    scores: Array
    model: Model


Reduction.__module__ = "anypca"  # so that pickles outlive any private module


@with_interrupt_cleanup
def fit(
    X: Any,
    n_components: int | RankRule | None = None,
    *,
    variance: float | None = None,
    center: bool = True,
    scale: bool = False,
    whiten: Whiten = False,
    weights: Any = None,
    feature_weights: Any = None,
    feature_names: Any = None,
    axis: int | None = None,
    missing: MissingPolicy = "error",
    solver: SolverName = "auto",
    precision: Precision = "auto",
    device: Any = None,
    differentiable: bool = False,
    progress: ProgressMode = "auto",
) -> Model:
    """Find the principal components of X, on the device where it lives.

    Parameters
    ----------
    X : array or data frame of shape (n, d), iterable of batches, or Moments
        NumPy, torch, CuPy or any Array API array; nested lists; sparse; a memory map, HDF5, zarr or
        Dask array. An iterable is read exactly once. X is never changed.
    n_components : int, "parallel" or "mle", optional
        Keep this many components, or as many as Horn's parallel analysis or Minka's rule finds.
    variance : float in (0, 1], optional
        Keep the fewest components that hold at least this fraction of the variance; 1.0 keeps
        the numerical rank. With neither option, it is 0.99.
    center : bool
        Subtract each column's mean. Without it, every variance is taken about zero.
    scale : bool
        Divide each column by its standard deviation. A constant column contributes nothing.
    whiten : bool or "zca"
        Give the scores unit variance. A component with no variance gives zeros. "zca" then
        rotates them back into the features' coordinates, so that there are d of them.
    weights : array of shape (n,) or int, optional
        Weights of 1 or more act as repeated rows, and those of 1 or less as reliabilities.
        A row of weight 0 is left out. A pandas series is matched to a pandas frame by index.
        For an iterable of batches, the index of each batch's item that holds its weights.
    feature_weights : array of shape (d,), optional
        Each column's variance counts this many times, after any scaling.
    feature_names : sequence of length d, optional
        Names for an array's columns.
    axis : int, optional
        The features lie along this axis, and all the others count rows. Without it, X is 2-D.
    missing : {"error", "estimate"}
        With "estimate", NaN, masked and null entries are treated as missing at random. The fit
        estimates the PCA of the complete data, and the model uses each row's observed entries.
    solver : {"auto", "covariance", "gram", "svd", "iterative"}
        The first solver to try. The fit falls back to a more accurate one if necessary.
    precision : {"auto", "highest"}
        The fastest dtype that meets the accuracy contract, or float64 throughout.
    device : str, optional
        Stream host or disk data through this GPU, such as "cuda". Results return to the host.
    differentiable : bool
        For a torch tensor: let gradients flow through the fit, to X and `weights`. Otherwise
        the fit is a constant, and only the projection carries gradients.
    progress : bool or "auto"
        A progress bar. "auto" shows it after two seconds, on a terminal or in a notebook.

    Returns
    -------
    Model

    Examples
    --------
    >>> model = fit([[1.0, 2.0], [2.0, 4.0], [3.0, 6.0]])
    >>> model.n_components, model.retained_variance
    (1, 1.0)
    """
    arguments = _validate_arguments(**locals())
    with show_progress(progress):
        source = arguments.source
        if isinstance(source, BatchStream):
            source = accumulate_batches(source, arguments.options, arguments.device)
        with source.enter_compute_context():
            state = _fit_source(source, arguments, with_scores=False).state
    return Model(state, make_template(source.result_template, source.working_dtype))


@with_interrupt_cleanup
def reduce(
    X: Any,
    n_components: int | RankRule | None = None,
    *,
    variance: float | None = None,
    center: bool = True,
    scale: bool = False,
    whiten: Whiten = False,
    weights: Any = None,
    feature_weights: Any = None,
    feature_names: Any = None,
    axis: int | None = None,
    missing: MissingPolicy = "error",
    solver: SolverName = "auto",
    precision: Precision = "auto",
    device: Any = None,
    differentiable: bool = False,
    progress: ProgressMode = "auto",
) -> Reduction:
    """Fit a model to X and project X with it. The parameters are those of `fit`.

    Returns
    -------
    scores : array of shape (n, k)
        Of X's array type and floating dtype, on its device.
    model : Model

    Examples
    --------
    >>> scores, model = reduce([[1.0], [2.0], [6.0]])
    >>> scores.tolist()
    [[-2.0], [-1.0], [3.0]]
    """
    arguments = None if isinstance(X, Moments) else _validate_arguments(**locals())
    if arguments is None or not isinstance(source := arguments.source, RowSource):
        raise TypeError(
            f"reduce needs to read X twice, but X is a {type(X).__name__}: loaders shuffle, "
            "generators are exhausted and Moments hold no rows. Call model = anypca.fit(X), then "
            "model.transform on the features of each batch."
        )
    options = arguments.options
    n, d = source.shape
    min_width = d if options.whiten == "zca" else min(options.target.n_components or 1, n, d)
    require_scores_memory(source, min_width)

    with show_progress(progress), source.enter_compute_context():
        state, scores = _fit_source(source, arguments, with_scores=not arguments.is_reshaped)
        model = Model(state, make_template(source.result_template, source.working_dtype))
        if scores is None and (arguments.is_reshaped or state.imputation_model):
            scores = model.transform(X, device=device)
        elif scores is None:
            scores = source.transform_rows(ProjectionMap(state))
    return Reduction(scores, model)


class _FitArguments(NamedTuple):
    source: MomentSource | BatchStream
    options: Options
    feature_weights: Any  # as passed, to be matched with column names once those are known
    device: str | None
    differentiable: bool
    is_reshaped: bool  # whether the source's rows are X with its axes moved or flattened


def _validate_arguments(
    X: Any,
    n_components: Any,
    variance: Any,
    weights: Any,
    feature_weights: Any,
    feature_names: Any,
    axis: Any,
    device: Any,
    differentiable: bool,
    progress: ProgressMode,
    **flags: Any,
) -> _FitArguments:
    """Convert X to a source, and raise every error that can be found without reading it."""
    target = Target.from_arguments(n_components, variance, allow_rules=True)
    if axis is not None:
        flags["axis"] = axis = validate_axis(axis)
    if feature_weights is not None:
        flags["feature_weights"] = resolve_feature_weights(feature_weights)
    if feature_names is not None:
        flags["feature_names"] = resolve_feature_names(feature_names)
    if device is not None:
        device = validate_device(device)
    options = Options(target, **flags)
    allow_missing = options.missing == "estimate"
    if differentiable:
        require_differentiable(X, device)
    if differentiable and allow_missing:
        raise ValueError(
            'A fit with missing="estimate" has no gradients. Fit once without differentiable=True, '
            "and then fit that model's impute(X) with it."
        )

    rows = X
    source: MomentSource | BatchStream
    if isinstance(X, Moments):
        source, options = _convert_moments_to_source(X, options, weights, device)
    elif is_batch_iterable(X):
        source = to_batch_stream(X, weights, axis)
    else:
        if axis is not None:
            rows, weights = flatten_to_rows(
                X, axis, weights, copy=differentiable, allow_missing=allow_missing
            )
        input_options = InputOptions(weights=weights, allow_missing=allow_missing)
        source = to_matrix_source(rows, input_options, device)

    if allow_missing:
        require_missing_value_support(source)
    if n_components is None and variance is None:
        require_default_target_feasible(source)
    if options.solver != "auto":
        require_supported_solver(source, options)
    if target.rule == "parallel":
        validate_parallel_analysis(source, weights)
    return _FitArguments(source, options, feature_weights, device, differentiable, rows is not X)


def _fit_source(source: MomentSource, arguments: _FitArguments, *, with_scores: bool) -> FitResult:
    """Return the state, and the scores if they were requested and the fit had to compute them."""
    options = _align_options_to_columns(arguments.options, source, arguments.feature_weights)
    if arguments.differentiable:
        return FitResult(_fit_with_gradients(cast(RowSource, source), options))
    if options.missing == "estimate":
        rows = cast(MissingValueSource, source)
        return compute_pca_with_missing(rows, options, with_scores=with_scores)
    return compute_pca(source, options, with_scores=with_scores, keep_on_device=True)


def _convert_moments_to_source(
    moments: Moments, options: Options, weights: Any, device: str | None
) -> tuple[MomentSource, Options]:
    """Return the accumulated statistics as a source, and options with their axis and precision."""
    accumulator = get_accumulator(moments)
    if weights is not None:
        raise ValueError(
            "weights cannot be applied when X is a Moments. Weights for batches go with each "
            "batch: use Moments.update(batch, weights)."
        )
    if options.missing == "estimate":
        require_missing_value_support(moments)
    is_highest = options.precision == "highest"
    is_reduced = is_highest and accumulator.compute_statistics(full=False).is_reduced_precision
    conflicts = {
        "device": device,
        "axis": None if options.axis == accumulator.axis else options.axis,
        "precision": "highest" if is_reduced else None,
    }
    for name, value in conflicts.items():
        if value is not None:
            raise ValueError(
                f"{name}={value!r} cannot be applied when X is a Moments, whose covariance is "
                f"already accumulated. Pass it to Moments({name}=...)."
            )
    precision = "highest" if is_highest else accumulator.precision
    return accumulator.to_source(), replace(options, axis=accumulator.axis, precision=precision)


def _align_options_to_columns(
    options: Options, source: MomentSource, feature_weights: Any
) -> Options:
    """Match the options to the source's columns, which a stream reveals only once it is read."""
    if names := source.names and resolve_feature_names(options.feature_names, source.names):
        options = replace(options, feature_names=names)
    if options.feature_names and feature_weights is not None:
        aligned_weights = resolve_feature_weights(feature_weights, options.feature_names)
        options = replace(options, feature_weights=aligned_weights)
    row_count, feature_count = source.shape
    if row_count:  # otherwise the error to raise is that X has no rows
        options.validate_shape(row_count, feature_count)
    return options


def _fit_with_gradients(source: RowSource, options: Options) -> ModelState:
    """The derivative of a kept component involves every other one, so all are computed."""
    all_components = Target(max(min(source.shape), 1), None)
    full_state = compute_pca(source, replace(options, target=all_components)).state
    target = options.target
    if target.rule:
        target = Target(len(compute_pca(source, options).state.spectrum.variances), None)
    weights = source.options.weights
    return attach_gradients(
        full_state.truncate(target), full_state, source.array, weights, options.center
    )
