"""CuPy's cuBLAS arguments, in every layout."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from anypca._backends import get_backend
from tests.array_backends import to_host
from tests.contract import make_noise

pytestmark = pytest.mark.backends("cupy")
LAYOUTS = {
    "rows": lambda to_backend, a: to_backend(a),
    "columns": lambda to_backend, a: to_backend(a.mT.copy()).swapaxes(-1, -2),
    "padded": lambda to_backend, a: to_backend(np.concatenate([a, a], axis=-1))[..., : a.shape[-1]],
    "strided": lambda to_backend, a: to_backend(np.repeat(a, 2, axis=-1))[..., ::2],
    "reversed": lambda to_backend, a: to_backend(np.flip(a).copy())[
        (slice(None, None, -1),) * a.ndim
    ],
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_matmul_in_every_layout(backend, dtype):
    cases = itertools.product([(), (3,)], (1, 4), (1, 5), (1, 6), LAYOUTS, LAYOUTS)
    for batch, m, k, n, first, second in cases:
        left, right = (
            make_noise(*batch, m, k, dtype=dtype),
            make_noise(*batch, k, n, seed=1, dtype=dtype),
        )
        operands = LAYOUTS[first](backend, left), LAYOUTS[second](backend, right)
        with operands[0].device:
            product = get_backend(operands[0]).ops.matmul(*operands)
        assert_allclose(to_host(product), left @ right, atol=1e-5, strict=True)
