"""Whether float16 suits a fit, decided in advance so that a forward pass waits for no GPU."""

import math

import numpy as np

FLOAT16 = np.finfo(np.float16)
FLOAT16_MAX = float(FLOAT16.max)
# A normal score is further than this many deviations from its mean twice in a billion rows.
MAX_SCORE_DEVIATIONS = 6


def can_float16_represent_scores(max_variance: float, whiten: bool) -> bool:
    return bool(whiten) or MAX_SCORE_DEVIATIONS * math.sqrt(max_variance) <= FLOAT16_MAX


@np.errstate(all="ignore")  # a value that overflows float16 fails the comparison
def can_float16_represent_operands(
    encoder: np.ndarray, variance: np.ndarray, weight_sum: float
) -> bool:
    """Return whether centered rows and a (k, d) encoder lose only rounding error in float16."""
    deviation = np.sqrt(variance)
    # The centered rows' squares sum to `weight_sum` variances, which bounds any one of them.
    is_in_range = deviation.max() * math.sqrt(weight_sum) <= FLOAT16_MAX
    max_underflow = np.minimum(deviation, float(FLOAT16.smallest_subnormal))
    error = abs(encoder.astype(np.float16) - encoder) * deviation + abs(encoder) * max_underflow
    tolerance = float(FLOAT16.eps) * np.linalg.norm(encoder * deviation, axis=1)
    return bool(is_in_range and (np.linalg.norm(error, axis=1) <= tolerance).all())
