"""PCA as a layer, and across `torch.distributed` ranks."""

from anypca._extras import require_extra

require_extra("torch", "torch")

from anypca.torch._distributed import all_reduce  # noqa: E402
from anypca.torch._online import OnlinePCA  # noqa: E402
from anypca.torch._pca import PCA  # noqa: E402

__all__ = ["PCA", "OnlinePCA", "all_reduce"]
