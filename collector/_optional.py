"""Imports of optional packages, with the install command when one is missing."""

import importlib
from types import ModuleType

from collector.errors import MissingDependencyError


def require(module: str, *, purpose: str, package: str | None = None) -> ModuleType:
    """Import `module`, or say that `purpose` needs it and how to install `package`."""
    top = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != top:
            raise
        package = package or top
        raise MissingDependencyError(
            f"{purpose} needs {package}, which is not installed. Run: pip install '{package}'"
        ) from error
