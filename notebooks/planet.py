"""PlaNet's loop on `collector`: seed episodes, then train, plan and record, over and over.

The folder is the replay buffer. `CollectDataset` writes to it and `SequenceLoader` samples from it.
"""

import itertools
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from planet_model import WorldModel, plan

import collector
import collector.envs
from collector.transforms import ChannelsFirst, Normalize, PreprocessImages


@dataclass(frozen=True)
class Settings:
    task: str = "dmc:cartpole-swingup"
    pixels: bool = False
    action_repeat: int = 8
    max_steps: int | None = None
    seed_episodes: int = 5  # Of the random policy, before any training.
    rounds: int = 15  # Each is `updates` gradient steps, then one planned episode.
    updates: int = 150
    batch_size: int = 32
    length: int = 16
    size: int = 64  # Of the memory and the hidden layers.
    latent: int = 8
    learning_rate: float = 3e-3
    observation_weight: float = 100.0  # Loss weights, against 1 for the KL divergence.
    reward_weight: float = 10.0
    horizon: int = 12
    candidates: int = 128
    iterations: int = 3
    exploration: float = 0.3  # Deviation of the noise on actions that are recorded for training.


STATE = Settings()
PIXELS = Settings(
    task="dmc:finger-spin",
    pixels=True,
    action_repeat=4,
    seed_episodes=10,
    rounds=5,
    updates=600,
    batch_size=8,
    size=128,
    latent=16,
    learning_rate=2e-3,
    observation_weight=3.0,
    reward_weight=1.0,
    horizon=8,
    candidates=64,
)


def make_env(settings: Settings, folder: Path) -> collector.CollectDataset:
    """Return the task, recording to `folder`."""
    env = collector.envs.make(
        settings.task,
        pixels=settings.pixels,
        action_repeat=settings.action_repeat,
        max_steps=settings.max_steps,
    )
    return collector.CollectDataset(env, folder)


def play(
    env: collector.CollectDataset, seed: int, agent: "Agent | None" = None, noise: float = 0.0
) -> float:
    """Record one episode, of the random policy if there is no agent, and return its return."""
    observation, _ = env.reset(seed=seed)
    env.action_space.seed(seed)
    env.tag(policy="planner" if agent else "random")
    if agent:
        agent.reset()
    total, done = 0.0, False
    while not done:
        action = agent.act(observation, noise) if agent else env.action_space.sample()
        observation, reward, terminated, truncated, _ = env.step(action)
        total += float(reward)
        done = terminated or truncated
    env.flush()
    return total


class Agent:
    """A world model, its optimiser and its planner, sized and scaled from the seed episodes."""

    def __init__(self, settings: Settings, data: collector.Dataset, env: collector.CollectDataset):
        self.settings = settings
        if settings.pixels:
            self.columns = ["image"]
            self.for_training = [PreprocessImages(bits=5), ChannelsFirst(copy=False)]
            self.for_acting = [PreprocessImages(bits=5, noise=False), ChannelsFirst(copy=False)]
        else:
            self.columns = list(env.observation_space)
            self.for_training = self.for_acting = [Normalize(data.statistics(self.columns))]
        mean = torch.stack([self.perceive(episode)[0].mean(0) for episode in data]).mean(0)
        self.model = WorldModel(mean, env.action_space.shape[0], settings.size, settings.latent)
        self.optimizer = torch.optim.Adam(
            self.model.parameters(), settings.learning_rate, fused=True
        )
        self.reset()

    def observation(self, batch: dict) -> torch.Tensor:
        """Return a transformed batch's images, or its state columns joined to one vector."""
        if self.settings.pixels:
            return torch.from_numpy(batch["image"])
        columns = [torch.from_numpy(batch[name]) for name in self.columns]
        return torch.cat([column.reshape(*column.shape[:2], -1) for column in columns], -1)

    def perceive(self, rows: dict) -> torch.Tensor:
        """Return the model's input for raw rows, as a batch of one window."""
        batch = {name: np.asarray(rows[name])[None] for name in self.columns}
        for transform in self.for_acting:
            batch = transform(batch)
        return self.observation(batch)

    def update(self, batch: dict) -> dict[str, float]:
        """Take one gradient step and return the losses."""
        action, reward = (torch.from_numpy(batch[name]).float() for name in ("action", "reward"))
        losses = self.model.train().losses(self.observation(batch), action, reward)
        self.optimizer.zero_grad()
        (
            self.settings.observation_weight * losses["observation"]
            + self.settings.reward_weight * losses["reward"]
            + losses["divergence"]
        ).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 100.0)
        self.optimizer.step()
        return {name: loss.item() for name, loss in losses.items()}

    def reset(self) -> None:
        """Forget the episode. The zero action is the one that row 0 holds in training."""
        self.state = self.model.rssm.initial(1)
        self.action = torch.zeros(1, self.model.actions)
        self.guess = torch.zeros(self.settings.horizon, self.model.actions)

    @torch.inference_mode()
    def act(self, observation: dict, noise: float = 0.0) -> np.ndarray:
        """Update the belief, plan from it, and return the plan's first action."""
        model, settings = self.model.eval(), self.settings
        seen = self.perceive({name: [observation[name]] for name in self.columns})
        self.state = model.rssm.step(self.state, self.action, model.encoder(seen[:, 0]))
        actions = plan(model, self.state, self.guess, settings.candidates, settings.iterations)
        self.guess = torch.cat([actions[1:], torch.zeros_like(self.action)])
        self.action = (actions[:1] + noise * torch.randn_like(self.action)).clamp(-1, 1)
        return self.action[0].numpy()


def train(settings: Settings, folder: Path, seed: int = 0) -> tuple[Agent, list[dict]]:
    """Run the loop on the episodes in `folder`. Returns the agent and one summary per round."""
    torch.manual_seed(seed)
    seeds = itertools.count(10_000 * seed)  # One per episode, so that each can be replayed.
    history = []
    with make_env(settings, folder) as env:
        for _ in range(settings.seed_episodes):
            play(env, next(seeds))
        data = collector.Dataset(folder)
        agent = Agent(settings, data, env)
        with collector.SequenceLoader(
            data,
            batch_size=settings.batch_size,
            length=settings.length,
            columns=[*agent.columns, "action", "reward"],
            transform=agent.for_training,
            seed=seed,
        ) as loader:
            for _ in range(settings.rounds):
                data.refresh()
                summary = {"episodes": len(data), **fit(agent, loader, settings.updates)}
                summary["return"] = play(env, next(seeds), agent, settings.exploration)
                print(*(f"{name} {value:.4g}" for name, value in summary.items()), sep="  ")
                history.append(summary)
    return agent, history


def fit(agent: Agent, loader: collector.SequenceLoader, updates: int) -> dict[str, float]:
    """Train. Returns the mean losses, the seconds it took, and those spent waiting for batches."""
    losses: dict[str, float] = defaultdict(float)
    waiting, started = 0.0, time.perf_counter()
    for _ in range(updates):
        asked = time.perf_counter()
        batch = next(loader)
        waiting += time.perf_counter() - asked
        for name, loss in agent.update(batch).items():
            losses[name] += loss / updates
    return {**losses, "seconds": time.perf_counter() - started, "waiting": waiting}
