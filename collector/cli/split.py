"""`collector split SRC TRAIN TEST`."""

import argparse

from collector.cli import options
from collector.exchange.split import split
from collector.formats.registry import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SRC", help="folders, shards or URLs")
    add("train", metavar="TRAIN", help="the folder for the training episodes")
    add("test", metavar="TEST", help="the folder for the test episodes")
    size = parser.add_mutually_exclusive_group().add_argument
    size("--fraction", type=float, default=0.1, help="the share that goes to TEST (default: 0.1)")
    size("--count", type=int, help="the exact number of episodes that go to TEST")
    add("--by", metavar="KEY", help="a metadata key; each of its values gets that count or share")
    add("--seed", type=int, default=0, help="chooses another split")
    add("--format", choices=list(FORMATS), help="default: that of the source")
    options.add_layers(parser)
    options.add_mixed_fps(parser)
    options.add_compression(parser)
    add("--dry-run", action="store_true", help="only count each side")
    options.add_storage_options(parser)


def run(args: argparse.Namespace) -> int:
    with options.progress_bar("episodes") as progress:
        report = split(
            options.open_dataset(args, args.sources),
            args.train,
            args.test,
            args.fraction if args.count is None else None,
            count=args.count,
            by=args.by,
            seed=args.seed,
            format=args.format,
            compression=args.compression,
            dry_run=args.dry_run,
            progress=progress,
            storage_options=options.storage_options(args),
        )
    print(report)
    return 0
