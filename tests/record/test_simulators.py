"""Stand-ins for ManiSkill and mjlab, which have their interfaces and their habits."""

import types
from dataclasses import dataclass, field

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

import collector
from collector import CollectVectorDataset, Dataset, UsageError

ACTIONS = np.zeros((2, 1), np.float32)
LENGTHS = np.array([2, 5])


def column(path, name):
    return [episode[name].ravel().tolist() for episode in Dataset(path)]


class BaseEnv(gymnasium.Env):
    __module__ = "mani_skill.envs.sapien_env"
    metadata = {"render_modes": []}
    num_envs, control_timestep = 2, 0.05
    single_observation_space = single_action_space = gymnasium.spaces.Box(-9, 9, (1,))
    observation_space = action_space = batch_space(single_action_space, 2)

    def __init__(self):
        self.t = np.zeros(2, np.int32)

    def reset(self, *, seed=None, options=None):
        self.t[(options or {}).get("env_idx", slice(None))] = 0
        return np.float32(self.t[:, None]), {"elapsed_steps": self.t.copy()}

    def step(self, action):
        self.t += 1
        info = {"elapsed_steps": self.t.copy()}
        return np.float32(self.t[:, None]), np.ones(2), self.t >= LENGTHS, np.zeros(2, bool), info


class ManiSkillVectorEnv(gymnasium.vector.VectorEnv):
    num_envs, auto_reset = 2, True
    single_observation_space = single_action_space = BaseEnv.single_action_space
    unwrapped = property(lambda self: self._env)

    def __init__(self):
        self._env = BaseEnv()

    def reset(self, *, seed=None, options=None):
        return self._env.reset(options=options)

    def step(self, action):
        observation, reward, ended, truncated, info = self._env.step(action)
        info["episode"] = {"return": 10 * self._env.t}
        if ended.any():
            finals = {"final_observation": observation, "final_info": info}
            observation, info = self.reset(options={"env_idx": ended.nonzero()[0]})
            masks = ("_final_info", "_final_observation", "_elapsed_steps")
            info |= finals | dict.fromkeys(masks, ended)
        return observation, reward, ended, truncated, info


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP])
def test_a_bare_maniskill_ignores_the_mode_that_a_wrapper_left_in_its_class(
    tmp_path, monkeypatch, mode
):
    monkeypatch.setitem(BaseEnv.metadata, "autoreset_mode", mode)
    with CollectVectorDataset(gymnasium.Wrapper(BaseEnv()), tmp_path) as envs:
        envs.reset()
        envs.step(ACTIONS)
        envs.step(ACTIONS)
        assert envs.autoreset_mode is AutoresetMode.DISABLED
    assert column(tmp_path, "observ") == [[0, 1, 2]] * 2


def test_infos_are_whole_while_another_environment_ends(tmp_path):
    keys = ["elapsed_steps", "episode"]
    with CollectVectorDataset(ManiSkillVectorEnv(), tmp_path, info_keys=keys) as envs:
        envs.reset()
        for _ in range(5):
            envs.step(ACTIONS)
    counts = column(tmp_path, "observ")
    assert sorted(counts) == [[0, 1], [0, 1, 2], [0, 1, 2], [0, 1, 2, 3, 4, 5]]
    assert column(tmp_path, "info/elapsed_steps") == counts
    assert column(tmp_path, "info/episode/return") == [[10 * t for t in own] for own in counts]
    assert Dataset(tmp_path).card["fps"] == 20


@dataclass
class Box:
    shape: tuple
    dtype: str = "float32"
    low: float | tuple = -np.inf
    high: float | tuple = np.inf


@dataclass
class Dict:
    spaces: dict = field(default_factory=dict)


class ManagerBasedRlEnv:
    num_envs, step_dt, metadata, render_mode = 2, 0.02, {}, None
    single_observation_space = Dict({"actor": Dict({"t": Box((1,))})})
    single_action_space = Box((1,), low=(-1.0,), high=(1.0,))
    observation_space, action_space = Dict({"actor": Dict({"t": Box((2, 1))})}), Box((2, 1))
    unwrapped = property(lambda self: self)

    def __init__(self, auto_reset=True):
        self.cfg, self.t = types.SimpleNamespace(auto_reset=auto_reset), np.zeros((2, 1), "f4")

    def reset(self, *, seed=None, env_ids=None, options=None):
        self.t[slice(None) if env_ids is None else env_ids] = 0
        return {"actor": {"t": self.t}}, {}

    def step(self, action):
        self.t += 1
        ended = self.t[:, 0] >= LENGTHS
        self.t[ended & self.cfg.auto_reset] = 0
        return (
            {"actor": {"t": self.t}},
            np.ones(2),
            ended,
            np.zeros(2, bool),
            {"log": {"mean": 0.5}},
        )

    def close(self):
        pass


@pytest.mark.parametrize("stated", [None, "same_step"])
def test_mjlab_is_recorded(tmp_path, stated):
    with CollectVectorDataset(ManagerBasedRlEnv(), tmp_path, autoreset_mode=stated) as envs:
        envs.reset()
        for _ in range(2):
            envs.step(envs.action_space.sample())
    data = Dataset(tmp_path)
    assert column(tmp_path, "actor/t") == [[0, 1, 1], [0, 1, 2]]
    assert column(tmp_path, "has_observation") == [[True, True, False], [True] * 3]
    assert (data.schema.action_space, data.card["fps"]) == (gymnasium.spaces.Box(-1, 1, (1,)), 50)


def test_mjlab_without_auto_reset_keeps_its_final_observations(tmp_path):
    with CollectVectorDataset(ManagerBasedRlEnv(auto_reset=False), tmp_path) as envs:
        envs.reset()
        for _ in range(5):
            envs.reset(env_ids=envs.step(ACTIONS)[2].nonzero()[0])
    assert sorted(column(tmp_path, "actor/t")) == [[0, 1], [0, 1, 2], [0, 1, 2], list(range(6))]


def test_an_info_of_the_whole_batch_goes_to_every_environment(tmp_path):
    with CollectVectorDataset(ManagerBasedRlEnv(), tmp_path, info_keys=["log"]) as envs:
        envs.reset()
        envs.step(ACTIONS)
    assert column(tmp_path, "info/log/mean") == [[0, 0.5]] * 2


def test_what_is_no_simulator_is_sent_to_the_step_writer(tmp_path):
    with pytest.raises(UsageError, match="single_action_space.*StepWriter"):
        CollectVectorDataset(types.SimpleNamespace(num_envs=2), tmp_path)


def test_a_tag_before_a_streams_first_row_is_refused_with_advice_that_works(tmp_path):
    row = {"observ": 0.0, "action": 1, "reward": 1.0, "terminated": False}
    with collector.StepWriter(tmp_path, alignment="from", streams=2) as writer:
        for stream in (None, 1):
            with pytest.raises(UsageError, match=r"after add\(\) or extend\(\)"):
                writer.tag(stream, task="pick")
            writer.add(row, stream=stream or 0)
            writer.tag(stream, task="pick")
    assert [record.metadata["task"] for record in Dataset(tmp_path).records] == ["pick"] * 2
