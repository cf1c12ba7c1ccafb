import csv
import logging

import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from collector.envs import Monitor
from collector.errors import UsageError


@pytest.mark.parametrize("mode", AutoresetMode)
def test_returns_and_lengths_per_environment_in_every_mode(Counter, mode):
    envs = Monitor(SyncVectorEnv([lambda: Counter(3), lambda: Counter(5)], autoreset_mode=mode))
    envs.reset()
    for _ in range(11):
        terminated = envs.step([0, 0])[2]
        if mode == AutoresetMode.DISABLED and terminated.any():
            envs.reset(options={"reset_mask": terminated})
    seen = sorted((e["env"], e["episode"], e["return"], e["length"]) for e in envs.episodes)
    assert seen == [(0, n, 60, 3) for n in range(3)] + [(1, n, 150, 5) for n in range(2)]


def test_finished_episodes_reach_the_file_and_the_logger_at_once(Counter, tmp_path, caplog):
    path = tmp_path / "logs" / "monitor.csv"
    caplog.set_level(logging.INFO, "collector.envs")
    for _ in range(2):
        env = Monitor(Counter(2), path)
        env.reset(), env.step(0), env.reset(), env.step(0), env.step(0)
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert [(r["return"], r["length"], r["terminated"]) for r in rows] == [
        ("30.0", "2", "True")
    ] * 2
    assert caplog.messages == ["env 0 episode 0: return 30, length 2"] * 2
    path.write_text("my notes\n")
    with pytest.raises(UsageError, match="not a Monitor's log"):
        Monitor(Counter(), path)
