"""Plots of a model and its scores. Each takes any backend's arrays, and returns its axes."""

from anypca._extras import require_extra

require_extra("matplotlib", "plot")

from anypca.plot._biplot import biplot  # noqa: E402
from anypca.plot._charts import monitor, scree  # noqa: E402
from anypca.plot._scatter import scores  # noqa: E402

__all__ = ["biplot", "monitor", "scores", "scree"]
