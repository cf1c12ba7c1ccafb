"""`collector link SRC... DST`."""

import argparse
from functools import partial
from typing import Any

from collector.cli import options
from collector.dataset.dataset import Dataset, view_of
from collector.exchange.link.writing import link
from collector.index.additions.conditions import field_of
from collector.index.additions.where import read_query


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SRC", help="a folder, file or URL")
    add("target", metavar="DST", help="the folder to give lerobot-train as --dataset.root")
    options.add_layers(parser)
    options.add_where(parser, "keep")
    add("--columns", type=options.names, action="extend", metavar="A,B", help="keep only these")
    options.add_column_changes(parser)
    widths: dict[str, Any] = options.PAIRS | {"metavar": "NAME=SIZE"}
    add("--widen", help="add zeros to a vector; repeatable", **widths)
    add("--fps", type=float, help="frames a second; the sources may then differ in theirs")
    add("--task", help="the task's description")
    add("--flatten", action="store_true", help="join the states into observation.state")
    options.add_storage_options(parser)


def run(args: argparse.Namespace) -> int:
    args.mixed_fps = args.fps is not None
    changes = options.column_changes(args) | {"widen": dict(args.widen), "columns": args.columns}
    data = options.open_dataset(args, args.sources, **changes)
    data = _passing(data, args.where) if args.where else data
    with options.progress_bar("episodes") as progress:
        stated = {"fps": args.fps, "task": args.task, "flatten": args.flatten}
        print(link(data, args.target, progress=progress, **stated))
    return 0


def _passing(data: Dataset, texts: list[str]) -> Dataset:
    index, where = view_of(data).index, view_of(data).where
    query = read_query(texts, index.field("metadata").tolist(), (), where)
    parts = map(index.part, range(len(index)))
    kept = {part.id for part in parts if query.holds(part.metadata, partial(field_of, part))}
    return data.filter(lambda record: record.id in kept)
