"""Analyses of a fitted model: the varimax rotation, and control limits for new rows."""

from typing import Any

from anypca._model.model import Model


def validate_model(model: Any) -> Model:
    if not isinstance(model, Model):
        raise TypeError(
            f"model must be an anypca.Model, not {type(model).__name__}. Pass the result of "
            "anypca.fit, an estimator's model_ or a layer's model."
        )
    return model
