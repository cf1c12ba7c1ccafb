"""Datasets over a writer that is still taking rows."""

from collections.abc import Sequence
from typing import Any


def watched(data: Any, columns: Sequence[str] | None = None) -> Any:
    """Return the live Dataset of a StepWriter or a recorder, and anything else as it is."""
    return data._watch(columns) if hasattr(type(data), "_watch") else data
