import collections

import numpy as np
import pytest
from gymnasium import spaces

from collector.envs import DmEnvWrapper, MinimumDuration, OldGymWrapper, make
from collector.errors import CollectorWarning, UsageError

gym = pytest.importorskip("gym")
dm_env = pytest.importorskip("dm_env")
specs = dm_env.specs


@pytest.mark.parametrize(("limit", "ending"), [(5, (False, True)), (500, (True, False))])
def test_old_gym_equals_a_plain_loop_and_tells_its_endings_apart(limit, ending):
    def build():
        return gym.wrappers.TimeLimit(gym.make("CartPole-v1").unwrapped, limit)

    plain, env = build(), OldGymWrapper(build())
    observation, _ = env.reset(seed=3)
    np.testing.assert_array_equal(observation, plain.reset(seed=3), strict=True)
    done = False
    while not done:
        expected, expected_reward, done, _ = plain.step(1)
        observation, reward, *flags, _ = env.step(1)
        np.testing.assert_array_equal(observation, expected, strict=True)
        assert (reward, any(flags)) == (expected_reward, done)
    assert tuple(flags) == ending
    assert observation in env.observation_space and env.action_space == spaces.Discrete(2)


class Oldest(gym.Env):
    """The API up to Gym 0.21, with an observation that looks like (observation, info)."""

    action_space = gym.spaces.MultiDiscrete([2, 3])
    observation_space = gym.spaces.Tuple(
        [gym.spaces.Discrete(100), gym.spaces.Dict({"on": gym.spaces.MultiBinary(2)})]
    )

    def seed(self, seed=None):
        self.start = seed

    def reset(self):
        return self.start, {"on": np.ones(2, np.int8)}

    def step(self, action):
        return self.reset(), 1.0, True, {"TimeLimit.truncated": False}

    def render(self, mode="human"):
        return np.zeros((8, 8, 3), np.uint8) if mode == "rgb_array" else None


def test_the_oldest_gym_api_is_seeded_rendered_and_adapted_by_make(module):
    module.Oldest = Oldest
    env = make("toys:Oldest", pixels=True, size=4)
    observation, info = env.reset(seed=42)
    assert observation["state"][0] == 42 and info == {} and observation in env.observation_space
    assert env.step(env.action_space.sample())[2:4] == (True, False)
    assert env.get_wrapper_attr("start") == 42
    with pytest.raises(UsageError, match="no reset options"):
        env.reset(options={"level": 1})


def test_the_newest_gym_api_passes_through(Counter):
    env = OldGymWrapper(Counter(1))
    assert env.reset(seed=0)[1] == {}
    assert env.step(0)[1:] == (10, True, False, {"t": 1})


Pair = collections.namedtuple("Pair", "force gear")


class Steps(dm_env.Environment):
    def __init__(self, discount=0.0, start=0):
        self.discount, self.start = discount, start

    def observation_spec(self):
        return {
            "t": specs.Array((), np.int32),
            "more": [specs.BoundedArray((2,), np.float32, 0, [1, 2]), specs.Array((1,), bool)],
            "mode": specs.DiscreteArray(3),
            "task": specs.StringArray(()),
        }

    def action_spec(self):
        return Pair(specs.BoundedArray((1,), np.float32, -1, 1), specs.DiscreteArray(2))

    def observe(self):
        more = [np.ones(2, np.float32), np.ones(1, bool)]
        task = np.array("go on", object)
        return {"t": np.int32(self.start + self.t), "more": more, "mode": np.int32(2), "task": task}

    def reset(self):
        self.t = 0
        return dm_env.restart(self.observe())

    def step(self, action):
        self.action_spec().force.validate(action.force)
        self.action_spec().gear.validate(action.gear)
        self.t += 1
        kind = dm_env.StepType.LAST if self.t == 2 else dm_env.StepType.MID
        return dm_env.TimeStep(kind, 10.0 * self.t, self.discount, self.observe())


@pytest.mark.parametrize(("discount", "terminated"), [(0.0, True), (1.0, False), (0.5, False)])
def test_only_a_last_step_with_discount_zero_terminates(discount, terminated):
    env = DmEnvWrapper(Steps(discount))
    observation, info = env.reset()
    assert observation in env.observation_space and info == {"discount": 1.0}
    assert env.step(env.action_space.sample())[1:4] == (10, False, False)
    observation, *rest = env.step(env.action_space.sample())
    assert rest == [20, terminated, not terminated, {"discount": discount}]
    assert observation["t"] == 2 and observation["task"] == "go on"
    with pytest.raises(UsageError, match="reset"):
        env.step(env.action_space.sample())


def test_a_seed_is_applied_or_warned_about():
    with pytest.warns(CollectorWarning, match="reseed="):
        DmEnvWrapper(Steps()).reset(seed=5)
    env = DmEnvWrapper(Steps(), reseed=lambda old, seed: Steps(start=seed))
    assert env.reset(seed=5)[0]["t"] == 5


def test_bad_actions_and_environments_are_refused():
    env = DmEnvWrapper(Steps())
    env.reset()
    with pytest.raises(UsageError, match="shape"):
        env.step(([0, 0], 1))
    with pytest.raises(UsageError, match="fits int32"):
        env.step(([0], 0.5))
    for adapter in (DmEnvWrapper, OldGymWrapper):
        with pytest.raises(UsageError, match="Expected a"):
            adapter("CartPole-v1")


def test_a_dm_env_can_be_held_to_a_minimum_duration(module):
    module.Steps = Steps
    env = MinimumDuration(make("toys:Steps"), 4, hold=True)
    env.reset()
    steps = [env.step(env.action_space.sample()) for _ in range(4)]
    seen = [(step[0]["t"], step[1], step[2]) for step in steps]
    assert seen == [(1, 10, False), (2, 20, False), (2, 0, False), (2, 0, True)]
