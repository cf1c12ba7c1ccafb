"""Simulators in Isaac Lab's and ManiSkill's style: one `gymnasium.Env` that steps a batch."""

from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode, VectorEnv

from collector._autoreset import as_mode, inherited


class BatchedEnv(VectorEnv):
    """Passes every call on. Unless it says otherwise, such a simulator resets within the step."""

    def __init__(self, env: gymnasium.Env, stated: AutoresetMode | str | None) -> None:
        self.env, self.num_envs = env, int(inherited(env, "num_envs"))
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.single_observation_space = inherited(env, "single_observation_space")
        self.single_action_space = inherited(env, "single_action_space")
        self.metadata, self.spec, self.render_mode = env.metadata, env.spec, env.render_mode
        # ManiSkill's own class leaves resetting to its caller, or to its vector wrapper.
        bases = type(env.unwrapped).__mro__
        waits = any(base.__module__.startswith("mani_skill.") for base in bases)
        usual = "disabled" if waits else "same_step"
        declared = inherited(env, "autoreset_mode") or stated or env.metadata.get("autoreset_mode")
        self.autoreset_mode = as_mode(declared or usual)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        return self.env.step(actions)

    def render(self) -> Any:
        return self.env.render()

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def __repr__(self) -> str:
        return repr(self.env)
