"""When a vector environment resets its members."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from collector import _args
from collector._types import Flags
from collector.errors import UsageError

_MODES = "'next_step', 'same_step' or 'disabled'"


def is_batched(env: Any) -> bool:
    """Whether `env` is a `gymnasium.Env` that steps a batch, as Isaac Lab's and ManiSkill's do.

    A batch of one does not count if it takes its action without that axis.
    """
    if not isinstance(env, gymnasium.Env):
        return False
    count, single = (inherited(env, name) for name in ("num_envs", "single_action_space"))
    if not isinstance(count, int | np.integer) or single is None:
        return False
    return bool(count > 1 or env.action_space == batch_space(single, 1))


def inherited(env: Any, name: str) -> Any:
    """The attribute of a wrapper, or else of the first one inside it that has it, or None."""
    while not (name in vars(env) or hasattr(type(env), name)) and "env" in vars(env):
        env = env.env
    return getattr(env, name) if name in vars(env) or hasattr(type(env), name) else None


def resets_in_next_step(env: Any) -> "gymnasium.wrappers.Autoreset[Any, Any] | None":
    """Gymnasium's `Autoreset` among the wrappers of `env`."""
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.Autoreset):
            return env
        env = env.env
    return None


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
    if own is None and isinstance(resets := inherited(envs, "auto_reset"), bool):
        # ManiSkill's vector wrapper, whose metadata always says same-step.
        declared = {"autoreset_mode": "same_step" if resets else "disabled"}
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
    if options and options.get("env_idx") is not None:  # ManiSkill
        return np.isin(np.arange(count), _args.as_numpy("env_idx", options["env_idx"]))
    if not options or "reset_mask" not in options:
        return np.ones(count, bool)
    mask = _args.as_numpy("reset_mask", options["reset_mask"])
    if mask.shape != (count,) or not ((mask == 0) | (mask == 1)).all():
        raise UsageError(
            f"reset_mask must be a bool array of shape ({count},), got {mask.dtype} {mask.shape}."
        )
    return mask.astype(bool)
