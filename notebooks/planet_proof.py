"""Show that PlaNet learns from `collector`. Exits with status 1 if a claim does not hold.

pixels:  open-loop predictions of held-out frames beat two baselines, and need the right actions.
state:   over three seeds, the planner's worst return beats any of a random or untrained policy.
waiting: under 2% of training time is spent waiting for data, in short runs of both settings.
video:   a model that learns from H.264 frames still beats both baselines on lossless ones.
"""

import argparse
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from planet import PIXELS, STATE, Agent, Settings, fit, make_env, play, train

import collector
from collector.transforms import PreprocessImages

CONTEXT, FUTURE = 5, 15  # Frames that the model sees, and frames that it then predicts.
HELD_OUT = 1_000_000  # The first seed of the episodes that a run is judged on.


def open_loop(agent: Agent, folder: Path) -> dict[str, torch.Tensor]:
    """Cut the episodes in `folder` into windows; return the true frames and each guess at them."""
    data, length = collector.Dataset(folder), CONTEXT + FUTURE
    windows = [
        data.read(index, start=stop - length, stop=stop, columns=["image", "action"])
        for index, record in enumerate(data.records)
        for stop in range(length, record.steps + 2, length)
    ]
    frames = torch.cat([agent.perceive(window) for window in windows])
    actions = torch.stack([torch.tensor(window["action"]).float() for window in windows])
    context, future = frames[:, :CONTEXT], frames[:, CONTEXT:]
    # Only the future's actions are shuffled, so both predictions start from the same belief.
    shuffled = actions.clone()
    pool = actions[:, CONTEXT:].flatten(0, 1)
    order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(0))
    shuffled[:, CONTEXT:] = pool[order].unflatten(0, future.shape[:2])
    model = agent.model.eval()
    return {
        "context": context,
        "true": future,
        "model": model.predict(context, actions),
        "shuffled actions": model.predict(context, shuffled),
        "last frame": context[:, -1:].expand_as(future),
        "mean frame": model.decoder.background.expand_as(future),
    }


def errors(frames: dict[str, torch.Tensor]) -> dict[str, np.ndarray]:
    """Return each guess's mean squared error as [window, step], for pixels that span 1."""
    return {
        name: (guess - frames["true"]).square().mean((2, 3, 4)).numpy()
        for name, guess in frames.items()
        if name not in ("context", "true")
    }


def draw_predictions(frames: dict[str, torch.Tensor], windows: int = 3) -> Figure:
    """Draw evenly spaced windows, not chosen ones, and the error of all windows by step."""
    figure = Figure(figsize=(12, 2.4 * (windows + 1)), layout="constrained")
    *strips, plot = figure.subplots(windows + 1)
    rows = ["true", "model", "shuffled actions"]
    chosen = np.linspace(0, len(frames["true"]) - 1, windows).astype(int)
    for axes, window in zip(strips, chosen, strict=True):
        last = frames["context"][window, -1:]
        grid = torch.stack([torch.cat([last, frames[name][window]]) for name in rows])
        image = grid.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1).numpy()
        axes.imshow(PreprocessImages().inverse({"image": image})["image"], aspect="auto")
        axes.axvline(63.5, color="white")
        axes.set_yticks(64 * np.arange(len(rows)) + 32, [row.replace(" ", "\n") for row in rows])
        steps = ["last seen", *(f"+{step + 1}" for step in range(FUTURE))]
        axes.set_xticks(64 * np.arange(FUTURE + 1) + 32, steps)
        axes.tick_params(length=0)
    for name, error in errors(frames).items():
        plot.plot(np.arange(1, FUTURE + 1), error.mean(0), marker=".", label=name)
    plot.set(xlabel="steps ahead", ylabel="held-out squared error", ylim=(0, None))
    plot.legend(ncols=4, loc="lower right", frameon=False)
    return figure


def draw_returns(histories: list[list[dict]], random: float) -> Figure:
    """Draw the return of each run's training episodes, which have exploration noise."""
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    for seed, history in enumerate(histories):
        x, y = ([summary[name] for summary in history] for name in ("episodes", "return"))
        axes.plot(x, y, marker=".", label=f"planner, seed {seed}")
    axes.axhline(random, color="grey", linestyle="--", label="random policy")
    axes.set(xlabel="episodes trained on", ylabel="return", ylim=(0, None))
    axes.locator_params("x", integer=True)
    axes.legend(frameon=False)
    return figure


def waiting_share(history: list[dict]) -> float:
    """Print and return the share of training's wall time that was spent in `next(loader)`."""
    waiting, seconds = (sum(row[name] for row in history) for name in ("waiting", "seconds"))
    print(f"Waited for data for {waiting:.2f} s of {seconds:.1f} s: {waiting / seconds:.2%}")
    return waiting / seconds


def prove_pixels(folder: Path, settings: Settings = PIXELS, episodes: int = 4) -> bool:
    agent, history = train(settings, folder / "train")
    torch.save(agent.model.state_dict(), folder / "model.pt")
    with make_env(settings, folder / "held-out") as env:
        for index in range(episodes):
            play(env, HELD_OUT + index)
    frames = open_loop(agent, folder / "held-out")
    draw_predictions(frames).savefig(folder / "planet-predictions.png", dpi=100)
    error = {name: values.mean(1) for name, values in errors(frames).items()}
    model = error.pop("model")
    print(f"Error on {len(model)} held-out windows: model {model.mean():.5f}")
    for name, other in error.items():
        print(f"  {name} {other.mean():.5f}, worse than the model in {(other > model).sum()}")
    waiting_share(history)
    return all(model.mean() < other.mean() for other in error.values())


def prove_state(folder: Path, settings: Settings = STATE, episodes: int = 5) -> bool:
    histories, returns = [], defaultdict(list)
    for seed in range(3):
        agent, history = train(settings, folder / f"train-{seed}", seed)
        histories.append(history)
        # All policies start from the same states, which training has not seen. The untrained
        # planner is a control: steady pushing earns some reward without any knowledge.
        starts = range(HELD_OUT + seed * episodes, HELD_OUT + (seed + 1) * episodes)
        with make_env(settings, folder / f"held-out-{seed}") as env:
            untrained = Agent(settings, collector.Dataset(folder / f"train-{seed}"), env)
            for name, policy in {"planner": agent, "untrained": untrained, "random": None}.items():
                scores = [play(env, start, policy) for start in starts]
                print(f"Seed {seed}, {name}: mean {np.mean(scores):.0f} of", np.round(scores))
                returns[name] += scores
    figure = draw_returns(histories, np.mean(returns["random"]))
    figure.savefig(folder / "planet-returns.png", dpi=100)
    waiting_share(sum(histories, []))
    return min(returns["planner"]) > max(returns["random"] + returns["untrained"])


def prove_waiting(folder: Path) -> bool:
    shares = []
    for name, settings in [
        ("pixels", replace(PIXELS, max_steps=40, seed_episodes=4, rounds=2, updates=100)),
        ("state", replace(STATE, max_steps=40, rounds=3)),
    ]:
        print(f"From {name}:")
        shares.append(waiting_share(train(settings, folder / name)[1]))
    return max(shares) < 0.02


def prove_video(folder: Path, settings: Settings = PIXELS, episodes: int = 4) -> bool:
    """Both models see the same episodes in the same order, from the same initial weights."""
    for name, first, count in (
        ("lossless", 0, settings.seed_episodes),
        ("held-out", HELD_OUT, episodes),
    ):
        with make_env(settings, folder / name) as env:
            for index in range(count):
                play(env, first + index)
    collector.convert(folder / "lossless", folder / "h264", codecs={"image": "h264"})
    holds = True
    for name in ("lossless", "h264"):
        torch.manual_seed(0)
        data = collector.Dataset(folder / name)
        agent, columns = Agent(settings, data, env), ["image", "action", "reward"]
        options = {"columns": columns, "transform": agent.for_training, "seed": 0}
        with collector.SequenceLoader(
            data, settings.batch_size, settings.length, **options
        ) as loader:
            fit(agent, loader, settings.rounds * settings.updates)
        found = errors(open_loop(agent, folder / "held-out"))
        error = {guess: values.mean() for guess, values in found.items()}
        size = sum(file.stat().st_size for file in (folder / name).iterdir()) / data.steps
        print(f"{name}, {size:.0f} bytes a step:", *(f"{k} {v:.5f}," for k, v in error.items()))
        holds &= error["model"] < min(error["last frame"], error["mean frame"])
    return bool(holds)


def main() -> int:
    proofs = {"pixels": prove_pixels, "state": prove_state, "waiting": prove_waiting}
    proofs["video"] = prove_video
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("proof", choices=proofs)
    parser.add_argument("--out", type=Path, help="a new folder to keep episodes and pictures in")
    arguments = parser.parse_args()
    if arguments.out and arguments.out.exists():
        parser.error(f"{arguments.out} exists, and episodes in it would be trained on.")
    torch.set_num_threads(1)  # The matrices are small, and the loader gets the other core.
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as temporary:
        holds = proofs[arguments.proof](arguments.out or Path(temporary))
    print(f"Took {time.perf_counter() - started:.0f} s, and {time.process_time():.0f} s of CPU.")
    print("The claim holds." if holds else "The claim does not hold.")
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
