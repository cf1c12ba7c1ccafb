import gymnasium as gym
import numpy as np
import orjson
import pytest

import collector
from collector.check.alignment.by_replay import check_alignment
from collector.cli.main import main
from collector.dataset.dataset import view_of
from collector.schema.environment import environment_from_json


def record(path, env_id, policy=None, episodes=8, **options):
    with collector.CollectDataset(gym.make(env_id, **options), path) as env:
        env.action_space.seed(0)
        for seed in range(episodes):
            observation, done = env.reset(seed=seed)[0], False
            while not done:
                action = policy(observation) if policy else env.action_space.sample()
                observation, _, *ending, _ = env.step(action)
                done = any(ending)
    return collector.Dataset(path)


def rewritten(data, path, shifts, edit=None, named=True):
    """A copy in which each episode's actions are so many rows late, as a faulty importer makes."""
    with collector.Writer(path) as writer:
        if named:
            described = orjson.loads(view_of(data).index.part(0).environment.json)
            described["spec"] |= edit or {}
            writer._environment = environment_from_json(described)
        for episode, record, shift in zip(data, data.records, shifts, strict=False):
            episode["action"] = np.roll(episode["action"], shift, axis=0)
            episode["action"][0] = 0
            writer.write(episode, seed=record.seed)
    return collector.Dataset(path)


@pytest.mark.parametrize(
    "env_id, policy, options",
    [
        (
            "FrozenLake-v1",
            lambda place: [0, 3, 3, 3, 0, 0, 2, 0, 3, 1, 0, 0, 0, 2, 1, 0][place],
            {},
        ),
        ("Pendulum-v1", lambda s: np.tanh(s[1:2] - s[2:] / 4), {"max_episode_steps": 30, "g": 5}),
        ("Hopper-v5", lambda s: np.tanh(5 * s[5:8] + 0.3).astype("f4"), {"max_episode_steps": 30}),
    ],
)
def test_replay_finds_the_shift_under_a_deterministic_policy(tmp_path, env_id, policy, options):
    if env_id == "Hopper-v5":
        pytest.importorskip("mujoco")
    data = record(tmp_path / "recorded", env_id, policy, 4, **options)
    for shift in (0, -1, 1):
        result = check_alignment(rewritten(data, tmp_path / str(shift), [shift] * 4))
        assert (result.shift, result.method) == (shift, "replay"), result


def test_a_few_shifted_episodes_are_found_and_counted(tmp_path):
    data = record(tmp_path / "recorded", "Pendulum-v1", max_episode_steps=30)
    result = check_alignment(rewritten(data, tmp_path / "mixed", [0] * 6 + [-1] * 2))
    assert result.verdict == "shifted" and "in 2 of 8 episodes" in result.reason


def test_episodes_that_replay_do_not_vouch_for_the_others(tmp_path):
    record(tmp_path / "both", "Pendulum-v1", episodes=1)
    other = record(tmp_path / "other", "Pendulum-v1", episodes=2)
    result = check_alignment(rewritten(other, tmp_path / "both", [1, 1], named=False))
    assert (result.shift, result.method) == (1, "statistics")
    assert "the 2 episodes that cannot be replayed" in result.reason


def test_another_environment_gives_no_verdict_by_replay(tmp_path):
    data = record(tmp_path / "recorded", "Pendulum-v1", episodes=2, g=5)
    result = check_alignment(rewritten(data, tmp_path / "copy", [0, 0], {"kwargs": {"g": 10}}))
    assert (result.verdict, result.method) == ("aligned", "statistics")
    assert "gives other observations" in result.reason


def test_actions_that_never_change_prove_nothing(tmp_path):
    data = record(tmp_path, "Pendulum-v1", lambda _: np.zeros(1, "f4"), 2)
    assert check_alignment(data).verdict == "cannot tell"


def test_code_is_run_only_if_the_caller_names_it(tmp_path, monkeypatch):
    source = "import gymnasium\ndef make():\n    return gymnasium.make('Pendulum-v1')\n"
    (tmp_path / "own_pendulum.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{source}"
    )
    monkeypatch.syspath_prepend(tmp_path)
    data = record(tmp_path / "recorded", "Pendulum-v1", episodes=2)
    for number, edit in enumerate(
        [{"id": "own_pendulum:make"}, {"entry_point": "own_pendulum:make"}]
    ):
        result = check_alignment(rewritten(data, tmp_path / str(number), [1, 1], edit))
        assert (result.shift, result.method) == (1, "statistics")
        assert "--env" in result.reason and not (tmp_path / "ran").exists()
    unnamed = rewritten(data, tmp_path / "unnamed", [1, 1], named=False)
    result = check_alignment(unnamed, "own_pendulum:make")
    assert (result.shift, result.method) == (1, "replay") and (tmp_path / "ran").exists()
    with pytest.raises(collector.UsageError, match="Pendullum"):
        check_alignment(unnamed, "Pendullum-v1")


def test_verify_replays_in_the_stored_environment_or_the_one_given(tmp_path, capsys):
    data = record(tmp_path / "recorded", "Pendulum-v1", episodes=2, g=5, max_episode_steps=20)
    assert collector.verify(tmp_path / "recorded", alignment=True).alignment.method == "replay"
    rewritten(data, tmp_path / "early", [-1, -1], named=False)
    command = ["verify", str(tmp_path / "early"), "--env", "Pendulum-v1", "--env-option", "g=5"]
    assert main([*command, "--alignment"]) == 1
    assert "one row early" in capsys.readouterr().out
    assert main(command) == 1 and "--alignment" in capsys.readouterr().err
