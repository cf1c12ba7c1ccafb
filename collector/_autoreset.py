"""When a vector environment resets its members."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from collector import _args
from collector._types import Flags
from collector.errors import UsageError

_MODES = "'next_step', 'same_step' or 'disabled'"


def find_mode(envs: VectorEnv, stated: AutoresetMode | str | None = None) -> AutoresetMode:
    """The attribute comes first, because some releases share `metadata` between instances."""
    inner: Any = envs
    while (own := getattr(inner, "autoreset_mode", None)) is None and inner is not envs.unwrapped:
        inner = getattr(inner, "env", envs.unwrapped)
    if own is not None and stated is not None and as_mode(own) != as_mode(stated):
        raise UsageError(
            f"autoreset_mode is {stated!r}, but {envs} has {as_mode(own)}. Leave the argument out."
        )
    # ale-py writes its own mode into the dict of the base class.
    declared = {} if envs.metadata is VectorEnv.metadata else envs.metadata
    mode = own or stated or declared.get("autoreset_mode")
    if mode is None:
        raise UsageError(
            f"{envs} does not say when it resets. Set its `autoreset_mode` attribute, or pass the "
            f"recorder autoreset_mode=, as {_MODES}."
        )
    return as_mode(mode)


def as_mode(mode: Any) -> AutoresetMode:
    for known in AutoresetMode:
        if mode in (known, known.value, known.name.lower()):
            return known
    raise UsageError(f"autoreset_mode must be {_MODES}, got {mode!r}.")


def reset_mask(options: Mapping[str, Any] | None, count: int) -> Flags:
    """Which environments `reset` restarts. Call it first: `reset` removes the mask."""
    if not options or "reset_mask" not in options:
        return np.ones(count, bool)
    mask = _args.as_numpy("reset_mask", options["reset_mask"])
    if mask.shape != (count,) or not ((mask == 0) | (mask == 1)).all():
        raise UsageError(
            f"reset_mask must be a bool array of shape ({count},), got {mask.dtype} {mask.shape}."
        )
    return mask.astype(bool)
