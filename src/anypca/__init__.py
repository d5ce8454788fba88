"""PCA for any array, on the device where the array already lives."""

import importlib as _importlib
import typing as _typing

from anypca._api import Reduction, fit, reduce
from anypca._batched import Reductions, fit_each, reduce_each
from anypca._batched.models import Models
from anypca._diagnostics.monitor import Monitor
from anypca._diagnostics.varimax import Rotation, varimax
from anypca._model.model import Model, load
from anypca._serialization.legacy import register_legacy_modules as _register_legacy_modules
from anypca._streaming.moments import Moments

__all__ = [
    "Model",
    "Models",
    "Moments",
    "Monitor",
    "Reduction",
    "Reductions",
    "Rotation",
    "fit",
    "fit_each",
    "load",
    "reduce",
    "reduce_each",
    "varimax",
]
__version__ = "0.3.0"

_register_legacy_modules()


def __getattr__(name: str) -> _typing.Any:
    """Import the subpackages that need an optional dependency on first use."""
    if name in ("plot", "sklearn", "torch"):
        return _importlib.import_module(f"anypca.{name}")
    raise AttributeError(f"module 'anypca' has no attribute {name!r}")
