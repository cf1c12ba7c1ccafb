"""`collector video DIR --episode N --out FILE`."""

import argparse

from collector import _args
from collector.cli import options
from collector.dataset.dataset import Dataset, view_of
from collector.errors import NotFoundError
from collector.view.video import SHEET_FRAMES, write_video


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="DIR", nargs="+", help="folders, shards or URLs")
    add("--episode", default="0", metavar="N", help="a number (-1: the last) or an id (default: 0)")
    add("--out", required=True, metavar="FILE", help=".mp4, .gif, or .png for a contact sheet")
    add(
        "--column",
        action="append",
        default=[],
        metavar="NAME",
        help="a picture to show; repeatable (default: all, side by side)",
    )
    add("--start", type=int, default=0, metavar="ROW", help="the first row (default: 0)")
    add("--stop", type=int, metavar="ROW", help="the row after the last (default: the end)")
    add(
        "--every",
        type=int,
        metavar="N",
        help=f"take every Nth row (default: all, or {SHEET_FRAMES} for a contact sheet)",
    )
    add("--fps", type=float, default=30, help="frames a second (default: 30)")
    add("--scale", type=int, metavar="N", help="enlarge N times (default: small frames only)")
    options.add_layers(parser)
    options.add_storage_options(parser)


def run(args: argparse.Namespace) -> int:
    data = options.open_dataset(args, args.path, cache_bytes=0)
    with options.progress_bar("frames") as progress:
        count = write_video(
            data,
            episode_index(data, args.episode),
            args.out,
            columns=args.column,
            start=args.start,
            stop=args.stop,
            every=args.every,
            fps=args.fps,
            scale=args.scale,
            progress=progress,
        )
    print(f"Wrote {_args.counted(count, 'frame')} to {args.out}")
    return 0


def episode_index(data: Dataset, name: str) -> int:
    """The episode that a number or an id names. A short number is never taken for an id."""
    number = name.removeprefix("-").isdecimal()
    if not (number and len(name) < 16) and (found := view_of(data).index.find([name])[0]) >= 0:
        return int(found)
    if not number:
        raise NotFoundError(f"{view_of(data).where} has no episode with the id {name!r}.")
    return int(name)
