"""`collector compact DIR`."""

import argparse

from collector.cli import options
from collector.curate.compact import compact
from collector.write.publisher import DEFAULT_SHARD_BYTES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="DIR", help="a folder or URL")
    parser.add_argument(
        "--shard-bytes",
        type=int,
        default=DEFAULT_SHARD_BYTES,
        metavar="N",
        help="the size of the new shards (default: 64 MiB)",
    )
    options.add_storage_options(parser)


def run(args: argparse.Namespace) -> int:
    with options.progress_bar("shards") as progress:
        report = compact(
            args.path,
            shard_bytes=args.shard_bytes,
            storage_options=options.storage_options(args),
            progress=progress,
        )
    print(report)
    return 0
