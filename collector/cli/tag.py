"""`collector tag DIR ID... KEY=VALUE...`."""

import argparse

from collector._args import counted
from collector.cli import options
from collector.dataset.maintain.tag import write_tags
from collector.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="DIR", help="a folder or URL")
    parser.add_argument(
        "words",
        nargs="+",
        metavar="ID|KEY=VALUE",
        help="episodes, and tags such as bad=true. A value is JSON or text; null removes the key",
    )
    parser.add_argument("--id", action="append", default=[], help="an episode; repeatable")
    options.add_sidecar(parser)
    options.add_storage_options(parser)


def run(args: argparse.Namespace) -> int:
    ids = {*args.id, *(word for word in args.words if "=" not in word[1:])}
    tags = dict(options.field(word) for word in args.words if "=" in word[1:])
    if not ids or not tags:
        raise UsageError("Give at least one episode's id, and one tag such as bad=true.")
    write_tags(args.path, ids, tags, args.sidecar, options.storage_options(args))
    print(f"Tagged {counted(len(ids), 'episode')}.")
    return 0
