"""A call whose results cannot fit in memory is refused before it reads X."""

import dask.array as da
import numpy as np
import pytest

import anypca
from tests.contract import make_noise

MODELS = anypca.fit_each(make_noise(1, 60, 50), 20)


class UnreadableFile:
    """An array of any shape. It is taken for an h5py dataset, so that no row is probed."""

    __module__, dtype = "h5py", np.dtype("float32")

    def __init__(self, *shape):
        self.shape = shape

    def __getitem__(self, index):
        pytest.fail("X was read")


def fit_wide_dask_array():
    rows = da.from_array(
        UnreadableFile(3000, 10**7), (-1, 10**6), meta=make_noise(0, 0), name=False
    )
    return anypca.fit(rows, 2000)


CALLS = {
    "many problems": lambda: anypca.fit_each(UnreadableFile(10**9, 4, 3)),
    "wide problems": lambda: anypca.fit_each(UnreadableFile(10**4, 10**3, 10**4), 500),
    "all components of a problem": lambda: anypca.fit_each(
        UnreadableFile(2, 10**4, 10**6), variance=1.0
    ),
    "scores of a stack": lambda: anypca.reduce_each(UnreadableFile(10**5, 10**5, 4), 3),
    "Models.transform": lambda: MODELS.transform(UnreadableFile(1, 10**9, 50)),
    "Models.inverse_transform": lambda: MODELS.inverse_transform(UnreadableFile(1, 10**9, 20)),
    "scores": lambda: anypca.reduce(UnreadableFile(10**9, 50), 20),
    "scores for a variance target": lambda: anypca.reduce(UnreadableFile(10**10, 50)),
    "scores along an axis": lambda: anypca.reduce(UnreadableFile(10**5, 50, 10**4), 20, axis=1),
    "components": lambda: anypca.fit(UnreadableFile(3000, 10**7), 2000),
    "all components": lambda: anypca.fit(UnreadableFile(3000, 10**7), variance=1.0),
    "components of a Dask array": fit_wide_dask_array,
    "Lanczos basis": lambda: anypca.fit(UnreadableFile(10**6, 10**6), 400),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_past_the_memory_limit_is_refused_before_reading(name, tune_backend):
    tune_backend(np.empty(0), get_free_memory=lambda array: 16e9)
    with pytest.raises(MemoryError, match=r"GB of memory, but only 16.0 GB is available\. \w"):
        CALLS[name]()
