"""The interfaces between an input and the rest of the package, one for each capability.

Every source has moments. A `RowSource` can also read its rows again, for products and transforms,
and a `MissingValueSource` can also pass over rows that have missing values.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from anypca._backends import enter_compute_context
from anypca._backends.arrays import Array, ComputeDtype, FloatDtype
from anypca._blockwise.matrix import DataMatrix
from anypca._blockwise.transform import BlockMap as BlockMap
from anypca._inputs.frames.names import Names
from anypca._stats.moments import MomentStatistics, Standardization

T = TypeVar("T")


class InputOptions(NamedTuple):
    """How to read one argument."""

    name: str = "X"  # of the argument, for error messages
    # The columns to select from labeled data, or a function that selects them from its labels.
    columns: Names | Callable[[Names], Names] | None = None
    weights: Any = None
    # For error messages: the position in a stream or a larger array. NaN if it is unknown.
    first_row: float = 0
    first_column: int = 0
    is_output: bool = False
    allow_missing: bool = False  # whether masked entries are read as NaN
    has_per_feature_result: bool = False  # whether the result has a value for each input entry


DEFAULT_INPUT_OPTIONS = InputOptions()


class ProductCosts(NamedTuple):
    """Estimated times, in multiply-adds of a dense product."""

    square_product: float  # forming the smaller of the covariance and the Gram matrix
    per_pass: float  # the fixed part of a product with a thin matrix
    per_vector: float  # the part for each column of that matrix


class ProductMap(NamedTuple):
    """A row map that needs only Y @ matrix and Y**2 @ square_weights, where Y = X - shift."""

    shift: Array | None  # zero for most columns, so that sparse rows stay sparse
    matrix: Array
    square_weights: Array | None  # (d, 1)
    combine_products: BlockMap  # takes the two products, concatenated by column


class RowMap(ABC):
    """A picklable function of each row, such as a model's `transform`."""

    input_spec: tuple[int, str]  # the length of a row, and a plural noun for its entries
    output_width: int | None  # None if a row's result is a scalar
    output_labels: Names | str  # the result's column names, or the name of its series
    is_differentiable: bool  # whether its own operands require gradients
    # Whether results have the working dtype, because they could overflow a 16-bit input's dtype.
    uses_working_dtype = False
    nan_offsets: Array | None = None  # added to each result: NaN for an undefined column, or 0
    is_imputation = False  # whether the result is the row with its missing entries filled
    preserves_integers = False  # whether imputed 64-bit integers keep their dtype

    @abstractmethod
    def create_block_map(self, X: Array, dtype: Any, template: Array) -> BlockMap:
        """Return the function of X's 2-D blocks, on `template`'s device, for results in `dtype`."""

    def create_product_map(self, template: Array) -> ProductMap | None:
        """Return the form for sparse rows, or None if there is none or it would lose digits."""
        return None

    def split_offset(self) -> "tuple[Array, RowMap] | None":
        """Return an offset near a very large mean and the map of X - offset, or else None."""
        return None


class MomentSource(ABC):
    """Data whose mean and covariance are available. Use it within `enter_compute_context`."""

    shape: tuple[Any, ...]  # with NaN for an unknown length
    working_dtype: FloatDtype
    result_template: Array  # an array of the results' library and device
    names: Names | None = None
    # Whether the moments were accumulated from a stream, which has higher tolerance floors.
    is_streamed = False
    supported_solvers: tuple[str, ...] = ("covariance",)

    @property
    @abstractmethod
    def work_template(self) -> Array:
        """An array of the library and device on which products are computed."""

    def enter_compute_context(self) -> AbstractContextManager[object]:
        return enter_compute_context(self.work_template)

    @abstractmethod
    def compute_moments(
        self, compute_dtype: ComputeDtype, *, full: bool = True, scale: bool = True
    ) -> MomentStatistics:
        """Return the column means and variances, and with `full` the covariance, in one pass.

        With `scale`, a variance is accurate however small it is relative to the others.
        """


class RowSource(MomentSource):
    """Rows that can be read repeatedly."""

    array: Array  # an array, `LazyBlocks` or a Dask array, which shares the caller's memory
    options: InputOptions
    original_width: int | None = None  # of a labeled input, before `options.columns` is applied
    reshape_hint: str | None = None  # how to make the input 2-D, if it has no `reshape`
    supported_solvers: tuple[str, ...] = ("covariance", "gram", "svd", "iterative")

    @abstractmethod
    def with_device(self, device: str | None) -> Self:
        """Return a source that streams these rows to the GPU `device`, if they are on the host."""

    @abstractmethod
    def get_compute_dtypes(self, size: int, *, thin: bool = False) -> list[ComputeDtype]:
        """Return the dtypes for a `size` x `size` product or for `thin` ones, fastest first."""

    @abstractmethod
    def estimate_costs(self) -> ProductCosts: ...

    @abstractmethod
    def create_data_matrix(
        self,
        standardization: Standardization,
        divisor: float,
        dtype: FloatDtype,
        *,
        thin: bool = False,
    ) -> DataMatrix:
        """Return the standardized rows. With `thin`, it need only multiply thin matrices."""

    @abstractmethod
    def map_reduce_rows(self, function: Callable[[Any], T], merge: Callable[[T, T], T]) -> T:
        """Apply `function` to the `BlockReader` of each partition, and `merge` the results."""

    @abstractmethod
    def transform_rows(self, row_map: RowMap, dtype: Any = None, out: Array = None) -> Any:
        """Return `row_map` of the `(..., d)` rows, in the input's type of container or in `out`."""


class MissingValueSource(RowSource):
    """Dense rows, in which NaN can stand for a missing value."""

    @abstractmethod
    def to_filled_source(self, values: Array, has_empty_rows: bool) -> "MissingValueSource":
        """Return a source with `values[j]` for NaN in column j, and weight 0 for all-NaN rows."""

    @abstractmethod
    def transform_to_source(self, row_map: RowMap, has_empty_rows: bool) -> "MissingValueSource":
        """Return a source of `row_map`'s results, with weight 0 for all-NaN rows."""

    @abstractmethod
    def subtract_offset(self) -> "tuple[np.ndarray, MissingValueSource] | None":
        """Return an offset near each large column, and the rows minus that offset in float64.

        The result is None unless float64 would round some of the source's 64-bit integers.
        """
