"""Replacements for `PCA`, `IncrementalPCA` and `TruncatedSVD` of `sklearn.decomposition`."""

from anypca._extras import require_extra

require_extra("sklearn", "sklearn")

from anypca.sklearn._pca import PCA, IncrementalPCA  # noqa: E402
from anypca.sklearn._truncated_svd import TruncatedSVD  # noqa: E402

__all__ = ["PCA", "IncrementalPCA", "TruncatedSVD"]
