"""PlaNet's world model and planner (Hafner et al., 2019), small enough for one CPU core.

Tensors are [batch, length, ...] and aligned as `collector` stores them: row t holds an
observation, the action that led to it and the reward that came with it. That is the order in which
the model consumes them, so nothing is shifted here.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class State(NamedTuple):
    """A deterministic memory, and a sample of a Gaussian with that Gaussian's parameters."""

    memory: Tensor
    sample: Tensor
    mean: Tensor
    std: Tensor

    @property
    def features(self) -> Tensor:
        return torch.cat([self.memory, self.sample], -1)


def stack(states: list[State]) -> State:
    return State(*(torch.stack(field, 1) for field in zip(*states, strict=True)))


def mlp(*sizes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in zip(sizes, sizes[1:], strict=False):
        layers += [nn.Linear(inputs, outputs), nn.SiLU()]
    return nn.Sequential(*layers[:-1])


class ImageEncoder(nn.Module):
    """[..., 3, 64, 64] to [..., size]."""

    def __init__(self, size: int, background: Tensor) -> None:
        super().__init__()
        self.register_buffer("background", background)
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, 16, 4, 4), nn.SiLU()),
            *(nn.Conv2d(16, 32, 2, 2), nn.SiLU()),
            *(nn.Conv2d(32, 64, 2, 2), nn.SiLU()),
            *(nn.Flatten(), nn.Linear(1024, size), nn.LayerNorm(size)),
        )

    def forward(self, image: Tensor) -> Tensor:
        flat = (image - self.background).flatten(0, -4)
        return self.layers(flat).unflatten(0, image.shape[:-3])


class ImageDecoder(nn.Module):
    """[..., size] to [..., 3, 64, 64], as a change to the background."""

    def __init__(self, size: int, background: Tensor) -> None:
        super().__init__()
        self.register_buffer("background", background)
        self.layers = nn.Sequential(
            *(mlp(size, 256, 1024), nn.SiLU(), nn.Unflatten(1, (64, 4, 4))),
            *(nn.ConvTranspose2d(64, 32, 2, 2), nn.SiLU()),
            *(nn.ConvTranspose2d(32, 16, 2, 2), nn.SiLU()),
            nn.ConvTranspose2d(16, 3, 4, 4),
        )

    def forward(self, features: Tensor) -> Tensor:
        flat = self.layers(features.flatten(0, -2))
        return flat.unflatten(0, features.shape[:-1]) + self.background


class RSSM(nn.Module):
    """The recurrent state-space model: a prior from actions, a posterior from observations too."""

    def __init__(self, actions: int, size: int, latent: int) -> None:
        super().__init__()
        self.size, self.latent = size, latent
        self.inputs = nn.Linear(latent + actions, size)
        self.cell = nn.GRUCell(size, size)
        self.prior = mlp(size, size, 2 * latent)
        self.posterior = mlp(2 * size, size, 2 * latent)

    def initial(self, batch: int) -> State:
        zeros = torch.zeros(batch, self.latent)
        return State(torch.zeros(batch, self.size), zeros, zeros, zeros + 1)

    def step(self, state: State, action: Tensor, embedding: Tensor | None = None) -> State:
        """Advance one row: by the posterior if there is an embedding, else by the prior."""
        inputs = F.silu(self.inputs(torch.cat([state.sample, action], -1)))
        return self.belief(self.cell(inputs, state.memory), embedding)

    def belief(self, memory: Tensor, embedding: Tensor | None = None) -> State:
        """Complete a memory to a state. In `eval()` mode the sample is the mean."""
        if embedding is None:
            mean, std = self.prior(memory).chunk(2, -1)
        else:
            mean, std = self.posterior(torch.cat([memory, embedding], -1)).chunk(2, -1)
        std = F.softplus(std) + 0.1
        sample = mean + std * torch.randn_like(std) if self.training else mean
        return State(memory, sample, mean, std)

    def observe(self, actions: Tensor, embeddings: Tensor) -> list[State]:
        states = [self.initial(len(actions))]
        for action, embedding in zip(actions.unbind(1), embeddings.unbind(1), strict=True):
            states.append(self.step(states[-1], action, embedding))
        return states[1:]

    def imagine(self, state: State, actions: Tensor) -> list[State]:
        states = [state]
        for action in actions.unbind(1):
            states.append(self.step(states[-1], action))
        return states[1:]


class WorldModel(nn.Module):
    """Encoder, RSSM, decoder and reward model.

    `mean` is the mean observation, a vector or a [3, 64, 64] image. Images are coded as changes to
    it, which saves a short run from spending its updates on the background.
    """

    def __init__(self, mean: Tensor, actions: int, size: int, latent: int) -> None:
        super().__init__()
        self.actions = actions
        self.rssm = RSSM(actions, size, latent)
        self.reward = mlp(size + latent, size, 1)
        self.encoder: nn.Module
        self.decoder: nn.Module
        if mean.ndim == 3:
            self.encoder = ImageEncoder(size, mean)
            self.decoder = ImageDecoder(size + latent, mean)
        else:
            self.encoder = mlp(len(mean), size, size)
            self.decoder = mlp(size + latent, size, len(mean))

    def losses(self, observation: Tensor, action: Tensor, reward: Tensor) -> dict[str, Tensor]:
        """Return the three terms of the variational bound, each as a mean over rows."""
        posterior = stack(self.rssm.observe(action, self.encoder(observation)))
        prior = self.rssm.belief(posterior.memory)
        features = posterior.features
        squares = F.mse_loss(self.decoder(features), observation, reduction="sum")
        # A window's first row has no history to predict from, and may hold row 0's filler reward.
        return {
            "observation": 0.5 * squares / reward.numel(),
            "reward": 0.5 * F.mse_loss(self.reward(features)[:, 1:, 0], reward[:, 1:]),
            "divergence": divergence(posterior, prior)[:, 1:].mean(),
        }

    @torch.no_grad()
    def predict(self, context: Tensor, actions: Tensor) -> Tensor:
        """Watch `context`, then predict the observations of the remaining actions, open loop."""
        seen = context.shape[1]
        state = self.rssm.observe(actions[:, :seen], self.encoder(context))[-1]
        return self.decoder(stack(self.rssm.imagine(state, actions[:, seen:])).features)


def divergence(posterior: State, prior: State) -> Tensor:
    """KL(posterior || prior) of each row, in nats."""
    ratio, gap = posterior.std / prior.std, (posterior.mean - prior.mean) / prior.std
    return (0.5 * (ratio**2 + gap**2 - 1) - ratio.log()).sum(-1)


@torch.no_grad()
def plan(
    model: WorldModel, state: State, guess: Tensor, candidates: int, iterations: int
) -> Tensor:
    """Improve `guess`, [horizon, actions] in [-1, 1], by the cross-entropy method.

    Each iteration imagines `candidates` action sequences from `state` (a batch of one) and refits a
    Gaussian to the tenth of them with the highest predicted return.
    """
    state = State(*(field.expand(candidates, -1) for field in state))
    mean, std = guess, torch.ones_like(guess)
    for _ in range(iterations):
        actions = (mean + std * torch.randn(candidates, *guess.shape)).clamp(-1, 1)
        returns = model.reward(stack(model.rssm.imagine(state, actions)).features).sum((1, 2))
        best = actions[returns.topk(max(2, candidates // 10)).indices]
        mean, std = best.mean(0), best.std(0)
    return mean
