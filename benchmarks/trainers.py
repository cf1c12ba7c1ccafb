"""Trainers with their own buffer and with that of examples/. Run it where they import.

python benchmarks/trainers.py tdmpc2 CHECKOUT
python benchmarks/trainers.py dreamerv3_torch CHECKOUT
python benchmarks/trainers.py dreamerv3 CHECKOUT

The first two train small models on Pendulum, on a CPU.
"""

import contextlib
import importlib
import io
import itertools
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import gymnasium
import numpy as np
from common import report, scratch
from numpy.testing import assert_array_equal

import collector

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))


def show(what: str, losses: list[float]) -> None:
    fifths = " ".join(f"{part.mean():7.3f}" for part in np.array_split(np.array(losses), 5))
    print(f"{what:<34} loss in each fifth of training: {fifths}", flush=True)


def tdmpc2(folder: Path, checkout: str) -> None:
    import torch
    import yaml
    from tdmpc2_buffer import Buffer

    # It names "cuda:0" in its source.
    sys.modules.pop("common")
    root, device = Path(checkout) / "tdmpc2", torch.device
    sys.path.insert(0, str(root))
    for name in ("tdmpc2", "common.scale", "common.buffer"):
        on_cpu = SimpleNamespace(**vars(torch) | {"device": lambda name: device("cpu")})
        on_cpu.cuda = SimpleNamespace(mem_get_info=lambda: (0, 0))
        on_cpu.optim = SimpleNamespace(
            Adam=lambda *a, capturable, **options: torch.optim.Adam(*a, **options)
        )
        importlib.import_module(name).torch = on_cpu
    from trainer.online_trainer import OnlineTrainer

    class Pendulum:
        def __init__(self) -> None:
            self.env = gymnasium.make("Pendulum-v1")
            self.env.reset(seed=0)

        def rand_act(self) -> object:
            return torch.rand(1) * 2 - 1

        def reset(self) -> object:
            return torch.from_numpy(self.env.reset()[0])

        def step(self, action: object) -> tuple[object, ...]:
            seen, reward, _, done, _ = self.env.step(2 * action.numpy())
            info = {"success": 0.0, "terminated": torch.tensor(0.0)}
            return torch.from_numpy(seen), torch.tensor(reward).float(), done, info

    settings = yaml.safe_load((root / "config.yaml").read_text())
    settings |= {"lr": 1e-3, "entropy_coef": 1e-4, "steps": 1000, "seed_steps": 600, "mpc": False}
    settings |= {"enc_dim": 64, "mlp_dim": 64, "latent_dim": 32, "num_q": 2, "batch_size": 64}
    settings |= {
        "obs_shape": {"state": (3,)},
        "action_dim": 1,
        "episode_length": 200,
        "task_dim": 0,
    }
    settings |= {"multitask": False, "compile": False, "save_video": False, "eval_episodes": 1}
    for name, buffer in (
        ("its own", sys.modules["common.buffer"].Buffer),
        ("ours", lambda cfg: Buffer(cfg, "cpu")),
    ):
        torch.manual_seed(0)
        cfg = SimpleNamespace(**settings | {"work_dir": folder, "bin_size": 0.2})
        cfg.get = vars(cfg).get
        agent, losses = sys.modules["tdmpc2"].TDMPC2(cfg), []

        def update(own: object, real: object = agent.update, losses: list = losses) -> object:
            losses.append(float((metrics := real(own))["total_loss"]))
            return metrics

        agent.update, made = update, buffer(cfg)
        with contextlib.redirect_stdout(io.StringIO()):
            OnlineTrainer(cfg, Pendulum(), agent, made, mock.Mock()).train()
        show(f"TD-MPC2, {name}", losses)
    made.writer.close()
    print(collector.Dataset(folder / "episodes"))


def dreamerv3_torch(folder: Path, checkout: str) -> None:
    sys.path.insert(0, checkout)
    import dreamer
    import dreamerv3_torch_replay
    import gym
    from ruamel.yaml import YAML

    class Pendulum(gym.Env):
        action_space = gym.spaces.Box(-1, 1, (1,))
        shapes = {"state": (3,), "image": (2, 2, 3)}
        observation_space = gym.spaces.Dict(
            {k: gym.spaces.Box(-8, 8, v) for k, v in shapes.items()}
        )

        def __init__(self, seed: int) -> None:
            self.env = gymnasium.make("Pendulum-v1")
            self.env.reset(seed=seed)

        def seen(self, state: np.ndarray, first: bool) -> dict[str, object]:
            image = np.zeros((2, 2, 3), np.uint8)
            return {"state": state, "image": image, "is_first": first, "is_terminal": False}

        def reset(self) -> object:
            return self.seen(self.env.reset()[0], True)

        def step(self, action: np.ndarray) -> tuple[object, ...]:
            state, reward, _, done, _ = self.env.step(2 * action)
            return self.seen(state, False), reward, done, {}

    mlp = dreamer.models.networks.MLP  # The encoder's is on "cuda" whatever the settings say.
    mlp.__init__.__defaults__ = tuple(
        "cpu" if v == "cuda" else v for v in mlp.__init__.__defaults__
    )
    wrappers = dreamer.wrappers
    dreamer.make_env = lambda config, mode, number: wrappers.UUID(
        wrappers.SelectAction(Pendulum(number), key="action")
    )
    settings = YAML(typ="safe").load(Path(checkout) / "configs.yaml")["defaults"]
    settings |= {"device": "cpu", "compile": False, "video_pred_log": False, "action_repeat": 1}
    settings |= {"steps": 0, "eval_every": 1000, "log_every": 20, "eval_episode_num": 0, "envs": 4}
    settings |= {"prefill": 500, "pretrain": 1, "batch_size": 8, "batch_length": 16, "units": 32}
    settings |= {"dyn_hidden": 32, "dyn_deter": 32, "dyn_stoch": 8, "dyn_discrete": 8}
    settings |= {"train_ratio": 32, "imag_horizon": 3, "model_lr": 1e-3, "steps": 500}
    for part in ("encoder", "decoder"):
        settings[part] |= {"mlp_keys": "state", "cnn_keys": "$^", "mlp_layers": 1, "mlp_units": 32}
    for name in ("its own", "ours"):
        config = SimpleNamespace(**settings | {"logdir": folder / name})
        with contextlib.ExitStack() as stack:
            if name == "ours":
                stack.enter_context(dreamerv3_torch_replay.install(dreamer, config))
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            dreamer.main(config)
        lines = map(json.loads, (folder / name / "metrics.jsonl").read_text().splitlines())
        show(f"dreamerv3-torch, {name}", [m["model_loss"] for m in lines if "model_loss" in m])
    print(collector.Dataset(folder / "ours" / "episodes"))


def rows_of(stream: int, length: int):
    """DreamerV3's rows of one environment. `state[0]` names the row."""
    rng = np.random.default_rng(stream)
    for count in range(10**6):
        at, state = count % length, rng.random(48, np.float32)
        state[0] = count
        yield {
            "state": state,
            "action": rng.random(12, np.float32) * (at < length - 1),
            "reward": np.float32(at),
            "is_first": np.bool_(at == 0),
            "is_last": np.bool_(at == length - 1),
            "is_terminal": np.bool_(at == length - 1),
        }


def dreamerv3(folder: Path, checkout: str) -> None:
    from dreamerv3_replay import Replay

    sys.path.insert(0, checkout)
    from embodied.core.replay import Replay as Original

    def same_rows() -> None:
        both = (
            Original(65, online=True),
            Replay(65, directory=folder / "same", online=True, streams=1),
        )
        stream, written, served = rows_of(0, 300), [], [set(), set()]
        for count in range(3000):
            written.append(next(stream) | {"latent": np.float32(-1)})
            for replay, seen in zip(both, served, strict=True):
                replay.add(written[-1])
                if count < 70 or count % 10:
                    continue
                batch = replay.sample(2)
                at = batch["state"][..., 0].astype(int)
                seen.update(at[0].tolist())
                assert batch.keys() == {*written[0], "stepid"} and batch["stepid"].shape == (
                    2,
                    65,
                    20,
                )
                inside = ~batch["is_first"][:, 1:]
                for name in ("state", "action", "reward", "is_terminal"):
                    expected = np.array([[written[row][name] for row in own] for own in at])
                    assert_array_equal(batch[name][:, :-1][inside], expected[:, :-1][inside], name)
                assert (np.diff(at)[inside] == 1).all() and batch["is_last"][:, :-1][~inside].all()
                assert ((batch["latent"] == -1) | (batch["latent"] == at)).all()
                replay.update({"stepid": batch["stepid"], "latent": at.astype(np.float32)})
        for name, replay, seen in zip(("its own", "ours"), both, served, strict=True):
            known = np.mean([replay.sample(2)["latent"] >= 0 for _ in range(20)])
            unseen = len(set(range(1, 2900)) - seen)
            print(f"DreamerV3, {name}: {unseen} rows never led a batch; {known:.0%} updated")
        both[1].writer.close()

    def filled(kind: str, steps: int, stack: contextlib.ExitStack) -> Callable[[], float]:
        """A call that gives the microseconds of a step, for a buffer that has taken `steps`."""
        path = folder / f"{kind}{steps}"
        if kind == "Replay":
            buffer = Original(64, online=True)
        elif kind == "adapter":
            buffer = Replay(64, directory=path, online=True)
            stack.enter_context(buffer.writer)
        else:
            buffer = collector.StepWriter(path, "parquet", alignment="mixed", streams=16)
            loader = collector.SequenceLoader(stack.enter_context(buffer), 16, 64, sampler="online")
        sample = loader.__next__ if kind == "loader" else lambda: buffer.sample(16)
        streams = itertools.cycle([(rows_of(number, 201), number) for number in range(16)])
        rows = ((next(own), number) for own, number in streams)
        for row in itertools.islice(rows, steps - 500):
            buffer.add(*row)

        def timed() -> float:
            some, began = list(itertools.islice(rows, 50)), time.process_time()
            for row in some:
                buffer.add(*row)
                sample()
            return (time.process_time() - began) / 50 * 1e6

        return timed

    same_rows()
    with contextlib.ExitStack() as stack:
        cases = itertools.product(("Replay", "loader", "adapter"), (3000, 100_000))
        calls = {case: filled(*case, stack) for case in cases}
        rounds = [{case: call() for case, call in calls.items()} for _ in range(25)]
    cost = {case: statistics.mean(own[case] for own in rounds[5:]) for case in calls}
    for (kind, steps), own in cost.items():
        what = f"add and a 16x64 batch at step {steps:,}, {kind}: {own:.0f} us"
        report(what, own / cost["Replay", steps], at_most=2 if kind == "loader" else None)
    slowed = cost["loader", 100_000] / cost["loader", 3000]
    report("the loader at step 100,000 over step 3,000", slowed, at_most=1)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", category=FutureWarning)
    runs = {run.__name__: run for run in (tdmpc2, dreamerv3_torch, dreamerv3)}
    with scratch() as root:
        runs[sys.argv[1]](root, sys.argv[2])
