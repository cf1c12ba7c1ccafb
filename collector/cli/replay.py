"""`collector replay DIR`."""

import argparse
from typing import Any

from collector.cli import options
from collector.cli.video import episode_index
from collector.run.replay import replay


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("path", metavar="DIR", nargs="+", help="folders, shards or URLs")
    add("--env", help="a Gymnasium id, dmc:, atari: or module:callable (default: the stored one)")
    options.add_env_options(parser)
    add("--episode", metavar="N", help="a number or an id; repeatable (default: all)", **repeated)
    add(
        "--column",
        metavar="NAME",
        help="compare only this; repeatable (default: the observations and the reward)",
        **repeated,
    )
    add(
        "--tolerance",
        type=float,
        default=0.0,
        metavar="X",
        help="let observations and rewards differ by this much (default: 0)",
    )
    options.add_layers(parser)
    options.add_storage_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.env:
        options.import_from_here()
    data = options.open_dataset(args, args.path, cache_bytes=0)
    with options.progress_bar("steps") as progress:
        report = replay(
            data,
            args.env,
            env_options=dict(args.env_option),
            indices=[episode_index(data, name) for name in args.episode] or None,
            columns=args.column or None,
            tolerance=args.tolerance,
            progress=progress,
        )
    print(report)
    return 0 if report.ok else 1
