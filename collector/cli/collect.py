"""`collector collect ENV DIR`."""

import argparse
from typing import Any

from collector._args import counted
from collector.cli import options
from collector.cli.options import PAIRS, add_workers
from collector.errors import UsageError
from collector.run.collect import collect

_MAKE_OPTIONS = ("pixels", "size", "action_repeat", "max_steps", "camera", "preset")


def _size(text: str) -> int | list[int]:
    sides = text.lower().split("x")
    if len(sides) > 2 or not all(side.isdecimal() for side in sides):
        raise argparse.ArgumentTypeError(f"expected a side or HEIGHTxWIDTH, got {text!r}")
    return int(text) if len(sides) == 1 else [int(side) for side in sides]


def _camera(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add = parser.add_argument
    add("env", metavar="ENV", help="a Gymnasium id, dmc:domain-task, atari:Game or module:callable")
    add("path", metavar="DIR", help="a folder or URL; episodes are added to those in it")
    add("--episodes", type=int, metavar="N", help="add exactly N finished episodes")
    add("--steps", type=int, metavar="N", help="add exactly N steps, cutting episodes short")
    add("--seed", type=int, help="decides the episodes' own seeds (default: a random one)")
    add("--envs", type=int, default=1, metavar="N", help="environments in each process")
    add_workers(parser)
    add("--ray-option", help="for each Ray actor, such as num_gpus=0.25; repeatable", **PAIRS)

    add = parser.add_argument_group("policy").add_argument
    add("--policy", metavar="MODULE:CALLABLE", help="maps observation to action (default: random)")
    add("--batched", action="store_true", help="call it once a step for all of --envs")
    add(
        "--noise",
        type=float,
        default=0.0,
        help="the deviation of Gaussian noise; for discrete actions, the chance of a random one",
    )

    add = parser.add_argument_group("environment").add_argument
    add("--pixels", action=argparse.BooleanOptionalAction, help="record frames (on for dmc, atari)")
    add("--size", type=_size, help="of the frames: a side or HEIGHTxWIDTH (default: 64)")
    add("--action-repeat", type=int, metavar="N", help="(default: 4 for atari, else 1)")
    add("--max-steps", type=int, metavar="N", help="truncate each episode after N steps")
    add("--camera", type=_camera, help="a MuJoCo camera's number or name")
    add("--preset", help="for atari: diamond or deepmind")
    add("--env-option", help="passed to the environment, as JSON or text; repeatable", **PAIRS)

    add = parser.add_argument_group("storage").add_argument
    add(
        "--format",
        choices=["npz", "hdf5", "parquet"],
        help="(default: the folder's, else npz; on the Hub, parquet)",
    )
    add("--info-key", metavar="KEY", help="store this key of info; repeatable", **repeated)
    add("--exclude", metavar="COLUMN", help="leave out this column; repeatable", **repeated)
    add("--max-length", help="pad this Sequence or Graph to a length; repeatable", **PAIRS)
    add("--tag", help="metadata of each episode; repeatable", **PAIRS)
    add(
        "--flush-seconds",
        type=float,
        metavar="S",
        help="publish an episode this long after its end; more makes larger shards (default: 2, "
        "and 300 on the Hub)",
    )
    options.add_compression(parser)
    options.add_codecs(parser)
    options.add_storage_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.episodes is None and args.steps is None:
        raise UsageError("Say how much to collect, with --episodes N or --steps N.")
    options.import_from_here()
    chosen = {name: value for name in _MAKE_OPTIONS if (value := getattr(args, name)) is not None}
    unit = "episodes" if args.steps is None else "steps"
    with options.progress_bar(unit) as progress:
        done = collect(
            args.env,
            args.path,
            args.format,
            episodes=args.episodes,
            steps=args.steps,
            seed=args.seed,
            env_options=dict(args.env_option) | chosen,
            envs=args.envs,
            policy=args.policy,
            batched=args.batched,
            noise=args.noise,
            workers=args.workers,
            ray=args.ray,
            ray_options=dict(args.ray_option),
            progress=progress,
            tags=dict(args.tag),
            info_keys=args.info_key,
            exclude=args.exclude,
            max_lengths=dict(args.max_length),
            compression=args.compression,
            codecs=dict(args.codec),
            flush_seconds=args.flush_seconds,
            storage_options=options.storage_options(args),
        )
    episodes = counted(done.episodes, "finished episode")
    result = f"mean return {done.mean_return:.6g}, " if done.episodes else ""
    print(f"Added {episodes} and {done.steps:,} steps ({result}--seed {done.seed}).")
    return 0
