"""Chunks that DreamerV3's agent can train on."""

import os
import subprocess

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import collector


@pytest.fixture
def recorded(tmp_path):
    push = spaces.Box(np.float64([0, -np.inf]), np.float64([10, np.inf]), dtype=np.float64)
    action_space = spaces.Dict(push=push, gear=spaces.Discrete(3))
    episode = {
        "state": np.float64([0.1, 0.2, 0.3]),
        "count": np.int64([1, 2, 3]),
        "image": np.ones((3, 4, 4, 3), np.uint8),
        "action/push": np.float64([[0, 0], [0, 7], [7.5, -3]]),
        "action/gear": np.int64([0, 2, 1]),
        "reward": np.float64([0, 1, 2]),
        "info/cost": np.ones(3),
    }
    with collector.Writer(tmp_path / "ours", action_space=action_space) as writer:
        writer.write(episode, terminated=True)
    return tmp_path / "ours"


def test_for_agent_gives_its_keys_dtypes_and_scale(recorded, tmp_path):
    report = collector.convert(recorded, tmp_path / "replay", "dreamerv3", for_agent=True)
    with np.load(next((tmp_path / "replay").iterdir())) as chunk:
        assert {name: chunk[name].dtype.name for name in chunk} == {
            **dict.fromkeys(["state", "push", "reward"], "float32"),
            **dict.fromkeys(["count", "gear"], "int32"),
            **dict.fromkeys(["image", "stepid"], "uint8"),
            **dict.fromkeys(["is_first", "is_last", "is_terminal"], "bool"),
        }
        assert chunk["push"].tolist() == [[-1, 7], [0.5, -3], [0, 0]]
        assert chunk["gear"].tolist() == [2, 1, 0]
    for words in ("action/push was scaled", "no other keys): info/cost", "count was cast"):
        assert words in str(report)


def test_without_it_the_report_says_what_the_agent_cannot_take(recorded, tmp_path):
    notes = collector.convert(recorded, tmp_path / "replay", "dreamerv3").notes
    (note,) = [note for note in notes if "--for-agent" in note]
    assert "[-1, 1] (action/push)" in note and "(info/cost)" in note and "state" in note


def test_an_integer_that_does_not_fit_is_refused(tmp_path):
    with collector.Writer(tmp_path / "ours") as writer:
        writer.write({"observ": [1, 2**40], "action": [0, 1], "reward": [0, 1.0]})
    with pytest.raises(collector.SchemaError, match="observ"):
        collector.convert(tmp_path / "ours", tmp_path / "replay", "dreamerv3", for_agent=True)


@pytest.mark.slow
def test_dreamerv3_trains_on_an_export(tmp_path):
    """The manual's steps. The run itself takes too few steps to fill a batch."""
    python, checkout = (os.environ.get(f"DREAMERV3_{name}") for name in ("PYTHON", "CHECKOUT"))
    if not (python and checkout):
        pytest.skip("set DREAMERV3_PYTHON and DREAMERV3_CHECKOUT")
    with collector.CollectDataset(gym.make("Pendulum-v1"), tmp_path / "ours") as env:
        env.reset(seed=0)
        for _ in range(200):
            env.step(env.action_space.sample())
    options = {"for_agent": True, "rename": {"observ": "image"}}
    collector.convert(tmp_path / "ours", tmp_path / "run/replay", "dreamerv3", **options)
    command = [python, f"{checkout}/dreamerv3/main.py", "--logdir", tmp_path / "run"]
    command += ["--configs", "debug", "--task", "gym_Pendulum-v1", "--replay_context", "0"]
    command += ["--run.envs", "1", "--run.train_ratio", "80", "--run.log_every", "-1"]
    for steps in ("0", "20"):
        subprocess.run([*command, "--run.steps", steps], check=True)
    logged = (tmp_path / "run/metrics.jsonl").read_text()
    assert "train/loss/image" in logged
