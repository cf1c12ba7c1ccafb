"""Simulators in the style of Isaac Lab, mjlab and ManiSkill: one object that steps a batch."""

from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from collector._autoreset import as_mode, inherited

_NEEDED = ("num_envs", "single_observation_space", "single_action_space", "reset", "step")


def is_simulator(env: Any) -> bool:
    """It need be no `gymnasium.Env`, as mjlab's is not."""
    return hasattr(env, "__dict__") and all(inherited(env, name) is not None for name in _NEEDED)


def is_maniskill(env: Any) -> bool:
    return any(base.__module__.startswith("mani_skill.") for base in type(env).__mro__)


class BatchedEnv(VectorEnv):
    """Passes every call on. Unless it says otherwise, such a simulator resets within the step."""

    def __init__(self, env: Any, stated: AutoresetMode | str | None) -> None:
        self.env, self.num_envs = env, int(inherited(env, "num_envs"))
        self.single_observation_space, self.observation_space = self._spaces("observation_space")
        self.single_action_space, self.action_space = self._spaces("action_space")
        self.metadata = getattr(env, "metadata", {})
        self.spec, self.render_mode = (getattr(env, name, None) for name in ("spec", "render_mode"))
        self.autoreset_mode = as_mode(inherited(env, "autoreset_mode") or stated or self._mode())

    def _spaces(self, name: str) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
        single, batch = inherited(self.env, f"single_{name}"), inherited(self.env, name)
        if not isinstance(single, gymnasium.Space):
            from collector.envs.adapters import as_gymnasium_space

            single = as_gymnasium_space(single)
        own = isinstance(batch, gymnasium.Space)
        return single, batch if own else batch_space(single, self.num_envs)

    def _mode(self) -> Any:
        """Vector environments write their own mode into the `metadata` of their members' class."""
        inner, declared = self.unwrapped, self.metadata.get("autoreset_mode")
        if is_maniskill(inner):  # It leaves resetting to its caller, or to its vector wrapper.
            shared = inner.metadata.get("autoreset_mode")
            return "disabled" if declared in (None, shared) else declared
        if getattr(inherited(self.env, "cfg"), "auto_reset", True) is False:  # mjlab
            return "disabled"
        return declared if declared and self.metadata is not gymnasium.Env.metadata else "same_step"

    def reset(
        self, *, seed: Any = None, options: Mapping[str, Any] | None = None, **more: Any
    ) -> Any:
        return self.env.reset(seed=seed, options=options, **more)

    def step(self, actions: Any) -> Any:
        return self.env.step(actions)

    def render(self) -> Any:
        return self.env.render()

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def __repr__(self) -> str:
        return repr(self.env)
