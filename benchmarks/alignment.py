"""How often the alignment check catches shifted actions, and how often it is wrong.

    python benchmarks/alignment.py [--seed S] [--cache DIR] [--envs ID ...] [--checks NAME ...]

Each environment is played by six policies. Each recording is cut into disjoint datasets of three
sizes, and each dataset is checked as recorded, with its actions one row early, and one row late.
That is done four times: by statistics, by statistics on the positions alone, by replay, and as
`collector verify --alignment` does it (by replay where that decides, else by statistics).
Needs stable-baselines3, dm-control and imageio. Training takes a few CPU-minutes; `--cache` keeps
the recordings.
"""

import argparse
import itertools
import os
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import collector
from collector.check.alignment.by_replay import check_alignment as check_by_replay
from collector.check.alignment.by_statistics import Alignment, check_alignment

Episode = dict[str, np.ndarray]

TRAINING_STEPS = {
    "CartPole-v1": 40_000,
    "Acrobot-v1": 50_000,
    "Pendulum-v1": 70_000,
    "FrozenLake-v1": 50_000,
    "InvertedPendulum-v5": 40_000,
    "Reacher-v5": 60_000,
    "Hopper-v5": 60_000,
    "HalfCheetah-v5": 60_000,
    "WalkerWalk-v0": 40_000,
}
POLICIES = {
    "random": "uniform actions",
    "held": "uniform actions, each kept with probability 0.9",
    "sampled": "PPO, sampling",
    "epsilon": "PPO, its best action, or one time in ten a uniform one",
    "greedy": "PPO, always its best action",
    "sensor": "as greedy, seeing and recording observations with 5% noise",
}
POSITIONS = {
    "CartPole-v1": [0, 2],
    "Acrobot-v1": range(4),
    "Pendulum-v1": range(2),
    "InvertedPendulum-v5": range(2),
    "Reacher-v5": [*range(6), 8, 9],
    "Hopper-v5": range(5),
    "HalfCheetah-v5": range(8),
    "WalkerWalk-v0": range(15),
}
RECORDED_STEPS = 10_000
DATASETS = {500: 4, 2_000: 4, 10_000: 1}  # steps in a dataset: how many such datasets


class ControlSuite(gym.Env):
    """A dm_control task as one state vector, with each action repeated twice."""

    def __init__(self, name: str) -> None:
        os.environ.setdefault("MUJOCO_GL", "disable")
        from dm_control import suite

        self.env = suite.load(*name.split("-"))
        self.action_space = gym.spaces.Box(-1, 1, self.env.action_spec().shape)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.reset()[0].shape)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        if seed is not None:
            self.env.task.random.seed(seed)
        return np.hstack(list(self.env.reset().observation.values()), dtype=np.float32), {}

    def step(self, action: np.ndarray) -> tuple:
        first, last = self.env.step(action), self.env.step(action)
        state = np.hstack(list(last.observation.values()), dtype=np.float32)
        return state, first.reward + last.reward, False, last.last(), {}


gym.register("WalkerWalk-v0", lambda: ControlSuite("walker-walk"), disable_env_checker=True)


def train(env_id: str, seed: int) -> Callable[[Any, bool], Any]:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    envs = make_vec_env(lambda: gym.make(env_id), n_envs=16, seed=seed)
    envs = VecNormalize(envs, norm_obs=isinstance(envs.observation_space, gym.spaces.Box))
    gamma = 0.9 if env_id in ("Pendulum-v1", "Reacher-v5") else 0.99
    model = PPO(
        "MlpPolicy", envs, n_steps=128, batch_size=256, learning_rate=2e-3, gamma=gamma, seed=seed
    )
    model.learn(TRAINING_STEPS.get(env_id, 50_000))

    def act(observation: Any, greedy: bool) -> Any:
        return model.predict(envs.normalize_obs(np.asarray(observation)), deterministic=greedy)[0]

    return act


def play(env_id: str, policy: str, act: Callable, noise: np.ndarray, seed: int) -> Episode:
    """Return whole episodes, end to end, with RECORDED_STEPS steps or a few more."""
    env, rng = gym.make(env_id), np.random.default_rng(seed)
    space = env.action_space
    space.seed(seed)
    rows, steps = [], 0

    def sense(observation: Any) -> Any:
        return observation + noise * rng.normal(size=noise.shape) if noise.any() else observation

    while steps < RECORDED_STEPS:
        start = int(rng.integers(2**31))
        observation, action, done = sense(env.reset(seed=start)[0]), space.sample(), False
        rows.append((observation, np.zeros_like(action), 0.0, True, start))
        while not done:
            explore = {"random": 1.0, "held": 0.1, "epsilon": 0.1}.get(policy, 0.0)
            if rng.random() < explore:
                action = space.sample()
            elif policy != "held":
                action = np.asarray(act(observation, policy != "sampled"), space.dtype)[()]
            observation, reward, terminated, truncated, _ = env.step(action)
            observation, done, steps = sense(observation), terminated or truncated, steps + 1
            rows.append((observation, action, reward, False, start))
    names = ("observ", "action", "reward", "is_first", "seed")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def recordings(env_id: str, seed: int, cache: Path | None) -> dict[str, Episode]:
    path = cache / f"{env_id}-{seed}.npz" if cache else None
    found: dict[str, Episode] = defaultdict(dict)
    if path and path.exists():
        with np.load(path) as arrays:
            for key in arrays:
                policy, name = key.split("/")
                found[policy][name] = arrays[key]
        return found
    act = train(env_id, seed)
    for policy in POLICIES:
        noise = np.zeros(())
        if policy == "sensor":
            if found["greedy"]["observ"].dtype.kind != "f":
                continue
            noise = 0.05 * found["greedy"]["observ"].std(0)
        found[policy] = play(env_id, policy, act, noise, seed)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, **{f"{p}/{n}": a for p, rows in found.items() for n, a in rows.items()})
    return found


def datasets(rows: Episode) -> Iterator[tuple[int, list[Episode]]]:
    for steps, count in DATASETS.items():
        for start in range(0, steps * count, steps):
            part = {name: column[start : start + steps] for name, column in rows.items()}
            cuts = np.flatnonzero(part["is_first"][1:]) + 1
            pieces = zip(*(np.split(column, cuts) for column in part.values()), strict=True)
            yield steps, [dict(zip(part, piece, strict=True)) for piece in pieces]


def shifted(episode: Episode, shift: int) -> Episode:
    """Move the actions `shift` rows later, as a converter that guessed wrong would."""
    action = np.roll(episode["action"], shift, axis=0)
    action[[0, -1] if shift < 0 else 0] = 0
    return {"observ": episode["observ"], "action": action}


def by_statistics(env_id: str, episodes: list[Episode], shift: int) -> Alignment | None:
    return check_alignment(shifted(episode, shift) for episode in episodes)


def by_positions(env_id: str, episodes: list[Episode], shift: int) -> Alignment | None:
    """Without velocities an action shows over several rows, which invites a wrong verdict."""
    if env_id not in POSITIONS:
        return None
    kept = [e | {"observ": e["observ"][:, list(POSITIONS[env_id])]} for e in episodes]
    return by_statistics(env_id, kept, shift)


def by_both(env_id: str, episodes: list[Episode], shift: int) -> Alignment:
    """The check as users run it. An episode whose beginning is cut off has no seed."""
    with tempfile.TemporaryDirectory() as folder:
        with collector.Writer(folder, "parquet") as writer:
            for episode in (e for e in episodes if len(e["is_first"]) > 1):
                rows = shifted(episode, shift) | {"reward": np.r_[0.0, episode["reward"][1:]]}
                seed = int(episode["seed"][0]) if episode["is_first"][0] else None
                writer.write(rows, seed=seed)
        return check_by_replay(collector.Dataset(folder), env_id)


def by_replay(env_id: str, episodes: list[Episode], shift: int) -> Alignment | None:
    """Only an episode's beginning can be replayed. A verdict by statistics does not count here."""
    begun = [e for e in episodes if e["is_first"][0] and len(e["is_first"]) > 1]
    if not begun:
        return None
    result = by_both(env_id, begun, shift)
    return result if result.method == "replay" else Alignment("cannot tell", None, "")


CHECKS = {
    "statistics": by_statistics,
    "positions": by_positions,
    "replay": by_replay,
    "both": by_both,
}


def show(title: str, counts: dict[Any, Counter]) -> None:
    print(f"\n| {title} | originals: aligned | cannot tell | wrong ", end="")
    print("| shifted copies: caught | cannot tell | wrong |\n" + "|---" * 7 + "|")
    for key, count in counts.items():
        cells = [count[copy, o] for copy in (False, True) for o in ("right", "unsure", "wrong")]
        print(f"| {key} | " + " | ".join(map(str, cells)) + " |")


def measure(check: Callable, played: dict[str, dict[str, Episode]]) -> None:
    tables: dict[str, dict[Any, Counter]] = defaultdict(lambda: defaultdict(Counter))
    slowest = 0.0
    for env_id, found in played.items():
        for policy, rows in found.items():
            for (steps, episodes), shift in itertools.product(datasets(rows), (0, -1, 1)):
                began = time.process_time()
                if (result := check(env_id, episodes, shift)) is None:
                    continue
                slowest = max(slowest, time.process_time() - began)
                outcome = {None: "unsure", shift: "right"}.get(result.shift, "wrong")
                if outcome == "wrong":
                    print(f"wrong: {env_id}, {policy}, {steps} steps, {shift=}: {result.scores}")
                keys = {"environment": env_id, "policy": policy, "steps": steps, "total": "all"}
                for title, key in keys.items():
                    tables[title][key][shift != 0, outcome] += 1
    for title, counts in tables.items():
        show(title, counts)
    print(f"The slowest check took {slowest:.2f} CPU-seconds.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, help="a folder that keeps the recordings")
    parser.add_argument("--envs", nargs="+", default=list(TRAINING_STEPS), metavar="ID")
    parser.add_argument("--checks", nargs="+", default=list(CHECKS), choices=list(CHECKS))
    args = parser.parse_args()

    played = {env_id: recordings(env_id, args.seed, args.cache) for env_id in args.envs}
    for env_id, found in played.items():
        means = {p: rows["reward"].sum() / rows["is_first"].sum() for p, rows in found.items()}
        print(f"{env_id}: return {means['random']:.2f} random, {means['greedy']:.2f} trained")
    print("\n".join(f"{policy}: {text}" for policy, text in POLICIES.items()))
    for name in args.checks:
        print(f"\n## {name}")
        measure(CHECKS[name], played)


if __name__ == "__main__":
    main()
