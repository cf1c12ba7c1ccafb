"""`collector tag DIR ID... KEY=VALUE...`."""

import argparse

from collector._args import counted
from collector.cli import options
from collector.curate.tag import match_tags, write_tags
from collector.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="DIR", help="a folder or URL")
    parser.add_argument(
        "words",
        nargs="*",
        metavar="ID|KEY=VALUE",
        help="episodes, and tags such as bad=true. A value is JSON or text; null removes the key",
    )
    parser.add_argument("--id", action="append", default=[], help="an episode; repeatable")
    parser.add_argument(
        "--changed",
        choices=["same", "other"],
        help="say whether episodes that resemble tagged ones are the same, where opening asks",
    )
    options.add_sidecar(parser)
    options.add_storage_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.changed:
        if args.words or args.id or not args.sidecar:
            raise UsageError("--changed takes the dataset and its --sidecar, and no ids or tags.")
        place = {"sidecar": args.sidecar, "storage_options": options.storage_options(args)}
        count = match_tags(args.path, same=args.changed == "same", **place)
        print(f"Settled the tags of {counted(count, 'episode')}.")
        return 0
    ids = {*args.id, *(word for word in args.words if "=" not in word[1:])}
    tags = dict(options.field(word) for word in args.words if "=" in word[1:])
    if not ids or not tags:
        raise UsageError("Give at least one episode's id, and one tag such as bad=true.")
    write_tags(args.path, ids, tags, args.sidecar, options.storage_options(args))
    print(f"Tagged {counted(len(ids), 'episode')}.")
    return 0
