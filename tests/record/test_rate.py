"""The recorded `fps` is that of the stored rows, or there is none."""

import copy
import functools
import itertools
import pickle

import gymnasium
import pytest
from gymnasium import wrappers
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from recorders import Pair
from toys import Counter

import collector
from collector import CollectDataset, CollectVectorDataset, Dataset, envs


class Repeat(gymnasium.Wrapper):
    """A user's own wrapper, which takes its numbers of repeats in turn."""

    def __init__(self, env, *amounts):
        super().__init__(env)
        self.amounts, self.steps = amounts, 0

    def step(self, action):
        self.steps += 1
        for _ in range(self.amounts[self.steps % len(self.amounts)]):
            result = self.env.step(action)
            if result[2] or result[3]:
                break
        return result


class NoopReset(gymnasium.Wrapper):
    def reset(self, **options):
        self.env.reset(**options)
        return self.env.step(self.action_space.sample())[0], {}


class RepeatAll(VectorWrapper):
    def step(self, actions):
        self.env.step(actions)
        return self.env.step(actions)


class Twice(PendulumEnv):
    def step(self, action):
        super().step(action)
        return super().step(action)


class Timed(Counter):
    dt = 0.1


def timed(**attributes):
    env = Counter()
    vars(env).update(attributes)
    return env


def pendulum(*amounts):
    """20 steps a second. Its episodes end in the middle of a repeat."""
    env = gymnasium.make("Pendulum-v1", max_episode_steps=18)
    return Repeat(env, *amounts) if amounts else env


def fps(path, env, steps=12, format="parquet", **options):
    vector = isinstance(env, gymnasium.vector.VectorEnv)
    recorder = CollectVectorDataset if vector else CollectDataset
    with recorder(env, path, format, **options) as env:
        env.reset(seed=0)
        for _ in range(steps):
            ended = env.step(env.action_space.sample())[2:4]
            if not vector and any(ended):
                env.reset()
    assert Dataset(path).steps and collector.verify(path).ok
    return Dataset(path).card.get("fps")


CASES = {
    "bare": (pendulum, 20),
    "ours": (lambda: envs.ActionRepeat(pendulum(), 2), 10),
    "Gymnasium's": (lambda: wrappers.MaxAndSkipObservation(pendulum(), 4), 5),
    "the user's": (lambda: pendulum(4), 5),
    "one that passes steps on": (lambda: pendulum(1), 20),
    "nested": (lambda: envs.ActionRepeat(Repeat(envs.ActionRepeat(pendulum(), 2), 2), 2), 2.5),
    "steps in a reset": (lambda: NoopReset(pendulum(4)), 5),
    "uneven": (lambda: pendulum(2, 2, 2, 3), None),
    "uneven in a later episode": (lambda: pendulum(*[4] * 8, 2), None),
    "a subclass that repeats": (Twice, None),
    "the user's time step": (lambda: Repeat(Timed(9), 2), 5),
    "a time step of the physics": (lambda: timed(dt=0.01, n_substeps=5), None),
    "both time steps": (lambda: timed(dt=0.01, decimation=5, step_dt=0.05), 20),
    "another tau": (lambda: timed(tau=0.5), None),
    "no time step": (lambda: Repeat(Counter(), 2), None),
    "on a thread": (lambda: envs.Async(lambda: envs.ActionRepeat(pendulum(), 2), "thread"), 10),
    "around a thread": (lambda: Repeat(envs.Async(pendulum, "thread"), 4), 5),
    "hidden on a thread": (lambda: envs.Async(lambda: pendulum(4), "thread"), None),
    "native vector": (lambda: gymnasium.make_vec("CartPole-v1", 2), 50),
    "around a native vector": (lambda: RepeatAll(gymnasium.make_vec("CartPole-v1", 2)), 25),
    "members that differ": (lambda: SyncVectorEnv([pendulum, lambda: pendulum(2)]), None),
    "known ones that differ": (
        lambda: SyncVectorEnv([pendulum, lambda: envs.ActionRepeat(pendulum(), 2)]),
        None,
    ),
    "processes": (
        lambda: envs.make_vector("Pendulum-v1", 2, processes=True, action_repeat=4),
        5,
    ),
    "around processes": (lambda: RepeatAll(gymnasium.make_vec("Pendulum-v1", 2, "async")), 10),
    "hidden in processes": (lambda: AsyncVectorEnv([lambda: pendulum(4)]), None),
}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("case", CASES)
def test_the_rate_is_that_of_the_rows_or_absent(tmp_path, case):
    make, expected = CASES[case]
    assert fps(tmp_path, make()) == expected


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_autoresets_of_members_do_not_count(tmp_path, mode):
    members = [lambda: NoopReset(pendulum(4)), lambda: pendulum(4)]
    assert fps(tmp_path, SyncVectorEnv(members, autoreset_mode=mode)) == 5


def test_the_first_episode_has_the_measured_rate_in_parts_and_in_a_loader(tmp_path, format):
    with CollectDataset(pendulum(2), tmp_path, format, part_bytes=64) as env:
        live = collector.Dataset(env.live_view())
        env.reset()
        for _ in range(8):
            env.step([0.0])
            assert live.card["fps"] == 10
    assert Dataset(tmp_path).card["fps"] == 10


def test_measuring_leaves_the_environment_as_it_was(tmp_path):
    with CollectDataset(pendulum(2), tmp_path) as env:
        before = set(vars(env.unwrapped))
        env.reset(seed=0)
        env.step([0.0])
        assert "step" not in set(vars(env.unwrapped)) - before
        copy.deepcopy(env).step([1.0])
        with pickle.loads(pickle.dumps(env)) as twin:
            twin.reset()
            twin.step([0.0])
    assert (len(Dataset(tmp_path)), Dataset(tmp_path).card["fps"]) == (2, 10)


def test_collect_measures_too(tmp_path):
    collector.collect(functools.partial(pendulum, 4), tmp_path, episodes=3, envs=2)
    assert Dataset(tmp_path).card["fps"] == 5


@pytest.mark.parametrize(("skips", "expected"), [(False, 10), (True, None)])
def test_an_agent_that_skips_steps_has_no_rate(tmp_path, skips, expected):
    game, numbers = Pair(), itertools.count()

    class Game:
        dt, reset = 0.1, game.reset
        observation_space, action_space = game.observation_space, game.action_space

        def step(self, actions):
            result = game.step(actions)
            if skips and next(numbers) == 0:
                del result[0]["b"]
            return result

    with collector.CollectParallelDataset(Game(), tmp_path) as env:
        env.reset()
        for _ in range(3):
            env.step({"a": 1, "b": 1})
    assert [Dataset(tmp_path / name).card.get("fps") for name in "ab"] == [10, expected]


def test_atari(tmp_path):
    ale_py = pytest.importorskip("ale_py")
    pytest.importorskip("cv2")
    gymnasium.register_envs(ale_py)

    class Acting(gymnasium.Wrapper):
        def step(self, action):
            self.unwrapped.ale.act(0)
            return self.env.step(action)

    for number, (env, expected) in enumerate(
        [
            (envs.make("atari:Pong"), 15),
            (envs.make("atari:Pong", action_repeat=2, preset="deepmind"), 30),
            (gymnasium.make("ALE/Pong-v5"), 15),
            (gymnasium.make("ALE/Pong-v5", frameskip=(2, 5)), None),
            (Acting(gymnasium.make("ALE/Pong-v5")), 12),
            (gymnasium.make_vec("ALE/Pong-v5", 2, frameskip=3), 20),
        ]
    ):
        assert fps(tmp_path / str(number), env) == expected, env


def test_the_atari_wrappers_of_stable_baselines(tmp_path):
    gymnasium.register_envs(pytest.importorskip("ale_py"))
    pytest.importorskip("cv2")
    theirs = pytest.importorskip("stable_baselines3.common.atari_wrappers")
    make = functools.partial(gymnasium.make, "ALE/Breakout-v5", frameskip=1)
    assert fps(tmp_path / "skip", theirs.MaxAndSkipEnv(make(), 3)) == 20
    assert fps(tmp_path / "all", theirs.AtariWrapper(make()), steps=80) == 15


def test_mujoco(tmp_path):
    pytest.importorskip("mujoco")
    pytest.importorskip("imageio")
    assert fps(tmp_path / "bare", gymnasium.make("HalfCheetah-v5", frame_skip=2)) == 50
    assert fps(tmp_path / "own", Repeat(gymnasium.make("Hopper-v5"), 5), steps=60) == 25


def test_dm_control(tmp_path):
    pytest.importorskip("dm_control")
    make = functools.partial(envs.make, "dmc:walker-walk", pixels=False)
    assert fps(tmp_path / "ours", make(action_repeat=2)) == 20
    assert fps(tmp_path / "own", Repeat(make(), 4)) == 10

    class Forwarding:
        """As Acme's wrappers, which pass `control_timestep` on."""

        def __init__(self, environment):
            self._environment = environment

        def __getattr__(self, name):
            return getattr(self._environment, name)

        def step(self, action):
            self._environment.step(action)
            return self._environment.step(action)

    assert fps(tmp_path / "inside", envs.DeepMindWrapper(Forwarding(make().env))) == 20
    assert fps(tmp_path / "adapter", envs.DmEnvWrapper(make().env)) == 40
