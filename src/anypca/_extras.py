"""The error for an optional dependency that is not installed."""

import importlib.util


def require_extra(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(
            f"anypca.{extra} needs {module}, which is not installed. Install anypca with its "
            f'"{extra}" extra: in a clone, pip install ".[{extra}]".',
            name=module,
        )
