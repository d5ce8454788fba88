"""`fit_each` and `reduce_each`: many fits in one call. `fit.py` has the steps for a stack."""

from typing import Any, NamedTuple

import numpy as np

from anypca._backends import enter_compute_context, get_compute_view, require_memory
from anypca._backends.arrays import Array, convert_like, get_namespace, make_template, to_numpy
from anypca._backends.global_state import with_interrupt_cleanup
from anypca._batched.blocks import MatrixStack, ResultAssembler
from anypca._batched.fit import fit_stack, fit_stack_with_gradients
from anypca._batched.models import Models, project_stack
from anypca._inputs import require_differentiable, to_array
from anypca._inputs.frames.frame import align_to_rows
from anypca._inputs.validation import reject_string_weights
from anypca._options import Options, Precision, Target
from anypca._stats.moments import create_weights_error


class Reductions(NamedTuple):
    """The result of `reduce_each`."""

    scores: Array
    models: Models


Reductions.__module__ = "anypca"  # so that pickles name no private module


@with_interrupt_cleanup
def fit_each(
    X: Any,
    n_components: int | None = None,
    *,
    variance: float | None = None,
    center: bool = True,
    scale: bool = False,
    whiten: bool = False,
    weights: Any = None,
    precision: Precision = "auto",
    differentiable: bool = False,
) -> Models:
    """Find the principal components of each matrix in a stack, on the device where it lives.

    Every problem meets the accuracy contract independently. One with no variance, such as a group
    of one row or none, has variances of zero.

    Parameters
    ----------
    X : array of shape (..., n, d)
        NumPy, torch, CuPy or any Array API array; nested lists; a memory map, HDF5 or zarr array.
    n_components, variance, center, scale, precision, differentiable
        As for `fit`. Each problem keeps the fewest components that reach `variance`.
    whiten : bool
        Give the scores unit variance. A component with no variance gives zeros.
    weights : array of shape (..., n), optional
        As for `fit`. For ragged groups, pad them with anything, even NaN, and pass the mask.

    Returns
    -------
    Models

    Examples
    --------
    >>> line, triangle = [[0, 0], [1, 1], [2, 2]], [[0, 0], [1, 0], [0, 1]]
    >>> fit_each([line, triangle]).n_components.tolist()
    [1, 2]
    """
    options = _build_options(n_components, variance, center, scale, whiten, precision)
    return _fit_models(X, options, weights, differentiable, with_scores=False).models


@with_interrupt_cleanup
def reduce_each(
    X: Any,
    n_components: int | None = None,
    *,
    variance: float | None = None,
    center: bool = True,
    scale: bool = False,
    whiten: bool = False,
    weights: Any = None,
    precision: Precision = "auto",
    differentiable: bool = False,
) -> Reductions:
    """Fit a model to each matrix in a stack, and project it. The parameters are `fit_each`'s.

    Returns
    -------
    scores : array of shape (..., n, k)
        In X's library and floating dtype, on its device. With a variance target, k is the
        largest count, and the scores of the other problems end in zeros.
    models : Models

    Examples
    --------
    >>> reduce_each([[[1.0], [3.0]], [[10.0], [50.0]]]).scores.tolist()
    [[[-1.0], [1.0]], [[-20.0], [20.0]]]
    """
    options = _build_options(n_components, variance, center, scale, whiten, precision)
    return _fit_models(X, options, weights, differentiable, with_scores=True)


def _build_options(
    n_components: Any, variance: Any, center: bool, scale: bool, whiten: Any, precision: Precision
) -> Options:
    if isinstance(whiten, str):
        raise TypeError(f"For a stack, whiten must be True or False, not {whiten!r}.")
    target = Target.from_arguments(n_components, variance)
    return Options(target, center, scale, whiten, precision=precision)


def _fit_models(
    X: Any, options: Options, weights: Any, differentiable: bool, *, with_scores: bool
) -> Reductions:
    if differentiable:
        require_differentiable(X, None)
    stack = MatrixStack(X)
    if not (stack.count and stack.d) or stack.n < 2:
        raise ValueError(
            f"X has shape {stack.shape}, but (..., n, d) must hold at least one problem, with at "
            "least two rows and one feature. The rows must be on axis -2."
        )
    options.validate_shape(stack.n, stack.d)
    if weights is not None:
        reject_string_weights(weights)
        weights = to_array(align_to_rows(weights, X, "weights"), "weights")
    with enter_compute_context(stack.source.result_template):
        _require_stack_memory(stack, options.target, with_scores)
        flat_weights = None if weights is None else _validate_stack_weights(weights, stack)
        if differentiable:
            state, scores = fit_stack_with_gradients(stack, flat_weights, weights, options), None
        else:
            fuses_scores = with_scores and not stack.is_autograd_tracked
            state, scores = fit_stack(stack, flat_weights, options, with_scores=fuses_scores)
        if with_scores and scores is None:
            scores = project_stack(state, stack)
        template = make_template(stack.source.result_template, state.working_dtype)
        return Reductions(scores, Models(state, template, stack.batch_shape, stack.labels))


def _require_stack_memory(stack: MatrixStack, target: Target, with_scores: bool) -> None:
    """Raise MemoryError if the results cannot fit. A variance target counts as one component."""
    k, d = target.n_components or 1, stack.d
    if target.variance == 1:  # every component is computed, for at least one problem at a time
        full_model_bytes = 2 * 8 * min(stack.n, d) * d
        require_memory(stack.template, full_model_bytes, "One model", "Pass n_components.")
    model_bytes = 8 * ((k + 3) * d + k + 4) + np.array("covariance").nbytes
    scores_bytes = ResultAssembler(stack).count_bytes(k) if with_scores else 0
    # The blocks' results and their concatenation exist at once.
    total_bytes = 2 * (stack.count * model_bytes + scores_bytes)
    purpose = f"The results for {stack.count:,} problems"
    require_memory(stack.template, total_bytes, purpose, "Pass a part of the stack at a time.")


def _validate_stack_weights(weights: Array, stack: MatrixStack) -> Array:
    """Return `weights` as a float64 `(count, n)` array on the device of the stack's blocks."""
    if tuple(weights.shape) != stack.shape[:-1]:
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}, but X has {stack.shape}. Pass one weight "
            f"for each row of each problem, with shape {stack.shape[:-1]}."
        )
    xp = get_namespace(stack.template)
    weights = convert_like(get_compute_view(weights)[...], stack.template)
    if not xp.all(xp.all(weights >= 0, axis=-1) & xp.isfinite(xp.sum(weights, axis=-1))):
        raise create_weights_error(to_numpy(weights))
    return xp.reshape(weights, (stack.count, stack.n))
