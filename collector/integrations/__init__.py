"""Adapters for other people's trainers. Importing one imports its library."""

import importlib
from typing import Any

_MODULES = ("lerobot", "sb3", "stable_worldmodel")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
