"""Atari on ale-py: the usual preprocessing, its presets, and lives as episodes."""

from __future__ import annotations

import copy
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.wrappers import AtariPreprocessing, ClipReward, FrameStackObservation

from collector import _args
from collector._autoreset import find_mode, reset_mask
from collector._optional import require
from collector._types import Array
from collector.envs._common import Reset, Size, Step, map_leaves, suggest
from collector.envs.observations import ObservationDict
from collector.errors import UsageError

_PRESETS: dict[str | None, dict[str, Any]] = {
    None: {"size": 64, "grey": False, "stack": 1},
    "diamond": {"size": 64, "grey": False, "stack": 1},
    "deepmind": {"size": 84, "grey": True, "stack": 4},
}


class AtariFrames(AtariPreprocessing):
    """Gymnasium's preprocessing, except that an episode's last observation shows its last screen.

    The original leaves its frame-skipping loop before reading the screen, and repeats an old one.
    """

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = super().step(action)
        if terminated or truncated:
            read = self.ale.getScreenGrayscale if self.grayscale_obs else self.ale.getScreenRGB
            for buffer in self.obs_buffer:
                read(buffer)
            observation = self._get_obs()  # type: ignore[no-untyped-call]
        return observation, reward, terminated, truncated, info


def _game_id(game: str) -> str:
    games = [
        spec.name
        for spec in gymnasium.registry.values()
        if spec.namespace == "ALE" and "-" not in spec.name
    ]
    for name in games:
        if name.lower() == game.replace("_", "").lower():
            return f"ALE/{name}-v5"
    advice = suggest(game, games, "Name a game, as in 'atari:Pong' or 'atari:MsPacman'.")
    raise UsageError(f"ale-py has no game {game!r}. {advice}")


def make_atari(
    game: str,
    *,
    preset: str | None = None,
    size: Size | None = None,
    action_repeat: int = 4,
    noops: int = 30,
    training: bool = True,
    **kwargs: Any,
) -> gymnasium.Env:
    """Build what `make("atari:Game")` returns. Other keyword arguments go to ale-py."""
    if not isinstance(preset, str | None) or preset not in _PRESETS:
        raise UsageError(f"preset must be 'diamond' or 'deepmind', got {preset!r}.")
    settings = _PRESETS[preset]
    height, width = _args.height_width("size", settings["size"] if size is None else size)
    noops, training = _args.whole_number("noops", noops, 0), _args.flag("training", training)
    for name in kwargs.keys() & {"frameskip", "obs_type", "continuous", "sound_obs"}:
        raise UsageError(
            f"atari: descriptors do not take {name}. Use action_repeat and preset, or make the "
            "plain Gymnasium id, such as 'ALE/Pong-v5'."
        )
    ale = require("ale_py", purpose="An atari: environment", package="ale-py")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)  # No banner for every console.
    require("cv2", purpose="An atari: environment", package="opencv-python-headless")
    kwargs = {"repeat_action_probability": 0.0, "render_mode": "rgb_array", **kwargs}
    env: gymnasium.Env = AtariFrames(
        gymnasium.make(_game_id(game), frameskip=1, **kwargs),
        noop_max=noops,
        frame_skip=action_repeat,
        screen_size=height if height == width else (width, height),
        grayscale_obs=settings["grey"],
    )
    env.metadata = {**env.metadata, "render_fps": 60 / action_repeat}
    if settings["stack"] > 1:
        env = FrameStackObservation(env, settings["stack"])
    if preset == "deepmind" and training:
        env = ClipReward(env, -1.0, 1.0)
    return ObservationDict(env, "image") if preset is None else env


class DoneOnLifeLoss(VectorWrapper):
    """Report each lost life as a termination, while the game goes on through all its lives.

    It goes around the vector environment, which therefore never sees these endings and does not
    restart the game. To whatever is outside, they follow the environment's own autoreset mode:

    - same step: the observation is both `final_obs` and the start of the next life;
    - next step: the following action is replaced by a no-op, and that step starts the next life.
      Any reward that it earns is paid one step later;
    - disabled: `reset` with a `reset_mask` restarts only the games that are over.

    `info["life_lost"]` marks the endings that this wrapper made.
    """

    def __init__(self, env: VectorEnv) -> None:
        if not isinstance(env, VectorEnv):
            raise UsageError(
                "DoneOnLifeLoss goes around a vector environment, such as "
                f"make_vector('atari:Breakout', 1), got {type(env).__name__}."
            )
        super().__init__(env)
        self.autoreset_mode = find_mode(env)
        self._lives = np.zeros(self.num_envs, np.int64)
        self._lost = np.zeros(self.num_envs, bool)
        self._owed = np.zeros(self.num_envs)
        self._latest: Reset = (None, {})

    def _count_lives(self, info: dict[str, Any]) -> Array:
        if "lives" not in info:
            raise UsageError(
                f"DoneOnLifeLoss needs info['lives'], as ale-py gives it, got {sorted(info)}."
            )
        if "env_id" in info and not np.array_equal(info["env_id"], np.arange(self.num_envs)):
            raise UsageError("DoneOnLifeLoss needs every game in each step. Leave out batch_size.")
        return np.where(info.get("_lives", True), info["lives"], self._lives)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Reset:
        asked = restart = reset_mask(options, self.num_envs)
        if options and "reset_mask" in options and self.autoreset_mode == AutoresetMode.DISABLED:
            restart = asked & ~self._lost
            options = {**options, "reset_mask": restart}
        self._lost &= ~asked
        self._owed[asked] = 0
        if asked.any() and not restart.any():
            return copy.deepcopy(self._latest)
        observation, info = self.env.reset(seed=seed, options=options)
        self._lives = self._count_lives(info)
        return observation, info

    def step(self, actions: Any) -> Step:
        resuming = self._lost & (self.autoreset_mode == AutoresetMode.NEXT_STEP)
        if resuming.any():
            actions = np.array(actions)
            actions[resuming] = 0
        observation, reward, terminated, truncated, info = self.env.step(actions)
        over = terminated | truncated
        if resuming.any() or self._owed.any():
            due = reward + self._owed
            self._owed = np.where(resuming & ~over, due, 0)
            reward = (due - self._owed).astype(reward.dtype)
        lives = self._count_lives(info)
        # Some games show zero lives for a few frames before they end by themselves.
        lost = (lives < self._lives) & (lives > 0) & ~over & ~resuming
        self._lives, self._lost = lives, lost
        if lost.any() and self.autoreset_mode == AutoresetMode.DISABLED:
            self._latest = copy.deepcopy((observation, info))
        if lost.any() and self.autoreset_mode == AutoresetMode.SAME_STEP:
            info = self._with_finals(observation, info, lost)
        info = {**info, "life_lost": lost.copy(), "_life_lost": np.ones_like(lost)}
        return observation, reward, terminated | lost, truncated, info

    def _with_finals(self, batch: Any, info: dict[str, Any], lost: Array) -> dict[str, Any]:
        info = copy.deepcopy(info)
        if "env_id" in info:  # ale-py's own vector environment, whose `final_obs` is a dense batch.
            info.setdefault("final_obs", np.zeros_like(batch))[lost] = batch[lost]
            return info
        for index in map(int, np.flatnonzero(lost)):
            final = _row(self.single_observation_space, batch, index)
            final_info = _info_row(info, index)
            info = self._add_info(info, {"final_obs": final, "final_info": final_info}, index)
        return info


def _row(space: gymnasium.Space[Any], batch: Any, index: int) -> Any:
    return map_leaves(lambda path, leaf, values: copy.copy(values[index]), space, batch)


def _info_row(info: dict[str, Any], index: int) -> dict[str, Any]:
    return {
        key: _info_row(value, index) if isinstance(value, dict) else value[index]
        for key, value in info.items()
        if f"_{key}" in info and info[f"_{key}"][index]
    }
