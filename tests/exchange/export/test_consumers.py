"""Recordings of real environments, converted and then read by the libraries that they are for."""

import os
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import collector
from collector.exchange.export import FORMATS, base


class Sampler(gym.Env):
    """Observes samples of any space, for four steps."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {"t": 0}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), 0.5, False, self.steps == 4, {"t": self.steps}


def record(env, folder, episodes=3, **options):
    """Return what the environment itself gave, to compare with."""
    played = []
    env.action_space.seed(0)
    with collector.CollectDataset(env, folder, **options) as env:
        for seed in range(episodes):
            played.append({"observations": [env.reset(seed=seed)[0]], "actions": [], "rewards": []})
            done = False
            while not done:
                played[-1]["actions"].append(env.action_space.sample())
                observation, reward, *ending, _ = env.step(played[-1]["actions"][-1])
                played[-1]["observations"].append(observation)
                played[-1]["rewards"].append(np.float32(reward))
                played[-1]["ending"], done = ending, any(ending)
            env.flush()
    return played


def assert_stacks(stacked, items):
    if isinstance(items[0], dict | tuple):
        assert type(stacked) is type(items[0]) and len(stacked) == len(items[0])
        for key in items[0] if isinstance(items[0], dict) else range(len(items[0])):
            assert_stacks(stacked[key], [item[key] for item in items])
    else:
        np.testing.assert_array_equal(np.array(stacked), np.array(items), strict=True)


@pytest.fixture
def minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return pytest.importorskip("minari")


def test_minari_loads_cartpole_and_rebuilds_its_environment(tmp_path, minari, format):
    env = gym.wrappers.TimeAwareObservation(gym.make("CartPole-v1", max_episode_steps=20))
    played = record(env, tmp_path / "ours", 6, format=format)
    assert {tuple(episode["ending"]) for episode in played} >= {(True, False), (False, True)}
    collector.convert(tmp_path / "ours", tmp_path / "minari/pole/random-v0", format="minari")

    assert list(minari.list_local_datasets()) == ["pole/random-v0"]
    data = minari.load_dataset("pole/random-v0")
    assert data.total_steps == sum(len(episode["actions"]) for episode in played)
    assert (data.observation_space, data.action_space) == (env.observation_space, env.action_space)
    again = data.recover_environment()
    for index, (episode, expected) in enumerate(zip(data, played, strict=True)):
        for key in ("observations", "actions", "rewards"):
            assert_stacks(getattr(episode, key), expected[key])
        (attributes,) = data.storage.get_episode_metadata([index])
        replayed = [again.reset(seed=attributes["seed"])[0]]
        steps = [again.step(action) for action in episode.actions]
        assert_stacks(episode.observations, replayed + [step[0] for step in steps])
        assert episode.terminations.tolist() == [step[2] for step in steps]
        assert episode.truncations.tolist() == [step[3] for step in steps]


def test_minari_loads_nested_spaces_and_exact_frames(tmp_path, minari, monkeypatch):
    monkeypatch.setattr(base, "PART_BYTES", 100_000)
    arm = spaces.Tuple([spaces.Box(-np.inf, 1, (2, 2)), spaces.MultiBinary(3)])
    image = spaces.Box(0, 255, (64, 64, 3), np.uint8)
    observations = spaces.Dict(image=image, arm=arm, goal=spaces.Text(6))
    actions = spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiDiscrete([2, 5])])
    played = record(Sampler(observations, actions), tmp_path / "ours", 5, info_keys=["t"])
    collector.convert(tmp_path / "ours", tmp_path / "minari/nested-v2", format="minari")

    data = minari.load_dataset("nested-v2")
    assert (data.observation_space, data.action_space) == (observations, actions)
    for episode, expected in zip(data, played, strict=True):
        assert_stacks(episode.observations, expected["observations"])
        assert_stacks(episode.actions, expected["actions"])
        assert episode.infos["t"].tolist() == [0, 1, 2, 3, 4]


def test_minari_loads_episodes_that_came_without_spaces(tmp_path, minari, shared):
    source = shared / "corpus/cheetah"
    collector.convert(source, tmp_path / "minari/cheetah-v0", format="minari")
    data = minari.load_dataset("cheetah-v0")
    for episode, expected in zip(data, collector.Dataset(source), strict=True):
        assert set(episode.observations) == {"image", "position", "velocity"}
        for name, values in episode.observations.items():
            np.testing.assert_array_equal(values, expected[name], strict=True)
        assert data.observation_space.contains({k: v[9] for k, v in episode.observations.items()})
        np.testing.assert_array_equal(episode.actions, expected["action"][1:], strict=True)


READ_WITH_LEROBOT = """
import sys
import numpy as np, torch
from lerobot.datasets.dataset_tools import delete_episodes
from lerobot.datasets.lerobot_dataset import LeRobotDataset

root, out = sys.argv[1:]
data = LeRobotDataset("local/test", root=root)
batch = next(iter(torch.utils.data.DataLoader(data, batch_size=len(data))))
ahead = LeRobotDataset("local/test", root=root, episodes=[1], delta_timestamps={"action": [0, 0.1]})
flat = LeRobotDataset("local/flat", root=root + "-flat")  # Its tools fail on any matrix.
fewer = delete_episodes(flat, [0], output_dir=root + "-fewer", repo_id="local/fewer")
np.savez(
    out,
    **{key: np.array(value) for key, value in batch.items()},
    ahead=ahead[0]["action"],
    mean=data.meta.stats["action"]["mean"],
    fewer=fewer.num_episodes,
)
"""


@pytest.mark.slow
def test_lerobot_loads_an_export(tmp_path, monkeypatch):
    python = os.environ.get("LEROBOT_PYTHON")
    if not python:
        pytest.skip("set LEROBOT_PYTHON to an interpreter that has lerobot[dataset]")
    monkeypatch.setattr(base, "PART_BYTES", 100_000)
    observations = spaces.Dict(
        top=spaces.Box(0, 255, (48, 64, 3), np.uint8),
        state=spaces.Box(-1, 1, (5,)),
        grid=spaces.Box(-1, 1, (2, 3)),
        room=spaces.Discrete(9),
        goal=spaces.Text(6),
    )
    env = Sampler(observations, spaces.Box(-1, 1, (2,)))
    played = record(env, tmp_path / "ours", 5, info_keys=["t"])
    for name, options in {
        "out": {"fps": 10, "task": "Wave."},
        "out-flat": {"flatten": True},
    }.items():
        collector.convert(tmp_path / "ours", tmp_path / name, "lerobot", **options)
    assert len(list(tmp_path.glob("out/data/*/*.parquet"))) > 1

    offline = {**os.environ, "HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    command = [python, "-c", READ_WITH_LEROBOT, tmp_path / "out", tmp_path / "read.npz"]
    subprocess.run(command, env=offline, check=True)
    with np.load(tmp_path / "read.npz") as read:
        seen = [observation for episode in played for observation in episode["observations"][:-1]]
        actions = [action for episode in played for action in episode["actions"]]
        for name in ("state", "grid", "room", "goal"):
            assert_stacks(read[f"observation.{name}"], [observation[name] for observation in seen])
        frames = (read["observation.images.top"] * 255).round().astype(np.uint8)
        assert_stacks(frames.transpose(0, 2, 3, 1), [observation["top"] for observation in seen])
        assert_stacks(read["action"], actions)
        assert_stacks(read["ahead"], played[1]["actions"][:2])
        np.testing.assert_allclose(read["mean"], np.mean(actions, 0), atol=1e-6)
        assert read["next.reward"].tolist() == [0.5] * 20
        assert read["next.done"].tolist() == [False, False, False, True] * 5
        assert read["next.t"].tolist() == [1, 2, 3, 4] * 5
        assert set(read["task"]) == {"Wave."} and read["fewer"] == 4


CONVERT_SLOWLY = """
import sys, time
import collector
from collector.exchange.export import base

def write_slowly(*arguments):
    write(*arguments)
    print(flush=True)
    time.sleep(next(pauses, 600))  # It never finishes, however late the kill comes.

base.PART_BYTES, write, pauses = 50_000, base.Exporter.write, iter([0.02] * 20)
base.Exporter.write = write_slowly
collector.convert(*sys.argv[1:3], format=sys.argv[3])
"""


@pytest.mark.parametrize("target", FORMATS)
def test_killed_conversion_resumes_and_converts_back(tmp_path, target, monkeypatch):
    played = record(gym.make("Pendulum-v1", max_episode_steps=9), tmp_path / "ours", 30)
    command = [sys.executable, "-c", CONVERT_SLOWLY, tmp_path / "ours", tmp_path / "out", target]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert all(process.stdout.readline() for _ in range(8))
        time.sleep(0.01)
        process.kill()
    with pytest.raises(collector.ConversionError, match="not finished"):
        collector.convert(tmp_path / "out", tmp_path / "early")

    monkeypatch.setattr(base, "PART_BYTES", 50_000)
    collector.convert(tmp_path / "ours", tmp_path / "out", format=target)
    assert not list(tmp_path.glob("out/.*"))
    collector.convert(tmp_path / "out", tmp_path / "back")
    for episode, expected in zip(collector.Dataset(tmp_path / "back"), played, strict=True):
        assert_stacks(episode["action"][1:], expected["actions"])
        assert_stacks(episode["reward"][1:], expected["rewards"])
        if target == "lerobot":
            assert_stacks(episode["observation.state"][:-1], expected["observations"][:-1])
        else:
            assert_stacks(episode["observ"], expected["observations"])


@pytest.mark.parametrize("target", FORMATS)
def test_dry_run_reports_what_the_conversion_does(tmp_path, shared, target):
    source = shared / "samples/stable_baselines/expert_pendulum.npz"
    dry = collector.convert(source, tmp_path / "out", target, dry_run=True)
    assert not (tmp_path / "out").exists()
    assert dry.notes == collector.convert(source, tmp_path / "out", target).notes
    assert any("Unknown endings" in note for note in dry.notes) == (target != "planet")


def test_dreamerv3_layout_converts_back_exactly(tmp_path, format):
    steps = np.arange(4)
    with collector.Writer(tmp_path / "ours", format=format) as writer:
        episode = {"observ": steps, "action": steps, "reward": 10.0 * steps}
        writer.write(episode, terminated=True)
    collector.convert(tmp_path / "ours", tmp_path / "replay", format="dreamerv3")
    with np.load(next((tmp_path / "replay").iterdir())) as chunk:
        assert chunk["action"].tolist() == [1, 2, 3, 0]
    collector.convert(tmp_path / "replay", tmp_path / "back", format=format)
    ((before,), (after,)) = (collector.Dataset(tmp_path / name) for name in ("ours", "back"))
    assert before.keys() == after.keys()
    for name, column in before.items():
        np.testing.assert_array_equal(after[name], column, err_msg=name, strict=True)
