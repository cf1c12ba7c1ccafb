"""`collector prune DIR`."""

import argparse
import functools

from collector.cli import options
from collector.curate.prune import prune
from collector.errors import UsageError

_LISTED = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="DIR", help="a folder or URL")
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument(
        "--keep-steps",
        type=int,
        metavar="N",
        help="keep the newest episodes, until they make up at least N steps",
    )
    which.add_argument("--id", action="append", help="delete this episode; repeatable")
    options.add_where(which, "delete")
    parser.add_argument(
        "--shard", metavar="NAME", help="with --id: delete only the copy that this file holds"
    )
    parser.add_argument("--yes", action="store_true", help="delete; without it, only say what")
    options.add_storage_options(parser)


def run(args: argparse.Namespace) -> int:
    prune_here = functools.partial(
        prune, args.path, shard=args.shard, storage_options=options.storage_options(args)
    )
    plan = prune_here(keep_steps=args.keep_steps, ids=args.id, where=args.where, dry_run=True)
    if plan.deleted:
        rows = [
            (r.id, f"{r.created:%Y-%m-%d %H:%M:%S}", f"{r.steps:,}", f"{r.total_reward:.6g}")
            for r in plan.deleted[:_LISTED]
        ]
        options.print_table([("id", "created (UTC)", "steps", "return"), *rows])
        if len(plan.deleted) > _LISTED:
            newest = plan.deleted[-1].created
            print(f"and {len(plan.deleted) - _LISTED:,} more, up to {newest:%Y-%m-%d %H:%M:%S}")
    if args.yes:
        # By id, so that exactly what was listed goes, whatever writers have added since.
        print(prune_here(ids=[record.id for record in plan.deleted]))
        return 0
    print(plan, flush=True)
    if plan.deleted:
        raise UsageError("Nothing was deleted. Add --yes to delete these episodes for good.")
    return 0
